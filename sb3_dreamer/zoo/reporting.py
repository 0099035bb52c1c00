"""What the commands print: errors as one line that says where the input came from, and commands to paste."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sb3_dreamer.errors import DreamerError


class PlacedError(DreamerError):
    """An error whose message already begins with the place of the fault."""


def one_line(error: BaseException) -> str:
    """Give an error's message on one line, with its type unless it is this package's own."""
    message = " ".join(filter(None, map(str.strip, str(error).splitlines())))
    return message if isinstance(error, DreamerError) else f"{type(error).__name__}: {message}"


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Report any error in a block as the fault of the input at ``place``."""
    try:
        yield
    except PlacedError:
        raise
    except Exception as error:  # other libraries, and code in a config, refuse input with types of their own
        raise PlacedError(f"{place}: {one_line(error)}") from error


def shell_command(program: str, *arguments: str) -> str:
    """Write a command to paste, also where this Python's scripts are not on the PATH."""
    beside_python = Path(sys.executable).with_name(program)
    return shlex.join(
        [str(beside_python) if beside_python.exists() and not shutil.which(program) else program, *arguments]
    )
