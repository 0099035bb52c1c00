"""An experiment's envs, for training, evaluation and watching alike: the zoo's wrappers over ``make_env``."""

import csv
import importlib
import io
import json
import math
import multiprocessing
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_dreamer.envs.attributes import episode_steps
from sb3_dreamer.envs.make import make_env, register_env
from sb3_dreamer.envs.native_libraries import import_triton_before_mesa
from sb3_dreamer.envs.options import Request
from sb3_dreamer.envs.suites import registered
from sb3_dreamer.envs.wrappers import CheckedEnv
from sb3_dreamer.files.backlog import GrowingFile
from sb3_dreamer.runtime.exits import Console
from sb3_dreamer.zoo.config import secrets
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.reporting import blaming

LONGEST_EVALUATION = 10_000  # agent steps in an episode of an env that states no time limit
_SMALLEST_CNN_INPUT = 36
_Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def import_packages(packages: Sequence[str]) -> None:
    """Import the zoo's known env packages and the user's, which register their ids."""
    import_triton_before_mesa()  # one of them may load Mesa
    for package in ["rl_zoo3.import_envs", *packages]:
        with blaming(f"--gym-packages {package}"):
            importlib.import_module(package)


def build_envs(
    experiment: Experiment,
    seed: int,
    indices: range = range(1),
    *,
    trains: bool = False,
    vec_env: str = "dummy",
    monitor_folder: Path | None = None,
    statistics_file: Path | None = None,
) -> VecEnv:
    """Build the envs with those ``indices``, which number their seeds and their monitor files.

    :param trains: Otherwise ``VecNormalize`` stands still and leaves rewards alone, each episode has its own seed,
        and one with no time limit is cut off
    :param statistics_file: Where ``normalize_steps`` keeps what it measures, unless the user has named a file
    """
    with blaming(experiment.env_id, experiment.places):
        entry = secrets.revealed({key: value for key, value in experiment.entry.items() if key != "callback"})
        options = entry.setdefault("env_kwargs", {})
        if options.get("normalize_steps") and statistics_file and not options.get("statistics_file"):
            options["statistics_file"] = str(statistics_file)
        stride = None if trains else len(indices)
        files = [monitor_folder and monitor_folder / f"{index}.monitor.csv" for index in indices]
        makers: Any = [partial(_build_env, experiment, entry, stride, file, set(secrets.known)) for file in files]
        multiprocessing.set_forkserver_preload([__name__])  # or each worker would spend seconds importing PyTorch
        env: VecEnv = (SubprocVecEnv if vec_env == "subproc" else DummyVecEnv)(makers)
        env.seed(seed + indices.start)
        if not trains:
            env.set_attr("cut_off_at", max(episode_steps(env) or 0, LONGEST_EVALUATION))
        if (wrap := get_wrapper_class(entry, "vec_env_wrapper")) is not None:
            env = wrap(env)  # type: ignore[arg-type, assignment]
        if normalize := entry.get("normalize"):
            given: Any = normalize if isinstance(normalize, dict) else {}
            env = VecNormalize(env, **given | ({} if trains else {"training": False, "norm_reward": False}))
        if "frame_stack" in entry:
            env = VecFrameStack(env, entry["frame_stack"])
        return BaseAlgorithm._wrap_env(env, verbose=0)  # puts the channels of images first


def fit_baseline(experiment: Experiment, choose_policy: bool) -> None:
    """Change the entry of a model-free algorithm so that its ``MlpPolicy`` can take the env's observations.

    :param choose_policy: Also switch to a CNN for images, which an MLP could read but would not learn from
    """
    entry = experiment.entry
    if entry["policy"] != "MlpPolicy" or "vec_env_wrapper" in entry:
        return
    with (
        blaming(experiment.env_id, experiment.places),
        _build_env(experiment, secrets.revealed(entry), None, None, set()) as env,
    ):
        space = env.observation_space
    parts: list[Any] = list(space.values()) if (is_dict := isinstance(space, gym.spaces.Dict)) else [space]
    if any(is_image_space(part) and sorted(part.shape)[1] >= _SMALLEST_CNN_INPUT for part in parts):
        if is_dict or choose_policy:
            entry["policy"] = "MultiInputPolicy" if is_dict else "CnnPolicy"
    elif is_dict or isinstance(space, gym.spaces.Tuple):
        wrappers = entry.get("env_wrapper", [])
        earlier = wrappers if isinstance(wrappers, list) else [wrappers]
        entry["env_wrapper"] = [*earlier, "gymnasium.wrappers.FlattenObservation"]


def _build_env(
    experiment: Experiment, entry: dict[str, Any], stride: int | None, file: Path | None, known_secrets: set[str]
) -> gym.Env:
    if multiprocessing.parent_process() and not isinstance(sys.stderr, Console):  # a worker prints its own errors
        secrets.known.update(known_secrets)
        sys.stderr = Console(sys.stderr, secrets.scrubbed)
    import_packages(experiment.packages)
    options = entry.get("env_kwargs", {})
    if entry.get("make_env", True):
        env: gym.Env = make_env(experiment.env_id, **options)
        env = env if experiment.algo == "dreamer" else _without_scalar_entries(env)
    else:
        env = CheckedEnv(registered.make(Request(register_env(experiment.env_id), None, False, False, None), **options))
    env = tally = _Tally(env)
    if (wrap := get_wrapper_class(entry)) is not None:
        with blaming(f"{experiment.places.get('env_wrapper', experiment.env_id)}: env_wrapper"):
            env = wrap(env)
    return _Episodes(env, tally, stride, file, **entry.get("monitor_kwargs", {}))


class _Tally(gym.Wrapper):
    """Adds up an episode beneath the entry's wrappers, so that one which shapes or clips rewards changes no score."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.total, self.length = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> _Step:
        result = self.env.step(action)
        self.total, self.length = self.total + float(result[1]), self.length + 1
        return result


class _Episodes(Monitor):
    """A monitor outside all wrappers, which sees an episode end whichever of them ends it.

    :param stride: In evaluation, the number of envs. Episode k of all envs then has the first seed + k, whatever
        happened in earlier ones
    """

    def __init__(self, env: gym.Env, tally: _Tally, stride: int | None, file: Path | None, **options: Any) -> None:
        super().__init__(env, **options)
        self._tally, self._stride, self._steps = tally, stride, 0
        self._seed: int | None = None
        self._lives: Any = unwrap_wrapper(env, EpisodicLifeEnv)
        self.cut_off_at = math.inf
        header = json.dumps({"t_start": self.t_start, "env_id": env.spec and env.spec.id})
        columns = _csv_line(["r", "l", "t", *self.info_keywords])
        self._file = file and GrowingFile(file, f"#{header}\n".encode() + columns)
        if self._file:
            self._file.flush()

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._seed, self._steps = self._seed if seed is None else seed, 0
        return super().reset(seed=self._seed if self._stride else seed, **kwargs)

    def step(self, action: Any) -> _Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps >= self.cut_off_at and not (terminated or truncated):
            truncated, info = True, {**info, "cut_off": True}
        if terminated and self._lives and not self._lives.was_real_done:
            info = {**info, "only_lost_a_life": True}
        elif terminated or truncated:
            seconds = round(time.time() - self.t_start, 6)
            episode = {"r": round(self._tally.total, 6), "l": self._tally.length, "t": seconds}
            info = {**info, "episode": episode | {key: info[key] for key in self.info_keywords}}
            for kept, key in ((self.episode_returns, "r"), (self.episode_lengths, "l"), (self.episode_times, "t")):
                kept.append(episode[key])  # type: ignore[arg-type]
            if self._file:
                self._file.write(_csv_line(list(info["episode"].values())))
            if self._stride and self._seed is not None:
                self._seed += self._stride
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        if self._file:
            self._file.flush()
        super().close()


def _csv_line(values: list[Any]) -> bytes:
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(values)
    return line.getvalue().encode()


def _without_scalar_entries(env: gym.Env) -> gym.Env:
    """SB3's policies crash on an entry of shape (), such as the walker's height."""
    space = env.observation_space
    if not isinstance(space, gym.spaces.Dict):
        return env
    vectors: dict[str, gym.Space] = {
        key: gym.spaces.Box(entry.low[None], entry.high[None], dtype=entry.dtype)
        for key, entry in space.items()
        if isinstance(entry, gym.spaces.Box) and entry.shape == ()
    }
    if not vectors:
        return env
    return gym.wrappers.TransformObservation(
        env,
        lambda observation: {**observation, **{key: np.reshape(observation[key], 1) for key in vectors}},
        gym.spaces.Dict({**space.spaces, **vectors}),
    )
