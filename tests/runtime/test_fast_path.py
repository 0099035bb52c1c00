import contextlib
import copy
import shutil
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_dreamer import Dreamer
from sb3_dreamer.maths import products
from sb3_dreamer.runtime import fast_path
from sb3_dreamer.runtime.cuda_graph import Graphed
from sb3_dreamer.runtime.tiling import tile_size
from tests.helpers import VERSIONS, perturb, same, tiny, weights, with_batch
from tests.tasks import Echo, PixelCorridor


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def losses_and_gradients(preset, **changes):
    learner, batch, noise = with_batch(preset, **changes)
    perturb(learner.actor_critic)
    return evaluate(learner, batch, noise)


def evaluate(learner, batch, noise):
    learner.actor_critic.return_range.zero_()
    with learner.fast_path.active():
        loss, _, metrics = learner.loss(batch, noise)
    loss.backward()
    return metrics, {name: part.take_gradient() for name, part in learner.optimizers.parts.items()}


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="compiling for the CPU needs a C++ compiler")
@pytest.mark.filterwarnings("error:Dreamer cannot compile")
@pytest.mark.parametrize("preset", ["dmc", "dreamer-v3"])
def test_a_compiled_run_agrees_with_eager_never_recompiles_and_loads_anywhere(preset, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "_SMALLEST_PRODUCT", 20_000)  # so that both kinds of product are compiled
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    model = tiny(preset, compile=True, warmup_updates=0).learn(14)
    assert graphs["unique_graphs"] >= before + 6
    with torch.compiler.set_stance("fail_on_recompile"):
        model.learn(30, reset_num_timesteps=False)
        compiled_prediction = model.predict(np.ones(4))
    assert compiled_prediction[0].shape == (1,)

    model.save(tmp_path / "agent")
    eager = Dreamer.load(tmp_path / "agent", compile=False, device="cpu")
    assert same(weights(eager), weights(model))
    assert "observe_step" not in vars(copy.deepcopy(model).policy.world_model.rssm)

    batch = model.replay_buffer.sample(4)
    noise = model._trainer.learner.draw_noise(batch, None)
    assert_close(*(evaluate(agent._trainer.learner, batch, noise) for agent in (model, eager)), rtol=1e-3, atol=1e-4)
    predictions = []
    for agent in (model, eager):
        torch.manual_seed(1)
        predictions.append(agent.predict(np.ones(4), compiled_prediction[1]))
    assert_close(*predictions, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("preset", VERSIONS)
def test_the_steps_of_every_version_trace_as_whole_graphs(preset, monkeypatch):
    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, **_: real_compile(step, backend="eager", fullgraph=True))
    model = tiny(preset, compile=True).learn(18)
    assert model._trainer.learner.fast_path.compiling
    assert_close(weights(model), weights(tiny(preset).learn(18)))


def test_without_a_compiler_it_warns_once_and_trains_eagerly():
    import torch._inductor.config

    broken = {"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}
    with torch._inductor.config.patch(broken), pytest.warns(UserWarning, match="cannot compile") as caught:
        model = tiny(compile=True).learn(22)
    assert sum("cannot compile" in str(warning.message) for warning in caught) == 1
    assert same(weights(model), weights(tiny().learn(22)))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_half_precision_runs_the_layers_and_leaves_losses_and_weights_in_float32(preset, precision):
    learner, batch, noise = with_batch(preset, precision=precision)
    dtypes = set()
    learner.world_model.rssm.prior_net.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    exact = learner.loss(batch, noise)[2]["world_model_loss"].item()
    dtypes.clear()
    latents, metrics = learner.update(batch, noise)
    assert dtypes == {getattr(torch, precision)}
    assert {t.dtype for t in (latents, *metrics.values(), *learner.world_model.parameters())} == {torch.float32}
    assert metrics["world_model_loss"].item() == pytest.approx(exact, rel=0.05)
    assert not torch.is_autocast_enabled("cpu")


def test_float16_lowers_its_loss_scale_until_updates_go_through():
    model = tiny(precision="float16")
    model.optimizers.loss_scale.fill_(2.0**24)
    model.learn(130)
    assert 0 < model.optimizers.skipped < 25
    assert model.optimizers.applied + model.optimizers.skipped == 30
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())


@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_tiles_change_neither_losses_nor_gradients(preset, monkeypatch):
    whole = losses_and_gradients(preset, env=PixelCorridor())
    monkeypatch.setattr(fast_path, "_TILE_ROWS", 7)
    monkeypatch.setattr(fast_path, "_TILE_IMAGES", 5)
    assert_close(losses_and_gradients(preset, env=PixelCorridor()), whole, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("rows", "size"), [(100, 100), (16384, 1024), (1664, 832), (12000, 1000), (2053, 1024)])
def test_tiles_are_equal_where_they_can_be(rows, size):
    assert tile_size(rows, 1024) == size


@pytest.mark.parametrize(
    ("changes", "steps", "compiles"),
    [
        (dict(), 4000, True),
        (dict(), 3000, False),
        (dict(gradient_steps=1), 2000, True),
        (dict(batch_size=4), 10**6, False),
        (dict(compile=False), 10**6, False),
    ],
)
def test_auto_compiles_only_long_runs_of_large_batches_and_keeps_its_choice(
    changes, steps, compiles, monkeypatch, tmp_path
):
    monkeypatch.setenv("CXX", sys.executable)  # any program that exists
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model = Dreamer("dreamer-v3", Echo(), size="tiny", device="cpu", **changes).learn(steps, lambda *_: False)
    model.save(tmp_path / "agent")
    resumed = Dreamer.load(tmp_path / "agent", Echo(), device="cpu")
    assert not resumed._trainer.learner.fast_path.compiling, "an agent that only predicts must not wait for a compiler"
    assert [agent._trainer.learner.fast_path.compiling for agent in (model, resumed.learn(1))] == [compiles] * 2


@pytest.mark.filterwarnings("error:Dreamer cannot compile")
def test_auto_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = Dreamer("dreamer-v3", Echo(), size="tiny", device="cpu").learn(10**6, lambda *_: False)
    assert not model._trainer.learner.fast_path.compiling


def test_changing_a_setting_keeps_what_was_compiled():
    model = tiny().learn(14)
    path, update = model._trainer.learner.fast_path, model._trainer.learner._fast_update
    model.learning_rate = 0.01
    assert model.learn(4)._trainer.learner._fast_update is update
    model.ent_coef = 0.1
    assert model.learn(4)._trainer.learner.fast_path is path
    model.precision = "bfloat16"
    assert model.learn(4)._trainer.learner.fast_path.dtype == torch.bfloat16


def test_tf32_is_on_only_during_a_gpus_update(monkeypatch):
    path, matmul = tiny()._trainer.learner.fast_path, torch.backends.cuda.matmul
    before = matmul.fp32_precision
    monkeypatch.setattr(path, "device", torch.device("cuda"))
    with path.tensor_cores():
        assert matmul.fp32_precision == "tf32" != before
        assert torch.get_float32_matmul_precision() == "high"
    assert (matmul.fp32_precision, torch.get_float32_matmul_precision()) == (before, "highest")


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
    for name in ("device", "stream", "Stream", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    monkeypatch.setattr(fast_path.FastPath, "capture", lambda path, function: Graphed(function, path._policy))
    return monkeypatch


@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_replaying_one_recorded_update_trains_exactly_as_running_each(preset, recorded_graphs):
    """So nothing that changes between updates is baked in: no rate, count, setting, shape or address."""

    def run():
        model = tiny(preset, learning_rate=lambda left: 1e-2 * left, warmup_updates=8, target_update_interval=3)
        model._trainer.learner.fast_path._act = model.policy.act
        return model.learn(50)

    def disturb(model):
        model.train(5, batch_size=2)
        model.policy.load_from_vector(0.9 * model.policy.parameters_to_vector())
        model.learn(24)
        model.ent_coef = 0.5
        model.learn(24)

    graphed = run()
    assert [len(graph.graph.operations) > 500 for graph in graphed._trainer.learner._fast_update.graphs.values()] == [
        True
    ]
    disturb(graphed)
    recorded_graphs.undo()
    eager = run()
    disturb(eager)
    assert_close(graphed.get_parameters(), eager.get_parameters(), rtol=0, atol=0)


def test_a_capture_that_fails_midway_warns_once_and_leaves_the_weights_untouched(recorded_graphs):
    def run():
        model = tiny()
        model._trainer.learner.fast_path._act = model.policy.act
        model.policy.world_model.encoder.mlp[0].weight.register_hook(refuse_capture)
        return weights(model.learn(50))

    def refuse_capture(_):
        if torch._C._len_torch_dispatch_stack():
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.warns(UserWarning, match="cannot capture.*not permitted") as caught:
        after_failure = run()
    recorded_graphs.undo()
    assert len(caught) == 1
    assert same(after_failure, run())
