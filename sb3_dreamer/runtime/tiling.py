"""Running a function on a few rows at a time, so that on a CPU its intermediate results stay in cache."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten


def tile_size(rows: int, limit: int) -> int:
    """Choose at most ``limit`` rows. Equal tiles are preferred, since each new shape is compiled anew."""
    fewest = math.ceil(rows / limit)
    return next((rows // tiles for tiles in range(fewest, 2 * fewest + 1) if rows % tiles == 0), limit)


def tiled(function: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """Wrap a function that treats its rows independently. All tensors, in and out, have the same two leading axes."""

    def in_tiles(*arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        leading = next(leaf for leaf in leaves if isinstance(leaf, Tensor)).shape[:2]
        size = tile_size(leading.numel(), limit)
        count = math.ceil(leading.numel() / size)
        pieces = [leaf.flatten(0, 1).split(size) if isinstance(leaf, Tensor) else [leaf] * count for leaf in leaves]
        results = [function(*tree_unflatten(tile, structure)) for tile in zip(*pieces, strict=True)]
        return tree_map(lambda *parts: torch.cat(parts).unflatten(0, leading), *results)

    return in_tiles
