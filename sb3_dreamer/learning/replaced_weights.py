"""Noticing that the user has swapped a layer of the policy, or thawed one."""

import operator
from itertools import chain

from torch import nn

from sb3_dreamer.errors import DreamerError


class WeightWatch:
    """Remembers a policy's modules and parameters as they are when its optimisers are bound to them."""

    def __init__(self, policy: nn.Module) -> None:
        self._policy, self._shapes = policy, _shapes(policy)
        # Walking the modules before each update would be slow, so their own tables are kept.
        modules = list(policy.modules())
        self._tables = [table for each in modules for table in (each._modules, each._parameters) if table]
        self._members = self._present()
        self._frozen = [weight for weight in policy.parameters() if not weight.requires_grad]

    def has_changed(self) -> bool:
        """Tell whether the optimisers must be bound anew. Refuse networks that could be saved but never loaded."""
        present = self._present()
        if len(present) == len(self._members) and all(map(operator.is_, present, self._members)):
            return any(weight.requires_grad for weight in self._frozen)
        for name, _ in sorted(set(_shapes(self._policy).items()) ^ set(self._shapes.items())):
            raise DreamerError(
                f"The policy's {name} was added, removed or resized after the agent was built, so load() could not "
                "build it again. Make the change in the __init__ of a DreamerPolicy subclass, and pass that as the "
                "policy. For an encoder or a head, see features_extractor_class and auxiliary_loss_class."
            )
        return True

    def _present(self) -> list[object]:
        return list(chain.from_iterable([table.values() for table in self._tables]))


def _shapes(policy: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in policy.named_parameters()}
