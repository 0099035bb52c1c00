import base64
import copy
import json
import zipfile

import numpy as np
import pytest
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from torch.testing import assert_close

from sb3_dreamer import Dreamer, DreamerError, DreamerPolicy
from sb3_dreamer.config.presets import GENERAL
from tests.helpers import VERSIONS, rows, same, tiny, weights
from tests.tasks import Echo


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.zip"


@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_a_loaded_agent_takes_the_same_next_update(preset, path):
    model = tiny(preset, warmup_updates=5).learn(30)
    model.save(path)
    loaded = Dreamer.load(path)
    batch = model.replay_buffer.sample(4)
    noise = model._trainer.learner.draw_noise(batch, None)
    for agent in (model, loaded):
        agent.optimizers.set_learning_rates(dict.fromkeys(agent.optimizers.groups, 1e-3))
        agent._trainer.learner.update(batch, noise)
    assert_close(loaded.get_parameters(), model.get_parameters(), rtol=0, atol=0)
    assert (loaded.num_timesteps, loaded._n_updates, loaded._trainer.counters) == (30, 5, model._trainer.counters)


def test_settings_are_plain_json_and_nothing_private_is_pickled(path):
    tiny("dreamer-v3", horizon=np.int64(4)).learn(20).save(path)
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
    assert (data["horizon"], data["optimizer"], data["policy_kwargs"]["cell"]) == (4, "laprop", "block_gru")
    pickled = {
        name: value[":serialized:"]
        for name, value in data.items()
        if isinstance(value, dict) and ":serialized:" in value
    }
    assert [name for name, text in pickled.items() if b"sb3_dreamer" in base64.b64decode(text)] == ["policy_class"]


def test_retuning_a_preset_does_not_change_a_saved_agent(path, monkeypatch):
    model = tiny()
    model.save(path)
    monkeypatch.setitem(GENERAL.settings, "saturation_coef", 0.5)
    monkeypatch.setitem(GENERAL.architecture, "actor_layers", 5)
    loaded = Dreamer.load(path)
    assert (loaded.saturation_coef, loaded.policy_kwargs) == (model.saturation_coef, model.policy_kwargs)
    assert tiny().saturation_coef == 0.5


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("reset_num_timesteps", [False, True])
def test_without_its_replay_a_loaded_agent_waits_for_a_sequence_in_any_number_of_envs(
    path, n_envs, reset_num_timesteps
):
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    tiny(env=make_vec_env(Echo, 2), learning_starts=20, train_ratio=24, action_noise=noise).learn(24).save(path)
    loaded = Dreamer.load(path, make_vec_env(Echo, n_envs, env_kwargs={"lengths": [100]}))
    assert loaded.learn(8 * n_envs, reset_num_timesteps=reset_num_timesteps)._n_updates == 4 + 3 * n_envs


def test_loading_into_the_live_env_goes_on_from_its_observation(path):
    model = tiny(env=Echo(lengths=[100])).learn(12)
    model.save(path)
    loaded = Dreamer.load(path, model.get_env(), force_reset=False).learn(2, reset_num_timesteps=False)
    assert rows(loaded)["observation0"][:, 2].tolist() == [12, 13, 14]


def test_a_loaded_agent_remembers_the_live_episode_and_can_bring_its_replay(path):
    model = tiny(env=Echo(lengths=[100]), train_ratio=0).learn(12)
    model.save(path, include=["replay_buffer"])
    loaded = Dreamer.load(path, model.get_env(), force_reset=False)
    np.testing.assert_equal(loaded._trainer.collector.get_state(), model._trainer.collector.get_state())
    assert rows(loaded.learn(2, reset_num_timesteps=False))["observation0"][:, 2].tolist() == list(range(15))


def test_every_mid_run_checkpoint_resumes_even_with_an_update_owed(tmp_path):
    tiny().learn(24, CheckpointCallback(1, tmp_path))
    for step in range(16, 24):
        loaded = Dreamer.load(tmp_path / f"rl_model_{step}_steps.zip", Echo(lengths=[100]))
        # An update that was owed went with the replay. Of 13 more steps, the first five wait for a sequence.
        assert loaded.learn(13)._n_updates == (step - 11) // 4 + 2


def test_a_copied_agent_saves_its_own_counts(path):
    copy.deepcopy(tiny()).learn(30).save(path)
    assert Dreamer.load(path)._trainer.counters.collected_steps == 30


def test_a_change_of_optimizer_does_not_inherit_the_others_momentum(path):
    model = tiny("dreamer-v3", warmup_updates=0).learn(40)
    model.save(path, include=["replay_buffer"])
    loaded = Dreamer.load(path, optimizer="adam")
    loaded.train(1)
    assert 0 < np.abs(loaded.policy.parameters_to_vector() - model.policy.parameters_to_vector()).max() < 1e-3


def test_load_takes_an_id_and_changed_settings(path):
    tiny("dreamer-v1", "Pendulum-v1").save(path)
    changes = dict(learning_rate=6e-3, gradient_steps=2, replay_buffer_kwargs={"store_latents": True}, gamma=None)
    loaded = Dreamer.load(path, "Pendulum-v1", size="tiny", policy_kwargs={"cell": "gru"}, **changes).learn(12)
    assert (loaded._n_updates, loaded.gamma) == (4, 0.99)
    assert loaded.optimizers.groups["actor"].learning_rate.item() == pytest.approx(8e-4)
    assert "latent" in rows(loaded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(gama=0.9), "Did you mean 'gamma'"),
        (dict(gamma=2), "gamma must be"),
        (dict(size="1m"), "saved networks have"),
    ],
)
def test_load_refuses_bad_changes(path, changes, message):
    tiny().save(path)
    with pytest.raises(DreamerError, match=message):
        Dreamer.load(path, **changes)


def test_learning_without_an_env_says_how_to_give_one(path):
    tiny().save(path)
    with pytest.raises(DreamerError, match="set_env"):
        Dreamer.load(path).learn(1)


def test_parameters_move_between_agents_by_dict_or_by_file(path):
    source = tiny().learn(30)
    source.save(path)
    for origin in (copy.deepcopy(source.get_parameters()), str(path)):
        target = tiny(seed=1)
        assert not same(weights(target), weights(source))
        target.set_parameters(origin)
        assert_close(target.get_parameters(), source.get_parameters(), rtol=0, atol=0)
        assert not same(weights(target.learn(20)), weights(source))


def test_the_policy_saves_and_loads_alone(path):
    policy = tiny("dreamer-v2").learn(20).policy
    policy.save(path)
    np.testing.assert_equal(*(p.predict(np.ones(4), deterministic=True) for p in (policy, DreamerPolicy.load(path))))


class CustomPolicy(DreamerPolicy):
    pass


def test_a_policy_class_fits_the_policy_slot(path):
    tiny(CustomPolicy).learn(20).save(path)
    assert isinstance(Dreamer.load(path).policy, CustomPolicy)
