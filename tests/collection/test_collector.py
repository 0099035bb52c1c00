"""What really reaches replay when the agent collects."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.replay.normalization import Normalization
from tests.helpers import perturb, rows, tiny
from tests.tasks import AnySpaces, Echo


def echoes(*lengths, vec_env=DummyVecEnv):
    return vec_env([functools.partial(Echo, index, [length]) for index, length in enumerate(lengths)])


def assert_whole_episodes(stream, length):
    _, episode, step, echoed = stream["observation0"].T
    number = np.arange(len(step))
    np.testing.assert_equal([episode, step], np.divmod(number, length + 1))
    np.testing.assert_equal(stream["is_first"], step == 0)
    np.testing.assert_equal(stream["is_last"], step == length)
    np.testing.assert_equal(stream["is_terminal"], (step == length) & (episode % 2 == 1))
    np.testing.assert_allclose([2 * stream["action"][:, 0], stream["reward"]], [echoed, echoed], atol=1e-5)


@pytest.mark.parametrize("vec_env", [DummyVecEnv, SubprocVecEnv])
def test_each_env_stores_its_own_episodes_with_their_final_observations(vec_env):
    model = tiny(env=echoes(1, 4, vec_env=vec_env)).learn(40)
    model.env.close()
    for stream, length in enumerate([1, 4]):
        assert_whole_episodes(rows(model, stream), length)
    assert [len(rows(model, stream)["reward"]) for stream in (0, 1)] == [40, 25]


def test_an_env_that_reuses_its_array_keeps_its_final_observation():
    assert_whole_episodes(rows(tiny(env=Echo(reuse_array=True)).learn(20)), 5)


@pytest.mark.parametrize(
    "changes",
    [
        dict(learning_starts=100),
        dict(exploration_noise=1.0),
        dict(action_noise=NormalActionNoise(np.zeros(1), np.ones(1))),
    ],
    ids=["random steps", "exploration noise", "action noise"],
)
def test_the_acting_state_follows_the_executed_action_and_is_stored_on_its_own_row(changes):
    model = tiny(train_ratio=0, **{"learning_starts": 0, **changes})
    perturb(model.policy)
    stream = rows(model.learn(14))
    assert_whole_episodes(stream, 5)
    rssm = model.policy.world_model.rssm
    latents = rssm.unpack(torch.from_numpy(stream["latent"]))
    memory, action = latents.recurrent[:, : rssm.cell_size], torch.from_numpy(stream["action"])
    expected = rssm.cell(memory[:-1], latents.stochastic[:-1], action[1:])
    acted_on = ~(stream["is_first"] | stream["is_last"])[1:-1]
    assert_close(memory[1:-1][acted_on], expected[:-1][acted_on])
    fresh = rssm.cell(torch.zeros(1, rssm.cell_size), torch.zeros(1, 4), torch.zeros(1, 1))
    assert_close(memory[stream["is_first"]], fresh.expand(3, -1))
    assert stream["latent"].shape[1] == rssm.cell_size + 4  # without what only the reward and the ending read


@pytest.mark.parametrize(("discrete", "noise", "spread"), [(False, 0.3, 0.3), (False, 0, 0.1), (True, 0.3, 0.2)])
def test_exploration_noise_has_the_size_asked_for(discrete, noise, spread):
    model = tiny(
        env=Echo(lengths=[10**6], discrete=discrete),
        learning_starts=0,
        train_ratio=0,
        exploration_noise=noise,
        policy_kwargs={"actor_unimix": 0, "actor_search": False},
    )
    model.policy.actor_critic.actor[-1].bias.data = torch.tensor([50.0, 0, 0] if discrete else [0.0, -50])
    actions = rows(model.learn(600))["action"][1:]
    assert ((actions != 1).mean() if discrete else actions.std()) == pytest.approx(spread, rel=0.2)


class StepCount(ActionNoise):
    def reset(self):
        self.steps = 0

    def __call__(self):
        self.steps += 1
        return np.array([100.0 if self.steps == 1 else -100.0])


@pytest.mark.parametrize("lengths", [(3,), (3, 5)])
def test_action_noise_is_reset_for_each_env_that_finishes(lengths):
    model = tiny(env=echoes(*lengths), action_noise=StepCount()).learn(30)
    for stream in (rows(model, index) for index in range(len(lengths))):
        step = stream["observation0"][:, 2]
        np.testing.assert_equal(stream["action"][:, 0], np.select([step == 0, step == 1], [0, 1], -1))


def test_stopping_and_going_on_loses_no_step():
    model = tiny().learn(100, StopTrainingOnMaxEpisodes(2))
    assert (model.num_timesteps, len(model.ep_info_buffer)) == (10, 2)
    model.learn(100, lambda *_: False, reset_num_timesteps=False)
    model.learn(9, reset_num_timesteps=False)
    assert_whole_episodes(rows(model), 5)
    assert len(rows(model)["reward"]) == 24


@pytest.mark.parametrize("restart", ["learn", "set_env"])
def test_a_reset_between_calls_is_marked_as_a_time_limit(restart):
    model = tiny(env=Echo(lengths=[100])).learn(3)
    if restart == "set_env":
        model.set_env(Echo(lengths=[100]))
    stream = rows(model.learn(2, reset_num_timesteps=restart == "learn"))
    assert stream["observation0"][:, 2].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert stream["is_first"].tolist() == [1, 0, 0, 0, 1, 0, 0]
    assert stream["is_last"].tolist() == [0, 0, 0, 1, 0, 0, 0]
    assert not stream["is_terminal"].any()


def test_vec_normalize_stores_raw_rows_and_normalises_when_sampling(tmp_path):
    normalize = VecNormalize(echoes(4, 9), clip_obs=0.5)
    seen = []
    model = tiny(env=VecMonitor(normalize)).learn(60, lambda local, _: seen.append(local["new_obs"]) or True)
    assert np.abs(seen).max() == 0.5
    for index, length in enumerate([4, 9]):
        stream = rows(model, index)
        stream["observation0"][:, :3] = stream["observation0"][:, :3].round(4)
        assert_whole_episodes(stream, length)
    windows = model.replay_buffer.choose(5)
    raw, normalized = model.replay_buffer.read(windows), model.replay_buffer.read(windows, Normalization(normalize))
    np.testing.assert_allclose(
        normalized.observation["vector"], normalize.normalize_obs(raw.observation["vector"].numpy())
    )
    np.testing.assert_allclose(normalized.reward, normalize.normalize_reward(raw.reward.numpy()))

    model.save(tmp_path / "agent")
    assert Dreamer.load(tmp_path / "agent", normalize).learn(20).get_vec_normalize_env() is normalize


IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
STATE = spaces.Box(100, 101, (2,))


@pytest.mark.parametrize(
    ("space", "wrap", "shapes"),
    [
        (STATE, lambda env: VecFrameStack(env, 3), [(6,)]),
        (IMAGE, lambda env: VecFrameStack(env, 2), [(6, 8, 8)]),
        (STATE, lambda env: VecNormalize(VecFrameStack(env, 3)), [(6,)]),
        (IMAGE, lambda env: VecNormalize(env, norm_obs=False), [(3, 8, 8)]),
        (IMAGE, lambda env: VecFrameStack(VecNormalize(env, norm_obs=False), 2), [(6, 8, 8)]),
        (
            spaces.Dict(image=IMAGE, state=STATE),
            lambda env: VecNormalize(env, norm_obs_keys=["state"]),
            [(3, 8, 8), (2,)],
        ),
    ],
)
def test_wrappers_work_in_any_order_and_replay_stays_raw(space, wrap, shapes):
    model = tiny(env=wrap(DummyVecEnv([lambda: AnySpaces(space, spaces.Discrete(2))] * 2))).learn(30)
    stream = rows(model)
    observations = [stream[f"observation{index}"] for index in range(len(shapes))]
    assert [values.shape[1:] for values in observations] == shapes
    assert all(values.dtype == np.uint8 or (values[:, -1] > 99.99).all() for values in observations)
    assert set(stream["reward"]) == {0, 1}
    assert model.optimizers.applied == 5


class Negate(VecEnvWrapper):
    def reset(self):
        return -self.venv.reset()

    def step_wait(self):
        observation, *rest = self.venv.step_wait()
        return -observation, *rest


@pytest.mark.parametrize("wrap", [lambda env: VecFrameStack(env, 2), Negate])
def test_a_wrapper_outside_vec_normalize_trains_on_what_it_made_and_warns(wrap):
    with pytest.warns(UserWarning, match="Make VecNormalize the outermost"):
        model = tiny(env=wrap(VecNormalize(echoes(100))))
    model.learn(30)
    np.testing.assert_equal(rows(model)["observation0"][-1], model._last_obs[0])
    assert (model._last_obs[0, -2] < 0) == (wrap is Negate)  # the step count is above its mean
    assert model.optimizers.applied == 5


def test_integer_final_observations_survive_vec_normalize():
    space = spaces.Box(0, 9, (1,), np.int64)
    env = DummyVecEnv([lambda: wrappers.TransformObservation(Echo(), lambda x: x[2:3].astype(np.int64), space)])
    stream = rows(tiny(env=VecNormalize(env), train_ratio=0).learn(100))
    assert stream["observation0"][stream["is_last"], 0].tolist() == [5] * 20


def test_one_number_of_action_noise_serves_every_dimension():
    env = AnySpaces(STATE, spaces.Box(-1, 1, (2, 3)))
    stream = rows(tiny(env=env, action_noise=NormalActionNoise(np.full(1, 9.0), np.zeros(1))).learn(3))
    assert (stream["action"][1:] == 1).all()
