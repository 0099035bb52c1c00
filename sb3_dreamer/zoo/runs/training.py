"""One run, from claiming its folder to saying how it ended. Under ``torchrun``, rank 0 alone evaluates and writes."""

import argparse
import inspect
import os
import shlex
import signal
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import filelock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import get_latest_run_id, set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.callbacks import VideoCallback
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.envs.attributes import frames_per_step
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.backlog import Backlog
from sb3_dreamer.runtime.callback_lists import ProgressBar
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.exits import close_promptly, exit_status, leave
from sb3_dreamer.runtime.interruptions import Interrupted, deferred_signals, interruptible, pending_signal
from sb3_dreamer.video import render_frame
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.files import is_game
from sb3_dreamer.zoo.config.resolved import entry_text, resolved
from sb3_dreamer.zoo.config.secrets import scrubbed
from sb3_dreamer.zoo.reporting import blaming, shell_command
from sb3_dreamer.zoo.runs import agents
from sb3_dreamer.zoo.runs.agents import SavedAgent
from sb3_dreamer.zoo.runs.checkpoints import Checkpoints
from sb3_dreamer.zoo.runs.envs import build_envs
from sb3_dreamer.zoo.runs.evaluation import Evaluator, evaluation_seed
from sb3_dreamer.zoo.runs.folder import RunFolder
from sb3_dreamer.zoo.runs.keeper import Keeper, Progress
from sb3_dreamer.zoo.runs.logs import TimeLeft, open_log, tracked
from sb3_dreamer.zoo.runs.record import Record


def settings_text(experiment: Experiment, model: BaseAlgorithm) -> str:
    """Give every setting as a config file."""
    frames = frames_per_step(model.env)
    comment = f"--algo {experiment.algo}. Counts are agent steps of {frames} frame{'s' * (frames > 1)} each."
    return entry_text(experiment.env_id, resolved(experiment.entry, experiment.algo, model), comment)


class Training:
    """A new run, or the one that ``args.resume`` names.

    :param earlier: The agent to begin from
    """

    def __init__(self, args: argparse.Namespace, experiment: Experiment, earlier: SavedAgent | None) -> None:
        self._args, self._experiment, self._earlier, self._ranks = args, experiment, earlier, Ranks.current()
        self._envs: list[VecEnv] = []
        self._keeper: Keeper | None = None
        self._saving = threading.Lock()

    def train(self, more_follow: bool = False) -> None:
        """Train for what remains of the budget, and save however that ends. Raise unless the run has finished.

        :param more_follow: Also raise for a signal that came too late to stop this run
        """
        args = self._args
        with deferred_signals(self._rescue), ExitStack() as self._held:
            self._held.push(lambda _, error, __: close_promptly(self._envs, exit_status(error)))
            with ExitStack() as removed_on_failure, interruptible():
                self._open_folder(removed_on_failure)
                model, start = self._open_agent()
                callbacks = self._begin_logs(model, start)
            try:
                options = {} if args.log_interval == -1 else {"log_interval": max(args.log_interval, 0) or None}
                steps = max(start.last_step - model.num_timesteps, 0)
                build = partial(build_envs, self._experiment, args.seed, trains=True)
                agents.learn(model, self._experiment, steps, build, callback=callbacks, **options)
            except BaseException as error:
                if type(error) is KeyboardInterrupt and pending_signal() == signal.SIGINT:
                    raise  # a second Ctrl-C abandons the save
                self._stop(error, callbacks)
            self._save(has_finished=True)
            self._held.close()
            if more_follow and (number := pending_signal()) is not None:
                raise Interrupted(number)

    def _open_folder(self, removed_on_failure: ExitStack) -> None:
        """The record goes in before anything is built, so that even an early kill can be resumed."""
        args, experiment, run = self._args, self._experiment, None
        if self._ranks.leads:
            algo_folder, suffix = Path(args.log_folder, experiment.algo), f"_{uuid.uuid4()}" * args.uuid
            run = args.resume or removed_on_failure.enter_context(
                RunFolder.claim(algo_folder, experiment.env_id, suffix)
            )
            try:
                self._held.enter_context(filelock.FileLock(run.details / "lock", timeout=0))
            except filelock.Timeout as error:
                raise DreamerError(f"Another process is training in {run.path}. Stop it first.") from error
            self._record = run.record() if args.resume else Record.of(experiment, vars(args))
            if not args.resume:
                self._write(run, {"command.txt": scrubbed(shlex.join(map(scrubbed, sys.orig_argv))).encode()})
            if self._earlier:
                self._earlier.copy_observation_statistics(run.statistics)
            for checkpoint in Checkpoints(run.checkpoints).all()[::-1]:  # the run's own file may be damaged or gone
                with suppress(DreamerError, OSError):
                    SavedAgent.at(checkpoint / "agent.zip").copy_observation_statistics(run.statistics)
        self._run: RunFolder = self._ranks.collect(run)[0]  # type: ignore[assignment]
        if not self._run.details.is_dir():
            raise DreamerError(f"Rank {self._ranks.rank} cannot see {self._run.path}. Share the --log-folder.")
        self._checkpoints = Checkpoints(self._run.checkpoints, self._ranks)

    def _open_agent(self) -> tuple[BaseAlgorithm, Progress]:
        args, experiment, run = self._args, self._experiment, self._run
        set_random_seed(args.seed)
        indices = agents.training_indices(experiment, self._ranks.rank)
        env = self._build(experiment, indices, trains=True, monitor_folder=run.path)
        flags = {"device": args.device, "verbose": args.verbose}
        if not (args.resume and self._checkpoints.all()):
            if any(run.path.glob("*.zip")):
                raise DreamerError(f"{run.path} has no checkpoint. Continue one of its agents in a new run with -i.")
            model = agents.make_agent(experiment, env, self._earlier, seed=args.seed, **flags)
            if self._earlier:
                self._inherit_replay(model, self._earlier)
            return model, Progress(model.num_timesteps, model.num_timesteps + experiment.entry["n_timesteps"])

        model, state = self._checkpoints.load(env, **flags)
        start = Progress(**state)
        if budget := max(args.n_timesteps, 0) or run.record().facts.get("budget"):
            start = replace(start, last_step=start.first_step + budget)
        if args.n_timesteps > 0 and start.last_step < model.num_timesteps:
            taken = model.num_timesteps - start.first_step
            raise DreamerError(f"With --resume, -n is the run's total, and it has taken {taken:,} steps already.")
        if self._ranks.leads:
            self._protect_later_agent(model.num_timesteps, start.last_step)
        # Or every resume would begin with the same episodes.
        env.seed(self._ranks.own_seed((args.seed + model.num_timesteps) % 2**31, env.num_envs))
        return model, start

    def _inherit_replay(self, model: BaseAlgorithm, earlier: SavedAgent) -> None:
        """Take the newest replay of the earlier run. That in its checkpoints was not saved for another task's use."""
        saved = (earlier.run.path if earlier.run else earlier.file.parent) / "replay_buffer.pkl"
        if isinstance(model, Dreamer) and earlier.run and self._has_same_task(earlier):
            checkpoints = Checkpoints(earlier.run.checkpoints, self._ranks)
            times = [path.stat().st_mtime for path in checkpoints.all()]
            is_newer = saved.exists() and saved.stat().st_mtime >= max(times, default=0)
            if not is_newer and checkpoints.lend_replay(model):
                return print(f"Loaded {model.replay_buffer.size():,} rows of replay from {checkpoints.folder}")
        if hasattr(model, "load_replay_buffer") and saved.exists():
            model.load_replay_buffer(saved, truncate_last_traj=self._args.truncate_last_trajectory)
            print(f"Loaded replay from {saved}")
        elif hasattr(model, "load_replay_buffer"):
            print(f"Replay starts empty, since {earlier.file} has none of this task beside it.")

    def _has_same_task(self, earlier: SavedAgent) -> bool:
        return earlier.record is not None and earlier.record.described().task() == self._experiment.task()

    def _protect_later_agent(self, step: int, last_step: int) -> None:
        """The run's last agent is ahead of its checkpoint if one was damaged, or could not be written."""
        agent, reached = self._run.model(), 0
        with suppress(DreamerError):
            reached = SavedAgent.at(agent).steps
        if reached > step and reached >= last_step:
            raise DreamerError(f"{agent} has finished the run, past its last checkpoint. To train it more, use -i.")
        if reached > step:
            agent.replace(kept := self._run.model(checkpoint=reached))
            print(f"The last agent is ahead of the checkpoint, and is kept as {kept}")

    def _begin_logs(self, model: BaseAlgorithm, start: Progress) -> list[BaseCallback]:
        """Complete the record, open the log, and give the callbacks."""
        args, experiment, run = self._args, self._experiment, self._run
        callbacks, evaluate, notes = agents.users_callbacks(experiment), None, {}
        steps_at_once, deterministic = model.n_envs * self._ranks.size, not is_game(experiment.env_id)
        for callback in callbacks:
            callback.n_calls = (model.num_timesteps - start.first_step) // steps_at_once
        model.set_logger(Logger(None, []))
        if self._ranks.leads:
            if args.eval_freq > 0:
                env, seed = self._build(experiment.in_evaluation(), range(args.n_eval_envs)), evaluation_seed(args.seed)
                evaluate = Evaluator(env, args.eval_episodes, seed, deterministic, judges_model=True)
            if (board := self._tensorboard_folder(model)) and args.video_freq > 0:
                env, every = self._build(experiment.in_evaluation(), range(1)), max(args.video_freq // steps_at_once, 1)
                if "video_freq" in args.typed and not args.resume:
                    with blaming("--video-freq"):
                        env.reset()
                        render_frame(env)
                callbacks.append(video := VideoCallback(env, every, deterministic=deterministic))
                video.n_calls = (model.num_timesteps - start.first_step) // steps_at_once
            callbacks += [ProgressBar()] if args.progress else [TimeLeft()] if args.verbose else []
            notes = self._complete_record(model, start, board)
            settings = {"algo": experiment.algo, "seed": args.seed} | resolved(experiment.entry, experiment.algo, model)
            model.set_logger(open_log(run.path, board, args.verbose, settings, model.num_timesteps))
            self._held.callback(model.logger.close)
        self._keeper = Keeper(args, run, start, notes, self._checkpoints, evaluate)
        # Monitors' episodes are sorted by time, so they share the run's clock.
        assert model.env is not None
        model.env.env_method("set_wrapper_attr", "t_start", self._keeper.start_time / 1e9, force=False)
        steps, frames = start.last_step - start.first_step, frames_per_step(model.env)
        print(f"Seed: {args.seed}\nLog path: {run.path}")
        if model.num_timesteps > start.first_step:
            print(f"Resuming at {model.num_timesteps:,} of {start.last_step:,} agent steps", flush=True)
        else:
            print(f"Training for {steps:,} agent steps ({steps * frames:,} frames)", flush=True)
        return [*callbacks, self._keeper]

    def _tensorboard_folder(self, model: BaseAlgorithm) -> Path | None:
        if self._args.track:
            self._args.tensorboard_log = self._held.enter_context(tracked(self._record))
        elif (earlier := self._record.facts["tensorboard"]) and (self._run.path / earlier).is_dir():
            return self._run.path / earlier
        if not self._args.tensorboard_log:
            return None
        folder = Path(self._args.tensorboard_log, self._run.env_name)
        name = inspect.signature(model.learn).parameters["tb_log_name"].default
        return folder / f"{name}_{get_latest_run_id(str(folder), name) + 1}"

    def _complete_record(self, model: BaseAlgorithm, start: Progress, board: Path | None) -> dict[str, bytes]:
        budget, earlier, run = start.last_step - start.first_step, self._earlier, self._run
        facts = {"budget": budget, "first_step": start.first_step, "frames_per_step": frames_per_step(model.env)}
        facts |= {"evaluation_seed": evaluation_seed(self._args.seed)}
        record = Record(self._record.flags, self._record.entry | {"n_timesteps": budget}, self._record.facts | facts)
        record.facts["tensorboard"] = board and os.path.relpath(board, run.path)
        if earlier and earlier.run and earlier.run.path.resolve().parent == run.path.resolve().parent:
            record.facts["continues"] = earlier.run.path.resolve().name
        self._record = record
        self._experiment = replace(self._experiment, entry=self._experiment.entry | {"n_timesteps": budget})
        return self._write(run, {"settings.yml": settings_text(self._experiment, model).encode()})

    def _write(self, run: RunFolder, more: dict[str, bytes]) -> dict[str, bytes]:
        notes, backlog = self._record.files(), Backlog()
        backlog.write("record", {run.details / name: content for name, content in (more | notes).items()})
        if backlog.waiting and not self._args.resume:
            raise DreamerError(f"Nothing can be written in {run.path}. Make room, or choose another --log-folder.")
        return notes

    def _build(self, experiment: Experiment, indices: range, **options: object) -> VecEnv:
        options |= {"vec_env": self._args.vec_env, "statistics_file": self._run.statistics}
        self._envs.append(env := build_envs(experiment, self._args.seed, indices, **options))  # type: ignore[arg-type]
        return env

    def _stop(self, error: BaseException, callbacks: list[BaseCallback]) -> None:
        """Save after ``error``, and raise it as what it means."""
        for callback in callbacks:
            if isinstance(callback, ProgressBar) and hasattr(callback, "pbar"):
                callback.on_training_end()
        if self._ranks.size == 1 or isinstance(error, Interrupted):  # only a signal stops all ranks at one step
            self._save(has_finished=False)
        if (number := pending_signal()) is not None:  # it may have reached the env's workers first
            raise Interrupted(number) from error
        if isinstance(error, EOFError | ConnectionError) and self._args.vec_env == "subproc":
            raise DreamerError("An env's worker process died. If it raised an error, that is printed above.") from error
        raise error

    def _rescue(self, number: int) -> None:
        """Save from another thread, while the main one is stuck in an env."""
        try:
            print("The env does not give way to the signal, so it is left unclosed.", file=sys.stderr)
            self._save(has_finished=False)
        finally:
            leave(128 + number)

    def _save(self, has_finished: bool) -> None:
        if (keeper := self._keeper) is None or not keeper.has_begun:
            return
        model, run = keeper.model, self._run
        with self._saving:
            if agents.is_finite(model):  # or the last checkpoint is worth more
                keeper.save_checkpoint(keep_previous=not has_finished)
            keeper.save_agent("last agent", run.model())
            if keeper.backlog.waiting:
                raise DreamerError(f"Not all could be written in {run.path}. {_put_elsewhere(keeper.backlog)}")
            if self._args.save_replay_buffer and hasattr(model, "save_replay_buffer"):
                model.save_replay_buffer(run.path / "replay_buffer.pkl")
        print(f"To load the agent: {type(model).__name__}.load({str(run.model())!r})")
        if has_finished:
            print(f"To judge it: {shell_command('sb3-dreamer', 'evaluate', str(run.path))}")
            if self._args.tensorboard_log:
                print(f"To see the curves: {shell_command('tensorboard', '--logdir', str(model.logger.dir))}")
            return
        flags = ["--resume", str(run.path)] if self._checkpoints.all() else ["-i", str(run.model())]
        again = f"run the same torchrun command with {shlex.join(flags)}"
        command = again if self._ranks.size > 1 else shell_command("sb3-dreamer", "train", *flags)
        print(f"Stopped at {model.num_timesteps:,} agent steps. To go on: {command}", flush=True)


def _put_elsewhere(backlog: Backlog) -> str:
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="sb3-dreamer-"))
        for files in reversed(backlog.waiting.values()):
            for path, content in files.items():
                (folder / path.name).write_bytes(content)
        return f"The rest is in {folder}."
    return "Make room, and --resume the run from its last checkpoint."
