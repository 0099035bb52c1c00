"""Making, training, saving and loading the agent of any algorithm."""

import copy
import io
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from rl_zoo3 import ALGOS
from rl_zoo3.utils import get_callback_list
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import opened_archive, read_json
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.runtime.interruptions import interruptible, uninterruptible
from sb3_dreamer.zoo.config.entry import constructor_arguments
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.secrets import revealed
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.folder import IN_AGENT, RunFolder
from sb3_dreamer.zoo.runs.record import Record

STATISTICS = "vecnormalize.pkl"
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_ALGOS_BY_PACKAGE = {"common": "ppo", "ppo_recurrent": "ppo_lstm", "baselines": "dqn"}


def training_indices(experiment: Experiment, rank: int = 0) -> range:
    """Number the envs that one rank trains in. ARS has one, and gives its ``n_envs`` to workers of its own."""
    count = 1 if experiment.algo == "ars" else experiment.entry.get("n_envs", 1)
    return range(rank * count, (rank + 1) * count)


def make_agent(experiment: Experiment, env: VecEnv, saved: "SavedAgent | None" = None, **flags: Any) -> BaseAlgorithm:
    """Construct the experiment's agent, or load ``saved`` with the experiment's settings.

    :param flags: The constructor's arguments that no entry sets
    """
    entry, algorithm = experiment.entry, ALGOS[experiment.algo]
    with blaming(f"{saved.file if saved else experiment.algo} on {experiment.env_id}", experiment.places):
        arguments = copy.deepcopy(constructor_arguments(entry)) | flags
        if "noise_type" in entry:
            zeros = np.zeros(env.action_space.shape or ())
            arguments["action_noise"] = _NOISES[entry["noise_type"]](zeros, zeros + entry["noise_std"])
        if saved:
            restore_statistics(env, saved.statistics())
            networks = ("policy", "policy_kwargs", "size")
            return algorithm.load(saved.file, env, **{key: arguments[key] for key in arguments if key not in networks})
        model = algorithm(env=env, **arguments)
        normalize = entry.get("normalize")
        if (wrapper := unwrap_vec_normalize(env)) and not (isinstance(normalize, dict) and "gamma" in normalize):
            wrapper.gamma = getattr(model, "gamma", wrapper.gamma)
        return model


def users_callbacks(experiment: Experiment) -> list[BaseCallback]:
    """Build the entry's callbacks."""
    with blaming(experiment.places.get("callback", "callback")):
        return get_callback_list({"callback": copy.deepcopy(revealed(experiment.entry.get("callback")))})


def learn(
    model: BaseAlgorithm, experiment: Experiment, steps: int, build_env: Callable[[], VecEnv], **options: Any
) -> None:
    """Train for ``steps`` more. Dreamer knows where a signal may stop it, and a baseline is stopped anywhere."""
    if experiment.algo == "ars" and (workers := experiment.entry.get("n_envs", 1)) > 1:
        options["async_eval"] = AsyncEval([build_env] * workers, model.policy)
    with nullcontext() if experiment.algo == "dreamer" else interruptible():
        model.learn(steps, reset_num_timesteps=False, **options)


def is_finite(model: BaseAlgorithm) -> bool:
    """Tell whether all the agent's weights are numbers, and small enough for their products to be."""
    return all(weight.square().isfinite().all() for weight in model.policy.parameters())


def statistics_of(model: BaseAlgorithm) -> dict[str, bytes]:
    """Give the file of the agent's ``VecNormalize`` as it is now, if it has one."""
    return {STATISTICS: pickle.dumps(wrapper)} if (wrapper := model.get_vec_normalize_env()) else {}


def restore_statistics(env: VecEnv, saved: Any) -> None:
    """Have ``env`` normalise by the statistics that :meth:`SavedAgent.statistics` gave."""
    if (wrapper := unwrap_vec_normalize(env)) and saved:
        vars(wrapper).update({key: value for key, value in vars(saved).items() if key.endswith(("_rms", "gamma"))})


def agent_file(model: BaseAlgorithm, notes: Mapping[str, bytes]) -> bytes:
    """Give SB3's zip, with this moment's statistics and the ``notes`` in it, so that they cannot be parted from it."""
    with uninterruptible():  # an exception inside torch.save can abort Python
        model.save(file := io.BytesIO())
    return with_notes(file, {**notes, **statistics_of(model)})


def with_notes(file: io.BytesIO, notes: Mapping[str, bytes]) -> bytes:
    """Add files to a saved agent."""
    with zipfile.ZipFile(file, "a") as archive:
        for name, content in notes.items():
            archive.writestr(IN_AGENT + name, content)
    return file.getvalue()


@dataclass(frozen=True)
class SavedAgent:
    """An agent's file, with what it or the folder around it knows of its run."""

    file: Path
    algo: str
    run: RunFolder | None
    record: Record | None
    notes: Mapping[str, bytes]
    data: Mapping[str, Any]  # SB3's JSON

    @classmethod
    def at(cls, file: Path) -> Self:
        """Look into a file. One that a script has saved has no record."""
        if not file.is_file():
            nearby = sorted((file if file.is_dir() else file.parent).glob("*.zip"))
            hint = f" Did you mean {str(nearby[0])!r}?" if nearby else ""
            raise DreamerError(f"{str(file)!r} is no saved agent's file.{hint}")
        run = RunFolder.around(file)
        with opened_archive(file, "zip", "saved agent") as archive:
            data, names = read_json(archive, "data"), [name for name in archive.namelist() if name.startswith(IN_AGENT)]
            notes = {name.removeprefix(IN_AGENT): archive.read(name) for name in names}
            record = Record.read(zipfile.Path(archive, IN_AGENT)) if "args.yml" in notes else None
            record = record or (run.record() if run else None)
            package = (
                "dreamer" if "_format_version" in data else data["policy_class"].get("__module__", ".").split(".")[-2]
            )
        algo = record.flags["algo"] if record else _ALGOS_BY_PACKAGE.get(package, package)
        return cls(file, algo, run, record, notes, data)

    @property
    def steps(self) -> int:
        """Its ``num_timesteps``."""
        return self.data["num_timesteps"]

    def env_entry(self) -> dict[str, Any]:
        """Give what a Dreamer itself knows of its env, as keys of an entry."""
        kept = self.data.get("_preprocessing") or {}
        options = kept.get("options", {}) | ({"normalize_steps": 1} if kept.get("statistics") else {})
        entry: dict[str, Any] = {"env_kwargs": options}
        if count := kept.get("vec_frame_stack"):  # beneath any VecNormalize, unlike the key frame_stack
            entry["vec_env_wrapper"] = [{"stable_baselines3.common.vec_env.VecFrameStack": {"n_stack": count}}]
        if self.data.get("_saw_normalized") and not kept.get("vec_normalize"):
            raise DreamerError(
                f"{self.file} has learnt under a VecNormalize that it could not keep. Load it in Python."
            )
        if described := kept.get("vec_normalize"):
            keys = [name.partition(".")[2] for name in described if "." in name]
            entry["normalize"] = described["arguments"] | {"norm_obs_keys": keys or None}
        return entry

    def copy_observation_statistics(self, path: Path) -> None:
        """Write what ``normalize_steps`` measured for the agent, if anything. Measuring again might give others."""
        if measured := (self.data.get("_preprocessing") or {}).get("statistics"):
            content = json.dumps(measured).encode()
        elif self.run and self.run.statistics.exists():
            content = self.run.statistics.read_bytes()
        else:
            return
        with replacing(path) as file:
            file.write(content)

    def statistics(self) -> Any:
        """Give the ``VecNormalize`` of the agent's own moment or, in format 1, the nearest that there is."""
        if STATISTICS in self.notes:
            return pickle.loads(self.notes[STATISTICS])
        if described := dict((self.data.get("_preprocessing") or {}).get("vec_normalize") or {}):
            arguments, moments = described.pop("arguments"), {name: RunningMeanStd() for name in described}
            for name, running in moments.items():
                vars(running).update({field: np.array(value)[()] for field, value in described[name].items()})
            by_key = {name.partition(".")[2]: running for name, running in moments.items() if "." in name}
            return SimpleNamespace(**arguments, ret_rms=moments["return"], obs_rms=moments.get("observation", by_key))
        for folder in (self.file.parent, self.run.details) if self.run else ():
            if (folder / STATISTICS).exists():
                return pickle.loads((folder / STATISTICS).read_bytes())
        if self.record and self.record.entry.get("normalize"):
            raise DreamerError(f"{self.file} has learnt under `normalize`, and its run has lost {STATISTICS}.")
        return None
