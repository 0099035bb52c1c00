"""Time this package against SheepRL, TorchRL and an earlier release, on the same models, batches and threads.

The peers are installed into an environment of their own, and the release is taken from the git history.
Each contender runs in its own process, and they
take turns, one update at a time, so that a busy moment on the machine slows them all alike.
"""

import argparse
import json
import os
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear

from benchmarks.contenders.workloads import RECIPES, RELEASE, WORKLOADS
from benchmarks.tables import command_line, markdown, publish

HERE = Path(__file__).resolve().parent
OURS = "sb3_dreamer"
PEERS = {"sheeprl": "0.8.4", "torchrl": "0.15.0"}
MODES = {
    OURS: ["eager", "compiled"],
    "sheeprl": ["eager", "compiled"],
    "torchrl": ["eager", "step", "compiled"],
}
RECIPE_MODES = {RELEASE: ["default"], OURS: ["eager", "compiled", "today's recipe"]}
WARM_UP_UPDATES = 4
HEADER = [
    "Workload",
    "Library",
    "Mode",
    "Parameters",
    "Update, ms (quartiles)",
    "Acting, ms",
    "Env steps/s",
    "Start, s",
    "First update, s",
    "Peak MB",
]


@dataclass
class Worker:
    """A contender's process, and what has been measured of it."""

    library: str
    mode: str
    process: subprocess.Popen
    figures: dict[str, Any] = field(default_factory=dict)
    updates: list[float] = field(default_factory=list)
    actions: list[float] = field(default_factory=list)
    steps_per_second: list[float | None] = field(default_factory=list)

    def ask(self, command: str, patience: float | None = None) -> Any:
        """Send a command and wait for its answer."""
        assert self.process.stdin
        assert self.process.stdout
        time.sleep(0.05)  # lets the last contender's idle threads stop spinning
        print(command, file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], patience)[0]:
            raise TimeoutError(f"no {command} after {patience:.0f} s")
        if not (answer := self.process.stdout.readline()):
            raise ChildProcessError("failed; --verbose shows why")
        return json.loads(answer)


@contextmanager
def started(library: str, mode: str, workload: str, cache: str, options: argparse.Namespace) -> Iterator[Worker]:
    """Start a contender and warm it up, with ``cache`` as the compiler's cache. End it and its compilers after."""
    python = options.peers / "bin" / "python" if library in PEERS else sys.executable
    settings = [library, workload, mode, options.device, options.precision, str(options.threads), cache]
    source = Path(cache, RELEASE) if library == RELEASE else HERE.parent
    began = time.perf_counter()
    with subprocess.Popen(
        [python, HERE / "contenders" / "worker.py", *settings],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if options.verbose else subprocess.DEVNULL,
        env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TORCH_HOME": cache, "PYTHONPATH": str(source)},
        text=True,
        start_new_session=True,
    ) as process:
        try:
            worker = Worker(library, mode, process)
            worker.figures["parameters"] = worker.ask("parameters", options.patience)
            worker.figures["start"] = time.perf_counter() - began
            worker.figures["first"] = worker.ask("update", options.patience)
            for command in ["update"] * (WARM_UP_UPDATES if options.device == "cuda" else 1) + ["act"]:
                worker.ask(command, options.patience)
            yield worker
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def install_peers(folder: Path) -> None:
    """Give the peers an environment with the same release of PyTorch as ours."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    versions = {"torch": torch.__version__.partition("+")[0], **PEERS}
    packages = [f"{name}=={version}" for name, version in versions.items()]
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *packages], check=True)


def matrix_rate(options: argparse.Namespace) -> float:
    """Measure the operations per second of a 1024 x 256 x 256 product, in PyTorch."""
    sides = (1024, 256) if options.device == "cpu" else (8192, 8192)
    x = torch.randn(sides, device=options.device, dtype=getattr(torch, options.precision))
    timings = []
    for _ in range(200):
        began = time.perf_counter()
        linear(x, x[: sides[1]], None)[0, 0].item()
        timings.append(time.perf_counter() - began)
    return 2 * sides[0] * sides[1] ** 2 / statistics.median(timings)


def contenders(workload: str, options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """List each library in each mode that applies and is not skipped."""
    skipped = {*options.skip, "v1-state:torchrl:compiled", "v1-pixels:torchrl:compiled"}  # its trainer is V3's
    for library, modes in (RECIPE_MODES if workload in RECIPES else MODES).items():
        yield from ((library, m) for m in modes if not {f"{library}:{m}", f"{workload}:{library}:{m}"} & skipped)


def run_workload(workload: str, options: argparse.Namespace) -> tuple[list[list[str]], list[str]]:
    """Time every contender on one workload. Give its rows of the table, and notes."""
    workers, notes = [], []
    with ExitStack() as stack:
        # We always compile from nothing. The peers, some of which take very long, keep their cache between runs.
        our_cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for library, mode in contenders(workload, options):
            cache = str(options.peers / "compiled") if library in PEERS else our_cache
            if library == RELEASE:
                archive = Path(cache, f"{RELEASE}.zip")
                subprocess.run(["git", "archive", "-o", archive, RELEASE, OURS], cwd=HERE.parent, check=True)
                shutil.unpack_archive(archive, archive.with_suffix(""))
            try:
                workers.append(stack.enter_context(started(library, mode, workload, cache, options)))
            except (TimeoutError, ChildProcessError) as error:
                notes.append(f"{library}, {mode}: {error}.")
                continue
            if (library, mode) == (OURS, "compiled"):
                with started(library, mode, workload, cache, options) as again:
                    start, first = again.figures["start"], again.figures["first"]
                notes.append(f"With a warm cache, we start in {start:.0f} s and first update in {first:.1f} s.")
        rates = []
        for _ in range(options.rounds):
            for worker in workers:
                worker.updates.append(worker.ask("update"))
                worker.actions.append(worker.ask("act"))
                worker.steps_per_second.append(worker.ask("learn"))
            rates.append(matrix_rate(options))
        for worker in workers:
            worker.figures["memory"] = worker.ask("memory")
        ours = [worker for worker in workers if worker.library == OURS and worker.mode in MODES[OURS]]
        if ours and (flops := ours[0].ask("flops")):
            rate, seconds = statistics.median(rates), min(statistics.median(worker.updates) for worker in ours)
            share = flops / seconds / rate
            notes.append(f"We do {flops / 1e9:.3g} GFLOP an update, at {share:.0%} of {rate / 1e9:.0f} GFLOP/s.")
    return [[workload, *row(worker)] for worker in workers], notes


def row(worker: Worker) -> list[str]:
    """Give what was measured of a contender."""
    low, median, high = statistics.quantiles(worker.updates, method="inclusive")
    figures = worker.figures
    return [
        f"**{OURS}**" if worker.library == OURS else worker.library,
        worker.mode,
        f"{figures['parameters']:,}",
        f"{median * 1e3:.0f} ({low * 1e3:.0f} to {high * 1e3:.0f})",
        f"{statistics.median(worker.actions) * 1e3:.2f}",
        f"{statistics.median(rates):.0f}" if (rates := list(filter(None, worker.steps_per_second))) else "",
        *(f"{value:.0f}" for value in (figures["start"], figures["first"], figures["memory"] / 1e6)),
    ]


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*RECIPES, *WORKLOADS], default=[*RECIPES, *WORKLOADS])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="timed updates of each contender")
    parser.add_argument("--patience", type=float, default=1800, help="seconds that a contender may take to compile")
    parser.add_argument("--skip", nargs="+", default=[], metavar="[WORKLOAD:]LIBRARY:MODE")
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers", help="the peers' environment")
    parser.add_argument("--verbose", action="store_true", help="show what the contenders print")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if any(library in PEERS for workload in options.workloads for library, _ in contenders(workload, options)):
        install_peers(options.peers)
    rows, remarks = [], ""
    for workload in options.workloads:
        print(f"Timing {workload}", flush=True)
        its_rows, notes = run_workload(workload, options)
        rows, remarks = rows + its_rows, remarks + (f"- {workload}: {' '.join(notes)}\n" if notes else "")
    name = f"speed-cpu-threads{options.threads}" if options.device == "cpu" else "speed-cuda"
    publish(name, f"{markdown(HEADER, rows)}\n{remarks}", options.keep, options.device)


if __name__ == "__main__":
    main()
