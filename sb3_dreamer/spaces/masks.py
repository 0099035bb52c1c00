"""Action masks as sb3-contrib lays them out: M flags, one for each class of each discrete variable in turn."""

from typing import Any

import numpy as np

from sb3_dreamer.spaces.checks import BadValueError, as_numbers, refuse_any

MASKS = "action_masks"  # the env's method, replay's column, and the key of a recorded episode


def checked_masks(name: str, value: Any, classes: np.ndarray, count: int) -> np.ndarray:
    """Give ``count`` masks as (count, M) flags, for variables with these numbers of ``classes``."""
    masks, size = as_numbers(name, value), int(classes.sum())
    if not size:
        raise BadValueError(f"{name} needs discrete actions, and this agent's are continuous. Leave it out.")
    if masks.size != count * size or (count > 1 and len(masks) != count):
        raise BadValueError(
            f"{name} has shape {masks.shape}. Expected {(count, size) if count > 1 else (size,)}: one flag for each "
            "class of each discrete variable in turn."
        )
    refuse_any(name, masks, (masks != 0) & (masks != 1), "Give True for a legal action and False for the others.")
    masks = masks.reshape(count, size).astype(bool)
    if not (has_choice := np.logical_or.reduceat(masks, classes.cumsum() - classes, axis=1)).all():
        row, variable = np.argwhere(~has_choice)[0]
        raise BadValueError(
            f"{name} forbids every class of variable {variable}{f' in row {row}' * (count > 1)}. Allow at least one, "
            "such as an action that passes."
        )
    return masks


def legal_indices(index: np.ndarray, masks: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace each forbidden class in ``index`` (B, V) by a legal one, drawn uniformly."""
    index, firsts = index.copy(), classes.cumsum() - classes
    for row, variable in np.argwhere(~np.take_along_axis(masks, index + firsts, 1)):
        index[row, variable] = rng.choice(np.flatnonzero(masks[row, firsts[variable] :][: classes[variable]]))
    return index
