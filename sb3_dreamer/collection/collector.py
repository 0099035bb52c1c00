"""From env steps to replay rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.env_checks import (
    EnvSnapshot,
    blaming_env,
    checked_batch,
    checked_entries,
    checking_each_env,
)
from sb3_dreamer.collection.masks import env_masks
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.policies import ActingFunction, DreamerPolicy
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.interruptions import interruptible
from sb3_dreamer.runtime.randomness import Randomness, as_global_generator
from sb3_dreamer.runtime.stopwatch import Stopwatch
from sb3_dreamer.spaces.actions import BoxActions, DiscreteActions
from sb3_dreamer.spaces.checks import BadValueError, check_values, checked_observation
from sb3_dreamer.spaces.composite import flattened, one_for_each_env, parts_of
from sb3_dreamer.spaces.masks import MASKS
from sb3_dreamer.spaces.observations import Entries
from sb3_dreamer.spaces.transfer import float32_by_default

_REWARD = spaces.Box(-np.inf, np.inf, ())


class ActionChoice(NamedTuple):
    """Who chooses a collected action, and what noise is added to it."""

    random: bool
    by_explorer: bool
    noise: float
    action_noise: ActionNoise | None


class Collector:
    """Acts in the training envs, with a memory and random generators that nothing else touches."""

    def __init__(self, policy: DreamerPolicy, n_envs: int, randomness: Randomness, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self.policy = self._own_policy = policy
        self.n_envs = n_envs
        self._generator, self._rng = randomness.acting, randomness.exploration
        self.stores_executed_action = False
        self.noise_span, self.noise = 1, np.zeros(0, np.float32)
        self.restart()

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._memory = self.policy.empty_memory(self.n_envs)
        self._is_first = np.ones(self.n_envs, bool)
        self._snapshot: EnvSnapshot | None = None

    def lost_track(self, env: VecEnv) -> bool:
        """Tell whether someone else has stepped or reset the envs since this did."""
        return self._snapshot is not None and self._snapshot.is_outdated(env, self._own_policy.predictions)

    def get_state(self) -> tuple[np.ndarray, ...]:
        """Give all that is needed to go on with the episodes under way."""
        return *self.policy.memory_to_arrays(self._memory), self._is_first

    def set_state(self, state: tuple[np.ndarray, ...]) -> None:
        """Undo :meth:`get_state`."""
        self._memory, self._is_first = self.policy.memory_from_arrays(state[:-1], self.n_envs), state[-1]

    @contextmanager
    def acting_with(self, policy: DreamerPolicy) -> Iterator[None]:
        """Go on with a copy of the policy, which may be on another device."""
        own, generator, state = self.policy, self._generator, self.get_state()
        if policy.device != own.device:
            self._generator = torch.Generator(policy.device).manual_seed(int(self._rng.integers(2**63)))
        self.policy = policy
        self.set_state(state)
        try:
            yield
        finally:
            self.policy, self._generator = own, generator
            self.set_state(self.get_state())

    def reset(self, env: VecEnv, step: int) -> Any:
        """Reset the envs, and give their observations."""
        normalization = Normalization(env)
        with normalization.undone_on_error():
            with blaming_env(step, self._only_env), interruptible():
                observation = checking_each_env(env).reset()
            raw = self._raw_entries(observation, normalization, step)
        self._snapshot = EnvSnapshot(env, self._own_policy.predictions)
        return self.policy.observations.join(normalization.apply(raw))

    def masks(self, env: VecEnv, step: int) -> np.ndarray | None:
        """Ask the envs which actions are legal now, if the agent heeds that."""
        if self.policy.mask_head is None:
            return None
        with blaming_env(step, self._only_env):
            return env_masks(self.policy, env)

    @float32_by_default
    def act(
        self, observation: Any, masks: np.ndarray | None, choice: ActionChoice, act: ActingFunction | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Observe and choose. Give the actions for the env, and the same in the form that replay stores.

        :param act: A faster form of the policy's ``act``
        """
        actions = self.policy.actions
        entries = self.policy.observations.split(observation)
        # The model observes during the random steps too: their rows need latents.
        latent_noise, action_noise = self.policy.draw_noise(self.n_envs, self._generator)
        distribution = self.policy.actor_critic.distribution
        if is_correlated := self.noise_span > 1:
            normal = self._next_correlated_noise(distribution.noise_size).to(self.policy.device)
            action_noise = distribution.noise_from_normal(normal)
        memory = self.policy.step(
            entries, self._memory, self._is_first, latent_noise, action_noise, choice.by_explorer, act, masks
        )
        if not choice.random:
            action, search = memory.action, None if choice.by_explorer else self.policy.action_search
            stored = actions.to_stored(action if search is None else search.probed(memory.state, action, self._rng))
            if not np.isfinite(stored).all():
                raise DreamerError("Training has diverged: the policy's action is not finite. Lower learning_rate.")
        elif is_correlated:
            stored = actions.to_stored(distribution.random_action(torch.special.ndtr(normal)))
        else:
            stored = actions.random(self.n_envs, self._rng)
        if choice.noise and not choice.random:
            stored = actions.explore(stored, choice.noise, self._rng)
        if choice.action_noise is not None and not isinstance(actions, DiscreteActions):
            with as_global_generator(self._rng):
                stored = actions.shift(stored, choice.action_noise())
        if masks is not None and not isinstance(actions, BoxActions):  # random steps and noise know nothing of them
            stored = actions.made_legal(stored, masks, self._rng)
        self._memory = memory
        return one_for_each_env(actions.to_env(stored), self.policy.action_space), stored

    def _next_correlated_noise(self, size: int) -> torch.Tensor:
        """Give standard normal noise (n_envs, size) that is pink: a sum of parts that last 1, 2, 4, ... steps."""
        shape = (self.noise_span.bit_length(), self.n_envs, size)
        fresh = self._rng.standard_normal(shape, np.float32)
        kept = 1 - np.float32(0.5) ** np.arange(shape[0], dtype=np.float32)[:, None, None]
        self.noise = kept * self.noise + np.sqrt(1 - kept**2) * fresh if self.noise.shape == shape else fresh
        return torch.from_numpy(self.noise.sum(0) / np.float32(shape[0] ** 0.5))

    def step(
        self,
        env: VecEnv,
        store: Callable[..., None],
        observation: Any,
        masks: np.ndarray | None,
        actions: np.ndarray,
        stored_actions: np.ndarray,
        step: int,
    ) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Step the envs with what :meth:`act` chose, store the step, and give the result of ``env.step``.

        :param store: Replay's ``add``
        :param step: The agent's step count after this step, for errors
        """
        codec, normalization = self.policy.observations, Normalization(env)
        before = normalization.latest_raw(codec.split(observation))
        with normalization.undone_on_error():
            with (
                normalization.unclipped(),
                blaming_env(step, self._only_env),
                self._stopwatch.phase("env"),
                interruptible(),
            ):
                new_observation, rewards, dones, infos = checking_each_env(env).step(actions)
            rewards, dones = np.asarray(rewards), np.asarray(dones, bool).reshape(self.n_envs)
            raw = self._raw_entries(new_observation, normalization, step)
            raw_rewards = checked_batch("reward", normalization.latest_raw_reward(rewards), _REWARD, self.n_envs, step)
            after = {key: values.copy() for key, values in raw.items()}
            if dones.any():
                self._put_final_observations(after, dones, infos, normalization, step)
        if self.stores_executed_action:
            stored_actions = self._executed_actions(infos, step)

        # The next state must follow the action that was executed, not the one that the policy proposed.
        self._memory = self._memory._replace(action=self.policy.actions.to_model(stored_actions, self.policy.device))
        latent = self.policy.world_model.rssm.pack(self._memory.state).cpu().numpy()
        extras = {} if masks is None else {MASKS: masks}
        store(codec.join(before), codec.join(after), stored_actions, raw_rewards, dones, infos, latent, **extras)
        self._is_first = dones.copy()
        self._snapshot = EnvSnapshot(env, self._own_policy.predictions)
        return codec.join(normalization.apply(raw)), rewards, dones, infos

    @property
    def _only_env(self) -> int | None:
        return 0 if self.n_envs == 1 else None

    def _raw_entries(self, observation: Any, normalization: Normalization, step: int) -> Entries:
        codec = self.policy.observations
        return checked_entries(normalization.latest_raw(codec.split(observation)), codec, self.n_envs, step)

    def _put_final_observations(
        self, entries: Entries, dones: np.ndarray, infos: list[dict[str, Any]], normalization: Normalization, step: int
    ) -> None:
        """An env that is done has already reset, so what it returned belongs to its next episode."""
        codec = self.policy.observations
        for index in np.flatnonzero(dones).tolist():
            if (final := infos[index].get("terminal_observation")) is None:
                continue
            if normalization.normalized_keys:
                undone = normalization.undo(codec.split(final)).items()
                final = codec.join({k: v if codec.entries[k].dtype.kind == "f" else np.rint(v) for k, v in undone})
            with blaming_env(step, index):
                for key, value in codec.split(checked_observation(final, self.policy.observation_space)).items():
                    entries[key][index] = value
        checked_entries(entries, codec, self.n_envs, step)

    def _executed_actions(self, infos: list[dict[str, Any]], step: int) -> np.ndarray:
        space, executed = self.policy.actions.space, []
        for index, info in enumerate(infos):
            with blaming_env(step, index):
                action = info.get("action")
                flat = None if action is None else flattened("info['action']", action, self.policy.action_space)
                if flat is None or flat.size != np.prod(space.shape):
                    raise BadValueError(
                        f"info['action'] is {action!r}. With store_executed_action=True, each step must report an "
                        f"action from {self.policy.action_space} there."
                    )
                executed.append(flat.reshape(space.shape))
                check_values("info['action']", executed[-1], space)
        return self.policy.actions.from_env(np.stack(executed))


def checked_noise(action_noise: ActionNoise | None, action_space: spaces.Space, n_envs: int) -> ActionNoise | None:
    """Refuse noise that cannot be used, and give each env its own."""
    if action_noise is not None and not callable(action_noise):
        raise DreamerError("action_noise must be one of SB3's ActionNoise objects. A number is exploration_noise.")
    if action_noise is not None and not any(isinstance(part.space, spaces.Box) for part in parts_of(action_space)):
        raise DreamerError("action_noise needs continuous actions. For discrete ones, set exploration_noise.")
    if isinstance(action_noise, VectorizedActionNoise) and action_noise.n_envs != n_envs:
        action_noise = action_noise.base_noise
    if action_noise is None or n_envs == 1 or isinstance(action_noise, VectorizedActionNoise):
        return action_noise
    return VectorizedActionNoise(action_noise, n_envs)


def reset_noise(action_noise: ActionNoise | None, dones: np.ndarray) -> None:
    """Reset the action noise of the envs whose episode ended."""
    if action_noise is None or not dones.any():
        return
    if isinstance(action_noise, VectorizedActionNoise):
        action_noise.reset(np.flatnonzero(dones).tolist())
    else:
        action_noise.reset()
