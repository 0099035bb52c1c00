import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.replay.journal import Journal
from tests.features.test_masks import Parity
from tests.features.test_user_modules import Position
from tests.helpers import rows, same, tiny, weights
from tests.tasks import AnySpaces, Echo, PixelCorridor
from tests.test_resume import reloaded


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny().learn(30)
    model.save(path := tmp_path_factory.mktemp("source") / "agent.zip")
    return model, path


def part(model, prefix):
    return {name: value for name, value in weights(model).items() if name.startswith(prefix)}


def test_the_world_model_is_taken_and_the_actor_and_critic_are_kept(source):
    trained, path = source
    model = tiny(seed=1, policy_kwargs=dict(actor_layers=1), exploration="plan2explore")
    own = part(model, ("actor_critic", "explorer"))
    model.load_world_model(path)
    assert same(part(model, ("actor_critic", "explorer")), own)
    theirs, ours = (each.imagine(np.ones(4), None, [[1.0], [-2.0]]) for each in (trained, model))
    np.testing.assert_array_equal(ours.observations, theirs.observations)
    np.testing.assert_array_equal(ours.rewards, theirs.rewards)


def test_the_predicted_masks_come_with_the_world_model(tmp_path):
    (trained := tiny(env=Parity()).learn(14)).save(tmp_path / "agent")
    model = tiny(env=Parity(), seed=1).load_world_model(tmp_path / "agent")
    assert same(part(model, "mask_head"), part(trained, "mask_head"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(env=AnySpaces(Echo().observation_space, spaces.Box(-1, 1, (1,)))), "only its own spaces"),
        (dict(policy_kwargs=dict(activation="tanh")), "activation='silu'"),
        (dict(policy_kwargs=dict(features_extractor_class=FlattenExtractor)), "features extractor included"),
    ],
)
def test_another_kind_of_world_model_is_refused_and_changes_nothing(source, changes, message):
    before = weights(model := tiny(**changes))
    with pytest.raises(DreamerError, match=message):
        model.load_world_model(source[1])
    assert same(weights(model), before)


def test_each_step_is_relabelled_from_its_own_transition_in_the_envs_units():
    model = tiny(env=VecNormalize(make_vec_env(Echo, 2)), learning_starts=100, buffer_size=40).learn(54)
    model.relabel_rewards(lambda before, action, after: 100 * before[:, 2] + 10 * after[:, 2] + action[:, 0])
    for stream in (rows(model, 0), rows(model, 1)):
        _, _, step, action = stream["observation0"].T
        expected = (100 * (step - 1) + 10 * step + action) * ~stream["is_first"]
        assert not stream["is_first"][0]
        np.testing.assert_allclose(stream["reward"], [expected[1], *expected[1:]], rtol=1e-6)


def test_the_function_sees_pictures_as_the_env_gives_them():
    model = tiny(env=PixelCorridor(), learning_starts=100).learn(9)
    stream = rows(model.relabel_rewards(lambda before, action, after: after[:, 0, :, 0].argmax(1) // 3))
    cells = stream["observation0"][:, 0, 0].argmax(1) // 3
    np.testing.assert_array_equal(stream["reward"], cells * ~stream["is_first"])


def test_checkpoints_and_the_rewards_scale_follow_relabelling(source, tmp_path):
    model, journal = tiny(learning_starts=100).load_world_model(source[1]).learn(12), Journal(tmp_path)
    journal.save(model.replay_buffer)
    model.relabel_rewards(lambda before, action, after: 1e4 * action)
    Journal(tmp_path).load((other := tiny()).replay_buffer, journal.save(model.replay_buffer))
    np.testing.assert_array_equal(rows(other)["reward"], rows(model)["reward"])
    assert model.learn_offline(1).policy.world_model.preprocessor.rewards.scale > 1000


@pytest.mark.parametrize(
    ("result", "message"), [(lambda n: 1.0, "one reward for each"), (lambda n: np.full(n, np.nan), "holds nan")]
)
def test_a_function_that_fails_late_changes_no_reward(result, message):
    model = tiny(env=make_vec_env(Echo, 2), learning_starts=100).learn(10)
    before, results = rows(model)["reward"], [result, np.ones]
    with pytest.raises(DreamerError, match=message):
        model.relabel_rewards(lambda observation, *_: results.pop()(len(observation)))
    np.testing.assert_array_equal(rows(model)["reward"], before)
    with pytest.raises(DreamerError, match="no steps to relabel"):
        tiny().relabel_rewards(np.add)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("explorer", dict(exploration="plan2explore"), dict(exploration="none")),
        ("mask_head", dict(action_masking=True), dict(action_masking=False)),
        (
            "auxiliary_loss",
            dict(policy_kwargs=dict(auxiliary_loss_class=Position, auxiliary_loss_kwargs=dict(weight=2))),
            dict(policy_kwargs=dict(auxiliary_loss_class=None)),
        ),
    ],
)
def test_an_optional_part_is_added_and_dropped_at_load_and_the_rest_is_kept(name, on, off, tmp_path):
    plain = tiny(env=Parity(), action_masking=False).learn(20)
    extended = reloaded(plain, tmp_path, force_reset=False, **on)
    assert extended._trainer.counters == plain._trainer.counters
    for owner, state in plain.get_parameters().items():
        assert_close({key: extended.get_parameters()[owner][key] for key in state}, dict(state), rtol=0, atol=0)
    fresh = part(extended, name)
    trained = part(extended.learn(8, reset_num_timesteps=False), name)
    assert any(not torch.equal(trained[key], fresh[key]) for key in fresh)
    assert same(part(reloaded(extended, tmp_path, **on), name), trained)
    dropped = Dreamer.load(tmp_path / "agent", Parity(), **off)
    assert same(weights(dropped), part(extended, ("world_model", "actor_critic")))
    assert dropped.learn(20).optimizers.applied > extended.optimizers.applied
