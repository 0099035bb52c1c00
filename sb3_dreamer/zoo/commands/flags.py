"""Command-line parsing that the commands share."""

import argparse
import ast
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import rl_zoo3.utils

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.config.secrets import deferred, is_deferred, note_variables
from sb3_dreamer.zoo.config.values import converted, evaluated, misread
from sb3_dreamer.zoo.config.yaml_text import as_number, parse_yaml
from sb3_dreamer.zoo.reporting import blaming

# Python that uses only these names gives nothing that the user has not typed.
_PLAIN_NAMES = {"dict", "list", "tuple", "range", "int", "float", "th", "nn", "gym", "spaces", "sb3", "RMSpropTFLike"}
_NO_PYTHON = re.compile(r"[A-Za-z_][\w-]*|\d+(-\d+)+|\d+/\d+/\d+")  # such as min, the level 1-1, or a date


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"sb3-dreamer {command}", description=description)

    def flag(self, names: str, default: Any, help: str, **options: Any) -> None:
        """Add a flag that is of its default's kind: a switch, a number, a list, or ``NAME:VALUE`` pairs for a dict."""
        if default is False:
            options["action"] = "store_true"
        elif default is dict:
            default, options = None, {"action": _Pairs, "nargs": "+", "metavar": "NAME:VALUE"}
        elif default is int or type(default) in (int, float, bool):
            default, kind = (None, int) if default is int else (default, type(default))
            options = {"type": partial(_typed, kind), "metavar": "BOOL" if kind is bool else "N", **options}
        elif isinstance(default, list):
            options["nargs"] = "+"
        elif "choices" in options:
            options["type"] = _choice(names.split()[-1], options["choices"])
        self.add_argument(*names.split(), default=default, help=help, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse, and name the nearest flag to one that is unknown. ``typed`` lists what is no mere default."""
        args, unknown = self.parse_known_args(arguments)
        if unknown and unknown[0].startswith("-"):
            raise DreamerError(unknown_name("flag", unknown[0].partition("=")[0], self._option_string_actions))
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}")
        typed, _ = self.parse_known_args(arguments, argparse.Namespace(**dict.fromkeys(vars(args))))
        args.typed = sorted(name for name, value in vars(typed).items() if value is not None)
        return args

    def error(self, message: str) -> NoReturn:
        """Raise, where argparse would print its usage."""
        raise DreamerError(f"{message.rstrip('.?')}. See `{self.prog} --help`.")


def require_at_least(args: argparse.Namespace, **lowest: int) -> None:
    """Refuse counts below their lowest value."""
    for name, low in lowest.items():
        if (value := getattr(args, name, None)) is not None and value < low:
            raise DreamerError(f"--{name.replace('_', '-')} must be at least {low}, not {value}.")


def output_file(given: Path | None, default: Path, *suffixes: str) -> Path:
    """Read ``-o``, which is a file with one of the ``suffixes``, or a folder for a file named like ``default``."""
    path = given / default.name if given and (given.is_dir() or not given.suffix) else given or default
    if path.suffix.lower() not in suffixes:
        raise DreamerError(f"-o takes an {' or '.join(suffixes)} file, or a folder, not {str(path)!r}.")
    return path


class _Pairs(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = getattr(namespace, self.dest) or {}
        for text in values:
            name, colon, value = text.partition(":")
            if not colon or not value.strip():
                shown = re.sub(r"=.*", "=...", text)  # what follows may be a secret
                raise DreamerError(f"{option_string} takes name:value with no space, as in gamma:0.99, not {shown!r}.")
            with blaming(f"{option_string} {name}"):
                pairs[name.strip()] = _value(value.strip())
        setattr(namespace, self.dest, pairs)


def _value(text: str) -> Any:
    """Evaluate Python, as the zoo does, and read anything else as YAML."""
    if (number := as_number(text)) is not None:
        return number
    if re.fullmatch(r"\d{1,3}(,\d{3})*,0\d+(,\d{3})*", text):
        raise misread(text)
    if not ((_NO_PYTHON.fullmatch(text) and text != "None") or is_deferred(text)):
        try:
            evaluated(text, rl_zoo3.utils)
            return _evaluated(ast.parse(text, mode="eval").body)
        except Exception as error:
            if "(" in text or not isinstance(error, NameError | SyntaxError | AttributeError):
                note_variables(text)
                raise
    return parse_yaml(text, "the value") if re.match(r"[\[{]|\w+\Z", text) else text


def _evaluated(node: ast.expr) -> Any:
    """Evaluate an expression, but keep as text each part that reads something from outside, such as a secret."""
    match node:
        case ast.Dict() if all(node.keys):
            return {_evaluated(key): _evaluated(item) for key, item in zip(node.keys, node.values, strict=True) if key}
        case ast.Call(func=ast.Name("dict"), args=[]) if all(each.arg for each in node.keywords):
            return {each.arg: _evaluated(each.value) for each in node.keywords}
        case ast.List() if not any(isinstance(item, ast.Starred) for item in node.elts):
            return [_evaluated(item) for item in node.elts]
    is_plain = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} <= _PLAIN_NAMES
    return evaluated(ast.unparse(node), rl_zoo3.utils) if is_plain else deferred(ast.unparse(node))


def _typed(kind: type, text: str) -> Any:
    try:
        return converted("it", text, kind)
    except DreamerError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _choice(flag: str, choices: Sequence[str]) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(unknown_name(flag.lstrip("-"), text, choices))
        return text.lower()

    return choose
