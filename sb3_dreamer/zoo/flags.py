"""Command-line parsing that the commands share."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import rl_zoo3.utils

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.patching import add_flags_of
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.values import converted
from sb3_dreamer.zoo.yaml_text import as_number, parse_yaml, unplaced


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, and which can start from the flags of a zoo script."""

    def __init__(self, command: str, description: str | None, script: Callable[[], None] | None = None) -> None:
        super().__init__(prog=f"sb3-dreamer {command}", description=description)
        if script is not None:
            add_flags_of(script, self)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Add a flag. Counts may be written as ``1e6``, and ``name:value`` pairs need no inner quotes."""
        if options.get("action") is rl_zoo3.utils.StoreDict:
            options |= {"action": _Pairs, "metavar": "NAME:VALUE"}
        if options.get("type") is int:
            options |= {"type": _whole_number, "metavar": "N"}
        if options.get("choices"):
            options["type"] = _choice(names[-1], options["choices"])
        return super().add_argument(*names, **options)

    def amend(self, flag: str, **attributes: Any) -> None:
        """Change the ``help`` or ``default`` of one of the zoo's flags."""
        vars(self._option_string_actions[flag]).update(attributes)

    def remove(self, *flags: str) -> None:
        """Take flags of the zoo's away, and leave their defaults."""
        for action in [self._option_string_actions[flag] for flag in flags]:
            self.set_defaults(**{action.dest: action.default})
            action.container._remove_action(action)  # type: ignore[attr-defined]
            for name in action.option_strings:
                del self._option_string_actions[name]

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
        if (value := getattr(args, name)) is not None and value < low:
            raise DreamerError(f"--{name.replace('_', '-')} must be at least {low}, not {value}.")


class _Pairs(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = getattr(namespace, self.dest) or {}
        for text in values:
            name, colon, value = text.partition(":")
            if not colon or not value.strip():
                raise DreamerError(f"{option_string} takes name:value with no space, as in gamma:0.99, not {text!r}.")
            with blaming(f"{option_string} {name}"):
                pairs[name.strip()] = _value(value.strip())
        setattr(namespace, self.dest, pairs)


def _value(text: str) -> Any:
    """Evaluate Python, as the zoo does, and read anything else as YAML."""
    if text == "None":
        return None
    if (number := as_number(text)) is not None:
        return number
    if not re.fullmatch(r"[A-Za-z_][\w-]*", text):  # a bare word such as `min` is not meant as Python
        try:
            return eval(text, dict(vars(rl_zoo3.utils)))
        except (NameError, SyntaxError):
            if "(" in text:
                raise
    return unplaced(parse_yaml(text, "the value")) if re.match(r"[\[{]|\w+\Z", text) else text


def _whole_number(text: str) -> int:
    try:
        return converted("it", text, int)
    except DreamerError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _choice(flag: str, choices: Sequence[str]) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(unknown_name(flag.lstrip("-"), text, choices))
        return text.lower()

    return choose
