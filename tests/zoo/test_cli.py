import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from sb3_dreamer import Dreamer
from sb3_dreamer.zoo.cli import train
from sb3_dreamer.zoo.manager import default_config
from tests.tasks import Echo

ROOT = Path(__file__).parents[2]
TINY = ["-params", "size:'tiny'", "learning_starts:20", "batch_length:6", "batch_size:4", "horizon:3", "train_ratio:6"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_py_trains_dm_control_from_the_shipped_yaml_in_any_folder():
    command = [sys.executable, ROOT / "train.py", "--env", "dm_control/walker-walk-v0", "-n", "40", "-tb", "my curves"]
    result = subprocess.run(
        [*command, "--vec-env", "subproc", "--eval-freq", "40", "--eval-episodes", "1", *TINY],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    folder = Path("logs/dreamer/dm_control-walker-walk-v0_1")
    assert f"Dreamer.load('{folder}/dm_control-walker-walk-v0.zip')" in result.stdout.replace("//", "/")
    assert "tensorboard --logdir 'my curves/" in result.stdout
    assert Dreamer.load(folder / "dm_control-walker-walk-v0.zip")._n_updates == 5
    assert np.load(folder / "evaluations.npz")["ep_lengths"].tolist() == [[500]]


def test_env_kwargs_are_make_envs_and_reach_evaluation_too():
    entry = dict(policy="dreamer-v3", n_timesteps=60, n_envs=2, normalize=True, env_kwargs={"action_repeat": 10})
    Path("mine.yml").write_text(yaml.safe_dump({"Pendulum-v1": entry}))
    train(["--env", "Pendulum-v1", "-conf", "mine.yml", "--eval-freq", "60", "--eval-episodes", "1", *TINY])
    model = Dreamer.load("logs/dreamer/Pendulum-v1_1/Pendulum-v1.zip")
    assert (model.optimizer, model.n_envs, [episode["l"] for episode in model.ep_info_buffer]) == (
        "laprop",
        2,
        [20, 20],
    )
    assert np.load("logs/dreamer/Pendulum-v1_1/evaluations.npz")["ep_lengths"].tolist() == [[20]]


def test_a_trained_agent_goes_on_with_its_replay():
    train(["--env", "CartPole-v1", "-n", "40", "--save-replay-buffer", *TINY])
    train(["--env", "CartPole-v1", "-n", "8", "-i", "logs/dreamer/CartPole-v1_1/CartPole-v1.zip", *TINY])
    assert Dreamer.load("logs/dreamer/CartPole-v1_2/CartPole-v1.zip")._n_updates == 5 + 2


def test_the_zoos_own_algorithms_still_run():
    train(["--algo", "a2c", "--env", "CartPole-v1", "-n", "40"])
    assert Path("logs/a2c/CartPole-v1_1/CartPole-v1.zip").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "dm_control/walker-wak-v0"], "Did you mean 'dm_control/walker-walk-v0'"),
        (["-params", "horizn:3"], "Did you mean 'horizon'"),
        (["-optimize"], "no search space"),
    ],
)
def test_bad_input_ends_in_one_line(arguments, message):
    with pytest.raises(SystemExit, match=message):
        train(arguments)


@pytest.mark.parametrize("name", yaml.safe_load(default_config().read_text()))
def test_every_shipped_entry_builds_an_agent(name):
    entry = yaml.safe_load(default_config().read_text())[name]
    settings = {key: value for key, value in entry.items() if key not in ("n_timesteps", "env_kwargs", "env_wrapper")}
    model = Dreamer(env=Echo() if name in ("default", "atari") else name, **settings)
    assert entry["n_timesteps"] > model.learning_starts
