"""``torchrun train.py``: rank 0 runs the experiment as usual, and the other ranks only collect and learn."""

import argparse
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.zoo.resumable import ResumableManager
from sb3_dreamer.zoo.run_folder import RunFolder


@contextmanager
def as_rank(args: argparse.Namespace, ranks: Ranks) -> Iterator[None]:
    """Give all ranks one seed, and keep all but rank 0 quiet."""
    if ranks.size > 1:
        if args.algo != "dreamer":
            raise DreamerError(f"Only Dreamer trains across ranks. Run {args.algo} without torchrun.")
        if args.optimize_hyperparameters:
            raise DreamerError("A trial trains in one process. Run -optimize without torchrun, with --n-jobs.")
        args.seed = ranks.collect(int(np.random.randint(2**31)) if args.seed < 0 else args.seed)[0]
    if ranks.leads:
        yield
        return
    vars(args).update(verbose=0, track=False, progress=False, tensorboard_log="", eval_freq=-1)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        yield


class FollowerManager(ResumableManager):
    """Of the run folder, it writes only its envs' monitor files and its share of replay."""

    def _claim_folder(self) -> AbstractContextManager[RunFolder]:
        announcements: list[Any] = self.ranks.collect(None)
        run, self._restores = announcements[0]
        if not run.details.is_dir():
            raise DreamerError(
                f"Rank {self.ranks.rank} cannot see {run.path}. Give all machines one shared folder with --log-folder."
            )
        return nullcontext(run)

    def create_log_folder(self) -> None:
        """Take up the folder that rank 0 has prepared."""
        self._open_checkpoints()

    def _protect_later_agent(self, step: int, last_step: int) -> None:
        pass

    def _start_logs(self, model: BaseAlgorithm) -> None:
        model.set_logger(Logger(None, []))

    def _save_agent(self, model: Dreamer) -> None:
        if self.save_replay_buffer:
            model.save_replay_buffer(self.run.path / "replay_buffer.pkl")
