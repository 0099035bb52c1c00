"""The shape of the networks: what ``policy_kwargs`` may hold."""

from dataclasses import dataclass
from typing import Literal

from sb3_dreamer.config.validation import Checked, Count, CountOrZero, Fraction, NonNegative
from sb3_dreamer.errors import DreamerError

BLOCKS = 8  # independent maps in a block-linear layer

Activation = Literal["elu", "relu", "silu", "tanh"]
ScalarHeadKind = Literal["gaussian", "symlog", "twohot"]


@dataclass(frozen=True)
class Architecture(Checked):
    """Every choice that shapes the networks. docs/settings.md describes each."""

    latent: Literal["gaussian", "categorical"]
    latent_size: Count
    latent_classes: Count
    latent_std: Literal["softplus", "sigmoid"]
    latent_unimix: Fraction
    cell: Literal["gru", "normalized_gru", "block_gru"]
    recurrent_size: Count
    rssm_width: Count
    prior_layers: Count

    width: Count
    encoder_layers: Count
    decoder_layers: CountOrZero
    reward_layers: CountOrZero
    continue_layers: CountOrZero
    actor_layers: CountOrZero
    critic_layers: CountOrZero
    activation: Activation
    norm: Literal["none", "layer", "rms"]
    weight_init: Literal["glorot", "fan_in"]

    symlog_observations: bool
    conv: Literal["unpadded", "strided", "pooled"]
    conv_depth: Count
    conv_activation: Activation

    reward_head: ScalarHeadKind
    critic_head: ScalarHeadKind
    head_output_scale: NonNegative
    actor_distribution: Literal["tanh_gaussian", "truncated_gaussian", "gaussian"]
    actor_unimix: Fraction
    actor_output_scale: NonNegative

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent == "categorical" and self.latent_classes < 2:
            raise DreamerError("A categorical latent with one class carries nothing. Set latent_classes to 2 or more.")
        if self.recurrent_size % BLOCKS and (self.cell == "block_gru" or self.conv == "pooled"):
            raise DreamerError(
                f"cell='block_gru' and conv='pooled' split the recurrent state into {BLOCKS} blocks. "
                f"Make recurrent_size a multiple of {BLOCKS}, not {self.recurrent_size}."
            )
        if self.conv == "pooled" and 4 * self.conv_depth % BLOCKS:
            raise DreamerError(f"conv='pooled' needs an even conv_depth, not {self.conv_depth}.")
