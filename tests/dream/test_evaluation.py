import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dreamer import Dreamer, DreamerError, evaluate_world_model
from sb3_dreamer.dream.evaluation import brief_scores
from sb3_dreamer.dream.recording import EpisodeRecorder, play_episodes
from tests.dream.helpers import PICTURE, SPACE_PAIRS, Walk, exact, plain, trained, untrained
from tests.helpers import same, weights
from tests.tasks import AnySpaces, Corridor, Echo, PixelCorridor

AHEAD = np.arange(1, 5)


def report_of(model, env, n_episodes=2, **arguments):
    return evaluate_world_model(model, env, n_episodes, horizon=4, seed=0, **arguments)


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 1e-3)])
def test_a_true_model_makes_no_error_whatever_the_actions(offset, unit):
    walk = Walk(offset=offset, unit=unit)
    report = report_of(exact(walk), walk, deterministic=False)
    assert report.signals == ["observation[0]", "observation[1]"]
    assert report.observation_error / unit == pytest.approx(np.zeros((4, 2)), abs=1e-4)
    assert report.observation_baseline[:, 1] / unit == pytest.approx(AHEAD, abs=1e-4)
    assert report.reward_error == pytest.approx([0] * 4, abs=1e-4)
    assert report.reward_baseline == pytest.approx([np.arange(ahead, 13).std() for ahead in AHEAD])
    assert [*report.endings_foreseen, *report.false_endings] == pytest.approx([1] * 4 + [0] * 4, abs=1e-6)
    assert report.returns[-3:] == pytest.approx([10 + 11 / 2 + 12 / 4, 11 + 12 / 2, 12])
    assert report.values == pytest.approx(report.returns)


def test_wrong_dynamics_show_in_their_signals_units_and_grow_with_the_horizon():
    walk = Walk(offset=1e6, unit=1e-3)
    report = report_of(exact(walk, speed=1.25), walk)
    assert report.observation_error == pytest.approx(np.outer(AHEAD, [0.25e-3, 0]), abs=1e-7)
    assert report.summary()["open_loop_error"] == pytest.approx(0.25 / 2, abs=1e-4)  # the median of two signals


@pytest.mark.parametrize(("believed", "covered"), [(1, 0.9), (0.1, 0.14), (10, 1)])
def test_the_dreams_cover_the_truth_nine_times_in_ten_if_their_spread_is_right(believed, covered):
    walk = Walk(length=40, noise=1)
    report = report_of(exact(walk, noise=believed), walk, 30)
    assert report.coverage[:, 0] == pytest.approx([covered] * 4, abs=0.05)
    assert report.observation_error[:, 0] == pytest.approx(np.sqrt(AHEAD * (1 + believed**2 / 19)), rel=0.12)


def test_a_spoilt_head_shows_in_its_own_figure_by_the_size_of_its_fault():
    model = exact(Walk())
    world_model, critic = model.policy.world_model, model.policy.actor_critic.critic
    true_value = critic.predict
    world_model.reward_head.forward = lambda features: features[:, -1:] - 2
    world_model.continue_head.forward = lambda features: torch.full((len(features), 1), np.log(3))
    critic.predict = lambda features: true_value(features) + 5
    summary = report_of(model, Walk()).summary()
    expected = dict(one_step_error=0, reward_error=2, endings_foreseen=0.25, false_endings=0.25, value_error=5)
    assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert summary["value"] - summary["discounted_return"] == pytest.approx(5)


@pytest.mark.parametrize(
    ("part", "worse"),
    [
        ("world_model.rssm.cell", ["one_step_error", "open_loop_error", "reward_error", "endings_missed"]),
        ("world_model.decoder", ["one_step_error", "open_loop_error"]),
        ("world_model.reward_head", ["reward_error"]),
        ("world_model.continue_head", ["endings_missed", "false_endings"]),
    ],
)
def test_a_trained_agent_scores_worse_once_a_network_is_spoilt(part, worse):
    def scores(model):
        summary = report_of(model, Corridor(), 20, deterministic=False).summary()
        return summary | {"endings_missed": 1 - summary["endings_foreseen"]}

    good = scores(model := copy.copy(trained(Corridor)))
    model.policy = copy.deepcopy(model.policy)
    for parameter in model.policy.get_submodule(part).parameters():
        parameter.data.zero_()
    bad = scores(model)
    assert [name for name in worse if not bad[name] > good[name] + 0.1] == []


def test_the_critic_is_not_judged_by_returns_that_are_mostly_its_own():
    walk = Walk(terminates=False)
    report = report_of(exact(walk), walk, 1)
    assert report.returns == pytest.approx(2 * np.arange(9) + 4)  # the last three states are too near the time limit
    assert np.isnan(report.endings_foreseen).all()
    assert "endings_foreseen" not in report.summary()


def test_horizons_beyond_every_episode_are_nan():
    report = report_of(exact(Walk(2)), Walk(2))
    assert np.isnan(report.observation_error).all(1).tolist() == [False, False, True, True]
    assert np.isfinite(list(report.summary().values())).all()


def test_a_class_is_scored_by_how_often_it_is_wrong_and_a_picture_in_grey_levels():
    class Blink(AnySpaces):
        def observe(self):
            return dict(lamp=np.full(PICTURE.shape, 51 + 102 * (self.steps % 2), np.uint8), mode=2)

        def reset(self, **arguments):
            super().reset(**arguments)
            return self.observe(), {}

        def step(self, action):
            outcome = super().step(action)[1:]
            return self.observe(), *outcome

    env = Blink(spaces.Dict(lamp=PICTURE, mode=spaces.Discrete(3)), spaces.Discrete(2))
    model = plain(env)
    model.policy.world_model.decoder.forward = lambda state: {
        "image0": torch.full((len(state.recurrent), *PICTURE.shape), 102 / 255 - 0.5),
        "discrete0": torch.tensor([[0.3], [1e-9], [0.7]]).log().repeat(len(state.recurrent), 1, 1),
    }
    report = report_of(model, env, 20)
    assert report.signals == ["lamp", "mode"]
    assert report.observation_error == pytest.approx(np.array([[51, 0.3]] * 4), abs=0.06)
    assert report.observation_baseline.T.tolist() == [[102, 0, 102, 0], [0] * 4]
    assert report.coverage.tolist() == [[0, 1]] * 4


@pytest.mark.parametrize("name", SPACE_PAIRS)
def test_a_loaded_agent_of_any_space_is_scored_and_left_as_it_was(name, tmp_path):
    untrained(env := AnySpaces(*SPACE_PAIRS[name])).save(tmp_path / "agent")
    model = Dreamer.load(tmp_path / "agent", device="cpu")
    before, generator = weights(model), torch.get_rng_state()
    report = report_of(model, env)
    assert report.observation_error.shape == (4, len(report.signals))
    assert (report.observation_error > 0).any()
    assert np.isfinite(report.observation_error).all()
    assert same(before, weights(model))
    assert torch.equal(generator, torch.get_rng_state())


def test_without_a_decoder_the_observations_are_left_out():
    report = report_of(untrained(PixelCorridor(), representation="decoder_free"), PixelCorridor())
    assert (report.signals, report.observation_error.shape) == ([], (4, 0))
    assert {"reward_error", "value_error", "one_step_error", "coverage"} & {*report.summary()} == {
        "reward_error",
        "value_error",
    }
    assert [axis.get_title() for axis in report.plot().axes][2:] == ["error of reward"]


def test_the_figure_draws_the_arrays(tmp_path):
    report = report_of(exact(Walk(), speed=2), Walk())
    figure = report.plot({"observation[0]": "position"})
    plots = {axis.get_title(): [line.get_ydata() for line in axis.lines] for axis in figure.axes}
    assert np.array_equal(
        plots["error of position"], [report.observation_error[:, 0], report.observation_baseline[:, 0]]
    )
    assert np.array_equal(plots["error of reward"], [report.reward_error, report.reward_baseline])
    assert np.array_equal(plots["risk of ending"], [report.endings_foreseen, report.false_endings])
    assert np.array_equal(plots["value against return"][0], report.values)
    assert np.array_equal(plots["truth within the dreams"][0], report.coverage.mean(1))
    figure.savefig(tmp_path / "report.png")


def normalized(make, **arguments):
    env = VecNormalize(DummyVecEnv([make]), epsilon=0, **arguments)
    env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 3, 4, 25
    return env


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_vec_normalize_is_undone_and_keeps_its_statistics(is_wrapped, tmp_path):
    model = exact(Walk(offset=-1.5, unit=0.5), normalized(Walk))  # the walk as it looks once it is normalised
    model.policy.world_model.reward_head.forward = lambda features: features[:, -1:] / 5
    report = report_of(model, model.env if is_wrapped else Walk())
    assert [report.observation_error.max(), report.reward_error.max()] == pytest.approx([0, 0], abs=1e-4)
    assert report.observation_baseline[:, 1] == pytest.approx(AHEAD)
    assert (model.env.obs_rms.mean.tolist(), model.env.ret_rms.var, model.env.training) == ([3, 3], 25, True)
    model.save(tmp_path / "agent")
    with pytest.raises(DreamerError, match=r"VecNormalize\.load"):
        report_of(Dreamer.load(tmp_path / "agent"), Walk())


def test_each_env_plays_its_share_and_an_endless_episode_is_left():
    env = DummyVecEnv([lambda: Walk(2), lambda: Walk(5, terminates=False), lambda: Walk(np.inf)])
    episodes = play_episodes(exact(Walk()).policy, env, env, 4, True, most_steps=7)
    found = [(len(each.actions), each.terminated) for each in episodes]
    assert found == [(2, True), (5, False), (7, False), (2, True)]


@pytest.mark.filterwarnings("ignore:.*Monitor")
def test_the_recorder_keeps_what_evaluate_policy_plays_in_the_envs_own_units():
    env, model = normalized(lambda: Echo(lengths=(3, 2, 4, 5)), training=False), untrained()
    evaluate_policy(model, env, 4, callback=(recorder := EpisodeRecorder(model.policy, most_steps=4)))
    episodes = recorder.take()
    assert [(len(each.actions), each.terminated) for each in episodes] == [
        (3, False),
        (2, True),
        (4, False),
        (4, False),
    ]
    for index, (observations, actions, rewards, _) in enumerate(episodes):
        expected = [[0, index, step, action] for step, action in enumerate([0, *actions[:, 0]])]
        assert observations[None] == pytest.approx(np.array(expected), abs=1e-5)
        assert rewards == pytest.approx(actions[:, 0])
    assert recorder.take() == []


def test_brief_scores_come_from_episodes_that_were_played_anyway():
    model = exact(Walk(), speed=3)
    evaluate_policy(model, make_vec_env(Walk, 2), 3, callback=(recorder := EpisodeRecorder(model.policy)))
    scores = brief_scores(model, recorder.take())
    expected = dict(one_step_error=1, open_loop_error=1, reward_error=0, endings_foreseen=1, value_error=0)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_bad_input_names_the_fix():
    model = untrained()
    for arguments, message in [
        (("agent.zip", Echo()), "Dreamer.load"),
        ((model, None), "env must be"),
        ((model, Corridor()), "the agent acts in Box"),
        ((model, "Pendulum-v1"), r"Expected \(4,\)"),
        ((model, Echo(), 0), "n_episodes must be"),
        ((model, Echo(), 1, 10**9), "horizon must be"),
    ]:
        with pytest.raises(DreamerError, match=message):
            evaluate_world_model(*arguments)
