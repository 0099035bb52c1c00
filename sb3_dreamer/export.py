"""One deterministic acting step as an ONNX file."""

import copy
import importlib
import json
import logging
import math
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from sb3_dreamer.collection.preprocessing import Preprocessing, moments_name
from sb3_dreamer.collection.vec_env import transposed_keys
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.envs.normalization import WHOLE
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.files.names import File
from sb3_dreamer.maths.records import State
from sb3_dreamer.policies import ActingState, DreamerPolicy
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.actions import as_in_space
from sb3_dreamer.spaces.composite import parts_of
from sb3_dreamer.spaces.masks import MASKS
from sb3_dreamer.spaces.transfer import float32_by_default

_OPSET = 18
_MOST_BYTES = 2**31 - 2**20  # of weights: protobuf's limit on a file, less room for the graph
_EXAMPLE_BATCH = 2  # PyTorch would fix an axis of length 1


@float32_by_default
def export_onnx(model: Dreamer, path: File) -> None:
    """Write ``predict(..., deterministic=True)`` as one ONNX file, for any batch size. See docs/export.md.

    If that fails or is killed, an earlier file at ``path`` stays whole.

    :param model: The agent. The statistics of its env's ``normalize_steps`` and ``VecNormalize`` go into the graph
    :param path: A file, or its path; ``.onnx`` is added to one with no suffix
    """
    if not isinstance(model, Dreamer):
        raise DreamerError(f"export_onnx takes a Dreamer, not a {type(model).__name__}. For a file, use Dreamer.load.")
    _require_extra()
    policy = model.policy if model.device.type == "cpu" else copy.deepcopy(model.policy).cpu()
    preprocessing = model._present_preprocessing()
    step = _ActingStep(policy, model.env, preprocessing)
    names = ["observation" if key is None else f"observation.{key}" for key in policy.observations.entries]
    actions = [".".join(["action", *map(str, part.path)]) for part in parts_of(policy.action_space)]
    masks = [MASKS] if policy.mask_head else []
    batch = {0: torch.export.Dim("batch")}
    with replacing(path, "onnx") as file:  # first, so that a bad path fails at once
        with torch.no_grad(), _quiet_exporter():
            program: Any = torch.onnx.export(
                step,
                step.example(),
                input_names=[*names, *masks, "state", "episode_start"],
                output_names=[*actions, "next_state"],
                dynamic_shapes=([batch] * len(names + masks), batch, batch),
                opset_version=_OPSET,
                verbose=False,
            )
        if preprocessing is not None:
            options = preprocessing["options"]
            program.model.metadata_props.update(
                action_repeat=str(options["action_repeat"]), make_env_options=json.dumps(options)
            )
        file.write(_serialized(program))


class _Scaling(NamedTuple):
    key: Hashable
    mean: Tensor
    std: Tensor
    limit: float


class _ActingStep(nn.Module):
    """``DreamerPolicy.act`` between the env's observations and the env's actions, with its memory as one array."""

    def __init__(self, policy: DreamerPolicy, env: VecEnv | None, preprocessing: Preprocessing | None) -> None:
        super().__init__()
        self.policy = policy
        self.codec = policy.observations
        self.transposed, self.scalings = transposed_keys(policy.observation_space, env), []
        if Normalization(env).is_reversible:
            self.scalings = _scalings(preprocessing, self.codec.entries)
        else:
            _warn_of_outer_wrapper("VecNormalize")
        rssm = policy.world_model.rssm
        self.state_sizes = [rssm.recurrent_size, rssm.latent.size, policy.actions.size]

    def example(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """Make inputs of the right shapes and types."""
        inputs = []
        for key, space in self.codec.entries.items():
            shape = (*space.shape[1:], space.shape[0]) if key in self.transposed else space.shape
            inputs.append(torch.from_numpy(np.zeros((_EXAMPLE_BATCH, *shape), space.dtype)))
        if self.policy.mask_head is not None:
            inputs.append(torch.ones(_EXAMPLE_BATCH, self.policy.mask_head.size).bool())
        return inputs, torch.zeros(_EXAMPLE_BATCH, sum(self.state_sizes)), torch.zeros(_EXAMPLE_BATCH).bool()

    def forward(self, inputs: list[Tensor], state: Tensor, episode_start: Tensor) -> tuple[Tensor, ...]:
        """Map (B, ...) entries and any masks, a state (B, S) and flags (B,) to an action's parts and the next state."""
        entries = dict(zip(self.codec.entries, inputs, strict=False))
        masks = inputs[-1] if self.policy.mask_head else None
        for key in self.transposed:
            entries[key] = entries[key].movedim(-1, 1)
        for key, mean, std, limit in self.scalings:
            entries[key] = ((entries[key].double() - mean) / std).float().clamp(-limit, limit)
        recurrent, stochastic, action = state.split(self.state_sizes, -1)
        memory = ActingState(State(recurrent, stochastic), action)
        memory = self.policy.act(
            memory, self.codec.to_tensors_in_graph(entries), episode_start, None, None, masks=masks
        )
        parts = parts_of(self.policy.action_space)
        flat = self.policy.actions.to_env_tensor(memory.action).unsqueeze(-1).flatten(1)
        pieces = zip(flat.split([part.size for part in parts], 1), parts, strict=True)
        actions = [as_in_space(piece, part.space) for piece, part in pieces]
        return *actions, torch.cat([*memory.state, memory.action], -1)


def _scalings(preprocessing: Preprocessing | None, entries: dict[Hashable, Any]) -> list[_Scaling]:
    """List what ``normalize_steps`` and then ``VecNormalize`` do to the entries."""
    if preprocessing is None:
        return []
    statistics, normalizer = preprocessing["statistics"] or {}, preprocessing["vec_normalize"] or {}
    scalings = []
    for key, space in entries.items():
        if fixed := statistics.get(WHOLE if key is None else str(key)):
            mean, std = (torch.tensor(fixed[name], dtype=torch.float64) for name in ("mean", "std"))
            if space.shape[len(space.shape) - mean.ndim :] == mean.shape:  # make_env's frame_stack adds an axis
                scalings.append(_Scaling(key, mean, std, math.inf))
    if len(scalings) < len(statistics):
        _warn_of_outer_wrapper("make_env's normalize_steps")
        scalings = []
    for key in entries:
        if running := normalizer.get(moments_name(key)):
            mean, variance = (torch.tensor(running[name], dtype=torch.float64) for name in ("mean", "var"))
            arguments = normalizer["arguments"]
            scalings.append(_Scaling(key, mean, (variance + arguments["epsilon"]).sqrt(), arguments["clip_obs"]))
    return scalings


def _warn_of_outer_wrapper(inner: str) -> None:
    warnings.warn(
        f"Another wrapper lies outside {inner}, so neither is in the exported graph. Feed it observations as the "
        "outermost wrapper gives them, already normalised.",
        stacklevel=1,
    )


def _require_extra() -> None:
    try:
        for package in ("onnx", "onnxscript"):
            importlib.import_module(package)
    except ImportError as error:
        raise DreamerError(f'Exporting needs an extra ({error}). Run pip install "sb3_dreamer[onnx]".') from error


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide PyTorch's remarks that no user can act on, such as that torchvision is missing."""
    names = "torch.onnx._internal.exporter._registration", "onnxscript.optimizer._constant_folding"
    was_disabled = {logger: logger.disabled for logger in map(logging.getLogger, names)}
    for logger in was_disabled:
        logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(axis name|LeafSpec|in training mode)")
            yield
    finally:
        for logger, disabled in was_disabled.items():
            logger.disabled = disabled


def _serialized(program: Any) -> bytes:
    graph = program.model.graph
    if (size := sum(value.const_value.nbytes for value in graph.initializers.values())) > _MOST_BYTES:
        raise DreamerError(
            f"Acting takes {size / 2**30:.1f} GiB of weights, and an ONNX file holds 2. Use a smaller size."
        )
    for node in graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of the machine that exported
    return program.model_proto.SerializeToString()
