"""From PyTorch's operations to the kernels' steps.

A lowering takes the tape, the operation's result and its arguments, all of them and in order. It raises ``NoKernel``
for a case that it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sb3_dreamer.runtime.native.formulas import FORMULAS
from sb3_dreamer.runtime.native.tape import NoKernel, Tape

Lowering = Callable[..., object]
LOWERINGS: dict[str, Lowering] = {}  # by the operation's name, without the underscore of its in-place form

_WIDEST_PRODUCT = 512  # of its narrowest side; past this, PyTorch's library is better


def _lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NoKernel


def _formula(name: str, tape: Tape, result: Tensor, *inputs: Any) -> None:
    tape.apply(name, result, *inputs)


def _of_booleans(name: str, tape: Tape, result: Tensor, *inputs: Any) -> None:
    _require(result.dtype == torch.bool)
    tape.apply(name, result, *inputs)


def _filled(value: float, tape: Tape, result: Tensor, *_: Any) -> None:
    tape.apply("identity", result, value)


def _copy_of(position: int, tape: Tape, result: Tensor, *arguments: Any) -> None:
    tape.apply("identity", result, arguments[position])


def _for_each(name: str, tape: Tape, results: Any, tensors: list[Tensor], other: Any, *alpha: float) -> None:
    _require(results is None)  # in place
    for index, tensor in enumerate(tensors):
        tape.apply(name, tensor, tensor, other[index] if isinstance(other, list | tuple) else other, *alpha)


LOWERINGS |= {name: partial(_formula, name) for name in FORMULAS}
LOWERINGS |= {"clamp_min": LOWERINGS["maximum"], "clamp_max": LOWERINGS["minimum"]}
LOWERINGS |= {f"bitwise_{name}": partial(_of_booleans, f"logical_{name}") for name in ("not", "and", "or")}
LOWERINGS |= {f"_foreach_{name}": partial(_for_each, name) for name in ("sub", "mul", "div")}
LOWERINGS |= dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_filled, 0))
LOWERINGS |= dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1))
LOWERINGS |= dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), partial(_copy_of, 0))
LOWERINGS |= dict.fromkeys(("copy", "fill", "full", "full_like"), partial(_copy_of, 1))
LOWERINGS |= dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), lambda *_: None)


@_lowers("arange")
def _constant(tape: Tape, result: Tensor, *_: Any) -> None:
    tape.apply("identity", result, result.clone())


@_lowers("clamp")
def _clamp(tape: Tape, result: Tensor, x: Tensor, low: Any, high: Any) -> None:
    tape.apply("clamp", result, x, -math.inf if low is None else low, math.inf if high is None else high)


@_lowers("pow")
def _power(tape: Tape, result: Tensor, base: Any, exponent: Any) -> None:
    shortcuts = {1: ("identity", base), 2: ("mul", base, base)}
    name, *inputs = shortcuts.get(exponent, ("power", base, exponent))
    tape.apply(name, result, *inputs)


@_lowers("nan_to_num")
def _nan_to_num(tape: Tape, result: Tensor, *inputs: Any) -> None:
    tape.apply("nan_to_num", result, *inputs)


@_lowers("elu_backward")
def _elu_backward(tape: Tape, result: Tensor, gradient: Tensor, *arguments: Any) -> None:
    *scales, is_result, x = arguments
    _require(scales == [1, 1, 1])
    tape.apply("elu_slope_from_result" if is_result else "elu_slope", result, gradient, x)


@_lowers("mse_loss", "mse_loss_backward")
def _squared_error(tape: Tape, result: Tensor, *arguments: Any) -> None:
    *inputs, reduction = arguments
    _require(not reduction)
    tape.apply("squared_difference" if len(inputs) == 2 else "scaled_difference", result, *inputs)


@_lowers("binary_cross_entropy_with_logits")
def _logit_cross_entropy(tape: Tape, result: Tensor, logit: Tensor, target: Tensor, *options: Any) -> None:
    _require(all(option is None for option in options[:2]) and not options[2])
    tape.apply("logit_cross_entropy", result, logit, target)


@_lowers("cat")
def _cat(tape: Tape, result: Tensor, parts: list[Tensor], axis: int) -> None:
    parts = [part for part in parts if part.numel()]
    _require(parts)
    for place, part in zip(result.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        tape.apply("identity", place, part)


@_lowers("constant_pad_nd")
def _pad(tape: Tape, result: Tensor, x: Tensor, padding: list[int], value: float) -> None:
    _require(len(padding) == 2 and min(padding) >= 0)
    tape.apply("identity", result, value)
    tape.apply("identity", result.narrow(-1, padding[0], x.shape[-1]), x)


@_lowers("stack")
def _stack(tape: Tape, result: Tensor, parts: list[Tensor], axis: int) -> None:
    for place, part in zip(result.unbind(axis), parts, strict=True):
        tape.apply("identity", place, part)


def _scattered(view: Callable[..., Tensor], tape: Tape, result: Tensor, gradient: Tensor, _: Any, *where: int) -> None:
    tape.apply("identity", result, 0)
    tape.apply("identity", view(result, *where), gradient)


LOWERINGS["slice_backward"] = partial(_scattered, torch.ops.aten.slice)
LOWERINGS["select_backward"] = partial(_scattered, torch.select)


@_lowers("addmm", "baddbmm")
def _product_plus(tape: Tape, result: Tensor, addend: Tensor, left: Tensor, right: Tensor, *factors: float) -> None:
    _require(factors == (1, 1))
    _product(tape, result, left, right, addend)


@_lowers("mm", "bmm")
def _product(tape: Tape, result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None) -> None:
    _require(min(*left.shape[-2:], right.shape[-1]) <= _WIDEST_PRODUCT and isinstance(addend, Tensor | None))
    matrices = [result, left, right] + ([] if addend is None else [addend.expand_as(result)])
    matrices = [x if x.ndim == 3 else x[None] for x in matrices]
    if result.shape[-2] <= 4:  # packing the weights would cost more than the product, so pack the rows
        matrices = [x.mT for x in (matrices[0], matrices[2], matrices[1], *matrices[3:])]
    tape.product(matrices[0], matrices[1], matrices[2], None if addend is None else matrices[3])


def _along(tape: Tape, kernel: str, result: Tensor, x: Tensor, first: int, last: int) -> Tensor:
    """Run a kernel of reductions.h along the axes from ``first`` to ``last``."""
    sizes = [math.prod(part) for part in (x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :])]
    _require(result.dtype != torch.float64 and (x.dtype != torch.int64 or kernel == "largest"))
    direct = result if result.dtype == torch.float32 and result.is_contiguous() else tape.empty(result.shape)
    tape.kernel(kernel, sizes, [direct], tape.dense(x))
    return result if direct is result else tape.apply("identity", result, direct)


def _reduced(tape: Tape, kernel: str, result: Tensor | None, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """Reduce some axes, or all. A new result keeps them, with size 1."""
    x = x if x.ndim else x[None]
    axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    together = 1 + sum(axis == axes[0] + index for index, axis in enumerate(axes[1:], 1))
    if together < len(axes):
        x = _reduced(tape, kernel, None, x, axes[together:])
    if result is None:
        result = tape.empty([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return _along(tape, kernel, result, x, axes[0], axes[together - 1])


@_lowers("sum")
def _sum(tape: Tape, result: Tensor, x: Tensor, axes: Any, *_: Any) -> None:
    _require(x.is_floating_point() or x.numel() < 2**16)  # counts must stay exact in float32
    _reduced(tape, "sum", result, x, axes if isinstance(axes, list | tuple) else None)


@_lowers("amax")
def _largest(tape: Tape, result: Tensor, x: Tensor, axes: list[int], *_: Any) -> None:
    _require(x.dtype == torch.float32)
    _reduced(tape, "largest", result, x, axes)


@_lowers("mean")
def _mean(tape: Tape, result: Tensor, x: Tensor, *arguments: Any) -> None:
    _sum(tape, result, x, *arguments)
    tape.apply("div", result, result, x.numel() / result.numel())


@_lowers("dot")
def _dot(tape: Tape, result: Tensor, left: Tensor, right: Tensor) -> None:
    _require(result.dtype == torch.float32)
    _reduced(tape, "sum", result, tape.apply("mul", None, left, right), None)


@_lowers("_foreach_norm")
def _norms(tape: Tape, results: list[Tensor], tensors: list[Tensor], order: float, _: Any) -> None:
    _require(order == 2)
    for result, tensor in zip(results, tensors, strict=True):
        _dot(tape, result, tensor, tensor)
        tape.apply("sqrt", result, result)


def _running(kernel: str, tape: Tape, result: Tensor, x: Tensor, axis: int, _: Any) -> None:
    _require(x.ndim and x.is_floating_point())
    _along(tape, kernel, result, x, axis % x.ndim, axis % x.ndim)


LOWERINGS |= {name: partial(_running, name) for name in ("cumsum", "cumprod")}


@_lowers("argmax")
def _argmax(tape: Tape, result: Tensor, x: Tensor, axis: int | None, _: bool) -> None:
    _require(axis is not None and x.dtype == torch.float32 and x.ndim)
    assert axis is not None
    x = x.movedim(axis, -1)
    is_lower = tape.apply("lt", None, x, _reduced(tape, "largest", None, x, [-1]))
    # The first of the largest has the largest negated index.
    ranks = tape.apply("where", None, is_lower, -math.inf, -torch.arange(x.shape[-1], dtype=torch.float32))
    tape.apply("neg", result, _reduced(tape, "largest", None, ranks, [-1]).view(result.shape))


def _shifted_exponentials(tape: Tape, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Give the maximum m, e^(x - m) and its sum."""
    shift = tape.apply("zero_if_infinite", None, _reduced(tape, "largest", None, x, axes))
    powers = tape.apply("exp_of_difference", None, x, shift)
    return shift, powers, _reduced(tape, "sum", None, powers, axes)


@_lowers("_softmax")
def _softmax(tape: Tape, result: Tensor, x: Tensor, axis: int, _: bool) -> None:
    tape.apply("div", result, *_shifted_exponentials(tape, x, [axis])[1:])


@_lowers("_log_softmax")
def _log_softmax(tape: Tape, result: Tensor, x: Tensor, axis: int, _: bool) -> None:
    shift, _powers, total = _shifted_exponentials(tape, x, [axis])
    tape.apply("log_share", result, x, shift, tape.apply("log", None, total))


@_lowers("logsumexp")
def _logsumexp(tape: Tape, result: Tensor, x: Tensor, axes: list[int], _: bool) -> None:
    shift, _powers, total = _shifted_exponentials(tape, x, axes)
    tape.apply("log_plus", result, total.view(result.shape), shift.view(result.shape))


@_lowers("_softmax_backward_data")
def _softmax_backward(tape: Tape, result: Tensor, gradient: Tensor, probs: Tensor, axis: int, _: Any) -> None:
    _require(result.dtype == torch.float32)
    mean = _reduced(tape, "sum", None, tape.apply("mul", None, gradient, probs), [axis])
    tape.apply("softmax_slope", result, gradient, probs, mean)


@_lowers("_log_softmax_backward_data")
def _log_softmax_backward(tape: Tape, result: Tensor, gradient: Tensor, logs: Tensor, axis: int, _: Any) -> None:
    tape.apply("log_softmax_slope", result, gradient, logs, _reduced(tape, "sum", None, gradient, [axis]))


@_lowers("native_layer_norm")
def norm(tape: Tape, results: Sequence[Any], x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> None:
    """Give ``results`` (y, mean, 1 / std). Without the mean it is RMSNorm."""
    _require(weight is not None)
    width = math.prod(shape)
    bias = tape.constant(0, count=width) if bias is None else bias
    tape.kernel("norm", (x.numel() // width, width), results, tape.dense(x), weight, bias, tape.constant(eps))


@_lowers("native_layer_norm_backward")
def norm_backward(
    tape: Tape, results: Sequence[Any], gradient: Tensor, x: Tensor, shape: list[int], *rest: Any
) -> None:
    """Give ``results``: the gradients of x, the weight and the bias, each if it is not ``None``."""
    (mean, gain, weight, *_), (of_x, *of_parameters) = rest, results
    _require(weight is not None)
    sizes, inputs = (x.numel() // weight.numel(), weight.numel()), (tape.dense(gradient), tape.dense(x), mean, gain)
    if of_x is not None:
        tape.kernel("norm_input_gradient", sizes, [of_x], *inputs, weight)
    if any(each is not None for each in of_parameters):
        places = [tape.empty(shape) if each is None else each for each in of_parameters]
        tape.kernel("norm_weight_gradient", sizes, places, *inputs)
