import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_dreamer import DreamerError
from tests.helpers import rows, same, tiny, weights
from tests.tasks import Echo, Reach


def rates(model):
    return [part.learning_rate.item() for part in model.optimizers.groups.values()]


@pytest.mark.parametrize(("n_envs", "train_freq"), [(1, 1), (1, 7), (1, (2, "episode")), (5, 1), (2, 5)])
@pytest.mark.parametrize(("train_ratio", "updates"), [(1.5, 2), (7, 11), (0, 0)])
def test_the_train_ratio_holds_for_any_number_of_envs_and_carries_fractions(n_envs, train_freq, train_ratio, updates):
    model = tiny(env=make_vec_env(Echo, n_envs), train_ratio=train_ratio, train_freq=train_freq, learning_starts=30)
    assert model.learn(70)._n_updates == updates  # 40 steps * ratio / 24 rows


@pytest.mark.parametrize(("gradient_steps", "updates"), [(3, 6), (-1, 16), (0, 0)])
def test_gradient_steps_count_as_in_sb3(gradient_steps, updates):
    model = tiny(env=make_vec_env(Echo, 2), gradient_steps=gradient_steps, train_freq=4, learning_starts=16)
    assert model.learn(32)._n_updates == updates


def test_training_waits_for_one_sequence_and_then_does_not_burst():
    model = tiny(env=Echo(lengths=[100]), learning_starts=0, batch_length=20, train_ratio=80)
    assert model.learn(19)._n_updates == 0
    assert model.learn(3, reset_num_timesteps=False)._n_updates == 3


def test_the_random_steps_come_once():
    no_probes = dict(actor_search=False)
    model = tiny(env=Echo(lengths=[100]), learning_starts=20, train_ratio=24, learning_rate=0, policy_kwargs=no_probes)
    model.policy.actor_critic.actor[-1].bias.data = torch.tensor([50.0, -50.0])  # always near +1
    model.learn(30).learn(10)
    stream = rows(model)
    actions = stream["action"][~stream["is_first"], 0]
    assert actions[:20].min() < -0.5
    assert actions[20:].min() > 0.5
    assert (model.num_timesteps, model._n_updates) == (10, 20)


def test_a_missing_total_is_the_budget_or_what_remains_of_it():
    model = tiny()
    model._budget = 30
    assert model.learn(12).learn(reset_num_timesteps=False).num_timesteps == 30
    assert model.learn(reset_num_timesteps=False).num_timesteps == 30
    assert model.learn(5, reset_num_timesteps=False).num_timesteps == 35
    assert model.learn().num_timesteps == 30


def test_two_calls_train_exactly_as_one():
    split = tiny(env=Reach()).learn(23).learn(17, reset_num_timesteps=False)
    assert same(weights(split), weights(tiny(env=Reach()).learn(40)))


def test_the_seed_decides_the_run():
    first, again, other = (weights(tiny("dreamer-v3", "CartPole-v1", seed=seed).learn(30)) for seed in (1, 1, 2))
    assert same(first, again)
    assert not same(first, other)


def test_the_actors_and_critics_rates_keep_the_presets_ratio_unless_given():
    assert rates(tiny("dreamer-v1").learn(14)) == pytest.approx([6e-4, 8e-5, 8e-5])
    assert rates(tiny("dreamer-v1", learning_rate=3e-3, critic_learning_rate=0.1).learn(14)) == pytest.approx(
        [3e-3, 4e-4, 0.1]
    )


def test_schedules_follow_progress_and_never_turn_negative():
    model = tiny(
        "dreamer-v1",
        learning_rate=lambda left: 6e-3 * left,
        critic_learning_rate=lambda left: 0.01 * left**2,
        train_freq=15,
    )
    seen = []
    model.learn(40, lambda *_: seen.append(rates(model)) or True)
    assert seen[30] == pytest.approx([1.5e-3, 2e-4, 0.01 / 16])
    assert rates(model) == [0, 0, 0]


def test_a_changed_attribute_is_checked_and_takes_effect_at_the_next_learn():
    changed = tiny()
    changed.gamma, changed.batch_length = 0.5, 4
    assert same(weights(changed.learn(20)), weights(tiny(gamma=0.5, batch_length=4).learn(20)))
    changed.gamma = 2
    with pytest.raises(DreamerError, match="gamma must be"):
        changed.learn(1)


def test_a_callback_can_change_settings_and_the_schedule():
    def change(local, _):
        local["self"].ent_coef, local["self"].lr_schedule = 1.0, lambda _: 0.02
        return True

    assert same(weights(tiny().learn(20, change)), weights(tiny(ent_coef=1.0, learning_rate=0.02).learn(20)))


def test_a_changed_buffer_size_is_refused():
    model = tiny()
    model.buffer_size = 20
    with pytest.raises(DreamerError, match="buffer_size is fixed"):
        model.learn(1)


def test_a_callback_can_turn_training_on():
    def turn_on(locals_, _):
        if locals_["self"].num_timesteps == 20:
            locals_["self"].train_ratio = 6
        return True

    assert tiny(train_ratio=0).learn(40, turn_on)._n_updates == 5


def test_pretraining_comes_once_as_the_random_steps_end():
    model = tiny(pretraining_updates=5)
    assert [model.learn(steps)._n_updates for steps in (10, 1, 3, 8)] == [0, 5, 6, 8]
    assert tiny(pretraining_updates=5, train_ratio=0).learn(20)._n_updates == 0
