"""From older formats of an agent to today's. Nothing outside this module knows what they were."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import Settings

AGENT_FORMAT = 2

# What an older agent trained with, in effect, wherever its file is silent. No preset has a say in this.
FORMAT_1_SETTINGS = Settings.defaults()
FORMAT_1_POLICY_KWARGS = Architecture.defaults() | {"pad_classes": True}

# Format 1 kept each optimiser's moments as one flat vector, over the policy's entries under these prefixes.
_FORMAT_1_GROUPS = {
    "world_model": "world_model.",
    "actor": "actor_critic.actor.",
    "critic": "actor_critic.critic.",
    "ensemble": "explorer.ensemble.",
    "explorer_actor": "explorer.actor_critic.actor.",
    "explorer_critic": "explorer.actor_critic.critic.",
}


def upgraded_attributes(data: Mapping[str, Any]) -> dict[str, Any]:
    """Bring the JSON of a saved agent up to date."""
    architecture = FORMAT_1_POLICY_KWARGS | data["policy_kwargs"]
    return {**FORMAT_1_SETTINGS, **data, "policy_kwargs": architecture, "_format_version": AGENT_FORMAT}


def upgraded_policy(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Bring what ``DreamerPolicy.save`` wrote up to date."""
    return {"data": FORMAT_1_POLICY_KWARGS | saved["data"], "state_dict": _with_new_buffers(saved["state_dict"])}


def upgraded_agent(archive: zipfile.ZipFile, data: Mapping[str, Any]) -> io.BytesIO:
    """Copy a saved agent, whose attributes are ``data``, into memory in today's format."""
    members = {name: archive.read(name) for name in archive.namelist()}
    members["data"] = json.dumps(upgraded_attributes(data)).encode()
    if data["_format_version"] == 1:
        policy, optimizers = (
            torch.load(io.BytesIO(members[f"{name}.pth"]), "cpu", weights_only=True)
            for name in ("policy", "optimizers")
        )
        for name, state in dict(
            policy=_with_new_buffers(policy), optimizers=_moments_by_name(optimizers, policy)
        ).items():
            torch.save(state, saved := io.BytesIO())
            members[f"{name}.pth"] = saved.getvalue()
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name, content in members.items():
            copy.writestr(name, content)
    return file


def _with_new_buffers(policy: Mapping[str, Tensor]) -> dict[str, Tensor]:
    actors = [name.removesuffix("return_range") for name in policy if name.endswith(".return_range")]
    return {**{actor + name: torch.zeros(()) for actor in actors for name in ("memory_use", "value_center")}, **policy}


def _moments_by_name(optimizers: Mapping[str, Tensor], policy: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The file's own order of weights cuts the vectors up, so today's order does not matter."""
    state = dict(optimizers)
    for key in (key for key in optimizers if key.endswith((".momentum", ".variance"))):
        prefix = _FORMAT_1_GROUPS[key.partition(".")[0]]
        weights = {name.removeprefix(prefix): weight for name, weight in policy.items() if name.startswith(prefix)}
        pieces = state.pop(key).split([weight.numel() for weight in weights.values()])
        state |= {f"{key}.{name}": piece.view_as(weights[name]) for name, piece in zip(weights, pieces, strict=True)}
    return state
