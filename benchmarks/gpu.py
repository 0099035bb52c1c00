"""Prove the CUDA path in one go: its tests, a real learning run, and the update's speed beside TorchRL's.

The result goes to benchmarks/results/gpu.md and into docs/hardware.md. It needs pytest and no optional suite. TorchRL
is timed if it is installed. ``--device cpu`` rehearses it, and keeps nothing.
"""

import argparse
import importlib.metadata
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import speed
from benchmarks.tables import ROOT, markdown, publish
from sb3_dreamer import Dreamer

TASK, STEPS, SOLVED = "Pendulum-v1", 5000, -250  # a random policy gets about -1,200
WORKLOAD = "v3-state"
CONTENDERS = [(speed.OURS, "compiled"), (speed.OURS, "eager"), ("torchrl", "eager"), ("torchrl", "compiled")]

Row = tuple[str, str, bool | None]  # a check, its result, and whether that passes, if it is judged


def tests() -> list[Row]:
    """Run the tests that need a GPU, and count the cases of each."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", "tests/runtime/test_cuda.py"]
        status = subprocess.run(command, cwd=ROOT).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    passes: dict[str, list[bool]] = {}
    for case in cases:
        name = case.attrib["name"].partition("[")[0].removeprefix("test_").replace("_", " ").capitalize()
        passes.setdefault(name, []).append(not {"failure", "error", "skipped"} & {child.tag for child in case})
    rows: list[Row] = [(name, f"{sum(each)} of {len(each)} cases", all(each)) for name, each in passes.items()]
    return rows + [("pytest", f"Exit status {status}", False)] * (status != 0)


def learning(device: str) -> list[Row]:
    """Train the default agent, save it, and evaluate it on the CPU."""
    began = time.perf_counter()
    model = Dreamer("MlpPolicy", TASK, seed=0, device=device).learn(STEPS)
    seconds = time.perf_counter() - began
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "agent"))
        loaded = Dreamer.load(Path(folder, "agent"), device="cpu")
    score = statistics.mean(evaluate_policy(loaded, make_vec_env(TASK, 10, seed=1), 10, return_episode_rewards=True)[0])
    check = f"`MlpPolicy` passes {SOLVED} on {TASK} in {STEPS:,} steps, evaluated on the CPU"
    return [(check, f"{score:.0f}, after {model._n_updates:,} updates in {seconds:.0f} s", score > SOLVED)]


def update_times(options: argparse.Namespace) -> list[Row]:
    """Time the contenders in turn. Only ours must work."""
    rows: list[Row] = []
    with ExitStack() as stack:
        workers, cache = {}, stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for library, mode in CONTENDERS:
            try:
                name = library if library == speed.OURS else f"{library} {importlib.metadata.version(library)}"
                worker = stack.enter_context(speed.started(library, mode, WORKLOAD, cache, options))
                workers[f"{name}, {mode}"] = worker
            except (importlib.metadata.PackageNotFoundError, TimeoutError, ChildProcessError) as error:
                rows.append((f"{library}, {mode}", f"Not timed: {error}", False if library == speed.OURS else None))
        for _ in range(options.rounds):
            for worker in workers.values():
                worker.updates.append(worker.ask("update"))
    for name, worker in workers.items():
        result = f"{statistics.median(worker.updates) * 1e3:.1f} ms, the median of {options.rounds}"
        rows.append((f"Update of {WORKLOAD} in {options.precision}: {name}", result, None))
    return rows


def main() -> None:
    """Run the command."""
    parts = ["tests", "learning", "speed"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="with fewer than all, keep nothing")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="of the timed updates")
    parser.add_argument("--rounds", type=int, default=20, help="timed updates of each contender")
    parser.add_argument("--patience", type=float, default=120, help="seconds that a contender may take to compile")
    parser.set_defaults(threads=torch.get_num_threads(), verbose=True, peers=Path(sys.prefix))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device. Install a CUDA build of it, or rehearse with --device cpu.")
    work = {"tests": tests, "learning": lambda: learning(options.device), "speed": lambda: update_times(options)}
    rows: list[Row] = []
    began = time.perf_counter()
    for part in options.parts:
        try:
            rows += work[part]()
        except Exception as error:  # time on a GPU is scarce, so the other parts still run
            traceback.print_exc()
            rows.append((part.capitalize(), type(error).__name__, False))
    verdicts = {True: "Passed", False: "**Not passed**", None: ""}
    table = markdown(["Check", "Result", "Verdict"], [(check, result, verdicts[ok]) for check, result, ok in rows])
    table += f"\nIt took {(time.perf_counter() - began) / 60:.1f} minutes.\n"
    publish("gpu", table, options.device == "cuda" and set(options.parts) == set(parts), options.device)
    sys.exit(any(ok is False for *_, ok in rows))


if __name__ == "__main__":
    main()
