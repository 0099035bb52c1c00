"""Files of each released format, which every later release must open. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_dreamer import Dreamer
from tests.helpers import rows
from tests.tasks import Echo

FOLDERS = [Path(__file__).parents[1] / "released" / "format-1"]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_agent_and_its_replay_open_whole_and_go_on_training(folder):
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
