"""All that needs a GPU. ``make gpu`` runs these, and then the benchmark."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from sb3_dreamer import DreamEnv, Dreamer
from tests.helpers import VERSIONS, tiny, weights, with_batch
from tests.runtime.fake_cuda import CASES
from tests.tasks import PixelCorridor, Reach
from tests.test_learning import trained_return
from tests.test_resume import reloaded

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("error:Dreamer goes on"),
]
PRESETS = [*VERSIONS, "dmc"]


def flat_weights(learner):
    """This leaves an autograd graph alive on the default stream, as a user's code may, and a capture must survive."""
    return parameters_to_vector(learner.policy.parameters())


def graphs_of(learner, name):
    return sum(bool(graph.stages) for graph, _ in learner.fast_path.captured[name].recordings.values())


@pytest.mark.parametrize("task", [Reach, PixelCorridor])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_graph_takes_the_same_steps_as_eager_updates(preset, task):
    settings = dict(device="cuda", precision="float32", warmup_updates=0)
    (graphed, batch, _), (eager, _, _) = (with_batch(preset, task(), compile=c, **settings) for c in ("auto", False))
    for step in range(1, 8):
        # Both start each step from the same state, so that rounding cannot build up.
        for name in ("policy", "optimizers"):
            getattr(eager, name).load_state_dict(getattr(graphed, name).state_dict())
        batch, noise = batch._replace(reward=torch.randn_like(batch.reward)), eager.draw_noise(batch, None)
        for learner in (graphed, eager):
            learner.optimizers.set_learning_rates(dict.fromkeys(learner.optimizers.groups, step * 1e-4))
        before = flat_weights(graphed)
        result = graphed.fast_path.update(graphed.update, step, batch, noise)
        assert_close(result, eager.update(batch, noise), rtol=1e-2, atol=1e-3)
        moved, expected = (flat_weights(learner) - before for learner in (graphed, eager))
        assert (moved - expected).norm() < 0.05 * expected.norm()
    assert graphs_of(graphed, "update") == 1
    assert graphed.optimizers.applied == 7


def test_graphed_acting_equals_eager_acting():
    model, state = tiny("dreamer-v3", device="cuda"), None
    for observation in np.random.default_rng(0).normal(size=(8, 4)):
        expected = model.policy.predict(observation, state, deterministic=True)
        action, state = model.predict(observation, state, deterministic=True)
        assert_close((action, state), expected, rtol=1e-4, atol=1e-5)
    assert graphs_of(model._trainer.learner, "act") == 1


def test_a_failed_capture_warns_once_and_loses_no_update():
    def run(**changes):
        model = tiny(device="cuda", **changes)
        model.policy.world_model.continue_head.register_forward_hook(
            lambda _, __, output: output + 0 * output.sum().item()
        )
        return weights(model.learn(50))

    with pytest.warns(UserWarning, match="could not be captured") as caught:
        after_failure = run(compile=True)
    assert sum("could not be captured" in str(warning.message) for warning in caught) == 1
    assert_close(after_failure, run(compile=False), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("preset", PRESETS)
def test_auto_trains_on_cuda_and_the_agent_loads_on_the_cpu(preset, precision, tmp_path):
    tf32 = torch.backends.cuda.matmul.fp32_precision
    model = tiny(preset, device="auto", precision=precision).learn(130)
    assert model.policy.device.type == "cuda"
    assert model.optimizers.applied > 0
    assert torch.backends.cuda.matmul.fp32_precision == tf32
    model.save(tmp_path / "agent")
    loaded = Dreamer.load(tmp_path / "agent", copy.deepcopy(model.env), device="cpu")
    assert_close(weights(loaded), weights(model), check_device=False)
    assert loaded.learn(30)._n_updates > model._n_updates


@pytest.mark.parametrize("case", CASES)
def test_each_feature_trains_in_a_graph_and_acts_as_on_the_cpu(case, tmp_path):
    preset, env, settings = CASES[case]
    model = tiny(preset, copy.deepcopy(env), device="cuda", compile=True, **settings).learn(60)
    assert graphs_of(model._trainer.learner, "update") == 1
    model.save(tmp_path / "agent")
    observation = model.get_env().reset()
    here, there = (
        (agent.predict(observation, deterministic=True)[1], agent.predict_values(observation))
        for agent in (model, Dreamer.load(tmp_path / "agent", device="cpu"))
    )
    assert_close(here, there, rtol=1e-2, atol=1e-2)


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(tmp_path):
    unbroken, stopped = (tiny(device="cuda").learn(steps) for steps in (80, 50))
    resumed = reloaded(stopped, tmp_path, force_reset=False).learn(30, reset_num_timesteps=False)
    assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)


def test_an_agent_from_the_cpu_dreams_alike_and_trains_on(tmp_path):
    model = tiny(env=Reach()).learn(60)
    moved = reloaded(model, tmp_path, device="cuda")
    dreams = [agent.imagine(np.ones((1, 1), np.float32), horizon=4) for agent in (model, moved)]
    assert_close(*[(dream.observations, dream.rewards) for dream in dreams], rtol=1e-3, atol=1e-3)
    env = DreamEnv(moved)
    env.reset(seed=0)
    assert np.isfinite(env.step(env.action_space.sample())[1])
    assert moved.learn(30)._n_updates > model._n_updates


@pytest.mark.parametrize(("precision", "compile"), [("bfloat16", "auto"), ("float16", "auto"), ("float32", False)])
def test_a_small_task_is_learned(precision, compile):
    assert trained_return("MlpPolicy", Reach, 2400, device="cuda", precision=precision, compile=compile) > 5.5


@pytest.mark.parametrize("acting_device", [None, "cpu"])
def test_a_small_task_is_learned_while_acting_goes_on(acting_device):
    settings = dict(device="cuda", async_collection=True, acting_device=acting_device)
    assert trained_return("MlpPolicy", Reach, 2400, **settings) > 5.5
