import numpy as np
import pytest

from sb3_dreamer import DreamerError, make_env
from tests.envs.helpers import (
    assert_passes_the_env_checker,
    assert_seed_decides_the_episode,
    assert_trains_saves_loads_and_predicts,
)

SLIDER = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <light pos="0 0 3"/>
    <camera name="above" pos="0 0 3"/>
    <camera name="away" pos="0 0 -3"/>
    <body name="puck">
      <joint name="x" type="slide" axis="1 0 0"/>
      <geom size="0.2" mass="1" rgba="1 0 0 1"/>
    </body>
  </worldbody>
  <actuator><motor name="push" joint="x" ctrlrange="-2 2"/></actuator>
</mujoco>
"""


def position(model, data):
    return data.body("puck").xpos[0]


def slider(**changes):
    return make_env("MJCF-v0", **{"model": SLIDER, "reward": position, **changes})


@pytest.mark.usefixtures("opengl")
@pytest.mark.parametrize("options", [{}, dict(pixels=True, keep_state=True)])
def test_a_model_passes_the_checker_repeats_and_trains(options, tmp_path):
    with slider(**options) as env:
        assert_passes_the_env_checker(env.unwrapped)
        assert_seed_decides_the_episode(env)
        assert_trains_saves_loads_and_predicts(env, tmp_path)


def test_the_users_functions_see_the_state_after_the_step():
    def at_rest(model, data, rng):
        data.qpos[0] = -1

    env = slider(substeps=10, initialize=at_rest, terminated=lambda model, data: data.qvel[0] > 0.5, seed=0)
    assert (env.action_space.high, env.metadata["render_fps"]) == (2, 10)
    steps = [env.step([2.0]) for _ in range(3)]
    assert [step[0][1] for step in steps] == pytest.approx([0.2, 0.4, 0.6])
    assert [step[1] for step in steps] == pytest.approx([step[0][0] for step in steps])
    assert [step[2] for step in steps] == [False, False, True]
    assert list(env.reset()[0]) == [-1, 0]


def test_a_file_and_functions_can_be_named_as_in_yaml(tmp_path):
    path = tmp_path / "my robot's $model <é>.xml"
    path.write_text(SLIDER)
    env = slider(model=str(path), reward=f"{__name__}:position", observe=f"{__name__}:position", seed=0)
    observation, reward, *_ = env.step([1.0])
    assert list(observation) == pytest.approx([reward])


@pytest.mark.usefixtures("opengl")
def test_pixels_follow_the_body_from_the_chosen_camera():
    env = slider(pixels=True, image_size=(32, 48), substeps=100, seed=0)
    columns = [np.nonzero(frame[..., 0] > 50)[1].mean() for frame in (env.reset()[0], env.step([2.0])[0])]
    assert columns == pytest.approx([23.5, 23.5 + 16 / 3 / np.tan(np.pi / 8)], abs=1)
    assert not slider(pixels=True, camera="away").reset()[0].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model=SLIDER[:-12]), "cannot load the MJCF text"),
        (dict(model=SLIDER.replace('joint="x"', 'joint="y"')), "cannot load the MJCF text.*'y'"),
        (dict(model="robot.xml"), "no MJCF file 'robot.xml'"),
        (dict(model=3), "model must be a path"),
        (dict(model="<mujoco/>"), "Add an <actuator>"),
        (dict(model=SLIDER.replace('ctrlrange="-2 2"', "")), r"\['push'\] have no bounds"),
        (dict(reward=1.0), "reward must be a function"),
        (dict(reward="no_such_module:reward"), "no 'module:function'"),
        (dict(reward=lambda model, data: data.qpos), "one finite number"),
        (dict(camera="abvoe"), "Did you mean 'above'"),
        (dict(camera=2), "The model has 2"),
        (dict(substeps=0), "substeps must be"),
        (dict(model=SLIDER.replace("<motor", '<motor gear="1e30"')), "diverged"),
    ],
)
def test_bad_input_is_named(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file
    with pytest.raises(DreamerError, match=message):
        slider(seed=0, **changes).step([1.0])


def test_a_broken_file_and_a_missing_reward_are_named(tmp_path):
    (tmp_path / "robot.xml").write_text("<mujoco><worldbody>")
    with pytest.raises(DreamerError, match=r"cannot load '.*robot\.xml'"):
        slider(model=tmp_path / "robot.xml")
    with pytest.raises(DreamerError, match="needs reward"):
        make_env("MJCF-v0", model=SLIDER)
