import jax
import numpy as np
import pytest

from sb3_dreamer import DreamerError, make_brax_vec_env, make_env
from tests.envs.helpers import (
    assert_passes_the_env_checker,
    assert_seed_decides_the_episode,
    assert_trains_saves_loads_and_predicts,
)

PENDULUM = "brax/inverted_pendulum-v0"


@pytest.mark.parametrize("backend", ["generalized", "positional", "spring", "mjx"])
def test_each_back_end_repeats_and_trains(backend, tmp_path):
    env = make_env(PENDULUM, backend=backend)
    assert env.unwrapped.task.backend == backend
    assert_seed_decides_the_episode(env)
    assert_trains_saves_loads_and_predicts(env, tmp_path)


def test_the_single_env_passes_the_checker_and_trains_from_pixels(tmp_path):
    env = make_env(PENDULUM, pixels=True, image_size=(48, 64), action_repeat=2, backend="spring")
    assert env.metadata["render_fps"] == pytest.approx(25)
    assert_passes_the_env_checker(env.unwrapped)
    first = env.reset(seed=0)[0]
    moved = [env.step([1.0])[0] for _ in range(2)][-1]
    assert first.shape == (48, 64, 3)
    assert np.abs(first - moved.astype(int)).max() > 30
    assert_trains_saves_loads_and_predicts(env, tmp_path)


@pytest.mark.parametrize("env_id", [PENDULUM, "brax/fast-v0"])
def test_a_batch_trains(env_id, tmp_path):
    options = dict(obs_mode="dict_state") if "fast" in env_id else dict(pixels=True, fast_render=True, backend="spring")
    assert_trains_saves_loads_and_predicts(make_brax_vec_env(env_id, 2, time_limit=4, **options), tmp_path)


def test_a_batch_reports_true_endings_and_starts_afresh():
    envs = make_brax_vec_env(PENDULUM, 2, action_repeat=3, time_limit=7, seed=0)
    assert envs.get_attr("num_repeats") == [3, 3]
    step, actions = jax.jit(envs.get_attr("task")[0].step), np.float32([[1], [0]])  # one falls, and one outlasts
    firsts, endings = list(envs.reset()), set()
    for _ in range(4):  # episodes
        frames = [0, 0]
        for _ in range(3):
            before = envs.unwrapped._state
            observations, rewards, dones, infos = envs.step(actions)
            for index, info in enumerate(infos):
                state, reward = jax.tree.map(lambda batch, i=index: batch[i], before), 0
                while reward < 3 and frames[index] < 7 and not state.done:
                    state = step(state, actions[index])
                    reward, frames[index] = reward + state.reward, frames[index] + 1
                assert (rewards[index], dones[index]) == (reward, bool(state.done) or frames[index] == 7)
                assert info.get("terminal_observation", observations[index]) == pytest.approx(
                    state.obs.tolist(), abs=1e-4
                )
                if dones[index]:
                    assert (info["TimeLimit.truncated"], info["episode"]["r"]) == (not state.done, frames[index])
                    endings.add((index, info["TimeLimit.truncated"]))
                    firsts.append(observations[index])
                    frames[index] = 0
    assert endings == {(0, False), (1, True)}
    assert np.abs(firsts).max() <= 0.01
    assert len(np.unique(firsts, axis=0)) == len(firsts)
    envs.seed(0)
    assert np.array_equal(envs.reset(), firsts[:2])


def test_a_batch_of_pixels_ends_on_the_final_frame():
    envs, longer = (
        make_brax_vec_env(PENDULUM, 2, pixels=True, time_limit=limit, seed=0, backend="spring") for limit in (2, 9)
    )
    assert np.array_equal(envs.reset(), longer.reset())
    for _ in range(2):
        (firsts, _, _, infos), (finals, *_) = (batch.step(np.float32([[0.5], [-0.5]])) for batch in (envs, longer))
    assert np.array_equal([info["terminal_observation"] for info in infos], finals)
    assert not np.array_equal(finals[0], finals[1])
    assert np.array_equal(firsts, envs.get_images())
    assert not np.array_equal(firsts, finals)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("brax/hoper-v0", {}, "Did you mean 'brax/hopper-v0'"),
        (PENDULUM, dict(backend="sprung"), "Did you mean 'spring'"),
        ("brax/swimmer-v0", dict(backend="spring"), "Unsupported backend"),
        ("brax/fast-v0", dict(pixels=True), "needs render_mode='rgb_array'"),
        (PENDULUM, dict(frame_stack=2), "has no frame_stack"),
        ("Pendulum-v1", {}, "no Brax id"),
    ],
)
def test_bad_input_is_named(env_id, options, message):
    with pytest.raises(DreamerError, match=message):
        make_brax_vec_env(env_id, 2, **options)
