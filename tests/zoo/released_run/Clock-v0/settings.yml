# --algo a2c. Counts are agent steps of 2 frames each.
Clock-v0:
  policy: MlpPolicy
  n_timesteps: 10
  ent_coef: 0.0
  env_kwargs:
    action_repeat: 2
    image_size: 64
    pay: 1000.0
    pixels: false
  gae_lambda: 1.0
  gamma: 0.99
  learning_rate: 0.0007
  max_grad_norm: 0.5
  n_envs: 1
  n_steps: 5
  normalize: false
  normalize_advantage: false
  policy_kwargs:
    net_arch:
    - 2
  rms_prop_eps: 1.0e-05
  sde_sample_freq: -1
  stats_window_size: 100
  use_rms_prop: true
  use_sde: false
  vf_coef: 0.5
