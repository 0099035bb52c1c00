"""True scores: in training, and from ``sb3-dreamer evaluate``."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dreamer.zoo.baselines.simple import Blind
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.runs import envs, evaluation
from tests.zoo.commands import CLOCK, TINY, refusal, run
from tests.zoo.tasks import prize

TASKS = "--gym-packages tests.zoo.tasks"


def table(flags):
    output = run(f"evaluate {flags}")
    rows = list(csv.DictReader(Path("evaluation.csv").read_text().splitlines()))
    assert all(row["agent"] in output for row in rows)
    return {row.pop("agent"): {key: float(row[key]) for key in row if key != "task" and row[key]} for row in rows}


def test_every_episode_counts_whichever_wrapper_ends_it_and_scores_the_envs_own_rewards():
    flags = "-n 20 --eval-freq 20 --eval-episodes 4 --env-kwargs time_limit:10"
    run(f"train {TASKS} --env Endless-v0 {flags} {TINY} env_wrapper:tests.zoo.tasks.Falls")
    evaluations = np.load("logs/dreamer/Endless-v0_1/evaluations.npz")
    assert evaluations["results"].tolist() == evaluations["ep_lengths"].tolist() == [[1, 10, 1, 10]]
    assert evaluations["terminated"].tolist() == [[True, False, True, False]]
    returns = np.loadtxt("logs/dreamer/Endless-v0_1/0.monitor.csv", delimiter=",", skiprows=2)[:, 0]
    assert returns.tolist() == [1, 10, 1]


def test_an_env_with_no_time_limit_is_cut_off_and_one_with_a_longer_limit_is_not(monkeypatch):
    monkeypatch.setattr(envs, "LONGEST_EVALUATION", 30)
    flags = f"train {TASKS} --env Endless-v0 -n 4 --eval-freq 4 --eval-episodes 1 {TINY}"
    with pytest.warns(UserWarning, match="time_limit"):
        run(flags)
    run(f"{flags} --env-kwargs time_limit:40")
    assert [np.load(f"logs/dreamer/Endless-v0_{n}/evaluations.npz")["results"].item() for n in (1, 2)] == [30, 40]


@pytest.mark.parametrize("n_envs", [1, 3])
def test_episode_k_has_the_seed_plus_k_and_masks_reach_a_policy_that_takes_them(n_envs):
    env = envs.build_envs(Experiment("ppo", "Masked-v0", {}, ["tests.zoo.tasks"]), 0, range(n_envs))
    for policy in (MaskablePPO("MlpPolicy", env), Blind(env, 0), Blind(env, 0, np.int64(1))):
        scores = evaluation.play(policy, env, 4, 7, deterministic=False)
        assert scores["results"] == pytest.approx([prize(seed) for seed in range(7, 11)], abs=1e-6)


def test_one_agents_interval_is_over_episodes_and_its_figures_are_the_envs():
    DQN("MlpPolicy", "Lottery-v0", buffer_size=1).save("mine")
    row = table(f"mine.zip {TASKS} --env Lottery-v0 --episodes 5 --seed 3 --info cost cost:sum cost:mean")["dqn"]
    prizes = np.array([prize(seed) for seed in range(3, 8)])
    margin = 2.776 * prizes.std(ddof=1) / 5**0.5  # Student's t, for 4 degrees of freedom
    interval = {"return": prizes.mean(), "return_low": prizes.mean() - margin, "return_high": prizes.mean() + margin}
    others = {"length": 3, "terminated": 1, "success": (prizes > 0.5).mean(), "cost": 3, "cost:sum": 6, "cost:mean": 2}
    assert row == pytest.approx({"seeds": 1, **interval, **others}, abs=1e-3)
    assert "Did you mean 'cost'" in refusal(f"evaluate mine.zip {TASKS} --env Lottery-v0 --info cots")


def test_seeds_are_one_command_and_one_row_and_a_nearly_best_constant_shows():
    run(f"train {TASKS} --env Brake-v0 --algo sac -n 12 --seed 1 2 -params learning_starts:10 batch_size:4")
    run(f"train {TASKS} --env Brake-v0 --algo sac -n 12 -params learning_starts:10 batch_size:5")
    alone = [table(f"logs/sac/Brake-v0_{n} --episodes 2")["sac"]["return"] for n in (1, 2)]
    rows = table("logs --episodes 2")
    pooled, margin = rows["sac batch_size:4"], 12.706 * abs(alone[0] - alone[1]) / 2
    assert (pooled["seeds"], rows["sac batch_size:5"]["seeds"]) == (2, 1)
    assert [pooled["return"], pooled["return_high"]] == pytest.approx(np.mean(alone) + np.array([0, margin]), rel=1e-3)
    assert rows["constant [-0.5]"]["return"] == 10 > rows["random"]["return"]


def test_an_env_that_pays_for_ending_early_shows_and_each_task_has_its_own_table():
    for options in ("", "--env-kwargs reward_scale:2"):
        run(f"train {TASKS} --env Quitter-v0 --algo dqn -n 4 {options}")
    quitting = table("logs/dqn/Quitter-v0_1")["constant 1"]
    assert (quitting["return"], quitting["length"], quitting["terminated"]) == (-1, 1, 1)
    assert run("evaluate logs --episodes 1").count("constant 1") == 2
    Path("logs/dqn/Quitter-v0_2/Quitter-v0.zip").unlink()  # as while it is training
    assert "Quitter-v0_2 has no such agent yet" in run("evaluate logs --episodes 1")


def test_the_world_models_figures_are_logged_in_training_and_tabled_on_request(monkeypatch):
    monkeypatch.setattr(evaluation, "_SHARE_FOR_THE_MODEL", 0)
    run(f"train {CLOCK} -n 30 --eval-freq 10 --eval-episodes 1 -tb tb --video-freq -1 {TINY}")
    events = EventAccumulator("tb/Clock-v0/Dreamer_1").Reload()
    steps = [[event.step for event in events.Scalars(tag)] for tag in ("eval/terminated", "eval_model/one_step_error")]
    assert steps == [[10, 20, 30], [10]]  # the first is always worth its time
    row = table("--env Clock-v0 --world-model --episodes 1 --horizon 3")["dreamer"]
    assert row["model/one_step_error"] > 0
    assert Image.open("logs/dreamer/Clock-v0_1/Clock-v0-world-model.png").format == "PNG"


def test_a_video_that_is_asked_for_and_cannot_be_made_is_refused_before_training():
    assert "render_mode='rgb_array'" in refusal(f"train {TASKS} --env Lottery-v0 -tb tb --video-freq 10 {TINY}")
