"""Runs updates and acting on tensors that hold no values, and prints what they did. See test_fake_cuda.py.

It needs a process of its own, since it tells a CPU build of PyTorch for good that there is a CUDA device.
"""

import contextlib
import ctypes
import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.known_maps import SlipperyRoom
from sb3_dreamer.learning.learner import Learner
from tests.features.test_composite_actions import Workshop
from tests.features.test_goals import Line
from tests.features.test_masks import Picky
from tests.helpers import VERSIONS, tiny
from tests.tasks import AnySpaces

MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (3, 8, 8), np.uint8), state=spaces.Box(-1, 1, (2,)), sign=spaces.Discrete(3)
)
BOX, CLASSES = spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])
CASES = {
    **{preset: (preset, AnySpaces(MIXED, BOX), {}) for preset in ["dmc-vision", *VERSIONS]},
    "dmc": ("dmc", AnySpaces(BOX, BOX), {}),
    "atari100k": ("atari100k", AnySpaces(MIXED["image"], spaces.Discrete(3)), dict(representation="decoder_free")),
    "plan2explore": ("MlpPolicy", AnySpaces(MIXED, CLASSES), dict(exploration="plan2explore")),
    "composite": ("MlpPolicy", Workshop(), {}),
    "goals": ("MlpPolicy", Line(), dict(goal_relabeling=True)),
    "masks": ("MlpPolicy", Picky(), {}),
    "map": ("MlpPolicy", SlipperyRoom(), {}),
    "extractor": ("MlpPolicy", AnySpaces(BOX, BOX), dict(policy_kwargs={"features_extractor_class": FlattenExtractor})),
}
PRECISION = dict.fromkeys(CASES, "bfloat16") | {"dmc": "float16"}
_DEVICE_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)
"""


class HostWatch(TorchDispatchMode):
    """Notes each operation that touches a tensor on the host. One that reads a value back raises by itself."""

    def __init__(self):
        super().__init__()
        self.strays, self.dtypes = set(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten":
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
            self.strays |= {str(operation) for tensor in tensors if tensor.device.type == "cpu"}
            self.dtypes |= {str(tensor.dtype) for tensor in tensors}
        return result


def move(policy, batch, device):
    """Replace the policy's tensors by empty ones, and give such a batch."""

    def moved(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    for module in policy.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(moved(weight), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, moved(buffer))
    return tree_map_only(torch.Tensor, moved, batch)


def watched(model, batch, device):
    policy, batch, settings = model.policy, move(model.policy, batch, device), model._trainer.settings
    if device == "meta":  # which has no autocast
        settings = settings._replace(run=dataclasses.replace(settings.run, precision="float32"))
    learner = Learner(policy, settings, model._trainer.stopwatch, model._ranks)
    with HostWatch() as watch:
        results = learner.update(batch, learner.draw_noise(batch, None, explores=True))
        observation = {key: values[0] for key, values in batch.observation.items()}
        with torch.no_grad():
            memory = policy.act(policy.empty_memory(2), observation, batch.is_first[0], *policy.draw_noise(2, None))
    return dict(
        strays=sorted(watch.strays),
        computed_in=sorted(watch.dtypes),
        results=sorted({f"{tensor.device.type} {tensor.dtype}" for tensor in tree_leaves((results, memory))}),
    )


def main(library):
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-x", "c++", "-", f"-L{home}/lib", "-lc10"]
    subprocess.run(["c++", *flags, "-o", library], input=_DEVICE_GUARD, text=True, check=True)
    ctypes.CDLL(library)
    seen = {}
    for name, (preset, env, changes) in CASES.items():
        model = tiny(preset, env, batch_length=2, horizon=2, train_ratio=0, precision=PRECISION[name], **changes)
        batch = model.learn(10).replay_buffer.sample(2)
        seen[name] = {"meta": watched(model, batch, "meta")}
        with (
            patch("torch.cuda.is_bf16_supported", return_value=True),
            patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
            patch("torch.cuda.device", contextlib.nullcontext),
            patch("torch.Tensor.backward"),  # autograd's engine insists on a real device, so only "meta" checks it
            FakeTensorMode(),
        ):
            seen[name]["cuda"] = watched(model, batch, "cuda:0")
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
