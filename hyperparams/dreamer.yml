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

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 50000

MountainCar-v0: &mountain_car
  policy: MlpPolicy
  n_timesteps: 100000
  gamma: 0.995 # the only reward that matters comes after more than 100 steps
MountainCarContinuous-v0: *mountain_car

dm_control/walker-walk-v0: &walker
  policy: dmc-walker
  n_timesteps: 60000
dm_control/walker-stand-v0: *walker
dm_control/walker-run-v0: *walker

dm_control/acrobot-swingup-v0: &dmc
  policy: dmc
  n_timesteps: 100000
dm_control/acrobot-swingup_sparse-v0: *dmc
dm_control/ball_in_cup-catch-v0: *dmc
dm_control/cartpole-balance-v0: *dmc
dm_control/cartpole-balance_sparse-v0: *dmc
dm_control/cartpole-swingup-v0: *dmc
dm_control/cartpole-swingup_sparse-v0: *dmc
dm_control/cartpole-two_poles-v0: *dmc
dm_control/cartpole-three_poles-v0: *dmc
dm_control/cheetah-run-v0: *dmc
dm_control/dog-stand-v0: *dmc
dm_control/dog-walk-v0: *dmc
dm_control/dog-trot-v0: *dmc
dm_control/dog-run-v0: *dmc
dm_control/dog-fetch-v0: *dmc
dm_control/finger-spin-v0: *dmc
dm_control/finger-turn_easy-v0: *dmc
dm_control/finger-turn_hard-v0: *dmc
dm_control/fish-upright-v0: *dmc
dm_control/fish-swim-v0: *dmc
dm_control/hopper-stand-v0: *dmc
dm_control/hopper-hop-v0: *dmc
dm_control/humanoid-stand-v0: *dmc
dm_control/humanoid-walk-v0: *dmc
dm_control/humanoid-run-v0: *dmc
dm_control/humanoid-run_pure_state-v0: *dmc
dm_control/humanoid_CMU-stand-v0: *dmc
dm_control/humanoid_CMU-walk-v0: *dmc
dm_control/humanoid_CMU-run-v0: *dmc
dm_control/manipulator-bring_ball-v0: *dmc
dm_control/manipulator-bring_peg-v0: *dmc
dm_control/manipulator-insert_ball-v0: *dmc
dm_control/manipulator-insert_peg-v0: *dmc
dm_control/pendulum-swingup-v0: *dmc
dm_control/point_mass-easy-v0: *dmc
dm_control/point_mass-hard-v0: *dmc
dm_control/quadruped-walk-v0: *dmc
dm_control/quadruped-run-v0: *dmc
dm_control/quadruped-escape-v0: *dmc
dm_control/quadruped-fetch-v0: *dmc
dm_control/reacher-easy-v0: *dmc
dm_control/reacher-hard-v0: *dmc
dm_control/stacker-stack_2-v0: *dmc
dm_control/stacker-stack_4-v0: *dmc
dm_control/swimmer-swimmer6-v0: *dmc
dm_control/swimmer-swimmer15-v0: *dmc

# These two have no time limit of their own.
dm_control/lqr-lqr_2_1-v0: &lqr
  <<: *dmc
  env_kwargs: {max_episode_steps: 1000}
dm_control/lqr-lqr_6_2-v0: *lqr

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
