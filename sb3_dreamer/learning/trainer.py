"""The parts that train a policy, put together: on one thread or two, on one rank or many."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.collector import Collector, Departure, reset_noise
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.learning.background import Background
from sb3_dreamer.learning.learner import Learner, Order, Report, make_optimizers
from sb3_dreamer.learning.schedule import Ledger
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.devices import existing_device
from sb3_dreamer.runtime.distributed import Facts, Ranks
from sb3_dreamer.runtime.interruptions import pending_signal
from sb3_dreamer.runtime.randomness import Randomness
from sb3_dreamer.runtime.stopwatch import Stopwatch

T = TypeVar("T")


class Step(NamedTuple):
    """One step of all envs, under the names that SB3's callbacks know."""

    actions: np.ndarray
    buffer_actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class Trainer:
    """A collector and a learner, with their generators and counts. It knows nothing of callbacks, logs or files."""

    def __init__(self, policy: DreamerPolicy, settings: Settings, n_envs: int, ranks: Ranks) -> None:
        self.ranks, self.ledger, self.stopwatch = ranks, Ledger(), Stopwatch()
        self.randomness = Randomness(policy.device)
        self.collector = Collector(policy, n_envs, self.randomness, self.stopwatch)
        self.learner = Learner(policy, make_optimizers(policy), settings, self.stopwatch, ranks)
        self.background: Background | None = None

    @property
    def settings(self) -> Settings:
        """The settings in effect."""
        return self.learner.settings

    def change_settings(self, settings: Settings) -> None:
        """Collect and train with other settings from now on."""
        self.collector.stores_executed_action = settings.run.store_executed_action
        self.learner.change_settings(settings)

    def get_state(self) -> dict[str, Any]:
        """Give the state as plain data, so that no file depends on where a private class lives."""
        randomness, acting = self.randomness.get_state(), self.collector.get_state()
        return {"ledger": asdict(self.ledger), "randomness": randomness, "acting": acting}

    def set_state(self, state: Mapping[str, Any], episodes_go_on: bool) -> None:
        """Undo :meth:`get_state`."""
        self.ledger = Ledger(**state["ledger"])
        self.randomness.set_state(state["randomness"])
        self.randomness.part_from_rank_0(self.ranks.rank)
        if episodes_go_on:
            self.collector.set_state(state["acting"])

    def departure(self, learning_starts: int, noise: float, action_noise: ActionNoise | None) -> Departure:
        """Say how the next action departs from the policy's."""
        warming_up = self.ledger.collected_steps < self.ledger.random_steps(learning_starts)
        return Departure(warming_up, self._explores, noise, action_noise)

    def step(
        self, env: VecEnv, replay: SequenceReplayBuffer, observation: Any, departure: Departure, number: int
    ) -> Step:
        """Act, step the envs, and store and count that step, which ends at the agent's step ``number``."""
        store = (self.background or replay).add
        with self.stopwatch.phase("collection"), self.learner.fast_path.acting():
            actions, stored = self.collector.act(observation, departure)
            step = Step(actions, stored, *self.collector.step(env, store, observation, actions, stored, number))
        reset_noise(departure.action_noise, step.dones)
        steps, can_sample = env.num_envs * self.ranks.size, self.ranks.all_ready(replay.can_sample())
        self.ledger.record_step(steps, int(step.dones.sum()), self.settings.run, can_sample)
        return step

    def end_rollout(self, replay: SequenceReplayBuffer) -> int:
        """Give the number of updates that are owed."""
        return self.ledger.end_rollout(self.settings.run, self.ranks.all_ready(replay.can_sample()))

    def order(self, updates: int, batch_size: int, rates: Mapping[str, float], env: VecEnv | None) -> Order:
        """Describe updates as they would be run now."""
        return Order(updates, batch_size, rates, self._explores, Normalization(env), self.randomness.updates)

    def train(self, replay: SequenceReplayBuffer, order: Order) -> Report:
        """Run updates on this thread. A signal cuts them short, unless other ranks would then wait for this one."""
        return self.learner.train(replay, order, pending_signal if self.ranks.size == 1 else lambda: False)

    def together(self, facts: Facts) -> AbstractContextManager[None]:
        """Train in step with any other ranks, which must agree on ``facts``."""
        learner = self.learner
        return self.ranks.together(learner.policy.device, [learner.policy, learner.optimizers], facts)

    @contextmanager
    def in_background(
        self, replay: SequenceReplayBuffer, on_report: Callable[[Report], None], updates: int
    ) -> Iterator[Background]:
        """Put the learner on a thread of its own for a block. ``updates`` is the agent's count so far."""
        device = existing_device("acting_device", self.settings.run.acting_device or self.learner.policy.device)
        self.background = background = Background(self.learner, replay, device, self.stopwatch, on_report, updates)
        try:
            with self.collector.acting_with(background.acting_policy), background.running(self.ranks.size == 1):
                yield background
        finally:
            self.background = None

    @property
    def _explores(self) -> bool:
        limit = self.settings.run.exploration_steps
        return self.learner.policy.explorer is not None and (limit is None or self.ledger.collected_steps < limit)


class AtRest(Generic[T]):
    """An attribute of the agent that a background learner changes. Reading it first waits for that learner."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: Any, owner: type | None = None) -> T:
        if agent is None:
            return self  # type: ignore[return-value]
        if (trainer := vars(agent).get("_trainer")) is not None and trainer.background is not None:
            trainer.background.wait()
        try:
            return vars(agent)[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, agent: Any, value: T) -> None:
        vars(agent)[self._name] = value
