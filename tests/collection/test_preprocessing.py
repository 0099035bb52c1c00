"""An agent keeps what lay between it and its simulator."""

import io
import json
import warnings

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_dreamer import Dreamer, DreamerError, export_onnx, make_env
from tests.envs.helpers import Painter
from tests.helpers import perturb, tiny
from tests.test_export import SHALLOW

ID = "Pendulum-v1"


def saved(model):
    model.save(file := io.BytesIO())
    return file


def play(env, steps=4):
    env.seed(1)
    return [env.reset(), *(env.step(np.full((1, 1), 0.5, np.float32))[:3] for _ in range(steps))]


def normalized(env):
    return VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.5, gamma=0.9)


@pytest.mark.parametrize(
    ("env_id", "make"),
    [
        (ID, lambda: make_env(ID, action_repeat=3, rescale_action=True, reward_scale=0.1, time_limit=7)),
        (ID, lambda: make_env(ID, normalize_steps=50, frame_stack=2)),
        (ID, lambda: make_env(make_env(ID, action_repeat=2), action_repeat=3, frame_stack=2)),
        (ID, lambda: gym.wrappers.RepeatAction(gym.make(ID), 4)),
        (ID, lambda: make_env(ID, pixels=True, image_size=(20, 16), center_crop=12, grayscale=True, keep_state=True)),
        (ID, lambda: normalized(make_env(ID, normalize_steps=50))),
        (ID, lambda: VecNormalize(VecFrameStack(DummyVecEnv([lambda: make_env(ID)]), 3))),
        ("dm_control/cartpole-swingup-v0", lambda: make_env("dm_control/cartpole-swingup-v0", action_repeat=1)),
        ("dm_control/cartpole-swingup-v0", lambda: normalized(make_env("dm_control/cartpole-swingup-v0"))),
    ],
)
def test_an_id_is_built_as_the_training_env_was(env_id, make):
    model = tiny(env=make(), train_ratio=0).learn(12)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The agent was trained with")
        loaded = Dreamer.load(saved(Dreamer.load(saved(model), env_id)), env_id)
        (later := Dreamer.load(saved(model))).set_env(env_id)
    for agent in (model, loaded, later):
        agent.env.training = False
    expected = play(model.env)
    for agent in (loaded, later):
        np.testing.assert_equal(play(agent.env), expected)


@pytest.mark.parametrize(
    ("env", "difference"),
    [
        (lambda: make_env(ID, action_repeat=2), "an action repeat of 2, and this env has 1"),
        (lambda: normalized(make_env(ID)), "VecNormalize, and this env has none"),
    ],
)
def test_an_env_object_that_differs_unseen_is_pointed_out(env, difference):
    file = saved(tiny(env=env()))
    with pytest.warns(UserWarning, match=difference):
        Dreamer.load(file, gym.make(ID))


def test_an_id_is_refused_where_the_statistics_could_not_be_kept():
    with pytest.warns(UserWarning, match="outside VecNormalize"):
        model = tiny(env=VecFrameStack(normalized(make_env(ID)), 2))
    for use in (model.set_env, lambda env: Dreamer.load(saved(model), env)):
        with pytest.raises(DreamerError, match="VecNormalize that it could not keep"):
            use(ID)


def test_keywords_for_the_env_itself_are_not_saved():
    assert b"9.87654" not in saved(tiny(env=make_env(ID, g=9.87654))).getvalue()


def test_a_graph_from_a_bare_file_takes_raw_observations_and_records_the_repeat(tmp_path):
    options = dict(action_repeat=2, frame_stack=2)
    model = tiny(env=normalized(make_env(ID, normalize_steps=50, **options)), train_ratio=0, policy_kwargs=SHALLOW)
    perturb(model.learn(30).policy, 0.2)
    export_onnx(Dreamer.load(saved(model)), tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    facts = session.get_modelmeta().custom_metadata_map
    assert (facts["action_repeat"], json.loads(facts["make_env_options"])["frame_stack"]) == ("2", 2)

    model.env.training = False
    raw, seen = play(DummyVecEnv([lambda: make_env(ID, **options)]))[-1][0], play(model.env)[-1][0]
    state = np.zeros((1, session.get_inputs()[-2].shape[1]), np.float32)
    action, _ = session.run(None, dict(observation=raw, state=state, episode_start=np.ones(1, bool)))
    assert action == pytest.approx(model.predict(seen, deterministic=True)[0], abs=1e-4)
    assert action != pytest.approx(model.predict(raw, deterministic=True)[0], abs=1e-3)


def test_a_pixel_preset_gets_pixels_from_an_id_and_refuses_an_env_without():
    assert tiny("dmc-vision", "TestPainter-v0").observation_space.shape == (3, 64, 64)
    with pytest.raises(DreamerError, match="shows no picture"):
        tiny("dmc-vision", Painter())
