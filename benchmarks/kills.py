"""Kill a training run at random moments, and check after each kill that its folder can be resumed.

The run checkpoints almost without a pause, so that most kills land inside a save.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer.zoo.checkpoints import Checkpoints

TRAIN = [sys.executable, str(Path(__file__).resolve().parents[1] / "train.py")]
SETTINGS = "size:tiny batch_size:4 batch_length:6 horizon:3 learning_starts:10 train_ratio:6 buffer_size:300"


def kill_at_a_random_moment(command: list[str], rng: random.Random) -> None:
    """Start a run and kill it: one time in five while it is still loading, and else once it trains."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        cue, longest = ("Seed:", 0.3) if "--resume" in command and rng.random() < 0.2 else ("agent steps", 2.0)
        if not any(cue in line for line in process.stdout):
            sys.exit(f"The run ended by itself, with status {process.wait()}.")
        time.sleep(rng.uniform(0, longest))
        process.kill()


def check(run: Path, earlier_steps: int) -> int:
    """Load the newest checkpoint, and give its step. Its agent and its replay must be from the same one."""
    checkpoints = Checkpoints(run / "checkpoints")
    if not checkpoints.all():
        assert earlier_steps == 0
        return 0
    model, _ = checkpoints.load(make_vec_env("Pendulum-v1"))
    state = json.loads((checkpoints.all()[0] / "state.json").read_text())
    assert model.replay_buffer.stamp == state["replay"]["stamp"], "it had to go back to an older checkpoint"
    streams = model.replay_buffer.streams
    observations = streams.read("observation0", 0, np.arange(streams.oldest[0], streams.written[0]))
    assert np.allclose(np.square(observations[:, :2]).sum(-1), 1, atol=1e-5), "a row is not a cosine and a sine"
    assert earlier_steps <= model.num_timesteps <= streams.written[0]
    return model.num_timesteps


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    options, rng, steps, inside = parser.parse_args(), random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as logs:
        run = Path(logs, "dreamer", "Pendulum-v1_1")
        flags = "--env Pendulum-v1 -n 1e6 --checkpoint-seconds 0.01 --eval-freq 100 --eval-episodes 1 --num-threads 1"
        flags += f" --verbose 0 --env-kwargs time_limit:20 -params {SETTINGS}"
        command = [*TRAIN, "-f", logs, *flags.split()]
        for kill in range(options.kills):
            kill_at_a_random_moment([sys.executable, "-u", *command[1:]], rng)
            inside += (run / "checkpoints" / "partial").exists()
            steps, command = check(run, steps), [*TRAIN, "--resume", str(run)]
            print(f"kill {kill + 1}: the checkpoint is at step {steps}", flush=True)
        subprocess.run([*command, "-n", str(steps + 200)], check=True, stdout=subprocess.DEVNULL)
        evaluated = np.load(run / "evaluations.npz")["timesteps"].tolist()
        assert evaluated == list(range(100, steps + 201, 100)), evaluated
    table = markdown(["Kills, all survived", "Of those, inside a save"], [[options.kills, inside]])
    publish("kills", table, options.keep)


if __name__ == "__main__":
    main()
