"""The world model as an env."""

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_dreamer.collection.vec_env import transposed_keys
from sb3_dreamer.config.validation import Number
from sb3_dreamer.dream.checks import checked_actions, checked_observations, require_dreamer
from sb3_dreamer.dream.drawing import draw_observation
from sb3_dreamer.dream.replayed import episode_starts, read_rows, rows_where
from sb3_dreamer.dream.rollouts import Imagination
from sb3_dreamer.dream.units import space_with_channels_last, with_channels_last
from sb3_dreamer.errors import DreamerError, refuse_unknown_arguments, unknown_name
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.masks import MASKS
from sb3_dreamer.spaces.observations import Entries, subspaces

if TYPE_CHECKING:
    from sb3_dreamer.dreamer import Dreamer

_METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 20}
_STEPS_IF_UNKNOWN = 1000
_NO_SEPARATE_ENVS = "A DreamVecEnv is one batch, with no separate envs to reach. Use a DummyVecEnv of DreamEnv."
_SURVIVAL_AT_MEAN_LIFE = 1 / math.e  # under a steady risk
_REPLAYED_STARTS = {"first": ("is_first", True), "any": ("is_last", False)}


class DreamEnv(gym.Env):
    """An agent's world model as a Gymnasium env, with the real env's spaces and units. It follows further training.

    :param model: A trained or loaded agent that has a decoder
    :param start: ``"first"``: the first state of an episode in replay. ``"any"``: any state in replay. Or an
        observation, or a batch of them to draw from. ``reset(options={"start": ...})`` sets it for one episode
    :param max_episode_steps: The time limit; ``None`` for the longest episode in replay, or 1000 if it has none
    :param deterministic: Draw only the start. Latents take their modes, and an episode lasts as long as is expected
    :param render_mode: ``"rgb_array"`` draws the observation: its pictures, or else its numbers as bars
    """

    metadata = _METADATA

    def __init__(
        self,
        model: "Dreamer",
        *,
        start: Any = "first",
        max_episode_steps: int | None = None,
        deterministic: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self._dreams = _Dreams(model, 1, start, max_episode_steps, deterministic, render_mode)
        self.observation_space, self.action_space = self._dreams.observation_space, self._dreams.action_space
        self.render_mode = render_mode
        if model.policy.mask_head is not None:  # sb3-contrib takes the attribute as the sign that there are masks
            self.action_masks = self._action_masks

    def _action_masks(self) -> np.ndarray:
        return self._dreams.masks[0].copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Begin an episode. Its first observation is the real one."""
        super().reset(seed=seed)
        self._dreams.restart(np.arange(1), self.np_random, options)
        return self._dreams.observation(0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Predict one step. The episode terminates with the probability that the model gives."""
        actions = checked_actions("action", action, self.action_space, ())[None]
        reward, terminated, truncated = (values.item() for values in self._dreams.step(actions, self.np_random))
        return self._dreams.observation(0), reward, terminated, truncated, {}

    def render(self) -> Any:
        """Draw the latest observation."""
        return self._dreams.draw(0) if self.render_mode else None


class DreamVecEnv(VecEnv):
    """``n_envs`` of :class:`DreamEnv` as an SB3 VecEnv, stepped as one batch.

    :param model: A trained or loaded agent that has a decoder
    :param n_envs: Episodes to imagine at once
    :param start: As for :class:`DreamEnv`
    :param max_episode_steps: As for :class:`DreamEnv`
    :param deterministic: As for :class:`DreamEnv`
    :param render_mode: As for :class:`DreamEnv`
    """

    def __init__(
        self,
        model: "Dreamer",
        n_envs: int,
        *,
        start: Any = "first",
        max_episode_steps: int | None = None,
        deterministic: bool = False,
        render_mode: str | None = None,
    ) -> None:
        n_envs = Number(1, whole=True).check("n_envs", n_envs)
        self._dreams = _Dreams(model, n_envs, start, max_episode_steps, deterministic, render_mode)
        self._rng = np.random.default_rng()
        self.render_mode = render_mode
        super().__init__(n_envs, self._dreams.observation_space, self._dreams.action_space)
        self.metadata = dict(_METADATA)
        if model.policy.mask_head is not None:
            self.action_masks = self._action_masks

    def _action_masks(self) -> np.ndarray:
        return self._dreams.masks.copy()

    def reset(self) -> VecEnvObs:
        """Begin an episode in every env."""
        if self._seeds[0] is not None:
            self._rng = np.random.default_rng(self._seeds[0])
        self._dreams.restart(np.arange(self.num_envs), self._rng)
        for index, options in enumerate(self._options):
            if options:
                self._dreams.restart(np.array([index]), self._rng, options)
        self._reset_seeds()
        self._reset_options()
        return self._dreams.observation(slice(None))

    def step_async(self, actions: np.ndarray) -> None:
        """Take one action for each env."""
        self._actions = checked_actions("actions", actions, self.action_space, (self.num_envs,))

    def step_wait(self) -> VecEnvStepReturn:
        """Predict one step, and restart the episodes that ended."""
        rewards, terminated, truncated = self._dreams.step(self._actions, self._rng)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": cut} for cut in (truncated & ~terminated).tolist()]
        ended = np.flatnonzero(dones := terminated | truncated)
        for index in ended.tolist():
            infos[index]["terminal_observation"] = self._dreams.observation(index)
        if len(ended):
            self._dreams.restart(ended, self._rng)
        return self._dreams.observation(slice(None)), rewards, dones, infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Draw each env's latest observation."""
        return [self._dreams.draw(index) for index in range(self.num_envs)]

    def close(self) -> None:
        """There is nothing to release."""

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Give this object's attribute, which its envs share."""
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Refuse."""
        raise DreamerError(_NO_SEPARATE_ENVS)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Give a masked agent's predicted ``action_masks``, and refuse all else."""
        if method_name == MASKS and hasattr(self, MASKS):
            return list(self._action_masks()[list(self._get_indices(indices))])
        raise DreamerError(_NO_SEPARATE_ENVS)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Say no. For episode statistics, wrap this in ``VecMonitor``."""
        return [False for _ in self._get_indices(indices)]


class _Dreams:
    """A batch of imagined episodes, which is what both envs are."""

    def __init__(
        self, model: "Dreamer", count: int, start: Any, limit: int | None, deterministic: bool, render_mode: str | None
    ) -> None:
        require_dreamer(model)
        if render_mode not in (None, "rgb_array"):
            raise DreamerError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
        self._model, self._deterministic = model, deterministic
        self._imagination(np.random.default_rng()).require_decoder()
        self._found: tuple[Any, tuple[np.ndarray, np.ndarray]] | None = None
        self._start = self._checked_start(start)
        self._limit = Number(1, whole=True, or_none=True).check("max_episode_steps", limit)
        self._limit = self._limit or episode_starts(model.replay_buffer)[2].max(initial=0) or _STEPS_IF_UNKNOWN
        self._transposed = transposed_keys(model.observation_space, model.env)
        self.observation_space = space_with_channels_last(model.observation_space, self._transposed)
        self.action_space = copy.deepcopy(model.action_space)
        self._spaces = subspaces(model.observation_space)
        # Normalised values that cannot be turned back lie outside the env's bounds in reality too.
        is_raw = not model._saw_normalized if model.env is None else Normalization(model.env).is_reversible
        self._bounded = [key for key, space in self._spaces.items() if is_raw and space.dtype.kind == "f"]
        self._state = model.policy.empty_memory(count).state
        self._latest = {key: np.zeros((count, *space.shape), space.dtype) for key, space in self._spaces.items()}
        self.masks = np.ones((count, model.policy.actions.classes.sum()), bool)
        self._steps, self._was_reset = np.zeros(count, np.int64), False
        # An episode ends once its chance to have come so far is below a number drawn at its start. That is the same
        # as a draw at each step, and a fixed number still lets small risks add up.
        self._survival, self._ends_below = np.ones(count), np.zeros(count)

    def restart(self, envs: np.ndarray, rng: np.random.Generator, options: dict[str, Any] | None = None) -> None:
        """Begin new episodes in ``envs``."""
        refuse_unknown_arguments("option", options or {}, ["start"])
        start = self._checked_start(options["start"]) if options else self._start
        entries, actions, is_first = self._lead_up(start, len(envs), rng)
        *_, state = (imagination := self._imagination(rng)).observe(entries, actions, is_first)
        self.masks[envs] = imagination.masks(state)
        for whole, part in zip(self._state, state, strict=True):
            whole[envs] = part
        for key, values in entries.items():
            self._latest[key][envs] = values[-1]
        self._steps[envs], self._was_reset = 0, True
        self._survival[envs] = 1
        self._ends_below[envs] = _SURVIVAL_AT_MEAN_LIFE if self._deterministic else rng.random(len(envs))

    def step(self, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the rewards, and whether each episode terminated and whether it ran out of time."""
        if not self._was_reset:
            raise DreamerError("The dream has not begun. Call reset() before step().")
        imagination = self._imagination(rng)
        self._state = imagination.step(self._state, imagination.units.action_to_model(actions))
        self._latest, self.masks = imagination.decode(self._state), imagination.masks(self._state)
        for key in self._bounded:
            self._latest[key] = self._latest[key].clip(self._spaces[key].low, self._spaces[key].high)
        self._steps += 1
        rewards, continues = imagination.outcomes(self._state)
        self._survival *= continues
        return rewards, self._survival < self._ends_below, self._steps >= self._limit

    def observation(self, envs: int | slice) -> Any:
        """Copy the latest observation out."""
        entries = with_channels_last(
            {key: values[envs].copy() for key, values in self._latest.items()}, self._transposed
        )
        return entries.get(None, entries)

    def draw(self, env: int) -> np.ndarray:
        """Give the latest observation as an RGB picture."""
        return draw_observation({key: values[env : env + 1] for key, values in self._latest.items()}, self._spaces)

    def _imagination(self, rng: np.random.Generator) -> Imagination:
        model, seed = self._model, int(rng.integers(2**63))
        return model._imagination(self._deterministic, seed)

    def _checked_start(self, start: Any) -> str | Entries:
        if not isinstance(start, str):
            given = checked_observations("start", start, self._model.policy.observations, 1)
            return {key: np.array(values if given.leading else values[None]) for key, values in given.entries.items()}
        if start not in _REPLAYED_STARTS:
            raise DreamerError(f"{unknown_name('start', start, _REPLAYED_STARTS)} Or give an observation.")
        self._candidates(start)
        return start

    def _candidates(self, start: str) -> tuple[np.ndarray, np.ndarray]:
        replay = self._model.replay_buffer
        # A search reads all of replay, so it is repeated only once that has changed.
        searched = start, replay.streams, replay.streams.written.tolist()
        if self._found is None or self._found[0] != searched:
            self._found = searched, rows_where(replay, *_REPLAYED_STARTS[start])
        streams, rows = self._found[1]
        if not len(rows):
            lack, fix = "is empty", "Fill it with model.load_replay_buffer(path) or model.learn()"
            if replay.size():
                lack, fix = "has lost the first state of every episode", "Pass start='any'"
            raise DreamerError(
                f"A dream starts from a real state, and replay {lack}. {fix}, or pass observations as start=."
            )
        return streams, rows

    def _lead_up(self, start: str | Entries, count: int, rng: np.random.Generator) -> tuple[Entries, Any, np.ndarray]:
        """Draw ``count`` starts. Give the rows (T, count, ...) that end in them, as ``Imagination.observe`` takes."""
        if not isinstance(start, str):
            picks = rng.integers(len(next(iter(start.values()))), size=(1, count))
            unused = np.zeros((1, count, *self._model.policy.actions.space.shape))
            return {key: values[picks] for key, values in start.items()}, unused, np.ones((1, count), bool)
        replay, candidates = self._model.replay_buffer, self._candidates(start)
        picks = rng.integers(len(candidates[0]), size=count)
        streams, ends = (values[picks] for values in candidates)
        # Stored latents may be stale or absent, so a state is worked out again from the rows before it.
        length = 1 if start == "first" else replay.batch_length
        rows = np.maximum(ends + np.arange(1 - length, 1)[:, None], replay.streams.oldest[streams])
        return *read_rows(replay, streams, rows), replay.streams.read("is_first", streams, rows) | (rows == rows[0])
