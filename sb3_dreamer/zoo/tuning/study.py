"""``-optimize``: one worker of an Optuna study that others can share and resume."""

import argparse
import csv
import io
import math
import os
import socket
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import optuna
import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.backlog import Backlog
from sb3_dreamer.runtime.exits import kill_tree
from sb3_dreamer.runtime.interruptions import Interrupted, deferred_signals, pending_signal
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.formats import completed
from sb3_dreamer.zoo.config.resolved import differing_keys, entry_text, plain
from sb3_dreamer.zoo.reporting import blaming, shell_command
from sb3_dreamer.zoo.runs.evaluation import evaluation_seed
from sb3_dreamer.zoo.tuning.search_space import params_within_space
from sb3_dreamer.zoo.tuning.storage import Storage, StudyRecord, open_storage
from sb3_dreamer.zoo.tuning.trial import start_trial

_COUNTED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
_STATES = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_SCORING = ("maximize", "n_evaluations", "eval_episodes")
_TRIALS_BEFORE_PRUNING, _SECONDS_TO_END = 5, 7.0
_CLOCK_ERROR = 5.0  # seconds


def tune(args: argparse.Namespace, experiment: Experiment, settings: dict[str, Any], storage: Storage) -> None:
    """Run this command's trials. ``settings`` are the experiment's, with today's defaults."""
    if experiment.algo not in HYPERPARAMS_SAMPLER:
        raise DreamerError(f"-optimize has no search space for {experiment.algo}. Set values with -params instead.")
    if (steps := settings["n_timesteps"]) <= (random_steps := settings.get("learning_starts", 0)):
        raise DreamerError(
            f"A trial of {steps} steps would end before its {random_steps} random ones. "
            "Raise -n, or lower learning_starts."
        )
    with blaming(f"--sampler {args.sampler}"):
        _sampler(args, 0)
    with deferred_signals():
        _Worker(args, experiment, settings, storage).work()


class _Worker:
    """Joins the study, and takes from its record whatever the flags leave open."""

    def __init__(self, args: argparse.Namespace, experiment: Experiment, settings: dict, storage: Storage) -> None:
        where = experiment.algo, experiment.env_id
        self._args, self._folder, self._backlog = args, storage.folder(*where), Backlog()
        self._running: dict[Connection, tuple[optuna.Trial, Any]] = {}
        self._study = study = optuna.create_study(
            storage=open_storage(storage.address(*where)),
            study_name=storage.name(experiment.env_id),
            direction="maximize",
            load_if_exists=True,
        )
        # No worker's own seed has a say in the episodes, since two may begin the study at the same moment.
        scoring = {name: getattr(args, name) for name in _SCORING} | {"evaluation_seed": evaluation_seed(0)}
        record = StudyRecord(experiment, plain(settings), sorted(args.hyperparams or {}), scoring)
        if "record" not in study.user_attrs:
            begun = StudyRecord.of(study) or record  # format 1 kept only a part
            filled = replace(experiment, entry=begun.experiment.entry)
            begun = replace(begun, scoring=scoring | begun.scoring, experiment=filled)
            study.set_user_attr("record", self._agree(record, begun).as_json())
        self._record = self._agree(record, StudyRecord.of(study) or record)
        vars(args).update(self._record.scoring)
        self._experiment = replace(experiment, entry=dict(completed(experiment.entry, self._record.settings)))
        # Evaluations during the random steps say nothing of the settings, and a pruner would remember a lucky one.
        self._untrained = settings.get("learning_starts", 0) * args.n_evaluations // settings["n_timesteps"]
        study.pruner = _pruner(args, self._untrained)
        if experiment.algo == "dreamer" and not study.trials:  # the entry's own values are the ones to beat
            study.enqueue_trial(params_within_space(self._record.settings), skip_if_exists=True)
        print(f"To look at the study: {shell_command('optuna-dashboard', storage.address(*where, shown=True))}")

    def _agree(self, own: StudyRecord, begun: StudyRecord) -> StudyRecord:
        typed = {name: value for name, value in own.scoring.items() if name in self._args.typed}
        ours = replace(own, scoring=begun.scoring | typed, pinned=sorted({*own.pinned, *begun.pinned})).compared()
        for key in differing_keys([theirs := begun.compared(), ours]):
            raise DreamerError(
                f"The study {self._study.study_name!r} was begun with {key} {theirs.get(key)}, not {ours.get(key)}, "
                "so the trials would not compare. Leave that out, or choose another --study-name."
            )
        return begun

    def work(self) -> None:
        """Keep ``--n-jobs`` trials running, and leave none running however that ends."""
        args, started, began = self._args, 0, time.monotonic()
        self._fail_abandoned_trials()
        try:
            while pending_signal() is None:
                if args.max_total_trials is None:
                    wanted = args.n_trials - started
                else:
                    wanted = args.max_total_trials - len(self._study.get_trials(deepcopy=False, states=_COUNTED))
                if wanted > 0 and len(self._running) < args.n_jobs:
                    if started >= args.n_jobs and args.verbose:
                        left = timedelta(seconds=round((time.monotonic() - began) / started * wanted))
                        print(f"{wanted} more trial{'s' * (wanted > 1)}, about {left} left", flush=True)
                    self._start()
                    started += 1
                elif not self._running:
                    break
                else:
                    for connection in wait(list(self._running), timeout=0.5):
                        self._attend(connection)  # type: ignore[arg-type]
        finally:
            self._stop_all()
            best = self._write_results()
        if best is not None:
            print(f"Trial {best.number} of {len(self._study.trials)} is the best, with {best.value:.2f}.")
            experiment, file = self._experiment, str(self._folder / "best.yml")
            flags = ["--algo", experiment.algo, "--env", experiment.env_id, "--conf-file", file]
            flags += ["--gym-packages", *experiment.packages] if experiment.packages else []
            print(f"To train with its settings: {shell_command('sb3-dreamer', 'train', *flags)}")
        if (number := pending_signal()) is not None:
            raise Interrupted(number)
        if best is None:
            raise DreamerError(f"No trial has a score, so there is no best one. See {self._folder / 'trials.csv'}.")

    def _start(self) -> None:
        trial, experiment = self._study.ask(), self._experiment
        try:
            trial.set_user_attr("worker", [socket.gethostname(), os.getpid(), psutil.Process().create_time()])
            # One sampler for the worker would repeat its draws in every worker, and after every resume.
            self._study.sampler = _sampler(self._args, trial.number)
            extras = {"using_her_replay_buffer": False, "pinned": self._record.pinned}
            HYPERPARAMS_SAMPLER[experiment.algo](trial, 1, experiment.entry.get("n_envs", 1), extras)
            trial.set_user_attr("settings", plain(changes := self._changes(trial.params)))
            connection, process = start_trial(self._args, experiment.but(changes), trial.number)
        except BaseException:
            self._study.tell(trial, state=TrialState.FAIL)
            raise
        self._running[connection] = trial, process

    def _changes(self, params: dict[str, Any]) -> dict[str, Any]:
        entry = self._experiment.entry
        pinned = {key: entry[key] for key in self._record.pinned if key in entry}
        return HYPERPARAMS_CONVERTER[self._experiment.algo](params) | pinned

    def _attend(self, connection: Connection) -> None:
        try:
            self._listen(connection)
        except UpdateFinishedTrialError:
            self._running[connection][1].terminate()
            self._release(connection, "was ended from outside")

    def _listen(self, connection: Connection) -> None:
        trial, process = self._running[connection]
        try:
            outcome, *details = connection.recv()
        except (EOFError, OSError):
            process.join(_SECONDS_TO_END)
            outcome = "stopped" if pending_signal() else "pruned"
            details = [f"Its process died with exit code {process.exitcode}; -9 usually means out of memory."]
        if outcome == "evaluated":
            count, value, figures = details
            trial.set_user_attr("figures", {key: each for key, each in figures.items() if math.isfinite(each)})
            if count > self._untrained:
                trial.report(value, count)
            with suppress(OSError):
                connection.send(
                    count == self._args.n_evaluations or count <= self._untrained or not trial.should_prune()
                )
            return
        self._end(connection, outcome, details[0])
        self._write_results()
        if outcome == "failed" and pending_signal() is None:
            raise RuntimeError(f"Trial {trial.number} failed:\n{details[0]}")

    def _end(self, connection: Connection, outcome: str, reason: str) -> None:
        trial, _ = self._running[connection]
        if reason:
            trial.set_user_attr("ended_by", reason)
        reports = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        value = reports[self._args.n_evaluations] if outcome == "finished" else None
        self._study.tell(trial, value, _STATES.get(outcome, TrialState.FAIL), skip_if_finished=True)
        self._release(connection, f"finished with {value:.2f}" if outcome == "finished" else outcome)

    def _release(self, connection: Connection, outcome: str) -> None:
        trial, process = self._running.pop(connection)
        print(f"Trial {trial.number} {outcome}.", flush=True)
        _see_off([process])
        connection.close()

    def _stop_all(self) -> None:
        processes = [process for _, process in self._running.values()]
        for process in processes:
            process.terminate()
        _see_off(processes)
        for connection in list(self._running):
            with suppress(OSError, UpdateFinishedTrialError):  # on a full disk, the next command will mark it
                self._end(connection, "stopped", "The command ended first.")

    def _fail_abandoned_trials(self) -> None:
        """Mark the trials of commands on this machine that were killed outright."""
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            host, pid, began = trial.user_attrs.get("worker", [None, None, None])
            if host == socket.gethostname() and not _is_alive(pid, began):
                with suppress(UpdateFinishedTrialError):  # another worker was quicker
                    self._study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _write_results(self) -> FrozenTrial | None:
        """Bring the study's folder up to date, and give the best trial."""
        trials = self._study.trials
        params = sorted({name for trial in trials for name in trial.params})
        figures = list(dict.fromkeys(name for trial in trials for name in trial.user_attrs.get("figures", ())))
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["number", "state", "value", *params, *(f"eval/{name}" for name in figures), "ended_by"])
        for trial in trials:
            noted = trial.user_attrs
            cells = [*map(trial.params.get, params), *map(noted.get("figures", {}).get, figures), noted.get("ended_by")]
            table.writerow([trial.number, trial.state.name, trial.value, *cells])
        files = {self._folder / "trials.csv": text.getvalue().encode()}
        scored = [trial for trial in trials if trial.state == TrialState.COMPLETE and math.isfinite(trial.values[0])]
        if best := max(scored, key=lambda trial: trial.values[0], default=None):
            experiment, name = self._experiment.but(self._changes(best.params)), self._study.study_name
            comment = f"--algo {experiment.algo}, from Trial {best.number} of {name!a}, which scored {best.value:.2f}."
            files[self._folder / "best.yml"] = entry_text(experiment.env_id, experiment.entry, comment).encode()
        self._backlog.write("study's results", files)
        return best


def _see_off(processes: list[Any]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_END
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        if process.is_alive():
            kill_tree(process.pid)
            process.join()


def _is_alive(pid: int, began: float) -> bool:
    """A process id alone may have been given out again. A process's start moves when the clock is corrected."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - began) < _CLOCK_ERROR
    return False


def _sampler(args: argparse.Namespace, number: int) -> optuna.samplers.BaseSampler:
    seed = hash((args.seed, number)) % 2**32
    if args.sampler == "auto":
        import optunahub  # type: ignore[import-not-found]

        return optunahub.load_module("samplers/auto_sampler").AutoSampler(seed=seed)
    if args.sampler == "random":
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(n_startup_trials=args.n_startup_trials, seed=seed, multivariate=True)


def _pruner(args: argparse.Namespace, untrained: int) -> optuna.pruners.BasePruner:
    if args.pruner == "median":
        startup = min(args.n_startup_trials, _TRIALS_BEFORE_PRUNING)
        return optuna.pruners.MedianPruner(startup, n_warmup_steps=args.n_evaluations // 3)
    if args.pruner == "halving":
        return optuna.pruners.SuccessiveHalvingPruner(untrained + 1)
    return optuna.pruners.NopPruner()
