"""Checks on a saved agent, made before SB3 unpickles or allocates anything. docs/checkpoints.md has the format."""

import os
from typing import Any

from sb3_dreamer.config.resolve import resolve_architecture
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import opened_archive, read_json, refuse_newer
from sb3_dreamer.files.migrations import AGENT_FORMAT, upgraded_agent, upgraded_attributes
from sb3_dreamer.files.names import File, path_to_read


def checked_agent_file(path: File) -> tuple[File, dict[str, Any]]:
    """Refuse a file that is damaged, foreign or from a newer release. Give it in today's format, and its JSON."""
    with opened_archive(path, "zip", "saved Dreamer agent") as archive:
        if "data" not in archive.namelist():
            raise ValueError("it holds no SB3 model")
        data = read_json(archive, "data")
        if "_format_version" not in data:
            raise DreamerError(f"{path} is an SB3 model, but no Dreamer. Load it with the class that saved it.")
        refuse_newer(path, data["_format_version"], AGENT_FORMAT)
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"its member {damaged} is damaged")
        weight_bytes = archive.getinfo("policy.pth").file_size
        try:
            architecture = resolve_architecture((upgraded := upgraded_attributes(data))["policy_kwargs"])
        except DreamerError as error:
            raise ValueError(error) from error
        if 4 * architecture.fewest_weights() > weight_bytes:
            raise ValueError("it describes larger networks than it holds")
        if upgraded != data:
            return upgraded_agent(archive, data), upgraded
    return path_to_read(path, "zip") if isinstance(path, str | os.PathLike) else path, data
