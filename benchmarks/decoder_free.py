"""Time updates from 64 x 64 pixels with a decoder and without, taking turns.

python -m benchmarks.decoder_free
"""

import statistics
import time

import torch

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import Dreamer, make_env

AGENTS = {"dmc-vision": {}, "dreamer-v3": dict(size="1m")}


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    rows = []
    for preset, settings in AGENTS.items():
        seconds: dict[Dreamer, list[float]] = {}
        for representation in ("decoder", "decoder_free"):
            env = make_env("dm_control/cartpole-swingup-v0", pixels=True)
            model = Dreamer(preset, env, representation=representation, compile=False, seed=0, **settings).learn(100)
            model.train(2)
            seconds[model] = []
        for _ in range(arguments.rounds):
            for model, times in seconds.items():
                started = time.perf_counter()
                model.train(1)
                times.append(time.perf_counter() - started)
        decoder, free = map(statistics.median, seconds.values())
        name = f"`{preset}`" + (f" at size `{settings['size']}`" if settings else "")
        rows.append([name, f"{1000 * decoder:.0f} ms", f"{1000 * free:.0f} ms", f"{decoder / free:.2f}x"])
    publish("decoder-free", markdown(["Preset", "With a decoder", "Without", "Gain"], rows), arguments.keep)


if __name__ == "__main__":
    main()
