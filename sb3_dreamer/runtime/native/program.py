"""One recorded call, ready to be run again."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_dreamer.runtime.native import planning
from sb3_dreamer.runtime.native.recording import record
from sb3_dreamer.runtime.native.tape import AXES, TYPES, Step, Tape, View

_OPERAND_WORDS, _MOST_OPERANDS = 2 + AXES, 8  # as in instruction.h
_ELEMENTS_FOR_A_THREAD = 2048  # with fewer, handing them over costs more than it saves
_PRODUCTS_PER_ELEMENT = 16  # that take as long as one element of a formula


class Program:
    """Calling it repeats ``function(*arguments)`` on whatever the arguments' tensors and the weights then hold.

    :raises NotRecordable: If what the function does depends on those values
    """

    def __init__(self, library: ctypes.CDLL, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._library, tape = library, Tape(panel=2 * ctypes.c_int64.in_dll(library, "lanes").value)
        result = record(tape, function, arguments)
        results = {leaf.buffer for leaf in tree_leaves(result) if isinstance(leaf, View)}
        steps = planning.without_unused(tape.steps, results)
        steps = planning.with_sums_in_products(steps, results, tape.buffer(tape.constant(1)))
        steps = planning.with_activations_in_norms(steps, results)
        self._offsets, size = planning.places(steps, results)
        self._arena = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
        self._lasting = {buffer.storage for step in steps for buffer in step.buffers()}  # kept alive for the kernels
        self._result = tree_map_only(View, self._tensor, result)
        self._stages: list[Callable[[], object]] = []
        self.left_to_pytorch = [step.arguments[0] for step in steps if callable(step.action)]
        for is_call, group in itertools.groupby(steps, lambda step: callable(step.action)):
            stretch = list(group)
            self._stages += map(self._call, stretch) if is_call else [self._kernels(stretch)]
        del self._offsets

    def __call__(self) -> Any:
        """Run, and give tensors that the next run overwrites."""
        for stage in self._stages:
            stage()
        return self._result

    def _place(self, view: View) -> tuple[torch.UntypedStorage, int]:
        """Give a view's storage, and its offset there in elements."""
        if view.buffer.storage is not None:
            return view.buffer.storage, view.offset
        return self._arena, self._offsets[view.buffer] // view.dtype.itemsize + view.offset

    def _tensor(self, view: View) -> Tensor:
        return torch.empty(0, dtype=view.dtype, device="cpu").set_(*self._place(view), view.shape, view.strides)

    def _call(self, step: Step) -> Callable[[], object]:
        assert callable(step.action)
        return partial(step.action, *tree_map_only(View, self._tensor, step.arguments))

    def _kernels(self, steps: list[Step]) -> Callable[[], object]:
        table = np.array(list(map(self._instruction, steps)), np.int64)
        run, address, count = self._library.run, table.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(table))
        # Waking the other threads costs about as much as a few dozen of the parts that they would take.
        is_shared = (table[:, 1] - 1).sum() > 1000
        return lambda: run(address, count, ctypes.c_int64(torch.get_num_threads() if is_shared else 1))

    def _instruction(self, step: Step) -> list[int]:
        assert isinstance(step.action, str)
        elements = math.prod(step.sizes) // (_PRODUCTS_PER_ELEMENT if step.action == "product" else 1)
        kernel = ctypes.cast(getattr(self._library, step.action), ctypes.c_void_p).value or 0
        words = [kernel, max(1, elements // _ELEMENTS_FOR_A_THREAD), *step.sizes]
        for view in step.operands:
            if view is None:
                words += [0] * _OPERAND_WORDS
            else:
                storage, offset = self._place(view)
                words += [storage.data_ptr() + offset * view.dtype.itemsize, TYPES[view.dtype], *view.strides]
        return words + [0] * _OPERAND_WORDS * (_MOST_OPERANDS - len(step.operands))
