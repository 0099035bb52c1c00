# --algo dreamer. Trial 1 of 'Pendulum-v1': mean return -1309.64.
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 36
  actor_learning_rate: 0.0009799899058267445
  batch_length: 4
  batch_size: 2
  critic_learning_rate: 0.0002789729172757216
  ent_coef: 9.183948787199015e-05
  gae_lambda: 0.973905984404
  gamma: 0.993436201327
  horizon: 15
  kl_posterior_coef: 0.20170266049097016
  learning_rate: 0.00021170930429409413
  learning_starts: 12
  reward_coef: 48.54334655664601
  size: tiny
  train_ratio: 2.0
