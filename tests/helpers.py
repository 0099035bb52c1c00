"""Tiny agents, and ways to look inside them."""

import numpy as np
import torch

from sb3_dreamer import Dreamer
from tests.tasks import Echo

TINY = dict(size="tiny", batch_size=4, batch_length=6, horizon=3, learning_starts=10, seed=0, device="cpu")
TINY |= dict(pretraining_updates=0)
VERSIONS = ["dreamer-v1", "dreamer-v2", "dreamer-v3"]


def tiny(preset="MlpPolicy", env=None, **changes):
    """Make an agent that updates once in four steps."""
    schedule = {} if "gradient_steps" in changes else dict(train_ratio=6)
    return Dreamer(preset, Echo() if env is None else env, **{**TINY, **schedule, **changes})


def with_batch(preset="MlpPolicy", env=None, **changes):
    """Give an untrained agent's learner, with a batch of random experience and noise for it."""
    model = tiny(preset, env, learning_starts=40, **changes).learn(40)
    batch = model.replay_buffer.sample(model.batch_size)
    return model._trainer.learner, batch, model._trainer.learner.draw_noise(batch, None)


@torch.no_grad()
def perturb(module, scale=0.1):
    """Move weights off their start, where zeroed layers and biases would hide faults."""
    for parameter in module.parameters():
        is_twohot_output = parameter.shape[0] == 255
        parameter.add_(torch.randn_like(parameter) * (scale * 1e-3 if is_twohot_output else scale))


def settle_twohots(module):
    """Move the mass of two-hot heads to their middle bins, as training does. At the start, a mean is all rounding."""
    for bias in (bias for bias in module.parameters() if bias.shape == (255,)):
        bias.data -= (torch.arange(255) - 127).abs()


def rows(model, stream=0):
    """Read all of one env's rows, oldest first."""
    streams = model.replay_buffer.streams
    numbers = np.arange(streams.oldest[stream], streams.written[stream])
    return {name: streams.read(name, stream, numbers) for name in streams.layout}


def weights(model):
    return {name: value.clone() for name, value in model.policy.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
