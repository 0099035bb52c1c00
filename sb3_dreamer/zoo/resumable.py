"""A Dreamer run that keeps checkpoints, saves whatever stops it, and can go on in its own folder."""

import shlex
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import filelock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import opened_archive, read_json
from sb3_dreamer.learning.learner import Learner
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.interruptions import Interrupted, deferred_signals
from sb3_dreamer.zoo.checkpoints import Checkpoints
from sb3_dreamer.zoo.manager import DreamerManager
from sb3_dreamer.zoo.reporting import one_line, shell_command
from sb3_dreamer.zoo.run_folder import RunFolder
from sb3_dreamer.zoo.run_logs import continued_logger
from sb3_dreamer.zoo.run_state import RunState


class ResumableManager(DreamerManager):
    """With ``--resume``, everything is built as it was the first time, and then the checkpoint is laid over it."""

    _checkpoints: Checkpoints
    _state: RunState | None = None
    _restores = False

    def _claim_folder(self) -> AbstractContextManager[RunFolder]:
        return nullcontext(self.args.resume) if self.args.resume else super()._claim_folder()

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        """Set up, and let go of the folder if that fails."""
        self._held = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(self._held)
            result = super().setup_experiment()
            on_failure.pop_all()
        return result

    def create_log_folder(self) -> None:
        """Lock the folder. Its settings go in before the envs are built, so that even an early kill can be resumed."""
        super().create_log_folder()
        try:
            self._held.enter_context(filelock.FileLock(self.run.details / "lock", timeout=0))
        except filelock.Timeout as error:
            raise DreamerError(f"Another process is training in {self.run.path}. Stop it first.") from error
        if not self.args.resume:
            super()._save_config(dict(self.experiment.entry))
        elif Checkpoints(self.run.checkpoints).all():
            self._restores = True
        elif any(self.run.path.glob("*.zip")):
            raise DreamerError(f"{self.run.path} has no checkpoint. Continue one of its agents in a new run with -i.")
        self.ranks.collect((self.run, self._restores))  # the other ranks are waiting to hear
        self._open_checkpoints()

    def _open_checkpoints(self) -> None:
        self._checkpoints = Checkpoints(self.run.checkpoints, self.ranks)
        if self._restores:
            self.continue_training = self.appends_to_monitor = True

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        pass

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        if not self._restores:
            return super()._load_pretrained_agent(hyperparams, env)
        model, state = self._checkpoints.load(env, device=self.device, verbose=self.verbose)
        self._state = RunState(**state)
        if self.args.n_timesteps > 0:
            if self.args.n_timesteps < (done := model.num_timesteps - self._state.first_step):
                raise DreamerError(f"With --resume, -n is the run's total, and it has taken {done:,} steps already.")
            self._state = replace(self._state, last_step=self._state.first_step + self.args.n_timesteps)
        self._protect_later_agent(model.num_timesteps, self._state.last_step)
        # Or every resume would begin with the same episodes.
        env.seed(self.ranks.own_seed((self.seed + model.num_timesteps) % 2**31, env.num_envs))
        return model

    def _protect_later_agent(self, step: int, last_step: int) -> None:
        """The run's last agent is ahead of its checkpoint if one was damaged, or could not be written."""
        agent, reached = self.run.model(), 0
        with suppress(OSError, DreamerError), opened_archive(agent, "zip", "agent") as archive:
            reached = read_json(archive, "data")["num_timesteps"]
        if reached > step and reached >= last_step:
            raise DreamerError(f"{agent} has finished the run, past its last checkpoint. To train it more, use -i.")
        if reached > step:
            agent.replace(kept := self.run.model(checkpoint=reached))
            print(f"The last agent is ahead of the checkpoint, and is kept as {kept}")

    def _start_logs(self, model: BaseAlgorithm) -> None:
        if self._state is None:
            RunState(0, 0).rewind_evaluations(self.run.path)
            return super()._start_logs(model)
        self._state.rewind_monitors(self.run.path)
        self._state.rewind_evaluations(self.run.path)
        board = self.run.facts().get("tensorboard")
        if board and (self.run.path / board).is_dir():
            model.set_logger(continued_logger(self.run.path / board, self.verbose))
        else:
            model.set_logger(configure_logger(self.verbose, self.tensorboard_log, "Dreamer"))
        print(f"Resuming at {model.num_timesteps:,} of {self._state.last_step:,} agent steps")

    def learn(self, model: BaseAlgorithm) -> None:
        """Train for what remains of the budget, and save, however that ends."""
        assert isinstance(model, Dreamer)
        state = self._state or RunState(model.num_timesteps, model.num_timesteps + self.n_timesteps)
        schedule = _Schedule(
            partial(state.restore, model, self.callbacks),
            partial(self._save_checkpoint, model, state),
            self.args.checkpoint_seconds,
            self.save_freq,
            self.ranks,
        )
        callbacks = [*self.callbacks, schedule]  # last, so that a checkpoint has its own step's evaluation
        options = {} if self.log_interval == -1 else {"log_interval": max(self.log_interval, 0)}
        with deferred_signals(), self._held:
            self._held.callback(self._close, model)
            try:
                steps = max(state.last_step - model.num_timesteps, 0)
                model.learn(steps, callbacks, reset_num_timesteps=False, **options)  # type: ignore[arg-type]
            except (Interrupted, Exception) as error:
                self._save_after(error, model, schedule)
            else:
                schedule.save(keep_previous=False)
                self._save_agent(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Do nothing: :meth:`learn` has saved, while signals were still held back."""

    def _save_agent(self, model: Dreamer) -> None:
        super().save_trained_model(model)

    def _save_after(self, error: BaseException, model: Dreamer, schedule: "_Schedule") -> None:
        for callback in self.callbacks:
            if isinstance(callback, ProgressBarCallback) and hasattr(callback, "pbar"):
                callback.on_training_end()
        # An update that broke off may have changed some weights and not others.
        is_torn = any(frame.f_code is Learner.update.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
        # A checkpoint needs every rank, and only a signal stops them all at one step.
        if schedule.has_begun and not is_torn and (self.ranks.size == 1 or isinstance(error, Interrupted)):
            schedule.save()
            self._save_agent(model)
        command = shell_command("sb3-dreamer", "train", "--resume", self.save_path)
        if self.ranks.size > 1:
            command = f"run the same torchrun command with {shlex.join(['--resume', self.save_path])}"
        print(f"Stopped at {model.num_timesteps:,} agent steps. To go on: {command}", flush=True)
        if isinstance(error, Interrupted):
            sys.exit(0 if error.number == signal.SIGINT else 128 + error.number)
        if isinstance(error, EOFError | ConnectionError) and self.vec_env_class is SubprocVecEnv:
            raise DreamerError("An env's worker process died. If it raised an error, that is printed above.") from error
        raise error

    def _save_checkpoint(self, model: Dreamer, start: RunState, keep_previous: bool) -> None:
        try:
            state = start.advanced(model, self.callbacks, self.run.path)
            self._checkpoints.save(model, asdict(state), keep_previous)
        except OSError as error:
            warnings.warn(f"No checkpoint could be written, so the last one stands. {one_line(error)}", stacklevel=1)


class _Schedule(BaseCallback):
    """Saves every so many ``seconds``, unless they are negative, and also every ``steps`` of all envs at once."""

    def __init__(
        self, begin: Callable[[], None], save: Callable[[bool], None], seconds: float, steps: int, ranks: Ranks
    ) -> None:
        super().__init__()
        self._ranks = ranks
        self._begin, self._save, self._seconds, self._steps = begin, save, seconds, steps
        self._saved_at = time.monotonic()
        self.has_begun = False

    def save(self, keep_previous: bool = True) -> None:
        if self._seconds >= 0:
            self._save(keep_previous)
        self._saved_at = time.monotonic()

    def _on_training_start(self) -> None:
        self._begin()
        self.n_calls = (self.num_timesteps - self.model._num_timesteps_at_start) // (
            self.model.n_envs * self._ranks.size
        )
        self.has_begun = True
        if not self.n_calls:  # so that no agent is ever saved in a folder that cannot be resumed
            self.save()

    def _on_step(self) -> bool:
        is_time = self._seconds >= 0 and self._ranks.anyone(time.monotonic() - self._saved_at >= self._seconds)
        if is_time or (self._steps > 0 and self.n_calls % self._steps == 0):
            self.save()
        return True
