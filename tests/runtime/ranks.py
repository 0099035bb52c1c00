"""What each rank does in the tests of distributed training: `python -m tests.runtime.ranks SCENE FOLDER`."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from torch.utils._pytree import tree_map_only

from benchmarks.known_pile_ups import SetPoint
from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.maths.records import ImaginationNoise
from tests.helpers import perturb, rows, settle_twohots, tiny, weights
from tests.tasks import Echo

ROOT = Path(__file__).parents[2]
RANK = int(os.environ.get("RANK", 0))
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
RATES = dict(world_model=1e-3, actor=1e-3, critic=1e-3)


@contextmanager
def launched(command, **variables):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **variables}
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(list(map(str, command)), env=variables, **output) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def whole_batches(folder):
    """Save a V3 agent with three batches and their noise, and give the agent after it has trained on them."""
    # LaProp would blow a gradient that is only rounding error up to a full step.
    model = tiny("dreamer-v3", optimizer="adam", adam_eps=1e-4, warmup_updates=0, learning_starts=1000).learn(60)
    perturb(model.policy)
    settle_twohots(model.policy)
    model.policy.world_model.reward_head.mlp[-1].weight.data.normal_(0, 0.5)  # so that actions have advantages
    model.policy.actor_critic.return_range[1] = 3  # above the floor, so that the percentiles reach the actor
    model.save(folder / "start")
    batches = [model.replay_buffer.sample(4) for _ in range(3)]
    work = [(batch, model._trainer.learner.draw_noise(batch, None)) for batch in batches]
    for _, noise in work:
        noise["behavior"].starts.copy_(torch.arange(24))
    torch.save(work, folder / "batches.pt")
    model.optimizers.set_learning_rates(RATES)
    for batch, noise in work:
        model._trainer.learner.update(batch, noise)
    return model


def half_batches(folder):
    model, mine = Dreamer.load(folder / "start", Echo()), slice(2 * RANK, 2 * RANK + 2)
    model.optimizers.set_learning_rates(RATES)
    with model._together():
        for batch, noise in torch.load(folder / "batches.pt", weights_only=False):
            half = tree_map_only(torch.Tensor, lambda x: x[:, mine], batch._replace(context=None))
            imagined = (x.unflatten(1, (6, 4))[:, :, mine].flatten(1, 2) for x in noise["behavior"][1:3])
            its_noise = noise | dict(
                world_model=noise["world_model"][:, mine], behavior=ImaginationNoise(torch.arange(12), *imagined)
            )
            model._trainer.learner.update(half._replace(context=batch.context[mine]), its_noise)
    return dict(weights=weights(model), optimizers=model.optimizers.state_dict())


class StopOnRank1(BaseCallback):
    def _on_step(self):
        return not (RANK == 1 and self.num_timesteps == 120)


def slow_down_on_rank_0(locals_, _):
    if RANK == 0 and locals_["self"].num_timesteps == 12:
        locals_["self"].learning_rate = 1e-4
    return True


def summary(model):
    return dict(weights=weights(model), rows=rows(model), counts=(model.num_timesteps, model._n_updates))


def uneven_envs():
    # Rank 1 has a sequence after 3 steps and rank 0 after 6, since each episode takes a row more than it has steps.
    return make_vec_env(lambda: Echo(lengths=(1,) if RANK else (9, 4)), 2, seed=5)


def formulas():
    """Give the formula that both ranks find, and that after a prize which only rank 1 sees."""
    prizes = []
    env = TransformReward(SetPoint(), lambda reward: reward + (prizes.pop() if prizes else 0))
    model = tiny(env=env, learning_starts=400, train_ratio=12, compile=False).learn(408)
    found = weights(model)
    prizes += [30] * RANK
    return found, weights(model.learn(48, reset_num_timesteps=False))


def training(folder):
    seen = {"half batches": half_batches(folder), "formulas": formulas()}
    model = tiny(env=uneven_envs(), seed=None, learning_starts=0, tensorboard_log=str(folder / "board"))
    seen["untrained"] = weights(model)
    evaluation = EvalCallback(Monitor(Echo()), eval_freq=10, n_eval_episodes=1, best_model_save_path=folder)
    model.learn(1000, [evaluation, StopOnRank1(), CheckpointCallback(25, folder, save_replay_buffer=True)])
    seen["trained"], seen["evaluations"] = summary(model), evaluation.n_calls
    if RANK == 0:
        time.sleep(1)  # rank 1 must not read before the file is there
    model.save(folder / "agent")
    model.save_replay_buffer(folder / "replay")

    model = Dreamer.load(folder / "agent", uneven_envs(), async_collection=True)
    model.load_replay_buffer(folder / "replay")
    seen["loaded"], seen["draw"] = summary(model), model.replay_buffer.rng.integers(2**60)
    evaluation = EvalCallback(Monitor(Echo()), eval_freq=10, n_eval_episodes=1)
    seen["resumed"] = summary(model.learn(80, evaluation, reset_num_timesteps=False))

    seen["first observation"] = tiny(env=make_vec_env("Pendulum-v1", seed=5), seed=None).env.reset()
    for name, attempt in dict(
        batch=lambda: tiny(batch_size=5),
        gpus=lambda: tiny(device="cuda"),
        real_time=lambda: tiny(async_collection="real_time"),
        disagreement=lambda: tiny(horizon=3 + RANK).learn(20),
        drift=lambda: tiny().learn(20, slow_down_on_rank_0),  # last, since it ends the connection
    ).items():
        try:
            attempt()
        except DreamerError as error:
            seen[name] = str(error)
    torch.save(seen, folder / f"rank{RANK}.pt")


def mishap(folder):
    def on_step(locals_, _):
        if RANK == 1 and locals_["self"].num_timesteps == 40:
            print("mishap", flush=True)
            if os.environ["MISHAP"] == "raise":
                raise RuntimeError("The simulator broke.")
            os.kill(os.getpid(), getattr(signal, os.environ["MISHAP"]))
        return True

    try:
        tiny(async_collection=os.environ["MISHAP"] == "raise").learn(10_000, on_step)
    except RuntimeError:
        time.sleep(1000)  # a script that lives on after an error must not keep the other rank waiting


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
