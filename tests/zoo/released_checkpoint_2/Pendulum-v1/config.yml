batch_length: 6
batch_size: 4
env_kwargs:
  time_limit: 15
horizon: 3
learning_starts: 10
n_timesteps: 40
normalize: true
policy: MlpPolicy
policy_kwargs:
  recurrent_size: 8
  rssm_width: 8
  width: 8
size: tiny
train_ratio: 6.0
# End of the record
