"""Data-parallel training under ``torchrun``. docs/scaling.md says what the counts mean.

Only training makes ranks wait for each other, so one rank alone may load, predict or save.
"""

import atexit
import functools
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from sb3_dreamer.config.settings import RunSettings
from sb3_dreamer.config.validation import Number
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.names import File
from sb3_dreamer.runtime.captured import unrecorded
from sb3_dreamer.runtime.interruptions import Interrupted, pending_signal, signals_held

T = TypeVar("T")
Facts = Callable[[], Mapping[str, Any]]  # a function, so that a lone rank never gathers them

_TIMEOUT_VARIABLE = "SB3_DREAMER_RANK_TIMEOUT"
_DEFAULT_TIMEOUT = 600  # seconds; it must outlast rank 0's evaluations


class RankLostError(DreamerError):
    """Another rank has stopped answering."""


class Ranks:
    """This process's place among those that train one agent. Alone, it answers every question at once."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._is_training = self._all_were_ready = False
        self._last_training: str | None = None  # a name for it that all ranks share
        self._saves_since = 0

    @classmethod
    def current(cls) -> Self:
        """Read the process group that the user made, or else the variables that ``torchrun`` sets."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
            return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        return cls()

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which logs and writes the model."""
        return self.rank == 0

    def own_device(self, requested: torch.device | str) -> torch.device | str:
        """Give each rank on a machine a GPU of its own, if it is to have one and has not named it."""
        gpus = torch.cuda.device_count()
        if self.size == 1 or not (str(requested) == "cuda" or (requested == "auto" and gpus)):
            return requested
        if (here := int(os.environ.get("LOCAL_WORLD_SIZE", self.size))) > gpus:
            raise DreamerError(
                f"This machine runs {here} ranks but has {gpus} GPU(s), and each rank needs its own. "
                "Lower --nproc-per-node, or use the device 'cpu'."
            )
        return f"cuda:{os.environ.get('LOCAL_RANK', self.rank)}"

    def own_seed(self, seed: int | None, n_envs: int) -> int | None:
        """Continue SB3's numbering of the envs' seeds. Ranks must differ even if the script seeded them all alike."""
        if self.leads:
            return seed
        return ((np.random.randint(2**31) if seed is None else seed) + self.rank * n_envs) % (2**32 - n_envs)

    def own_file(self, path: File, suffix: str) -> File:
        """Name this rank's share of a file: ``replay.pkl`` on rank 0, ``replay.rank1.pkl`` on rank 1."""
        if self.leads or not isinstance(path, str | os.PathLike):
            return path
        return Path(path).with_suffix(f".rank{self.rank}{Path(path).suffix or f'.{suffix}'}")

    def check(self, settings: RunSettings) -> None:
        """Refuse settings that several ranks cannot train with."""
        if self.size > 1 and settings.async_collection == "real_time":
            raise DreamerError("Ranks wait for each other, so none can act in real time. Use async_collection=True.")
        if (batch_size := settings.batch_size) % self.size:
            raise DreamerError(
                f"batch_size={batch_size} counts all ranks together, so it must be a multiple of {self.size}, "
                f"such as {batch_size + -batch_size % self.size}."
            )

    @contextmanager
    def together(self, device: torch.device, modules: Sequence[nn.Module], facts: Facts) -> Iterator[None]:
        """Start from rank 0's ``modules``, and release the other ranks at once if this one raises.

        :param facts: What must be the same on all ranks, or they would wait for each other at different places
        """
        if self.size == 1 or self._is_training:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._require_agreement(facts())
        self._last_training, self._saves_since = self.collect(uuid.uuid4().hex)[0], 0
        self._is_training, self._all_were_ready = True, False
        try:
            with _answered():
                for module in modules:
                    for tensor in module.state_dict().values():
                        dist.broadcast(tensor, 0)
            with signals_held():
                yield
        except BaseException as error:
            if not isinstance(error, Interrupted):  # that one is raised by all, and a joint checkpoint follows
                _disconnect()
            raise
        finally:
            self._is_training = False

    def all_ready(self, ready: bool) -> bool:
        """Tell whether ``ready``, which stays true once it is, holds on all ranks."""
        if self.size == 1:
            return ready
        self._all_were_ready = self._all_were_ready or not self.anyone(not ready)
        return self._all_were_ready

    def anyone(self, flag: bool) -> bool:
        """Tell whether ``flag`` is true on any rank."""
        return flag if self.size == 1 else bool(self._largest(flag)[0])

    def go_on(self, willing: bool, facts: Facts) -> bool:
        """Tell whether all ranks will go on. If a signal has reached any of them, raise it on all.

        :param facts: What must still be the same on all, whatever their callbacks have done
        """
        if self.size == 1:
            return willing
        checksum = zlib.crc32(repr(own := facts()).encode())
        stops, signal_number, highest, negated = self._largest(not willing, pending_signal() or 0, checksum, -checksum)
        if signal_number:
            raise Interrupted(signal_number)
        if highest != -negated and not stops:
            self._require_agreement(
                own, " Change it on every rank. An EvalCallback's own callbacks run on rank 0 only."
            )
        return not stops

    def collect(self, value: T) -> list[T]:
        """Give every rank's ``value``, which is pickled, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with _answered():
                dist.all_gather_object(values, value, group=_control_group())
        return values

    def collect_in_update(self, value: T) -> list[T]:
        """Do :meth:`collect` for a learner, which may be on another thread than the one that takes decisions."""
        values = [value] * self.size
        if self.size > 1:
            with _answered():
                dist.all_gather_object(values, value)
        return values

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks."""
        if self.size > 1:
            unrecorded(_sum_over_ranks, tensors)
            torch._foreach_div_(list(tensors), self.size)

    def pool(self, tensor: Tensor) -> Tensor:
        """Join all ranks' tensors along the first axis."""
        if self.size == 1:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        unrecorded(_gather_from_ranks, [tensor.contiguous(), *parts])
        return torch.cat(parts)

    def write_once(self, write: Callable[[], None]) -> None:
        """Call ``write`` on rank 0 alone. After training, the others return once it has, so that they can read."""
        others_wait = self._last_training is not None and not self._is_training and dist.is_initialized()
        self._saves_since += others_wait
        try:
            if self.leads:
                write()
        finally:
            if others_wait:  # not by a barrier, since many scripts save on rank 0 only
                store, key = dist.distributed_c10d._get_default_store(), f"{self._last_training}/{self._saves_since}"
                with suppress(RuntimeError):  # rank 0 may have written and left
                    store.set(key, "") if self.leads else store.wait([key])

    def _require_agreement(self, facts: Mapping[str, Any], advice: str = "") -> None:
        for rank, theirs in enumerate(everyone := self.collect(facts)):
            for name in (name for name, value in theirs.items() if value != everyone[0].get(name)):
                raise DreamerError(
                    f"All ranks must agree on {name}, but rank 0 has {everyone[0].get(name)!r} "
                    f"and rank {rank} has {theirs[name]!r}.{advice}"
                )

    def _largest(self, *numbers: int) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64)
        with _answered():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, _control_group())
        return tensor.tolist()


def _sum_over_ranks(tensors: list[Tensor]) -> None:
    with _answered():
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()


def _gather_from_ranks(own_and_parts: list[Tensor]) -> None:
    with _answered():
        dist.all_gather(own_and_parts[1:], own_and_parts[0])


def _timeout() -> timedelta:
    text: Any = os.environ.get(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    with suppress(ValueError):
        text = float(text)
    return timedelta(seconds=Number(1, 1e6).check(_TIMEOUT_VARIABLE, text))


def _control_group() -> dist.ProcessGroup:
    """Connect, if need be. Decisions have a group of their own, since a background learner may be using the other."""
    if not dist.is_initialized():
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_timeout())
        atexit.register(_disconnect)
    return _group_beside(dist.group.WORLD)


@functools.cache
def _group_beside(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_timeout())


def _disconnect() -> None:
    _group_beside.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _answered() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLostError(
            f"Another rank has died, or has not answered for {_timeout().total_seconds():g} s. Its own output has the "
            f"cause. If it was only slow, in an evaluation say, raise {_TIMEOUT_VARIABLE}. ({str(error)[:200]})"
        ) from error
