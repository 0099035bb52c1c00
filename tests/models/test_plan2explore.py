import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from benchmarks.exploration import cells_visited
from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.config.settings import ExplorationSettings
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.actor_critic import Rollout
from tests.helpers import perturb, rows, same, tiny, weights, with_batch
from tests.tasks import AnySpaces, Echo

EXPLORING = dict(exploration="plan2explore")


def two_linear_members(explorer):
    """Have one member predict 0 in every variable, and the other twice the action."""
    (weight,) = explorer.ensemble.weights
    with torch.no_grad():
        weight.zero_()[1, -1] = 2


def test_the_reward_is_the_spread_about_the_step_that_led_to_a_state():
    explorer = tiny(policy_kwargs=dict(ensemble_size=2, ensemble_layers=0), **EXPLORING).policy.explorer
    two_linear_members(explorer)
    rollout = Rollout(torch.randn(3, 1, 45), None, torch.tensor([[[0.5]], [[-0.25]]]), None, None)
    reward = explorer.reward(rollout, torch.tensor([[1.0], [2.0], [3.0]]), ExplorationSettings(2, 10))
    assert_close(reward, torch.tensor([[10.0], [20 + 2 * 0.5], [30 + 2 * 0.25]]))  # the std of 0 and 2a is |a|


@pytest.mark.parametrize(("target", "variables"), [("stochastic", 4), ("recurrent", 41)])
def test_the_ensemble_pairs_a_state_with_the_next_rows_action_and_skips_resets(target, variables):
    ensemble = dict(ensemble_size=2, ensemble_layers=0, ensemble_target=target)
    learner, batch, _ = with_batch(policy_kwargs=ensemble, **EXPLORING)
    two_linear_members(learner.policy.explorer)
    values = torch.tensor([9.0, 3.0, 7.0]).view(3, 1, 1).expand(3, 1, variables)
    states = State(torch.zeros(3, 1, 41), torch.zeros(3, 1, 4))._replace(**{target: values})
    batch = batch._replace(
        action=torch.tensor([5.0, 1.0, 0.0]).view(3, 1, 1), is_first=torch.tensor([[False], [False], [True]])
    )
    expected = variables * ((0 - 3) ** 2 + (2 - 3) ** 2) / 2 / 2  # two members, and one of two pairs
    assert learner.policy.explorer.ensemble_errors(states, batch).mean().item() == expected


@pytest.mark.parametrize("action_space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(3)], ids=["box", "discrete"])
def test_each_loss_reaches_only_its_own_part(action_space):
    env = AnySpaces(spaces.Box(-1, 1, (2,)), action_space)
    learner, batch, _ = with_batch(env=env, ent_coef=0, **EXPLORING)
    perturb(learner.policy)
    metrics = learner.evaluate(batch, learner.draw_noise(batch, None, explores=True)).metrics
    for part in ("ensemble", "explorer_actor", "explorer_critic", "actor", "critic"):
        learner.policy.zero_grad()
        metrics[f"{part}_loss"].backward(retain_graph=True)
        assert [name for name, each in learner.optimizers.groups.items() if each.take_gradient().any()] == [part]


def test_the_explorer_collects_for_its_steps_and_the_task_actor_predicts():
    model = tiny(env=Echo(discrete=True), exploration_steps=30, learning_starts=0, train_ratio=0, **EXPLORING)
    with torch.no_grad():
        model.policy.explorer.actor_critic.actor[-1].bias[0] = model.policy.actor_critic.actor[-1].bias[2] = 100
    assert model.predict(np.zeros(4), deterministic=True)[0] == 3
    stored = rows(model.learn(60))
    taken = stored["reward"][~stored["is_first"]]  # Echo pays its action, and the actors have 1% of uniform noise
    assert (taken[:30] == 1).sum() >= 28
    assert (taken[30:] == 3).sum() >= 28


def test_the_explorer_is_no_longer_trained_once_its_steps_are_over():
    model = tiny(exploration_steps=20, **EXPLORING).learn(40)
    assert (model.policy.explorer.actor_critic.critic_updates, model._n_updates) == (2, 7)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    model = tiny(exploration_steps=40, **EXPLORING).learn(24)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    resumed = Dreamer.load(tmp_path / "agent", model.env, force_reset=False)
    resumed.load_replay_buffer(tmp_path / "replay")
    resumed.learn(24, reset_num_timesteps=False)
    assert same(weights(resumed), weights(tiny(exploration_steps=40, **EXPLORING).learn(48)))


def test_settings_that_cannot_take_effect_are_refused():
    with pytest.raises(DreamerError, match="needs exploration='plan2explore'"):
        tiny(exploration_steps=100)


@pytest.mark.parametrize("seed", range(3))
def test_it_covers_clearly_more_of_a_maze_with_no_reward_than_random_actions(seed):
    assert cells_visited(seed, **EXPLORING) >= 1.5 * cells_visited(seed, learning_starts=10_000)
