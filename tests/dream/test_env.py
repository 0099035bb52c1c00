import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import env_checker as gymnasium_checker
from stable_baselines3 import PPO
from stable_baselines3.common import env_checker as sb3_checker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dreamer import DreamEnv, Dreamer, DreamerError, DreamVecEnv
from tests.dream.helpers import PICTURE, SPACE_PAIRS, Walk, exact, hold_output, plain, trained, untrained
from tests.helpers import rows, tiny
from tests.tasks import AnySpaces, Corridor, Echo, Reach


@pytest.mark.filterwarnings("ignore:.*(minimal resolution|unconventional shape|non-zero start|not having a spec)")
@pytest.mark.parametrize("name", SPACE_PAIRS)
def test_both_checkers_pass_with_the_real_envs_spaces(name):
    real = AnySpaces(*SPACE_PAIRS[name])
    env = DreamEnv(untrained(real), render_mode="rgb_array")
    assert (env.observation_space, env.action_space) == (real.observation_space, real.action_space)
    assert env.action_space is not real.action_space  # seeding one must not seed the other
    gymnasium_checker.check_env(env)
    sb3_checker.check_env(env, skip_render_check=False)


def test_an_episode_pays_and_ends_as_the_real_one_would():
    env = DreamEnv(trained(Corridor), start=[2, 0], deterministic=True)
    for options, sign in [(None, 0), ({"start": [2, 1]}, 1), (None, 0)]:
        assert env.reset(options=options)[0].tolist() == [2, sign]
        for cell, reward in [(3, 0), (4, 2 * sign - 1)]:
            observation, *outcome, _ = env.step(1)
            assert [observation.tolist(), *outcome] == [[cell, sign], pytest.approx(reward, abs=0.15), cell == 4, False]


@pytest.mark.parametrize(("limit", "steps"), [(None, 8), (3, 3)])
def test_the_time_limit_is_the_longest_replayed_episode_unless_given(limit, steps):
    model = untrained(Reach(), policy_kwargs=dict(plain_heads=False))
    hold_output(model.policy.world_model.continue_head, [50.0])
    env = DreamEnv(model, max_episode_steps=limit)
    env.reset(seed=0)
    assert [env.step([0.0])[2:4] for _ in range(steps)] == [(False, False)] * (steps - 1) + [(False, True)]


def test_the_batched_form_restarts_only_the_episodes_that_ended():
    env = DreamVecEnv(trained(Corridor), 2, start=[2, 1], max_episode_steps=3, deterministic=True)
    env.set_options([{}, {"start": [2, 0]}])
    assert env.reset().tolist() == [[2, 1], [2, 0]]
    env.step(np.array([1, 1]))
    observations, rewards, dones, infos = env.step(np.array([1, 0]))
    assert (observations.tolist(), dones.tolist()) == ([[2, 1], [2, 0]], [True, False])
    assert rewards == pytest.approx([1, 0], abs=0.15)
    assert (infos[0]["terminal_observation"].tolist(), infos[0]["TimeLimit.truncated"]) == ([4, 1], False)
    observations, _, dones, infos = env.step(np.array([0, 0]))
    assert (observations.tolist(), dones.tolist()) == ([[1, 1], [2, 1]], [False, True])
    assert (infos[1]["terminal_observation"].tolist(), infos[1]["TimeLimit.truncated"]) == ([1, 0], True)


def lengths_under_a_steady_risk(risk, **arguments):
    hold_output((model := plain()).policy.world_model.continue_head, [np.log((1 - risk) / risk)])
    env = DreamVecEnv(model, 400, start=np.zeros(4), **arguments)
    env.seed(0)
    env.reset()
    dones = np.stack([env.step(np.zeros((400, 1)))[2] for _ in range(100)], 1)
    return np.concatenate([np.diff(np.flatnonzero(row), prepend=-1)[:3] for row in dones])


@pytest.mark.parametrize("risk", [0.2, 0.7])
def test_each_step_ends_the_episode_with_the_predicted_probability(risk):
    lengths = lengths_under_a_steady_risk(risk)
    assert lengths.mean() == pytest.approx(1 / risk, rel=0.1)
    assert [np.mean(lengths == step) for step in (1, 2)] == pytest.approx([risk, (1 - risk) * risk], abs=0.05)


@pytest.mark.parametrize(("risk", "length"), [(0.1, 10), (0.2, 5), (0.9, 1)])
def test_a_deterministic_episode_lasts_as_long_as_is_expected(risk, length):
    assert set(lengths_under_a_steady_risk(risk, deterministic=True)) == {length}


def test_a_small_change_survives_a_huge_offset():
    walk = Walk(offset=1e6, unit=1e-3)
    env = DreamEnv(exact(walk), start=walk.reset()[0])
    env.reset(seed=0)
    for action in (1, 0, 1):
        assert env.step(action)[0] == pytest.approx(walk.step(action)[0], rel=0, abs=1e-8)


def test_ppo_learns_the_real_task_inside_the_dream():
    ppo = PPO("MlpPolicy", DreamVecEnv(trained(Corridor), 32), 3e-3, n_steps=8, batch_size=256, seed=0, device="cpu")
    assert evaluate_policy(ppo.learn(3000), make_vec_env(Corridor, 10, seed=1), 40)[0] == 1


@pytest.mark.parametrize(("start", "steps"), [("first", {0}), ("any", {0, 1, 2, 3, 4})])
def test_starts_are_raw_rows_of_every_stream_and_never_an_episodes_last(start, steps):
    envs = VecNormalize(DummyVecEnv([lambda index=index: Echo(index) for index in range(2)]))
    env = DreamVecEnv(untrained(envs, steps=30), 500, start=start)
    env.seed(0)
    starts = {tuple(observation[:3]) for observation in env.reset().tolist()}
    assert starts == {(index, episode, step) for index in range(2) for episode in range(3) for step in steps}


@pytest.mark.parametrize("buffer_size", [100, 8])
def test_a_start_within_an_episode_remembers_the_rows_before_it(buffer_size):
    model = untrained(buffer_size=buffer_size)
    env, held = DreamEnv(model, start="any", deterministic=True), rows(model)
    for seed in range(12):
        start, _ = env.reset(seed=seed)
        before = (held["observation0"][:, 1] == start[1]) & (held["observation0"][:, 2] <= start[2])
        dream = model.imagine(held["observation0"][before], 2 * held["action"][before][1:], [[1.0]])
        assert env.step([1.0])[0] == pytest.approx(dream.observations[0], abs=1e-4)


def test_a_seed_repeats_the_dream():
    env = DreamVecEnv(untrained(), 3)

    def play(seed):
        env.seed(seed)
        return np.stack([env.reset(), *(env.step(np.ones((3, 1)))[0] for _ in range(7))])

    assert np.array_equal(play(1), play(1))
    assert not np.array_equal(play(1), play(2))


def test_what_is_rendered_is_the_observation():
    env = DreamEnv(untrained(AnySpaces(PICTURE, spaces.Discrete(2))), render_mode="rgb_array")
    env.reset(seed=0)
    observation = env.step(0)[0]
    assert np.array_equal(env.render()[::8, ::8], observation)
    bars = DreamVecEnv(untrained(), 2, render_mode="rgb_array")
    bars.set_options([{"start": [0, 0, 0, 3]}, {"start": [0, 0, 0, -1]}])
    bars.reset()
    lengths = [(image[-8] == (70, 130, 180)).all(-1).sum() for image in bars.get_images()]
    assert lengths == [61, 41]  # 80 |x| / (1 + |x|), and the pixel at zero


def test_a_loaded_agent_needs_starts_and_takes_its_images_to_be_channels_last(tmp_path):
    tiny(env=AnySpaces(PICTURE, spaces.Discrete(2))).save(tmp_path / "agent")
    model = Dreamer.load(tmp_path / "agent", device="cpu")
    with pytest.raises(DreamerError, match=r"load_replay_buffer.*start="):
        DreamEnv(model)
    pictures = np.stack([PICTURE.sample() for _ in range(2)])
    env = DreamVecEnv(model, 40, start=pictures)
    env.seed(0)
    assert env.observation_space == PICTURE
    assert {picture.tobytes() for picture in env.reset()} == {picture.tobytes() for picture in pictures}


def test_an_env_with_its_channels_first_keeps_them_there():
    space = spaces.Box(0, 255, (3, 12, 16), np.uint8)
    env = DreamEnv(untrained(AnySpaces(space, spaces.Discrete(2))))
    assert (env.observation_space, env.reset()[0].shape) == (space, space.shape)


def test_bad_input_names_the_fix():
    model = untrained()
    for attempt, message in [
        (lambda: DreamEnv("agent.zip"), "Dreamer.load"),
        (lambda: DreamEnv(untrained(representation="decoder_free")), "decoder_free"),
        (lambda: DreamEnv(untrained(Echo(lengths=(50,)), buffer_size=8)), "start='any'"),
        (lambda: DreamEnv(model, start="frist"), "Did you mean 'first'"),
        (lambda: DreamEnv(model, start=np.zeros(3)), r"Expected \(4,\)"),
        (lambda: DreamEnv(model, render_mode="human"), "'rgb_array'"),
        (lambda: DreamEnv(model, max_episode_steps=0), "max_episode_steps must be"),
        (lambda: DreamEnv(model).step([0.0]), "Call reset"),
        (lambda: DreamEnv(model).reset(options={"strat": "any"}), "Did you mean 'start'"),
        (lambda: DreamVecEnv(model, 0), "n_envs must be"),
        (lambda: DreamVecEnv(model, 2).step(np.zeros((3, 1))), r"Expected \(2, 1\)"),
        (lambda: DreamVecEnv(model, 2).env_method("close"), "DummyVecEnv of DreamEnv"),
    ]:
        with pytest.raises(DreamerError, match=message):
            attempt()


def test_normalised_values_are_not_clipped_to_the_raw_bounds(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: AnySpaces(spaces.Box(0, 100, (1,)), spaces.Discrete(2))]))
    hold_output((model := plain(env)).policy.world_model.decoder, [-1.0])
    model.save(tmp_path / "agent")
    dream = DreamEnv(Dreamer.load(tmp_path / "agent"), start=np.zeros(1))
    dream.reset()
    assert dream.step(0)[0] == pytest.approx([-1])


def test_starts_follow_a_replay_that_grows():
    model = untrained(Echo(lengths=(5,)), steps=4)
    dream = DreamEnv(model)
    model.learn(4)
    assert len({dream.reset(seed=seed)[0].tobytes() for seed in range(20)}) == 2
