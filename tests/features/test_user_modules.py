import copy
import json
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn
from torch.testing import assert_close

from sb3_dreamer import Dreamer, DreamerError, DreamerPolicy
from sb3_dreamer.spaces.observations import ObservationCodec
from tests.features.helpers import assert_fast_path_agrees, assert_resumes_exactly, first_exported_step
from tests.helpers import perturb, same, tiny, weights
from tests.tasks import AnySpaces, Echo, Reach
from tests.test_export import draw, image

BOX = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(
    eye=image(3, 36, 40),
    depth=image(1, 36, 40),
    map=image(8, 8),
    joints=spaces.Box(-900, 900, (2, 3), np.float64),
    gear=spaces.Discrete(4),
    dials=spaces.MultiDiscrete([9, 2, 3, 4]),
    switches=spaces.MultiBinary((2, 2)),
)


class Layers(BaseFeaturesExtractor):
    """A frozen part and one that learns, each with layers that act differently in training."""

    def __init__(self, space, sizes=(6, 5), dropout=0.5):
        assert isinstance(sizes, tuple)
        super().__init__(space, sizes[1])
        self.frozen, self.free = (
            nn.Sequential(nn.Linear(*pair), nn.BatchNorm1d(pair[1]), nn.Dropout(dropout))
            for pair in ((space.shape[0], sizes[0]), sizes)
        )
        self.frozen.requires_grad_(False)

    def forward(self, observations):
        return self.free(self.frozen(observations))


class Position(nn.Module):
    """Reads three times the first sensor off the latents."""

    def __init__(self, latent_size, action_size, weight=1.0):
        super().__init__()
        self.head, self.weight = nn.Linear(latent_size, 1), weight

    def forward(self, sequences):
        error = self.head(sequences.latents)[..., 0] - 3 * sequences.observations[..., 0]
        return {"position": self.weight * error.square()}


def with_extractor(kind=Layers, env=None, extractor_kwargs=None, preset="MlpPolicy", **changes):
    policy_kwargs = dict(features_extractor_class=kind, features_extractor_kwargs=extractor_kwargs or {})
    return tiny(preset, env, policy_kwargs=policy_kwargs, **changes)


def with_loss(kind=Position, loss_kwargs=None, learned_code=False, **changes):
    networks = dict(auxiliary_loss_class=kind, auxiliary_loss_kwargs=loss_kwargs, learned_code=learned_code)
    return tiny(env=Reach(), policy_kwargs=networks, **changes)


@pytest.mark.parametrize("space", [MIXED, MIXED["gear"], MIXED["eye"]], ids=["dict", "discrete", "image"])
def test_an_extractor_gets_what_sb3_would_give_it(space):
    codec, observations = ObservationCodec(space), draw(space, 3)
    ours = codec.as_in_sb3(codec.to_tensors(codec.split(observations), torch.device("cpu")))
    tensors = codec.join({key: torch.as_tensor(values) for key, values in codec.split(observations).items()})
    assert_close(ours, preprocess_obs(tensors, space), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("preset", "kind", "space", "arguments", "changes"),
    [
        ("CnnPolicy", NatureCNN, image(36, 40, 3), dict(features_dim=7), {}),
        ("dreamer-v3", CombinedExtractor, MIXED, dict(cnn_output_dim=5), dict(representation="decoder_free")),
        ("MlpPolicy", FlattenExtractor, BOX, {}, dict(async_collection=True)),
    ],
)
def test_sb3s_extractors_train_and_load(preset, kind, space, arguments, changes, tmp_path):
    env = make_vec_env(lambda: AnySpaces(space, BOX), 2)
    model = with_extractor(kind, env, arguments, preset, warmup_updates=0, **changes)
    encoder = model.policy.world_model.encoder
    before = copy.deepcopy(encoder.state_dict())
    model.learn(24).save(tmp_path / "agent")
    assert type(encoder.extractor) is kind
    assert not any(torch.equal(value, before[name]) for name, value in encoder.state_dict().items())
    loaded, observation = Dreamer.load(tmp_path / "agent"), space.sample()
    assert loaded.policy_kwargs["features_extractor_class"] is kind
    np.testing.assert_equal(*(each.predict(observation, deterministic=True) for each in (loaded, model)))


def test_a_frozen_part_stays_whole_and_acting_is_in_evaluation_mode():
    model = with_extractor()
    extractor = model.policy.world_model.encoder.extractor
    frozen = copy.deepcopy(extractor.frozen.state_dict())
    model.policy.set_training_mode(True)
    model.learn(30)
    assert same(extractor.frozen.state_dict(), frozen)
    assert extractor.free[1].num_batches_tracked == model.optimizers.updates > 0
    assert not [name for name in model.optimizers.state_dict() if "frozen" in name]


def test_a_part_that_is_thawed_later_is_trained_and_the_agent_still_loads(tmp_path):
    model = with_extractor(extractor_kwargs=dict(sizes=(3, 2))).learn(20)
    layer = model.policy.world_model.encoder.extractor.frozen.requires_grad_(True)[0]
    before = layer.weight.clone()
    model.train(1)
    assert not torch.equal(layer.weight, before)
    model.save(tmp_path / "agent")
    assert same(weights(Dreamer.load(tmp_path / "agent")), weights(model))
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        assert ":serialized:" not in json.loads(archive.read("data"))["policy_kwargs"]


def test_the_users_networks_resume_exactly_with_dropout_and_take_the_fast_path(tmp_path):
    both = dict(features_extractor_class=Layers, auxiliary_loss_class=Position)
    assert_resumes_exactly(partial(tiny, policy_kwargs=both), tmp_path)
    assert_fast_path_agrees(partial(tiny, policy_kwargs=both | dict(features_extractor_kwargs=dict(dropout=0))))


def test_an_extractor_is_exported_and_saved_with_the_policy_alone(tmp_path):
    model = with_extractor(CombinedExtractor, AnySpaces(MIXED, BOX), dict(cnn_output_dim=5))
    perturb(model.policy)
    observations = draw(MIXED, 3)
    expected = model.predict(observations, deterministic=True)[0]
    outputs = first_exported_step(model, tmp_path, **{f"observation.{k}": v for k, v in observations.items()})
    np.testing.assert_allclose(outputs["action"], expected, atol=1e-4)
    model.policy.save(tmp_path / "policy.pth")
    np.testing.assert_equal(
        DreamerPolicy.load(tmp_path / "policy.pth").predict(observations, deterministic=True)[0], expected
    )


def test_an_auxiliary_head_learns_and_is_logged_and_saved(tmp_path):
    model = with_loss(learned_code=True, learning_starts=100, learning_rate=1e-2, batch_size=16).learn(100)
    model.train(400)
    assert model.logger.name_to_value["train/auxiliary_position_loss"] < 0.3
    model.save(tmp_path / "agent")
    loaded = Dreamer.load(tmp_path / "agent")
    latents = torch.as_tensor(loaded.encode([[[1.0]], [[-1.0]]], None))
    assert loaded.policy.auxiliary_loss.head(latents).flatten().tolist() == pytest.approx([3, -3], abs=0.75)


def test_an_auxiliary_loss_shapes_the_world_model_and_needs_no_weights():
    class Small(nn.Module):
        def __init__(self, latent_size, action_size, weight):
            super().__init__()
            self.weight = weight

        def forward(self, sequences):
            return self.weight * sequences.latents.square()

    agents = [with_loss(Small, dict(weight=weight)).learn(22) for weight in (0, 0, 1)]
    unweighted, repeated, weighted = (weights(agent)["world_model.rssm.cell.input.0.weight"] for agent in agents)
    assert torch.equal(repeated, unweighted)
    assert not torch.equal(weighted, unweighted)


@pytest.mark.parametrize("compile", [False, True])
def test_a_swapped_layer_is_trained_and_the_others_keep_their_moments(compile):
    model = tiny(compile=compile).learn(20)
    actor = model.policy.actor_critic.actor
    actor[-1] = nn.Linear(actor[-1].in_features, actor[-1].out_features)
    before, variance = actor[-1].weight.clone(), model.optimizers.state_dict()["actor.variance.1.weight"].clone()
    model.train(1)
    assert not torch.equal(actor[-1].weight, before)
    assert (model.optimizers.state_dict()["actor.variance.1.weight"] >= 0.998 * variance).all()


def test_a_layer_that_load_could_not_build_is_refused_but_a_subclass_may_have_it(tmp_path):
    class Deeper(DreamerPolicy):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.actor_critic.actor.append(nn.Linear(2, 2))

    model = tiny().learn(12)
    model.policy.actor_critic.actor.append(nn.Linear(2, 2))
    with pytest.raises(DreamerError, match="DreamerPolicy subclass"):
        model.train(1)
    before = weights(model := tiny(Deeper, Echo()))
    model.learn(20).save(tmp_path / "agent")
    name = f"actor_critic.actor.{len(model.policy.actor_critic.actor) - 1}.weight"
    assert not torch.equal(weights(Dreamer.load(tmp_path / "agent"))[name], before[name])


class Unflattened(FlattenExtractor):
    def forward(self, observations):
        return observations[:, None]


class Forgetful(Position):
    def forward(self, sequences):
        pass


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        (dict(features_extractor_class=FlattenExtractor(BOX)), "Give the class itself"),
        (dict(features_extractor_class=nn.Identity), "BaseFeaturesExtractor"),
        (dict(features_extractor_class=Unflattened), r"shape \(1, 1, 4\)"),
        (dict(features_extractor_kwargs=dict(features_dim=3)), "arguments of features_extractor_class"),
        (dict(auxiliary_loss_class=Forgetful), "Forgetful gave None"),
    ],
)
def test_a_class_that_cannot_serve_is_named(policy_kwargs, message):
    with pytest.raises(DreamerError, match=message):
        tiny(policy_kwargs=policy_kwargs).learn(20)
