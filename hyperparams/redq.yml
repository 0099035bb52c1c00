# REDQ (Chen et al. 2021) takes SAC's arguments, and `critic_updates` and `n_target_critics`.

default:
  policy: MlpPolicy
  n_timesteps: 100000
  learning_starts: 5000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 5000
  learning_starts: 500
