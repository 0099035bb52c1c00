"""From ``train``'s flags to one experiment: a config or a record < a trial < ``-params`` < other flags."""

import argparse
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_dreamer.config.resolve import needs_pixels
from sb3_dreamer.envs.make import register_env
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.config.entry import checked, checked_env_kwargs, overlay
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.files import read_entry
from sb3_dreamer.zoo.config.formats import as_in_format_1, completed
from sb3_dreamer.zoo.config.secrets import concealed
from sb3_dreamer.zoo.config.wrappers import fit_wrappers
from sb3_dreamer.zoo.config.yaml_text import Placed, unplaced
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.agents import SavedAgent
from sb3_dreamer.zoo.runs.checkpoints import Checkpoints
from sb3_dreamer.zoo.runs.envs import fit_baseline, import_packages
from sb3_dreamer.zoo.runs.folder import RunFolder
from sb3_dreamer.zoo.tuning.storage import Storage, StudyRecord

# With --resume, these say how or how long to run, not what.
_MAY_CHANGE = {"device", "num_threads", "vec_env", "checkpoint_seconds", "progress", "verbose", "log_interval"}
_NOT_RESTORED = {"resume", "n_timesteps", "log_folder", "storage", "dry_run", "typed"}


def registered_env(env: str, packages: list[str]) -> tuple[str, list[str]]:
    """Give the registered id, and the packages with the module of a ``module:id`` among them."""
    import_packages(packages)
    with blaming("--env"):
        return register_env(env), list(dict.fromkeys(filter(None, [*packages, env.rpartition(":")[0]])))


def plan(args: argparse.Namespace, storage: Storage) -> tuple[Experiment, SavedAgent | None]:
    """Work out a new run or a study's worker, and find the agent that ``-i`` names."""
    agent = SavedAgent.at(Path(args.trained_agent).expanduser()) if args.trained_agent else None
    study = _study_record(args, storage) if args.optimize_hyperparameters or args.trial_id is not None else None
    earlier = study.experiment if study else agent.record.experiment([]) if agent and agent.record else None
    algo = args.algo or (earlier.algo if earlier else agent.algo if agent else "dreamer")
    env = args.env or (earlier.env_id if earlier else "CartPole-v1")
    env_id, packages = registered_env(env, [*(earlier.packages if earlier else []), *args.gym_packages])
    if earlier and (algo, env_id) != (earlier.algo, earlier.env_id):
        earlier = None

    is_inherited = earlier is not None and (not args.conf_file or args.trial_id is not None)
    entry = (
        Placed(earlier.entry, "the earlier run")
        if earlier and is_inherited
        else read_entry(args.conf_file, algo, env_id)
    )
    if args.trial_id is not None:
        entry = completed(entry, study.settings) if study and earlier else entry
        overlay(entry, Placed(storage.trial_settings(args.trial_id, algo, env_id), f"trial {args.trial_id}"))
        if args.conf_file and "n_timesteps" in (configured := read_entry(args.conf_file, algo, env_id)):
            entry["n_timesteps"] = configured["n_timesteps"]
    if agent and not agent.record and agent.data.get("_preprocessing"):
        kept, given = agent.env_entry(), entry.get("env_kwargs") or {}
        overlay(entry, Placed(kept | {"env_kwargs": {**kept["env_kwargs"], **given}}, str(agent.file)))
    if agent and agent.record and "normalize" not in entry:  # it cannot act without its statistics
        overlay(entry, Placed({"normalize": agent.record.entry.get("normalize")}, "the earlier run"))
    overlay(entry, Placed(args.hyperparams or {}, "-params"))
    if args.n_timesteps != -1:
        overlay(entry, Placed({"n_timesteps": args.n_timesteps}, "-n"))
    if args.env_kwargs:
        env_kwargs = Placed(given if isinstance(given := entry.get("env_kwargs"), dict) else {}, "env_kwargs")
        env_kwargs.overlay(Placed(args.env_kwargs, "--env-kwargs"))
        entry.overlay(Placed({"env_kwargs": env_kwargs}, "--env-kwargs"))

    places = dict(entry.places)
    for key, value in entry.items():
        places = Placed(value if isinstance(value, dict) else {}, entry.places[key]).places | places
    eval_env_kwargs = _eval_env_kwargs(args, env_id) or (earlier.eval_env_kwargs if earlier else {})
    experiment = Experiment(algo, env_id, checked(entry, algo, env_id), packages, eval_env_kwargs, places)
    if not is_inherited or {"env_wrapper", "vec_env_wrapper"} & {*(args.hyperparams or ())}:
        fit_wrappers(experiment.entry, env_id, places)
    if needs_pixels(experiment.entry["policy"]) and experiment.entry.get("make_env", True) and not agent:
        experiment.entry["env_kwargs"] = {"pixels": True, **experiment.entry.get("env_kwargs", {})}
    if algo != "dreamer":
        fit_baseline(
            experiment, choose_policy=not (is_inherited or args.conf_file or places.get("policy") == "-params")
        )
    return experiment, agent


def plan_resumed(args: argparse.Namespace) -> tuple[Experiment, SavedAgent | None]:
    """Complete ``args`` with the run's own flags, and make ``args.resume`` its ``RunFolder``."""
    if (run := RunFolder.at(Path(args.resume).expanduser())) is None:
        nearby = sorted(Path(args.resume).glob("*/*/args.yml")) + sorted(Path(args.resume).glob("*/*/*/args.yml"))
        example = str(nearby[-1].parent.parent) if nearby else "logs/dreamer/Pendulum-v1_1"
        raise DreamerError(f"--resume takes a run folder, and {args.resume!r} is none. Name one such as {example}.")
    experiment = (record := run.record()).experiment(args.gym_packages)
    if experiment.algo != "dreamer":
        raise DreamerError(f"Only Dreamer's runs keep checkpoints, and {run.path} is {experiment.algo}'s. Use -i.")
    _require_same_settings(args, experiment, record.flags)
    for name in record.flags.keys() & vars(args).keys() - _NOT_RESTORED - (_MAY_CHANGE & {*args.typed}):
        setattr(args, name, record.flags[name])
    args.resume = run
    if Checkpoints(run.checkpoints).all():
        return experiment, None  # the agent that the run began with may be gone, and is not needed
    if record.facts["format_version"] == 1 and not args.trained_agent:
        experiment = replace(experiment, entry=checked(as_in_format_1(experiment.entry), "dreamer", experiment.env_id))
    experiment = experiment.but({"n_timesteps": args.n_timesteps} if args.n_timesteps > 0 else {})
    return experiment, SavedAgent.at(Path(args.trained_agent).expanduser()) if args.trained_agent else None


def _require_same_settings(args: argparse.Namespace, experiment: Experiment, flags: Mapping[str, Any]) -> None:
    """The original command may be repeated, which also supplies any secret that it held."""
    given = {name: getattr(args, name) for name in {*args.typed} & flags.keys() - _MAY_CHANGE - _NOT_RESTORED}
    saved = {name: flags[name] for name in given}
    if args.env:
        given["env"] = registered_env(args.env, args.gym_packages)[0]
    if args.eval_env_kwargs:
        given["eval_env_kwargs"] = experiment.eval_env_kwargs | _eval_env_kwargs(args, experiment.env_id)
    changed = experiment.but(args.hyperparams or {}).with_env_kwargs(args.env_kwargs or {}, "").but({})
    given |= {"env_kwargs": {}, **changed.entry, "gym_packages": None, "hyperparams": None}
    saved |= {"env_kwargs": {}, **experiment.entry, "gym_packages": None, "hyperparams": None}
    for name in sorted(name for name in given if repr(given[name]) != repr(saved.get(name))):
        if name in (*args.typed, *(args.hyperparams or ())) and name != "n_timesteps":
            raise DreamerError(
                f"A resumed run keeps its settings, and this one has {name}={saved.get(name)!r}, not {given[name]!r}. "
                "Leave that flag out, or continue its agent in a new run with -i."
            )


def _eval_env_kwargs(args: argparse.Namespace, env_id: str) -> dict[str, Any]:
    values = checked_env_kwargs(Placed(args.eval_env_kwargs or {}, "--eval-env-kwargs"), env_id)
    return unplaced(concealed(values, "eval_env_kwargs"))


def _study_record(args: argparse.Namespace, storage: Storage) -> StudyRecord | None:
    env_id = (args.env or "CartPole-v1").rpartition(":")[2]
    with suppress(DreamerError):  # the study knows the packages that register its env
        env_id = registered_env(args.env or env_id, args.gym_packages)[0]
    study = storage.find(args.algo or "dreamer", env_id)
    return StudyRecord.of(study) if study else None
