"""New states pay, but only until the env has something to teach."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from sb3_dreamer import Dreamer
from sb3_dreamer.learning.learner import SURVEY_INTERVAL
from sb3_dreamer.learning.survey import effort
from sb3_dreamer.learning.survey.effort import is_only_effort
from sb3_dreamer.maths.novelty import novelty
from tests.helpers import perturb, rows, same, tiny, weights
from tests.tasks import AnySpaces, Reach


def test_novelty_grows_with_the_distance_to_the_nearest_state_seen():
    seen, latents = torch.tensor([[0.0, 0], [10, 0]]), torch.tensor([[[10.0, 0], [3, 4], [9, -1]]])
    assert novelty(latents, seen)[0].tolist() == pytest.approx(np.log([1, 26, 3]))


def flat():
    return gym.wrappers.TransformReward(Reach(), lambda _: -0.1)


@pytest.mark.parametrize(("env", "matters"), [(flat, True), (Reach, False)])
def test_it_has_no_say_once_two_rewards_have_differed(env, matters):
    with_novelty, without = (weights(tiny(env=env(), novelty_coef=coef).learn(30)) for coef in (None, 0))
    assert same(with_novelty, without) != matters


def test_it_is_no_part_of_the_values_that_users_see():
    model = tiny(env=flat(), gamma=0.5).learn(30)
    perturb(model.policy, 1)
    assert model.predict_values(np.ones(1)).item() == pytest.approx(-0.2)


ACTIONS = np.random.default_rng(0).uniform(-2, 2, (600, 2))
CHARGE = -0.1 * (ACTIONS**2).sum(1)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (CHARGE, True),
        (1e-6 * CHARGE, True),
        (1000 + CHARGE, True),
        (-1 - abs(ACTIONS) @ [1, 5], True),
        (-np.linalg.norm(ACTIONS, axis=1), True),
        (CHARGE + 0.01 * (np.arange(600) == 599), False),
        (CHARGE - 1e-4 * np.arange(600), False),
        (-CHARGE, False),
        (-((ACTIONS - 0.5) ** 2).sum(1), False),
        (abs(ACTIONS).sum(1) + 10 * CHARGE, False),
        (np.full(600, -0.1), False),
    ],
)
def test_only_a_pure_charge_for_effort_counts_as_one(reward, expected):
    assert is_only_effort(reward.astype(np.float32), ACTIONS) == expected


def far_goal(**settings):
    return tiny(env=gym.make("MountainCarContinuous-v0"), learning_starts=30, **settings)


def seeks_a_goal(model):
    return bool(model.policy.world_model.preprocessor.rewards.show_no_goal)


def test_novelty_pays_while_rewards_only_charge_for_effort():
    with_novelty, without = (weights(far_goal(novelty_coef=coef).learn(40)) for coef in (None, 0))
    assert not same(with_novelty, without)
    assert same(without, weights(model := far_goal(novelty_coef=0).learn(40)))
    assert not seeks_a_goal(model)


def test_the_search_for_a_goal_is_saved_and_ends_with_the_agents_patience(monkeypatch, tmp_path):
    model = far_goal().learn(40)
    model.save(tmp_path / "agent")
    assert seeks_a_goal(Dreamer.load(tmp_path / "agent"))
    monkeypatch.setattr(effort, "PATIENCE", 40)
    model.train(SURVEY_INTERVAL)
    assert not seeks_a_goal(model)
    assert not seeks_a_goal(far_goal(policy_kwargs=dict(watch_effort=False)).learn(40))


@pytest.mark.parametrize(("low", "high", "rest"), [(-1, 1, 0), (-1, 3, 0), (0, 2, 0), (1, 2, 1)])
@pytest.mark.parametrize("compile", [False, "auto"])
def test_while_it_searches_the_deterministic_action_is_the_best_known(low, high, rest, compile):
    class Charged(AnySpaces):
        def step(self, action):
            observation, _, _, _, info = super().step(action)
            return observation, -float(np.square(action).sum()), False, False, info

    env = Charged(gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(low, high, (2,)))
    model = tiny(env=env, learning_starts=40, compile=compile).learn(50)
    observation = np.ones(3, np.float32)
    assert model.predict(observation, deterministic=True)[0].tolist() == [rest, rest]
    assert model.imagine([observation], None, horizon=2, deterministic=True).actions.flatten().tolist() == [rest] * 4
    assert any(model.predict(observation)[0][0] != rest for _ in range(20))


def test_the_search_ends_for_good_at_the_first_other_reward():
    bonuses = iter([0] * 50 + [100] + [0] * 200)
    env = gym.wrappers.TransformReward(gym.make("MountainCarContinuous-v0"), lambda reward: reward + next(bonuses))
    model = tiny(env=env, learning_starts=30, buffer_size=64).learn(40)
    assert seeks_a_goal(model)
    for steps in (20, 100):  # by the end, replay has forgotten the bonus
        model.learn(steps, reset_num_timesteps=False).train(SURVEY_INTERVAL)
        assert not seeks_a_goal(model)


def test_a_loaded_agent_heeds_other_rewards_long_before_its_replay_is_back(tmp_path):
    far_goal(train_ratio=4).learn(200).save(tmp_path / "agent")
    env = gym.wrappers.TransformReward(gym.make("MountainCarContinuous-v0"), lambda reward: -reward)
    model = Dreamer.load(tmp_path / "agent", env)
    assert seeks_a_goal(model)
    model.learn(60).train(SURVEY_INTERVAL)
    assert not seeks_a_goal(model)


def test_hindsight_takes_the_place_of_the_search():
    class FarGoal(gym.Env):
        observation_space = gym.spaces.Dict(
            {key: gym.spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
        )
        action_space = gym.spaces.Box(-1, 1, (1,))

        def seen(self):
            return dict(observation=self.place, achieved_goal=self.place, desired_goal=np.full(1, 9, np.float32))

        def reset(self, *, seed=None, options=None):
            self.place = np.zeros(1, np.float32)
            return self.seen(), {}

        def step(self, action):
            self.place = self.place + 0.1 * action
            return self.seen(), -1 - 0.01 * float(action[0]) ** 2, False, False, {}

        def compute_reward(self, achieved, desired, info):
            return -(abs(achieved - desired)[..., 0] > 0.05).astype(np.float32)

    for relabels in (False, True):
        assert seeks_a_goal(tiny(env=FarGoal(), learning_starts=30, goal_relabeling=relabels).learn(40)) != relabels


def test_a_world_model_is_taken_whether_or_not_its_agent_watched_effort(tmp_path):
    (giver := far_goal(seed=5, policy_kwargs=dict(watch_effort=False))).save(tmp_path / "agent")
    taker = far_goal().learn(40).load_world_model(tmp_path / "agent")
    assert same(*(dict(model.policy.world_model.named_parameters()) for model in (giver, taker)))
    assert not seeks_a_goal(taker)


class Hallway(gym.Env):
    """Ten cells. The actions go left, go right, push at a wall and, one time in five, fall into a pit."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(4)

    def __init__(self, step=-1.0, wall=-5.0, pit=None, left=0.0):
        self.usual, self.wall, self.pit, self.left = step, wall, pit, left

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = (self.place + [-1, 1, 0, 0][action]) % 10
        if action == 3 and self.pit is not None and self.np_random.random() < 0.2:
            return self.place, float(self.np_random.choice(self.pit)), True, False, {}
        return self.place, self.wall if action == 2 else self.usual + self.left * (action == 0), False, False, {}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Hallway(), True),
        (Hallway(step=0), False),
        (Hallway(pit=[-10]), True),
        (Hallway(wall=-1, pit=[-10]), True),
        (Hallway(step=1), False),
        (Hallway(left=-1), False),
        (Hallway(pit=[-1]), False),
        (Hallway(pit=[5]), False),
        (Hallway(pit=[-10, -20]), False),
        (Hallway(step=0, pit=[-10]), False),
        (gym.wrappers.TransformObservation(Hallway(), np.zeros_like, None), False),
    ],
)
def test_novelty_pays_while_only_walls_and_pits_are_penalised(env, expected):
    assert seeks_a_goal(tiny(env=env, learning_starts=150).learn(160)) == expected


def test_the_search_among_walls_ends_for_good_at_the_first_prize(tmp_path):
    model = tiny(env=(env := Hallway()), learning_starts=50).learn(60)
    assert seeks_a_goal(model)
    env.pit = [20]
    model.learn(100, reset_num_timesteps=False).train(SURVEY_INTERVAL)
    assert rows(model)["is_terminal"].any()
    assert not seeks_a_goal(model)
    model.save(tmp_path / "agent")
    assert not seeks_a_goal(Dreamer.load(tmp_path / "agent", Hallway()).learn(200))


def test_an_agent_that_cannot_act_heeds_the_penalties(tmp_path):
    tiny(env=Hallway(), learning_starts=100).learn(100).save_replay_buffer(tmp_path / "replay.pkl")
    model = tiny(env=Hallway()).add_episodes(tmp_path / "replay.pkl")
    assert not seeks_a_goal(model.learn_offline(1))
