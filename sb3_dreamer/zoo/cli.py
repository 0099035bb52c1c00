"""The ``sb3-dreamer`` command."""

import sys
import traceback
from collections.abc import Sequence

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.runtime.exits import exit_status, guarded_console, leave_soon_after_the_program
from sb3_dreamer.zoo import register
from sb3_dreamer.zoo.commands import enjoy, evaluate, export, plot, record, train
from sb3_dreamer.zoo.config.secrets import scrubbed
from sb3_dreamer.zoo.reporting import one_line

_COMMANDS = {"train": train, "evaluate": evaluate, "enjoy": enjoy, "record": record, "plot": plot, "export": export}
_USAGE = """usage: sb3-dreamer COMMAND [--help] ...

Dreamer and its baselines, with RL Zoo's flags and YAML.

  train     Train an agent, or tune one with Optuna
  evaluate  Score trained agents on the same episodes, beside simple policies
  enjoy     Watch a trained agent
  record    Write a video of a trained agent
  plot      Draw learning curves over seeds
  export    Write a trained Dreamer as an ONNX file"""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand. Bad input ends in one line and status 1, and a signal in status 128 + its number."""
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(_USAGE)
        return
    if not sys.flags.safe_path and "" not in sys.path:
        sys.path.append("")  # the user's envs, wrappers and callbacks; last, so that they hide no installed package
    register()
    args, status = None, 1
    try:
        with guarded_console(scrubbed):
            if name not in _COMMANDS:
                raise DreamerError(unknown_name("command", name, _COMMANDS))
            args = _COMMANDS[name].parser().parse(flags)
            try:
                _COMMANDS[name].run(args)
            except SystemExit as error:  # its status would pass for the command's
                raise DreamerError(f"The env or a callback called sys.exit({error.code!r}).") from error
        status = 0
    except KeyboardInterrupt as error:
        sys.exit(status := exit_status(error))
    except Exception as error:
        if isinstance(error, DreamerError | OSError) and getattr(args, "verbose", 0) < 2:
            sys.exit(scrubbed(f"error: {one_line(error)}"))
        if (shown := scrubbed(traceback.format_exc())) != traceback.format_exc():
            sys.exit(shown)
        raise
    finally:
        if arguments is None:
            leave_soon_after_the_program(status)
