"""What users bring of their own works from YAML, through training, resuming, judging and export."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dreamer import Dreamer
from tests.zoo.commands import CLOCK, TINY, run
from tests.zoo.test_evaluate import TASKS, table

BRIEF = "-n 28 --eval-freq 28 --eval-episodes 2"
gym.register("Bits-v0", BitFlippingEnv, kwargs={"n_bits": 3}, disable_env_checker=True)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, features_dim, activation_fn):
        super().__init__(space, features_dim)
        self.layers = nn.Sequential(nn.Linear(1, features_dim), activation_fn())

    def forward(self, observations):
        return self.layers(observations)


def test_an_extractor_is_named_by_its_import_path_and_the_runs_settings_repeat_it():
    Path("mine.yml").write_text(
        f"""default:
          policy_kwargs:
            features_extractor_class: {__name__}.Extractor
            features_extractor_kwargs: {{features_dim: 7, activation_fn: nn.Tanh}}"""
    )
    run(f"train {CLOCK} -conf mine.yml {BRIEF} {TINY}")
    run("train --resume logs/dreamer/Clock-v0_1 -n 30")
    run("train -i logs/dreamer/Clock-v0_1/Clock-v0.zip -n 2")
    for number in (1, 2):
        run(f"train {CLOCK} -conf logs/dreamer/Clock-v0_{number}/Clock-v0/settings.yml -n 1")
    for number in (1, 2, 3, 4):
        policy = Dreamer.load(f"logs/dreamer/Clock-v0_{number}/Clock-v0.zip").policy
        ((linear, activation),) = [each.layers for each in policy.modules() if isinstance(each, Extractor)]
        assert (linear.out_features, type(activation)) == (7, nn.Tanh)
    assert table("logs/dreamer/Clock-v0_1 --episodes 1")["dreamer"]["length"] == 10


def test_masks_and_a_dict_of_actions_reach_training_and_every_row_of_the_table():
    run(f"train {TASKS} --env Workshop-v0 {BRIEF} --n-eval-envs 2 {TINY}")  # the env asserts that each action is legal
    rows = table("logs --episodes 2 --world-model --horizon 2")
    assert rows["constant [1. 3.]"]["return"] == 4 > rows["random"]["return"]
    assert rows["dreamer"]["length"] == 4


def test_an_agent_that_has_learnt_without_masks_is_judged_without_them(monkeypatch):
    monkeypatch.setattr("tests.zoo.tasks.Lottery.action_masks", lambda _: pytest.fail("asked"), raising=False)
    assert "Eval num_timesteps=28" in run(f"train {TASKS} --env Lottery-v0 {BRIEF} {TINY} action_masking:no")


def test_goals_are_relabelled_on_request_and_success_is_logged():
    Path("mine.yml").write_text("Bits-v0: {goal_relabeling: yes, n_envs: 2}")
    run(f"train --env Bits-v0 -conf mine.yml {BRIEF} {TINY}")
    run("train --resume logs/dreamer/Bits-v0_1 -n 32")
    model = Dreamer.load("logs/dreamer/Bits-v0_1/Bits-v0.zip")
    assert (model.goal_relabeling, model._n_updates) == (True, 3)
    scores = np.load("logs/dreamer/Bits-v0_1/evaluations.npz")
    assert scores["successes"].tolist() == (scores["results"] > -scores["ep_lengths"]).tolist()
