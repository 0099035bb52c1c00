"""The ways out of a command: each ends within a stated time, with a status that says what happened."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

import psutil
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_dreamer.runtime.interruptions import PATIENCE, interrupt, pending_signal

_TO_CLOSE = 5.0  # seconds
_SIGPIPE = getattr(signal, "SIGPIPE", signal.SIGTERM)


def exit_status(error: BaseException | None) -> int:
    """Give 0 for a command that has finished, 128 + the signal for one that was stopped, and otherwise 1."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "number", signal.SIGINT)
    return int(error is not None)


class Console:
    """A standard stream that never raises. A reader that goes away stops the command, as a signal would."""

    def __init__(self, stream: TextIO, edit: Callable[[str], str] = str) -> None:
        self._stream, self._edit = stream, edit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write, or drop the text if there is no room for it."""
        self._attempt("write", self._edit(text))
        return len(text)

    def flush(self) -> None:
        """Flush, if there is room."""
        self._attempt("flush")

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            getattr(self._stream, method)(*arguments)
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if pending_signal() is None:
                interrupt(_SIGPIPE)
        except OSError:
            pass


@contextmanager
def guarded_console(edit_errors: Callable[[str], str]) -> Iterator[None]:
    """Make printing safe, and pass errors and warnings through ``edit_errors``."""
    output: Any = Console(sys.stdout)
    errors: Any = Console(sys.stderr, edit_errors)
    with redirect_stdout(output), redirect_stderr(errors):
        yield


def close_promptly(envs: Iterable[VecEnv], status: int) -> None:
    """Close envs that may be broken or stuck. If one cannot even be interrupted, end the process with ``status``."""
    last_resort = threading.Timer(_TO_CLOSE + PATIENCE, leave, [status])
    last_resort.start()
    with suppress(BaseException), _interrupted_after(_TO_CLOSE):
        for env in envs:
            with suppress(BaseException):  # an env that has failed may fail again, and that would hide the cause
                _close(env)
    last_resort.cancel()


def leave(status: int) -> NoReturn:
    """End this process and its children now, from any thread."""
    kill_tree(os.getpid(), spare_root=True)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


def leave_soon_after_the_program(status: int) -> None:
    """See that a thread or an exit handler of an env's cannot keep the finished program alive."""

    def wait() -> None:
        threading.main_thread().join()
        time.sleep(PATIENCE)
        leave(status)

    threading.Thread(target=wait, daemon=True).start()


def kill_tree(pid: int, spare_root: bool = False) -> None:
    """Kill a process and all that it has started."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in root.children(recursive=True) + [root] * (not spare_root):
            with suppress(psutil.Error):
                process.kill()


def _close(env: VecEnv) -> None:
    inner = env.unwrapped
    if isinstance(inner, SubprocVecEnv) and not inner.closed:  # its own close would wait for a dead worker's answer
        inner.closed = True
        try:
            for remote in inner.remotes:
                with suppress(OSError):
                    remote.send(("close", None))
            for process in inner.processes:
                process.join(_TO_CLOSE)
        finally:
            for process in filter(lambda process: process.is_alive(), inner.processes):
                kill_tree(process.pid)
    env.close()


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Raise in the block after ``seconds``, and each second from then on, where the system has such a timer."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, before)
