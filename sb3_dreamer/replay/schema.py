"""The columns of a replay row. Row t is the arrival at observation t, as in ``maths.records.Batch``."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.masks import MASKS
from sb3_dreamer.spaces.observations import subspaces

LATENT = "latent"
FLAGS = "is_first", "is_last", "is_terminal"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # the entries of an observation that has a goal


class Column(NamedTuple):
    """One value of each row.

    A column with a ``default`` is optional. Rows that are given no value for it hold the default, and so do rows from
    a file that lacks the column or has it in another shape. So a new column leaves older files readable.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    default: Any = None
    editable: bool = False  # whether it is written back to stored rows, so that checkpoints must follow its changes


Schema = Mapping[str, Column]


def observation_columns(space: spaces.Space) -> dict[Hashable, str]:
    """Name the column of each observation entry."""
    return {key: f"observation{index}" for index, key in enumerate(subspaces(space))}


def mask_column(action_space: spaces.Space) -> dict[str, Column]:
    """Declare the actions that were legal at a row's observation. A row that allows none does not know."""
    size = int(action_codec(action_space).classes.sum())
    return {MASKS: Column((size,), np.dtype(bool), default=False, editable=True)}


def row_schema(observation_space: spaces.Space, action_space: Any, latent_size: int) -> dict[str, Column]:
    """Declare the columns that every agent has."""
    entries, float32, flag = subspaces(observation_space), np.dtype(np.float32), np.dtype(bool)
    names, actions = observation_columns(observation_space), action_codec(action_space)
    return {
        **{names[key]: Column(entry.shape, entry.dtype) for key, entry in entries.items()},
        "action": Column(actions.space.shape, actions.stored_dtype),
        "reward": Column((), float32, editable=True),  # by a callback
        "is_first": Column((), flag),
        "is_last": Column((), flag, editable=True),  # when an episode is cut
        "is_terminal": Column((), flag),
        **({LATENT: Column((latent_size,), float32, default=0, editable=True)} if latent_size else {}),
    }
