"""Drawing a MuJoCo model, for every suite that has one."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_dreamer.envs.options import Size
from sb3_dreamer.envs.rendering import cannot_render, prepare_mujoco, refuse_forked_context
from sb3_dreamer.errors import DreamerError, unknown_name

VIDEO_SIZE = 240, 320


def set_quality(model: Any, size: Size, fast: bool) -> None:
    """Prepare a ``mujoco.MjModel`` for frames of ``size``, before the first one is drawn."""
    buffer = model.vis.global_
    buffer.offheight, buffer.offwidth = max(buffer.offheight, size[0]), max(buffer.offwidth, size[1])
    if fast:
        model.light_castshadow[:] = 0
        model.mat_reflectance[:] = 0
        model.vis.quality.offsamples = 0


class Camera:
    """Stands in for Gymnasium's ``MujocoRenderer``, which draws with whichever env's OpenGL context was used last.

    All contexts here are dm_control's, which switches between them and frees them in order.

    :param view: The name or number of one of the model's cameras, or the attributes of a free one. ``None`` is the
        camera named "track", or else the first, or else MuJoCo's default view
    """

    def __init__(self, model: Any, size: Size, fast: bool = False, view: str | int | dict | None = None) -> None:
        import mujoco

        self._model, self._size, self._fast = model, size, fast
        self.option, self._view = mujoco.MjvOption(), mujoco.MjvCamera()
        self._context: Any = None
        mujoco.mjv_defaultFreeCamera(model, self._view)
        names = [model.camera(index).name for index in range(model.ncam)]
        if view is None:
            view = "track" if "track" in names else 0 if names else {}
        if isinstance(view, dict):
            for name, value in view.items():
                setattr(self._view, name, value)
        elif view in names or view in range(len(names)):
            self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self._view.fixedcamid = names.index(view) if isinstance(view, str) else view
        else:
            raise DreamerError(f"{unknown_name('camera', view, filter(None, names))} The model has {len(names)}.")

    def draw(self, data: Any) -> np.ndarray:
        """Give a frame of a ``mujoco.MjData``."""
        import mujoco

        if self._context is None:
            self._open()
        frame, area = np.empty((*self._size, 3), np.uint8), mujoco.MjrRect(0, 0, *self._size[::-1])
        mujoco.mjv_updateScene(
            self._model, data, self.option, None, self._view, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        with self._opengl.make_current() as thread:
            thread.call(mujoco.mjr_render, area, self._scene, self._context.ptr)
            thread.call(mujoco.mjr_readPixels, frame, None, area, self._context.ptr)
        return frame[::-1].copy()

    def close(self) -> None:
        """Free the context."""
        if self._context is not None:
            self._context.free()
            self._context = None

    def _open(self) -> None:
        prepare_mujoco()
        refuse_forked_context()
        import mujoco
        from dm_control import _render
        from dm_control.mujoco import wrapper

        set_quality(self._model, self._size, self._fast)
        self._scene = mujoco.MjvScene(self._model, self._model.ngeom + 1000)  # room for sites, tendons and the like
        try:
            self._opengl = _render.Renderer(max_height=self._size[0], max_width=self._size[1])
            self._context = wrapper.MjrContext(wrapper.MjModel(self._model), self._opengl)
        except Exception as error:  # each back end fails with a type of its own
            raise cannot_render(error) from error


class _GymnasiumCamera(Camera):
    """Keeps the view of the renderer that it replaces, unless ``view`` is given."""

    def __init__(self, renderer: Any, size: Size | None, fast: bool, view: str | dict | None) -> None:
        model, self._data = renderer.model, renderer.data
        free = {"distance": model.stat.extent, "azimuth": 90, "elevation": -45, **(renderer.default_cam_config or {})}
        chosen = renderer.camera_id != -1
        super().__init__(
            model, size or (renderer.height, renderer.width), fast, renderer.camera_id if chosen else view or free
        )
        self._is_aimed = view is not None or "lookat" in free
        for flag, value in renderer._vopt.items():
            self.option.flags[flag] = value

    def render(self, render_mode: str) -> np.ndarray:
        if not self._is_aimed:
            self._view.lookat, self._is_aimed = np.median(self._data.geom_xpos, axis=0), True
        return self.draw(self._data)


def replace_renderer(env: gym.Env, size: Size | None, fast: bool) -> bool:
    """Give one of Gymnasium's or Gymnasium-Robotics' MuJoCo envs our camera, and tell whether it is one."""
    base: Any = env.unwrapped
    # A maze or a kitchen keeps its robot in an inner env.
    owner = next((vars(base)[name] for name in ("point_env", "ant_env", "robot_env") if name in vars(base)), base)
    renderer: Any = vars(owner).get("mujoco_renderer")
    if type(renderer).__name__ != "MujocoRenderer" or env.render_mode != "rgb_array":
        return False
    model = renderer.model
    view: Any = None
    if "ant_env" in vars(base):  # the ant's own view is from inside a wall
        side = max(base.maze.map_length, base.maze.map_width) * base.maze.maze_size_scaling
        view = {"lookat": np.zeros(3), "distance": 1.25 * side, "elevation": -90}
    elif size and owner is base and any(model.camera(index).name == "track" for index in range(model.ncam)):
        view = "track"  # Gymnasium's camera stands still, so the agent would run out of its own sight
    owner.mujoco_renderer = _GymnasiumCamera(renderer, size, fast, view)
    renderer.close()
    return True
