"""Matrix products, through the faster of PyTorch's two CPU libraries.

PyTorch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. There, oneDNN gives the
same products at twice the rate. The choice depends on the processor and the shapes, never on a timing, so runs repeat.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
_SMALLEST_PRODUCT = 4_000_000  # multiplications; below this, oneDNN's set-up costs more than it saves
_CONV_BATCH = 16  # with fewer images, PyTorch runs a 1 x 1 convolution through MKL on one thread


def _use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        PREFER_ONEDNN
        and not torch.compiler.is_exporting()  # ONNX has no such operator, and the size test would limit the batch
        and x.numel() // x.shape[-1] * weight.numel() >= _SMALLEST_PRODUCT
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


# The compiler knows oneDNN's own operator only for frozen weights. Under a name of ours, it is simply called.
_LIBRARY = torch.library.Library("sb3_dreamer", "FRAGMENT")
_LIBRARY.define("onednn_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor")


def _run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _shape_only(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


_LIBRARY.impl("onednn_linear", _run, "CPU")
_LIBRARY.impl("onednn_linear", _shape_only, "Meta")


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (torch.ops.sb3_dreamer.onednn_linear if torch.compiler.is_compiling() else _run)(x, weight, bias)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        # With over two axes the result is a view, which autograd would not let an activation overwrite.
        return _onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x = _onednn_linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        for_weight, gradient = None, gradient.reshape(-1, len(weight))
        if ctx.needs_input_grad[1]:
            x = x.reshape(len(gradient), -1)
            # The first operand is copied to undo its transpose, so let that be the narrower one.
            narrow_output = weight.shape[0] <= weight.shape[1]
            for_weight = _onednn_linear(gradient.T, x.T) if narrow_output else _onednn_linear(x.T, gradient.T).T
        return for_x, for_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x W' + b, as ``torch.nn.functional.linear``."""
    if not _use_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _OneDNNLinear.apply(x, weight, bias)


def block_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Map each block of ``x`` (N, blocks * I) by its own ``weight`` (blocks, O, I) and ``bias`` (blocks, O).

    The result is (N, blocks, O).
    """
    blocks, outputs, inputs = weight.shape
    if _use_onednn(x, weight) and len(x) % _CONV_BATCH == 0:
        pixels = x.reshape(_CONV_BATCH, -1, 1, blocks * inputs).movedim(-1, 1)
        kernel = weight.view(-1, 1, 1, inputs).movedim(-1, 1)
        result = F.conv2d(pixels, kernel, None if bias is None else bias.flatten(), groups=blocks)
        return result.movedim(1, -1).reshape(-1, blocks, outputs)
    parts = x.view(-1, blocks, inputs).transpose(0, 1)
    return (parts.bmm(weight.mT) if bias is None else bias.unsqueeze(1).baddbmm(parts, weight.mT)).transpose(0, 1)
