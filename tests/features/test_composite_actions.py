import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from torch.testing import assert_close

from sb3_dreamer import DreamCallback, DreamEnv, DreamerError, DreamVecEnv, evaluate_world_model
from sb3_dreamer.maths.action_distributions import Categorical, Gaussian
from sb3_dreamer.maths.mixed_actions import Mixed
from tests.features.helpers import assert_fast_path_agrees, assert_resumes_exactly, first_exported_step
from tests.helpers import perturb, rows, tiny

TOOL = spaces.Dict(force=spaces.Box(0, 4, (1,)), tool=spaces.Discrete(3, start=5))
NESTED = spaces.Tuple(
    [
        spaces.Box(-1, 3, (2, 2)),
        spaces.Dict(z=spaces.MultiDiscrete([2, 5], start=[-1, 3]), a=spaces.Box(0, 9, (2,), np.int32)),
        spaces.MultiBinary(2),
        spaces.Box(-1, 1, ()),
    ]
)
ONLY_BOXES, ONLY_CLASSES = (spaces.Tuple([part, part]) for part in TOOL.values())


class Workshop(gym.Env):
    """Insists on actions from its space, keeps them, and says that it has carried out ``executed``."""

    observation_space = spaces.Box(-9, 9, (1,))

    def __init__(self, space=TOOL, executed=None):
        self.action_space, self.executed, self.taken = space, executed, []

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.taken.append(copy.deepcopy(action))
        self.steps += 1
        reward = float(spaces.flatten(self.action_space, action)[0])
        return np.float32([self.steps]), reward, False, self.steps == 5, {"action": self.executed}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("preset", "space", "changes"),
    [
        ("MlpPolicy", NESTED, dict(exploration_noise=0.3, action_noise=NormalActionNoise(np.zeros(7), np.ones(7)))),
        ("MlpPolicy", TOOL, dict(async_collection=True, exploration="plan2explore")),
        ("dreamer-v1", ONLY_BOXES, {}),
        ("dreamer-v2", ONLY_CLASSES, {}),
        ("dreamer-v3", NESTED, {}),
    ],
)
def test_the_env_gets_actions_from_its_space_and_replay_gives_them_back(preset, space, changes):
    env = make_vec_env(partial(Workshop, space), 2)
    model, seen = tiny(preset, env, **changes).learn(30), []
    assert model.optimizers.applied > 0 == model.optimizers.skipped
    model.relabel_rewards(lambda before, actions, after: seen.append(actions) or after)
    stored = gym.vector.utils.iterate(gym.vector.utils.batch_space(space, 15), seen[1])
    taken = env.envs[1].unwrapped.taken
    np.testing.assert_equal(list(stored), taken)
    assert len({str(action) for action in taken}) > 3
    assert space.contains(model.predict(np.zeros(1))[0])
    assert evaluate_policy(model, env, 2, return_episode_rewards=True)[1] == [5, 5]


def test_the_mixed_distribution_is_the_product_of_its_parts():
    distribution = Mixed(Categorical([[3]], 0.0), Gaussian(2))
    output = torch.randn(5, 7, requires_grad=True)
    draw = distribution.draw(output, distribution.noise((5,), output.device, None))
    classes = torch.distributions.OneHotCategorical(logits=output[:, :3])
    normal = torch.distributions.Normal(*distribution.continuous.mean_and_std(output[:, 3:]))
    expected = classes.log_prob(draw[:, :3]) + normal.log_prob(draw[:, 3:]).sum(-1)
    assert_close(distribution.log_prob(output, draw), expected)
    assert_close(distribution.entropy(output, draw), classes.entropy() + normal.entropy().sum(-1))


@pytest.mark.parametrize("actor_gradient", ["auto", "reinforce"])
def test_both_parts_of_the_best_action_are_learnt(actor_gradient):
    class Best(Workshop):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, (action["tool"] == 6) - abs(action["force"][0] - 3) / 2, *rest

    settings = dict(learning_starts=200, learning_rate=1e-2, batch_size=16, imagination_fraction=1.0, horizon=2)
    model = tiny(env=Best(), actor_gradient=actor_gradient, gamma=0.5, **settings).learn(200)
    model.train(150)
    action = model.predict(np.zeros(1), deterministic=True)[0]
    assert (action["tool"], action["force"][0]) == (6, pytest.approx(3, abs=0.5))


def test_masks_apply_to_the_discrete_parts():
    env = Workshop(NESTED)
    env.action_masks = lambda: np.concatenate([[0, 1], [0, 0, 1, 0, 0], [1, 0], [0, 1]])
    tiny(env=env, exploration_noise=0.5).learn(20)
    assert {(*action[1]["z"], *action[2]) for action in env.taken} == {(0, 5, 0, 1)}


def test_the_executed_action_is_stored():
    model = tiny(env=Workshop(executed=dict(tool=7, force=[1.0])), store_executed_action=True).learn(3)
    assert rows(model)["action"][1:].tolist() == [[2, -0.5]] * 3


def test_dreams_take_and_give_such_actions(tmp_path):
    model = tiny(env=Workshop(), tensorboard_log=tmp_path).learn(14, DreamCallback(horizon=3))
    dream = model.imagine([0.0], horizon=3)
    assert (dream.actions["force"].shape, dream.actions["tool"].shape) == ((3, 1), (3,))
    as_list = [dict(force=force, tool=tool) for force, tool in zip(*dream.actions.values(), strict=True)]
    for plan in (dream.actions, as_list):
        np.testing.assert_allclose(model.imagine([0.0], None, plan).latents, dream.latents, atol=1e-5)
    assert len(model.encode(np.zeros((4, 1)), as_list)) == 4
    (env := DreamEnv(model, start=[0.0], deterministic=True)).reset()
    assert env.step(as_list[0])[1] == pytest.approx(dream.rewards[0], abs=1e-5)
    observations = (envs := DreamVecEnv(model, 2, start="any")).reset()
    assert envs.step(model.predict(observations)[0])[1].shape == (2,)
    assert np.isfinite(evaluate_world_model(model, Workshop(), 1, 2).reward_error).all()


def test_recorded_episodes_hold_such_actions():
    episode = dict(observations=np.zeros((3, 1)), rewards=[0, 0], terminations=[0, 0], truncations=[0, 1])
    model = tiny(env=Workshop()).add_episodes(episode | dict(actions=dict(tool=[7, 5], force=[[1], [4]])))
    assert rows(model)["action"][1:].tolist() == [[2, -0.5], [0, 1]]
    for actions, message in [
        (dict(tool=[7, 4], force=[[1], [4]]), r"actions\['tool'\] holds 4"),
        (dict(tool=[7, 5], force=[[1], [5]]), "holds 5.0"),
        (dict(tool=[7], force=[[1], [4]]), "share their leading axes"),
        (dict(tool=[7, 5], force=[1, 4]), "Make it end in"),
        (np.zeros((2, 2)), "must be a dict"),
    ]:
        with pytest.raises(DreamerError, match=message):
            model.add_episodes(episode | dict(actions=actions))


def test_such_actions_resume_exactly_and_take_the_fast_path(tmp_path):
    assert_resumes_exactly(lambda: tiny(env=Workshop(NESTED)), tmp_path)
    assert_fast_path_agrees(lambda **changes: tiny(env=Workshop(NESTED), **changes))


def test_the_exported_graph_has_an_output_for_each_part(tmp_path):
    perturb((model := tiny(env=Workshop(NESTED))).policy, 0.3)
    observations = np.float32([[-3], [0], [4]])
    outputs = first_exported_step(model, tmp_path, observation=observations)
    for row, action in enumerate(model.predict(observations, deterministic=True)[0]):
        box, whole, classes, flags, number = (
            outputs[f"action.{name}"][row, ...] for name in ["0", "1.a", "1.z", "2", "3"]
        )
        assert data_equivalence((box, dict(a=whole, z=classes), flags, number), action)
