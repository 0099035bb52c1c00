"""Presets and sizes, as data. The published ones follow Hafner et al. (2019, 2020, 2025)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sb3_dreamer.config.settings import PAIRED_CRITIC_COEF, Settings


class Task(NamedTuple):
    """All that a preset may know of an env."""

    numbers: int  # in an observation's Box entries, images aside
    discrete_variables: int  # in its other entries
    classes: int  # of all those variables together
    image_channels: int  # of all its images together
    continuous_actions: int
    may_have_map: bool = False
    grid_flags: int = 0  # in all of that map's planes, if it is neither flat nor a picture


@dataclass(frozen=True)
class Preset:
    """A value for every setting, and a budget in agent steps."""

    budget: int
    architecture: Mapping[str, Any]
    settings: Mapping[str, Any]
    replay: Mapping[str, Any]
    adapt: Callable[["Preset", Task], "Preset"] = lambda preset, task: preset

    def but(self, *, budget: int | None = None, architecture: Mapping[str, Any] = {}, **settings: Any) -> "Preset":
        """Derive a preset that departs from this one."""
        architecture, settings = {**self.architecture, **architecture}, {**self.settings, **settings}
        return replace(self, budget=budget or self.budget, architecture=architecture, settings=settings)


def _size(recurrent_size: int, width: int, latent_classes: int, conv_depth: int) -> dict[str, int]:
    return dict(
        recurrent_size=recurrent_size,
        rssm_width=width,
        width=width,
        latent_classes=latent_classes,
        conv_depth=conv_depth,
    )


SIZES = {
    "tiny": _size(32, 32, 4, 4) | dict(latent_size=8),
    "small": _size(128, 128, 8, 8),
    "1m": _size(512, 64, 4, 4),
    "12m": _size(2048, 256, 16, 16),
    "25m": _size(3072, 384, 24, 24),
    "50m": _size(4096, 512, 32, 32),
    "100m": _size(6144, 768, 48, 48),
    "200m": _size(8192, 1024, 64, 64),
    "400m": _size(12288, 1536, 96, 96),
}

_V1 = Preset(
    budget=2_500_000,
    architecture=dict(
        latent="gaussian",
        latent_size=30,
        latent_classes=32,
        latent_std="softplus",
        latent_unimix=0.0,
        cell="gru",
        recurrent_size=200,
        rssm_width=200,
        prior_layers=1,
        width=400,
        encoder_layers=4,
        decoder_layers=4,
        reward_layers=2,
        continue_layers=3,
        actor_layers=4,
        critic_layers=3,
        activation="elu",
        norm="none",
        weight_init="glorot",
        symlog_observations=False,
        conv="unpadded",
        conv_depth=32,
        conv_activation="relu",
        reward_head="gaussian",
        critic_head="gaussian",
        head_output_scale=1.0,
        actor_distribution="tanh_gaussian",
        actor_unimix=0.0,
        actor_output_scale=1.0,
        ensemble_layers=4,
    ),
    settings=dict(
        **Settings.defaults() | dict(pretraining_updates=100),
        gamma=0.99,
        discount_in_continue=True,
        reconstruction_coef=0.5,
        reward_coef=1.0,
        continue_coef=10.0,
        # Equal weights give the gradient of one undivided KL.
        kl_prior_coef=1.0,
        kl_posterior_coef=1.0,
        free_nats=3.0,
        free_nats_per_step=False,
        reward_transform="none",
        gae_lambda=0.95,
        horizon=15,
        imagination_fraction=1.0,
        value_convention="arrival_after_start",
        actor_gradient="dynamics",
        ent_coef=0.0,
        scale_returns=False,
        slow_critic="none",
        tau=0.02,
        target_update_interval=1,
        replay_critic_coef=0.0,
        optimizer="adam",
        adam_eps=1e-7,
        max_grad_norm=100.0,
        adaptive_clip=0.0,
        weight_decay=0.0,
        warmup_updates=0,
        buffer_size=2_500_000,
        batch_size=50,
        batch_length=50,
        learning_starts=2500,
        train_ratio=500.0,
        learning_rate=6e-4,
        actor_learning_rate=8e-5,
        critic_learning_rate=8e-5,
        exploration_noise=0.3,
    ),
    replay=dict(online_queue=False, store_latents=False),
)

_V2 = _V1.but(
    budget=1_000_000,
    architecture=dict(
        latent="categorical",
        latent_size=32,
        latent_std="sigmoid",
        cell="normalized_gru",
        reward_layers=4,
        continue_layers=4,
        critic_layers=4,
        conv_depth=48,
        conv_activation="elu",
        actor_distribution="truncated_gaussian",
    ),
    continue_coef=1.0,
    kl_prior_coef=0.8,
    kl_posterior_coef=0.2,
    free_nats=1.0,
    value_convention="arrival",
    actor_gradient="auto",
    ent_coef=1e-4,
    slow_critic="bootstrap",
    tau=1.0,
    target_update_interval=100,
    adam_eps=1e-5,
    weight_decay=1e-6,
    buffer_size=2_000_000,
    batch_size=16,
    learning_starts=1000,
    train_ratio=160.0,
    learning_rate=3e-4,
    exploration_noise=0.0,
)

_V3 = Preset(
    budget=500_000,
    architecture=dict(
        **SIZES["12m"],
        latent="categorical",
        latent_size=32,
        latent_std="sigmoid",
        latent_unimix=0.01,
        cell="block_gru",
        prior_layers=2,
        encoder_layers=3,
        decoder_layers=3,
        reward_layers=1,
        continue_layers=1,
        actor_layers=3,
        critic_layers=3,
        activation="silu",
        norm="rms",
        weight_init="fan_in",
        symlog_observations=True,
        conv="pooled",
        conv_activation="silu",
        reward_head="twohot",
        critic_head="twohot",
        head_output_scale=0.0,
        actor_distribution="gaussian",
        actor_unimix=0.01,
        actor_output_scale=0.01,
    ),
    settings=dict(
        **Settings.defaults(),
        gamma=1 - 1 / 333,
        discount_in_continue=True,
        reconstruction_coef=1.0,
        reward_coef=1.0,
        continue_coef=1.0,
        kl_prior_coef=1.0,
        kl_posterior_coef=0.1,
        free_nats=1.0,
        free_nats_per_step=True,
        reward_transform="none",
        gae_lambda=0.95,
        horizon=15,
        imagination_fraction=1.0,
        value_convention="future",
        actor_gradient="reinforce",
        ent_coef=3e-4,
        scale_returns=True,
        slow_critic="regularizer",
        tau=0.02,
        target_update_interval=1,
        replay_critic_coef=0.3,
        optimizer="laprop",
        adam_eps=1e-8,
        max_grad_norm=0.0,
        adaptive_clip=0.3,
        weight_decay=0.0,
        warmup_updates=1000,
        buffer_size=5_000_000,
        batch_size=16,
        batch_length=64,
        learning_starts=1088,
        train_ratio=512.0,
        learning_rate=4e-5,
        actor_learning_rate=4e-5,
        critic_learning_rate=4e-5,
        exploration_noise=0.0,
    ),
    replay=dict(online_queue=True, store_latents=True),
)

_MOST_DIRECT_SENSORS, _MOST_DIRECT_CLASSES = 120, 256
_LEAST_CODE_FOR_CLASSES = 24
_FEW_SENSORS = 16  # larger tasks are often locomotion, whose contacts the model soon gets wrong
_MOST_FLAGS_OF_SMALL_MAP = 256
_MOMENTS_PER_CHANNEL = 6  # up to the second degree

_FOR_DIRECT_SENSORS: dict[str, Any] = dict(
    architecture=dict(
        learned_code=False,
        plain_heads=True,
        plain_prior=True,
        reward_progress=True,
        reward_context=True,
        reward_formula=True,
        linear_dynamics=True,
        fit_prior_mean=True,
    ),
    learning_rate=3e-3,
    closed_loop_gradient=True,
)
_FOR_LARGE_BODIES: dict[str, Any] = dict(architecture=dict(rssm_width=256), promising_fraction=0.5, formula_horizon=15)
_FOR_PICTURES: dict[str, Any] = dict(
    architecture=dict(largest_image_side=32, center_images=True, latent_velocity=True),
    batch_size=8,
    reconstruction_coef=0.5,
    reward_coef=100.0,
)


def _fitted(preset: Preset, task: Task) -> Preset:
    """Give the latent room for every sensor and any learned code, or for a code alone if there are many sensors."""
    sensors, code_size = task.numbers + _MOMENTS_PER_CHANNEL * task.image_channels, 5
    is_direct = sensors + task.discrete_variables <= _MOST_DIRECT_SENSORS
    if is_direct and task.classes <= _MOST_DIRECT_CLASSES:
        preset = preset.but(architecture=dict(discrete_sensors=True))
    else:
        sensors += max(task.discrete_variables, _LEAST_CODE_FOR_CLASSES)
    is_small = sensors <= _FEW_SENSORS and not task.image_channels
    has_only_sensors = is_direct and not task.image_channels
    if task.continuous_actions == 1:  # several find good behaviour sooner with wider noise
        preset = preset.but(ent_coef=3e-4)
    if task.continuous_actions == 1 or (task.continuous_actions and is_small):
        preset = preset.but(architecture=dict(actor_distribution="clipped_gaussian", actor_search=has_only_sensors))
    if task.continuous_actions and is_small:
        preset = preset.but(architecture=dict(actor_memory_shrinkage=0.3))
    if task.continuous_actions > 1 and is_small:
        preset = preset.but(architecture=dict(reward_distances=True), paired_critic_coef=PAIRED_CRITIC_COEF)
    if is_small or not task.continuous_actions:  # a long rollout is sound if it is exact, or if it carries no gradient
        horizon, fraction = (10, 0.5) if task.image_channels else (15, 0.25)
        preset = preset.but(horizon=horizon, imagination_fraction=fraction)
    if has_only_sensors:
        preset = preset.but(**_FOR_DIRECT_SENSORS)
        if task.continuous_actions and not is_small:
            preset = preset.but(**_FOR_LARGE_BODIES)
        else:
            preset = preset.but(architecture=dict(resting_sensors=True))
    if not is_direct:
        preset = preset.but(architecture=dict(discount_redundant_sensors=True))
    if task.may_have_map and not task.continuous_actions:
        preset = preset.but(architecture=dict(read_maps=True))
        if task.grid_flags > _MOST_FLAGS_OF_SMALL_MAP:
            preset = preset.but(horizon=8)
    if task.image_channels:
        preset, code_size = preset.but(**_FOR_PICTURES).but(architecture=dict(image_moments=2 * is_direct)), 13
    latent_size = 8 * math.ceil((sensors + code_size) / 8) if is_direct else 64
    return preset.but(architecture=dict(latent_size=latent_size, recurrent_size=64 if latent_size <= 32 else 128))


# Our recipe trades V3's size and patience for many small updates, which suits a CPU. docs/settings.md says why.
GENERAL = replace(_V3, adapt=_fitted).but(
    budget=100_000,
    architecture=SIZES["small"]
    | dict(
        latent="mixture",
        latent_size=32,
        cell="normalized_gru",
        recurrent_size=64,
        encoder_layers=1,
        decoder_layers=1,
        reward_layers=2,
        actor_layers=2,
        critic_layers=2,
        norm="layer",
        hidden_scale=0.25,
        norm_gain=2.0,
        conv="patches",
        symlog_observations=False,
        normalize_observations=True,
        warp_sensors=True,
        normalize_rewards=True,
        watch_effort=True,
        watch_deadline=True,
        reward_head="robust",
        terminal_rewards=True,
        step_features=True,
        critic_head="ranged",
        head_output_scale=0.01,
    ),
    gamma=0.99,
    discount_in_continue=False,
    fit_first_rows=False,
    reconstruction_coef=3.0,
    reward_coef=300.0,
    continue_coef=30.0,
    kl_prior_coef=0.5,
    free_nats=0.0,
    horizon=5,
    imagination_fraction=0.5,
    actor_gradient="auto",
    actor_objective="first_return",
    advantage_lambda=0.6,
    ent_coef=3e-3,
    saturation_coef=5e-4,
    memoryless_fraction=0.25,
    novelty_coef=0.1,
    center_values=True,
    slow_critic="bootstrap",
    tau=0.05,
    replay_critic_coef=0.0,
    optimizer="adam",
    max_grad_norm=1000.0,
    adaptive_clip=0.0,
    warmup_updates=0,
    averaged_updates=100,
    buffer_size=1_000_000,
    batch_length=16,
    learning_starts=500,
    train_ratio=128.0,
    learning_rate=1e-3,
    actor_learning_rate=6e-4,
    critic_learning_rate=6e-4,
    noise_span=64,
    precision="float32",
)

PRESETS = {
    "MlpPolicy": GENERAL,
    "CnnPolicy": GENERAL,
    "MultiInputPolicy": GENERAL,
    "dmc": GENERAL.but(budget=100_000),
    "dmc-walker": GENERAL.but(budget=60_000),
    "dmc-vision": GENERAL.but(budget=50_000),
    "dreamer-v1": _V1,
    "dreamer-v2": _V2,
    "dreamer-v3": _V3,
    "atari100k": _V3.but(budget=100_000, architecture=SIZES["200m"], train_ratio=256.0),
}
