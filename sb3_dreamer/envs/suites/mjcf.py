"""A task made of the user's MuJoCo model and functions."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.registration import load_env_creator

from sb3_dreamer.config.validation import Number
from sb3_dreamer.envs.camera import VIDEO_SIZE, Camera
from sb3_dreamer.envs.options import Request, Size, as_path
from sb3_dreamer.envs.suites import registered
from sb3_dreamer.errors import DreamerError

Function = Callable[..., Any] | str
_DIVERGED = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")]


def _whole_state(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    return np.concatenate([data.qpos, data.qvel, data.act, data.sensordata])


def _jiggle(model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator) -> None:
    mujoco.mj_integratePos(model, data.qpos, rng.uniform(-0.01, 0.01, model.nv), 1.0)  # keeps quaternions of length 1
    data.qvel += rng.uniform(-0.01, 0.01, model.nv)


class MjcfEnv(gym.Env):
    """Each function may be given as ``"module:function"``, so that YAML can name it.

    :param model: The path of an MJCF file, or its text
    :param reward: ``(model, data) -> float``, called after each frame
    :param terminated: ``(model, data) -> bool``
    :param observe: ``(model, data) -> array``
    :param initialize: ``(model, data, rng)``, which sets up an episode
    :param substeps: Physics steps in one frame
    :param camera: The name or number of one of the model's cameras
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        model: str | Path,
        reward: Function,
        terminated: Function = lambda model, data: False,
        observe: Function = _whole_state,
        initialize: Function = _jiggle,
        substeps: int = 1,
        camera: str | int | None = None,
        render_mode: str | None = None,
        render_size: Size = VIDEO_SIZE,
        fast_render: bool = False,
    ) -> None:
        self._reward, self._terminated = _function("reward", reward), _function("terminated", terminated)
        self._observe, self._initialize = _function("observe", observe), _function("initialize", initialize)
        self._substeps = Number(1, whole=True).check("substeps", substeps)
        self.model = _load(model)
        self.data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, self.data)
        self.action_space = _action_space(self.model)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._observation().shape, np.float32)
        self.render_mode, self._camera = render_mode, Camera(self.model, render_size, fast_render, camera)
        self.metadata = {**self.metadata, "render_fps": 1 / (self.model.opt.timestep * self._substeps)}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self._initialize(self.model, self.data, self.np_random)
        mujoco.mj_forward(self.model, self.data)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.data.ctrl[:] = action
        mujoco.mj_step(self.model, self.data, self._substeps)
        if self.data.warning.number[_DIVERGED].any():  # MuJoCo would carry on from the initial pose
            raise DreamerError("The simulation diverged. Lower the model's timestep or gears, or add joint damping.")
        mujoco.mj_forward(self.model, self.data)  # a step leaves positions and sensors as they were before it
        reward = self._reward(self.model, self.data)
        if reward is None or np.ndim(reward) or not math.isfinite(reward):
            raise DreamerError(f"reward(model, data) must return one finite number, not {reward!r}.")
        return self._observation(), float(reward), bool(self._terminated(self.model, self.data)), False, {}

    def render(self) -> Any:
        return self._camera.draw(self.data) if self.render_mode else None

    def close(self) -> None:
        self._camera.close()

    def _observation(self) -> np.ndarray:
        return np.array(self._observe(self.model, self.data), np.float32, ndmin=1)


def _function(name: str, function: Function) -> Callable[..., Any]:
    try:
        found = load_env_creator(function) if isinstance(function, str) else function
    except (ImportError, AttributeError, ValueError) as error:
        raise DreamerError(f"{name}={function!r} is no 'module:function' that can be imported: {error}") from error
    if not callable(found):
        raise DreamerError(f"{name} must be a function or 'module:function', not {function!r}.")
    return found


def _load(model: str | Path) -> mujoco.MjModel:
    path = None if isinstance(model, str) and model.lstrip().startswith("<") else as_path("model", model)
    if path and not path.is_file():
        raise DreamerError(f"There is no MJCF file {str(path)!r}. Give model the path of one, or its text.")
    try:
        return mujoco.MjModel.from_xml_path(str(path)) if path else mujoco.MjModel.from_xml_string(model)
    except ValueError as error:
        raise DreamerError(f"MuJoCo cannot load {repr(str(path)) if path else 'the MJCF text'}: {error}") from error


def _action_space(model: mujoco.MjModel) -> gym.spaces.Box:
    if not model.nu:
        raise DreamerError("The model has nothing to control. Add an <actuator>.")
    low, high = model.actuator_ctrlrange.astype(np.float32).T
    if unbounded := [model.actuator(index).name or index for index in range(model.nu) if low[index] >= high[index]]:
        raise DreamerError(f'The actuators {unbounded} have no bounds. Give each one, such as ctrlrange="-1 1".')
    return gym.spaces.Box(low, high)


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Have the model drawn at the size that is observed."""
    if missing := [name for name in ("model", "reward") if name not in {**gym.spec(request.id).kwargs, **kwargs}]:
        raise DreamerError(f"{request.id} needs {missing[0]}, as in model='robot.xml', reward=lambda model, data: ...")
    return registered.make(
        request, render_size=request.image_size or VIDEO_SIZE, fast_render=request.fast_render, **kwargs
    )


gym.register("MJCF-v0", f"{__name__}:MjcfEnv", max_episode_steps=1000)
