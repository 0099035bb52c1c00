"""Watching one call of a function, backward pass included, and writing its operations on a tape."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from sb3_dreamer.runtime.captured import NotRecordable, deferring_exchanges
from sb3_dreamer.runtime.native import lowering
from sb3_dreamer.runtime.native.tape import NoKernel, Tape

_LEAVING_PYTORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr}


def record(tape: Tape, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call ``function``, and give its result as views. Nothing that outlives the call is changed."""
    exchanges = deferring_exchanges(lambda exchange, tensors: tape.call(exchange, tensors, tensors))
    with exchanges, _FunctionWatcher(tape), _Recorder(tape):
        result = function(*arguments)
    return tree_map_only(Tensor, tape.view, result)


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _run_in_pytorch(operation: OpOverload, results: list[Tensor], arguments: Any, options: Any) -> None:
    for place, result in zip(results, _tensors(operation(*arguments, **options)), strict=False):
        place.copy_(result)


class _Recorder(TorchDispatchMode):
    """Sees operations below autograd. It runs each only to learn the layout of its result."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._record(operation, arguments, options or {})

    def _record(self, operation: OpOverload, arguments: Any, options: dict[str, Any]) -> Any:
        name, only_relabels = _described(operation)
        if only_relabels:
            return operation(*arguments, **options)
        tape, declared = self.tape, operation._schema.arguments
        values = [*arguments, *(options.get(each.name, each.default_value) for each in declared[len(arguments) :])]
        inputs = _tensors(values)
        if name == "index" and any(index.dtype in (torch.bool, torch.uint8) for index in inputs[1:]):
            raise NotRecordable("it indexes by a mask")
        if any(x.layout != torch.strided or not x.is_cpu for x in inputs):
            raise NotRecordable("it uses tensors that are sparse or on another device")
        # Batch norm moves its running statistics without declaring that it does.
        changed = _tensors(
            [
                value
                for value, each in zip(values, declared, strict=True)
                if each.is_write or each.name.startswith("running_")
            ]
        )
        result = self._rehearse(operation, arguments, options, changed)
        known = {tape.buffer(x) for x in inputs}
        made = [x for x in _tensors(result) if tape.buffer(x, is_new=True) not in known]
        has_no_out = not any(each.is_out for each in declared)
        if name in lowering.LOWERINGS and has_no_out:
            with suppress(NoKernel):  # any steps that it did add only write what PyTorch now overwrites
                lowering.LOWERINGS[name](tape, result, *values)
                return result
        places = _tensors(result) if made else []
        tape.call(_run_in_pytorch, [*made, *changed], operation, places, arguments, options)
        return result

    def _rehearse(self, operation: OpOverload, arguments: Any, options: Any, changed: list[Tensor]) -> Any:
        """Run an operation with copies in place of the lasting tensors that it changes."""
        copies = {id(x): (x, x.clone()) for x in changed if self.tape.buffer(x).storage is not None}
        if not copies:
            return operation(*arguments, **options)
        arguments, options = tree_map_only(Tensor, lambda x: copies.get(id(x), (x, x))[1], (arguments, options))
        originals = {id(copy): original for original, copy in copies.values()}
        return tree_map_only(Tensor, lambda x: originals.get(id(x), x), operation(*arguments, **options))


@functools.cache
def _described(operation: OpOverload) -> tuple[str, bool]:
    """Give an operation's name among the lowerings, and tell whether it leaves all memory as it is."""
    name, tags = operation.overloadpacket.__name__.removesuffix("_"), operation.tags
    if torch.Tag.nondeterministic_seeded in tags:
        raise NotRecordable(f"{operation} draws random numbers")
    reads_values = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    if (reads_values and name != "index") or name in ("resize", "set"):
        raise NotRecordable(f"{operation} depends on a tensor's values, or moves its memory")
    is_view = operation.is_view or torch.Tag.inplace_view in tags or name.startswith(("_unsafe_view", "unsafe_split"))
    return name if operation.namespace == "aten" else "", is_view or operation.namespace == "profiler"


class _FunctionWatcher(TorchFunctionMode):
    """Sees calls above autograd."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in _LEAVING_PYTORCH:
            raise NotRecordable(f"it calls {function.__name__}() on a tensor")
        if function is F.rms_norm:
            values: list[Any] = [*arguments, *(options or {}).values()]
            x, _, weight, eps = values
            if eps is not None and weight is not None and weight.ndim == 1 and x.dtype == torch.float32:
                return _RMSNorm.apply(x, weight, eps, self._tape)
        return function(*arguments, **(options or {}))


class _RMSNorm(torch.autograd.Function):
    """On a CPU, PyTorch breaks RMSNorm and its gradient into twenty operations before the recorder sees them."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float, tape: Tape) -> Tensor:
        with _disable_current_modes():
            y, gain = tape.empty(x.shape).zero_(), tape.empty(x.shape[:-1])
            lowering.norm(tape, (y, None, gain), x, list(weight.shape), weight, None, eps)
        context.save_for_backward(x, gain, weight)
        context.tape = tape
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tape, (x, gain, weight) = context.tape, context.saved_tensors
        with _disable_current_modes():
            wanted = zip((x, weight), context.needs_input_grad, strict=False)
            results = [tape.empty(each.shape).zero_() if is_needed else None for each, is_needed in wanted]
            lowering.norm_backward(tape, [*results, None], gradients[0], x, list(weight.shape), None, gain, weight)
        return *results, None, None
