import os

import pytest
import torch

from sb3_dreamer.envs.rendering import working_backend

# Test workers and their subprocesses share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def opengl():
    if working_backend() is None:
        pytest.skip("no OpenGL library can render here; on Debian, install libegl1 and libgl1-mesa-dri")
