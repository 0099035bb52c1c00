from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.env_util import make_vec_env
from torch.testing import assert_close

from sb3_dreamer import DreamEnv, Dreamer, DreamerError, DreamVecEnv, evaluate_world_model
from sb3_dreamer.maths.action_distributions import Categorical
from tests.features.helpers import assert_fast_path_agrees, assert_resumes_exactly, first_exported_step
from tests.helpers import perturb, rows, tiny
from tests.tasks import Echo

UNEVEN = spaces.MultiDiscrete([5, 2, 7, 3], start=[1, 0, -2, 0])


class Picky(gym.Env):
    """Shows its random mask, pays the sum of the action, and fails on one that is forbidden."""

    def __init__(self, space=UNEVEN):
        self.action_space = space
        self.classes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.observation_space = spaces.Box(0, 1, (self.classes.sum(),))

    def observe(self):
        parts = [(self.np_random.random(n) < 0.3) | (np.arange(n) == self.np_random.integers(n)) for n in self.classes]
        self.mask = np.concatenate(parts)
        return self.mask.astype(np.float32)

    def action_masks(self):
        return self.mask.tolist()

    def allows(self, mask, action):
        return mask[self.classes.cumsum() - self.classes + np.ravel(action - self.action_space.start)].all()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.allows(self.mask, action)
        self.steps += 1
        return self.observe(), float(np.sum(action)), False, self.steps == 7, {}


class Parity(gym.Env):
    """Action 2 is legal only at odd steps, and action 0 only at even ones."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def action_masks(self):
        return [self.steps % 2 == 0, True, self.steps % 2 == 1]

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps % 2]), float(action), False, self.steps == 9, {}


@pytest.mark.parametrize(
    ("preset", "space", "changes"),
    [
        ("MlpPolicy", UNEVEN, dict(exploration_noise=0.5, compile=True)),
        ("MlpPolicy", spaces.Discrete(9, start=3), dict(async_collection=True)),
        ("dreamer-v1", UNEVEN, dict(policy_kwargs=dict(pad_classes=True))),
        ("dreamer-v3", UNEVEN, dict(exploration="plan2explore", policy_kwargs=dict(actor_unimix=0.9))),
    ],
)
def test_no_forbidden_action_is_sent_and_each_mask_is_stored_with_its_observation(preset, space, changes):
    model = tiny(preset, make_vec_env(partial(Picky, space), 3), learning_starts=30, train_ratio=2, **changes).learn(90)
    assert model.optimizers.applied > 0 == model.optimizers.skipped
    stream = rows(model, 2)
    acted = np.flatnonzero(~stream["is_last"])[:-1]
    np.testing.assert_array_equal(stream["action_masks"][acted], stream["observation0"][acted])
    assert not stream["action_masks"][stream["is_last"]].any()


def test_random_actions_are_uniform_over_the_legal_ones():
    codec, rng = tiny(env=Picky(spaces.Discrete(5))).policy.actions, np.random.default_rng(0)
    drawn = codec.made_legal(codec.random(3000, rng), np.tile([False, True, False, True, True], (3000, 1)), rng)
    np.testing.assert_allclose(np.bincount(drawn) / 3000, [0, 1 / 3, 0, 1 / 3, 1 / 3], atol=0.03)


def test_the_distribution_shares_all_its_probability_among_the_legal_classes():
    distribution, logits = Categorical([[4]], unimix=0.2), torch.tensor([9.0, 1, 9, 3]).log()
    output = distribution.restricted(logits, torch.tensor([-1.0, 1, -1, 1]))
    expected = torch.tensor([0, 0.8 * 0.25 + 0.1, 0, 0.8 * 0.75 + 0.1])
    assert_close(distribution.probs(output)[0].flatten(), expected)
    assert_close(distribution.saturation(output), logits[3].square())
    assert [distribution.draw(output, torch.tensor([u])).argmax() for u in (0.0, 1.0)] == [1, 3]
    nothing_legal = distribution.restricted(logits, torch.tensor([-3.0, -1, -2, -4]))
    assert distribution.probs(nothing_legal)[0].flatten().tolist() == [0, 1, 0, 0]


def test_imagination_learns_which_actions_are_legal():
    model = tiny(env=Parity(), learning_starts=100, learning_rate=1e-2).learn(100)
    model.train(150)
    # The actor likes action 2 best, so only the predicted masks keep it from that at even steps.
    assert model.imagine([0.0], horizon=4).actions.tolist() == [1, 2, 1, 2]
    assert model.predict([0.0], deterministic=True)[0] == 1
    dream = DreamEnv(model, deterministic=True)
    dream.reset()
    assert get_action_masks(dream).tolist() == [True, True, False]
    dream.step(1)
    assert get_action_masks(dream).tolist() == [False, True, True]
    (dreams := DreamVecEnv(model, 2, deterministic=True)).reset()
    assert get_action_masks(dreams).tolist() == [[True, True, False]] * 2
    assert not is_masking_supported(DreamEnv(tiny().learn(10)))


def test_sb3_contribs_evaluation_and_callback_and_our_own_evaluation_send_legal_actions():
    callback = MaskableEvalCallback(make_vec_env(Picky), eval_freq=20, n_eval_episodes=1, verbose=0)
    model = tiny(env=Picky()).learn(20, callback)
    assert np.isfinite(callback.last_mean_reward)
    assert evaluate_policy(model, make_vec_env(Picky, 2), 2, False, return_episode_rewards=True)[1] == [7, 7]
    assert len(evaluate_world_model(model, make_vec_env(Picky, 2), 2, 2, deterministic=False).returns)


@pytest.mark.parametrize("masking", ["auto", False])
def test_predict_heeds_the_masks_that_it_is_given(masking):
    model = tiny(env=InvalidActionEnvMultiBinary(3), action_masking=masking)
    for _ in range(5):
        assert model.predict([0, 0, 0], action_masks=[0, 1, 1, 0, 0, 1])[0].tolist() == [1, 0, 1]


def test_masks_resume_exactly_and_take_the_fast_path(tmp_path):
    assert_resumes_exactly(lambda: tiny(env=Picky(), exploration_noise=0.3), tmp_path)
    assert_fast_path_agrees(partial(tiny, env=Picky()))


def test_the_exported_graph_takes_masks(tmp_path):
    env = Picky()
    perturb((model := tiny(env=env)).policy)
    observations = np.stack([env.reset(seed=seed)[0] for seed in range(20)])
    masks = observations.astype(bool)[::-1].copy()
    actions = first_exported_step(model, tmp_path, observation=observations, action_masks=masks)["action"]
    np.testing.assert_array_equal(actions, model.predict(observations, deterministic=True, action_masks=masks)[0])
    assert all(map(env.allows, masks, actions))


def test_recorded_episodes_bring_their_masks_or_leave_them_unknown(tmp_path):
    episode = dict(
        observations=np.zeros((3, 1)), actions=[0, 2], rewards=[0, 2], terminations=[0, 0], truncations=[0, 1]
    )
    model = tiny(env=Parity()).add_episodes([episode | dict(action_masks=[[1, 1, 0], [0, 1, 1]]), episode])
    model.save_replay_buffer(tmp_path / "replay")
    for agent in (model, tiny(env=Parity()).add_episodes(tmp_path / "replay.pkl")):
        assert rows(agent)["action_masks"].tolist() == [[1, 1, 0], [0, 1, 1]] + [[0, 0, 0]] * 4


def test_an_agent_that_was_saved_without_masks_stays_so(tmp_path):
    tiny(env=InvalidActionEnvDiscrete(4), action_masking=False).save(tmp_path / "agent")
    assert Dreamer.load(tmp_path / "agent", InvalidActionEnvDiscrete(4)).policy.mask_head is None


@pytest.mark.parametrize(
    ("mask", "message"),
    [([True] * 2, r"shape \(1, 2\). Expected \(3,\)"), ([False] * 3, "forbids every class"), ([0, 1, 2], "holds 2")],
)
def test_a_bad_mask_is_refused_before_the_step(mask, message):
    env = Parity()
    env.action_masks = lambda: mask
    with pytest.raises(DreamerError, match=message):
        tiny(env=env).learn(5)
    assert env.steps == 0


def test_masking_is_refused_where_there_is_nothing_to_mask():
    with pytest.raises(DreamerError, match="ActionMasker"):
        tiny(env=Echo(discrete=True), action_masking=True)
    with pytest.raises(DreamerError, match="needs discrete actions"):
        tiny(action_masking=True)
    with pytest.raises(DreamerError, match="needs discrete actions"):
        tiny().predict(np.zeros(4), action_masks=[True])
