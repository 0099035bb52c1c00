"""The published presets against values that TorchRL and SheepRL gave. `python -m benchmarks.agreement` makes those."""

import pytest

from benchmarks.agreement import ours
from benchmarks.agreement.cases import CASES

BY_NAME = {case.name: case for case in CASES}


def differences(agent, case):
    theirs = ours.kept(case)
    return ours.differences(ours.projected(ours.losses_and_gradients(agent, case, theirs)), theirs)


@pytest.mark.parametrize("case", CASES, ids=BY_NAME)
def test_a_preset_gives_the_losses_and_gradients_of_its_peer(case):
    found = differences(agent := ours.make_agent(case), case)
    assert {name: size for name, size in found.items() if size > ours.TOLERANCE} == {}

    trained = {name for name, weight in agent.policy.named_parameters() if weight.requires_grad}
    left_out = {name for name in trained if f"gradient/{name}" not in found}
    assert left_out == {name for name in trained if case.peer == "torchrl" and "continue_head" in name}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("v1-torchrl-continuous", dict(gae_lambda=0.94)),
        ("v1-sheeprl-continuous", dict(value_convention="arrival")),
        ("v1-sheeprl-continuous", dict(free_nats_per_step=True)),
        ("v1-sheeprl-discrete", dict(free_nats=2.9)),
        ("v2-sheeprl-continuous", dict(kl_prior_coef=0.2, kl_posterior_coef=0.8)),
        ("v2-sheeprl-continuous", dict(free_nats_per_step=True)),
        ("v2-sheeprl-continuous", dict(ent_coef=0)),
        ("v2-sheeprl-discrete", dict(free_nats=0.9)),
        ("v2-sheeprl-discrete", dict(slow_critic="none")),
        ("v3-sheeprl-continuous", dict(free_nats_per_step=False)),
        ("v3-sheeprl-continuous", dict(scale_returns=False)),
        ("v3-sheeprl-discrete", dict(ent_coef=0)),
        ("v3-sheeprl-discrete", dict(discount_in_continue=False)),
        ("v3-sheeprl-discrete", dict(replay_critic_coef=0.29)),
    ],
    ids=str,
)
def test_a_wrong_setting_shows(name, change):
    case = BY_NAME[name]
    assert max(differences(ours.make_agent(case, **change), case).values()) > ours.TOLERANCE
