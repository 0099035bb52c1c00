"""Videos of an agent at its env's own speed."""

import io
import itertools
import math
import pathlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import imageio_ffmpeg
import numpy as np
from PIL import Image
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[attr-defined]
from torch.utils.tensorboard import SummaryWriter

from sb3_dreamer.collection.player import Player
from sb3_dreamer.errors import HOW_TO_RENDER, DreamerError
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.runtime.stopwatch import frames_per_step

# A GIF counts in hundredths of a second, and browsers slow a frame of less than two down to ten.
_GIF_TICKS_PER_SECOND, _SHORTEST_GIF_FRAME = 100, 2


def steps_per_second(env: VecEnv) -> float:
    """Give the agent steps in a second of simulated time, or of the env's ``render_fps`` if it has no time step."""
    # Shimmy's render_fps is the time step in milliseconds, so it cannot come first.
    time_step = env.get_attr("dt", 0)[0] if env.has_attr("dt") else None
    if isinstance(time_step, float) and time_step > 0:
        return 1 / (time_step * frames_per_step(env))
    return env.get_attr("metadata", 0)[0].get("render_fps") or 30


def render_frame(env: VecEnv) -> np.ndarray:
    """Draw the env, or a grid of its envs."""
    if env.render_mode != "rgb_array":
        raise DreamerError(
            f"A video needs an env with render_mode='rgb_array', and this one has {env.render_mode!r}. {HOW_TO_RENDER}"
        )
    try:
        return np.ascontiguousarray(env.render(), np.uint8)
    except Exception as error:  # each back end fails with a type of its own
        raise DreamerError(f"The env cannot render: {error}") from error


def play(model: PolicyPredictor, env: VecEnv, deterministic: bool, one_episode: bool = True) -> Iterator[np.ndarray]:
    """Reset the env, and yield a frame before each of the agent's steps."""
    player = Player(model, env, deterministic)
    while True:
        yield render_frame(env)
        if player.step().dones[0] and one_episode:
            return


def write_video(path: pathlib.Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Write an MP4 or a GIF, by the suffix. A failure leaves any earlier file as it was."""
    frames = iter(frames)
    frames = itertools.chain([first := next(frames)], frames)  # an env that cannot render fails before a folder is made
    with replacing(path) as file:
        if path.suffix.lower() == ".gif":
            write_gif(file, frames, fps)
            return
        with tempfile.TemporaryDirectory() as folder:  # ffmpeg opens its file by name, and seeks in it
            _write_mp4(draft := pathlib.Path(folder, "video.mp4"), frames, fps, (first.shape[1], first.shape[0]))
            file.write(draft.read_bytes())


def write_gif(file: IO[bytes], frames: Iterable[np.ndarray], fps: float, max_side: float = math.inf) -> tuple[int, int]:
    """Write a looping GIF, dropping frames where it could not show them all in time. Give its width and height."""
    pictures: list[Image.Image] = []
    starts: list[int] = []
    count = 0
    for count, frame in enumerate(frames, 1):
        tick = round((count - 1) * _GIF_TICKS_PER_SECOND / fps)
        if not starts or tick - starts[-1] >= _SHORTEST_GIF_FRAME:
            picture = Image.fromarray(frame)
            picture.thumbnail((min(picture.width, max_side), min(picture.height, max_side)))
            pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))
            starts.append(tick)
    end = max(round(count * _GIF_TICKS_PER_SECOND / fps), _SHORTEST_GIF_FRAME)
    if end - starts[-1] < _SHORTEST_GIF_FRAME:
        del pictures[-1], starts[-1]
    milliseconds = (np.diff([*starts, end]) * 1000 // _GIF_TICKS_PER_SECOND).tolist()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0)
    return pictures[0].size


def tensorboard_writers(logger: Logger) -> list[SummaryWriter]:
    """Find where a logger writes to TensorBoard."""
    return [output.writer for output in logger.output_formats if isinstance(output, TensorBoardOutputFormat)]


def log_gif(
    writers: list[SummaryWriter], tag: str, step: int, frames: Iterable[np.ndarray], fps: float, side: float = math.inf
) -> None:
    """Write a video to TensorBoard, under IMAGES, shrunk to at most ``side``."""
    width, height = write_gif(gif := io.BytesIO(), frames, fps, side)
    # SB3's Video needs a moviepy older than the one that RL Zoo installs, and writes nothing without it.
    image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=gif.getvalue())
    for writer in writers:
        writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
        writer.flush()


def _write_mp4(path: pathlib.Path, frames: Iterable[np.ndarray], fps: float, size: tuple[int, int]) -> None:
    # H.264 needs even sides.
    encoder = imageio_ffmpeg.write_frames(
        str(path), size, fps=fps, quality=7, macro_block_size=2, ffmpeg_log_level="error"
    )
    encoder.send(None)
    try:
        for frame in frames:
            encoder.send(frame)
    finally:
        encoder.close()
