"""An entry's wrapper works, and never doubles what ``make_env`` does."""

from pathlib import Path

import numpy as np
import pytest

from sb3_dreamer.zoo.runs.agents import SavedAgent
from sb3_dreamer.zoo.runs.envs import build_envs
from tests.zoo.commands import refusal, run

SKIP = "[{rl_zoo3.wrappers.FrameSkip: {skip: '3'}}]"


def env_of(env_id, entry):
    Path("mine.yml").write_text(f"default: {{size: tiny, buffer_size: 500, {entry}}}")
    run(f"train --env {env_id} -conf mine.yml -n 1 --eval-freq -1")
    env = build_envs(SavedAgent.at(next(Path("logs").glob("*/*/*.zip"))).record.experiment([]), 0)
    env.reset()
    return env


def test_a_frame_skip_takes_the_place_of_the_suites_action_repeat():
    env = env_of("dm_control/cartpole-swingup-v0", f"env_wrapper: {SKIP}")
    env.step(np.zeros((1, 1), np.float32))
    assert env.envs[0].unwrapped.physics.time() == pytest.approx(0.03)


@pytest.mark.parametrize("game", ["ALE/Breakout-v5", "BreakoutNoFrameskip-v4"])
def test_the_zoos_atari_entry_skips_four_frames_and_scores_whole_games(game):
    env = env_of(game, "env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper, frame_stack: 4")
    first, second = (env.step(np.ones(1, int))[3][0]["episode_frame_number"] for _ in range(2))
    assert (second - first, env.observation_space.shape) == (4, (4, 84, 84))
    lives_lost = 0
    while "episode" not in (info := env.step(np.ones(1, int))[3][0]):
        lives_lost += "only_lost_a_life" in info
    assert (lives_lost, info["lives"]) == (4, 0)


def test_minigrids_wrappers_get_minigrids_own_observation():
    assert env_of("MiniGrid-Empty-5x5-v0", "env_wrapper: minigrid.wrappers.FlatObsWrapper").observation_space.shape == (
        2835,
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (f"env_wrapper: {SKIP}, env_kwargs: {{action_repeat: 2}}", "action_repeat would double FrameSkip"),
        ("frame_stack: 2, env_kwargs: {frame_stack: 2}", "frame_stack would double VecFrameStack"),
        ("env_wrapper: gymnasium.wrappers.ResizeObservation, env_kwargs: {pixels: true}", "resized already"),
        ("env_wrapper: {gymnasium.wrappers.TimeLimit: {max_episode_steps: 1.000}}", "may mean 1000"),
        ("env_wrapper: gymnasium.wrappers.TimeLimit", "mine.yml:1: env_wrapper: TypeError"),
    ],
)
def test_a_job_that_is_given_twice_and_a_wrapper_that_fails_are_refused(entry, message):
    Path("mine.yml").write_text(f"default: {{{entry}}}")
    assert message in refusal("train --env Pendulum-v1 -conf mine.yml")
