"""Second opinions on the reward and the ending, from networks that cannot learn chance by heart.

Every replayed state is unique, so the main heads can store the luck that followed each one. They then find no risk in
most new states, and the actor takes the bet. A plain head has no memory and keeps only the weights that the data bear
out. Which of the two to believe is settled on new rows, before either has trained on them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.maths.transforms import signed_square
from sb3_dreamer.models.blocks.distances import Gain
from sb3_dreamer.models.blocks.layers import LayerFactory, SparseLinear
from sb3_dreamer.models.heads import relative_errors
from sb3_dreamer.models.plain.new_rows import Tally

_WIDTH, _FIRST_SCALE, _BIAS_SPREAD, _LAST_SCALE = 32, 0.25, 0.125, 0.1
_FIRST_LOGIT = 3.0  # most steps end no episode
_STANDARD_ERRORS = 1.5  # by which a weight's gradient must differ from 0 for the weight to stay
_PRIOR_EVIDENCE, _PRIOR_PER_NOISE = 0.3, 6.0  # for the main head, and the more so where outcomes are noisy
_LEAST_SHARE = 0.2  # of the main head, which alone sees what memory explains
_LEAST_VARIANCE = 1e-3


class Opinions(NamedTuple):
    """What both heads predicted for a batch, and what happened, each (T, B) and constant."""

    plain: Tensor
    main: Tensor
    outcome: Tensor


class Blend(nn.Module):
    """Mixes two predictions by least squares on new rows."""

    evidence: Tensor  # (3,), with d = main - plain and e = outcome - plain: the sums of d e, d² and d² e²

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("evidence", torch.zeros(3))

    @property
    def share(self) -> Tensor:
        """The main head's. The best mix is rounded towards the better head, and towards the plain one in a tie."""
        agreement, total, noise = self.evidence
        prior = _PRIOR_EVIDENCE + _PRIOR_PER_NOISE * noise / (total + _PRIOR_EVIDENCE)
        return (2 * (agreement + prior) / (total + prior) - 0.6).clamp(_LEAST_SHARE, 1)

    def forward(self, plain: Tensor, main: Tensor) -> Tensor:
        return plain.lerp(main, self.share)

    def follow(self, opinions: Opinions, weight: Tensor, kept: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        """Keep a share ``kept`` of the evidence, and add that of a batch, whose rows have a ``weight`` (T, B)."""
        plain, main, outcome = opinions
        agreement, squared = weight * (main - plain) * (outcome - plain), weight * (main - plain).square()
        products = torch.stack([agreement, squared, agreement.square()], -1)
        moved = kept * self.evidence + pool(products).sum((0, 1))
        self.evidence.copy_(moved.where(moved.isfinite().all(), self.evidence))


def _sparse_network(layers: LayerFactory, inputs: int, outputs: int, first_output: float = 0.0) -> nn.Sequential:
    first, last = SparseLinear(torch.zeros(inputs), _WIDTH), layers.linear(_WIDTH, outputs, scale=_LAST_SCALE)
    layers.initialize(first.weight, inputs, _WIDTH, _FIRST_SCALE)
    nn.init.normal_(first.bias, std=_BIAS_SPREAD)
    nn.init.constant_(last.bias, first_output)
    return nn.Sequential(first, Gain(), nn.SiLU(), last)


class PlainHeads(nn.Module):
    """Small sparse networks that read one step (..., inputs), and how far each is believed.

    :param reward_cases: 2 if the reward for an ending is predicted apart, and else 1
    """

    def __init__(self, layers: LayerFactory, inputs: int, reward_cases: int) -> None:
        super().__init__()
        self.reward = _sparse_network(layers, inputs, reward_cases)
        self.goes_on = _sparse_network(layers, inputs, 1, _FIRST_LOGIT)
        self.reward_blend, self.continue_blend = Blend(), Blend()

    def blend_rewards(self, step: Tensor, rewards: Tensor) -> Tensor:
        """Temper the main head's ``rewards`` (..., cases)."""
        return self.reward_blend(signed_square(self.reward(step).float()), rewards)

    def blend_endings(self, step: Tensor, goes_on: Tensor) -> Tensor:
        """Temper the main head's probability of going on (...)."""
        return self.continue_blend(self.goes_on(step).float().squeeze(-1).sigmoid(), goes_on)

    def score(self, step: Tensor, reward: Tensor, goes_on: Tensor, is_terminal: Tensor) -> tuple[Tensor, ...]:
        """Give the loss, and the constant predictions of ``reward`` and ``goes_on``, each (T, B)."""
        cases, logit = self.reward(step).float(), self.goes_on(step).float().squeeze(-1)
        output = cases[..., -1:].where(is_terminal.unsqueeze(-1), cases[..., :1])
        loss = 0.5 * relative_errors(output, [reward]).square().squeeze(-1)
        loss = loss + F.binary_cross_entropy_with_logits(logit, goes_on, reduction="none")
        return loss, signed_square(output.detach().squeeze(-1)), logit.detach().sigmoid()

    def follow(self, rewards: Opinions, endings: Opinions, tally: Tally, pool: Callable[[Tensor], Tensor]) -> None:
        """Weigh the heads on the new rows of a batch. ``pool`` joins all ranks' shares of a tensor."""
        self.reward_blend.follow(rewards, tally.weight, tally.kept, pool)
        chance = (endings.plain + endings.main) / 2
        self.continue_blend.follow(endings, tally.weight / (chance * (1 - chance) + _LEAST_VARIANCE), tally.kept, pool)
        for network in (self.reward, self.goes_on):
            network[0].get_buffer("shrinkage").copy_(tally.shrinkage(_STANDARD_ERRORS))
