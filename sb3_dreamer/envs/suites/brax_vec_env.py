"""Brax, with all envs stepped in one compiled call."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_dreamer.envs.suites.brax import BraxEnv, random_key, step_task, to_numpy


def _where(mask: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, mask), chosen, other)


class BraxVecEnv(VecEnv):
    """Steps the task of ``env`` in a batch. Each episode starts from a fresh draw, and its end is reported as in SB3.

    :param env: Supplies the task, the spaces and the camera
    :param pixel_space: The space of ``env``'s frames, to observe those in place of the state
    """

    def __init__(
        self, env: BraxEnv, n_envs: int, action_repeat: int, time_limit: int, pixel_space: gym.Space | None
    ) -> None:
        self._env, self._pixels, self.time_limit_frames = env, pixel_space is not None, time_limit
        self.num_repeats, self.render_mode = action_repeat, env.render_mode
        super().__init__(n_envs, pixel_space or env.observation_space, env.action_space)
        if "render_fps" in env.metadata:
            self.metadata["render_fps"] = env.metadata["render_fps"] / action_repeat
        self._rng = np.random.default_rng()
        self._start = jax.jit(lambda key: jax.vmap(env.task.reset)(jax.random.split(key, n_envs)))
        self._replace = jax.jit(jax.vmap(_where))
        self._advance = jax.jit(jax.vmap(self._agent_step))

    def reset(self) -> VecEnvObs:
        if self._seeds[0] is not None:
            self._rng = np.random.default_rng(self._seeds[0])
        self._reset_seeds()
        self.reset_infos = [{} for _ in range(self.num_envs)]
        self._state, self._frames = self._start(random_key(self._rng)), np.zeros(self.num_envs, np.int32)
        return self._observe(np.arange(self.num_envs))

    def step_async(self, actions: np.ndarray) -> None:
        self._state, *self._outcome = self._advance(self._state, self._frames, np.asarray(actions, np.float32))

    def step_wait(self) -> VecEnvStepReturn:
        self._frames, rewards = (np.array(array) for array in self._outcome)
        terminated, metrics = np.asarray(self._state.done, bool), jax.device_get(self._state.metrics)
        dones = terminated | (self._frames >= self.time_limit_frames)
        observations = self._observe(np.arange(self.num_envs))
        infos: list[dict[str, Any]] = [
            {name: float(values[index]) for name, values in metrics.items()} for index in range(self.num_envs)
        ]
        if dones.any():
            for index in np.flatnonzero(dones):
                infos[index]["terminal_observation"] = jax.tree.map(
                    lambda batch, i=index: batch[i].copy(), observations
                )
                infos[index]["TimeLimit.truncated"] = not terminated[index]
            self._state = self._replace(dones, self._start(random_key(self._rng)), self._state)
            self._frames[dones] = 0
            for batch, firsts in zip(jax.tree.leaves(observations), jax.tree.leaves(self._observe(dones)), strict=True):
                batch[dones] = firsts
        return observations, rewards, dones, infos

    def get_images(self) -> Sequence[np.ndarray]:
        return [self._env.draw(positions) for positions in np.asarray(self._state.pipeline_state.q)]

    def close(self) -> None:
        self._env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self if hasattr(self, attr_name) else self._env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("Brax's envs are compiled together, so their attributes are fixed.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("Brax's envs are one batch, so there is no single env to call.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _agent_step(self, state: Any, frames: jax.Array, action: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        """Repeat one env's action, and hold its state from the frame that ends the episode."""

        def frame(_: int, before: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
            state, frames, reward = before
            stepped = step_task(self._env.task, state, action)
            running = (state.done == 0) & (frames < self.time_limit_frames)
            return _where(running, (stepped, frames + 1, reward + stepped.reward), before)

        return jax.lax.fori_loop(0, self.num_repeats, frame, (state, frames, jnp.float32(0)))

    def _observe(self, which: np.ndarray) -> Any:
        if self._pixels:
            return np.stack([self._env.draw(q) for q in np.asarray(self._state.pipeline_state.q)[which]])
        return jax.tree.map(lambda batch: batch[which], to_numpy(self._state.obs))
