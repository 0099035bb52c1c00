"""All that programs may rely on. A line of public_names.txt may gain something, and may never lose anything."""

import inspect
import re
from pathlib import Path

import pytest

import sb3_dreamer
import sb3_dreamer.zoo
from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import PRESETS, SIZES
from sb3_dreamer.config.settings import ReplaySettings
from sb3_dreamer.zoo.cli import _COMMANDS

# Beside those that a class inherits from SB3 or Gymnasium.
METHODS = {
    "Dreamer": "learn learn_offline train predict predict_values encode imagine add_episodes save load "
    "set_parameters save_replay_buffer load_replay_buffer load_world_model relabel_rewards",
    "DreamerPolicy": "predict",
    "SequenceReplayBuffer": "add sample size reset",
}


def callables():
    for module in (sb3_dreamer, sb3_dreamer.zoo):
        for name in sorted(set(module.__all__) - {"DreamerError"}):
            yield f"{module.__name__}.{name}", getattr(module, name)
            for method in METHODS.get(name, "").split():
                yield f"{name}.{method}", getattr(getattr(module, name), method)


def parameters(function):
    return [each for name, each in inspect.signature(function).parameters.items() if name != "self" and name[0] != "_"]


def public_names():
    yield f"sb3_dreamer: {' '.join(sb3_dreamer.__all__)}"
    for name, function in callables():
        yield f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters(function)])}"
    tables = dict(presets=PRESETS, sizes=SIZES, policy_kwargs=Architecture.names())
    for name, keys in (tables | dict(replay_buffer_kwargs=ReplaySettings.names())).items():
        yield f"{name}: {' '.join(keys)}"
    sb3_dreamer.zoo.register()
    for name, command in _COMMANDS.items():
        yield f"sb3-dreamer {name}: {' '.join(sorted(command.parser()._option_string_actions))}"


def test_the_public_names_arguments_and_flags_are_the_promised_ones():
    assert list(public_names()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


@pytest.mark.parametrize(("name", "function"), list(callables()), ids=[name for name, _ in callables()])
def test_every_public_argument_is_described(name, function):
    defining = [each for each in getattr(function, "__mro__", ()) if "__init__" in vars(each)][:1]
    described = re.findall(r":param (\w+):", "".join(each.__doc__ or "" for each in (function, *defining)))
    named = [each.name for each in parameters(function) if each.kind != each.VAR_KEYWORD]
    assert [argument for argument in named if argument not in described] == []
