"""DeepMind Control, through Shimmy."""

import math
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from dm_control.mujoco import Camera

from sb3_dreamer.envs.camera import VIDEO_SIZE, set_quality
from sb3_dreamer.envs.options import Request
from sb3_dreamer.envs.rendering import cannot_render, refuse_forked_context
from sb3_dreamer.envs.suites import registered
from sb3_dreamer.errors import DreamerError

_CAMERA_ARGUMENTS = "height", "width", "camera_id", "scene_callback"


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Make a task that renders from the benchmark's camera."""
    height, width = request.image_size or VIDEO_SIZE
    camera = 2 if request.id.startswith("dm_control/quadruped") else 0
    render_kwargs = {"camera_id": camera, "height": height, "width": width, **kwargs.pop("render_kwargs", {})}
    is_suite_task = "domain_name" in getattr(gym.spec(request.id).entry_point, "keywords", ())
    if request.lift_time_limit and is_suite_task:
        kwargs["task_kwargs"] = {"time_limit": math.inf, **(kwargs.get("task_kwargs") or {})}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*settotalmass")  # from the suite's own model files
        env = registered.make(request, **{"render_mode": "rgb_array", **kwargs}, render_kwargs=render_kwargs)
    base: Any = env.unwrapped
    base.metadata = {**base.metadata, "render_fps": 1 / base.dt}  # Shimmy's is in milliseconds, and shared by all envs
    has_terrain = request.id.startswith("dm_control/quadruped-escape")
    if request.image_size and env.render_mode == "rgb_array":
        # A small shadow map would show on terrain, and in Composer's large arenas.
        return QuickRendering(env, request.fast_render, small_shadows=is_suite_task and not has_terrain)
    if has_terrain:
        _open_contexts(base.physics)  # each reset uploads its terrain
    return env


def _open_contexts(physics: Any) -> None:
    refuse_forked_context()
    try:
        _ = physics.contexts
    except Exception as error:  # each back end fails with a type of its own
        raise cannot_render(error) from error


class QuickRendering(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Keeps one camera, where dm_control builds one for each frame, and can fit the shadow map to the frame."""

    def __init__(self, env: gym.Env, fast: bool, small_shadows: bool) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, fast=fast, small_shadows=small_shadows)
        super().__init__(env)
        self._fast, self._small_shadows = fast, small_shadows
        self._options = dict(env.get_wrapper_attr("render_kwargs"))
        self._view = {name: self._options.pop(name) for name in _CAMERA_ARGUMENTS if name in self._options}
        self._aim()

    @property
    def _physics(self) -> Any:
        return self.env.get_wrapper_attr("physics")

    def render(self) -> Any:
        if self._model is not self._physics.model.ptr:  # Composer's tasks compile a model for each episode
            self._aim()
        return np.array(self._camera.render(**self._options))

    def _aim(self) -> None:
        self._model = self._physics.model.ptr
        size, quality = (self._view["height"], self._view["width"]), self._model.vis.quality
        set_quality(self._model, size, self._fast)
        if self._small_shadows:
            quality.shadowsize = min(quality.shadowsize, 8 * max(size))
        _open_contexts(self._physics)
        try:
            self._camera = Camera(self._physics, **self._view)
        except ValueError as error:
            raise DreamerError(f"{error} Choose another with render_kwargs={{'camera_id': ...}}.") from error
