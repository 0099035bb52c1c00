"""A recorded computation: steps over views of buffers, with no tensor of the recording kept alive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_dreamer.runtime.native.formulas import INPUTS

TYPES = {torch.float32: 0, torch.float64: 1, torch.int64: 2, torch.bool: 3, torch.uint8: 3}  # as in instruction.h
AXES = 4


class NoKernel(Exception):
    """The kernels cannot do this operation on these operands, so PyTorch will."""


@dataclass(eq=False, slots=True)
class Buffer:
    """One storage."""

    size: int  # bytes
    storage: torch.UntypedStorage | None  # if it outlives a call, as weights do; otherwise it gets a place in an arena
    writes: int = 0


@dataclass(frozen=True, slots=True)
class View:
    """A tensor's place in its buffer, in elements."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Step:
    """One instruction for a kernel, or one call back into Python."""

    action: str | Callable[..., Any]
    operands: Sequence[View | None]
    results: int  # how many of the first operands it writes
    sizes: tuple[int, ...] = ()  # of a kernel's axes
    arguments: Any = None  # of a call, with views in place of tensors

    def buffers(self) -> list[Buffer]:
        """List what it reads or writes."""
        return [view.buffer for view in self.operands if view is not None]

    def written(self) -> list[Buffer]:
        """List what it writes."""
        return [view.buffer for view in self.operands[: self.results] if view is not None]


@dataclass
class Tape:
    """Takes steps in terms of tensors, of which only the places and shapes matter.

    :param panel: The width of the panels that a product's right side is packed in
    """

    panel: int
    steps: list[Step] = field(default_factory=list)
    _buffers: dict[StorageWeakRef, Buffer] = field(default_factory=dict)  # a weak key keeps its address from reuse
    _constants: dict[Any, Tensor] = field(default_factory=dict)
    _packed: dict[tuple[View, int], View] = field(default_factory=dict)

    def buffer(self, tensor: Tensor, is_new: bool = False) -> Buffer:
        """Find a tensor's buffer. One that no step made is taken to outlive the call."""
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(key := StorageWeakRef(storage))) is None:
            buffer = self._buffers[key] = Buffer(storage.nbytes(), None if is_new else storage)
        return buffer

    def view(self, tensor: Tensor) -> View:
        """Describe a tensor."""
        return View(self.buffer(tensor), tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def empty(self, shape: Sequence[int]) -> Tensor:
        """Make room for an intermediate float32 result."""
        self.buffer(tensor := torch.empty(shape, dtype=torch.float32, device="cpu"), is_new=True)
        return tensor

    def constant(self, value: float, dtype: torch.dtype = torch.float32, count: int = 1) -> Tensor:
        """Give a number as a tensor (count,)."""
        if (key := (repr(value), dtype, count)) not in self._constants:
            self._constants[key] = torch.full((count,), value, dtype=torch.float64, device="cpu").to(dtype)
        return self._constants[key]

    def dense(self, tensor: Tensor) -> Tensor:
        """Give a tensor as contiguous float32."""
        if tensor.dtype == torch.float64 or not tensor.numel():
            raise NoKernel
        is_dense = tensor.dtype == torch.float32 and tensor.is_contiguous()
        return tensor if is_dense else self.apply("identity", None, tensor)

    def kernel(self, name: str, sizes: Sequence[int], results: Sequence[Tensor | None], *inputs: Tensor | None) -> None:
        """Run a kernel that knows the layout of its dense float32 operands."""
        if any(x is not None and (x.dtype != torch.float32 or not x.is_contiguous()) for x in (*results, *inputs)):
            raise NoKernel
        views = [None if x is None else self._along(x, ()) for x in (*results, *inputs)]
        self._add(Step(name, views, len(results), _padded(sizes, 1)))

    def apply(self, formula: str, result: Tensor | None, *inputs: Any) -> Tensor:
        """Compute a formula of tensors and numbers, with broadcasting, in ``result`` or else in a new tensor."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        result = self.empty(torch.broadcast_tensors(*tensors)[0].shape) if result is None else result
        dtypes = {x.dtype for x in (result, *tensors)}
        fits = len(inputs) == INPUTS[formula] and all(isinstance(x, Tensor | int | float) for x in inputs)
        if not fits or not dtypes <= TYPES.keys() or result.dtype == torch.uint8:
            raise NoKernel
        if not result.numel():
            return result
        is_wide = torch.float64 in dtypes or (torch.int64 in dtypes and torch.float32 not in dtypes)
        dtype, suffix = (torch.float64, "double") if is_wide else (torch.float32, "float")
        operands = [result, *(x if isinstance(x, Tensor) else self.constant(x, dtype)[0] for x in inputs)]
        sizes, strides = _merged_axes(result.shape, [x.expand(result.shape).stride() for x in operands])
        name = "copy_to_float" if (formula, result.dtype) == ("identity", torch.float32) else f"{formula}_{suffix}"
        self._add(Step(name, list(map(self._along, operands, strides)), 1, _padded(sizes, 1)))
        return result

    def product(self, result: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        """Compute left @ right + addend, all (batch, rows, columns)."""
        batch, rows, columns = result.shape
        if result.dtype != torch.float32 or not left.numel() or not right.numel():
            raise NoKernel
        sizes, side = (batch, rows, columns, left.shape[2]), self.view(right)
        if (key := (side, side.buffer.writes)) not in self._packed:
            size = 4 * batch * math.ceil(columns / self.panel) * self.panel * left.shape[2]
            self._packed[key] = View(Buffer(size, None), torch.float32, 0, (), _padded((), 0))
            source = self._along(right, (right.stride(0), 0, right.stride(2), right.stride(1)))
            self._add(Step("pack", [self._packed[key], source], 1, (batch, 1, *sizes[2:])))
        operands = [
            self._along(result, (*result.stride(), 0)),
            self._along(left, (*left.stride()[:2], 0, left.stride(2))),
            self._packed[key],
            None if addend is None else self._along(addend, (*addend.stride(), 0)),
        ]
        self._add(Step("product", operands, 1, sizes))

    def call(self, function: Callable[..., Any], written: Sequence[Tensor], *arguments: Any) -> None:
        """Call Python with the tensors of the moment."""
        views = tree_map_only(Tensor, self.view, arguments)
        read = [leaf for leaf in tree_leaves(views) if isinstance(leaf, View)]
        self._add(Step(function, [*map(self.view, written), *read], len(written), arguments=views))

    def _along(self, tensor: Tensor, strides: Sequence[int]) -> View:
        return View(self.buffer(tensor), tensor.dtype, int(tensor.storage_offset()), (), _padded(strides, 0))

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        for buffer in step.written():
            buffer.writes += 1


def _padded(values: Sequence[int], filler: int) -> tuple[int, ...]:
    if len(values) > AXES:
        raise NoKernel
    return (filler,) * (AXES - len(values)) + tuple(values)


def _merged_axes(shape: Sequence[int], strides: list[tuple[int, ...]]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Order the axes as the first operand lies in memory, and join neighbours that all operands step through evenly."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[0][axis]):
        step = [each[axis] for each in strides]
        if steps and steps[-1] == [shape[axis] * each for each in step]:
            sizes[-1], steps[-1] = sizes[-1] * shape[axis], step
        else:
            sizes.append(shape[axis])
            steps.append(step)
    return sizes, list(zip(*steps, strict=True)) or [()] * len(strides)
