"""What the commands print: errors as one line that says where the input came from, and commands to paste."""

import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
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
def blaming(place: str, places: Mapping[str, str] = {}) -> Iterator[None]:
    """Report any error in a block as the fault of the input at ``place``.

    :param places: Where some names were set. An error that has one of them in its message is reported there
    """
    try:
        yield
    except PlacedError:
        raise
    except (Exception, SystemExit) as error:  # other libraries, and code in a config, refuse input in their own ways
        named = (places[word] for word in re.findall(r"\w+", str(error)) if word in places)
        raise PlacedError(f"{next(named, place)}: {one_line(error)}") from error


def shell_command(program: str, *arguments: str) -> str:
    """Write a command to paste, also where this Python's scripts are not on the PATH."""
    beside_python = Path(sys.executable).with_name(program)
    return shlex.join(
        [str(beside_python) if beside_python.exists() and not shutil.which(program) else program, *arguments]
    )
