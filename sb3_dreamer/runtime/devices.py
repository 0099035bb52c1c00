"""Turning the name of a device into one that exists."""

import warnings

import torch
from stable_baselines3.common.utils import get_device

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.runtime.distributed import Ranks


def choose_device(requested: torch.device | str) -> torch.device:
    """Resolve the agent's device as SB3 does, but do not fall back to the CPU in silence."""
    ranks = Ranks.current()
    requested = ranks.own_device(requested)
    if requested == "auto":
        return get_device()
    if str(requested).startswith("cuda") and not torch.cuda.is_available() and ranks.size == 1:
        _parsed("device", requested)
        warnings.warn(
            f"device={str(requested)!r} was asked for, but PyTorch finds no CUDA device, so Dreamer uses the CPU. "
            "Install a CUDA build of PyTorch, or pass device='cpu'.",
            stacklevel=3,
        )
        return torch.device("cpu")
    return existing_device("device", requested)


def existing_device(argument: str, requested: torch.device | str) -> torch.device:
    """Refuse a device that this machine lacks."""
    device = _parsed(argument, requested)
    if device.type == "mps":
        raise DreamerError(f"{argument}='mps' has no float64, in which the agent keeps its statistics. Use 'cpu'.")
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend is missing in its own way
        names = ", ".join(["'cpu'", *(f"'cuda:{index}'" for index in range(torch.cuda.device_count()))])
        raise DreamerError(f"{argument}={str(requested)!r} does not exist here. This machine has {names}.") from error
    return device


def _parsed(argument: str, requested: torch.device | str) -> torch.device:
    try:
        return torch.device(requested)
    except (RuntimeError, TypeError) as error:
        default = "'auto'" if argument == "device" else "None"
        raise DreamerError(f"Unknown {argument} {requested!r}. Use {default}, 'cpu', 'cuda' or 'cuda:N'.") from error
