"""RL Zoo's experiment manager, running an ``Experiment``."""

import argparse
import copy
import inspect
import io
import os
from contextlib import AbstractContextManager, closing, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import rl_zoo3.exp_manager
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.callbacks import VideoCallback
from sb3_dreamer.runtime.callback_lists import ProgressBar
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.stopwatch import frames_per_step
from sb3_dreamer.zoo.entry import with_schedules
from sb3_dreamer.zoo.env_building import blaming_env_kwargs, vec_env_maker
from sb3_dreamer.zoo.experiment import Experiment
from sb3_dreamer.zoo.patching import replaced
from sb3_dreamer.zoo.reporting import blaming, shell_command
from sb3_dreamer.zoo.run_folder import RunFolder
from sb3_dreamer.zoo.run_logs import EvaluationClock, log_hyperparameters
from sb3_dreamer.zoo.shutdown import close_promptly


class DreamerManager(ExperimentManager):
    """Everything that is not overridden here is the zoo's own behaviour. Further arguments are the zoo's."""

    run: RunFolder
    appends_to_monitor = False

    def __init__(self, experiment: Experiment, args: argparse.Namespace, *more: Any, **options: Any) -> None:
        super().__init__(args, *more, **options)
        self.experiment = experiment
        self.ranks = Ranks.current()
        self.n_timesteps = 0  # the entry already has the value of -n
        self._folder_suffix = options.get("uuid_str", "")

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Give the entry twice: the zoo consumes one copy and saves the other."""
        return copy.deepcopy(self.experiment.entry), dict(self.experiment.entry)

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        return with_schedules(hyperparams) if self.algo == "dreamer" else super()._preprocess_schedules(hyperparams)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        """Build envs as the zoo does, but with ``make_env`` at the bottom and the entry's ``env_kwargs`` for it."""
        if hasattr(self, "run"):
            self.env_kwargs = self.run.with_statistics(self.env_kwargs)
        changes = self._eval_env_kwargs_args or {}
        self.eval_env_kwargs = {**self.env_kwargs, **changes}  # the zoo leaves an entry's out of evaluation
        places = {**self.experiment.env_places, **dict.fromkeys(changes if eval_env else (), "--eval-env-kwargs")}
        maker = vec_env_maker(self.experiment.env_id, self.algo, self.args.gym_packages, self.appends_to_monitor)
        maker = partial(maker, start_index=self.ranks.rank * n_envs)  # numbers the seeds and the monitor files
        with blaming_env_kwargs(self.experiment.env_id, places), replaced(rl_zoo3.exp_manager, make_vec_env=maker):
            return super().create_envs(n_envs, eval_env, no_log)

    def prepare_arguments(self) -> VecEnv:
        """Work out the constructor's arguments with no run folder. Give the one env that this took."""
        entry, saved = self.read_hyperparameters()
        arguments, self.env_wrapper, _, self.vec_env_wrapper = self._preprocess_hyperparams(entry)
        env = self.create_envs(1, no_log=True)
        self._hyperparams = self._preprocess_action_noise(arguments, saved, env)
        return env

    def rehearse(self) -> int:
        """Check that the env can be built and that the algorithm takes it. Give the frames in an agent step."""
        with redirect_stdout(io.StringIO()), self._blaming_agent(), closing(self.prepare_arguments()) as env:
            ALGOS[self.algo](env=env, device=self.args.device, _init_setup_model=False, **self._hyperparams)  # type: ignore[call-arg]
            return frames_per_step(env)

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        """Make the run folder, the envs and the agent. A failure leaves no folder behind."""
        with self._claim_folder() as self.run:
            self.save_path, self.params_path = str(self.run.path), str(self.run.details)
            if self.continue_training:
                self.run.inherit_statistics(Path(self.trained_agent))
            with self._blaming_agent():
                model, saved = super().setup_experiment()  # type: ignore[misc]
            self._start_logs(model)
        return model, saved

    def create_callbacks(self) -> None:
        """Add the clock of ``plot`` and the TensorBoard video to the zoo's callbacks."""
        if self.show_progress:
            self.show_progress = False
            self.callbacks.append(ProgressBar())
        # The zoo divides these by this process's envs, and they count the steps of all ranks.
        self.save_freq, self.eval_freq = (
            max(steps // self.ranks.size, 1) if steps > 0 else steps for steps in (self.save_freq, self.eval_freq)
        )
        super().create_callbacks()
        if self.eval_freq > 0:
            evaluation = self.callbacks[-1]
            assert isinstance(evaluation, EvalCallback)
            evaluation.callback = EvaluationClock(self.run.evaluation_times)
        if self.tensorboard_log and self.args.video_freq > 0:
            every = max(self.args.video_freq // (self.n_envs * self.ranks.size), 1)
            env = self.create_envs(1, eval_env=True)
            self.callbacks.append(VideoCallback(env, every, deterministic=self.deterministic_eval))

    def learn(self, model: BaseAlgorithm) -> None:
        """Train. An agent from ``-i`` counts on from where it stopped."""
        # The zoo passes no reset_num_timesteps, and a patch on the model itself would be saved with it.
        learn = partial(model.learn, reset_num_timesteps=not self.continue_training)
        try:
            env = SimpleNamespace(close=lambda: None)  # its own close would wait for a dead worker
            super().learn(SimpleNamespace(learn=learn, env=env, policy=model.policy))  # type: ignore[arg-type]
        finally:
            self._close(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Save, and say how to look at the result."""
        with replaced(self, env_name=self.run.model().name):  # SB3 adds no .zip to a name with a dot in it
            super().save_trained_model(model)
        print(f"To load the agent: {type(model).__name__}.load({str(self.run.model())!r})")
        print(f"To record it: {shell_command('sb3-dreamer', 'record', self.save_path)}")
        if self.tensorboard_log:
            print(f"To see the curves: {shell_command('tensorboard', '--logdir', self.tensorboard_log)}")

    def _claim_folder(self) -> AbstractContextManager[RunFolder]:
        return RunFolder.claim(Path(self.log_path), self.experiment.env_id, self._folder_suffix)

    def _start_logs(self, model: BaseAlgorithm) -> None:
        # Left to itself, a continued agent would write into the latest TensorBoard run, whoever's that is.
        name = inspect.signature(model.learn).parameters["tb_log_name"].default
        model.set_logger(configure_logger(self.verbose, self.tensorboard_log, name))
        log_hyperparameters(model.logger, {"algo": self.algo, "seed": self.seed, **self.experiment.settings()})
        frames = frames_per_step(model.env)
        agent_folder = Path(self.trained_agent).resolve().parent
        is_sequel = self.continue_training and agent_folder.parent == self.run.path.resolve().parent
        self.run.describe(
            self.experiment.settings_text(frames),
            frames_per_step=frames,
            first_step=model.num_timesteps,
            continues=agent_folder.name if is_sequel else None,
            tensorboard=os.path.relpath(str(model.logger.dir), self.run.path) if self.tensorboard_log else None,
        )
        print(f"Training for {self.n_timesteps:,} agent steps ({self.n_timesteps * frames:,} frames)")

    def _close(self, model: BaseAlgorithm) -> None:
        """Close the log and all envs. The zoo leaves those of the callbacks open."""
        model.logger.close()
        for env in (model.env, *(getattr(callback, "eval_env", None) for callback in self.callbacks)):
            if isinstance(env, VecEnv):
                with suppress(Exception):  # an env that has failed may fail again, and that would hide the cause
                    close_promptly(env)

    def _blaming_agent(self) -> AbstractContextManager[None]:
        return blaming(f"{self.trained_agent or self.algo} on {self.experiment.env_id}")
