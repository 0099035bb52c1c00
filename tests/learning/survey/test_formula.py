"""An agent dreams with a formula only while that explains the rewards, and the formula is then the env's own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.known_set_points import Swarm
from benchmarks.known_tasks import Counted, Offers
from sb3_dreamer import Dreamer
from sb3_dreamer.maths.records import ALL
from sb3_dreamer.models.plain.formula import Standing
from sb3_dreamer.spaces.observations import VECTOR
from tests.helpers import same, tiny, weights

RANDOM_STEPS = 400


class Dock(Counted):
    """Shows a place, a goal and a price, in large units. ``extra`` adds to the reward."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(0, 40, (1,))

    def __init__(self, extra=lambda env: 0.0, ends=False):
        self.extra, self.ends, self.total = extra, ends, 0

    def begin(self):
        self.place, self.goal = self.np_random.uniform(900, 1100, 2)
        return self.sensors()

    def sensors(self):
        self.price = self.np_random.uniform(1, 3)
        return np.array([self.place, self.goal, self.price], np.float32)

    def advance(self, action):
        self.place, self.total = self.place + float(action[0]) - 20, self.total + 1
        reward = paid(self.place, self.goal, self.price, action[0]) + self.extra(self)
        is_lost = self.ends and self.np_random.random() < 0.05
        return self.sensors(), reward - 500 * is_lost, is_lost, self.steps == 20


def paid(place, goal, price, amount):
    return -abs(place - goal) - price * amount - 30 * (amount > 25)


def trained(env, steps=RANDOM_STEPS + 8, **changes):
    return tiny(env=env, learning_starts=RANDOM_STEPS, compile=False, **changes).learn(steps)


def formula_of(model):
    return model.policy.world_model.formula


@torch.no_grad()
def dreamt_errors(model, extra=0.0):
    """Compare what imagination would pay for three steps with the truth."""
    starts, amounts = np.array([[1000, 1000, 1.5], [880, 1000, 2.5], [1130, 1120, 2]]), np.array([5.0, 22, 35])
    ends, world = starts + np.outer(amounts - 20, [1, 0, 0]), model.policy.world_model
    for last in (world.continue_head[-1], world.plain_heads.goes_on[-1]):
        last.bias.fill_(100)  # or an ending's reward would be mixed in
    state, action = world.rssm.initial(3, model.device), torch.tensor(amounts[:, None] / 20 - 1).float()
    for seen in (starts, ends):
        state = world.observe(state, action, {VECTOR: torch.tensor(seen)}, torch.full((3,), seen is starts), None)
    scaled = world.outcomes(state.features, model._trainer.learner.settings.world_model)[0]
    rewards = world.preprocessor.unscale_reward(scaled, "none").numpy()
    return abs(rewards - paid(ends[:, 0], ends[:, 1], starts[:, 2], amounts) - extra)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_after_two_updates_dreams_pay_what_the_env_would(n_envs):
    model = trained(make_vec_env(Dock, n_envs, seed=0))
    assert formula_of(model).standing == Standing.EXACT
    assert dreamt_errors(model).max() < 0.05
    assert dreamt_errors(trained(Dock(), policy_kwargs=dict(reward_formula=False))).max() > 20


def test_it_still_holds_when_the_units_have_moved():
    model = trained(Dock())
    for units in (model.policy.world_model.preprocessor.sensors, model.policy.world_model.preprocessor.rewards):
        units.center += 0.4 * units.scale
        units.scale *= 1.7
    formula_of(model).limits *= 3
    assert dreamt_errors(model).max() < 0.05


def test_a_discrete_choice_among_offers_has_one():
    assert formula_of(trained(Offers(), policy_kwargs=dict(latent_size=16))).standing == Standing.EXACT


def test_endings_are_left_to_their_own_head():
    assert formula_of(trained(Dock(ends=True))).standing == Standing.EXACT


def test_one_unexplained_prize_ends_its_use_for_good():
    model = trained(Dock(lambda env: 100.0 * (env.total == RANDOM_STEPS + 30)))
    assert formula_of(model).is_used
    model.learn(90, reset_num_timesteps=False)
    assert not formula_of(model).is_used
    formula_of(model).next_search.zero_()
    model.learn(90, reset_num_timesteps=False)
    assert not formula_of(model).is_used


@pytest.mark.parametrize("step", [601, 602, 603])
def test_a_prize_is_noticed_whether_or_not_it_is_in_the_sample(step):
    model = tiny(env=Dock(lambda env: 100.0 * (env.total == step)), learning_starts=1500).learn(1508)
    assert formula_of(model).standing == Standing.NONE


@pytest.mark.parametrize(("spread", "standing"), [(5, Standing.CLOSE), (100, Standing.NONE)])
def test_with_noisy_rewards_it_must_first_beat_the_heads(spread, standing):
    model = trained(Dock(lambda env: env.np_random.normal(0, spread)))
    assert (formula_of(model).standing, formula_of(model).is_used) == (standing, False)
    model.learn(260, reset_num_timesteps=False)
    assert formula_of(model).is_used == (standing == Standing.CLOSE)
    formula_of(model).lead.fill_(-1)
    assert not formula_of(model).is_used


def test_a_formula_that_follows_a_failed_one_starts_with_no_lead():
    formula = formula_of(model := trained(Dock(lambda env: env.np_random.normal(0, 5))))
    formula.forget()
    formula.lead.fill_(50)
    model.train(21)
    assert (formula.standing, formula.is_used) == (Standing.CLOSE, False)


class Press(Counted):
    """Pays 1 at a goal that chance never reaches, and charges for effort."""

    observation_space = spaces.Dict({name: spaces.Box(-9, 9, (1,)) for name in ("achieved_goal", "desired_goal")})
    action_space = spaces.Box(-1, 1, (1,))

    def begin(self):
        self.place = np.zeros(1, np.float32)
        return dict(achieved_goal=self.place, desired_goal=np.float32([8]))

    def advance(self, action):
        self.place = self.place + 0.1 * action
        return dict(achieved_goal=self.place, desired_goal=np.float32([8])), -(action[0] ** 2), False, self.steps == 20

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (abs(achieved - desired)[..., 0] < 0.1)


@pytest.mark.parametrize("relabels", [False, True])
def test_it_does_not_hide_the_prizes_of_hindsight(relabels):
    assert formula_of(trained(Press(), goal_relabeling=relabels)).is_used != relabels


def test_it_follows_relabelled_rewards():
    model = trained(Dock())
    model.relabel_rewards(lambda old, amount, new: paid(new[:, 0], new[:, 1], old[:, 2], amount[:, 0]) + 25)
    assert not formula_of(model).is_used
    model.train(21)
    assert dreamt_errors(model, extra=25).max() < 0.05


def test_the_actor_feels_a_threshold_and_no_reward_passes_the_limits():
    model = trained(Dock())
    formula, preprocessor = formula_of(model), model.policy.world_model.preprocessor
    steps = torch.zeros(3, 7)
    steps[:, -1], steps[2, 0] = torch.tensor([-0.8, 0.2, 0]), 1e6
    rewards = formula(steps.requires_grad_(), preprocessor)
    far, near, _ = torch.autograd.grad(rewards.sum(), steps)[0][:, -1]
    assert near < 2 * far < 0
    assert rewards[2] == formula.limits[0]


@pytest.mark.parametrize(
    ("env", "heads", "formula"),
    [
        (Dock(), False, True),
        (Dock(ends=True), True, True),
        (Dock(lambda env: 99 * env.np_random.normal()), True, False),
    ],
)
def test_leaving_out_what_has_no_say_changes_nothing(env, heads, formula):
    learner = (model := trained(env))._trainer.learner
    noise = learner.draw_noise(batch := model.replay_buffer.sample(4), None)
    assert noise["behavior"].asked[1:] == (heads, formula)
    with_all = noise | {"behavior": noise["behavior"]._replace(asked=ALL)}
    assert learner.evaluate(batch, noise).total.item() == pytest.approx(learner.evaluate(batch, with_all).total.item())


def test_it_is_found_offline_and_on_disk(tmp_path):
    model = tiny(env=Dock(), learning_starts=999, replay_buffer_kwargs=dict(storage="disk", folder=tmp_path))
    model.learn(RANDOM_STEPS).learn_offline(2)
    assert dreamt_errors(model).max() < 0.05


@pytest.mark.parametrize("had_one", [False, True])
def test_a_borrowed_world_model_brings_none(had_one, tmp_path):
    trained(Dock(), policy_kwargs=dict(reward_formula=had_one)).save(tmp_path / "agent")
    model = trained(Dock(lambda env: 25)).load_world_model(tmp_path / "agent")
    assert not formula_of(model).is_used
    model.train(21)
    assert dreamt_errors(model, extra=25).max() < 0.05


def test_a_resumed_run_goes_on_exactly(tmp_path):
    model = trained(Dock(lambda env: env.np_random.normal(0, 5)), steps=420)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = Dreamer.load(tmp_path / "agent")
    loaded.load_replay_buffer(tmp_path / "replay")
    for each in (model, loaded):
        each.train(25)
    assert formula_of(loaded).standing == Standing.CLOSE
    assert same(weights(model), weights(loaded))


def test_the_fast_path_trains_as_the_plain_modules_do():
    plain, fast = (tiny(env=Dock(), learning_starts=RANDOM_STEPS, compile=each).learn(420) for each in (False, True))
    for name, value in weights(plain).items():
        torch.testing.assert_close(weights(fast)[name], value, atol=2e-3, rtol=1e-3)


class Sprint(Swarm):
    def advance(self, action):
        observation, _, *ends = super().advance(action)
        return observation, 15 * self.speeds[0], *ends


@pytest.mark.parametrize(
    ("task", "noise", "given", "steps"),
    [
        (Swarm, 0, {}, 15),
        (Swarm, 0, dict(horizon=4), 4),
        (Swarm, 0, dict(formula_horizon=7), 7),
        (Swarm, 0.1, {}, 15),
        (Swarm, 2, {}, 5),
        (Sprint, 0.1, {}, 5),
    ],
)
def test_a_large_task_dreams_further_with_an_exact_formula_or_a_close_distance(task, noise, given, steps, monkeypatch):
    rng = np.random.default_rng(0)
    env = gym.wrappers.TransformReward(task(), lambda reward: reward + noise * rng.normal())
    model, lengths = Dreamer("MlpPolicy", env, seed=0, **given), []
    imagine = (agent := model.policy.actor_critic).imagine
    monkeypatch.setattr(agent, "imagine", lambda *given: lengths.append(len(given[2].action)) or imagine(*given))
    model.learn(504)
    assert set(lengths) == {steps}
    assert formula_of(model).standing == {0: Standing.EXACT, 0.1: Standing.CLOSE, 2: Standing.NONE}[noise]
