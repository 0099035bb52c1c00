# Dreamer from 64x64 pictures alone: `--conf-file dreamer_pixels.yml`. The format is that of dreamer.yml.
# An entry marked "measured" is in docs/results.md, and all others are untried. 50,000 steps take about 40 minutes.

default:
  policy: CnnPolicy
  n_timesteps: 100000
  env_kwargs: {pixels: true}

dm_control/acrobot-swingup-v0: &dmc
  policy: dmc-vision
  n_timesteps: 50000
  env_kwargs: {pixels: true}
dm_control/acrobot-swingup_sparse-v0: *dmc
dm_control/ball_in_cup-catch-v0: *dmc
dm_control/cartpole-balance-v0: *dmc
dm_control/cartpole-balance_sparse-v0: *dmc
dm_control/cartpole-swingup-v0: # measured
  <<: *dmc
  n_timesteps: 12500
  env_kwargs: {pixels: true, action_repeat: 8}
dm_control/cartpole-swingup_sparse-v0: *dmc
dm_control/cartpole-two_poles-v0: *dmc
dm_control/cartpole-three_poles-v0: *dmc
dm_control/cheetah-run-v0: # measured
  <<: *dmc
  n_timesteps: 25000
  env_kwargs: {pixels: true, action_repeat: 4}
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
dm_control/walker-stand-v0: *dmc
dm_control/walker-walk-v0: *dmc
dm_control/walker-run-v0: *dmc

# These two have no time limit of their own.
dm_control/lqr-lqr_2_1-v0: &lqr
  <<: *dmc
  env_kwargs: {pixels: true, time_limit: 1000}
dm_control/lqr-lqr_6_2-v0: *lqr
