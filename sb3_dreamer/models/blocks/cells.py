"""The three recurrent cells: h' = f(h, z, a), on (N, ...) tensors."""

import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import BLOCKS
from sb3_dreamer.models.blocks.layers import LayerFactory, LayerNorm


def _tanh(x: Tensor) -> Tensor:
    # On a CPU, PyTorch's tanh is several times slower than its sigmoid.
    return 2 * (2 * x).sigmoid() - 1


def _gated_update(recurrent: Tensor, gates: Tensor) -> Tensor:
    reset, candidate, update = gates.float().chunk(3, -1)
    # The -1 biases a new cell towards keeping its state.
    return torch.lerp(recurrent, _tanh(reset.sigmoid() * candidate), (update - 1).sigmoid())


class Cell(nn.Module):
    """The interface of a cell."""

    def embed_action(self, action: Tensor) -> Tensor:
        """Do the work on actions that needs no state, so that a scan can do it once for all steps."""
        return action


class GRU(Cell):
    """The GRU of ``torch.nn.GRUCell`` behind one hidden layer."""

    def __init__(self, layers: LayerFactory, size: int, stochastic_size: int, action_size: int, width: int) -> None:
        super().__init__()
        self.input = layers.hidden(stochastic_size + action_size, width)
        self.from_input = layers.linear(width, 3 * size)
        self.from_state = layers.linear(size, 3 * size)
        nn.init.orthogonal_(self.from_state.weight)

    def forward(self, recurrent: Tensor, stochastic: Tensor, action: Tensor) -> Tensor:
        inputs = self.input(torch.cat([stochastic, action], -1))
        from_input, from_state = self.from_input(inputs).float(), self.from_state(recurrent).float()
        reset, keep, candidate = zip(from_input.chunk(3, -1), from_state.chunk(3, -1), strict=True)
        proposal = _tanh(torch.addcmul(candidate[0], (reset[0] + reset[1]).sigmoid(), candidate[1]))
        return torch.lerp(proposal, recurrent, (keep[0] + keep[1]).sigmoid())


class NormalizedGRU(Cell):
    """A GRU with one linear map and one LayerNorm for all three gates."""

    def __init__(self, layers: LayerFactory, size: int, stochastic_size: int, action_size: int, width: int) -> None:
        super().__init__()
        self.input = layers.hidden(stochastic_size + action_size, width)
        self.gates = layers.linear(width + size, 3 * size)
        self.norm = LayerNorm(3 * size, eps=1e-3)

    def forward(self, recurrent: Tensor, stochastic: Tensor, action: Tensor) -> Tensor:
        inputs = self.input(torch.cat([stochastic, action], -1))
        return _gated_update(recurrent, self.norm(self.gates(torch.cat([inputs, recurrent], -1))))


class BlockGRU(Cell):
    """A GRU in eight blocks, which meet only through a narrow shared input."""

    def __init__(self, layers: LayerFactory, size: int, stochastic_size: int, action_size: int, width: int) -> None:
        super().__init__()
        self.recurrent_input = layers.hidden(size, width)
        self.stochastic_input = layers.hidden(stochastic_size, width)
        self.action_input = layers.hidden(action_size, width)
        # Block j maps [its part of h, the shared input]. The shared share of all eight is one dense product.
        fan_in = size + BLOCKS * 3 * width
        self.own = layers.block_linear(size, size, bias=False, fan_in=fan_in)
        self.shared = layers.linear(3 * width, size, fan_in=fan_in)
        self.activation = nn.Sequential(*layers.activation(size))
        self.gates = layers.block_linear(size, 3 * size)

    def embed_action(self, action: Tensor) -> Tensor:
        return self.action_input(action)

    def forward(self, recurrent: Tensor, stochastic: Tensor, action: Tensor) -> Tensor:
        shared = self.shared(
            torch.cat([self.recurrent_input(recurrent), self.stochastic_input(stochastic), action], -1)
        )
        hidden = self.activation((shared.unflatten(-1, (BLOCKS, -1)) + self.own(recurrent)).flatten(-2))
        return _gated_update(recurrent.unflatten(-1, (BLOCKS, -1)), self.gates(hidden)).flatten(-2)


CELLS = {"gru": GRU, "normalized_gru": NormalizedGRU, "block_gru": BlockGRU}
