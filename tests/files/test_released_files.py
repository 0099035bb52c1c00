"""Files of each released format, which every later release must open. Never write them again.

``expected.json`` holds what the release that wrote them saw, with each tensor as a checksum and a norm. That was under
PyTorch 2.13. Where another PyTorch or processor rounds gradients differently, a file beside it holds what that release
gives there, and the nearest of these is the one to match.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_dreamer import Dreamer, DreamerPolicy
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.learning.optimizers import ParameterGroup
from tests.helpers import rows, same, weights
from tests.tasks import Echo

RELEASED = Path(__file__).parents[1] / "released"
KINDS = pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("format-*-kinds/*")), ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)


@pytest.fixture(autouse=True)
def _scrambled_presets(monkeypatch):
    """No preset may have a say in what a file means."""
    for preset in {id(each): each for each in PRESETS.values()}.values():
        for values in (preset.settings, preset.architecture, preset.replay):
            for name, value in list(values.items()):
                if isinstance(value, bool):
                    monkeypatch.setitem(values, name, not value)
                elif isinstance(value, int):
                    monkeypatch.setitem(values, name, value + 8)
                elif isinstance(value, float):
                    monkeypatch.setitem(values, name, value / 2 + 0.01)


def opened(folder):
    model = Dreamer.load(folder / "agent.zip", device="cpu")
    model.load_replay_buffer(folder / "replay.pkl", truncate_last_traj=False)
    return model, json.loads((folder / "expected.json").read_text())


def assert_checksums(tensors, expected, tolerance):
    assert tensors.keys() == expected.keys()
    for name, (checksum, norm) in expected.items():
        flat = torch.as_tensor(tensors[name]).detach().double().flatten()
        found = [flat @ torch.arange(1, len(flat) + 1).double().cos(), flat.norm()]
        assert found == pytest.approx([checksum, norm], abs=tolerance * norm + tolerance / 100), name


def by_policy_name(model, flats):
    names = {weight: name for name, weight in model.policy.named_parameters()}
    return {
        names[weight]: piece
        for group, flat in flats.items()
        for weight, piece in zip(group.weights, group.by_weight(flat), strict=True)
    }


def test_the_first_released_agent_and_its_replay_open_whole_and_go_on_training():
    folder = RELEASED / "format-1"
    expected = json.loads((folder / "expected.json").read_text())
    model = Dreamer.load(folder / "agent.zip", Echo(), device="cpu")
    model.load_replay_buffer(folder / "replay.pkl")
    _, state = model.predict(np.ones(4), deterministic=True)
    assert model.predict(np.ones(4), state, deterministic=True)[0].tolist() == pytest.approx(
        expected["action"], rel=1e-4
    )
    assert model.saturation_coef == 0  # it trained before that setting existed, whatever the recipe says now
    assert rows(model)["reward"].tolist() == expected["rewards"]
    assert model.learn(8, reset_num_timesteps=False).optimizers.applied == expected["updates"] + 2


@KINDS
def test_weights_moments_counters_settings_and_rows_are_the_saved_ones(folder):
    model, expected = opened(folder)
    agent, groups = model.policy.actor_critic, model.optimizers.groups.values()
    assert_checksums(dict(model.policy.named_parameters()), expected["weights"], 1e-12)
    for moment in ("momentum", "variance"):
        assert_checksums(by_policy_name(model, {g: getattr(g, moment) for g in groups}), expected[moment], 1e-12)
    assert_checksums({name: rows(model)[name].astype(float) for name in expected["rows"]}, expected["rows"], 1e-12)
    counters = model.num_timesteps, model._n_updates, model.optimizers.applied, agent.critic_updates
    assert list(counters) == list(expected["counters"].values())
    assert agent.return_range.tolist() == expected["return_range"]
    assert model.policy_kwargs.items() >= expected["policy_kwargs"].items()
    assert {name: getattr(model, name) for name in expected["settings"]} == expected["settings"]

    space = model.observation_space
    ones = {k: np.ones(s.shape, s.dtype) for k, s in space.items()} if isinstance(space, spaces.Dict) else None
    ones = ones or np.ones(space.shape, space.dtype)
    action, state = model.predict(ones, model.predict(ones, deterministic=True)[1], deterministic=True)
    np.testing.assert_allclose(action, expected["action"], atol=1e-5)
    np.testing.assert_allclose(state[0], expected["recurrent"], atol=1e-5)


@KINDS
def test_the_next_update_has_the_losses_and_gradients_that_it_had_in_that_release(folder, monkeypatch):
    model, expected = opened(folder)
    learner, gradients, take = model._trainer.learner, {}, ParameterGroup.take_gradient
    monkeypatch.setattr(ParameterGroup, "take_gradient", lambda group: gradients.setdefault(group, take(group)).clone())
    draw = learner.draw_noise

    def as_in_format_1(*arguments):
        noise = draw(*arguments)
        return noise | {"explorer": noise["behavior"]} if "explorer" in noise else noise

    monkeypatch.setattr(learner, "draw_noise", as_in_format_1)
    model.train(1)
    update = expected["next_update"]
    assert model.logger.name_to_value == pytest.approx(update["log"], rel=1e-5, abs=1e-7)
    found = by_policy_name(model, gradients)
    released = [update["gradients"], *(json.loads(file.read_text()) for file in folder.glob("gradients-*.json"))]

    def distance(checksums):
        return max(abs(found[name].double().norm() - norm) / (norm + 0.01) for name, (_, norm) in checksums.items())

    assert_checksums(found, min(released, key=distance), 1e-5)
    assert_checksums(dict(model.policy.named_parameters()), update["weights"], 1e-4)
    assert model.policy.actor_critic.return_range.tolist() == pytest.approx(update["return_range"], rel=1e-5)


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/*/policy.pth")), ids=lambda file: file.parents[1].name)
def test_a_policy_alone_is_its_agents(file):
    policy, (model, _) = DreamerPolicy.load(file, "cpu"), opened(file.parent)
    assert policy.architecture == model.policy.architecture
    assert same(policy.state_dict(), weights(model))


@KINDS
def test_set_parameters_reads_it_too(folder):
    model, _ = opened(folder)
    expected = {name: value.clone() for name, value in model.optimizers.state_dict().items()}
    model.train(1)
    model.set_parameters(folder / "agent.zip")
    assert same(model.optimizers.state_dict(), expected)
