"""From env steps to replay rows."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.normalization import normalize, raw_keys
from sb3_dreamer.spaces.actions import BoxActions
from sb3_dreamer.spaces.observations import Entries


class Exploration(NamedTuple):
    """How a collected action departs from the policy's."""

    random: bool
    noise: float
    action_noise: ActionNoise | None


class Collector:
    """Acts in the training envs, with a memory and random generators that nothing else touches."""

    def __init__(self, policy: DreamerPolicy, n_envs: int) -> None:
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
        self.has_acted = False
        self._memory = self.policy.empty_memory(self.n_envs)
        self._is_first = np.ones(self.n_envs, bool)

    def act(self, observation: Any, exploration: Exploration) -> tuple[np.ndarray, np.ndarray]:
        """Observe and choose. Give the actions for the env, and the same in the form that replay stores."""
        actions = self.policy.actions
        entries = self.policy.observations.split(observation)
        # The model observes during the random steps too: their rows need latents.
        memory = self.policy.step(entries, self._memory, self._is_first, generator=self._generator)
        stored = actions.random(self.n_envs, self._rng) if exploration.random else actions.to_stored(memory.action)
        if exploration.noise and not exploration.random:
            stored = actions.explore(stored, exploration.noise, self._rng)
        if exploration.action_noise is not None and isinstance(actions, BoxActions):
            stored = actions.shift(stored, exploration.action_noise())
        # The next state must follow the action that is executed, not the one that the policy proposed.
        self._memory = memory._replace(action=actions.to_model(stored, memory.action.device))
        self.has_acted = True
        return actions.to_env(stored), stored

    def step(
        self,
        env: VecEnv,
        vec_normalize: VecNormalize | None,
        replay: SequenceReplayBuffer,
        observation: Any,
        actions: np.ndarray,
        stored_actions: np.ndarray,
    ) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Step the envs with what :meth:`act` chose at ``observation``, store the step, and give ``env.step``'s result."""
        codec = self.policy.observations
        keys = raw_keys(vec_normalize, env.observation_space)

        def raw_copy(seen: Any) -> Entries:
            entries = codec.split(seen)
            if vec_normalize is not None and keys:
                entries |= {key: vec_normalize.old_obs[key] if codec.is_dict else vec_normalize.old_obs for key in keys}
            return {key: np.array(values) for key, values in entries.items()}

        before = raw_copy(observation)
        with _unclipped(vec_normalize if keys else None):
            new_observation, rewards, dones, infos = env.step(actions)
        after = raw_copy(new_observation)
        if vec_normalize is not None and keys:
            new_observation = codec.join(normalize(vec_normalize, copy.deepcopy(after), keys))
        for index in np.flatnonzero(dones):
            # The env has already reset, so its observation belongs to the next episode.
            if (final := infos[index].get("terminal_observation")) is not None:
                entries = codec.split(final)
                if vec_normalize is not None:
                    entries = normalize(vec_normalize, entries, keys, undo=True)
                for key, value in entries.items():
                    after[key][index] = value

        latent = self.policy.world_model.rssm.pack(self._memory.state).cpu().numpy()
        raw_rewards = rewards if vec_normalize is None else vec_normalize.get_original_reward()
        replay.add(codec.join(before), codec.join(after), stored_actions, raw_rewards, dones, infos, latent)
        self._is_first = np.array(dones, bool)
        return new_observation, rewards, dones, infos


def reset_noise(action_noise: ActionNoise | None, dones: np.ndarray) -> None:
    """Reset the action noise of the envs whose episode ended."""
    if action_noise is None or not dones.any():
        return
    if isinstance(action_noise, VectorizedActionNoise):
        action_noise.reset(np.flatnonzero(dones).tolist())
    else:
        action_noise.reset()


@contextmanager
def _unclipped(vec_normalize: VecNormalize | None) -> Iterator[None]:
    """Lift the clip for one step. ``VecNormalize`` keeps no raw final observation, and a clip cannot be undone."""
    if vec_normalize is None:
        yield
        return
    limit, vec_normalize.clip_obs = vec_normalize.clip_obs, math.inf
    try:
        yield
    finally:
        vec_normalize.clip_obs = limit
