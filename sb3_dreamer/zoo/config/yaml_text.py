"""Reading YAML as people type and save it, and writing YAML that RL Zoo reads back."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from sb3_dreamer.errors import DreamerError

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 1_000_000, 100_000, 20
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?\Z")


class MaybeThousands(float):
    """A number such as ``100.000``, whose point many countries write between thousands."""


class Placed(dict[Any, Any]):
    """A mapping that knows where each of its keys was written."""

    def __init__(self, values: Mapping[Any, Any] = {}, place: str = "") -> None:
        super().__init__(values)
        self.places: dict[Any, str] = dict.fromkeys(values, place) | getattr(values, "places", {})
        self.anchored: set[Any] = getattr(values, "anchored", set())  # the keys whose values have an `&anchor`

    def overlay(self, other: "Placed") -> None:
        """Take ``other``'s values, and their places."""
        self.update(other)
        self.places.update(other.places)


def unplaced(value: Any) -> Any:
    """Turn this module's classes into plain ones, since no saved file may name a private class."""
    if type(value) in (Placed, dict):
        return {key: unplaced(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(unplaced, value))
    return float(value) if isinstance(value, MaybeThousands) else value


def as_number(text: str) -> int | float | None:
    """Read a decimal number in any usual spelling. One that is whole and has no point, such as ``1e6``, is an int."""
    if len(text) > 100 or not _NUMBER.match(text):
        return None
    if text.lstrip("+-").replace("_", "").isdigit():
        return int(text)
    number = MaybeThousands(text) if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text) else float(text)
    return int(number) if number.is_integer() and "." not in text else number


def read_yaml(path: Path) -> Any:
    """Read a file. Mappings come back as ``Placed``."""
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise DreamerError(f"{path} is over 1 MB, the limit for a config. Is it the file that you meant?")
    return parse_yaml(data, str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse one document, naming ``source`` and the line in any error."""
    reader = YAML()
    reader.Constructor, reader.preserve_quotes, reader.max_depth = _Constructor, True, _DEEPEST
    try:
        return _placed(reader.load(text), source, iter(range(_MOST_VALUES)))
    except RecursionError as error:
        raise DreamerError(f"{source} has an alias inside its own anchor.") from error
    except DreamerError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError) as error:  # the last three where a tag does not fit
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        advice = "Save it as UTF-8, with `name: value` lines that plain spaces indent, and each name once."
        raise DreamerError(f"{source}{f':{mark.line + 1}' if mark else ''}: {problem!s:.200}. {advice}") from error


def to_yaml(data: Any) -> str:
    """Write plain data with no aliases, so that equal data gives equal text."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _placed(value: Any, source: str, allowance: Iterator[int]) -> Any:
    """Turn the reader's own types into plain ones."""
    if next(allowance, None) is None:
        raise DreamerError(
            f"{source} has over {_MOST_VALUES:,} values with its aliases written out, which is the limit."
        )
    if isinstance(value, dict):
        mapping: Any = value
        items = {_placed(key, source, allowance): _placed(item, source, allowance) for key, item in value.items()}
        placed = Placed(items, source)
        placed.places |= {key: f"{source}:{at[0] + 1}" for key, at in (mapping.lc.data or {}).items()}
        placed.anchored = {key for key, item in value.items() if getattr(getattr(item, "anchor", None), "value", None)}
        return placed
    if isinstance(value, list):
        return [_placed(item, source, allowance) for item in value]
    if type(value) is str:  # not quoted. RL Zoo's YAML 1.1 takes `yes` and `off` for booleans.
        return BOOLEANS.get(value.lower(), value)
    for kind in (bool, ScalarBoolean, int, MaybeThousands, float, str):
        if isinstance(value, kind):
            return bool(value) if kind is ScalarBoolean else kind(value)
    if value is not None:
        raise DreamerError(f"{source}: {value!s:.50} has a tag that a config cannot use. Leave the tag out.")
    return None


class _Constructor(RoundTripConstructor):
    """Keeps line numbers and anchors, reads floats as :func:`as_number` does, and takes nothing for a date."""

    def construct_float(self, node: Any) -> Any:
        number = as_number(node.value)
        return self.construct_yaml_float(node) if number is None or node.anchor else number


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_float)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Dumper.add_implicit_resolver("!number", _NUMBER, list("+-.0123456789"))  # so that the text "1e6" is quoted
