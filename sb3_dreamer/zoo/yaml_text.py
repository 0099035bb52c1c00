"""Reading YAML as people type and save it, and writing YAML that RL Zoo reads back."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from sb3_dreamer.errors import DreamerError

MAX_BYTES = 1_000_000
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?\Z")


class Placed(dict[Any, Any]):
    """A mapping that knows where each of its keys was written."""

    def __init__(self, values: Mapping[Any, Any] = {}, place: str = "") -> None:
        super().__init__(values)
        self.places: dict[Any, str] = dict.fromkeys(values, place) | getattr(values, "places", {})

    def overlay(self, other: "Placed") -> None:
        """Take ``other``'s values, and their places."""
        self.update(other)
        self.places.update(other.places)


def unplaced(value: Any) -> Any:
    """Turn every ``Placed`` into a plain dict, since no saved file may name a private class."""
    if type(value) in (Placed, dict):
        return {key: unplaced(item) for key, item in value.items()}
    return [unplaced(item) for item in value] if isinstance(value, list) else value


def as_number(text: str) -> int | float | None:
    """Read a decimal number in any usual spelling. One that is whole and has no point, such as ``1e6``, is an int."""
    if len(text) > 100 or not _NUMBER.match(text):
        return None
    if text.lstrip("+-").replace("_", "").isdigit():
        return int(text)
    number = float(text)
    return int(number) if number.is_integer() and "." not in text else number


def read_yaml(path: Path) -> Any:
    """Read a file. Mappings come back as ``Placed``."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise DreamerError(f"{path} is over 1 MB, the limit for a config. Is it the file that you meant?")
    return parse_yaml(data, str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse one document, naming ``source`` and the line in any error."""
    try:
        loader = _Loader(text)
        loader.name = source
        root = loader.get_single_node()
        if root is None:
            return None
        _check_node(root, source, {})
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise DreamerError(_syntax_message(error, source)) from error
    except yaml.reader.ReaderError as error:
        raise DreamerError(f"{source}: {error.reason} at position {error.position}. Save it as UTF-8.") from error
    except RecursionError as error:
        raise DreamerError(f"{source} is nested too deeply, or has an alias inside its own anchor.") from error


def to_yaml(data: Any) -> str:
    """Write plain data with no aliases, so that equal data gives equal text."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Loader(yaml.SafeLoader):
    """YAML 1.1 takes ``3e-4`` for text, ``010`` for 8 and ``1:30`` for 90. This reads them as people mean them."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and _NUMBER.match(value):
            return "!number"
        tag = super().resolve(kind, value, implicit)
        is_misread = kind is yaml.ScalarNode and (":" in value or tag.endswith(":timestamp"))
        return self.DEFAULT_SCALAR_TAG if is_misread else tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError) as error:  # `!!float fast`
            problem = f"{node.value!r} is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_placed(self, node: yaml.MappingNode) -> Iterator[Placed]:
        yield (placed := Placed())
        placed.update(self.construct_mapping(node))
        placed.places = {self.construct_object(key): _place(self.name, key.start_mark) for key, _ in node.value}


_Loader.add_constructor("!number", lambda _, node: node.value if (number := as_number(node.value)) is None else number)
_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_placed)
_Dumper.add_implicit_resolver("!number", _NUMBER, list("+-.0123456789"))  # so that the text "1e6" is quoted


def _check_node(node: yaml.Node, source: str, sizes: dict[yaml.Node, int]) -> int:
    """Refuse duplicate keys and oversized expansions. Give the node's size with its aliases written out."""
    if node not in sizes:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicates([key for key, _ in children if isinstance(key, yaml.ScalarNode)], source)
            children = [child for pair in children for child in pair]
        sizes[node] = 1 + sum(_check_node(child, source, sizes) for child in children)
        if sizes[node] > MAX_BYTES:
            raise DreamerError(f"{_place(source, node.start_mark)}: aliases expand past 1 MB, the limit for a config.")
    return sizes[node]


def _refuse_duplicates(keys: list[yaml.ScalarNode], source: str) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if key.value in lines:
            raise DreamerError(
                f"{_place(source, key.start_mark)}: duplicate key {key.value!r}, first on line {lines[key.value]}. "
                "Keep one of them."
            )
        lines[key.value] = key.start_mark.line + 1


def _syntax_message(error: yaml.MarkedYAMLError, source: str) -> str:
    place = _place(source, error.problem_mark or error.context_mark)
    if "'\\t'" in str(error.problem):
        return f"{place}: YAML allows no tab here. Use spaces."
    mark = error.problem_mark
    nearby = (mark.buffer or "").splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
    if "\xa0" in "".join(nearby):
        return f"{place}: this line or the one before has a no-break space, as pasted from the web. Retype its spaces."
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"{place}: invalid YAML{context}: {error.problem}."


def _place(source: str, mark: Any) -> str:
    return f"{source}:{mark.line + 1}"
