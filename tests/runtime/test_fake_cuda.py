"""What can be known of CUDA without a GPU: its branches, its rules for autocast, and that the host is left alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.runtime.fake_cuda import CASES, PRECISION


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="a CUDA build asks the driver even about fake tensors")
def test_updates_and_acting_neither_wait_for_the_device_nor_copy_to_it(tmp_path, subtests):
    command = [sys.executable, "-m", "tests.runtime.fake_cuda", tmp_path / "guard.so"]
    seen = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    for name in CASES:
        with subtests.test(name):
            for device in ("meta", "cuda"):
                assert seen[name][device]["strays"] == []
                assert seen[name][device]["results"] == [f"{device} torch.float32"]
            assert f"torch.{PRECISION[name]}" in seen[name]["cuda"]["computed_in"]
