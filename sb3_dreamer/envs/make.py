"""One way to build an env."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation, TimeLimit, TransformReward
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_dreamer.config.validation import Number, checked_seed
from sb3_dreamer.envs.camera import replace_renderer
from sb3_dreamer.envs.normalization import normalized
from sb3_dreamer.envs.observations import FlattenToDict, MaxOfTwoFrames, PixelObservation, is_nested, is_picture
from sb3_dreamer.envs.options import MOST_ENVS, Options, Request, Size, as_path, as_size
from sb3_dreamer.envs.suites.catalog import GYMNASIUM, register_env, suite_of
from sb3_dreamer.envs.wrappers import CheckedEnv, RandomNoops, RepeatAction, RescaleAction
from sb3_dreamer.errors import DreamerError, UnknownArgumentError, unknown_name

__all__ = ["make_brax_vec_env", "make_env", "register_env"]


def make_env(
    id: str | gym.Env,
    *,
    pixels: bool = False,
    action_repeat: int | None = None,
    image_size: int | Sequence[int] = 64,
    seed: int | None = None,
    keep_state: bool = False,
    center_crop: int | Sequence[int] | None = None,
    grayscale: bool = False,
    fast_render: bool = False,
    frame_stack: int = 1,
    time_limit: int | None = None,
    noop_max: int | None = None,
    rescale_action: bool = False,
    reward_scale: float = 1.0,
    reward_shift: float = 0.0,
    normalize_steps: int = 0,
    statistics_file: str | Path | None = None,
    **kwargs: Any,
) -> gym.Env:
    """Build a plain Gymnasium env under its suite's benchmark protocol. ``None`` means "as in the protocol".

    :param id: An id, such as ``"Pendulum-v1"`` or ``"dm_control/walker-walk-v0"``, or an env to apply the options to
    :param pixels: Observe one picture: the env's own, or else a rendering. Always on for Atari and Crafter
    :param action_repeat: Frames in one agent step, whose rewards are summed
    :param image_size: The picture's side, or its height and width
    :param seed: Seeds the env and its action space
    :param keep_state: Observe a Dict of the picture, under ``"pixels"``, and the state
    :param center_crop: The side, or height and width, to keep of the resized picture
    :param grayscale: Give the picture one channel
    :param fast_render: Have MuJoCo leave out shadows, reflections and anti-aliasing
    :param frame_stack: Observe this many of the latest observations, along a new first axis
    :param time_limit: Frames after which an episode is truncated
    :param noop_max: Begin each episode with 0 to this many frames of the zero action
    :param rescale_action: Offer actions in [-1, 1]
    :param reward_scale: Multiplies each agent step's reward
    :param reward_shift: Is then added to it
    :param normalize_steps: Standardise observations of floats by what this many random steps show
    :param statistics_file: Where those statistics are read from, or written to if the file does not exist
    :param kwargs: Passed to ``gymnasium.make``
    :return: The env
    """
    if not isinstance(id, str | gym.Env):
        raise DreamerError(f"make_env takes an id or a gymnasium.Env, not a {type(id).__name__}.")
    if isinstance(id, str):
        id = register_env(id)
    suite = suite_of(id) if isinstance(id, str) else GYMNASIUM
    protocol = {"action_repeat": 1, "time_limit": None, "noop_max": 0, **suite.protocol}
    options = Options(
        pixels=pixels or (protocol.get("pixels", False) and kwargs.get("obs_type") != "ram"),
        keep_state=keep_state,
        grayscale=grayscale,
        fast_render=fast_render,
        frame_stack=frame_stack,
        action_repeat=protocol["action_repeat"] if action_repeat is None else action_repeat,
        time_limit=protocol["time_limit"] if time_limit is None else time_limit,
        noop_max=protocol["noop_max"] if noop_max is None else noop_max,
        rescale_action=rescale_action,
        reward_scale=reward_scale,
        reward_shift=reward_shift,
        normalize_steps=normalize_steps,
    )
    size, crop = _picture_sizes(options, image_size, center_crop)
    seed = checked_seed(seed)
    statistics = None if statistics_file is None else as_path("statistics_file", statistics_file)

    if isinstance(id, str):
        request = Request(id, size, options.fast_render, options.time_limit is not None, seed)
        env = suite.load(id).make(request, **kwargs)
    elif kwargs:
        raise UnknownArgumentError(unknown_name("option for an env object", next(iter(kwargs)), Options.names()))
    else:
        env = id
    with _closed_on_failure(env):
        draws_with_mujoco = (isinstance(id, str) or size) and replace_renderer(env, size, options.fast_render)
        if options.fast_render and not (draws_with_mujoco or suite.draws_with_mujoco):
            raise DreamerError(f"fast_render=True is for the suites that MuJoCo draws, and {env.unwrapped} is in none.")
        env = CheckedEnv(env, _options_to_keep(env, options, size, crop, kwargs))
        env = _with_agent_steps(env, options, suite.flickers)
        if is_nested(env.observation_space):
            env = FlattenToDict(env)
        if size and crop:
            env = _with_pixels(env, size, crop, options)  # outside the repeat, so that skipped frames are not drawn
        if options.normalize_steps or statistics:
            env = normalized(env, options.normalize_steps, statistics)
        if options.frame_stack > 1:
            env = FrameStackObservation(env, options.frame_stack)
        if seed is not None:
            env.reset(seed=seed)
            env.action_space.seed(seed)
    return env


def make_brax_vec_env(
    id: str,
    n_envs: int,
    *,
    pixels: bool = False,
    action_repeat: int = 1,
    image_size: int | Sequence[int] = 64,
    seed: int | None = None,
    fast_render: bool = False,
    time_limit: int = 1000,
    **kwargs: Any,
) -> VecEnv:
    """Build an SB3 VecEnv that steps ``n_envs`` copies of a Brax task in one call, and reports their episodes.

    :param id: A Brax id, such as ``"brax/ant-v0"``
    :param n_envs: Number of copies
    :param pixels: Observe a rendering
    :param action_repeat: Frames in one agent step, whose rewards are summed
    :param image_size: The picture's side, or its height and width
    :param seed: Seeds the envs
    :param fast_render: Have MuJoCo leave out shadows, reflections and anti-aliasing
    :param time_limit: Frames after which an episode is truncated
    :param kwargs: Passed to the task, such as ``backend``
    :return: The envs
    """
    n_envs = Number(1, MOST_ENVS, whole=True).check("n_envs", n_envs)
    options = Options(pixels=pixels, fast_render=fast_render, action_repeat=action_repeat, time_limit=time_limit)
    if not (isinstance(id, str) and id.startswith("brax/")):
        raise DreamerError(f"{id!r} is no Brax id, such as 'brax/ant-v0'. Use SB3's make_vec_env over make_env.")
    if single_only := sorted({*kwargs} & {*Options.names(), "center_crop", "statistics_file"}):
        raise DreamerError(f"A batch of Brax envs has no {single_only[0]}. Use a VecEnv wrapper, or make_env.")
    env = make_env(id, pixels=pixels, image_size=image_size, fast_render=fast_render, **kwargs)
    from sb3_dreamer.envs.suites.brax_vec_env import BraxVecEnv

    task: Any = env.unwrapped
    pixel_space = env.observation_space if pixels else None
    batch = BraxVecEnv(task, n_envs, options.action_repeat, options.time_limit or 1000, pixel_space)
    if (seed := checked_seed(seed)) is not None:
        batch.seed(seed)
        batch.action_space.seed(seed)
    return VecMonitor(batch)


def _picture_sizes(options: Options, image_size: Any, center_crop: Any) -> tuple[Size | None, Size | None]:
    size = as_size("image_size", image_size)
    crop = size if center_crop is None else as_size("center_crop", center_crop)
    if crop[0] > size[0] or crop[1] > size[1]:
        raise DreamerError(f"center_crop {crop} is cut from the resized picture, so it must fit in image_size {size}.")
    if options.pixels:
        return size, crop
    given = {name: getattr(options, name) for name in ("keep_state", "grayscale", "fast_render")}
    for name, is_given in {**given, "image_size": size != (64, 64), "center_crop": center_crop}.items():
        if is_given:
            raise DreamerError(f"{name} applies to a picture. Add pixels=True, or leave it out.")
    return None, None


def _options_to_keep(
    env: gym.Env, options: Options, size: Size | None, crop: Size | None, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Give, as JSON, the arguments that make the same steps and observations again. Other keywords may be secrets."""
    inner = env.get_wrapper_attr("make_env_options") if env.has_wrapper_attr("make_env_options") else {}
    given = {name: value for name, value in vars(options).items() if value != Options.defaults()[name]}
    given.pop("normalize_steps", None)  # the statistics themselves are kept
    if size and crop:
        given |= {"image_size": list(size), "center_crop": list(crop)}
    if "obs_type" in kwargs:
        given["obs_type"] = str(kwargs["obs_type"])
    repeat = options.action_repeat * inner.get("action_repeat", 1)
    return {"noop_max": 0, **inner, **given, "action_repeat": repeat}


def _with_agent_steps(env: gym.Env, options: Options, flickers: bool) -> gym.Env:
    """Turn frames into agent steps. The order keeps no-ops out of the time limit, and the limit in frames."""
    if options.noop_max:
        env = RandomNoops(env, options.noop_max)
    if options.time_limit:
        env = TimeLimit(env, options.time_limit)
    if flickers and is_picture(env.observation_space):
        env = MaxOfTwoFrames(env)
    if options.action_repeat > 1:
        env = RepeatAction(env, options.action_repeat)
    if options.rescale_action:
        env = RescaleAction(env)
    if (options.reward_scale, options.reward_shift) != (1, 0):
        env = TransformReward(env, lambda reward: float(reward) * options.reward_scale + options.reward_shift)
    return env


def _with_pixels(env: gym.Env, size: Size, crop: Size, options: Options) -> gym.Env:
    env = PixelObservation(env, size, crop, options.grayscale, options.keep_state)
    if env.renders:
        try:
            env.reset()  # draws a frame, so that a failure shows now and not in a worker's first episode
        except gym.error.DependencyNotInstalled as error:
            raise DreamerError(f"{env.unwrapped} cannot render: {error}") from error
    return env


@contextmanager
def _closed_on_failure(env: gym.Env) -> Iterator[None]:
    try:
        yield
    except BaseException:
        env.close()  # it may have started a simulator
        raise
