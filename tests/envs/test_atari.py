import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from sb3_dreamer import DreamerError, make_env
from tests.envs.helpers import assert_seed_decides_the_episode, assert_trains_saves_loads_and_predicts, episode

PONG = "ALE/Pong-v5"


def test_a_game_repeats_and_trains_with_the_atari100k_preset(tmp_path):
    env = make_env(PONG)
    assert (env.observation_space.shape, env.action_space.n) == ((64, 64, 3), 6)
    assert (env.spec.max_episode_steps, env.metadata["render_fps"]) == (108_000, 15)
    assert_seed_decides_the_episode(env, steps=50)
    assert_trains_saves_loads_and_predicts(env, tmp_path, "atari100k")


def test_a_step_is_four_frames_whose_last_two_are_pooled_and_rewards_are_unclipped():
    env = make_env("ALE/Asterix-v5", noop_max=0)
    raw = gym.make("ALE/Asterix-v5", frameskip=1, repeat_action_probability=0.0)

    def shrunk(*frames):
        return np.asarray(Image.fromarray(np.max(frames, 0)).resize((64, 64), Image.Resampling.BILINEAR))

    assert np.array_equal(env.reset(seed=0)[0], shrunk(raw.reset(seed=0)[0]))
    rewards, lives, terminated = [], set(), False
    env.action_space.seed(0)
    while not terminated:
        observation, reward, terminated, _, info = env.step(action := env.action_space.sample())
        frames = [(raw.unwrapped.ale.getScreenRGB(), 0, False)]
        while len(frames) < 5 and not frames[-1][2]:
            frames.append(raw.step(action))
        assert np.array_equal(observation, shrunk(frames[-2][0], frames[-1][0]))
        assert (reward, terminated) == (sum(frame[1] for frame in frames), frames[-1][2])
        rewards.append(reward)
        lives.add(info["lives"])
    assert max(rewards) > 1
    assert len(lives) > 2


def test_up_to_30_noops_count_neither_as_steps_nor_towards_the_cap():
    env = make_env(PONG, time_limit=40, seed=0)
    assert {env.reset()[1]["episode_frame_number"] for _ in range(300)} == set(range(31))
    steps = episode(env, 0, steps=100)[1:]
    assert (len(steps), *steps[-1][2:]) == (10, False, True)


@pytest.mark.parametrize(("options", "probability"), [({}, 0), (dict(repeat_action_probability=0.25), 0.25)])
def test_actions_stick_as_often_as_stated(options, probability):
    """Judge by the console's memory, since the emulator reports a probability that it may not be using."""
    env = make_env(PONG, action_repeat=1, obs_type="ram", seed=0, **options)
    ale, stuck = env.unwrapped.ale, []
    for _ in range(100):
        env.step(0)
    start = ale.cloneState()
    for _ in range(400):
        ale.restoreState(start)
        for _ in range(10):  # by now the last action is almost surely the no-op
            env.step(0)
        env.step(2)
        stuck.append(env.step(0)[0].tobytes())
    ale.restoreState(start)
    idle = [env.step(0)[0] for _ in range(12)][-1].tobytes()
    assert np.mean([memory == idle for memory in stuck]) == pytest.approx(probability, abs=0.3 * probability)


def test_frameskip_is_refused():
    with pytest.raises(DreamerError, match="action_repeat, not frameskip"):
        make_env(PONG, frameskip=4)
