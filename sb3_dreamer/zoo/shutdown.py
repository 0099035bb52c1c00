"""Closing envs whose workers may be dead or stuck, where SB3's own ``close`` would wait for ever."""

import time
from contextlib import suppress

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

_PATIENCE = 5.0  # seconds for all workers to close their envs


def close_promptly(env: VecEnv) -> None:
    """Close ``env``, and kill any of its workers that does not end by itself."""
    inner = env.unwrapped
    if isinstance(inner, SubprocVecEnv) and not inner.closed:
        for remote in inner.remotes:
            with suppress(OSError):
                remote.send(("close", None))
        deadline = time.monotonic() + _PATIENCE
        for remote, process in zip(inner.remotes, inner.processes, strict=True):
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
            remote.close()
        inner.closed = True
    env.close()
