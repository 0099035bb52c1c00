import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dreamer import Dreamer, DreamerError, make_env
from tests.envs.helpers import (
    WALKER,
    assert_seed_decides_the_episode,
    assert_trains_saves_loads_and_predicts,
    episode,
    run_python,
)
from tests.helpers import rows, tiny


def test_dm_control_repeats_each_action_twice_and_ends_by_time_limit():
    env, frames = make_env(WALKER, seed=3), make_env(WALKER, action_repeat=1, seed=3)
    env.reset()
    frames.reset()
    for step in range(1, 501):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        first, second = frames.step(action), frames.step(action)
        assert (reward, terminated, truncated) == (first[1] + second[1], False, step == 500)
    np.testing.assert_equal(observation, second[0])


def test_v3_at_size_1m_on_walker_has_the_reference_parameter_count():
    model = Dreamer("dreamer-v3", WALKER, size="1m")
    assert sum(parameter.numel() for parameter in model.policy.parameters() if parameter.requires_grad) == 640_867


def test_an_id_given_to_dreamer_goes_through_make_env():
    model = tiny("dmc-walker", WALKER, train_ratio=0.5).learn(500)
    assert [episode["l"] for episode in model.ep_info_buffer] == [500]
    assert model.optimizers.applied == 10
    assert not rows(model)["is_terminal"].any()


def test_shimmys_raw_env_works_as_it_is():
    make_env(WALKER)  # registers the ids
    env = gym.make(WALKER)
    model = tiny(env=env).learn(20)
    assert model.optimizers.applied == 2
    assert env.action_space.contains(model.predict(env.reset()[0])[0])


@pytest.mark.usefixtures("opengl")
def test_every_task_of_the_suite_steps():
    make_env(WALKER)
    from dm_control import suite

    assert len(suite.ALL_TASKS) >= 50
    for domain, task in suite.ALL_TASKS:
        with make_env(f"dm_control/{domain}-{task}-v0") as env:
            assert episode(env, 0, steps=1)[-1][0] in env.observation_space


@pytest.mark.usefixtures("opengl")
@pytest.mark.parametrize(("task", "camera"), [("walker-walk", 0), ("quadruped-walk", 2), ("quadruped-escape", 2)])
def test_pixels_match_dm_controls_own_from_the_benchmarks_camera(task, camera):
    env, plain = make_env(f"dm_control/{task}-v0", pixels=True), make_env(f"dm_control/{task}-v0")
    assert env.observation_space == spaces.Box(0, 255, (64, 64, 3), np.uint8)
    frame = episode(env, 0, steps=3)[-1][0]
    episode(plain, 0, steps=3)
    assert frame.std() > 10
    assert env.unwrapped.physics.model.vis.quality.shadowsize == (2048 if "escape" in task else 512)  # the saving
    assert np.abs(frame - plain.unwrapped.physics.render(64, 64, camera).astype(int)).mean() < 0.1


@pytest.mark.usefixtures("opengl")
def test_fast_frames_are_dm_controls_without_shadows_reflections_and_antialiasing():
    env, plain = make_env(WALKER, pixels=True, fast_render=True, image_size=(48, 80)), make_env(WALKER)
    frame = episode(env, 0)[-1][0]
    episode(plain, 0)
    physics = plain.unwrapped.physics
    physics.model.vis.quality.offsamples = 0
    assert np.array_equal(frame, physics.render(48, 80, 0, render_flag_overrides=dict(shadow=False, reflection=False)))
    assert not np.array_equal(frame, physics.render(48, 80, 0))


@pytest.mark.parametrize("options", [{}, dict(pixels=True, fast_render=True, keep_state=True)])
def test_a_task_repeats_and_trains(options, tmp_path, request):
    if options:
        request.getfixturevalue("opengl")
    env = make_env(WALKER, **options)
    assert_seed_decides_the_episode(env)
    assert_trains_saves_loads_and_predicts(env, tmp_path, "dmc-vision" if options else "dmc")


def test_a_time_limit_replaces_the_suites():
    assert len(episode(make_env("dm_control/cartpole-swingup-v0", time_limit=1100), 0, steps=2000)) == 1 + 550


def test_each_task_states_its_own_agent_steps_per_second():
    envs = make_env(WALKER), make_env(WALKER, action_repeat=1), make_env("dm_control/cartpole-swingup-v0")
    assert [env.metadata["render_fps"] for env in envs] == pytest.approx([20, 40, 50])


@pytest.mark.usefixtures("opengl")
def test_a_task_that_rebuilds_its_model_for_each_episode_is_drawn_afresh():
    env = make_env("dm_control/reach_site_features-v0", pixels=True, fast_render=True)
    for seed in (0, 1):
        assert np.array_equal(env.reset(seed=seed)[0], env.unwrapped.physics.render(64, 64, 0))


@pytest.mark.usefixtures("opengl")
def test_a_missing_camera_is_named():
    with pytest.raises(DreamerError, match="camera_id=9"):
        make_env(WALKER, pixels=True, render_kwargs={"camera_id": 9})


def test_making_a_task_leaves_other_libraries_deprecation_warnings_hidden():
    code = f"""
import warnings
from sb3_dreamer import make_env
make_env({WALKER!r}).reset()
warnings.warn_explicit("old", DeprecationWarning, "library.py", 1, module="library")
warnings.warn("shown")
"""
    printed = run_python(code).stderr
    assert "UserWarning: shown" in printed
    assert "DeprecationWarning" not in printed
