"""Letting a signal stop training only where the agent, its counters and its replay agree with each other."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Training was stopped by a signal, at a point from which it can be saved."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class _Signals(threading.local):
    """Handlers run on the main thread, so only its copy ever holds a signal."""

    pending: int | None = None
    may_raise = False
    is_held = False


_signals = _Signals()


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until a block that is :func:`interruptible`. A second Ctrl-C does not wait."""

    def handle(number: int, frame: Any) -> None:
        if _signals.pending == number == signal.SIGINT:
            raise KeyboardInterrupt
        _signals.pending = number
        if _signals.may_raise:
            raise Interrupted(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        _signals.pending = None
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Mark a block that may take long, and that may be abandoned at any moment."""
    before, _signals.may_raise = _signals.may_raise, not _signals.is_held
    try:
        if _signals.may_raise and _signals.pending is not None:
            raise Interrupted(_signals.pending)
        yield
    finally:
        _signals.may_raise = before


@contextmanager
def uninterruptible() -> Iterator[None]:
    """Mark a short part of an :func:`interruptible` block that must not be abandoned."""
    before, _signals.may_raise = _signals.may_raise, False
    try:
        yield
    finally:
        _signals.may_raise = before
    if before and _signals.pending is not None:
        raise Interrupted(_signals.pending)


@contextmanager
def signals_held() -> Iterator[None]:
    """Make nothing :func:`interruptible`, for a block that asks :func:`pending_signal` and stops by itself."""
    before, _signals.is_held = _signals.is_held, True
    try:
        yield
    finally:
        _signals.is_held = before


def pending_signal() -> int | None:
    """Give the signal that has arrived within :func:`deferred_signals`, if any."""
    return _signals.pending
