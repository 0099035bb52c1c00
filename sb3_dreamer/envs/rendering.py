"""Choosing MuJoCo's OpenGL back end, which is fixed when dm_control is first imported."""

import functools
import os
import subprocess
import sys

from sb3_dreamer.native_libraries import import_triton_before_mesa

# A back end can import and still fail to draw, or crash, so the probe draws, and in a process of its own.
_PROBE = """
import mujoco
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
"""

RENDERING_ADVICE = (
    "On Debian or Ubuntu, `apt install libegl1 libgl1-mesa-dri` (or libosmesa6) and leave MUJOCO_GL unset. "
    "If your program imports dm_control or shimmy before it calls make_env, set MUJOCO_GL=egl first."
)


def prepare_mujoco() -> None:
    """Pick a back end unless the user has, and make it safe to load. Worker processes inherit the choice."""
    import_triton_before_mesa()
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL") and "dm_control._render" not in sys.modules:
        os.environ["MUJOCO_GL"] = working_backend() or "disable"
    if os.environ.get("MUJOCO_GL") == "osmesa":
        # OSMesa's render thread is gone by the time its contexts are freed at exit.
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")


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
