"""What every optional feature must keep working."""

import numpy as np
import onnxruntime
import torch
from torch.testing import assert_close

from sb3_dreamer import export_onnx
from tests.helpers import perturb, rows, weights
from tests.test_resume import BUDGET, reloaded, stopped


def assert_resumes_exactly(make, folder):
    unbroken, model = make().learn(BUDGET), stopped(make(), 22)
    np.random.seed(1)
    torch.manual_seed(1)
    resumed = reloaded(model, folder, force_reset=False).learn(reset_num_timesteps=False)
    assert unbroken.optimizers.applied > model.optimizers.applied > 0
    assert_close(resumed.get_parameters(), unbroken.get_parameters(), rtol=0, atol=0)
    np.testing.assert_equal(rows(resumed), rows(unbroken))


def assert_fast_path_agrees(make):
    """``make(**changes)`` gives an agent. One recorded update must be the plain one."""
    fast, plain = (make(compile=choice, learning_starts=40).learn(40) for choice in (True, False))
    batch = plain.replay_buffer.sample(plain.batch_size)
    fast, plain = fast._trainer.learner, plain._trainer.learner
    perturb(fast.policy)
    plain.policy.load_state_dict(weights(fast))
    noise = plain.draw_noise(batch, None)
    assert_close(fast.fast_path.update(fast.update, 1, batch, noise), plain.update(batch, noise), rtol=2e-4, atol=2e-5)
    for name, group in plain.optimizers.groups.items():
        assert (fast.optimizers.groups[name].momentum - group.momentum).norm() <= 2e-3 * group.momentum.norm(), name
    assert len(fast.fast_path.captured["update"].recordings) == 1


def first_exported_step(model, folder, **inputs):
    """Give the outputs of the agent's ONNX file by name."""
    export_onnx(model, folder / "agent.onnx")
    session, count = onnxruntime.InferenceSession(folder / "agent.onnx"), len(next(iter(inputs.values())))
    state = np.zeros((count, session.get_inputs()[-2].shape[1]), np.float32)
    outputs = session.run(None, inputs | dict(state=state, episode_start=np.ones(count, bool)))
    return {output.name: values for output, values in zip(session.get_outputs(), outputs, strict=True)}
