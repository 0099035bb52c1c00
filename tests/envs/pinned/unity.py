"""The real ``UnityEnvironment``, talking to the package's mock communicator. No player runs and no port is opened."""

import io
import os
import struct

import numpy as np
import pytest
from gymnasium import spaces
from mlagents_envs import environment
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.mock_communicator import MockCommunicator
from PIL import Image

from sb3_dreamer import DreamerError, make_env
from tests.envs.helpers import (
    assert_passes_the_env_checker,
    assert_seed_decides_the_episode,
    assert_trains_saves_loads_and_predicts,
    episode,
)
from tests.zoo.commands import TINY, run

PICTURE = np.arange(30 * 40 * 3).reshape(30, 40, 3).astype(np.uint8)


class Scene(MockCommunicator):
    """Gives the mock's constant replies a clock. Agent 0 observes (seed, tick, 0), and its episodes last 6 ticks."""

    def __init__(self, interrupted=False, period=1, hybrid=False, **kwargs):
        super().__init__(**kwargs)
        self.interrupted, self.period, self.hybrid = interrupted, period, hybrid
        self.tick, self.received = 0, []

    def initialize(self, inputs, poll_callback=None):
        self.seed = inputs.rl_initialization_input.seed
        output = super().initialize(inputs)
        if self.hybrid:
            output.rl_initialization_output.brain_parameters[0].action_spec.num_continuous_actions = 1
        return output

    def exchange(self, inputs, poll_callback=None):
        self.received.append(inputs.rl_input)
        self.tick = 0 if inputs.rl_input.command == RESET else self.tick + 1
        output = super().exchange(inputs)
        agents = output.rl_output.agentInfos[self.brain_name].value
        for agent in agents:
            for camera in agent.observations[:-1]:
                Image.fromarray(PICTURE).save(file := io.BytesIO(), "png")
                camera.compressed_data = file.getvalue()
        agents[0].observations[-1].float_data.data[:] = self.seed % 1000, self.tick, 0
        if self.tick == 6:
            agents.add().CopyFrom(agents[0])
            agents[-1].done, agents[-1].max_step_reached, agents[-1].reward = True, self.interrupted, 5
            agents[0].observations[-1].float_data.data[1] = 0
        elif self.tick % self.period:
            del agents[0]
        return output


@pytest.fixture
def unity(tmp_path, monkeypatch):
    """Give a maker of envs whose "player" is a script that notes its process id and arguments."""
    build = tmp_path / "my game.x86_64"
    build.write_text('#!/bin/sh\necho $$ "$@" >> "$0.log"\n')
    build.chmod(0o755)

    def make(scene=None, **options):
        def connect(*_):
            make.scenes.append(Scene(**scene or {}))
            return make.scenes[-1]

        monkeypatch.setattr(UnityEnvironment, "_get_communicator", staticmethod(connect))
        make.envs.append(make_env("Unity-v0", **{"file_name": build, **options}))
        return make.envs[-1]

    make.scenes, make.envs, make.log = [], [], tmp_path / "my game.x86_64.log"
    yield make
    for env in make.envs:
        env.close()
    for line in make.log.read_text().splitlines() if make.log.exists() else []:
        assert not os.path.exists(f"/proc/{line.split()[0]}")


@pytest.mark.parametrize("scene", [{}, dict(discrete_action=True), dict(visual_inputs=1)], ids=str)
def test_a_scene_passes_the_checker_repeats_and_trains(unity, scene, tmp_path):
    env = unity(scene)
    assert_passes_the_env_checker(env.unwrapped)
    assert_seed_decides_the_episode(env)
    assert_trains_saves_loads_and_predicts(env, tmp_path)


@pytest.mark.parametrize("interrupted", [False, True])
def test_an_interrupted_episode_is_truncated_and_any_other_terminated(unity, interrupted):
    steps = episode(unity(dict(interrupted=interrupted, period=2)), 0)[1:]
    assert [(step[0][1], *step[1:]) for step in steps] == [
        (2, 1, False, False),
        (4, 1, False, False),
        (6, 5, not interrupted, interrupted),
    ]


@pytest.mark.parametrize(
    ("discrete", "space", "action"),
    [(False, spaces.Box(-1, 1, (2,)), [0.5, -1]), (True, spaces.MultiDiscrete([3, 2]), [2, 1])],
)
def test_the_first_agent_gets_the_action_and_the_others_zero(unity, discrete, space, action):
    env = unity(dict(discrete_action=discrete), seed=0)
    assert env.action_space == space
    env.step(action)
    sent = unity.scenes[-1].received[-1].agent_actions["RealFakeBrain"].value
    assert [[*agent.continuous_actions, *agent.discrete_actions] for agent in sent] == [action, [0, 0]]


def test_a_camera_gives_bytes_beside_the_vector_or_alone(unity):
    observation, _ = unity(dict(visual_inputs=1)).reset(seed=7)
    np.testing.assert_equal(observation, {"0": PICTURE, "1": [7, 0, 0]})
    assert np.array_equal(unity(dict(visual_inputs=1), pixels=True, image_size=(30, 40)).reset()[0], PICTURE)


def test_a_camera_with_its_channels_first_gives_the_same_picture(unity, monkeypatch):
    def transposed_specs(*arguments):
        spec = read_specs(*arguments)
        camera, vector = spec.observation_specs
        specs.append(spec)
        return spec._replace(observation_specs=[camera._replace(shape=(3, 30, 40)), vector])

    def transposed_steps(agents, _):
        results = read_steps(agents, specs[-1])
        for steps in results:
            steps.obs[0] = steps.obs[0].transpose(0, 3, 1, 2)
        return results

    # As mlagents_envs 1.0 reads what Release 21 sends.
    read_specs, read_steps, specs = environment.behavior_spec_from_proto, environment.steps_from_proto, []
    monkeypatch.setattr(environment, "behavior_spec_from_proto", transposed_specs)
    monkeypatch.setattr(environment, "steps_from_proto", transposed_steps)
    assert np.array_equal(unity(dict(visual_inputs=1)).reset()[0]["0"], PICTURE.transpose(2, 0, 1))
    assert np.array_equal(unity(dict(visual_inputs=1), pixels=True, image_size=(30, 40)).reset()[0], PICTURE)


def test_launch_settings_reach_the_one_player_that_is_started(unity):
    settings = dict(worker_id=3, base_port=6000, no_graphics=True, time_scale=7.5, quality_level=4)
    unity(behavior_name="RealFakeBrain", seed=11, **settings).close()
    (scene,) = unity.scenes
    assert unity.log.read_text().split()[1:] == ["-nographics", "-batchmode", "--mlagents-port", "6003"]
    assert struct.pack("<ii", 1, 4) in scene.received[0].side_channel
    assert struct.pack("<if", 2, 7.5) in scene.received[0].side_channel
    assert (scene.seed, scene.has_been_closed) == (11, True)


def test_envs_that_are_open_together_get_ports_of_their_own(unity):
    first, second = unity(), unity()
    first.close()
    unity().close()
    second.close()
    assert sorted(line.split()[-1] for line in unity.log.read_text().splitlines()) == ["5005", "5005", "5006"]


def test_the_command_line_trains_and_evaluates_a_build(unity, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unity().close()  # puts the mock in place
    run(f"train --env Unity-v0 --env-kwargs 'file_name:my game' -n 30 --eval-freq 30 --eval-episodes 1 {TINY}")
    assert list(tmp_path.rglob("best_model.zip"))
    assert all(scene.has_been_closed for scene in unity.scenes)


def test_a_running_base_env_is_adapted_with_the_mock_unchanged(monkeypatch, tmp_path):
    monkeypatch.setattr(UnityEnvironment, "_get_communicator", staticmethod(lambda *_: MockCommunicator()))
    with make_env("Unity-v0", base_env=UnityEnvironment(), time_limit=5) as env:
        assert list(env.reset()[0]) == [1, 2, 3]
        assert_trains_saves_loads_and_predicts(env, tmp_path)


@pytest.mark.parametrize(
    ("scene", "options", "message"),
    [
        ({}, dict(file_name="no such game"), "no Unity build at 'no such game'"),
        ({}, dict(behavior_name="RealFakeBrian"), "Did you mean 'RealFakeBrain'"),
        ({}, dict(pixels=True), "needs render_mode='rgb_array'"),
        ({}, dict(time_scale=0), "time_scale must be"),
        ({}, dict(file_name=None, worker_id=1), "Editor is worker 0"),
        ({}, dict(base_env="game"), "must be a running"),
        (dict(visual_inputs=1), dict(no_graphics=True), "leave blank"),
        (dict(discrete_action=True, hybrid=True), {}, "all continuous or all discrete"),
    ],
)
def test_bad_input_is_named_and_leaves_no_player(unity, scene, options, message):
    with pytest.raises(DreamerError, match=message):
        unity(scene, **options)
    assert all(scene.has_been_closed for scene in unity.scenes)
