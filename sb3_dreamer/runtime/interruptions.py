"""Letting a signal stop training only where the agent, its counters and its replay agree with each other."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE = 10.0  # seconds for an interruptible block to give way
# Schedulers and terminals send these too. One that is ignored, as under nohup, or that has a handler is left alone.
_OTHER_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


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


def interrupt(number: int, frame: object = None) -> None:
    """Stop at the next :func:`interruptible` moment, as for the signal ``number``. A second Ctrl-C does not wait."""
    if _signals.pending == number == signal.SIGINT:
        raise KeyboardInterrupt
    _signals.pending = number
    if _signals.may_raise:
        raise Interrupted(number)


@contextmanager
def deferred_signals(rescue: Callable[[int], None] | None = None) -> Iterator[None]:
    """Hold back the signals that would end the process, until a block that is :func:`interruptible`.

    :param rescue: Called with the signal on another thread if such a block does not give way, as when an env is stuck
        in compiled code or catches every exception. It should end the process
    """
    with ExitStack() as stack:
        stack.callback(setattr, _signals, "pending", None)
        if threading.current_thread() is threading.main_thread():
            others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
            numbers = [signal.SIGINT, signal.SIGTERM, *(n for n in others if signal.getsignal(n) == signal.SIG_DFL)]
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
            if rescue is not None:
                stack.enter_context(_watched(numbers, rescue))
        yield


@contextmanager
def _watched(numbers: list[int], rescue: Callable[[int], None]) -> Iterator[None]:
    """Learn of signals through a socket, since their handlers run only once the main thread is back in Python."""
    (listener, speaker), is_over, main = socket.socketpair(), threading.Event(), vars(_signals)

    def watch() -> None:
        with listener:
            while heard := listener.recv(1):
                while heard[0] in numbers and not is_over.wait(PATIENCE):
                    if main.get("may_raise"):
                        rescue(heard[0])

    speaker.setblocking(False)
    before = signal.set_wakeup_fd(speaker.fileno())
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        signal.set_wakeup_fd(before)
        speaker.close()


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
