"""The reward head that measures distances."""

import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

from tests.helpers import with_batch
from tests.tasks import AnySpaces


def test_weights_shrink_to_exactly_zero_and_those_of_the_sensors_most_slowly():
    learner = with_batch(env=AnySpaces(Box(-1, 1, (2,)), Box(-1, 1, (2,))))[0]
    model = learner.policy.world_model
    first, sensors = model.reward_head.mlp[0].weight, slice(model.rssm.recurrent_size, model.rssm.recurrent_size + 2)
    first.data[:3] = torch.tensor([[0.5], [-0.5], [0.005]])
    expected = torch.tensor([[0.47], [-0.47], [0]]).repeat(1, first.shape[1])
    expected[:2, sensors] = expected[:2, -2:] = torch.tensor([[0.49], [-0.49]])
    learner.optimizers.set_learning_rates({"world_model": 0.1})
    for _ in ("trained", "frozen"):
        learner.optimizers.minimize(0 * model.continue_head[0].weight.sum(), learner.settings.optimizer)
        assert_close(first[:3], expected)
        first.requires_grad_(False)


def test_a_distance_between_sensors_is_learned_from_few_goals():
    def error_on_new_goals(distances):
        env, networks = AnySpaces(Box(-1, 1, (6,)), Box(-1, 1, (1,))), dict(reward_distances=distances, width=64)
        learner = with_batch(env=env, policy_kwargs=networks)[0]
        model, generator = learner.policy.world_model, torch.Generator().manual_seed(0)

        def errors(goals):
            features = torch.zeros(len(goals), model.rssm.feature_size)
            places, start = torch.randn(goals.shape, generator=generator), model.rssm.recurrent_size
            features[:, start : start + 6] = torch.cat([places, goals], -1)
            usual = model._reward_output(features)[:, 0]
            return (usual - (places - goals).norm(dim=-1) + 2).square().mean()

        few = torch.randn(12, 3, generator=generator).repeat(10, 1)
        learner.optimizers.set_learning_rates({"world_model": 1e-3})
        for _ in range(300):
            learner.optimizers.minimize(errors(few), learner.settings.optimizer)
        return errors(torch.randn(2000, 3, generator=generator))

    assert error_on_new_goals(True) < error_on_new_goals(False) / 2
