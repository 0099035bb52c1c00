"""Scoring a world model and its critic on real episodes that they have not learnt from."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dreamer.collection.vec_env import as_vec_env
from sb3_dreamer.config.validation import Number
from sb3_dreamer.dream.checks import require_dreamer
from sb3_dreamer.dream.recording import play_episodes
from sb3_dreamer.dream.replayed import Episode
from sb3_dreamer.dream.report import DREAMS, WorldModelReport
from sb3_dreamer.dream.rollouts import Imagination
from sb3_dreamer.dream.signals import signal_names
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.records import State
from sb3_dreamer.spaces.images import is_image

if TYPE_CHECKING:
    from sb3_dreamer.dreamer import Dreamer

_NUMBERS_PER_BATCH, _MOST_STARTS_PER_BATCH = 2_000_000, 64
_BATCHES, _BRIEF_BATCHES, _BRIEF_HORIZON, _LONGEST_HORIZON = 16, 1, 10, 10_000
_MOST_BOOTSTRAP = 0.1  # the weight that the critic itself may have in a return that it is judged by


def evaluate_world_model(
    model: "Dreamer",
    env: Any,
    n_episodes: int = 10,
    horizon: int = 20,
    *,
    deterministic: bool = True,
    seed: int | None = None,
) -> WorldModelReport:
    """Play new episodes, and score the predictions of them. This changes nothing in the agent.

    :param model: A trained or loaded agent
    :param env: An env, a VecEnv or an id. It is reset, so it should not be one that training goes on in
    :param n_episodes: Episodes to play
    :param horizon: Steps to predict from each start, with the real actions and no more observations
    :param deterministic: Play the mode of each action
    :param seed: Seed for the env
    :return: The figures as arrays, with ``summary()`` and ``plot()``
    """
    require_dreamer(model)
    n_episodes = Number(1, whole=True).check("n_episodes", n_episodes)
    horizon = Number(1, _LONGEST_HORIZON, whole=True).check("horizon", horizon)
    seed = Number(0, 2**32 - 1, whole=True, or_none=True).check("seed", seed)
    vec_env = as_vec_env(env, monitor=False)
    with closing(vec_env) if isinstance(env, str) else nullcontext():
        if vec_env.action_space != model.action_space:
            raise DreamerError(f"The env takes {vec_env.action_space}, but the agent acts in {model.action_space}.")
        own_env = vec_env if model.env is None else model.env
        if model._saw_normalized and unwrap_vec_normalize(own_env) is None:
            raise DreamerError(
                "This agent has learnt under VecNormalize, and cannot act without its statistics. Load it with them: "
                "Dreamer.load(path, VecNormalize.load(statistics_path, env))."
            )
        if seed is not None:
            vec_env.seed(seed)
        episodes = play_episodes(model.policy, vec_env, own_env, n_episodes, deterministic)
    return _Trial(model, own_env, episodes, horizon).report(_BATCHES)


def brief_scores(model: "Dreamer", episodes: list[Episode]) -> dict[str, float]:
    """Give ``WorldModelReport.summary`` of episodes that an ``EpisodeRecorder`` kept, cheaply enough for a log."""
    return _Trial(model, model.env, episodes, _BRIEF_HORIZON).report(_BRIEF_BATCHES).summary()


class _Trial:
    """Episodes laid end to end as R rows, each with the state that the agent had there and the step that led there."""

    def __init__(self, model: "Dreamer", env: VecEnv | None, episodes: list[Episode], horizon: int) -> None:
        self._horizon, self._gamma, self._rng = (
            horizon,
            model._trainer.settings.behavior.gamma,
            np.random.default_rng(0),
        )
        self._modes, self._draws = (
            Imagination(model.policy, model._trainer.settings, env, deterministic, 0) for deterministic in (True, False)
        )
        self._observations = {
            key: np.concatenate([each.observations[key] for each in episodes]) for key in episodes[0].observations
        }
        self._spaces = model.policy.observations.entries if self._modes.has_decoder else {}
        size = sum(values[0].size for values in self._observations.values())
        self._batch_size = int(np.clip(_NUMBERS_PER_BATCH // (DREAMS * size), 1, _MOST_STARTS_PER_BATCH))
        # No step leads to an episode's first row, so what it holds is never used.
        self._actions = np.concatenate([part for each in episodes for part in (each.actions[:1], each.actions)])
        self._rewards = np.concatenate([np.append(0.0, each.rewards) for each in episodes])
        rows = np.array([len(each.actions) + 1 for each in episodes])
        self._lasts = rows.cumsum() - 1
        self._firsts = self._lasts - rows + 1
        self._steps_left = self._lasts.repeat(rows) - np.arange(rows.sum())
        terminated = np.array([each.terminated for each in episodes])
        if (deadline := model.policy.world_model.known_deadline()) is not None:
            last = {key: values[self._lasts] for key, values in self._observations.items()}
            is_shown = deadline.shows_in(model.policy.observations.numbers(last, terminated.shape))
            terminated |= is_shown & (rows - 1 == deadline.length) if deadline.length else is_shown
        self._terminates = terminated.repeat(rows)  # the row's episode does
        self._states = self._observe()

    def report(self, batches: int) -> WorldModelReport:
        """Score dreams from that many batches of starts."""
        found: dict[str, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for ahead, starts, state in self._dream(self._choose(self._steps_left > 0, batches * self._batch_size)):
            for name, values in self._score(starts, starts + ahead, state).items():
                found[name][ahead].append(values)
        # Endings are rare, so they get starts of their own.
        near_ending = self._terminates & (self._steps_left > 0) & (self._steps_left <= self._horizon)
        for ahead, starts, state in self._dream(self._choose(near_ending, batches * _MOST_STARTS_PER_BATCH)):
            found["foreseen"][ahead].append(self._outcomes(state)[1][self._steps_left[starts] == ahead])

        def by_horizon(name: str, *shape: int, reduce: Any = np.mean) -> np.ndarray:
            table = np.full((self._horizon, *shape), np.nan)
            for ahead, parts in found[name].items():
                if len(values := np.concatenate(parts)):
                    table[ahead - 1] = reduce(values, axis=0)
            return table

        is_squared = [
            isinstance(each, spaces.Box) for key, each in self._spaces.items() for _ in signal_names(key, each)
        ]
        error, baseline, coverage = (by_horizon(name, len(is_squared)) for name in ("error", "baseline", "covered"))
        values, returns = self._values_and_returns(batches * _MOST_STARTS_PER_BATCH)
        return WorldModelReport(
            observation_error=np.where(is_squared, np.sqrt(error), error),
            observation_baseline=np.where(is_squared, np.sqrt(baseline), baseline),
            coverage=coverage,
            reward_error=np.sqrt(by_horizon("reward_error")),
            reward_baseline=by_horizon("reward", reduce=np.std),
            endings_foreseen=by_horizon("foreseen"),
            false_endings=by_horizon("false_ending"),
            values=values,
            returns=returns,
            _spaces=self._spaces,
        )

    def _observe(self) -> State:
        """Filter all episodes as one batch, in which those that are over repeat their last row."""
        lengths = self._lasts - self._firsts + 1
        steps = np.arange(lengths.max())[:, None]
        rows = np.minimum(self._firsts + steps, self._lasts)
        entries = {key: values[rows] for key, values in self._observations.items()}
        states = self._modes.observe(entries, self._actions[rows], rows == self._firsts)
        is_real = torch.from_numpy((steps < lengths).T)
        return State(*(torch.stack(parts, 1)[is_real] for parts in zip(*states, strict=True)))

    def _choose(self, is_eligible: np.ndarray, most: int) -> np.ndarray:
        return np.sort(self._rng.permutation(np.flatnonzero(is_eligible))[:most])

    def _state_at(self, rows: np.ndarray) -> State:
        return State(*(part[rows] for part in self._states))

    def _dream(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, State]]:
        """Follow the real actions. Yield the steps taken, the N starts that have that many, and (N * DREAMS) states."""
        for first in range(0, len(rows), self._batch_size):
            starts = rows[first : first + self._batch_size].repeat(DREAMS)
            state = self._state_at(starts)
            for ahead in range(1, min(self._horizon, self._steps_left[starts].max()) + 1):
                goes_on = self._steps_left[starts] >= ahead
                starts, state = starts[goes_on], State(*(part[goes_on] for part in state))
                state = self._draws.step(state, self._draws.units.action_to_model(self._actions[starts + ahead]))
                yield ahead, starts[::DREAMS], state

    def _outcomes(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Give the reward and the risk of ending (N,), as means over each start's dreams."""
        rewards, continues = (each.reshape(-1, DREAMS).mean(1, np.float64) for each in self._draws.outcomes(state))
        return rewards, 1 - continues

    def _score(self, starts: np.ndarray, rows: np.ndarray, state: State) -> dict[str, np.ndarray]:
        """Compare the dreams from ``starts`` with the ``rows`` that they stand for."""
        rewards, risks = self._outcomes(state)
        scores = {
            "reward": self._rewards[rows],
            "reward_error": (rewards - self._rewards[rows]) ** 2,
            "false_ending": risks[~self._terminates[rows] | (self._steps_left[rows] > 0)],
        }
        if self._spaces:
            dreamt, real = self._draws.decode(state), self._observations
            parts = [_compare(dreamt[key], real[key][rows], real[key][starts], s) for key, s in self._spaces.items()]
            scores |= {name: np.hstack([part[name] for part in parts]) for name in parts[0]}
        return scores

    def _values_and_returns(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Give both at up to ``most`` states. Past a time limit, a return goes on with the critic's value."""
        returns, cut = np.zeros(len(self._rewards)), self._lasts[~self._terminates[self._lasts]]
        if len(cut):
            returns[cut] = self._modes.values(self._state_at(cut))
        for row in np.flatnonzero(self._steps_left)[::-1]:
            returns[row] = self._rewards[row + 1] + self._gamma * returns[row + 1]
        is_fair = (self._steps_left > 0) & (self._terminates | (self._gamma**self._steps_left <= _MOST_BOOTSTRAP))
        is_fair[self._firsts] = True  # the fairest that a short episode has
        rows = self._choose(is_fair, most)
        return self._modes.values(self._state_at(rows)).astype(np.float64), returns[rows]


def _compare(dreamt: np.ndarray, real: np.ndarray, last: np.ndarray, space: Any) -> dict[str, np.ndarray]:
    """Score each signal of an entry, (N, signals): by squared errors or, for classes, by the share that is wrong."""
    dreamt = dreamt.reshape(len(real), DREAMS, -1)
    real, last = (each.reshape(len(real), -1).astype(np.float64) for each in (real, last))
    if not isinstance(space, spaces.Box):
        is_wrong = dreamt != real[:, None]
        return {"error": is_wrong.mean(1), "baseline": last != real, "covered": ~is_wrong.all(1)}
    scores = {
        "error": (dreamt.mean(1, np.float64) - real) ** 2,
        "baseline": (last - real) ** 2,
        "covered": (dreamt.min(1) <= real) & (real <= dreamt.max(1)),
    }
    return {name: each.mean(1, keepdims=True) for name, each in scores.items()} if is_image(space) else scores
