import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_dreamer import Dreamer
from sb3_dreamer.envs.normalization import Standardize
from tests.envs.test_mjcf import SLIDER
from tests.tasks import Echo
from tests.zoo.commands import TINY, dry_run, run


class Drifting(Echo):
    """Each instance observes its own number, so statistics that are measured again would differ."""

    made = 0

    def __init__(self):
        Drifting.made += 1
        super().__init__(index=Drifting.made)


gym.register("TestDrifting-v0", Drifting, disable_env_checker=True)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("env", "options", "shape"),
    [
        ("ALE/Pong-v5", "time_limit:40", (3, 64, 64)),
        ("PongNoFrameskip-v4", "time_limit:40 image_size:[32,48]", (1, 32, 48)),
        ("MJCF-v0", "time_limit:10 model:slider.xml reward:tests.envs.test_mjcf:position", (2,)),
    ],
)
def test_a_suites_entry_trains_with_options_from_the_command_line(env, options, shape):
    Path("slider.xml").write_text(SLIDER)
    run(f"train --env {env} --env-kwargs {options} -n 30 --eval-freq 30 --eval-episodes 1 {TINY} buffer_size:100")
    (best,) = Path("logs").rglob("best_model.zip")
    assert Dreamer.load(best).observation_space.shape == shape


def test_the_benchmarks_games_take_their_preset_and_others_v2s():
    assert dry_run("--env ALE/Pong-v5")["policy"] == "atari100k"
    assert dry_run("--env ALE/Tennis-v5")["env_kwargs"]["repeat_action_probability"] == 0.25


def test_a_runs_statistics_serve_evaluation_enjoy_and_a_sequel(monkeypatch):
    used, start = [], Standardize.__init__
    monkeypatch.setattr(
        Standardize, "__init__", lambda self, env, statistics: used.append(statistics) or start(self, env, statistics)
    )
    evaluation = "-n 30 --eval-freq 30 --eval-episodes 1"
    run(f"train --env TestDrifting-v0 --env-kwargs normalize_steps:20 {evaluation} {TINY} n_envs:2")
    shutil.move("logs/dreamer/TestDrifting-v0_1", "moved")
    saved = json.loads(Path("moved/TestDrifting-v0/observation_statistics.json").read_text())
    assert used[-3:] == [saved] * 3
    run("enjoy moved --no-render -n 5")
    assert used[-4:] == [saved] * 4
    used.clear()
    run(f"train -i moved/TestDrifting-v0.zip {evaluation}")
    assert used[-3:] == [saved] * 3
