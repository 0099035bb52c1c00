import re
import shutil
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image
from stable_baselines3 import SAC

from sb3_dreamer.zoo.cli import main
from tests.zoo.commands import CLOCK, TINY, refusal, run

RUN = Path("logs/dreamer/Clock-v0_1")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose env differs from the plain id in every way that an entry can make it."""
    logs = tmp_path_factory.mktemp("logs")
    wrapper = "'env_wrapper:[rl_zoo3.wrappers.HistoryWrapper]'"
    env_kwargs = "action_repeat:2 max_episode_steps:16 length:40 pay:1000"
    flags = f"-n 30 --eval-freq 30 --eval-episodes 1 --save-freq 10 --env-kwargs {env_kwargs}"
    with pytest.warns(UserWarning, match="outside VecNormalize"):
        run(f"train {CLOCK} -f {logs} {flags} {TINY} normalize:True frame_stack:2 {wrapper} train_ratio:0")
    return logs


@pytest.fixture(autouse=True)
def _logs(trained):
    shutil.copytree(trained, "logs")


def returns(output):
    return [float(value) for value in re.findall(r"Episode Reward: (\S+)", output)]


@pytest.mark.parametrize("agent", ["--env Clock-v0 --load-best", "alone.zip"])
def test_enjoy_rebuilds_the_env_and_scores_as_evaluation_did(agent, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shutil.copy(RUN / "best_model.zip", "alone.zip")
    output = run(f"enjoy {agent} -n 16")
    evaluated = np.load(RUN / "evaluations.npz")["results"].item()
    assert abs(evaluated) > 1
    assert returns(output) == pytest.approx([evaluated] * 2, abs=0.01)
    assert "Episode Length 8" in output


def test_enjoy_with_no_display_says_so_and_takes_changes_to_the_env(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    output = run(f"enjoy {RUN} -n 8 --env-kwargs pay:0")
    assert ("no display" in output, returns(output)) == (True, [0])


def test_the_latest_run_is_the_latest_with_the_model_asked_for():
    shutil.copytree(RUN, "logs/dreamer/Clock-v0_2", ignore=shutil.ignore_patterns("Clock-v0.zip"))
    assert f"Loading {RUN}/Clock-v0.zip" in run("enjoy --env Clock-v0 -n 1 --no-render")
    assert "Clock-v0_2/rl_model_30_steps.zip" in run("enjoy --env Clock-v0 -n 1 --no-render --load-last-checkpoint")


def test_record_writes_one_episode_as_an_mp4_at_the_envs_speed():
    run(f"record {RUN}")
    reader = imageio_ffmpeg.read_frames(str(RUN / "videos/Clock-v0.mp4"))
    assert next(reader)["fps"] == 10  # 20 frames a second, two to a step
    assert [np.frombuffer(frame, np.uint8).mean() for frame in reader] == pytest.approx(range(0, 80, 10), abs=3)


def test_an_agent_that_a_script_has_saved_is_recorded_in_the_env_that_is_named():
    SAC("MlpPolicy", "Clock-v0", buffer_size=1).save("mine")
    assert "name its env with --env" in refusal("record mine.zip")
    run("record mine.zip --env Clock-v0 -o mine.gif")
    with Image.open("mine.gif") as gif:
        assert gif.n_frames == 10


def test_record_writes_a_gif_of_a_given_length_to_any_name():
    run("record --env Clock-v0 -n 12 '--output=-my: $clips/a.GIF'")
    with Image.open("-my: $clips/a.GIF") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (12, 100)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("enjoy --env Clock-v0 -f rl-trained-agents", "Train first"),
        ("enjoy --env Clock-v0 --exp-id 7", f"The nearest is {RUN}"),
        ("enjoy --env Clock-v0 --algo sac", f"The nearest is {RUN}"),
        ("enjoy --env Clok-v0", "Did you mean 'Clock-v0'"),
        ("enjoy logs", "is no run folder"),
        (f"enjoy {RUN} --load-checkpoint 7", "rl_model_10_steps.zip"),
        (f"record {RUN} -o clip.avi", "takes an .mp4 or .gif"),
        (f"record {RUN} --env-kwargs render_mode:None", "render_mode='rgb_array'"),
        (f"record {RUN} --env-kwargs pya:1", "Did you mean 'pay'"),
    ],
)
def test_bad_input_ends_in_one_line(command, message):
    assert message in refusal(command)


def test_a_damaged_model_and_a_run_from_a_newer_release_are_named():
    (RUN / "Clock-v0.zip").write_text("")
    for command in ("enjoy --no-render", "record"):
        assert f"{RUN}/Clock-v0.zip" in refusal(f"{command} {RUN}")
    (RUN / "Clock-v0/run.yml").write_text("format_version: 99")
    assert "newer release" in refusal(f"train --resume {RUN}")


def test_a_run_folder_of_the_first_release_still_opens():
    """Never write this folder again."""
    released = Path(shutil.copytree(Path(__file__).parent / "released_run", "old/a2c/Clock-v0_1"))
    evaluated = np.load(released / "evaluations.npz")["results"].item()
    assert returns(run(f"enjoy {released} --no-render -n 5 --load-best")) == pytest.approx([evaluated], abs=0.01)
    assert f"a2c (1 run): {evaluated:.1f} at 20 env frames" in run("plot -f old")
    run(f"train -i {released}/best_model.zip -f old -n 10 --eval-freq 10")
    assert "at 40 env frames" in run("plot -f old")
    assert "minutes" in run("plot -f old -x time")


@pytest.mark.parametrize("command", ["", "train", "evaluate", "enjoy", "record", "plot"])
def test_help_names_the_flags_and_their_units(command, capsys):
    if not command:
        assert all(name in run("--help") for name in ("train", "enjoy", "record", "plot"))
        return
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "agent steps" in " ".join(capsys.readouterr().out.lower().split())
