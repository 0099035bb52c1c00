"""The package's errors, and the wording they share."""

import difflib
from collections.abc import Iterable

# What SB3's users will try first, and the settings that do that job here.
_COUNTERPARTS = {
    "net_arch": ("width", "actor_layers", "critic_layers"),
    "features_extractor_class": ("encoder_layers", "conv", "conv_depth"),
    "features_extractor_kwargs": ("encoder_layers", "conv", "conv_depth"),
}

HOW_TO_RENDER = (
    "Pass that when you make the env. One of your own needs the argument, a render() that returns the picture, "
    "and 'rgb_array' in metadata['render_modes']."
)


class DreamerError(ValueError):
    """Input that Dreamer cannot work with. The message names the cause and the fix."""


class UnknownArgumentError(DreamerError, TypeError):
    """A misspelt keyword. Python's own error for one is a ``TypeError``, so this is one too."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> str:
    """Say that ``name`` is no valid ``kind``, with any choice that is near and, if they are few, all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower()[:200], by_lower_case, n=1, cutoff=0.5)
    message = f"Unknown {kind} {name!r}."
    if counterparts := [ours for ours in _COUNTERPARTS.get(str(name), ()) if ours in by_lower_case]:
        return f"{message} In its place, Dreamer has: {', '.join(counterparts)}."
    if nearest:
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if len(nearest) < len(by_lower_case) <= (30 if nearest else 80):
        message += f" Choose from: {', '.join(by_lower_case.values())}."
    return message


def refuse_unknown_arguments(kind: str, given: Iterable[str], valid: Iterable[str]) -> None:
    """Raise for the first of the ``given`` keywords that is not ``valid``."""
    choices = list(valid)
    for name in given:
        if name not in choices:
            raise UnknownArgumentError(unknown_name(kind, name, choices))
