"""Tables of measurements, which are kept in benchmarks/results/ and shown in the docs."""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
FOLDER, DOCS = ROOT / "benchmarks" / "results", ROOT / "docs"
# A page asks for a table by its name: <!-- measured: replay --> ... <!-- end -->
_PLACE = re.compile(r"(<!-- measured: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# Virtual machines give these one name, though their speeds differ by half.
_EPYC_GENERATIONS = {(25, "AVX2"): 3, (25, "AVX512"): 4, (26, "AVX512"): 5}


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Begin a benchmark's flags."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--keep", action="store_true", help="replace the kept result, and its copy in the docs")
    return parser


def processor() -> str:
    """Name the CPU, with the vector instructions that PyTorch uses on it, or else with its generation."""
    facts = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = model[1] if (model := re.search(r"model name\s*: (.+)", facts)) else platform.processor()
    instructions, family = torch.backends.cpu.get_cpu_capability(), re.search(r"cpu family\s*: (\d+)", facts)
    if name == "AMD EPYC" and family and (generation := _EPYC_GENERATIONS.get((int(family[1]), instructions))):
        return f"AMD Zen {generation}"
    return f"{name} ({instructions})"


def commit() -> str:
    """Name the commit that is checked out."""
    asked = subprocess.run(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    return asked.stdout.strip() or "unknown"


def markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table."""
    first, *others = (f"| {' | '.join(map(str, cells))} |\n" for cells in (header, *rows))
    return "".join([first, "|---" * len(header) + "|\n", *others])


def publish(name: str, table: str, keep: bool, device: str = "cpu") -> None:
    """Print a table with the command and the hardware that gave it. To ``keep`` it is to put it in the docs too."""
    module = f"benchmarks.{Path(sys.argv[0]).stem}"
    command = shlex.join(["python", "-m", module, *(word for word in sys.argv[1:] if word != "--keep")])
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} cores of {processor()}"
    text = f"{table}\nFrom `{command}`, on {hardware}, with PyTorch {torch.__version__}, at commit {commit()}.\n"
    print(text, flush=True)
    if keep:
        (FOLDER / f"{name}.md").write_text(text, encoding="utf-8")
        for page in DOCS.glob("*.md"):
            page.write_text(with_measurements(page.read_text(encoding="utf-8")), encoding="utf-8")


def with_measurements(page: str) -> str:
    """Fill in each kept table that a page asks for."""

    def filled(place: re.Match[str]) -> str:
        file = FOLDER / f"{place[2]}.md"
        return place[1] + (file.read_text(encoding="utf-8") if file.exists() else "Not measured.\n") + place[3]

    return _PLACE.sub(filled, page)
