"""Scoring an agent on seeded episodes, and the history of those scores in a run."""

import io
import numbers
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_dreamer.collection.player import Player
from sb3_dreamer.dream.evaluation import brief_scores
from sb3_dreamer.dream.recording import EpisodeRecorder
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.zoo.runs.envs import LONGEST_EVALUATION

Scores = dict[str, np.ndarray]
"""A value for each episode, under the names of ``evaluations.npz``."""

_ARRAYS = {"return": "results", "length": "ep_lengths", "terminated": "terminated", "success": "successes"}
_LOGGED = dict(results="mean_reward", ep_lengths="mean_ep_length", terminated="terminated", successes="success_rate")
_MOST_INFO_KEYS = 32
_SHARE_FOR_THE_MODEL = 0.03  # of a run's time. Recording the episodes takes a little more


def evaluation_seed(seed: int) -> int:
    """Give the seed of the first evaluation episode, far from those that a run with ``seed`` trains on."""
    return (seed + 2**30) % 2**31


def play(
    model: PolicyPredictor, env: VecEnv, count: int, seed: int, deterministic: bool, recorder: Any = None
) -> Scores:
    """Play the episodes with the seeds ``seed``, ``seed + 1``, ... in an env that was built for evaluation."""
    env.seed(seed)
    player, normalization = Player(model, env, deterministic), Normalization(env)
    episodes: dict[int, dict[str, float]] = {}
    playing, sums = np.arange(env.num_envs), [Counter[str]() for _ in range(env.num_envs)]
    while len(episodes) < count:
        step = player.step()
        rewards = normalization.latest_raw_reward(step.rewards)
        for index in np.flatnonzero(playing < count).tolist():
            info = step.infos[index]
            if recorder is not None:
                recorder.add(env, index, *step)
            values = {f"info.{key}": float(value) for key, value in info.items() if _is_number(key, value)}
            sums[index].update({**values, "r": float(rewards[index]), "l": 1})
            if step.dones[index] and not info.get("only_lost_a_life"):
                episodes[playing[index]] = _episode(info, values, sums[index])
                playing[index], sums[index] = playing[index] + env.num_envs, Counter()
    names = dict.fromkeys(name for episode in episodes.values() for name in episode)
    missing = {"successes": 0.0}  # many envs report success only where it happens
    return {name: np.array([episodes[k].get(name, missing.get(name, np.nan)) for k in range(count)]) for name in names}


class Evaluator:
    """Scores an agent in training, always on the same episodes, and puts the result in the agent's log.

    :param judges_model: Also log how well a Dreamer predicts those episodes, as often as that stays cheap
    """

    def __init__(self, env: VecEnv, count: int, seed: int, deterministic: bool, judges_model: bool) -> None:
        self._env, self._episodes, self._judges_model = env, (count, seed, deterministic), judges_model
        self._began, self._spent, self._last_cost = time.monotonic(), 0.0, 0.0

    def __call__(self, model: BaseAlgorithm) -> Scores:
        """Play with the training env's present statistics."""
        if model.env is not None and model.get_vec_normalize_env() is not None:
            sync_envs_normalization(model.env, self._env)
        has_time = self._spent + self._last_cost <= _SHARE_FOR_THE_MODEL * (time.monotonic() - self._began)
        if self._judges_model and has_time and isinstance(model, Dreamer):
            scores = play(model, self._env, *self._episodes, recorder := EpisodeRecorder(model.policy))
            started = time.monotonic()
            for name, value in brief_scores(model, recorder.take()).items():
                model.logger.record(f"eval_model/{name}", value)
            self._last_cost = time.monotonic() - started
            self._spent += self._last_cost
        else:
            scores = play(model, self._env, *self._episodes)
        for name in _LOGGED.keys() & scores.keys():
            model.logger.record(f"eval/{_LOGGED[name]}", float(scores[name].mean()))
        model.logger.record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
        model.logger.dump(model.num_timesteps)
        return scores


def metric(scores: Any, name: str) -> np.ndarray:
    """Look up return, length, terminated, success, or a key of ``info``, to which :sum or :mean may be added."""
    available = metrics(scores)
    if (name := "success" if name == "is_success" else name) not in available:
        raise DreamerError(f"The episodes have no such figure. {unknown_name('figure', name, available)}")
    return np.asarray(available[name], float)


def metrics(scores: Any) -> dict[str, Any]:
    """Give all figures under the names that :func:`metric` takes."""
    of_info = {name.removeprefix("info."): scores[name] for name in scores if name.startswith("info.")}
    ours = {name: scores[array] for name, array in _ARRAYS.items() if array in scores}
    return ours | {name: values for name, values in of_info.items() if name not in ours}


class History:
    """A run's evaluations, as JSON for a checkpoint and as the zoo's ``evaluations.npz``."""

    def __init__(self, arrays: dict[str, list[Any]]) -> None:
        self.arrays = {"timesteps": [], **arrays}

    def add(self, step: int, scores: Scores) -> None:
        """Add an evaluation. A figure that it or the earlier ones lack is NaN there."""
        unknown, earlier = [np.nan] * len(scores["results"]), len(self.arrays["timesteps"])
        rows = {name: values.tolist() for name, values in scores.items()} | {"timesteps": step}
        names = self.arrays.keys() | rows.keys()
        self.arrays = {name: [*self.arrays.get(name, [unknown] * earlier), rows.get(name, unknown)] for name in names}

    def files(self, folder: Path) -> dict[Path, bytes]:
        """Give the file."""
        np.savez(file := io.BytesIO(), **self.arrays)  # type: ignore[arg-type]
        return {folder / "evaluations.npz": file.getvalue()}


def _is_number(key: Any, value: Any) -> bool:
    is_ours = key in ("TimeLimit.truncated", "cut_off", "only_lost_a_life")
    return not is_ours and isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real | np.bool_)


def _episode(info: dict[str, Any], last: dict[str, float], sums: Counter[str]) -> dict[str, float]:
    if info.get("cut_off"):
        warnings.warn(
            f"The env states no time limit, so evaluation cuts its episodes off at {LONGEST_EVALUATION:,} steps. "
            "Give it one with --env-kwargs time_limit:N.",
            stacklevel=1,
        )
    monitored = info.get("episode", sums)  # a VecEnv wrapper may end an episode, outside any monitor
    scores = {
        "results": monitored["r"],
        "ep_lengths": monitored["l"],
        "terminated": not info.get("TimeLimit.truncated"),
    }
    if (success := last.pop("info.is_success", None)) is not None:
        scores["successes"] = success
    for key in [key for key in sums if key not in ("r", "l", "info.is_success")][:_MOST_INFO_KEYS]:
        scores |= {key: last.get(key, np.nan), f"{key}:sum": sums[key], f"{key}:mean": sums[key] / sums["l"]}
    return scores
