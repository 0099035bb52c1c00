import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.dream.units import Units
from tests.dream.helpers import MIXED, PICTURE, SPACE_PAIRS, Walk, exact, hold_output, plain, trained, untrained
from tests.helpers import VERSIONS, perturb, tiny
from tests.tasks import AnySpaces, Corridor, Echo, Reach

RNG = np.random.default_rng(0)
OBSERVATIONS, ACTIONS = RNG.normal(size=(3, 6, 4)), RNG.uniform(-2, 2, (3, 5, 1))  # for Echo's spaces


@pytest.fixture(scope="module")
def model():
    return untrained()


def test_predictions_follow_the_given_actions():
    plans = np.array([[-0.25, -0.25, -0.25], [0, 0, 0], [0.2, -0.2, 0.2]])[..., None]
    dream = trained(Reach).imagine(np.ones(1), future_actions=plans)
    positions = 1 + plans.cumsum(1)
    assert dream.observations == pytest.approx(positions, abs=0.12)
    assert dream.rewards == pytest.approx(1 - abs(positions[..., 0]), abs=0.12)
    assert dream.actions == pytest.approx(plans)


def test_a_discrete_world_is_predicted_with_its_rewards_and_its_ending():
    dream = trained(Corridor).imagine([[2, 1], [1, 1]], [0], [1, 1, 1])
    assert dream.observations.tolist() == [[2, 1], [3, 1], [4, 1]]
    assert dream.rewards == pytest.approx([0, 0, 1], abs=0.15)
    assert dream.continues == pytest.approx([1, 1, 0], abs=0.1)


@pytest.mark.parametrize("preset", ["MlpPolicy", *VERSIONS])
def test_latents_and_the_policys_first_action_are_those_of_acting(preset):
    perturb((model := tiny(preset)).policy)
    state, actions, latents = None, [], []
    for observation in OBSERVATIONS[0]:
        action, state = model.predict(observation, state, deterministic=True)
        actions.append(action)
        latents.append(np.concatenate(state[:2], -1)[0])
    assert model.encode(OBSERVATIONS[0], actions[:-1]) == pytest.approx(np.array(latents), abs=1e-5)
    dream = model.imagine(OBSERVATIONS[0], actions[:-1])
    assert (len(dream.actions), dream.actions[0]) == (model.horizon, pytest.approx(actions[-1], abs=1e-5))
    assert model.imagine(OBSERVATIONS[0], actions[:-1], dream.actions).latents == pytest.approx(dream.latents, abs=1e-5)


def test_no_step_depends_on_what_comes_after_it(model):
    observations, actions = OBSERVATIONS[0].copy(), ACTIONS[0].copy()
    observations[3:], actions[3:] = 7, 2
    changed = model.encode(observations, actions) != model.encode(OBSERVATIONS[0], ACTIONS[0])
    assert changed.any(-1).tolist() == [False] * 3 + [True] * 3
    first, second = (model.imagine(observations[0], None, plan).observations for plan in (actions, ACTIONS[0]))
    assert (first != second).any(-1).tolist() == [False] * 3 + [True] * 2


def test_a_batch_gives_what_its_sequences_give_alone(model):
    latents, dream = model.encode(OBSERVATIONS, ACTIONS), model.imagine(OBSERVATIONS, ACTIONS, ACTIONS[:, :2])
    for index, (observations, actions) in enumerate(zip(OBSERVATIONS, ACTIONS, strict=True)):
        assert latents[index] == pytest.approx(model.encode(observations, actions), abs=1e-5)
        alone = model.imagine(observations, actions, actions[:2])
        assert dream.observations[index] == pytest.approx(alone.observations, abs=1e-4)
    shared = model.imagine(OBSERVATIONS, ACTIONS, ACTIONS[1, :2])
    assert shared.rewards[1] == pytest.approx(dream.rewards[1], abs=1e-5)
    assert model.imagine(OBSERVATIONS[:, :1], horizon=7).rewards.shape == (3, 7)


def test_sampling_repeats_by_its_seed_and_uses_no_other_generator(model):
    before = torch.get_rng_state()
    first, again, other, unseeded, unseeded_too = (
        model.imagine(OBSERVATIONS[0, 0], deterministic=False, seed=seed).latents for seed in (1, 1, 2, None, None)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(unseeded, unseeded_too)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("in_continue", [False, True])
def test_symlog_vec_normalize_tanh_and_gamma_are_undone(in_continue):
    env = VecNormalize(DummyVecEnv([Echo]), epsilon=0)
    model = plain(
        env=env,
        reward_transform="tanh",
        gamma=0.8,
        discount_in_continue=in_continue,
        policy_kwargs={"symlog_observations": True},
    )
    env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 10, 4, 9
    world_model = model.policy.world_model
    hold_output(world_model.decoder, [math.log(3), -math.log(2), 0, 0])  # the symlog of 2, -1, 0, 0
    hold_output(world_model.reward_head, [math.tanh(0.5)])
    hold_output(world_model.continue_head, [math.log(0.6 / 0.4)])
    dream = model.imagine(np.zeros(4), horizon=1)
    assert dream.observations[0] == pytest.approx([14, 8, 10, 10])
    assert dream.rewards == pytest.approx([1.5], abs=1e-5)
    assert dream.continues == pytest.approx([0.75 if in_continue else 0.6])
    _, state = model.predict(np.full(4, 3.0), deterministic=True)
    assert model.encode(np.full(4, 16.0), None) == pytest.approx(np.concatenate(state[:2], -1), abs=1e-5)


def test_float64_sensors_keep_a_change_of_a_billionth():
    walk = Walk(offset=-1e15, unit=1e6)
    model, context = exact(walk), walk.offset + walk.unit * np.array([[0.0, 0], [1, 1]])
    assert model.encode(context, [1])[:, -2:] == pytest.approx(np.array([[0, 0], [1, 1]]), abs=1e-5)
    dreamt = model.imagine(context, [1], [0, 1]).observations
    assert (dreamt - walk.offset) / walk.unit == pytest.approx(np.array([[1, 2], [2, 3]]), abs=1e-5)


def test_a_sampled_dream_shows_each_class_as_often_as_the_decoder_expects():
    model = plain(AnySpaces(spaces.Discrete(3), spaces.Discrete(2)))
    hold_output(model.policy.world_model.decoder, np.log([0.1, 0.7, 0.2]))
    drawn = model.imagine(np.zeros((500, 1), int), horizon=4, deterministic=False, seed=0).observations
    assert np.bincount(drawn.ravel()) / drawn.size == pytest.approx([0.1, 0.7, 0.2], abs=0.04)
    assert model.imagine(0, horizon=2).observations.tolist() == [1, 1]


IMAGE_SHAPES = [(12, 16), (3, 12, 16), (2, 12, 16, 3), (2, 3, 12, 16)]


@pytest.mark.parametrize("space", [MIXED, *(spaces.Box(0, 255, shape, np.uint8) for shape in IMAGE_SHAPES)])
def test_a_perfect_decoder_would_give_the_observation_back(space):
    policy = tiny(env=AnySpaces(space, spaces.Discrete(2))).policy
    samples = [policy.observations.split(policy.observation_space.sample()) for _ in range(5)]
    entries = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
    units = Units(policy, None)
    back = units.observation_to_env(
        (scaling := policy.world_model.preprocessor).inverse(scaling(units.observation_to_model(entries)))
    )
    for key, values in entries.items():
        assert (back[key].dtype, back[key].shape) == (values.dtype, values.shape)
        assert np.allclose(back[key], values, rtol=0, atol=1e-6)


def test_a_class_that_a_variable_does_not_have_is_never_predicted():
    env = AnySpaces(spaces.MultiDiscrete([3, 4], start=[5, 0]), spaces.Discrete(2))
    model = tiny(env=env, policy_kwargs=dict(discrete_sensors=False))
    hold_output(model.policy.world_model.decoder, [0.0, 0, 1, 1, 2, 2, 3, 3])  # (K, V): the last is best for both
    assert model.imagine([5, 0], horizon=1).observations.tolist() == [[7, 3]]
    dreamt = tiny(env=env).imagine([5, 0], horizon=100, deterministic=False, seed=0).observations
    assert [np.unique(variable).tolist() for variable in dreamt.T] == [[5, 6, 7], [0, 1, 2, 3]]


@pytest.mark.parametrize("name", SPACE_PAIRS)
def test_a_loaded_agent_dreams_in_the_envs_own_spaces(name, tmp_path):
    observation_space, action_space = SPACE_PAIRS[name]
    (original := untrained(AnySpaces(observation_space, action_space))).save(tmp_path / "agent")
    context = [observation_space.sample() for _ in range(3)], [action_space.sample() for _ in range(2)]
    dream = Dreamer.load(tmp_path / "agent", device="cpu").imagine(*context, horizon=4)
    assert np.array_equal(dream.latents, original.imagine(*context, horizon=4).latents)
    assert all(action_space.contains(action) for action in dream.actions)
    for key, space in observation_space.items() if name == "mixed" else [(None, observation_space)]:
        values = dream.observations[key] if key else dream.observations
        assert (values.shape, values.dtype) == ((4, *space.shape), space.dtype)


def test_pictures_come_back_laid_out_as_they_were_given():
    model, picture = untrained(AnySpaces(PICTURE, spaces.Discrete(2))), PICTURE.sample()
    last, first = (model.imagine(given).observations for given in (picture, picture.transpose(2, 0, 1)))
    assert np.array_equal(last.transpose(0, 3, 1, 2), first)


def test_without_a_decoder_only_the_observations_are_refused():
    dream = untrained(representation="decoder_free").imagine(OBSERVATIONS[0], ACTIONS[0], horizon=2)
    assert dream.rewards.shape == dream.continues.shape == (2,)
    with pytest.raises(DreamerError, match="decoder_free"):
        _ = dream.observations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(observations=np.zeros((6, 5))), r"shape \(6, 5\). Expected \(4,\)"),
        (dict(observations=np.zeros((1, 1, 6, 4))), r"Expected \(4,\)"),
        (dict(observations=np.zeros((0, 4))), "at least one observation"),
        (dict(observations=(np.zeros(4), {})), "makes no array"),
        (dict(observations=np.full((6, 4), np.nan)), "NaN"),
        (dict(actions=None), "need the 5 actions between them"),
        (dict(actions=np.zeros((6, 1))), r"shape \(6, 1\). Expected \(5, 1\)"),
        (dict(actions=[]), r"Expected \(5, 1\)"),
        (dict(future_actions=np.zeros(3)), r"Expected \(n, 1\) or \(n, n, 1\)"),
        (dict(future_actions=np.zeros((0, 1))), r"future_actions has shape \(0, 1\)"),
        (dict(observations=OBSERVATIONS, actions=ACTIONS, future_actions=ACTIONS[:2]), r"\(3, n, 1\)"),
        (dict(future_actions=ACTIONS[0], horizon=5), "not both"),
        (dict(horizon=0), "horizon must be a whole number"),
        (dict(seed=-1), "seed must be a whole number"),
    ],
)
def test_bad_input_is_told_what_was_expected(model, arguments, message):
    with pytest.raises(DreamerError, match=message):
        model.imagine(**dict(observations=OBSERVATIONS[0], actions=ACTIONS[0]) | arguments)


def test_wrong_keys_classes_and_pixels_are_refused():
    model, sample = tiny(env=AnySpaces(MIXED, spaces.Discrete(2, start=1))), MIXED.sample()
    for observation, plan, message in [
        ({"picture": sample["picture"]}, [1], r"with the keys \['count'"),
        (sample | {"mode": 2}, [1], r"observations\['mode'\] holds 2. That is outside Discrete"),
        (sample | {"mode": [0, 0]}, [1], "must share their leading axes"),
        (sample | {"picture": sample["picture"] / 255}, [1], "uint8, which cannot hold"),
        (sample, [0], "outside Discrete"),
        (sample, [1.5], "holds 1.5"),
    ]:
        with pytest.raises(DreamerError, match=message):
            model.imagine(observation, None, plan)
