"""Between updates the policy holds a running mean of its weights, which lacks the jitter of the last few steps.

The optimiser's own weights are put in place for the length of an update. So acting, dreams, saving and export all read
one set of weights, and none of them knows of the mean.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

_SHARE_OF_ALL_UPDATES = 1 / 8  # the most that the mean spans, since at first the weights improve quickly
_COMPARED_WEIGHTS = 1000  # of a group; reading them all would cost a few percent of an update


class Group(Protocol):
    """Weights that share a learning rate."""

    weights: list[Tensor]
    sizes: list[int]
    learning_rate: Tensor

    def by_weight(self, flat: Tensor) -> list[Tensor]:
        """View a flat vector as one tensor for each weight."""


def _to_train(held: Tensor, mean: Tensor, own: Tensor) -> Tensor:
    """Give the weights that an update starts from. The policy has ``held``, which is the ``mean`` unless it was edited.

    An edit that is smaller than the lead of the optimiser's ``own`` is made to those too, so that frequent ones do not
    undo the training. After a larger one, such as other weights, training goes on from the policy.
    """
    edit, sample = held - mean, slice(None, None, 1 + len(held) // _COMPARED_WEIGHTS)
    is_small = edit[sample].square().sum() < (own[sample] - mean[sample]).square().sum()
    return (own + edit).where(is_small, held)


class WeightAverage(nn.Module):
    """The mean, and the optimiser's own weights."""

    left: Tensor  # (2, weights), the mean and the optimiser's own weights after the last update; empty while unused

    def __init__(self, groups: Mapping[str, Group]) -> None:
        super().__init__()
        self._names, self._groups = list(groups), list(groups.values())
        self.register_buffer("left", self._groups[0].learning_rate.new_zeros(2, 0), persistent=False)

    def reserve(self, is_used: bool) -> None:
        """Make room for the groups' present weights, or free it."""
        count = is_used * sum(self._sizes)
        if self.left.shape[1] != count:
            self.left = self.left.new_zeros(2, count)

    @contextmanager
    def set_aside(self, span: int, applied: Tensor) -> Iterator[None]:
        """Put the optimiser's weights in place. Afterwards, move the mean of ``span`` updates on and put that back.

        :param applied: The count of updates, which does not rise if this one is skipped
        """
        if span <= 1:
            yield
            return
        means, latest = (row.split(self._sizes) for row in self.left)
        before, held = applied.clone(), self._read()
        self._write([_to_train(*vectors) for vectors in zip(held, means, latest, strict=True)])
        try:
            yield
        except KeyboardInterrupt:  # after which a user saves. Other errors may come from a device that takes no more.
            self._write(held)
            raise
        rate = (applied - before) / (applied * _SHARE_OF_ALL_UPDATES).clamp(1, span)
        for group, earlier, trained, mean, own in zip(self._groups, held, self._read(), means, latest, strict=True):
            mean.copy_(earlier.lerp(own.copy_(trained), rate * (group.learning_rate > 0)))
        self._write(means)

    @property
    def _sizes(self) -> list[int]:
        return [sum(group.sizes) for group in self._groups]

    @torch.no_grad()
    def _read(self) -> list[Tensor]:
        return [torch.cat([weight.flatten() for weight in group.weights]) for group in self._groups]

    @torch.no_grad()
    def _write(self, vectors: Sequence[Tensor]) -> None:
        for group, vector in zip(self._groups, vectors, strict=True):
            for weight, values in zip(group.weights, group.by_weight(vector), strict=True):
                if weight.requires_grad:
                    weight.copy_(values)

    def _by_group(self, prefix: str) -> dict[str, Tensor]:
        parts = self.left.split(self._sizes, 1) if self.left.numel() else ()
        return {prefix + name: part for name, part in zip(self._names, parts, strict=False)}

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update(self._by_group(prefix))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for key, part in self._by_group(prefix).items():
            if key in state and state[key].shape == part.shape:
                part.copy_(state[key])
            else:
                part.zero_()
