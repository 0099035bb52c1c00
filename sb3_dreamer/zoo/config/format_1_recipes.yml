# The recipes of release 0.1.0, for its studies and entries, which name a preset and not its values. Never change them.

published: [dreamer-v1, dreamer-v2, dreamer-v3, atari100k] # these keep their authors' values

MlpPolicy: &general
  acting_update_interval: 1
  actor_gradient: auto
  actor_learning_rate: 0.0006
  adam_eps: 1.0e-08
  adaptive_clip: 0.0
  async_collection: false
  batch_length: 16
  batch_size: 16
  buffer_size: 1000000
  compile: auto
  continue_coef: 10.0
  critic_learning_rate: 0.0006
  disagreement_coef: 1.0
  discount_in_continue: false
  ent_coef: 0.0003
  exploration_noise: 0.0
  free_nats: 1.0
  free_nats_per_step: true
  gae_lambda: 0.95
  gamma: 0.98
  horizon: 12
  imagination_fraction: 0.5
  kl_posterior_coef: 0.1
  kl_prior_coef: 0.5
  learning_rate: 0.001
  learning_starts: 1000
  max_grad_norm: 100.0
  optimizer: adam
  policy_kwargs:
    activation: silu
    actor_distribution: gaussian
    actor_layers: 2
    actor_output_scale: 0.01
    actor_unimix: 0.01
    cell: normalized_gru
    continue_layers: 1
    conv: strided
    conv_activation: silu
    conv_depth: 8
    critic_head: symlog
    critic_layers: 2
    decoder_layers: 2
    encoder_layers: 1
    ensemble_target: recurrent
    head_output_scale: 0.01
    latent: gaussian
    latent_classes: 8
    latent_size: 24
    latent_std: sigmoid
    latent_unimix: 0.01
    norm: layer
    prior_layers: 1
    recurrent_size: 128
    reward_head: symlog
    reward_layers: 2
    rssm_width: 128
    symlog_observations: true
    weight_init: fan_in
    width: 128
  precision: float32
  reconstruction_coef: 3.0
  redundancy_coef: 0.05
  replay_buffer_kwargs:
    online_queue: true
    store_latents: true
  replay_critic_coef: 0.0
  reward_coef: 20.0
  reward_transform: none
  saturation_coef: 0.0005
  scale_returns: true
  slow_critic: bootstrap
  store_executed_action: false
  target_update_interval: 1
  task_reward_coef: 0.0
  tau: 0.05
  train_ratio: 64.0
  value_convention: future
  warmup_updates: 0
  weight_decay: 0.0

dmc:
  <<: *general
  batch_length: 8
  batch_size: 32
  continue_coef: 1.0
  ent_coef: 0.002
  gamma: 0.99
  horizon: 8
  reconstruction_coef: 30.0
  reward_coef: 100.0
  saturation_coef: 0.0002
  train_ratio: 104.0

dmc-walker:
  <<: *general
  continue_coef: 1.0
  train_ratio: 48.0

dmc-vision:
  <<: *general
  batch_size: 8
  continue_coef: 1.0
  ent_coef: 0.002
  gamma: 0.99
  horizon: 15
  imagination_fraction: 0.75
  reconstruction_coef: 1.0
  reward_coef: 100.0
  saturation_coef: 0.0002
  train_ratio: 80.0
