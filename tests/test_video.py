import gc
import io
import warnings

import numpy as np
import pytest
from PIL import Image, ImageSequence
from stable_baselines3.common.vec_env import DummyVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dreamer import VideoCallback, make_env
from sb3_dreamer.video import steps_per_second, write_gif, write_video
from tests.helpers import same, tiny, weights
from tests.zoo.commands import Clock


def shown(data):
    """List each frame's brightness and milliseconds."""
    frames = ImageSequence.Iterator(Image.open(io.BytesIO(data)))
    return [(frame.convert("L").getpixel((0, 0)), frame.info["duration"]) for frame in frames]


def test_the_callback_writes_an_episode_that_plays_and_leaves_training_alone(tmp_path):
    model = tiny(env=Clock(), tensorboard_log=str(tmp_path))
    model.learn(30, VideoCallback(Clock(render_mode="rgb_array"), video_freq=15, max_steps=7))
    videos = EventAccumulator(str(tmp_path / "Dreamer_1")).Reload().Images("eval/video")
    assert [video.step for video in videos] == [15, 30]
    assert shown(videos[0].encoded_image_string) == [(5 * step, 50) for step in range(7)]
    assert same(weights(model), weights(tiny(env=Clock()).learn(30)))


@pytest.mark.parametrize(("has_log", "message"), [(True, "render_mode='rgb_array'"), (False, "Set tensorboard_log")])
def test_a_video_that_cannot_be_made_warns_once_and_training_goes_on(has_log, message, tmp_path):
    model = tiny(env=Clock(), tensorboard_log=str(tmp_path) if has_log else None)
    gc.collect()  # or a file that an earlier test left open could warn here
    with pytest.warns(UserWarning, match=message) as caught:
        model.learn(9, VideoCallback(Clock(), video_freq=3))
    assert (len(caught), model.num_timesteps) == (1, 9)


def test_an_env_that_cannot_render_is_reported_before_the_first_step(tmp_path):
    model = tiny(env=Clock(), tensorboard_log=str(tmp_path))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="There will be no videos"):
        model.learn(9, VideoCallback(Clock()))
    assert model.num_timesteps == 0


@pytest.mark.parametrize("fps", [7, 30, 50, 60, 200])
def test_a_gif_lasts_as_long_as_the_episode_in_frames_that_browsers_respect(fps):
    write_gif(file := io.BytesIO(), (np.full((4, 4, 3), n, np.uint8) for n in range(fps)), fps)
    durations = [duration for _, duration in shown(file.getvalue())]
    assert sum(durations) == pytest.approx(1000, abs=10)
    assert min(durations) >= 20


@pytest.mark.parametrize(("env_id", "rate"), [("dm_control/walker-walk-v0", 20), ("CartPole-v1", 50)])
def test_the_speed_is_that_of_simulated_time(env_id, rate):
    assert steps_per_second(DummyVecEnv([lambda: make_env(env_id)])) == pytest.approx(rate)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_a_failed_recording_keeps_the_earlier_file(name, tmp_path):
    def frames():
        yield np.zeros((8, 8, 3), np.uint8)
        raise KeyboardInterrupt

    (tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / name, frames(), 10)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
