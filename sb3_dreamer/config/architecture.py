"""The shape of the networks: what ``policy_kwargs`` may hold."""

from dataclasses import dataclass
from typing import Annotated, Literal

from sb3_dreamer.config.user_code import Keywords, ModuleClass
from sb3_dreamer.config.validation import Checked, Depth, DepthOrZero, Fraction, NonNegative, Number, Positive, Width
from sb3_dreamer.errors import DreamerError

BLOCKS = 8  # independent maps in a block-linear layer

Activation = Literal["elu", "relu", "silu", "tanh"]
Exploration = Literal["none", "plan2explore"]
Representation = Literal["decoder", "decoder_free"]
ScalarHeadKind = Literal["gaussian", "symlog", "square", "robust", "twohot"]


@dataclass(frozen=True)
class Architecture(Checked):
    """Every choice that shapes the networks. docs/arguments.md describes each."""

    latent: Literal["gaussian", "categorical", "mixture"]
    latent_size: Width
    latent_classes: Width
    latent_std: Literal["softplus", "sigmoid"]
    latent_unimix: Fraction
    cell: Literal["gru", "normalized_gru", "block_gru"]
    recurrent_size: Width
    rssm_width: Width
    prior_layers: Depth

    width: Width
    encoder_layers: Depth
    decoder_layers: DepthOrZero
    reward_layers: DepthOrZero
    continue_layers: DepthOrZero
    actor_layers: DepthOrZero
    critic_layers: DepthOrZero
    activation: Activation
    norm: Literal["none", "layer", "rms"]
    weight_init: Literal["glorot", "fan_in"]

    symlog_observations: bool
    conv: Literal["unpadded", "strided", "pooled", "patches"]
    conv_depth: Width
    conv_activation: Activation

    reward_head: ScalarHeadKind
    critic_head: Literal[ScalarHeadKind, "ranged"]
    head_output_scale: NonNegative
    actor_distribution: Literal["tanh_gaussian", "truncated_gaussian", "gaussian", "clipped_gaussian"]
    actor_unimix: Fraction
    actor_output_scale: NonNegative

    # As in settings.py, a default is what an agent that was saved without the key gets, so it never changes.
    representation: Representation = "decoder"
    exploration: Exploration = "none"
    ensemble_size: Annotated[int, Number(2, 1000, whole=True)] = 10
    ensemble_layers: DepthOrZero = 2
    ensemble_target: Literal["stochastic", "recurrent"] = "stochastic"
    hidden_scale: Positive = 1.0
    norm_gain: Positive = 1.0
    latent_components: Annotated[int, Number(1, 1000, whole=True)] = 4
    latent_velocity: bool = False
    linear_dynamics: bool = False
    fit_prior_mean: bool = False
    resting_sensors: bool = False
    learned_code: bool = True
    discrete_sensors: bool = False
    read_maps: bool = False
    step_features: bool = False
    terminal_rewards: bool = False
    reward_distances: bool = False
    reward_progress: bool = False
    reward_context: bool = False
    reward_formula: bool = False
    actor_memory_shrinkage: Fraction = 0.0
    actor_search: bool = False
    plain_heads: bool = False
    plain_prior: bool = False
    largest_image_side: Annotated[int, Number(1, 4096, whole=True)] = 4096
    image_moments: Annotated[int, Number(0, 8, whole=True)] = 0
    center_images: bool = False
    normalize_observations: bool = False
    warp_sensors: bool = False
    discount_redundant_sensors: bool = False
    normalize_rewards: bool = False
    watch_effort: bool = False
    watch_deadline: bool = False
    pad_classes: bool = False
    action_masking: bool = False
    features_extractor_class: ModuleClass = None
    features_extractor_kwargs: Keywords = None
    auxiliary_loss_class: ModuleClass = None
    auxiliary_loss_kwargs: Keywords = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in ("features_extractor", "auxiliary_loss"):
            if getattr(self, f"{part}_kwargs") and not getattr(self, f"{part}_class"):
                raise DreamerError(f"{part}_kwargs are the arguments of {part}_class. Give that too, or neither.")
        if self.latent == "categorical" and self.latent_classes < 2:
            raise DreamerError("A categorical latent with one class carries nothing. Set latent_classes to 2 or more.")
        if self.recurrent_size % BLOCKS and (self.cell == "block_gru" or self.conv == "pooled"):
            raise DreamerError(
                f"cell='block_gru' and conv='pooled' split the recurrent state into {BLOCKS} blocks. "
                f"Make recurrent_size a multiple of {BLOCKS}, not {self.recurrent_size}."
            )
        if self.conv == "pooled" and 4 * self.conv_depth % BLOCKS:
            raise DreamerError(f"conv='pooled' needs an even conv_depth, not {self.conv_depth}.")

    def fewest_weights(self) -> int:
        """Bound the number of weights from below, whatever the spaces, without building anything."""
        latent = self.latent_size * (self.latent_classes if self.latent == "categorical" else 1)
        rssm = self.recurrent_size**2 // BLOCKS + self.rssm_width * (latent + self.rssm_width * (self.prior_layers - 1))
        heads = (self.reward_layers, self.continue_layers, self.actor_layers, self.critic_layers)
        members = self.ensemble_size * (self.exploration == "plan2explore")
        ensemble = members * (self.recurrent_size + self.width**2 * max(self.ensemble_layers - 1, 0))
        return rssm + ensemble + self.width**2 * sum(max(layers - 1, 0) for layers in heads)
