"""Tidying a tape, and giving its intermediate results their places in memory."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from sb3_dreamer.runtime.native.tape import Buffer, Step, View

_CACHE_LINE = 64


def without_unused(steps: Sequence[Step], results: set[Buffer]) -> list[Step]:
    """Drop the kernels' steps that lead to no result and change nothing that lasts."""
    needed, kept = set(results), []
    for step in reversed(steps):
        if callable(step.action) or any(each in needed or each.storage is not None for each in step.written()):
            needed.update(step.buffers())
            kept.append(step)
    return kept[::-1]


def with_sums_in_products(steps: Sequence[Step], results: set[Buffer], one: Buffer) -> list[Step]:
    """Let a product add itself to a sum. Autograd adds up a weight's gradient in this way, at each step of a scan.

    :param one: The constant 1, which a plain sum has as its factor
    """
    uses = _uses(steps, results)
    products: dict[Buffer, Step] = {}  # whose operands have not changed since
    merged: dict[Step, Step | None] = {}
    for step in steps:
        if step.action == "add_float" and step.buffers()[3] is one:
            total, *terms, _ = filter(None, step.operands)
            for term, other in (terms[::-1], terms):
                product = products.get(term.buffer)
                if product and uses[term.buffer] == 2 and all(_is_whole(step, x, term) for x in (total, *terms)):
                    layout, left, right, _ = product.operands
                    assert layout is not None
                    operands = [replace(layout, buffer=total.buffer), left, right, replace(layout, buffer=other.buffer)]
                    merged |= {product: None, step: replace(product, operands=operands)}
                    break
        for buffer in step.written():
            if buffer.writes > 1 or buffer.storage is not None:
                products = {key: each for key, each in products.items() if buffer not in each.buffers()}
        if step.action == "product" and step.operands[3] is None:
            products[step.written()[0]] = step
    return _replaced(steps, merged)


def with_activations_in_norms(steps: Sequence[Step], results: set[Buffer]) -> list[Step]:
    """Let a norm apply the SiLU after it. What lies between them is not kept, since the gradient works it out again."""
    uses, merged = _uses(steps, results), dict[Step, Step | None]()
    gradients = {
        pair[0].buffers()[2]: pair for pair in _neighbours(steps, "silu_backward_float", "norm_input_gradient")
    }
    for norm, silu in _neighbours(steps, "norm", "silu_float"):
        normed, *rest = norm.operands
        assert normed is not None
        backward = gradients.get(normed.buffer, ())
        are_whole = all(_is_whole(step, x, normed) for step in (silu, *backward[:1]) for x in step.operands if x)
        if uses[normed.buffer] != 2 + bool(backward) or not are_whole:
            continue
        merged |= {norm: None, silu: replace(norm, action="norm_silu", operands=[silu.operands[0], *rest])}
        if backward:
            slope, gradient = backward
            of_x, of_normed, *inputs = gradient.operands
            is_read = uses[slope.written()[0]] > 2  # for the gradient of the norm's weights
            operands = [of_x, of_normed if is_read else None, *inputs, norm.operands[5], slope.operands[1]]
            merged |= {slope: None, gradient: Step("norm_silu_gradient", operands, 2, gradient.sizes)}
    return _replaced(steps, merged)


def _neighbours(steps: Sequence[Step], first: str, second: str) -> list[tuple[Step, Step]]:
    """Find the steps of two kinds that follow each other, where the second's first input is the first's result."""
    pairs = [(one, other) for one, other in pairwise(steps) if (one.action, other.action) == (first, second)]
    return [(one, other) for one, other in pairs if one.buffers()[0] is other.buffers()[1]]


def _uses(steps: Sequence[Step], results: set[Buffer]) -> Counter[Buffer]:
    return Counter(buffer for step in steps for buffer in step.buffers()) + Counter(results)


def _replaced(steps: Sequence[Step], by: dict[Step, Step | None]) -> list[Step]:
    return [each for step in steps if (each := by.get(step, step)) is not None]


def _is_whole(step: Step, view: View, like: View) -> bool:
    """Tell whether a step runs straight through all of a buffer that is like another."""
    is_alike = (view.buffer.size, view.dtype) == (like.buffer.size, like.dtype)
    return is_alike and view.strides == (0, 0, 0, 1) and 4 * step.sizes[3] == view.buffer.size


def places(steps: Sequence[Step], results: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Give each intermediate buffer an offset in one arena, and give the arena's size.

    A buffer takes the place that was last given up by one of its size, which is likely to be still in the cache.
    """
    last_use = {buffer: step for step in steps for buffer in step.buffers() if buffer not in results}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0

    def place(buffer: Buffer) -> None:
        nonlocal end
        if buffer.storage is None and buffer not in offsets:
            if not free[buffer.size]:
                free[buffer.size].append(end)
                end += (buffer.size // _CACHE_LINE + 1) * _CACHE_LINE
            offsets[buffer] = free[buffer.size].pop()

    for step in steps:
        buffers = step.buffers()
        ending = [each for each in dict.fromkeys(buffers) if each.storage is None and last_use.get(each) is step]
        if (spent := _overwritable(step, ending)) in offsets and buffers[0] not in offsets and spent is not None:
            offsets[buffers[0]] = offsets[spent]
            ending.remove(spent)
        for buffer in buffers:
            place(buffer)
        for buffer in ending:
            free[buffer.size].append(offsets[buffer])
    for buffer in results - offsets.keys():
        free.clear()
        place(buffer)
    return offsets, end


def _overwritable(step: Step, ending: list[Buffer]) -> Buffer | None:
    """Find an input that nothing needs later, and of which each element is read just before the result's is written."""
    if callable(step.action) or not step.action.endswith(("_float", "product")):
        return None
    result, *inputs = step.operands
    assert result is not None
    for buffer in ending if result.buffer.storage is None else ():
        same_place = replace(result, buffer=buffer)
        readings = [(index, view) for index, view in enumerate(inputs) if view is not None and view.buffer is buffer]
        fits = all(view == same_place and (step.action != "product" or index == 2) for index, view in readings)
        if readings and fits and buffer.size == result.buffer.size:
            return buffer
    return None
