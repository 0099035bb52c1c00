"""The logger of one run, made as SB3 makes it, but leaving no folder and no thread behind."""

import os
import tempfile

from stable_baselines3.common.logger import Logger, make_output_format
from stable_baselines3.common.utils import configure_logger


def next_logger(previous: Logger, verbose: int, tensorboard_log: str | None, name: str, is_new_run: bool) -> Logger:
    """Close the logger of the run before, and make another."""
    previous.close()
    if tensorboard_log is not None or "SB3_LOGDIR" in os.environ:
        return configure_logger(verbose, tensorboard_log, name, is_new_run)
    folder = tempfile.gettempdir()  # nothing is written there, but callbacks may ask for a folder
    return Logger(folder, [make_output_format("stdout", folder)] if verbose else [])
