# RL Zoo's format. `policy` names a preset, and the other keys are departures from it (see docs/settings.md).
# `n_timesteps` counts agent steps: on DeepMind Control, one is two frames.
# `env_kwargs` are arguments of make_env.

default:
  policy: MlpPolicy
  n_timesteps: 100000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 30000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 10000

dm_control/walker-walk-v0:
  policy: dmc-walker
  n_timesteps: 60000

dm_control/cartpole-swingup-v0: &dmc
  policy: dmc
  n_timesteps: 100000

dm_control/cheetah-run-v0: *dmc

# DreamerV2's Atari settings (Hafner et al. 2020). The env needs ale-py and OpenCV.
atari:
  policy: dreamer-v2
  n_timesteps: 50000000
  env_kwargs: {frameskip: 1, repeat_action_probability: 0.25}
  env_wrapper:
    - gymnasium.wrappers.AtariPreprocessing: {screen_size: 64, grayscale_newaxis: true}
  policy_kwargs: {recurrent_size: 600, rssm_width: 600}
  kl_prior_coef: 0.08
  kl_posterior_coef: 0.02
  free_nats: 0
  continue_coef: 5
  reward_transform: tanh
  gamma: 0.999
  ent_coef: 0.001
  learning_rate: 0.0002
  actor_learning_rate: 0.00004
  critic_learning_rate: 0.0001
  train_ratio: 50
  learning_starts: 50000
