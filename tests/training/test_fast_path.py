import copy
import shutil

import pytest
import torch
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from tests.helpers import VERSIONS, perturb, same, tiny, weights, with_batch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def losses_and_gradients(preset, **changes):
    learner, batch, noise = with_batch(preset, **changes)
    perturb(learner.actor_critic)
    with learner.fast_path.active():
        loss, _, metrics = learner.loss(batch, noise)
    loss.backward()
    return metrics, {name: part.take_gradient() for name, part in learner.optimizers.parts.items()}


@pytest.mark.skipif(shutil.which("g++") is None, reason="compiling for the CPU needs a C++ compiler")
@pytest.mark.filterwarnings("error:Dreamer cannot compile")
def test_compiled_steps_agree_with_eager_ones_and_save_plain_weights(tmp_path):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    assert_close(losses_and_gradients("dmc", compile=True), losses_and_gradients("dmc"), rtol=1e-3, atol=1e-4)
    assert graphs["unique_graphs"] >= before + 3
    with torch.compiler.set_stance("fail_on_recompile"):
        model = tiny("dmc", compile=True).learn(30)
    model.save(tmp_path / "agent")
    assert same(weights(Dreamer.load(tmp_path / "agent", compile=False)), weights(model))
    assert "observe_step" not in vars(copy.deepcopy(model.policy).world_model.rssm)


@pytest.mark.parametrize("preset", VERSIONS)
def test_the_steps_of_every_version_trace_as_whole_graphs(preset, monkeypatch):
    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, **_: real_compile(step, backend="eager", fullgraph=True))
    model = tiny(preset, compile=True).learn(18)
    assert model._learner.fast_path.compiling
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_auto_trains_on_cuda_and_the_agent_loads_on_the_cpu(preset, precision, tmp_path):
    model = tiny(preset, device="auto", precision=precision).learn(130)
    assert model.policy.device.type == "cuda"
    assert model.optimizers.applied > 0
    model.save(tmp_path / "agent")
    assert_close(weights(Dreamer.load(tmp_path / "agent", device="cpu")), weights(model), check_device=False)
