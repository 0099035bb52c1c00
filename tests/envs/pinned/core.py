"""Run beside each pinned suite: its older MuJoCo, dm_control or TensorBoard must serve the rest of the package."""

import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dreamer import make_env
from tests.envs.helpers import WALKER
from tests.helpers import tiny


def test_the_pins_agree_with_every_package():
    subprocess.run([sys.executable, "-m", "pip", "check"], check=True)


@pytest.mark.usefixtures("opengl")
def test_dm_control_trains_from_pixels_and_logs_to_tensorboard(tmp_path):
    env = make_env(WALKER, pixels=True, time_limit=20)
    tiny(env=env, tensorboard_log=str(tmp_path)).learn(30, log_interval=1)
    events = EventAccumulator(str(next(tmp_path.iterdir()))).Reload()
    assert {event.value for event in events.Scalars("rollout/ep_len_mean")} == {10}
