# RL Zoo's format. `policy` names a preset, and the other keys are departures from it (see docs/settings.md).
# `n_timesteps` counts agent steps: on DeepMind Control, one is two frames.
# `env_kwargs` are arguments of make_env.
# An entry marked "measured" is in docs/results.md. All others are untried, and their budgets are guesses.
# From state, the recipe takes about 20 minutes on one core for 100,000 steps. The published presets need a GPU.

default:
  policy: MlpPolicy
  n_timesteps: 100000

CartPole-v1: # measured
  policy: MlpPolicy
  n_timesteps: 10000

Pendulum-v1: # measured
  policy: MlpPolicy
  n_timesteps: 5000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 10000

MountainCar-v0: # measured
  policy: MlpPolicy
  n_timesteps: 10000

MountainCarContinuous-v0: &short # measured
  policy: MlpPolicy
  n_timesteps: 30000
MiniGrid-DoorKey-5x5-v0: *short # measured
popgym-RepeatPreviousEasy-v0: *short # measured
InvertedDoublePendulum-v5: *short # measured

LunarLander-v3: # measured
  policy: MlpPolicy
  n_timesteps: 60000

dm_control/walker-walk-v0: &walker # measured
  policy: dmc-walker
  n_timesteps: 60000
dm_control/walker-stand-v0: *walker

dm_control/acrobot-swingup-v0: &dmc # measured
  policy: dmc
  n_timesteps: 100000
dm_control/walker-run-v0: *dmc # measured
dm_control/acrobot-swingup_sparse-v0: *dmc
dm_control/ball_in_cup-catch-v0: *dmc
dm_control/cartpole-balance-v0: *dmc
dm_control/cartpole-balance_sparse-v0: *dmc
dm_control/cartpole-swingup-v0: *dmc # measured
dm_control/cartpole-swingup_sparse-v0: *dmc # measured
dm_control/cartpole-two_poles-v0: *dmc
dm_control/cartpole-three_poles-v0: *dmc
dm_control/cheetah-run-v0: *dmc # measured
dm_control/dog-stand-v0: *dmc
dm_control/dog-walk-v0: *dmc
dm_control/dog-trot-v0: *dmc
dm_control/dog-run-v0: *dmc
dm_control/dog-fetch-v0: *dmc
dm_control/finger-spin-v0: *dmc # measured
dm_control/finger-turn_easy-v0: *dmc
dm_control/finger-turn_hard-v0: *dmc
dm_control/fish-upright-v0: *dmc
dm_control/fish-swim-v0: *dmc
dm_control/hopper-stand-v0: *dmc # measured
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
dm_control/quadruped-walk-v0: *dmc # measured
dm_control/quadruped-run-v0: *dmc
dm_control/quadruped-escape-v0: *dmc
dm_control/quadruped-fetch-v0: *dmc
dm_control/reacher-easy-v0: *dmc
dm_control/reacher-hard-v0: *dmc # measured
dm_control/stacker-stack_2-v0: *dmc
dm_control/stacker-stack_4-v0: *dmc
dm_control/swimmer-swimmer6-v0: *dmc
dm_control/swimmer-swimmer15-v0: *dmc

# These two have no time limit of their own.
dm_control/lqr-lqr_2_1-v0: &lqr
  <<: *dmc
  env_kwargs: {time_limit: 1000}
dm_control/lqr-lqr_6_2-v0: *lqr

BipedalWalker-v3: &general
  policy: MlpPolicy
  n_timesteps: 100000
HalfCheetah-v5: *general # measured
Hopper-v5: *general # measured
Walker2d-v5: *general
Ant-v5: *general
PointMaze_UMaze-v3: *general
AntMaze_UMaze-v5: *general
AdroitHandDoor-v1: *general
FetchReach-v4: *general
MiniGrid-DoorKey-8x8-v0: *general
MinAtar/Breakout-v1: *general # measured

CarRacing-v3:
  policy: CnnPolicy
  n_timesteps: 100000
  env_kwargs: {pixels: true, action_repeat: 2}

# The benchmark allows a million steps.
CrafterReward-v1:
  policy: dreamer-v3
  n_timesteps: 1000000

brax/inverted_pendulum-v0: *general
brax/ant-v0:
  <<: *general
  env_kwargs: {backend: spring}

# Add `--env-kwargs model:robot.xml reward:my_module:my_reward`.
MJCF-v0: *general

# Add `--env-kwargs file_name:path/to/build`.
Unity-v0:
  <<: *general
  env_kwargs: {time_scale: 20}

# The 26 games of Atari-100k, whose protocol is make_env's default.
ALE/Alien-v5: &atari100k
  policy: atari100k
  n_timesteps: 100000
ALE/Amidar-v5: *atari100k
ALE/Assault-v5: *atari100k
ALE/Asterix-v5: *atari100k
ALE/BankHeist-v5: *atari100k
ALE/BattleZone-v5: *atari100k
ALE/Boxing-v5: *atari100k
ALE/Breakout-v5: *atari100k
ALE/ChopperCommand-v5: *atari100k
ALE/CrazyClimber-v5: *atari100k
ALE/DemonAttack-v5: *atari100k
ALE/Freeway-v5: *atari100k
ALE/Frostbite-v5: *atari100k
ALE/Gopher-v5: *atari100k
ALE/Hero-v5: *atari100k
ALE/Jamesbond-v5: *atari100k
ALE/Kangaroo-v5: *atari100k
ALE/Krull-v5: *atari100k
ALE/KungFuMaster-v5: *atari100k
ALE/MsPacman-v5: *atari100k
ALE/Pong-v5: *atari100k
ALE/PrivateEye-v5: *atari100k
ALE/Qbert-v5: *atari100k
ALE/RoadRunner-v5: *atari100k
ALE/Seaquest-v5: *atari100k
ALE/UpNDown-v5: *atari100k

# Any other Atari id: DreamerV2's settings for 200M frames (Hafner et al. 2020).
atari:
  policy: dreamer-v2
  n_timesteps: 50000000
  env_kwargs: {grayscale: true, repeat_action_probability: 0.25}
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
