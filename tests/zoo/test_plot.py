from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.runs.curves import Curve, band
from sb3_dreamer.zoo.runs.folder import RunFolder
from sb3_dreamer.zoo.runs.record import Record
from tests.zoo.commands import CLOCK, TINY, refusal, run


def write_run(algo, scores, settings="gamma: 0.9", env="suite/Task-v0", in_evaluation=None, **facts):
    """Make a run folder from {step: return}. A step takes 6 seconds, and an episode 7 steps."""
    with RunFolder.claim(Path("logs", algo), env) as folder:
        folder.details.mkdir()
        experiment = Experiment(algo, env, yaml.safe_load(f"{{{settings}}}"), eval_env_kwargs=in_evaluation or {})
        record = Record.of(experiment, {"hyperparams": None, "dry_run": False})
        record.facts.update(facts, frames_per_step=2)
        for name, content in record.files().items():
            (folder.details / name).write_bytes(content)
        results = np.array([[score - 1, score + 1] for score in scores.values()])
        np.savez(folder.path / "evaluations.npz", timesteps=list(scores), results=results, ep_lengths=results * 0 + 7)
        start = facts.get("first_step", 0)
        folder.evaluation_times.write_text("".join(f"{step},{6 * (step - start)}\n" for step in scores))
    return folder


def test_plot_draws_real_runs_of_two_algorithms_by_time():
    for flags in (TINY, TINY, "--algo a2c"):
        run(f"train {CLOCK} -n 20 --eval-freq 10 --eval-episodes 1 {flags}")
    output = run("plot -x time -o 'my plots/time.png'")
    assert "dreamer (2 runs)" in output
    assert "a2c (1 run)" in output
    colours = {colour for _, colour in Image.open("my plots/time.png").convert("RGB").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours


def test_the_band_is_the_standard_error_of_the_runs_that_reach_each_point():
    line = band([Curve(np.array([10, 30]), np.array([0, 4])), Curve(np.array([10, 20]), np.array([2, 8]))])
    assert (line.x.tolist(), line.count.tolist()) == ([10, 20, 30], [2, 2, 1])
    assert (line.mean.tolist(), line.error.tolist()) == ([1, 5, 4], [1, 3, 0])


@pytest.mark.parametrize(
    ("axis", "end"), [("frames", "40 env frames"), ("steps", "20 agent steps"), ("time", "2.0 min")]
)
def test_seeds_are_averaged_and_other_settings_are_not(axis, end):
    write_run("dreamer", {10: 0, 20: 10})
    write_run("dreamer", {10: 0, 20: 20, 30: 99}, "gamma: 0.9, n_timesteps: 30")
    write_run("dreamer", {20: 7}, "gamma: 0.5")
    write_run("sac", {20: 3})
    output = run(f"plot -e suite/Task-v0 -a dreamer -x {axis} -o curves.svg")
    assert f"dreamer gamma:0.9 (2 runs): 15.0 +/- 5.0 at {end}" in output
    assert f"dreamer gamma:0.5 (1 run): 7.0 at {end}" in output
    assert "sac" not in output


def test_a_continued_run_extends_its_curve_and_is_no_second_seed():
    first = write_run("dreamer", {10: 1, 20: 2})
    write_run("dreamer", {30: 3}, first_step=20, continues=first.path.name)
    assert "dreamer (1 run): 3.0 at 3.0 minutes" in run("plot -x time")


@pytest.mark.parametrize(
    "task",
    [dict(env="Other-v0"), dict(settings="gamma: 0.9, env_kwargs: {g: 5}"), dict(in_evaluation={"g": 5})],
    ids=["env", "options", "evaluation"],
)
def test_runs_of_different_tasks_are_neither_joined_nor_averaged(task):
    first = write_run("dreamer", {10: 100, 20: 100})
    write_run("dreamer", {10: 5, 20: 5}, **task)
    write_run("dreamer", {30: 3}, first_step=20, continues=first.path.name, **task)
    ends = sorted(line.partition("(1 run): ")[2] for line in run("plot -x time").splitlines()[:-1])
    assert ends == ["100.0 at 2.0 minutes", "3.0 at 1.0 minutes", "5.0 at 2.0 minutes"]


def test_another_figure_takes_the_place_of_the_return():
    write_run("dreamer", {10: 1})
    assert "7.0 at 20 env frames" in run("plot -y length")
    assert "Choose from: return, length" in refusal("plot -y success")


def test_labels_stay_text():
    write_run("dreamer", {10: 1})
    assert r"dreamer $\oops$ (1 run)" in run(r"plot -l '$\oops$'")


def test_bad_input_ends_in_one_line():
    assert "holds no run with evaluations" in refusal("plot")
    folder = write_run("dreamer", {10: 1})
    assert "Did you mean 'suite-Task-v0'" in refusal("plot -e suite/Tsk-v0")
    assert "Did you mean 'dreamer'" in refusal("plot -a dremer")
    assert "one label for each" in refusal("plot -l a b")
    assert "-o: ValueError: Format 'mp4' is not supported" in refusal("plot -o a.mp4")
    folder.evaluation_times.unlink()
    assert "has no times" in refusal("plot -x time")
    (folder.path / "evaluations.npz").write_text("")
    assert "evaluations.npz" in refusal("plot")
