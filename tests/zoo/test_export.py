import pickle
import shutil
from pathlib import Path

import pytest
from gymnasium import spaces
from stable_baselines3 import SAC

from sb3_dreamer import Dreamer
from sb3_dreamer.zoo.commands import export
from tests.test_export import assert_matches_predict
from tests.zoo.commands import CLOCK, TINY, refusal, run

RUN = Path("logs/dreamer/Clock-v0_1")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    networks = "'policy_kwargs:dict(encoder_layers=1,actor_layers=1,actor_output_scale=1.0,norm=\"layer\")'"
    run(f"train {CLOCK} -f {logs} -n 30 --eval-freq 30 --eval-episodes 1 {TINY} normalize:True {networks}")
    return logs


@pytest.fixture(autouse=True)
def _logs(trained):
    shutil.copytree(trained, "logs")


def test_a_run_is_exported_with_its_normalisation():
    assert f"Wrote {RUN}/Clock-v0.onnx" in run(f"export {RUN}")
    statistics = pickle.loads((RUN / "Clock-v0/vecnormalize.pkl").read_bytes())
    assert statistics.obs_rms.mean > 3
    model = Dreamer.load(RUN / "Clock-v0.zip")
    assert_matches_predict(RUN / "Clock-v0.onnx", model, spaces.Box(0, 10, (1,)), statistics.normalize_obs)


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ("--env Clock-v0 --load-best -o out", "out/best_model.onnx"),
        (f"{RUN}/best_model.zip", f"{RUN}/best_model.onnx"),
        ("alone.zip -o other.onnx", "other.onnx"),
    ],
)
def test_flags_choose_the_agent_its_env_and_the_file(flags, path, monkeypatch):
    shutil.copy(RUN / "best_model.zip", "alone.zip")
    calls = []  # the test above does the slow part
    monkeypatch.setattr(export, "export_onnx", lambda model, to: calls.append((model.get_vec_normalize_env(), to)))
    run(f"export {flags}")
    assert [(statistics.obs_rms.mean > 3, to) for statistics, to in calls] == [(True, Path(path))]


def test_bad_input_is_refused_in_one_line():
    Path("text.zip").write_text("hello")
    assert "'absent.zip' is no saved agent's file" in refusal("export absent.zip")
    assert "is no saved agent" in refusal("export text.zip")
    assert "is no run folder" in refusal("export logs")
    assert "-o takes an .onnx file" in refusal(f"export {RUN} -o {RUN}/Clock-v0.zip")
    assert "Name its folder" in refusal(f"export {RUN}/Clock-v0.zip --load-best")
    SAC("MlpPolicy", "Clock-v0", buffer_size=1).save("sac")
    assert "trained by sac" in refusal("export sac.zip")
