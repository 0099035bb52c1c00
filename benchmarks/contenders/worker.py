"""One contender in a process of its own. It answers each line of standard input with one line of JSON.

python worker.py LIBRARY WORKLOAD MODE DEVICE PRECISION THREADS SCRATCH_FOLDER
"""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import RECIPES, WORKLOADS, Setup

LEARNING_STEPS = 64


def main() -> None:
    """Build the contender, and serve timings until the input ends."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    library, workload, mode, device, precision, threads, scratch = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    if workload in RECIPES:
        contender = importlib.import_module("with_sb3_dreamer").build_recipe(workload, mode, device, Path(scratch))
    else:
        contender = importlib.import_module(f"with_{library}").build(
            Setup(WORKLOADS[workload], mode, device, precision)
        )

    def seconds(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def peak_bytes() -> int:
        if device == "cuda":
            return torch.cuda.max_memory_reserved()
        # ru_maxrss would start from the parent process's.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    commands: dict[str, Callable[[], Any]] = {
        "parameters": lambda: sum(parameter.numel() for parameter in contender.parameters),
        "update": lambda: seconds(contender.update),
        "act": lambda: statistics.median(seconds(contender.act) for _ in range(100)),
        "learn": lambda: contender.learn and LEARNING_STEPS / seconds(lambda: contender.learn(LEARNING_STEPS)),
        "memory": peak_bytes,
        "flops": lambda: contender.count_flops and contender.count_flops(),
    }
    for line in sys.stdin:
        print(json.dumps(commands[line.strip()]()), file=answers)


if __name__ == "__main__":
    main()
