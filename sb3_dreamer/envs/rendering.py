"""Choosing an OpenGL back end for MuJoCo, and loading it safely."""

import functools
import importlib
import os
import subprocess
import sys

from sb3_dreamer.envs.native_libraries import import_triton_before_mesa
from sb3_dreamer.errors import DreamerError

# A back end can import and still fail to draw, or crash, so the probe draws, and in a process of its own.
_PROBE = """
import mujoco
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
"""

_drawing_process: int | None = None


def prepare_mujoco() -> None:
    """Pick a back end unless the user has, and make it safe to load. Worker processes inherit the choice."""
    import_triton_before_mesa()
    guessed = sys.modules.get("dm_control._render")  # with no MUJOCO_GL it takes GLFW, even where there is no display
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    choose = sys.platform == "linux" and not os.environ.get("MUJOCO_GL") and not (guessed and has_display)
    if choose:
        os.environ["MUJOCO_GL"] = working_backend() or "disable"
    if os.environ.get("MUJOCO_GL") == "osmesa":
        # OSMesa's render thread is gone by the time its contexts are freed at exit.
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    try:
        if choose and guessed:
            importlib.reload(guessed)
        importlib.import_module("dm_control._render")
    except Exception as error:  # each back end fails with a type of its own
        raise cannot_render(error) from error


@functools.cache
def working_backend() -> str | None:
    """Find a back end that really renders on this machine."""
    for backend in ("egl", "osmesa", "glfw"):
        environment = {**os.environ, "MUJOCO_GL": backend}
        environment.pop("PYOPENGL_PLATFORM", None)
        try:
            subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            continue
        return backend
    return None


def refuse_forked_context() -> None:
    """Call before making a context. A fork lacks the driver's threads, and would wait for them for ever."""
    global _drawing_process
    if _drawing_process not in (None, os.getpid()):
        raise DreamerError(
            "This process was forked from one that had rendered, so OpenGL would hang in it. "
            "Start workers with 'forkserver' (SB3's default) or 'spawn'."
        )
    _drawing_process = os.getpid()


def cannot_render(cause: Exception) -> DreamerError:
    """Say what to install."""
    return DreamerError(
        f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({cause}). "
        "On Debian or Ubuntu, `apt install libegl1 libgl1-mesa-dri` (or libosmesa6) and leave MUJOCO_GL unset."
    )
