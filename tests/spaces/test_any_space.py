import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.maths.action_distributions import Categorical
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.observations import ObservationCodec
from tests.helpers import rows, tiny
from tests.tasks import AnySpaces

CPU = torch.device("cpu")


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


OBSERVATIONS = {
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "rank 4": spaces.Box(-1, 1, (2, 3, 1, 2), np.float16),
    "integers": spaces.Box(-5, 1000, (3,), np.int64),
    "booleans": spaces.Box(0, 1, (3,), bool),
    "bytes": image(128),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 7]]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "channels last": image(21, 13, 3),
    "channels first": image(1, 9, 17),
    "many channels last": image(7, 7, 12),
    "many channels first": image(12, 7, 7),
    "grey": image(10, 12),
    "stack": image(2, 8, 8, 3),
    "mixed": spaces.Dict(
        {
            "front.camera": image(8, 8, 3),
            "forward": image(2, 8, 8),
            "": image(16, 10, 1),
            "reward": spaces.Box(-1, 1, ()),
            "is_first": spaces.Discrete(3, start=1),
            "vector": spaces.MultiBinary(2),
            7: spaces.MultiDiscrete([2, 3]),
        }
    ),
    "images last": spaces.Dict(a=image(8, 8, 3), b=image(8, 8, 1), c=spaces.Box(-1, 1, (2,))),
}
ACTIONS = {
    "scalar": spaces.Box(2, 3, (), np.float64),
    "matrix": spaces.Box(np.float32([[-1, 0], [5, 0.1]]), np.float32([[1.1, 100], [5, 0.3]])),
    "integers": spaces.Box(-3, 4, (2,), np.int32),
    "discrete": spaces.Discrete(4, start=-7),
    "one choice": spaces.Discrete(1),
    "multi-discrete": spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[1, -2], [0, 9]]),
    "multi-binary": spaces.MultiBinary([2, 2]),
}
CASES = [pytest.param(space, ACTIONS["discrete"], id=f"observe {name}") for name, space in OBSERVATIONS.items()]
CASES += [pytest.param(OBSERVATIONS["scalar"], space, id=f"act {name}") for name, space in ACTIONS.items()]


@pytest.mark.parametrize(("observation_space", "action_space"), CASES)
def test_an_env_trains_saves_loads_and_predicts_with_no_glue(observation_space, action_space, tmp_path):
    def make():
        return Monitor(AnySpaces(observation_space, action_space))

    model = tiny(env=DummyVecEnv([make, make]), exploration_noise=0.3).learn(20)
    assert model.optimizers.applied == 2
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = Dreamer.load(tmp_path / "agent", DummyVecEnv([make, make]))
    loaded.load_replay_buffer(tmp_path / "replay", truncate_last_traj=False)
    np.testing.assert_equal(rows(loaded), rows(model))

    observation, _ = make().reset()
    action, _ = loaded.predict(observation, deterministic=True)
    assert (action.shape, action.dtype) == (action_space.shape, action_space.dtype)
    assert action_space.contains(action)
    assert np.array_equal(action, model.predict(observation, deterministic=True)[0])
    assert evaluate_policy(loaded, DummyVecEnv([make] * 3), 3) == (5, 0)


def test_entries_are_joined_in_sorted_key_order_and_classes_count_from_their_start():
    codec = ObservationCodec(
        spaces.Dict([("z", spaces.Box(0, 9, ())), ("a", spaces.Box(0, 9, (1, 2))), ("d", spaces.Discrete(3, start=5))])
    )
    tensors = codec.to_tensors(codec.as_batch({"d": 6, "z": 3.0, "a": [[1, 2]]})[0], CPU)
    assert tensors["vector"].tolist() == [[1, 2, 3]]
    assert tensors["discrete0"].flatten().tolist() == [0, 1, 0]


@pytest.mark.parametrize("shape", [(9, 17, 3), (7, 7, 12)])
def test_both_layouts_and_negative_strides_give_the_same_picture(shape):
    picture = image(*shape).sample()[::-1]
    first = picture.transpose(2, 0, 1)
    for space, value in [(image(*shape), picture), (image(*first.shape), first), (image(*first.shape), picture)]:
        codec = ObservationCodec(tiny(env=AnySpaces(space, ACTIONS["discrete"])).observation_space)
        assert np.array_equal(codec.to_tensors(codec.as_batch(value)[0], CPU)["image0"][0], picture)


def test_box_actions_map_affinely_onto_their_bounds():
    codec = action_codec(spaces.Box(np.float32([-1, 0, 10]), np.float32([3, 100, 20])))
    assert codec.to_env(codec.to_stored(torch.tensor([[-1.0, 0.5, 1.0]]))).tolist() == [[-1, 75, 20]]


def test_discrete_actions_survive_the_round_trip_and_cover_their_space():
    codec = action_codec(ACTIONS["multi-discrete"])
    stored = codec.random(500, np.random.default_rng(0))
    assert len(np.unique(stored, axis=0)) == 2 * 5 * 3
    assert np.array_equal(codec.to_stored(codec.to_model(stored, CPU)), stored)


@pytest.mark.parametrize("pad_classes", [False, True])
def test_uneven_variables_cost_their_own_classes_and_come_back_in_their_own_order(pad_classes):
    space = spaces.MultiDiscrete([2, 100, 3, 2, 4], start=[0, -5, 1, 0, 0], seed=0)
    values, width = np.array([space.sample() for _ in range(50)]), 500 if pad_classes else 2 * 2 + 2 * 4 + 100
    actions, observations = action_codec(space, pad_classes), ObservationCodec(space, pad_classes)
    one_hots, tensors = actions.to_model(values, CPU), observations.to_tensors({None: values}, CPU)
    assert torch.equal(one_hots, torch.cat([tensor.flatten(1) for tensor in tensors.values()], 1))
    assert one_hots.shape == (50, width)
    assert_close(observations.to_tensors_in_graph({None: torch.tensor(values)}), tensors)
    distribution = Categorical(actions.grouped_classes, 0.0)
    drawn = distribution.draw(99 * one_hots, torch.rand(50, 5))
    for found in (actions.to_stored(drawn), actions.to_env_tensor(drawn), observations.from_tensors(tensors)[None]):
        assert np.array_equal(found, values)
    assert_close(distribution.log_prob(0 * one_hots, drawn), torch.full((50,), -np.log(2 * 100 * 3 * 2 * 4)))
