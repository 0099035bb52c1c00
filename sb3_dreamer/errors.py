"""The package's errors, and the wording they share."""

import difflib
from collections.abc import Iterable


class DreamerError(ValueError):
    """Input that Dreamer cannot work with. The message names the cause and the fix."""


class UnknownArgumentError(DreamerError, TypeError):
    """A misspelt keyword. Python's own error for one is a ``TypeError``, so this is one too."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> str:
    """Say that ``name`` is no valid ``kind``, with the nearest choice and, if they are few, all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower()[:200], by_lower_case, n=1, cutoff=0)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if 1 < len(by_lower_case) <= 30:
        message += f" Choose from: {', '.join(by_lower_case.values())}."
    return message


def refuse_unknown_arguments(kind: str, given: Iterable[str], valid: Iterable[str]) -> None:
    """Raise for the first of the ``given`` keywords that is not ``valid``."""
    choices = list(valid)
    for name in given:
        if name not in choices:
            raise UnknownArgumentError(unknown_name(kind, name, choices))
