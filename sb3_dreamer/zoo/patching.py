"""Reaching into RL Zoo's scripts, which build their parsers and look up their helpers with no hook for either."""

import argparse
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import SimpleNamespace


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Swap names in one of the zoo's modules for a while."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class _FlagsAdded(Exception):
    """Stops a script at the point where it would parse."""


def add_flags_of(script: Callable[[], None], parser: argparse.ArgumentParser) -> None:
    """Add a zoo script's own flags to ``parser``."""

    def stop() -> None:
        raise _FlagsAdded

    with suppress(_FlagsAdded), _parsing(script, add_argument=parser.add_argument, parse_args=stop):
        script()


def run_script(script: Callable[[], None], args: argparse.Namespace, **helpers: object) -> None:
    """Run a zoo script on flags that are already parsed, with some of its ``helpers`` replaced."""
    parsed = _parsing(script, add_argument=lambda *_, **__: None, parse_args=lambda: args)
    with parsed, replaced(inspect.getmodule(script), **helpers):
        script()


def _parsing(script: Callable[[], None], **parser_methods: object) -> AbstractContextManager[None]:
    stand_in = SimpleNamespace(ArgumentParser=lambda: SimpleNamespace(**parser_methods))
    return replaced(inspect.getmodule(script), argparse=stand_in)
