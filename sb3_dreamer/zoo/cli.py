"""The ``sb3-dreamer`` command. Each subcommand is a module with a ``parser()`` and a ``run(args)``."""

import sys
from collections.abc import Sequence

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo import enjoy, export, plot, record, register, train
from sb3_dreamer.zoo.reporting import one_line

_COMMANDS = {"train": train, "enjoy": enjoy, "record": record, "plot": plot, "export": export}
_USAGE = """usage: sb3-dreamer COMMAND [--help] ...

Dreamer and its baselines, with RL Zoo's flags and YAML.

  train   Train an agent, or tune one with Optuna
  enjoy   Watch a trained agent
  record  Write a video of a trained agent
  plot    Draw learning curves over seeds
  export  Write a trained Dreamer as an ONNX file"""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand. Bad input ends in one line and a non-zero exit."""
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(_USAGE)
        return
    if not sys.flags.safe_path and "" not in sys.path:
        sys.path.append("")  # the user's envs, wrappers and callbacks; last, so that they hide no installed package
    register()
    args = None
    try:
        if name not in _COMMANDS:
            raise DreamerError(unknown_name("command", name, _COMMANDS))
        args = _COMMANDS[name].parser().parse(flags)
        _COMMANDS[name].run(args)
    except (DreamerError, OSError) as error:
        if getattr(args, "verbose", 0) > 1:
            raise
        sys.exit(f"error: {one_line(error)}")
