import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dreamer import DreamerError
from tests.helpers import VERSIONS, perturb, tiny
from tests.tasks import Reach

OBSERVATIONS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture(params=[*VERSIONS, "MlpPolicy"])
def model(request):
    agent = tiny(request.param)
    perturb(agent.policy)
    return agent


def test_deterministic_calls_repeat_exactly_and_others_do_not(model):
    np.testing.assert_equal(*(model.predict(OBSERVATIONS, deterministic=True) for _ in range(2)))
    assert not np.array_equal(*(model.predict(OBSERVATIONS)[0] for _ in range(2)))


def test_the_state_is_memory_and_episode_start_clears_it_row_by_row(model):
    fresh, state = model.predict(OBSERVATIONS, deterministic=True)
    kept = [part.copy() for part in state]
    remembering, _ = model.predict(OBSERVATIONS, state, deterministic=True)
    mixed, _ = model.predict(OBSERVATIONS, state, np.array([True, False, True]), deterministic=True)
    assert (fresh != remembering).all()
    np.testing.assert_allclose(mixed, [fresh[0], remembering[1], fresh[2]], atol=1e-6)
    np.testing.assert_equal(list(state), kept)


def test_one_observation_loses_its_batch_axis_and_the_state_keeps_it_with_the_action(model):
    action, state = model.predict(OBSERVATIONS[0], episode_start=True)
    assert action.shape == (1,)
    assert [len(part) for part in state] == [1, 1, 1]
    np.testing.assert_allclose(2 * state[-1][0], action)


def test_evaluate_policy_takes_the_model_or_the_policy():
    model = tiny(env=Reach())
    assert evaluate_policy(model, make_vec_env(Reach, 3, seed=0), 6) == evaluate_policy(
        model.policy, make_vec_env(Reach, 3, seed=0), 6
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(observation=(OBSERVATIONS[0], {})), "passed a tuple"),
        (dict(observation=np.zeros(5)), r"shape \(5,\)"),
        (dict(observation=OBSERVATIONS, state=(np.zeros((1, 32)),) * 3), "3 observations need"),
        (dict(observation=OBSERVATIONS, episode_start=np.ones(2)), "episode_start has 2"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(DreamerError, match=message):
        tiny().predict(**arguments)


def test_an_episode_start_clears_even_a_state_of_nans(model):
    fresh, state = model.predict(OBSERVATIONS, deterministic=True)
    spoilt = tuple(part * np.nan for part in state)
    np.testing.assert_equal(model.predict(OBSERVATIONS, spoilt, np.ones(3), deterministic=True)[0], fresh)
