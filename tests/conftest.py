import multiprocessing
import os

import pytest
import torch

from sb3_dreamer.envs.rendering import working_backend

# Test workers and their subprocesses share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="start env workers and trials as Windows does")


def pytest_configure(config):
    if config.getoption("--spawn"):
        get_context = multiprocessing.get_context  # only the tests themselves ask for "fork"
        multiprocessing.get_context = lambda method=None: get_context("fork" if method == "fork" else "spawn")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def opengl():
    if working_backend() is None:
        pytest.skip("no OpenGL library can render here; on Debian, install libegl1 and libgl1-mesa-dri")
