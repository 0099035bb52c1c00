"""Dataclass fields that check themselves against their annotations."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import numpy as np

from sb3_dreamer.errors import DreamerError, unknown_name


@dataclasses.dataclass(frozen=True)
class Number:
    """The numbers that a setting accepts."""

    low: float
    high: float = math.inf
    whole: bool = False
    above_low: bool = False
    or_schedule: bool = False
    or_none: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Return ``value`` as a plain Python number, so that it is saved as JSON."""
        if (value is None and self.or_none) or (callable(value) and self.or_schedule):
            return value
        if not self._accepts(value):
            kind = "a whole number" if self.whole else "a number"
            low = f"above {self.low:g}" if self.above_low else f"of at least {self.low:g}"
            high = f" and at most {self.high:g}" if self.high < math.inf else ""
            schedule = ", or a schedule" if self.or_schedule else ""
            raise DreamerError(f"{name} must be {kind} {low}{high}{schedule}, not {value!r}.")
        return int(value) if self.whole else float(value)

    def _accepts(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return False
        number = float(value)
        above_low = number > self.low if self.above_low else number >= self.low
        return math.isfinite(number) and above_low and number <= self.high and (number.is_integer() or not self.whole)


class PathOrNone:
    """A setting that names a place on disk."""

    def check(self, name: str, value: Any) -> str | None:
        """Return ``value`` as a string, so that it is saved as JSON."""
        if value is not None and not isinstance(value, str | os.PathLike):
            raise DreamerError(f"{name} must be a path or None, not {value!r}.")
        return None if value is None else os.fspath(value)


class DeviceOrNone:
    """A setting that names a device. Whether that exists is checked on the machine that uses it."""

    def check(self, name: str, value: Any) -> str | None:
        """Return ``value`` as a string, so that it is saved as JSON."""
        return None if value is None else str(value)


Count = Annotated[int, Number(1, whole=True)]
CountOrZero = Annotated[int, Number(0, whole=True)]
Width = Annotated[int, Number(1, 65_536, whole=True)]
Depth = Annotated[int, Number(1, 100, whole=True)]
DepthOrZero = Annotated[int, Number(0, 100, whole=True)]
Device = Annotated[str | None, DeviceOrNone()]
Folder = Annotated[str | None, PathOrNone()]
Fraction = Annotated[float, Number(0, 1)]
PositiveFraction = Annotated[float, Number(0, 1, above_low=True)]
NonNegative = Annotated[float, Number(0)]
Positive = Annotated[float, Number(0, above_low=True)]
Scheduled = Annotated[float | Callable[[float], float], Number(0, or_schedule=True)]
OptionalScheduled = Annotated[float | Callable[[float], float] | None, Number(0, or_schedule=True, or_none=True)]


def checked_seed(seed: Any) -> int | None:
    """Give a seed as the plain integer that all generators take."""
    return Number(0, 2**32 - 1, whole=True, or_none=True).check("seed", seed)


def _check(name: str, value: Any, annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0].check(name, value)
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        if value not in choices and not all(isinstance(choice, str) for choice in choices):
            raise DreamerError(f"{name} must be one of {choices}, not {value!r}.")
        if value not in choices:
            raise DreamerError(unknown_name(name, value, choices))
        return choices[choices.index(value)]
    if not isinstance(value, bool | np.bool_):
        raise DreamerError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


@dataclasses.dataclass(frozen=True)
class Checked:
    """Base of frozen dataclasses whose fields are annotated values, ``Literal`` choices or booleans."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _check(field.name, getattr(self, field.name), field.type))

    @classmethod
    def names(cls) -> list[str]:
        """List the fields."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Give the fields that declare a default."""
        return {each.name: each.default for each in dataclasses.fields(cls) if each.default is not dataclasses.MISSING}

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build from this class's share of a larger flat mapping."""
        return cls(**{name: values[name] for name in cls.names()})
