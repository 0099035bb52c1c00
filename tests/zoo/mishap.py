"""An env that goes wrong at a chosen step, as the variable MISHAP says: ``hang 13``, for one."""

import os
import signal
import time

import gymnasium as gym

from tests.tasks import Echo


class Mishap(Echo):
    def __init__(self, evaluates=False):
        super().__init__()
        self.evaluates, self.total_steps = evaluates, 0

    def step(self, action):
        self.total_steps += 1
        kind, _, step = os.environ.get("MISHAP", "").partition(" ")
        kind, in_evaluation, _ = kind.partition("-in-evaluation")
        is_this_rank = os.environ.get("MISHAP_RANK") == os.environ.get("RANK")
        if kind and is_this_rank and self.total_steps == int(step) and self.evaluates == bool(in_evaluation):
            print("mishap", flush=True)
            if kind == "raise":
                raise RuntimeError("The simulator broke.")
            if kind == "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
                if "RANK" in os.environ:  # ranks stop together, after the step
                    return super().step(action)
            if kind == "die":
                time.sleep(1)  # lets the test list the workers
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1000)
        return super().step(action)


gym.register("Mishap-v0", Mishap)
