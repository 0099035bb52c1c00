"""One agent of a Unity ML-Agents scene."""

import functools
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from mlagents_envs.base_env import ActionSpec, ActionTuple, BaseEnv
from mlagents_envs.env_utils import validate_environment_path
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

from sb3_dreamer.config.validation import Number
from sb3_dreamer.envs.options import Request, as_path
from sb3_dreamer.envs.suites import registered
from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.spaces.images import with_channels_last

_PATIENCE = 10_000  # engine steps to wait for an agent's turn
_ENVS: weakref.WeakSet["UnityEnv"] = weakref.WeakSet()


class UnityEnv(gym.Env):
    """Controls the first agent of a behaviour. ML-Agents gives any others the zero action.

    :param file_name: The path of a build. With neither this nor ``base_env``, wait for Play in the Editor
    :param base_env: A running ``BaseEnv``, in place of all the arguments that launch one
    :param behavior_name: Needed if the scene has several behaviours
    :param worker_id: Added to ``base_port``, so that players can run side by side. The default is the lowest
        that no open env of this process has
    :param time_scale: Simulated seconds in a real one
    :param quality_level: An index into the project's quality settings
    :param no_graphics: Run with no renderer, which leaves cameras blank
    :param seed: Seeds the player at its launch
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        file_name: str | Path | None = None,
        base_env: BaseEnv | None = None,
        behavior_name: str | None = None,
        worker_id: int | None = None,
        base_port: int | None = None,
        time_scale: float = 20.0,
        quality_level: int | None = None,
        no_graphics: bool = False,
        seed: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if base_env is not None and (file_name is not None or not isinstance(base_env, BaseEnv)):
            raise DreamerError("base_env must be a running mlagents_envs BaseEnv, and takes the place of file_name.")
        self._build = None if file_name is None else str(as_path("file_name", file_name))
        if self._build and validate_environment_path(self._build) is None:
            raise DreamerError(f"There is no Unity build at {self._build!r}. Give file_name the player's executable.")
        if worker_id and not self._build:
            raise DreamerError("The Editor is worker 0. Give file_name a build, or leave worker_id out.")
        if worker_id is None:
            taken = {env._worker_id for env in _ENVS if env._build and env._scene is not None} if self._build else set()
            worker_id = next(number for number in itertools.count() if number not in taken)
        self._worker_id: int = Number(0, 65_535, whole=True).check("worker_id", worker_id)
        self._connect = functools.partial(
            UnityEnvironment,
            self._build,
            self._worker_id,
            Number(1, 65_535, whole=True, or_none=True).check("base_port", base_port),
            no_graphics=no_graphics,
        )
        self._engine = {
            "time_scale": Number(0, 100, above_low=True).check("time_scale", time_scale),
            "quality_level": Number(0, whole=True, or_none=True).check("quality_level", quality_level),
        }
        self._scene: Any = base_env or self._launch(seed)
        self._launch_seed, self._unplayed = seed, True
        _ENVS.add(self)
        try:
            self._scene.reset()
            self._behavior = self._choose_behavior(behavior_name)
            spec = self._scene.behavior_specs[self._behavior]
            self.action_space = _action_space(spec.action_spec)
            sensors = [_sensor_space(sensor.shape) for sensor in spec.observation_specs]
            self._cameras = [index for index, sensor in enumerate(sensors) if sensor.dtype == np.uint8]
            if self._cameras and no_graphics:
                raise DreamerError(f"{self._behavior!r} has a camera, which no_graphics=True would leave blank.")
        except BaseException:
            self.close()
            raise
        self.observation_space = sensors[0] if len(sensors) == 1 else spaces.Tuple(sensors)
        self.render_mode = render_mode if self._cameras else None
        self.metadata = {**self.metadata, "render_modes": ["rgb_array"] if self._cameras else []}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._build and seed is not None and not (self._unplayed and seed == self._launch_seed):
            self.close()  # a player takes its seed only at launch
            self._scene, self._unplayed = self._launch(seed), False
        if not self._unplayed:
            self._scene.reset()
        self._unplayed = False
        self._step_until(lambda: self._behavior in self._scene.behavior_specs and len(self._steps()[0]) > 0)
        decisions, _ = self._steps()
        self._agent = decisions.agent_id[0]
        return self._observe(decisions[self._agent]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        kind = "continuous" if isinstance(self.action_space, spaces.Box) else "discrete"
        self._scene.set_action_for_agent(
            self._behavior, self._agent, ActionTuple(**{kind: np.reshape(action, (1, -1))})
        )
        self._scene.step()
        self._step_until(lambda: any(self._agent in steps.agent_id for steps in self._steps()))
        decisions, endings = self._steps()
        # An agent that has just ended is among the decisions too, with its next episode's first observation.
        ended = self._agent in endings.agent_id
        step = (endings if ended else decisions)[self._agent]
        interrupted = ended and bool(step.interrupted)
        return self._observe(step), float(step.reward), ended and not interrupted, interrupted, {}

    def render(self) -> Any:
        if not self.render_mode:
            return None
        frame = with_channels_last(self._readings[self._cameras[0]])  # ML-Agents has them first since Release 21
        return frame[..., -3:].copy() if frame.shape[-1] % 3 == 0 else frame[..., -1:].repeat(3, -1)

    def close(self) -> None:
        scene, self._scene = self._scene, None
        if scene is not None:
            scene.close()

    def _launch(self, seed: int | None) -> BaseEnv:
        channel = EngineConfigurationChannel()
        channel.set_configuration_parameters(**self._engine)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed % 2**31
        try:
            return self._connect(seed=seed, side_channels=[channel])
        except UnityException as error:
            raise DreamerError(f"Unity did not start: {error}") from error

    def _choose_behavior(self, name: str | None) -> str:
        self._step_until(lambda: len(self._scene.behavior_specs) > 0)
        behaviors = list(self._scene.behavior_specs)
        # Unity appends the team, as in "Walker?team=0".
        matches = [full for full in behaviors if name in (None, full, full.partition("?")[0])]
        if not matches:
            raise DreamerError(unknown_name("behavior_name", name, behaviors))
        if len(matches) > 1:
            raise DreamerError(f"The scene has the behaviours {matches}. Choose one with behavior_name.")
        return matches[0]

    def _steps(self) -> tuple[Any, Any]:
        return self._scene.get_steps(self._behavior)

    def _step_until(self, ready: Callable[[], bool]) -> None:
        for _ in range(_PATIENCE):
            if ready():
                return
            self._scene.step()
        raise DreamerError(
            f"The agent asked for no decision in {_PATIENCE} steps of the scene. "
            "Give it a Decision Requester, and set its Behavior Type to Default."
        )

    def _observe(self, step: Any) -> Any:
        self._readings = [
            (reading.clip(0, 1) * 255).round().astype(np.uint8) if index in self._cameras else np.array(reading)
            for index, reading in enumerate(step.obs)
        ]
        return self._readings[0] if len(self._readings) == 1 else tuple(self._readings)


def _sensor_space(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(0, 255, shape, np.uint8) if len(shape) == 3 else spaces.Box(-np.inf, np.inf, shape, np.float32)


def _action_space(spec: ActionSpec) -> spaces.Space:
    if spec.is_continuous():
        return spaces.Box(-1, 1, (spec.continuous_size,), np.float32)
    if not spec.is_discrete():
        raise DreamerError(f"The behaviour's actions ({spec}) must be all continuous or all discrete.")
    branches = spec.discrete_branches
    return spaces.Discrete(branches[0]) if len(branches) == 1 else spaces.MultiDiscrete(list(branches))


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Launch with the seed, which saves a second launch at the first reset."""
    return registered.make(request, seed=request.seed, **kwargs)


gym.register("Unity-v0", f"{__name__}:UnityEnv")
