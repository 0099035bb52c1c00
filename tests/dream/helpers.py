"""Agents whose world models give known answers."""

import functools

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_dreamer.maths.records import State
from tests.helpers import perturb, tiny
from tests.tasks import Corridor, Reach

PICTURE = spaces.Box(0, 255, (12, 16, 3), np.uint8)
MIXED = spaces.Dict(
    picture=PICTURE,
    depth=spaces.Box(0, 255, (12, 16, 1), np.uint8),
    speed=spaces.Box(-1, 1, (2, 2), np.float64),
    count=spaces.Box(0, 9, (2,), np.int32),
    mode=spaces.Discrete(3, start=-1),
    dials=spaces.MultiDiscrete([2, 5], start=[3, 0]),
    switches=spaces.MultiBinary(2),
)
SPACE_PAIRS = {
    "vector": (spaces.Box(-0.1, 0.1, (3,), np.float32), spaces.Box(-1, 1, (2,), np.float32)),
    "picture": (PICTURE, spaces.Discrete(3)),
    "discrete": (spaces.Discrete(4), spaces.MultiBinary(2)),
    "mixed": (MIXED, spaces.MultiDiscrete([2, 3])),
}
UPDATES = {Reach: 360, Corridor: 360}
# These agents derive from the published presets, since the recipes' numbers may change.
NETWORKS = dict(latent="gaussian", cell="normalized_gru", norm="layer", reward_head="symlog", critic_head="symlog")
NETWORKS |= dict(prior_layers=1, encoder_layers=1, decoder_layers=2, reward_layers=2, head_output_scale=0.01)


@functools.cache
def trained(task):
    """Learn a task's world model from random actions. Callers must leave the agent as it is."""
    # The policy is of no interest, and one observed number needs a large weight to outweigh the KL.
    settings = dict(learning_starts=3200, horizon=1, imagination_fraction=0.01, replay_critic_coef=0, warmup_updates=20)
    settings |= dict(reconstruction_coef=300, reward_coef=300, continue_coef=10, discount_in_continue=False)
    settings |= dict(optimizer="adam", max_grad_norm=100, adaptive_clip=0, kl_prior_coef=0.5, buffer_size=10_000)
    model = tiny("dreamer-v3", make_vec_env(task, 64, seed=0), policy_kwargs=NETWORKS, **settings).learn(3200)
    for rate, share in [(5e-3, 0.75), (1e-3, 0.25)]:
        model.learning_rate = rate
        model.train(int(share * UPDATES[task]), batch_size=48)
    return model


def plain(env=None, policy_kwargs=None, **changes):
    """Give an agent whose heads' outputs are their predictions, with nothing between."""
    settings = dict(discount_in_continue=False, value_convention="future", exploration_noise=0, buffer_size=1000)
    return tiny("dreamer-v1", env, policy_kwargs=policy_kwargs, **settings | changes)


class Walk(gym.Env):
    """Observes position and time as ``offset + unit * x``. Action 1 steps ahead, and each step pays its number."""

    def __init__(self, length=12, terminates=True, noise=0.0, offset=0.0, unit=1.0):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(2)
        self.length, self.terminates, self.noise, self.offset, self.unit = length, terminates, noise, offset, unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2)
        return self.offset + self.unit * self.state, {}

    def step(self, action):
        self.state += action + self.noise * self.np_random.normal(), 1
        ended = bool(self.state[1] == self.length)
        terminated = ended and self.terminates
        return self.offset + self.unit * self.state, self.state[1], terminated, ended and not terminated, {}


def exact(walk, env=None, speed=1.0, noise=None, gamma=0.5):
    """Give an agent whose networks are replaced by the walk's own rules, or by those of another speed or noise."""
    model = plain(env or walk, dict(latent_size=2, normalize_observations=True), gamma=gamma)
    world_model, behavior = model.policy.world_model, model.policy.actor_critic
    noise = torch.tensor([walk.noise if noise is None else noise, 0])
    world_model.preprocessor.sensors.center.fill_(walk.offset)
    world_model.preprocessor.sensors.scale.fill_(100 * walk.unit)

    def imagine_step(state, action, draws):
        change = torch.stack([speed * action[:, 1], torch.ones(len(action))], -1)
        return state._replace(stochastic=state.stochastic + change + (0 if draws is None else noise * draws))

    def value(features):
        times = features[:, -1:].round() + torch.arange(1, 60)
        return (times * (times <= (walk.length if walk.terminates else np.inf))) @ gamma ** torch.arange(59.0)

    world_model.encoder.forward = lambda scaled: 100 * scaled["vector"]
    world_model.rssm.observe_step = lambda state, embedding, *_: State(state.recurrent, embedding)
    world_model.imagine_step = imagine_step
    world_model.decoder.forward = lambda state: {"vector": state.stochastic / 100}
    world_model.reward_head.forward = lambda features: features[:, -1:]
    world_model.continue_head.forward = lambda x: 100 * (walk.length - 0.5 - x[:, -1:] * walk.terminates)
    behavior.critic.predict = value
    hold_output(behavior.actor, [0.0, 0.1])  # its mode steps ahead, and its samples do so about half of the time
    return model


def untrained(env=None, steps=20, **changes):
    """Give an agent with random weights, and some random steps in replay."""
    model = tiny(env=env, learning_starts=steps + 1, **changes).learn(steps)
    perturb(model.policy)
    return model


@torch.no_grad()
def hold_output(network, values):
    """Make a network give ``values`` whatever its input."""
    last = [module for module in network.modules() if isinstance(module, torch.nn.Linear)][-1]
    last.weight.zero_()
    last.bias.copy_(torch.as_tensor(values))
