import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_dreamer import Dreamer, DreamerError, export_onnx
from sb3_dreamer.export import _ActingStep
from tests.helpers import perturb, same, tiny, weights
from tests.tasks import AnySpaces, Echo

SHALLOW = dict(encoder_layers=1, actor_layers=1)  # an export's time goes by the number of operations
WITHOUT_TORCH = """
import sys
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("agent.onnx")
state, actions = np.zeros((1, session.get_inputs()[-2].shape[1]), np.float32), []
for step, image in enumerate(np.load("images.npy")):
    action, state = session.run(None, dict(observation=image, state=state, episode_start=np.array([step == 20])))
    actions.append(action)
assert not {"torch", "sb3_dreamer"} & set(sys.modules)
np.save("actions.npy", actions)
"""


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def agent(preset, env, **architecture):
    model = tiny(preset, env, policy_kwargs=SHALLOW | architecture)
    perturb(model.policy, 0.2)
    # Centre the actor's output, or one discrete action could win everywhere.
    space, outputs, last = copy.deepcopy(model.observation_space), [], model.policy.actor_critic.actor[-1]
    space.seed(0)
    with last.register_forward_hook(lambda *arguments: outputs.append(arguments[-1])):
        model.policy.predict(draw(space, 20), deterministic=True)
    last.bias.data -= outputs[0].mean(0)
    return model


def draw(space, count):
    samples = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([sample[key] for sample in samples]) for key in space}
    return np.array(samples)


def assert_matches_predict(path, model, space, normalize=lambda observation: observation):
    """Run the file and ``predict`` side by side for 50 steps, each on its own state, with resets on the way."""
    session = onnxruntime.InferenceSession(path)
    space.seed(0)
    for count in (1, 5):
        state, their_state, actions = np.zeros((count, session.get_inputs()[-2].shape[1]), np.float32), None, []
        for step in range(50):
            observation, starts = draw(space, count), np.arange(count) == step - 20
            entries = observation if isinstance(observation, dict) else {}
            feed = {f"observation.{key}": value for key, value in entries.items()} or {"observation": observation}
            action, state = session.run(["action", "next_state"], feed | {"state": state, "episode_start": starts})
            expected, their_state = model.predict(normalize(observation), their_state, starts, deterministic=True)
            np.testing.assert_allclose(action, expected, rtol=0, atol=1e-4, strict=True)
            np.testing.assert_allclose(state, np.concatenate(their_state, -1), rtol=0, atol=1e-4)
            actions.append(action)
    assert len(np.unique(np.concatenate(actions), axis=0)) > 1


def test_an_image_agent_with_no_env_runs_without_pytorch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    space = image(12, 15, 3)
    agent("dreamer-v1", AnySpaces(space, spaces.Discrete(4, start=-1))).save("saved")
    model = Dreamer.load("saved")
    export_onnx(model, "agent")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["agent.onnx", "saved.zip"]
    onnx.checker.check_model("agent.onnx", full_check=True)
    assert b"rssm.py" not in Path("agent.onnx").read_bytes()
    assert_matches_predict("agent.onnx", model, space)

    np.save("images.npy", images := draw(space, 50)[:, None])
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True, timeout=120)
    state = None
    for step, action in zip(range(50), np.load("actions.npy"), strict=True):
        expected, state = model.predict(images[step], state, np.array([step == 20]), deterministic=True)
        assert action == expected


def test_a_dict_under_vec_normalize_is_taken_as_the_env_gives_it(tmp_path, monkeypatch):
    entries = {
        "state": spaces.Box(1e6, 1e6 + 1, (2, 2), np.float64),  # float32 could not normalise this
        "a/b ü": spaces.Box(-3, 3, (), np.float32),
        "camera": image(9, 12, 3),
        "depth": image(9, 12),
        "switch": spaces.Discrete(3, start=2),
        "lamps": spaces.MultiBinary(2),
    }
    space, actions = spaces.Dict(entries), spaces.MultiDiscrete([2, 4], start=[5, -1])
    env = VecNormalize(DummyVecEnv([lambda: AnySpaces(space, actions)]), norm_obs_keys=["state"], clip_obs=1.2)
    env.obs_rms["state"].mean[:], env.obs_rms["state"].var[:] = 1e6 + 0.5, 0.1
    model = agent("dreamer-v3", env)
    before = weights(model), torch.get_rng_state()
    export_onnx(model, tmp_path / "agent.onnx")
    assert same(weights(model), before[0])
    assert torch.equal(torch.get_rng_state(), before[1])
    assert_matches_predict(tmp_path / "agent.onnx", model, space, env.normalize_obs)


@pytest.mark.parametrize(
    ("preset", "space", "actions", "architecture"),
    [
        (
            "dreamer-v2",
            image(2, 8, 8),
            spaces.Box(np.float32([[0], [-9]]), np.float32([[3], [1]])),
            {"conv": "strided"},
        ),
        ("dreamer-v1", spaces.Box(-5, 5, (3,)), spaces.Box(-3, 40, (2,), np.int32), {}),
        pytest.param("dreamer-v1", spaces.MultiDiscrete([3, 5]), spaces.MultiBinary(3), {}, marks=pytest.mark.slow),
    ],
    ids=["channels first, truncated Gaussian", "whole numbers, tanh Gaussian", "MultiBinary"],
)
def test_other_spaces_and_networks_match_predict(preset, space, actions, architecture, tmp_path):
    model = agent(preset, AnySpaces(space, actions), **architecture)
    export_onnx(model, tmp_path / "agent.onnx")
    assert_matches_predict(tmp_path / "agent.onnx", model, space)


def test_normalisation_under_another_wrapper_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="outside VecNormalize"):
        model = agent("MlpPolicy", VecFrameStack(VecNormalize(DummyVecEnv([Echo])), 2)).learn(5)
    with pytest.warns(UserWarning, match="neither is in the exported graph"):
        step = _ActingStep(model.policy, model.env, model._preprocessing)
    _, state, starts = step.example()
    action, _ = step([seen := torch.randn(2, 8)], state, starts)
    assert action.detach().numpy() == pytest.approx(model.predict(seen.numpy(), deterministic=True)[0], abs=1e-6)


def test_a_failed_export_leaves_the_earlier_file(tmp_path, monkeypatch):
    (path := tmp_path / "agent.onnx").write_bytes(b"earlier")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(DreamerError, match="takes a Dreamer, not a str"):
        export_onnx("agent.zip", path)
    monkeypatch.setattr(_ActingStep, "example", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_onnx(model := tiny(), path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(DreamerError, match=r"sb3_dreamer\[onnx\]"):
        export_onnx(model, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
