"""Triton and Mesa each bring their own LLVM. A process that loads Mesa first dies when it loads Triton.

PyPI's Linux build of PyTorch installs Triton, and imports it as late as the first optimiser or compilation.
"""

import importlib
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path


def import_triton_before_mesa() -> None:
    """Import Triton now if it is installed, unless it is too late for that. Dreamer itself never loads it."""
    if "triton" in sys.modules or importlib.util.find_spec("triton") is None:
        return
    mapped = Path("/proc/self/maps")
    if not (mapped.exists() and b"/libLLVM" in mapped.read_bytes()):
        with suppress(ImportError):
            importlib.import_module("triton")
