"""Agents on maps, however an env gives them."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from benchmarks.known_maps import Coins, SlipperyRoom
from sb3_dreamer import DreamEnv, Dreamer, evaluate_world_model, export_onnx
from tests.helpers import perturb, tiny, weights
from tests.tasks import AnySpaces, PixelCorridor
from tests.test_export import assert_matches_predict
from tests.test_resume import reloaded

FORMS = {
    "codes": SlipperyRoom,
    "fractions": lambda: TransformObservation(SlipperyRoom(), lambda x: x / 10, spaces.Box(0, 1, (7, 7), np.float64)),
    "flat classes": lambda: TransformObservation(SlipperyRoom(), np.ravel, spaces.MultiDiscrete([4] * 49)),
    "flat layers": Coins,
    "flags": lambda: TransformObservation(Coins(), lambda x: x.reshape(6, 6, 2).T > 0, spaces.MultiBinary((2, 6, 6))),
    "many flags": lambda: TransformObservation(
        Coins(), lambda x: np.pad(x.reshape(6, 6, 2), [(3, 3), (3, 3), (0, 0)]), spaces.MultiBinary((12, 12, 2))
    ),
    "picture": lambda: TransformObservation(
        SlipperyRoom(), lambda x: (80 * x[..., None]).astype(np.uint8), spaces.Box(0, 255, (7, 7, 1), np.uint8)
    ),
    "beside a sensor": lambda: TransformObservation(
        SlipperyRoom(),
        lambda x: dict(a=np.array([350.5 + (x == 2).argmax()]), map=x),
        spaces.Dict(a=spaces.Box(0, 400, (1,), np.float64), map=SlipperyRoom.observation_space),
    ),
}


def surveyed(env, read_maps=None, **changes):
    """Give an agent that has made its first few updates. Its latent has room for these envs' sensors."""
    networks = dict(latent_size=80) | ({} if read_maps is None else dict(read_maps=read_maps))
    return tiny(env=env, policy_kwargs=networks, learning_starts=300, **changes).learn(312)


def legend_of(model):
    return model.policy.world_model.preprocessor.legend


class Counter(gym.Env):
    """Shows a place on a line of 100 as a one-hot."""

    observation_space, action_space = spaces.Box(0, 1, (100,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(100)
        return self.step(0)[0], {}

    def step(self, action):
        self.place = np.clip(self.place + 2 * action - 1, 0, 99)
        return np.eye(100, dtype=np.float32)[self.place], 0.0, False, self.np_random.random() < 0.1, {}


@pytest.mark.parametrize("form", FORMS)
def test_a_map_and_its_agent_are_found_and_a_state_holds_it_exactly(form):
    model, env = surveyed(FORMS[form]()), FORMS[form]()
    world, codec = model.policy.world_model, model.policy.observations
    assert legend_of(model).is_map
    assert world.rssm.view.agent.argmax() == (1 if isinstance(env.unwrapped, SlipperyRoom) else 0)
    assert world.rssm.rules.is_single[:2].tolist() == [isinstance(env.unwrapped, Coins), True]
    seen = model.get_env().reset()
    state = model.policy.memory_from_arrays(model.predict(seen)[1], 1).state
    for each in (state, world.rssm.unpack(world.rssm.pack(state))):
        assert_close(each.stochastic, state.stochastic)
        for key, values in codec.from_tensors(torch.no_grad()(world.decode)(each)).items():
            np.testing.assert_allclose(values, codec.split(seen)[key], rtol=1e-6)
    dream = DreamEnv(model)
    dream.reset(seed=0)
    dreamt, real = (np.float32(each["map"] if codec.is_dict else each) for each in (dream.step(0)[0], seen))
    assert np.isin(dreamt, real).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: AnySpaces(spaces.Box(0, 1, (5, 4)), spaces.Discrete(3)),
        lambda: AnySpaces(spaces.MultiBinary(25), spaces.Discrete(3)),
        lambda: AnySpaces(spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.Discrete(3)),
        PixelCorridor,
        lambda: TransformObservation(SlipperyRoom(), lambda x: x + 2**30, spaces.Box(0, 2**31, (7, 7), np.int64)),
        Counter,
        lambda: VecNormalize(make_vec_env(SlipperyRoom)),
    ],
    ids=[
        "readings",
        "flags that jump",
        "a photograph",
        "things of many pixels",
        "huge codes",
        "a line",
        "VecNormalize",
    ],
)
def test_what_only_looks_like_a_map_is_read_as_before(make):
    model, plain = surveyed(make()), surveyed(make(), read_maps=False)
    assert not legend_of(model).is_map
    assert legend_of(plain) is None
    seen = model.replay_buffer.sample(4).observation
    ours, theirs = (each.policy.world_model.preprocessor for each in (model, plain))
    theirs.load_state_dict(ours.state_dict(), strict=False)
    scaled = ours(seen)
    assert not scaled.pop("map").any()
    assert_close(scaled, theirs(seen))
    assert "train/map_surprise" not in model.logger.name_to_value


@pytest.mark.parametrize("column_first", [False, True])
def test_a_position_beside_the_map_is_drawn_on_it_in_the_right_order(column_first, tmp_path):
    def apart(x):
        place = np.argwhere(x == 2)[0, :: -1 if column_first else 1]
        return dict(at=np.float32(place), level=np.float32([0.5, 2.5]), room=x * (x != 2))

    pair = spaces.Box(0, 6, (2,))
    space = spaces.Dict(at=pair, level=pair, room=SlipperyRoom.observation_space)
    model, room = surveyed(TransformObservation(SlipperyRoom(), apart, space)), SlipperyRoom().reset(seed=3)[0]
    world = model.policy.world_model
    assert legend_of(model).markers.is_drawn.tolist() == [1, 0]
    state = model.policy.memory_from_arrays(model.predict(apart(room))[1], 1).state
    agent = world.rssm.view.agent @ world.rssm.parts(state)[2].view(-1, 49)
    assert (room != room.T)[room == 2]
    np.testing.assert_array_equal(agent.view(7, 7), room == 2)
    decoded = model.policy.observations.from_tensors(torch.no_grad()(world.decode)(state))
    np.testing.assert_equal({key: values[0] for key, values in decoded.items()}, apart(room))
    export_onnx(model, tmp_path / "agent.onnx")
    session, seen = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), apart(room)
    feed = {f"observation.{key}": values[None] for key, values in seen.items()}
    ours = np.concatenate(model.predict(seen, deterministic=True)[1], -1)
    theirs = session.run(["next_state"], feed | dict(state=0 * ours, episode_start=np.array([True])))[0]
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_a_thing_that_is_in_sight_only_later_does_not_become_the_agent():
    shown = []
    env = TransformObservation(SlipperyRoom(), lambda x: x * ((x != 2) | bool(shown)), SlipperyRoom.observation_space)
    model = surveyed(env, buffer_size=320)
    shown.append(True)
    model.learn(450, reset_num_timesteps=False)
    assert legend_of(model).code.tolist() == [1, 3, 2]
    assert model.policy.world_model.rssm.view.has_no_agent


def test_two_counts_are_no_position():
    space = spaces.Dict(stocks=spaces.Box(0, 4, (2,), np.int64), around=spaces.Box(0, 2, (5, 5), np.int64))
    legend = legend_of(surveyed(AnySpaces(space, spaces.Discrete(2))))
    assert legend.is_map
    assert not legend.markers.is_drawn.any()


def test_goals_that_hindsight_swaps_are_read_as_sensors():
    def with_goals(x):
        return dict(observation=x, achieved_goal=x * (x == 2), desired_goal=x * (x == 3))

    grids = spaces.Dict(dict.fromkeys(with_goals(0), SlipperyRoom.observation_space))
    env = TransformObservation(SlipperyRoom(), with_goals, grids)
    env.unwrapped.compute_reward = lambda achieved, desired, _: (achieved * desired).any((-1, -2)).astype(float)
    assert legend_of(surveyed(env)).is_map
    assert not legend_of(surveyed(env, goal_relabeling=True)).is_map


def test_a_new_code_takes_a_free_plane_and_one_too_many_ends_the_map():
    marks = []
    space = spaces.Box(0, 3, (7, 7))
    env = TransformObservation(SlipperyRoom(), lambda x: np.where(x == 3, marks[-1], x).astype(np.float32), space)
    marks.append(3)
    model = surveyed(env)
    for mark, codes, is_map in [(0.5, [1, 2, 3, 0.5], True), (0.25, [1, 2, 3, 0.5], False)]:
        marks.append(mark)
        model.learn(90, reset_num_timesteps=False)
        assert (legend_of(model).code.tolist(), bool(legend_of(model).is_map)) == (codes, is_map)
    assert np.isfinite(model.logger.name_to_value["train/reward_loss"])


@pytest.mark.parametrize(
    "changes",
    [
        dict(env=AnySpaces(SlipperyRoom.observation_space, spaces.Box(-1, 1, (2,)))),
        dict(env=SlipperyRoom(), policy_kwargs=dict(features_extractor_class=FlattenExtractor)),
        dict(env=SlipperyRoom(), preset="dreamer-v3"),
    ],
    ids=["continuous actions", "extractor", "published"],
)
def test_other_agents_read_no_map(changes):
    assert legend_of(tiny(**changes)) is None


@pytest.mark.parametrize(
    "changes",
    [
        dict(exploration="plan2explore"),
        dict(representation="decoder_free"),
        dict(async_collection=True),
        dict(precision="bfloat16"),
        dict(replay_buffer_kwargs=dict(store_latents=False)),
    ],
    ids=str,
)
def test_other_features_train_on_a_map(changes):
    model = tiny(env=make_vec_env(SlipperyRoom, 2), **changes)
    before = weights(model)
    after = weights(model.learn(60))
    rules = [f"world_model.rssm.rules.{name}" for name, _ in model.policy.world_model.rssm.rules.named_parameters()]
    assert [name for name in rules if torch.equal(before[name], after[name]) and "afar" not in name] == []
    assert all(each.isfinite().all() for each in after.values())


def test_a_stopped_run_is_the_unbroken_one(tmp_path):
    unbroken = tiny(env=Coins()).learn(330)
    model = tiny(env=Coins())
    model.learn(330, lambda *_: model.num_timesteps < 250)
    model = reloaded(model, tmp_path, force_reset=False).learn(None, reset_num_timesteps=False)
    assert legend_of(model).is_map
    assert_close(model.get_parameters(), unbroken.get_parameters(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["codes", "flags"])
def test_the_kernels_take_the_same_steps_as_the_plain_modules(form):
    plain, fast = (surveyed(FORMS[form](), compile=each, adam_eps=1e-3) for each in (False, True))
    assert fast._trainer.learner.fast_path.captured["update"].recordings
    assert_close(weights(fast), weights(plain), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("form", ["flat layers", "flat classes"])
def test_an_exported_agent_acts_alike(form, tmp_path):
    model = surveyed(FORMS[form]())
    perturb(model.policy, 0.2)
    export_onnx(model, tmp_path / "agent.onnx")
    space = spaces.Box(0, 1, (72,)) if form == "flat layers" else model.observation_space
    if form == "flat layers":
        space.sample = lambda: space.np_random.permutation(np.arange(72) < 2).astype(np.float32)
    assert_matches_predict(tmp_path / "agent.onnx", model, space)


def test_the_dream_learns_that_walls_stop_the_agent_and_that_it_slips():
    settings = dict(horizon=1, imagination_fraction=0.01, learning_starts=2000, batch_size=8, seed=0, device="cpu")
    model = Dreamer("MlpPolicy", SlipperyRoom(), **settings).learn(2500)
    rooms = [(env := SlipperyRoom(), env.reset(seed=seed)[0]) for seed in range(1000, 2000)]
    dreamt = model.imagine([[seen] for _, seen in rooms], None, np.zeros((1000, 1), int), deterministic=False, seed=0)
    agents = np.reshape(dreamt.observations, (-1, 7, 7)) == 2
    assert np.mean(agents.sum((1, 2)) == 1) > 0.95
    went_right = {True: [], False: []}  # by whether a wall is there
    for (env, _), agent in zip(rooms, agents, strict=True):
        if (right := (env.place[0], env.place[1] + 1))[1] < 7:
            went_right[right in env.walls].append(agent[right])
    assert np.mean(went_right[True]) < 0.15
    assert np.mean(went_right[False]) == pytest.approx(0.85, abs=0.08)
    assert evaluate_world_model(model, SlipperyRoom(), n_episodes=2, horizon=2)
