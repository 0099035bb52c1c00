"""One deterministic acting step as an ONNX file."""

import copy
import importlib
import logging
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize, unwrap_vec_wrapper
from torch import Tensor, nn

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.atomic import File, replacing
from sb3_dreamer.maths.records import State
from sb3_dreamer.policies import ActingState, DreamerPolicy
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.observations import (
    channels_come_first,
    is_image,
    subspaces,
)

_OPSET = 18
_MOST_BYTES = 2**31 - 2**20  # of weights: protobuf's limit on a file, less room for the graph
_EXAMPLE_BATCH = 2  # PyTorch would fix an axis of length 1


def export_onnx(model: Dreamer, path: File) -> None:
    """Write ``predict(..., deterministic=True)`` as one ONNX file, for any batch size. See docs/export.md.

    If that fails or is killed, an earlier file at ``path`` stays whole.

    :param model: The agent. If it has an env, that env's ``VecNormalize`` and image layout go into the graph
    :param path: A file, or its path; ``.onnx`` is added to one with no suffix
    """
    if not isinstance(model, Dreamer):
        raise DreamerError(f"export_onnx takes a Dreamer, not a {type(model).__name__}. For a file, use Dreamer.load.")
    _require_extra()
    policy = model.policy if model.device.type == "cpu" else copy.deepcopy(model.policy).cpu()
    step = _ActingStep(policy, model.env)
    names = ["observation" if key is None else f"observation.{key}" for key in policy.observations.entries]
    batch = {0: torch.export.Dim("batch")}
    with replacing(path, "onnx") as file:  # first, so that a bad path fails at once
        with torch.no_grad(), _quiet_exporter():
            program = torch.onnx.export(
                step,
                step.example(),
                input_names=[*names, "state", "episode_start"],
                output_names=["action", "next_state"],
                dynamic_shapes=([batch] * len(names), batch, batch),
                opset_version=_OPSET,
                verbose=False,
            )
        file.write(_serialized(program))


class _ActingStep(nn.Module):
    """``DreamerPolicy.act`` between the env's observations and the env's actions, with its memory as one array."""

    def __init__(self, policy: DreamerPolicy, env: VecEnv | None) -> None:
        super().__init__()
        self.policy = policy
        self.codec = policy.observations
        self.transposed = _transposed_keys(self.codec.entries, env)
        self.statistics = _normalization_statistics(env)
        rssm = policy.world_model.rssm
        self.state_sizes = [rssm.recurrent_size, rssm.latent.size, policy.actions.size]

    def example(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """Make inputs of the right shapes and types."""
        observations = []
        for key, space in self.codec.entries.items():
            shape = (*space.shape[1:], space.shape[0]) if key in self.transposed else space.shape
            observations.append(torch.from_numpy(np.zeros((_EXAMPLE_BATCH, *shape), space.dtype)))
        return observations, torch.zeros(_EXAMPLE_BATCH, sum(self.state_sizes)), torch.zeros(_EXAMPLE_BATCH).bool()

    def forward(self, observations: list[Tensor], state: Tensor, episode_start: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, ...) entries, a state (B, S) and flags (B,) to an action (B, ...) and the next state."""
        entries = dict(zip(self.codec.entries, observations, strict=True))
        for key in self.transposed:
            entries[key] = entries[key].movedim(-1, 1)
        for key, (mean, std, limit) in self.statistics.items():
            entries[key] = ((entries[key].double() - mean) / std).float().clamp(-limit, limit)
        recurrent, stochastic, action = state.split(self.state_sizes, -1)
        memory = ActingState(State(recurrent, stochastic), action)
        memory = self.policy.act(memory, self.codec.to_tensors_in_graph(entries), episode_start, None, None)
        return self.policy.actions.to_env_tensor(memory.action), torch.cat([*memory.state, memory.action], -1)


def _transposed_keys(entries: dict[Hashable, Any], env: VecEnv | None) -> list[Hashable]:
    """Find the images that the env gives with channels last, and the agent sees with channels first."""
    shapes = {key: space.shape for key, space in entries.items() if is_image(space) and len(space.shape) == 3}
    if env is None:  # a saved agent does not say, and few envs give channels first
        return list(shapes) if all(map(channels_come_first, shapes.values())) else []
    if (wrapper := unwrap_vec_wrapper(env, VecTransposeImage)) is None:
        return []
    inner, outer = subspaces(wrapper.venv.observation_space), subspaces(wrapper.observation_space)
    return [key for key, shape in shapes.items() if key in outer and inner[key].shape != outer[key].shape == shape]


def _normalization_statistics(env: VecEnv | None) -> dict[Hashable, tuple[Tensor, Tensor, float]]:
    """Give the mean, the standard deviation and the clip of each entry that ``VecNormalize`` scales."""
    normalization = Normalization(env)
    if not normalization.is_reversible:
        warnings.warn(
            "Another wrapper lies outside VecNormalize, so neither is in the exported graph. Feed it observations as "
            "the outermost wrapper gives them, already normalised.",
            stacklevel=1,
        )
        return {}
    wrapper: Any = env and unwrap_vec_normalize(env)
    statistics = {}
    for key in normalization.normalized_keys:
        moments = wrapper.obs_rms if key is None else wrapper.obs_rms[key]
        std = np.sqrt(moments.var + wrapper.epsilon)
        statistics[key] = torch.tensor(moments.mean), torch.tensor(std), float(wrapper.clip_obs)
    return statistics


def _require_extra() -> None:
    try:
        for package in ("onnx", "onnxscript"):
            importlib.import_module(package)
    except ImportError as error:
        raise DreamerError(f'Exporting needs an extra ({error}). Run pip install "sb3_dreamer[onnx]".') from error


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide PyTorch's remarks that no user can act on, such as that torchvision is missing."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(axis name|LeafSpec|in training mode)")
            yield
    finally:
        logger.disabled = was_disabled


def _serialized(program: Any) -> bytes:
    graph = program.model.graph
    if (size := sum(value.const_value.nbytes for value in graph.initializers.values())) > _MOST_BYTES:
        raise DreamerError(
            f"Acting takes {size / 2**30:.1f} GiB of weights, and an ONNX file holds 2. Use a smaller size."
        )
    for node in graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of the machine that exported
    return program.model_proto.SerializeToString()
