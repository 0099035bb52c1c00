"""Brax, as one Gymnasium env. Its own wrappers restart from one fixed state and lose the final observation."""

import functools
import os
from typing import Any

import gymnasium as gym
import jax
import mujoco
import numpy as np
from brax import envs

from sb3_dreamer.envs.camera import VIDEO_SIZE, Camera
from sb3_dreamer.envs.options import Request, Size
from sb3_dreamer.envs.suites import registered
from sb3_dreamer.errors import DreamerError, unknown_name

# JAX would otherwise take three quarters of the GPU that the agent trains on.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_BACKENDS = "generalized", "positional", "spring", "mjx"


def random_key(rng: np.random.Generator) -> jax.Array:
    """Draw one of JAX's keys from a NumPy generator."""
    return jax.random.PRNGKey(int(rng.integers(2**31)))


class BraxEnv(gym.Env):
    """One of Brax's tasks.

    :param name: Its name in Brax's registry
    :param backend: The physics, or ``None`` for the task's default
    :param camera: The name or number of one of the model's cameras
    :param kwargs: Passed to the task
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        name: str,
        backend: str | None = None,
        camera: str | int | None = None,
        render_mode: str | None = None,
        render_size: Size = VIDEO_SIZE,
        fast_render: bool = False,
        **kwargs: Any,
    ) -> None:
        if backend not in (None, *_BACKENDS):
            raise DreamerError(unknown_name("backend", backend, _BACKENDS))
        try:
            self.task = envs.get_environment(name, **kwargs, **({"backend": backend} if backend else {}))
        except ValueError as error:
            raise DreamerError(f"Brax cannot build {name!r}: {error}") from error
        self._reset, self._step = jax.jit(self.task.reset), jax.jit(functools.partial(step_task, self.task))
        self.observation_space = _space(jax.eval_shape(self._reset, jax.random.PRNGKey(0)).obs)
        # The tasks whose actuators have another range scale their actions themselves.
        self.action_space = gym.spaces.Box(-1, 1, (self.task.action_size,), np.float32)
        self._model = getattr(getattr(self.task, "sys", None), "mj_model", None)
        self.render_mode = None if self._model is None else render_mode
        if self._model is not None:
            self._camera, self._data = Camera(self._model, render_size, fast_render, camera), mujoco.MjData(self._model)
            self.metadata = {**self.metadata, "render_fps": 1 / float(self.task.dt)}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._reset(random_key(self.np_random))
        return to_numpy(self._state.obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state = state = self._step(self._state, np.asarray(action, np.float32))
        metrics = {name: float(value) for name, value in state.metrics.items()}
        return to_numpy(state.obs), float(state.reward), bool(state.done), False, metrics

    def render(self) -> Any:
        return self.draw(self._state.pipeline_state.q) if self.render_mode else None

    def draw(self, positions: Any) -> np.ndarray:
        """Give a frame of the model with its joints at ``positions``."""
        self._data.qpos[:] = positions
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_comPos(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)
        return self._camera.draw(self._data)

    def close(self) -> None:
        if self._model is not None:
            self._camera.close()


def step_task(task: envs.Env, state: envs.State, action: jax.Array) -> envs.State:
    """Step, and keep each array's type. Tasks let them drift, and every new type costs another compilation."""
    return jax.tree.map(lambda old, new: jax.numpy.full_like(old, new), state, task.step(state, action))


def to_numpy(observation: Any) -> Any:
    """Copy an observation to the host."""
    return jax.tree.map(lambda array: np.array(array, np.float32), observation)


def _space(shapes: Any) -> gym.Space:
    if isinstance(shapes, dict):
        return gym.spaces.Dict({key: _space(entry) for key, entry in shapes.items()})
    return gym.spaces.Box(-np.inf, np.inf, shapes.shape, np.float32)


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Have the model drawn at the size that is observed."""
    return registered.make(
        request, render_size=request.image_size or VIDEO_SIZE, fast_render=request.fast_render, **kwargs
    )


for _name in envs._envs:
    gym.register(f"brax/{_name}-v0", f"{__name__}:BraxEnv", max_episode_steps=1000, kwargs={"name": _name})
