"""Running updates on a second thread, while the caller's thread steps the envs.

The learner's thread alone touches the networks and replay. It takes rows and requests for updates from one queue, in
the order in which a synchronous run would have met them::

    caller    rollout 1 | rollout 2 | rollout 3 | rollout 4
    learner             | updates 1 | updates 2 | updates 3
                                    ^ rollout 3 acts with the weights after updates 1
"""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_dreamer.learning.learner import Learner, UpdateRequest, UpdateResult
from sb3_dreamer.policies import ActingFunction
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.runtime.fast_path import FastPath
from sb3_dreamer.runtime.interruptions import interruptible, uninterruptible
from sb3_dreamer.runtime.stopwatch import Stopwatch
from sb3_dreamer.spaces.transfer import float32_by_default


class _Snapshot(NamedTuple):
    version: int  # the number of updates behind these weights
    weights: list[Tensor]


class Background:
    """A learner at work, and the copy of the policy that acts meanwhile. Only the caller's thread calls its methods.

    :param on_result: Called on that thread as each request is seen to have ended
    :param updates: The agent's count so far
    """

    def __init__(
        self,
        learner: Learner,
        replay: SequenceReplayBuffer,
        acting_device: torch.device,
        stopwatch: Stopwatch,
        on_result: Callable[[UpdateResult], None],
        updates: int,
    ) -> None:
        self.acting_policy = copy.deepcopy(learner.policy).to(acting_device)
        self._fast_path = FastPath(self.acting_policy, learner.settings.run)
        self._learner, self._replay, self._stopwatch, self._on_result = learner, replay, stopwatch, on_result
        self._real_time = learner.settings.run.async_collection == "real_time"
        self._caller = threading.current_thread()
        self._executor = ThreadPoolExecutor(1, "dreamer-learner")
        self._pending: deque[Future[tuple[UpdateResult, _Snapshot | None] | None]] = deque()
        self._requests = 0
        self._first_wanted = 0  # earlier requests end after the update under way
        self._error: BaseException | None = None
        self._fresh: _Snapshot | None = None
        self._acting_version = self._reported = updates
        self._snapshot_version = self._updates = updates  # the learner's thread keeps these two
        # On a GPU, acting would otherwise queue behind a whole update.
        device = learner.policy.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def acting_function(self) -> ActingFunction | None:
        """The fast form of the copy's ``act``. On a CPU it may take seconds to build, which real time cannot spare."""
        if self._real_time and self._fast_path.device.type == "cpu":
            return None
        return self._fast_path.acting(self._acting_version)

    def add(self, *step: Any, **extras: Any) -> None:
        """Store a step, given as to the buffer's ``add``, once the updates that were requested before it have run."""
        while self._pending and self._pending[0].done():
            self._collect()
        if not self._pending:
            self._replay.add(*step, **extras)
        else:
            before, after, actions, rewards, dones, infos, latent = step
            flags = [{"TimeLimit.truncated": info.get("TimeLimit.truncated", False)} for info in infos]
            # Envs and callbacks may write into these arrays. The others are the collector's own copies.
            step = before, after, np.array(actions), np.array(rewards), np.array(dones), flags, latent
            self._pending.append(self._executor.submit(self._replay.add, *step, **extras))
        if self._real_time:
            self._refresh()

    def add_to_latest_rewards(self, bonus: np.ndarray) -> None:
        """Do that in replay, once the latest step is there."""
        self._pending.append(self._executor.submit(self._replay.add_to_latest_rewards, bonus))

    def request(self, request: UpdateRequest) -> None:
        """Begin updates. Wait for the request before this one or, in real time, let this one take its place."""
        if self._error is not None:  # also where a callback met it first, and swallowed it
            self.wait()
            raise self._error
        self._requests += 1
        if self._real_time:
            self._first_wanted = self._requests
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        request = request._replace(normalization=request.normalization.snapshot())
        self._pending.append(self._executor.submit(self._work, request, self._requests))
        if not self._real_time:
            self._wait_for_all_but(1)
            self._refresh()

    def wait(self) -> None:
        """Return when the networks and replay have stopped changing. They stay so until the next request."""
        if threading.current_thread() is self._caller:
            if self._real_time:
                self._first_wanted = self._requests + 1
            with self._stopwatch.phase("waiting"), uninterruptible():
                while self._pending:
                    self._collect()

    @contextmanager
    def running(self, abandon_on_error: bool) -> Iterator[None]:
        """End the thread after a block, with all rows stored.

        :param abandon_on_error: If the block raises, do not finish the updates that were requested
        """
        self._learner.stopwatch = self._stopwatch.beside = Stopwatch()
        try:
            yield
            if not self._real_time:
                self._wait_for_all_but(0)
        except BaseException:
            if abandon_on_error:
                self._first_wanted = self._requests + 1
            raise
        finally:
            try:
                self.wait()
            finally:
                self._first_wanted = self._requests + 1
                self._executor.shutdown()
                self._learner.stopwatch, self._stopwatch.beside = self._stopwatch, None

    def _wait_for_all_but(self, left: int) -> None:
        while len(self._pending) > left:
            with self._stopwatch.phase("waiting"), interruptible():
                self._pending[0].exception()
            self._collect()

    def _collect(self) -> None:
        self._pending[0].exception()  # Ctrl-C may end this wait, and must not lose the result
        if (result := self._pending.popleft().result()) is not None:
            outcome, snapshot = result
            self._fresh = snapshot or self._fresh
            self._reported += outcome.updates
            outcome.log["async/policy_version"] = self._acting_version
            outcome.log["async/policy_lag"] = self._reported - self._acting_version
            self._on_result(outcome)

    @torch.no_grad()
    def _refresh(self) -> None:
        if self._fresh is not None:
            torch._foreach_copy_(self.acting_policy.acting_weights(), self._fresh.weights)
            if self.acting_policy.device.type == "cuda":  # the learner's stream may reuse the snapshot's memory
                torch.cuda.current_stream(self.acting_policy.device).synchronize()
            self._acting_version, self._fresh = self._fresh.version, None

    @float32_by_default
    def _work(self, request: UpdateRequest, number: int) -> tuple[UpdateResult, _Snapshot | None]:
        """Run on the learner's thread."""
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            try:
                outcome = self._learner.train(self._replay, request, partial(self._is_unwanted, number))
            except BaseException as error:
                self._error = error  # no later request may train on weights that are half updated
                raise
            if self._real_time:
                outcome = outcome._replace(postponed=0)
            self._updates += outcome.updates
            if self._updates - self._snapshot_version < self._learner.settings.run.acting_update_interval:
                return outcome, None
            device, self._snapshot_version = self.acting_policy.device, self._updates
            weights = [weight.detach().to(device, copy=True) for weight in self._learner.policy.acting_weights()]
            if self._stream is not None:
                self._stream.synchronize()
            return outcome, _Snapshot(self._updates, weights)

    def _is_unwanted(self, number: int) -> bool:
        return self._error is not None or number < self._first_wanted
