"""Real learning, on tasks whose best return is known. Presets keep their mechanisms, at a tiny size and a fast rate."""

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dreamer import Dreamer
from tests.helpers import VERSIONS
from tests.tasks import Corridor, PixelCorridor, Reach, Recall

QUICK = dict(
    size="tiny",
    batch_size=16,
    batch_length=6,
    horizon=5,
    gamma=0.9,
    learning_starts=400,
    train_ratio=24,
    learning_rate=5e-3,
    actor_learning_rate=1e-3,
    critic_learning_rate=3e-3,
    warmup_updates=20,
    device="cpu",
)
# One or two observed numbers cannot outweigh a KL that was sized for images, and 100 updates are long here.
SMALL_TASK = {
    "dreamer-v1": dict(reconstruction_coef=10),
    "dreamer-v2": dict(reconstruction_coef=10, target_update_interval=10),
}


def trained_return(preset, task, steps, seed=0, **changes):
    settings = {**QUICK, **SMALL_TASK.get(preset, {}), **changes}
    model = Dreamer(preset, make_vec_env(task, 4), seed=seed, **settings).learn(steps)
    return evaluate_policy(model, make_vec_env(task, 10, seed=1), 40)[0]


@pytest.mark.parametrize("preset", [*VERSIONS, "MlpPolicy"])
def test_continuous_control_is_learned(preset):
    # V3's REINFORCE gradient is noisier than the others' dynamics gradient, so it needs more updates.
    # At the quick rates, V1 fails on about one seed in five.
    slower = dict(learning_rate=2e-3, actor_learning_rate=5e-4)
    changes = {"dreamer-v1": slower, "dreamer-v3": dict(train_ratio=72)}.get(preset, {})
    assert trained_return(preset, Reach, 2400, **changes) > 5.5  # of 6.5


@pytest.mark.parametrize("preset", [*VERSIONS, "MlpPolicy"])
def test_discrete_choices_with_terminations_are_learned(preset):
    assert trained_return(preset, Corridor, 2000) == 1


def test_a_task_that_needs_memory_is_learned():
    assert trained_return("MlpPolicy", Recall, 4000) == 1


def test_a_task_is_learned_from_pixels():
    assert trained_return("dmc-vision", PixelCorridor, 2400) == 1


def test_a_task_is_learned_in_bfloat16():
    assert trained_return("MlpPolicy", Reach, 2400, precision="bfloat16") > 5.5
