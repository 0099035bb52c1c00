"""How unlike the states of replay an imagined one is."""

from torch import Tensor


def novelty(latents: Tensor, seen: Tensor) -> Tensor:
    """Give ln(1 + d²) (...), with d the distance from each of ``latents`` (..., Z) to the nearest ``seen`` (M, Z)."""
    nearness = (2 * latents @ seen.T - seen.square().sum(-1)).amax(-1)
    return (latents.square().sum(-1) - nearness).clamp(min=0).log1p()
