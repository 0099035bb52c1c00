import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_dreamer import Dreamer, DreamerPolicy
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.config.resolve import resolve
from sb3_dreamer.config.settings import Settings
from tests.helpers import tiny
from tests.tasks import AnySpaces, Echo

PUBLISHED = {  # V1, V2 for DeepMind Control, V3 at size 12M
    "latent": ("gaussian", "categorical", "categorical"),
    "latent_size": (30, 32, 32),
    "latent_unimix": (0, 0, 0.01),
    "cell": ("gru", "normalized_gru", "block_gru"),
    "recurrent_size": (200, 200, 2048),
    "width": (400, 400, 256),
    "conv_depth": (32, 48, 16),
    "activation": ("elu", "elu", "silu"),
    "reward_head": ("gaussian", "gaussian", "twohot"),
    "critic_head": ("gaussian", "gaussian", "twohot"),
    "reward_layers": (2, 4, 1),
    "actor_layers": (4, 4, 3),
    "critic_layers": (3, 4, 3),
    "actor_distribution": ("tanh_gaussian", "truncated_gaussian", "gaussian"),
    "actor_gradient": ("dynamics", "auto", "reinforce"),
    "value_convention": ("arrival_after_start", "arrival", "future"),
    "batch_size": (50, 16, 16),
    "batch_length": (50, 50, 64),
    "horizon": (15, 15, 15),
    "reconstruction_coef": (0.5, 0.5, 1),
    "kl_prior_coef": (1, 0.8, 1),
    "kl_posterior_coef": (1, 0.2, 0.1),
    "free_nats": (3, 1, 1),
    "free_nats_per_step": (False, False, True),
    "gamma": (0.99, 0.99, 1 - 1 / 333),
    "ent_coef": (0, 1e-4, 3e-4),
    "scale_returns": (False, False, True),
    "slow_critic": ("none", "bootstrap", "regularizer"),
    "replay_critic_coef": (0, 0, 0.3),
    "learning_rate": (6e-4, 3e-4, 4e-5),
    "optimizer": ("adam", "adam", "laprop"),
    "max_grad_norm": (100, 100, 0),
    "adaptive_clip": (0, 0, 0.3),
    "warmup_updates": (0, 0, 1000),
    "weight_decay": (0, 1e-6, 0),
    "exploration_noise": (0.3, 0, 0),
    "train_ratio": (500, 160, 512),
    "store_latents": (False, False, True),
    "online_queue": (False, False, True),
}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_published_presets_hold_the_published_values(version):
    resolved = resolve(f"dreamer-v{version}", {})
    values = {**resolved, **resolved["policy_kwargs"], **resolved["replay_buffer_kwargs"]}
    assert {name: values[name] for name in PUBLISHED} == {name: row[version - 1] for name, row in PUBLISHED.items()}


@pytest.mark.parametrize(
    ("size", "from_state", "from_pixels"),
    [
        ("1m", 640_867, 686_846),
        ("12m", 9_738_019, 10_494_158),
        ("25m", 21_782_947, 23_489_326),
        ("50m", 38_612_003, 41_650_062),
        ("100m", 86_622_499, 93_468_238),
        ("200m", 153_769_507, 165_948_686),
        ("400m", 345_473_059, 372_896_398),
    ],
)
def test_v3_sizes_have_the_parameter_counts_of_the_authors_networks(size, from_state, from_pixels):
    architecture = resolve("dreamer-v3", {"size": size})["policy_kwargs"]
    for space, expected in [
        (spaces.Box(-1, 1, (24,)), from_state),
        (spaces.Box(0, 255, (64, 64, 3), np.uint8), from_pixels),
    ]:
        with torch.device("meta"):
            policy = DreamerPolicy(space, spaces.Box(-1, 1, (6,)), **architecture)
        assert sum(parameter.numel() for parameter in policy.parameters() if parameter.requires_grad) == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_and_has_a_budget_and_a_continue_head(preset):
    picture = AnySpaces(spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Box(-1, 1, (1,)))
    model = tiny(preset, picture if preset == "dmc-vision" else None).learn(20)
    assert model._n_updates == 2
    assert model._budget >= 10_000
    assert model.continue_coef > 0


def test_arguments_override_the_size_which_overrides_the_preset():
    policy_kwargs = {"width": 24}
    model = Dreamer(
        "Dreamer-V1", Echo(), size="TINY", policy_kwargs=policy_kwargs, buffer_size=1e4, horizon=np.int64(7)
    )
    assert [model.policy_kwargs[name] for name in ("width", "recurrent_size", "cell")] == [24, 32, "gru"]
    assert [(value, type(value)) for value in (model.buffer_size, model.horizon)] == [(10_000, int), (7, int)]
    assert policy_kwargs == {"width": 24}


def test_every_setting_is_a_documented_argument():
    arguments = set(inspect.signature(Dreamer).parameters) - {"_init_setup_model", "unknown"}
    assert set(Settings.names()) <= arguments
    assert [name for name in arguments if f":param {name}:" not in Dreamer.__doc__] == []
