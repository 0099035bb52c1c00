import contextlib
import gc
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_dreamer.runtime import fast_path
from sb3_dreamer.runtime.captured import unrecorded
from sb3_dreamer.runtime.cuda_graph import CudaGraph
from tests.helpers import VERSIONS, same, tiny, weights, with_batch


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_half_precision_runs_the_layers_and_leaves_losses_and_weights_in_float32(preset, precision):
    learner, batch, noise = with_batch(preset, precision=precision)
    dtypes = set()
    learner.policy.world_model.rssm.prior_net.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    exact = learner.evaluate(batch, noise).metrics["world_model_loss"].item()
    dtypes.clear()
    latents, metrics = learner.update(batch, noise)
    assert dtypes == {getattr(torch, precision)}
    assert {t.dtype for t in (latents, *metrics.values(), *learner.policy.world_model.parameters())} == {torch.float32}
    assert metrics["world_model_loss"].item() == pytest.approx(exact, rel=0.05)
    assert not torch.is_autocast_enabled("cpu")


def test_float16_lowers_its_loss_scale_until_updates_go_through():
    model = tiny(precision="float16")
    model.optimizers.loss_scale.fill_(2.0**24)
    model.learn(130)
    assert 0 < model.optimizers.skipped < 25
    assert model.optimizers.applied + model.optimizers.skipped == 30
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())


def test_tf32_is_on_only_during_a_gpus_update(monkeypatch):
    path, matmul = tiny()._trainer.learner.fast_path, torch.backends.cuda.matmul
    before = matmul.fp32_precision
    monkeypatch.setattr(path, "device", torch.device("cuda"))
    with path.tensor_cores():
        assert matmul.fp32_precision == "tf32" != before
        assert torch.get_float32_matmul_precision() == "high"
    assert (matmul.fp32_precision, torch.get_float32_matmul_precision()) == (before, "highest")


def test_a_process_that_has_chosen_full_precision_keeps_it(monkeypatch):
    path, matmul = tiny()._trainer.learner.fast_path, torch.backends.cuda.matmul
    monkeypatch.setattr(path, "device", torch.device("cuda"))
    for owner in (matmul, torch.backends):
        owner.fp32_precision = "ieee"
        try:
            with path.tensor_cores():
                assert matmul.fp32_precision == "ieee"
            assert matmul.fp32_precision == "ieee"
        finally:
            owner.fp32_precision = "none"


@pytest.mark.parametrize(("index", "dtype"), [(0, torch.float32), (1, torch.bfloat16)])
def test_the_precision_follows_the_agents_own_gpu(index, dtype, monkeypatch):
    settings = tiny(precision="auto")._trainer.settings.run
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 6)][device.index])
    assert fast_path.FastPath(SimpleNamespace(device=torch.device("cuda", index)), settings).dtype == dtype


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it notes operations and undoes their effects, and later repeats them in place."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for the device"
        for argument, value in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operation(*args, **(kwargs or {}))
        self.operations.append(
            (operation, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
        )
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    def replay(self):
        for operation, args, kwargs, result in self.operations:
            for held, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if held is not None and held.data_ptr() != new.data_ptr():
                    held.data.copy_(new)


@pytest.fixture
def recorded_graphs(monkeypatch):
    for name in ("device", "stream", "Stream", "current_stream", "synchronize", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
    monkeypatch.setattr(fast_path, "UPDATES_BEFORE_COMPILING", 0)
    monkeypatch.setattr(
        fast_path.FastPath, "_recorder", lambda path, trains: partial(CudaGraph, None, path._policy if trains else None)
    )
    return monkeypatch


@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_replaying_one_recorded_update_trains_exactly_as_running_each(preset, recorded_graphs):
    """So nothing that changes between updates is baked in: no rate, count, setting, shape or address."""

    def run(**changes):
        model = tiny(
            preset, learning_rate=lambda left: 1e-2 * left, warmup_updates=8, target_update_interval=3, **changes
        )
        model._trainer.learner.fast_path.captured["act"] = model.policy.act
        return model.learn(50)

    def disturb(model):
        model.train(5, batch_size=2)
        model.policy.load_from_vector(0.9 * model.policy.parameters_to_vector())
        model.learn(24)
        model.ent_coef = 0.5
        model.learn(24)

    graphed = run()
    ((graph, _),) = graphed._trainer.learner.fast_path.captured["update"].recordings.values()
    (replay,) = graph.stages
    assert len(replay.__self__.operations) > 500
    disturb(graphed)
    recorded_graphs.undo()
    eager = run(compile=False)
    disturb(eager)
    assert_close(graphed.get_parameters(), eager.get_parameters(), rtol=0, atol=0)


def test_a_capture_that_fails_midway_warns_once_and_leaves_the_weights_untouched(recorded_graphs):
    def run():
        model = tiny()
        model._trainer.learner.fast_path.captured["act"] = model.policy.act
        model.policy.world_model.rssm.prior_net[0].weight.register_hook(refuse_capture)
        return weights(model.learn(50))

    def refuse_capture(_):
        if torch._C._len_torch_dispatch_stack():
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.warns(UserWarning, match="could not be captured.*not permitted") as caught:
        after_failure = run()
    recorded_graphs.undo()
    assert len(caught) == 1
    assert same(after_failure, run())


def is_capturing():
    return bool(torch._C._len_torch_dispatch_stack())


def test_a_capture_uses_no_accumulator_of_a_live_autograd_graph_and_collects_no_garbage(recorded_graphs):
    layer, seen = torch.nn.Linear(2, 1), []

    def accumulator(tensor):
        return tensor.grad_fn.next_functions[0][0]

    def function():
        if is_capturing():
            seen.append((accumulator(layer.weight.clone()), gc.isenabled()))

    graph, address = CudaGraph(None, layer, function, ()), layer.weight.data_ptr()
    for _ in range(4):
        users_copy = layer.weight.clone()
        graph()
    ((captured, was_collecting),) = seen
    assert captured is not accumulator(users_copy)
    assert (was_collecting, gc.isenabled(), layer.weight.data_ptr()) == (False, True, address)
    users_copy.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


def test_exchanges_between_ranks_run_outside_graphs_once_in_each_call(recorded_graphs):
    weight, x, calls = torch.tensor(2.0, requires_grad=True), torch.zeros(()), []

    def add_another_ranks(tensors):
        calls.append(is_capturing())
        tensors[0].add_(10)

    def function(x):
        weight.grad, product, pooled = None, weight * x, x.clone()
        unrecorded(add_another_ranks, [pooled])
        (product * pooled).backward()
        unrecorded(add_another_ranks, [weight.grad])
        return weight.grad / 2

    graph = CudaGraph(None, None, function, (x,))
    for value in range(6):
        x.fill_(value)
        assert graph().item() == (value * (value + 10) + 10) / 2
    assert (calls, len(graph.stages)) == ([False] * 12, 5)


def test_no_thread_waits_for_the_device_while_another_captures(recorded_graphs):
    order, other = [], threading.Thread(target=CudaGraph(None, None, lambda: order.append("other"), ()))

    def function():
        if is_capturing():
            other.start()
            other.join(0.2)
            order.append("captured")

    graph = CudaGraph(None, None, function, ())
    for _ in range(4):
        graph()
    other.join()
    assert order == ["captured", "other"]
