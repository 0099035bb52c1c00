"""From env steps to replay rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.actions import BoxActions
from sb3_dreamer.spaces.observations import Entries
from sb3_dreamer.training.stopwatch import Stopwatch


class Exploration(NamedTuple):
    """How a collected action departs from the policy's."""

    random: bool
    noise: float
    action_noise: ActionNoise | None


class Collector:
    """Acts in the training envs, with a memory and random generators that nothing else touches."""

    def __init__(self, policy: DreamerPolicy, n_envs: int, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self.policy = policy
        self.n_envs = n_envs
        self._generator = torch.Generator(policy.device)
        self._rng = np.random.default_rng()
        self.restart()

    def seed(self, seed: np.random.SeedSequence) -> None:
        """Seed the latents, the actions and the exploration."""
        self._rng = np.random.default_rng(seed)
        self._generator.manual_seed(int(self._rng.integers(2**63)))

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._memory = self.policy.empty_memory(self.n_envs)
        self._is_first = np.ones(self.n_envs, bool)

    def get_state(self) -> tuple[np.ndarray, ...]:
        """Give all that is needed to go on with the episodes under way."""
        return *self.policy.memory_to_arrays(self._memory), self._is_first

    def set_state(self, state: tuple[np.ndarray, ...]) -> None:
        """Undo :meth:`get_state`."""
        self._memory, self._is_first = self.policy.memory_from_arrays(state[:-1], self.n_envs), state[-1]

    def act(self, observation: Any, exploration: Exploration) -> tuple[np.ndarray, np.ndarray]:
        """Observe and choose. Give the actions for the env, and the same in the form that replay stores."""
        actions = self.policy.actions
        entries = self.policy.observations.split(observation)
        if self._is_first.any():
            _refuse_non_finite("first observation", entries)
        # The model observes during the random steps too: their rows need latents.
        memory = self.policy.step(entries, self._memory, self._is_first, generator=self._generator)
        stored = actions.random(self.n_envs, self._rng) if exploration.random else actions.to_stored(memory.action)
        if exploration.noise and not exploration.random:
            stored = actions.explore(stored, exploration.noise, self._rng)
        if exploration.action_noise is not None and isinstance(actions, BoxActions):
            stored = actions.shift(stored, exploration.action_noise())
        # The next state must follow the action that is executed, not the one that the policy proposed.
        self._memory = memory._replace(action=actions.to_model(stored, memory.action.device))
        return actions.to_env(stored), stored

    def step(
        self,
        env: VecEnv,
        replay: SequenceReplayBuffer,
        observation: Any,
        actions: np.ndarray,
        stored_actions: np.ndarray,
    ) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Step the envs with what :meth:`act` chose, store the step, and give the result of ``env.step``."""
        codec, normalization = self.policy.observations, Normalization(env)
        before = normalization.latest_raw(codec.split(observation))
        with normalization.unclipped(), self._stopwatch.phase("env"):
            new_observation, rewards, dones, infos = env.step(actions)
        raw = normalization.latest_raw(codec.split(new_observation))
        after = {key: values.copy() for key, values in raw.items()}
        for index in np.flatnonzero(dones):
            # The env has already reset, so its observation belongs to the next episode.
            if (final := infos[index].get("terminal_observation")) is not None:
                for key, value in normalization.undo(codec.split(final)).items():
                    after[key][index] = value if after[key].dtype.kind == "f" else np.rint(value)
        raw_rewards = normalization.latest_raw_reward(rewards)
        _refuse_non_finite("observation", after)
        _refuse_non_finite("reward", {None: raw_rewards})

        latent = self.policy.world_model.rssm.pack(self._memory.state).cpu().numpy()
        replay.add(codec.join(before), codec.join(after), stored_actions, raw_rewards, dones, infos, latent)
        self._is_first = np.array(dones, bool)
        return codec.join(normalization.apply(raw)), rewards, dones, infos


def _refuse_non_finite(what: str, entries: Entries) -> None:
    for key, values in entries.items():
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            entry = "" if key is None else f" (entry {key!r})"
            raise DreamerError(
                f"Env {np.argwhere(~finite)[0, 0]} returned a NaN or infinite {what}{entry}. It was not stored, "
                "and the weights are intact. Make the env return finite numbers."
            )


def checked_noise(action_noise: ActionNoise | None, action_space: spaces.Space, n_envs: int) -> ActionNoise | None:
    """Refuse noise that cannot be used, and unwrap any that was vectorised for another number of envs."""
    if action_noise is not None and not callable(action_noise):
        raise DreamerError("action_noise must be one of SB3's ActionNoise objects. A number is exploration_noise.")
    if action_noise is not None and not isinstance(action_space, spaces.Box):
        raise DreamerError("action_noise needs continuous actions. For discrete ones, set exploration_noise.")
    if isinstance(action_noise, VectorizedActionNoise) and action_noise.n_envs != n_envs:
        return action_noise.base_noise
    return action_noise


def reset_noise(action_noise: ActionNoise | None, dones: np.ndarray) -> None:
    """Reset the action noise of the envs whose episode ended."""
    if action_noise is None or not dones.any():
        return
    if isinstance(action_noise, VectorizedActionNoise):
        action_noise.reset(np.flatnonzero(dones).tolist())
    else:
        action_noise.reset()
