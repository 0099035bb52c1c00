"""Turning what the user typed into the type that a parameter is annotated with."""

import ast
import types
import typing
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, Literal, get_args, get_origin

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.config.yaml_text import BOOLEANS, MaybeThousands, as_number

_IN_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
    tuple: "a list",
}


def parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Map each keyword of a function or class to its annotation, or failing that to the type of its default."""
    return {
        each.name: (type(each.default) if type(each.default) in _IN_WORDS else Any)
        if each.annotation is each.empty
        else each.annotation
        for each in _parameters(function)
    }


def parameter_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Map each keyword of a function or class to its default, unless that is ``None``."""
    defaults = {each.name: each.default for each in _parameters(function)}
    return {name: value for name, value in defaults.items() if value is not None and value is not Parameter.empty}


def converted(name: str, value: Any, annotation: Any) -> Any:
    """Give ``value`` as ``annotation`` wants it, whether it was quoted or not and whatever its case."""
    kinds, choices = _alternatives(annotation)
    if isinstance(value, str):
        value = _from_text(value, kinds, choices)
    if value is None and "none" in choices:
        return value if types.NoneType in kinds else "none"
    if type(value) in (int, float, MaybeThousands) and abs(value) < 1e300:
        if float in kinds:
            return float(value)
        if int in kinds and isinstance(value, MaybeThousands):
            raise DreamerError(f"{name} is a count, and {value:.3f} may mean {value * 1000:.0f}. Leave out the point.")
        if int in kinds and value == int(value):
            return int(value)
        if bool in kinds and value in (0, 1):
            return bool(value)
    if Any in kinds or value in choices or any(_is_a(value, kind) for kind in kinds):
        return value
    words = dict.fromkeys([*(_IN_WORDS[kind] for kind in kinds if kind in _IN_WORDS), *map(repr, choices)])
    if isinstance(value, str) and choices and len(words) == len(choices):
        raise DreamerError(unknown_name(name, value, map(str, choices)))
    raise DreamerError(f"{name} must be {' or '.join(words) or 'a Python object'}, not {value!r:.100}.")


def evaluated(code: str, module: types.ModuleType) -> Any:
    """Evaluate Python with the names of one of RL Zoo's modules, as the zoo does."""
    if any(isinstance(node, ast.BitXor) for node in ast.walk(ast.parse(code.strip(), mode="eval"))):
        raise misread(code)
    return eval(code.strip(), dict(vars(module)))


def misread(code: str) -> DreamerError:
    """Give the error for a number that Python takes for another."""
    return DreamerError(f"Python would misread {code}. Write a number as in 1000, 1e3 or 10**3.")


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    """List the public keywords. A class that takes ``**kwargs`` is taken to pass them on to its base class."""
    try:
        parameters = list(signature(function, eval_str=True).parameters.values())
    except NameError:  # an annotation names what is imported only for type checkers
        parameters = list(signature(function).parameters.values())
    passes_on = isinstance(function, type) and any(str(each).startswith("**kwargs") for each in parameters)
    named = [each for each in parameters if not str(each).startswith(("*", "_"))]
    return [*(_parameters(function.__mro__[1]) if passes_on else []), *named]  # type: ignore[attr-defined]


def _alternatives(annotation: Any) -> tuple[list[Any], list[Any]]:
    """Split an annotation into the types and the literal values that it allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin is Literal:
        return [bool] if True in arguments else [], [choice for choice in arguments if not isinstance(choice, bool)]
    if origin in (typing.Union, types.UnionType):
        parts = [_alternatives(argument) for argument in arguments]
        return [kind for kinds, _ in parts for kind in kinds], [choice for _, choices in parts for choice in choices]
    kind = origin or annotation
    return [kind if isinstance(kind, type) else Any], []


def _from_text(text: str, kinds: list[Any], choices: list[Any]) -> Any:
    word = text.strip().lower()
    for choice in choices:
        if str(choice).lower() == word:
            return choice
    if types.NoneType in kinds and word in ("none", "null"):
        return None
    if bool in kinds and word in BOOLEANS:
        return BOOLEANS[word]
    if (int in kinds or float in kinds) and (number := as_number(word)) is not None:
        return number
    return text


def _is_a(value: Any, kind: type) -> bool:
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, list | tuple if kind in (list, tuple) else kind)
