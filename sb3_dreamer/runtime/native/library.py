"""Compiling the kernels. They know no shapes, so this happens once on each machine."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.runtime.native import formulas

_HEADERS = ("instruction", "functions", "elementwise", "reductions", "products")
_FLAGS = "-std=c++17 -O2 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd -fPIC"
_THREADS = "" if sys.platform == "darwin" else "-fopenmp"  # Apple's compiler has no OpenMP


@functools.cache
def kernels() -> ctypes.CDLL | None:
    """Load the kernels. If they cannot be built, say so once and give ``None``."""
    if sys.platform == "win32":  # they use GCC's vector types, whose stack slots MinGW misaligns
        warnings.warn("Dreamer trains over twice as fast on a CPU under WSL, where it can compile.", stacklevel=1)
        return None
    try:
        return build([*shlex.split(os.environ.get("CXX", "c++")), *f"{_FLAGS} {_THREADS}".split()])
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[0]
        warnings.warn(
            f"Dreamer trains over twice as fast with a C++ compiler (g++ or clang++), but found none to use: {cause}",
            stacklevel=1,
        )
        return None


def build(command: list[str]) -> ctypes.CDLL:
    """Compile the kernels with a compiler and its flags, or load what that gave before."""

    def compiler(source: str, *flags: str) -> str:
        full = [*command, *flags, "-x", "c++", "-"]
        return subprocess.run(full, input=source, capture_output=True, check=True, text=True, errors="replace").stdout

    folder = Path(__file__).with_name("kernels")
    source = "".join((folder / f"{name}.h").read_text("utf-8") for name in _HEADERS) + formulas.source()
    # The predefined macros name the compiler and the processor's features, so machines can share one home folder.
    identity = repr((source, command, sorted(compiler("", "-dM", "-E").splitlines())))
    cached = Path(torch.hub.get_dir(), "sb3_dreamer", f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.so")
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch, cached.name)
        compiler(source, "-shared", "-o", str(built))
        with suppress(OSError):  # a read-only home only costs the next run a few seconds
            cached.parent.mkdir(parents=True, exist_ok=True)
            with replacing(cached) as file:
                file.write(built.read_bytes())
            return ctypes.CDLL(str(cached))
        return ctypes.CDLL(str(built))
