env_kwargs:
  action_repeat: 2
  pay: 1000.0
n_timesteps: 10
policy: MlpPolicy
policy_kwargs:
  net_arch:
  - 2
