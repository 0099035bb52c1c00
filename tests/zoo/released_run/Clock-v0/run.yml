format_version: 1
frames_per_step: 2
first_step: 0
continues: null
tensorboard: null
versions:
  python: 3.11.7
  gymnasium: 1.4.0
  gymnasium-robotics: 1.4.2
  numpy: 2.4.6
  python-dateutil: 2.9.0.post0
  python-dotenv: 1.2.4
  rl_zoo3: 2.9.2
  sb3_dreamer: 0.1.0
  stable_baselines3: 2.9.2
  torch: 2.13.0+cpu
