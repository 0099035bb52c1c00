import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_dreamer import Dreamer, DreamerError
from tests.helpers import tiny
from tests.tasks import AnySpaces, Echo

BOX = spaces.Box(-1, 1, (2,))
GREY = spaces.Box(0, 255, (10, 12), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(preset="dmc_walker"), "Did you mean 'dmc-walker'"),
        (dict(preset="dreamerv3"), "Did you mean 'dreamer-v3'"),
        (dict(preset=dict), "preset's name or a DreamerPolicy class"),
        (dict(size="13m"), "Did you mean '1m'"),
        (dict(learning_rat=1e-3), "Did you mean 'learning_rate'"),
        (dict(policy_kwargs={"activation_fn": torch.nn.ReLU}), "Use activation in policy_kwargs"),
        (dict(policy_kwargs={"net_arch": [64, 64]}), "Use width, actor_layers"),
        (dict(policy_kwargs={"optimizer_class": torch.optim.SGD}), "Use the arguments optimizer,"),
        (dict(policy_kwargs={"normalize_images": False}), "uint8 images are always scaled"),
        (dict(use_sde=True), "'use_sde'. Use noise_span"),
        (dict(replay_buffer_class=dict), "needs its own replay"),
        (dict(exploration_fraction=0.1), "Give exploration_noise a schedule"),
        (dict(temperature=1), "'temperature'. Choose from"),
        (dict(seed=-1), "seed must be a whole number"),
        (dict(policy_kwargs={"units": 64}), "Unknown policy_kwargs key 'units'. Choose from: latent, "),
        (dict(policy_kwargs={"cell": "blockgru"}), "Did you mean 'block_gru'"),
        (dict(policy_kwargs="dict(width=8)"), "policy_kwargs must be a dict"),
        (dict(replay_buffer_kwargs={"store_latent": True}), "Did you mean 'store_latents'"),
        (dict(precision="bf16"), "Did you mean 'bfloat16'"),
        (dict(gamma=1.5), "gamma must be a number of at least 0 and at most 1, not 1.5"),
        (dict(gamma=-0.1), "gamma must be"),
        (dict(gamma=float("nan")), "gamma must be"),
        (dict(learning_rate=-1), "learning_rate must be"),
        (dict(ent_coef="3e-4"), "ent_coef must be a number"),
        (dict(batch_size=0), "batch_size must be a whole number"),
        (dict(batch_size=2.5), "batch_size must be a whole number"),
        (dict(batch_size=True), "batch_size must be a whole number"),
        (dict(scale_returns="no"), "must be True or False"),
        (dict(train_freq=0), "train_freq must be"),
        (dict(train_freq=(1, "epoch")), "'step' or 'episode'"),
        (dict(train_freq=(1, "episode"), env=DummyVecEnv([Echo, Echo])), "single env"),
        (dict(buffer_size=6), "Raise buffer_size to at least 7"),
        (dict(buffer_size=13, env=DummyVecEnv([Echo, Echo])), "Raise buffer_size to at least 14"),
        (dict(gradient_steps=1, train_ratio=2), "Give only one"),
        (dict(preset="dreamer-v2", replay_critic_coef=0.3), "value_convention='future'"),
        (dict(preset="dreamer-v2", horizon=1), "horizon to 2"),
        (dict(preset="dreamer-v3", policy_kwargs={"recurrent_size": 30}), "multiple of 8"),
        (dict(preset="dreamer-v3", policy_kwargs={"conv_depth": 3}), "even conv_depth"),
        (dict(preset="dreamer-v3", policy_kwargs={"latent_classes": 1}), "latent_classes to 2"),
        (dict(env=Echo(discrete=True), action_noise=NormalActionNoise(np.zeros(1), np.ones(1))), "exploration_noise"),
        (dict(action_noise=0.1), "A number is exploration_noise"),
        (dict(compile="True"), "one of ('auto', True, False)"),
        (dict(env=VecNormalize(DummyVecEnv([lambda: AnySpaces(GREY, BOX)]))), "norm_obs=False"),
        (dict(batch_length=10_001), "at most 10000"),
        (dict(horizon=10**9), "at most 10000"),
        (dict(policy_kwargs={"actor_layers": 10**6}), "at most 100,"),
        (dict(env=AnySpaces(spaces.Box(0, 255, (4097, 8, 3), np.uint8), BOX)), "4096 on any axis"),
        (dict(env=AnySpaces(spaces.Box(0, 1, (1_000_001,)), BOX)), "takes 1,000,001 numbers"),
        (dict(env=AnySpaces(spaces.Discrete(10**12), BOX)), "The limit is 1,000,000"),
        (dict(env=AnySpaces(BOX, spaces.MultiDiscrete([2, 10**9]))), "An action takes 1,000,000,002 numbers"),
        (dict(replay_buffer_kwargs={"storage": "disc"}), "Did you mean 'disk'"),
        (dict(replay_buffer_kwargs={"folder": True}), "folder must be a path"),
        (dict(device="mps"), "'mps' has no float64"),
        (dict(device="gpu"), "Use 'auto', 'cpu', 'cuda'"),
        (dict(env="Pendulm-v1"), "Did you mean 'Pendulum-v1'"),
        (dict(env=gym.make_vec("CartPole-v1", 2)), "make_vec_env"),
        (dict(env=AnySpaces(spaces.Tuple([BOX]), BOX)), "FlattenObservation"),
        (dict(env=AnySpaces(spaces.Dict(a=spaces.Dict(b=BOX)), BOX)), "entry 'a' is a Dict"),
        (dict(env=AnySpaces(spaces.Dict(a=BOX, mission=spaces.Text(5)), BOX)), "entry 'mission' is a Text"),
        (dict(env=AnySpaces(BOX, spaces.Dict(a=spaces.Text(3)))), "action space holds a Text"),
        (dict(env=AnySpaces(BOX, spaces.Box(0, np.inf, (2,)))), "finite low and high"),
    ],
)
def test_bad_input_is_refused_at_construction_with_the_fix(arguments, message):
    with pytest.raises(DreamerError, match=re.escape(message)):
        tiny(**arguments)


def test_a_misspelt_argument_is_also_a_type_error():
    with pytest.raises(TypeError, match="horizon"):
        tiny(horizn=3)


def test_an_env_is_required():
    with pytest.raises(DreamerError, match="needs an env"):
        Dreamer("MlpPolicy", None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_cuda_without_cuda_warns():
    with pytest.warns(UserWarning, match="no CUDA device"):
        assert tiny(device="cuda").device.type == "cpu"


def test_a_float_image_warns_that_it_is_read_as_a_vector():
    with pytest.warns(UserWarning, match="must be uint8"):
        tiny(env=AnySpaces(spaces.Box(0, 1, (32, 32, 3)), BOX))
