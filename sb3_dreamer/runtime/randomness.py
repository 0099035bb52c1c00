"""An agent's own random generators. Training draws nothing from the global ones, so evaluation cannot change it."""

import base64
import random
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

GLOBAL_GENERATORS = threading.RLock()  # held by whoever seeds them, or borrows one
_SAMPLERS = {"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "orthogonal_", "rand", "randn"}


class Randomness:
    """One generator for each use. They are seeded and restored in place, so their users can keep them."""

    def __init__(self, device: torch.device) -> None:
        self.exploration, self.replay = np.random.default_rng(), np.random.default_rng()
        self.acting, self.updates = torch.Generator(device), torch.Generator(device)

    def seed(self, seed: int | None) -> None:
        """Seed all from ``seed``, or else from NumPy's global generator."""
        acting, replay, updates = np.random.SeedSequence(np.random.randint(2**31) if seed is None else seed).spawn(3)
        self.exploration.bit_generator.state = np.random.PCG64(acting).state
        self.replay.bit_generator.state = np.random.PCG64(replay).state
        self.acting.manual_seed(int(self.exploration.integers(2**63)))
        self.updates.manual_seed(int(updates.generate_state(1)[0]))

    def part_from_rank_0(self, rank: int) -> None:
        """Give another rank draws of its own, from a state that all ranks have."""
        if rank:
            self.seed(int(self.replay.integers(2**62)) + rank)

    def get_state(self) -> dict[str, Any]:
        """Give the state as JSON."""
        state: dict[str, Any] = {name: getattr(self, name).bit_generator.state for name in ("exploration", "replay")}
        for name in ("acting", "updates"):
            state[name] = base64.b64encode(getattr(self, name).get_state().numpy().tobytes()).decode()
        return state | {"device": self.acting.device.type}

    def set_state(self, state: dict[str, Any]) -> None:
        """Undo :meth:`get_state`. Another kind of device has another algorithm, which the saved state only seeds."""
        for name in ("exploration", "replay"):
            getattr(self, name).bit_generator.state = state[name]
        for name in ("acting", "updates"):
            generator, saved = getattr(self, name), base64.b64decode(state[name])
            if state["device"] == generator.device.type:
                generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
            else:
                generator.manual_seed(zlib.crc32(saved))


class SeededWeights(TorchFunctionMode):
    """Has the modules that this thread builds draw their weights from ``seed``, whatever other threads draw."""

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _SAMPLERS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


@contextmanager
def as_global_generator(rng: np.random.Generator) -> Iterator[None]:
    """Have code that draws from NumPy's global generator, as SB3's action noise does, draw from ``rng``."""
    with GLOBAL_GENERATORS:
        before = np.random.get_state(legacy=False)
        np.random.seed(rng.integers(2**32))
        try:
            yield
        finally:
            np.random.set_state(before)


@contextmanager
def as_global_torch_generator(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Have code that draws from PyTorch's global generator of ``device`` draw from a seed that ``rng`` gives."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    with GLOBAL_GENERATORS:
        before = generator.get_state()
        generator.manual_seed(int(rng.integers(2**63)))
        try:
            yield
        finally:
            generator.set_state(before)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Put the global generators back afterwards, since a live env may draw from them."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)
