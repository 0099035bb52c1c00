"""``-optimize``: an Optuna study that workers can share and resume."""

import copy
import csv
import io
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
import torch
from optuna.trial import TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.zoo.manager import DreamerManager
from sb3_dreamer.zoo.reporting import blaming, shell_command
from sb3_dreamer.zoo.resolved import differing_keys, entry_text, flattened, plain
from sb3_dreamer.zoo.search_space import params_within_space
from sb3_dreamer.zoo.storage import open_storage, study_folder, study_name, without_password
from sb3_dreamer.zoo.trial_process import run_trial

_COUNTED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
_TRIALS_BEFORE_PRUNING = 5


class StudyManager(DreamerManager):
    """Runs a study with the zoo's samplers, pruners and objective.

    :param address: The storage's, with any password, which the flags no longer hold
    """

    def __init__(self, *arguments: Any, address: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._address = address

    def setup_experiment(self) -> None:
        """Check the study. It has no run folder, which ``enjoy`` would take for the latest run."""
        if self.algo not in HYPERPARAMS_SAMPLER:
            raise DreamerError(f"-optimize has no search space for {self.algo}. Set values with -params instead.")
        settings = self.experiment.settings()
        steps, random_steps = settings["n_timesteps"], settings.get("learning_starts", 0)
        if steps <= random_steps:
            raise DreamerError(
                f"A trial of {steps} steps would end before its {random_steps} random ones. "
                "Raise -n, or lower learning_starts."
            )
        self._untrained = random_steps * self.n_evaluations // steps  # evaluations that say nothing of the settings
        self._pinned = {key: self.experiment.entry.get(key) for key in self.custom_hyperparams or {}}

    def hyperparameters_optimization(self) -> None:
        """Run this worker's trials, and keep the study's folder up to date after each."""
        folder, address = study_folder(self.args), self._address
        study = self._join_study(address)
        folder.mkdir(parents=True, exist_ok=True)
        print(f"To look at the study: {shell_command('optuna-dashboard', without_password(address))}")
        callbacks: list[Any] = [lambda *_: self._write_results(study, folder)]
        n_trials = self.n_trials
        if self.max_total_trials is not None:
            n_trials = max(self.max_total_trials - len(study.get_trials(states=_COUNTED)), 0)
            callbacks.append(optuna.study.MaxTrialsCallback(self.max_total_trials, _COUNTED))
        logging.getLogger("optuna.study._optimize").addFilter(_has_no_interruption)
        with suppress(KeyboardInterrupt):
            study.optimize(self._run_trial, n_trials, n_jobs=self.n_jobs, callbacks=callbacks)
        self._write_results(study, folder)
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise DreamerError(f"No trial has finished, so there is no best one. See {folder / 'trials.csv'}.")
        print(f"Trial {study.best_trial.number} of {len(study.trials)} is the best, with {study.best_value:.2f}.")
        flags = ["--algo", self.algo, "--env", self.experiment.env_id, "--conf-file", str(folder / "best.yml")]
        packages = ["--gym-packages", *self.args.gym_packages] if self.args.gym_packages else []
        print(f"To train with its settings: {shell_command('sb3-dreamer', 'train', *flags, *packages)}")

    def _join_study(self, address: str) -> optuna.Study:
        with blaming(f"--sampler {self.sampler}"):
            self._create_sampler(self.sampler)
        study = optuna.create_study(
            storage=open_storage(address, create=True),
            study_name=study_name(self.args),
            pruner=self._create_pruner(self.pruner),
            direction="maximize",
            load_if_exists=True,
        )
        setup = {
            "--algo": self.algo,
            "--env": self.experiment.env_id,
            "--n-evaluations": self.n_evaluations,
            "-params": sorted(self._pinned),
            **flattened(plain(self.experiment.entry)),
        }
        earlier = study.user_attrs.get("setup", setup)
        for key in differing_keys([earlier, setup]):
            raise DreamerError(
                f"The study {study.study_name!r} was begun with {key} {earlier.get(key)}, not {setup.get(key)}, "
                "so the trials would not compare. Repeat its settings, or choose another --study-name."
            )
        study.set_user_attr("setup", setup)
        if self.algo == "dreamer" and not study.trials:  # the entry's own values are the ones to beat
            study.enqueue_trial(params_within_space(self.experiment.settings()), skip_if_exists=True)
        return study

    def _create_pruner(self, pruner_method: str) -> optuna.pruners.BasePruner:
        if pruner_method == "median":
            startup = min(self.n_startup_trials, _TRIALS_BEFORE_PRUNING)
            return optuna.pruners.MedianPruner(startup, n_warmup_steps=self.n_evaluations // 3)
        if pruner_method == "halving":
            return optuna.pruners.SuccessiveHalvingPruner(min_resource=self._untrained + 1)
        return super()._create_pruner(pruner_method)

    def _run_trial(self, trial: optuna.Trial) -> float:
        # One sampler for the worker would repeat its draws in every worker, and after every resume, with this --seed.
        sampling = copy.copy(self)
        sampling.seed = hash((self.seed, trial.number)) % 2**32
        trial.study = copy.copy(trial.study)
        trial.study.sampler = sampling._create_sampler(self.sampler)
        extras = {"using_her_replay_buffer": False, "pinned": self._pinned}
        HYPERPARAMS_SAMPLER[self.algo](trial, 1, self.experiment.entry.get("n_envs", 1), extras)
        changes = HYPERPARAMS_CONVERTER[self.algo](trial.params) | self._pinned
        trial.set_user_attr("settings", plain(changes))
        training = copy.copy(self)
        training.experiment = self.experiment.but(changes)
        threads = torch.get_num_threads() if self.args.num_threads > 0 else torch.get_num_threads() // self.n_jobs
        return run_trial(training, trial, max(threads, 1), self._untrained)

    def _write_results(self, study: optuna.Study, folder: Path) -> None:
        trials = study.trials
        names = sorted({name for trial in trials for name in trial.params})
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["number", "state", "value", *names, "ended_by"])
        for trial in trials:
            params = map(trial.params.get, names)
            table.writerow([trial.number, trial.state.name, trial.value, *params, trial.user_attrs.get("ended_by")])
        _replace_file(folder / "trials.csv", text.getvalue())
        if any(trial.state == TrialState.COMPLETE for trial in trials):
            best = study.best_trial
            entry = self.experiment.but(HYPERPARAMS_CONVERTER[self.algo](best.params) | self._pinned).entry
            comment = f"--algo {self.algo}. Trial {best.number} of {study.study_name!a}: mean return {best.value:.2f}."
            _replace_file(folder / "best.yml", entry_text(self.experiment.env_id, entry, comment))


def _has_no_interruption(record: logging.LogRecord) -> bool:
    """Optuna would log Ctrl-C with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], KeyboardInterrupt))


def _replace_file(path: Path, text: str) -> None:
    with replacing(path) as file:  # other workers write the same file, and a reader must see one whole version
        file.write(text.encode())
