"""Our weights in the peers' layouts, and the peers' gradients and random draws in ours.

Both peers order features as [z, h], classes within variables, and images as (channels, height, width). Ours are
[h, z], variables within classes, and (height, width, channels).
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.agreement.cases import CLASSES, RECURRENT, ROWS, SEQUENCES, VARIABLES, WIDTH, Case, Tensors

HORIZON = 15


def transposed(rows: int, columns: int) -> Tensor:
    """Give the indices that read a flat (rows, columns) array as a flat (columns, rows) one."""
    return torch.arange(rows * columns).view(rows, columns).T.flatten()


class Translation:
    """Fills a peer's modules from our weights. It only reorders and joins them, so autograd carries gradients back."""

    def __init__(self, case: Case, weights: Tensors) -> None:
        self.weights = weights
        self._pairs: list[tuple[nn.Parameter, Tensor]] = []
        # Each of these lists, in the peer's order, the positions that the entries have in ours.
        self.z = torch.arange(VARIABLES) if case.version == 1 else transposed(CLASSES, VARIABLES)
        self.z_parameters = torch.arange(2 * VARIABLES) if case.version == 1 else self.z
        self.features = torch.cat([RECURRENT + self.z, torch.arange(RECURRENT)])
        vector = torch.arange(WIDTH * ("vector" in case.observes))
        image = transposed(16, 4 * case.conv_depth) if case.version == 3 else transposed(4, 8 * case.conv_depth)
        self.embedding = torch.cat([len(vector) + image, vector]) if "image" in case.observes else vector

    def layers(self, module: str, inputs: Tensor | None = None, outputs: Tensor | None = None) -> list[Tensor]:
        """List the parameters of one of our modules, with its first inputs and its outputs reordered."""
        tensors = [weight for name, weight in self.weights.items() if f".{module}." in f".{name}"]
        if inputs is not None:
            tensors[0] = torch.cat([tensors[0][:, inputs], tensors[0][:, len(inputs) :]], 1)
        if outputs is not None:
            tensors[-2:] = [tensor[outputs] for tensor in tensors[-2:]]
        return tensors

    def posterior(self) -> list[Tensor]:
        """List the posterior's parameters, with its first layer in one piece."""
        [from_recurrent] = self.layers("rssm.from_recurrent")
        from_embedding, bias = self.layers("rssm.from_embedding", self.embedding)
        rest = self.layers("posterior_net", outputs=self.z_parameters)
        return [torch.cat([from_recurrent, from_embedding], 1), bias, *rest]

    def gru(self) -> list[Tensor]:
        """List V1's GRU as ``torch.nn.GRUCell`` does: both weights, then both biases."""
        pairs = zip(self.layers("cell.from_input"), self.layers("cell.from_state"), strict=True)
        return [tensor for pair in pairs for tensor in pair]

    def fill(self, module: nn.Module, tensors: Iterable[Tensor]) -> None:
        """Set all of a peer's module's parameters, in their order."""
        for parameter, tensor in zip(module.parameters(), tensors, strict=True):
            if parameter.shape != tensor.shape:
                raise ValueError(f"{module} has a parameter of shape {parameter.shape}, and ours is {tensor.shape}.")
            parameter.data.copy_(tensor.detach())
            self._pairs.append((parameter, tensor))

    def gradients(self, theirs: dict[nn.Parameter, Tensor | None]) -> Tensors:
        """Give the peer's gradients under the names and in the layouts of our parameters."""
        for parameter, tensor in self._pairs:
            if parameter in theirs:
                tensor.backward(torch.zeros_like(tensor) if theirs[parameter] is None else theirs[parameter])
        return {f"gradient/{name}": weight.grad for name, weight in self.weights.items() if weight.grad is not None}


class Draws(TorchFunctionMode):
    """Watches a peer draw from its own distributions, and notes the noise from which ours would draw the same."""

    def __init__(self) -> None:
        super().__init__()
        self.noise: list[Tensor] = []
        self._exponential: Tensor | None = None

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name in ("normal_", "randn_like", "uniform_"):
            self.noise.append(result.clone())
        elif name == "normal":
            self.noise.append((result - args[0]) / args[1])
        elif name == "multinomial":
            self._note_class(args[0], result)
        elif name == "exponential_":
            self._exponential = result
        elif name == "div" and args[1] is self._exponential:  # argmax(p / exponential) draws a class from p
            self._note_class(args[0], result.argmax(-1, keepdim=True))
        return result

    def _note_class(self, probs: Tensor, index: Tensor) -> None:
        # We draw classes by the inverse distribution function. The middle of a class's interval is safe from rounding.
        self.noise.append((probs.cumsum(-1) - probs / 2).gather(-1, index).detach())

    def as_ours(self, draws_per_row: int, starts: int) -> Tensors:
        """Sort the draws of one update: those of each replayed row, the posterior's last, then of imagination."""
        observed, imagined = self.noise[: ROWS * draws_per_row], self.noise[ROWS * draws_per_row :][: 2 * HORIZON]
        return {
            "noise/posterior": torch.stack(observed[draws_per_row - 1 :: draws_per_row]).view(ROWS, SEQUENCES, -1),
            "noise/action": torch.stack(imagined[::2]).view(HORIZON, starts, -1),
            "noise/prior": torch.stack(imagined[1::2]).view(HORIZON, starts, -1),
        }
