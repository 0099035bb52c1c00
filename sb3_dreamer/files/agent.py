"""Checks on a saved agent, made before SB3 unpickles or allocates anything. docs/checkpoints.md has the format."""

from collections.abc import Mapping
from typing import Any

from sb3_dreamer.config.resolve import resolve_architecture
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import opened_archive, read_json, refuse_newer
from sb3_dreamer.files.atomic import File

FORMAT_VERSION = 1
# Settings that the format's first files lack, with the values under which those agents trained.
_ADDED_SETTINGS = {"saturation_coef": 0.0}


def check_agent_file(path: File) -> dict[str, Any]:
    """Refuse a file that is damaged, foreign or from a newer release. Give its attributes, still as JSON."""
    with opened_archive(path, "zip", "saved Dreamer agent") as archive:
        if "data" not in archive.namelist():
            raise ValueError("it holds no SB3 model")
        data = read_json(archive, "data")
        if "_format_version" not in data:
            raise DreamerError(f"{path} is an SB3 model, but no Dreamer. Load it with the class that saved it.")
        refuse_newer(path, data["_format_version"], FORMAT_VERSION)
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"its member {damaged} is damaged")
        weight_bytes = archive.getinfo("policy.pth").file_size
        try:
            architecture = resolve_architecture(data["policy_kwargs"])
        except DreamerError as error:
            raise ValueError(error) from error
        if 4 * architecture.fewest_weights() > weight_bytes:
            raise ValueError("it describes larger networks than it holds")
        return data


def settings_left_unsaid(data: Mapping[str, Any]) -> dict[str, Any]:
    """Give the settings that an older file lacks, which must not come from today's general recipe."""
    return {name: value for name, value in _ADDED_SETTINGS.items() if name not in data}
