"""Which actions are legal in a state, for wherever there is no env to ask.

A *legality* (..., M) has one number for each flag of a mask, which is positive where the action may be taken.
"""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.models.blocks.layers import LayerFactory

_PRIOR_LOGIT = 2.0  # until it has seen masks, the head allows nearly everything


def legality_of(masks: Tensor) -> Tensor:
    """Read true masks (..., M)."""
    return masks.float() - 0.5


class MaskHead(nn.Module):
    """Predicts each flag of the mask as a Bernoulli variable."""

    def __init__(self, architecture: Architecture, feature_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.mlp = LayerFactory(architecture).mlp(feature_size, architecture.width, 1, size, scale=0.1)

    def forward(self, features: Tensor) -> Tensor:
        """Give the logits (..., M)."""
        return self.mlp(features).float() + _PRIOR_LOGIT

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: Generator | None) -> Tensor:
        """Draw the logistic noise for ``shape`` samples."""
        return torch.rand(*shape, self.size, device=device, generator=generator).logit(1e-7)

    @torch.no_grad()
    def legality(self, features: Tensor, noise: Tensor | None) -> Tensor:
        """Sample a mask, or take the likeliest if ``noise`` is ``None``."""
        return self(features) if noise is None else self(features) + noise

    def imagined_legality(self, start_masks: Tensor, noise: Tensor, step: int, features: Tensor) -> Tensor:
        """Sample the masks at one ``step`` of a rollout. Its replayed starts have the true ones, where those are known.

        :param noise: For all steps, (H, N, M)
        """
        sampled = self.legality(features, noise[step])
        return sampled if step else legality_of(start_masks).where(start_masks.any(-1, keepdim=True), sampled)

    def errors(self, features: Tensor, masks: Tensor) -> Tensor:
        """Sum the cross-entropies of each mask, giving (...). One that allows nothing stands for an unknown one."""
        errors = F.binary_cross_entropy_with_logits(self(features), masks.float(), reduction="none")
        return errors.sum(-1) * masks.any(-1)
