"""Our side of the comparison, and how far it is from a peer's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from benchmarks.agreement import cases
from benchmarks.agreement.cases import Case, Tensors
from sb3_dreamer import Dreamer
from sb3_dreamer.maths.records import Batch, ImaginationNoise

KEPT = Path(__file__).parents[2] / "tests" / "learning" / "peer_values.npz"
TOLERANCE = 1e-4
_PROJECTIONS = 16


class _Spaces(gym.Env):
    def __init__(self, case: Case) -> None:
        offered = {"image": spaces.Box(0, 255, (3, 64, 64), np.uint8), "vector": spaces.Box(-9, 9, (cases.SENSORS,))}
        self.observation_space = spaces.Dict({key: offered[key] for key in case.observes})
        self.action_space = spaces.Discrete(cases.ACTIONS) if case.discrete else spaces.Box(-1, 1, (cases.ACTIONS,))


def make_agent(case: Case, **changes: Any) -> Dreamer:
    """Build the preset with narrow layers and the case's weights. Its depths and coefficients are untouched."""
    sizes = dict(
        recurrent_size=cases.RECURRENT,
        rssm_width=cases.WIDTH,
        width=cases.WIDTH,
        latent_size=cases.VARIABLES,
        latent_classes=cases.CLASSES,
        conv_depth=case.conv_depth,
    )
    if case.peer == "torchrl":
        changes["value_convention"] = "future"  # TorchRL's value leaves out the reward on arrival; the authors' has it
    agent = Dreamer(
        f"dreamer-v{case.version}", _Spaces(case), policy_kwargs=sizes, buffer_size=1000, device="cpu", **changes
    )
    weights = cases.make_weights(case, {name: weight.shape for name, weight in agent.policy.named_parameters()})
    agent.policy.load_state_dict(weights | {"actor_critic.return_range": torch.tensor(cases.RETURN_RANGE)}, False)
    return agent


def losses_and_gradients(agent: Dreamer, case: Case, theirs: Tensors) -> Tensors:
    """Give ``loss/<name>`` and ``gradient/<parameter>`` of one update, under the noise that the peer drew."""
    rows = cases.make_batch(case)
    batch = Batch(
        observation={{"image": "image0", "vector": "vector"}[key]: rows[key] for key in case.observes},
        context=torch.cat([rows["context_recurrent"], rows["context_classes"]], -1) if case.version == 3 else None,
        **{name: rows[name] for name in ("action", "reward", "is_first", "is_last", "is_terminal")},
    )
    action, prior = theirs["noise/action"], theirs["noise/prior"]
    learner = agent._trainer.learner
    noise = learner.draw_noise(batch, None)
    noise["world_model"] = theirs["noise/posterior"]
    noise["behavior"] = ImaginationNoise(torch.arange(prior.shape[1]), action, prior)
    evaluation = learner.evaluate(batch, noise)
    evaluation.total.backward()
    gradients = {name: weight.grad for name, weight in agent.policy.named_parameters() if weight.grad is not None}
    return {f"loss/{name}": loss.detach() for name, loss in evaluation.metrics.items()} | {
        f"gradient/{name}": gradient for name, gradient in gradients.items()
    }


def differences(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    """Give |ours - theirs| / |theirs| for each loss and each parameter's gradient. NaN counts as infinite."""
    return {
        name: float(((ours.get(name, 0) - value).norm() / value.norm().clamp(min=1e-12)).nan_to_num(torch.inf))
        for name, value in theirs.items()
        if not name.startswith("noise/")
    }


def projected(values: Tensors) -> Tensors:
    """Shrink each gradient to a few fixed random projections, which keep relative distances about as they are."""
    return values | {
        name: cases.normal(name, _PROJECTIONS, value.numel()) @ value.flatten()
        for name, value in values.items()
        if name.startswith("gradient/")
    }


def keep(theirs: Mapping[str, Tensors]) -> None:
    """Write each case's projected values as one record, since a ZIP entry for each would outweigh the numbers."""
    records = {}
    for case, values in theirs.items():
        arrays = {name: value.numpy() for name, value in projected(values).items()}
        records[case] = np.array(tuple(arrays.values()), [(name, "f4", each.shape) for name, each in arrays.items()])
    np.savez_compressed(KEPT, **records)


def kept(case: Case) -> Tensors:
    """Read what :func:`keep` wrote for one case."""
    with np.load(KEPT) as file:
        record = file[case.name]
    return {name: torch.tensor(record[name]) for name in record.dtype.names}
