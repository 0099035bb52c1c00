"""Train Dreamer on Pendulum, then PPO only inside its dream, and score PPO on the real Pendulum.

python -m benchmarks.dream_ppo --seed 0
"""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import Dreamer, DreamVecEnv

ENV_ID = "Pendulum-v1"
EPISODES = 100
EVALUATION_SEED = 10_000
# RL Zoo's settings for Pendulum, with more envs and larger minibatches.
N_ENVS = 16
PPO_SETTINGS = dict(n_steps=256, batch_size=256, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)


def score(agent: BaseAlgorithm, env: VecEnv) -> str:
    """Give the mean and the standard deviation of deterministic episodes, the same ones each time."""
    env.seed(EVALUATION_SEED)
    return "{:.0f} ± {:.0f}".format(*evaluate_policy(agent, env, EPISODES))


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--real-steps", type=int, default=6000, help="steps that Dreamer takes in the real env")
    parser.add_argument("--dream-steps", type=int, default=150_000, help="steps that PPO takes in the dream")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    real = make_vec_env(ENV_ID, EPISODES)

    model = Dreamer("MlpPolicy", ENV_ID, seed=arguments.seed, device="cpu").learn(arguments.real_steps)
    rows = [["Dreamer", score(model, real), ""]]
    ppo = PPO("MlpPolicy", DreamVecEnv(model, N_ENVS), seed=arguments.seed, device="cpu", **PPO_SETTINGS)
    rows.append(["PPO before training", score(ppo, real), ""])
    ppo.learn(arguments.dream_steps)
    rows.append(["PPO", score(ppo, real), score(ppo, VecMonitor(DreamVecEnv(model, EPISODES)))])
    publish("dream-ppo", markdown(["Agent", "Real return", "Return in the dream"], rows), arguments.keep)


if __name__ == "__main__":
    main()
