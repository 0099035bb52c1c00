"""The parts that train a policy, put together: on one thread or two, on one rank or many."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.collector import ActionChoice, Collector, reset_noise
from sb3_dreamer.collection.goals import EnvGoalReward
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.learning.background import Background
from sb3_dreamer.learning.learner import Learner, UpdateRequest, UpdateResult
from sb3_dreamer.learning.schedule import Counters
from sb3_dreamer.policies import ActingFunction, DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.goals import GoalEndings, Hindsight
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.devices import existing_device
from sb3_dreamer.runtime.distributed import Facts, Ranks
from sb3_dreamer.runtime.fast_path import FastPath
from sb3_dreamer.runtime.interruptions import pending_signal
from sb3_dreamer.runtime.randomness import Randomness
from sb3_dreamer.runtime.stopwatch import Stopwatch
from sb3_dreamer.spaces.checks import check_finite
from sb3_dreamer.spaces.transfer import float32_by_default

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

    @float32_by_default
    def __init__(self, policy: DreamerPolicy, settings: Settings, n_envs: int, ranks: Ranks) -> None:
        self.ranks, self.counters, self.stopwatch = ranks, Counters(), Stopwatch()
        self.randomness = Randomness(policy.device)
        self.collector = Collector(policy, n_envs, self.randomness, self.stopwatch)
        self.learner = Learner(policy, settings, self.stopwatch, ranks)
        self.background: Background | None = None
        self._goal_endings = GoalEndings()
        self._goal_reward: EnvGoalReward | None = None
        self._updates: int | None = None  # kept between updates, since reading the count waits for the device
        self._first_buffer = policy.actor_critic.return_range  # moving a module replaces its buffers

    @property
    def settings(self) -> Settings:
        """The settings in effect."""
        return self.learner.settings

    def change_settings(self, settings: Settings) -> None:
        """Collect and train with other settings from now on."""
        self.collector.stores_executed_action = settings.run.store_executed_action
        self.collector.noise_span = settings.run.noise_span
        self.learner.change_settings(settings)

    def get_state(self) -> dict[str, Any]:
        """Give the state as plain data, so that no file depends on where a private class lives."""
        randomness, acting = self.randomness.get_state(), self.collector.get_state()
        return {
            "ledger": asdict(self.counters),
            "randomness": randomness,
            "acting": acting,
            "noise": self.collector.noise.copy(),
            "goal_endings": asdict(self._goal_endings),
        }

    def set_state(self, state: Mapping[str, Any], episodes_go_on: bool) -> None:
        """Undo :meth:`get_state`."""
        self.counters = Counters(**state["ledger"])
        self.randomness.set_state(state["randomness"])
        self.randomness.part_from_rank_0(self.ranks.rank)
        if episodes_go_on:
            self.collector.set_state(state["acting"])
            self.collector.noise = state.get("noise", self.collector.noise)
            self._goal_endings = GoalEndings(**state.get("goal_endings", {}))  # another env may have other rules

    def choice(self, learning_starts: int, noise: float, action_noise: ActionNoise | None) -> ActionChoice:
        """Say who chooses the next action, and what noise is added to it."""
        warming_up = self.counters.collected_steps < self.counters.random_steps(learning_starts)
        return ActionChoice(warming_up, self._explores, noise, action_noise)

    def step(
        self, env: VecEnv, replay: SequenceReplayBuffer, observation: Any, choice: ActionChoice, number: int
    ) -> Step:
        """Act, step the envs, and store and count that step, which ends at the agent's step ``number``."""
        store = (self.background or replay).add
        with self.stopwatch.phase("collection"):
            masks = self.collector.masks(env, number)
            actions, stored = self.collector.act(observation, masks, choice, (self.background or self).acting_function)
            step = Step(actions, stored, *self.collector.step(env, store, observation, masks, actions, stored, number))
        reset_noise(choice.action_noise, step.dones)
        steps, can_sample = env.num_envs * self.ranks.size, self.ranks.all_ready(replay.can_sample())
        self.counters.record_step(steps, int(step.dones.sum()), self.settings.run, can_sample)
        return step

    def add_to_latest_rewards(self, bonus: np.ndarray, env: VecEnv, replay: SequenceReplayBuffer) -> None:
        """Change the stored rewards of the latest step by ``bonus``, which is on the scale that ``env`` gives."""
        check_finite("The reward that a callback edited", bonus)
        (self.background or replay).add_to_latest_rewards(Normalization(env).undo_for_reward(bonus.reshape(-1)))

    def follow_policy(self) -> None:
        """Drop what is bound to the policy's memory, if ``policy.to`` has moved it since."""
        if self._policy_has_moved:
            policy, device = self.learner.policy, self._first_buffer.device
            if policy.device != device:
                raise DreamerError(f"The policy was moved to {policy.device}. To train, call policy.to('{device}').")
            self.learner.fast_path = FastPath(policy, self.settings.run)
            self._first_buffer = policy.actor_critic.return_range

    @property
    def _policy_has_moved(self) -> bool:
        return self.learner.policy.actor_critic.return_range is not self._first_buffer

    @property
    def acting_function(self) -> ActingFunction | None:
        """The fast form of the policy's ``act``, unless a copy is acting or the policy has been moved."""
        if self.background or self._policy_has_moved:
            return None
        if self._updates is None:
            self._updates = self.learner.optimizers.updates
        return self.learner.fast_path.acting(self._updates)

    def end_rollout(self, replay: SequenceReplayBuffer) -> int:
        """Give the number of updates that are owed."""
        return self.counters.end_rollout(self.settings.run, self.ranks.all_ready(replay.can_sample()))

    def request(self, updates: int, batch_size: int, rates: Mapping[str, float], env: VecEnv | None) -> UpdateRequest:
        """Describe updates as they would be run now."""
        generator, hindsight = self.randomness.updates, self.hindsight(env)
        normalization, has_acted = Normalization(env), self.counters.collected_steps > 0
        return UpdateRequest(updates, batch_size, rates, self._explores, normalization, generator, hindsight, has_acted)

    def hindsight(self, env: VecEnv | None) -> Hindsight | None:
        """Give what relabels goals, if that is asked for. Refuse an env that cannot pay for them."""
        if not self.settings.run.goal_relabeling:
            return None
        reward, on_other_thread = self._goal_reward, bool(self.settings.run.async_collection)
        if reward is not None and reward.env is not env:
            reward, self._goal_endings = None, GoalEndings()
        if reward is None or reward.on_other_thread != on_other_thread:
            reward = self._goal_reward = EnvGoalReward(env, on_other_thread)
        return Hindsight(reward, self._goal_endings)

    @float32_by_default
    def train(self, replay: SequenceReplayBuffer, request: UpdateRequest) -> UpdateResult:
        """Run updates on this thread. A signal cuts them short, unless other ranks would then wait for this one."""
        self._updates = None
        return self.learner.train(replay, request, pending_signal if self.ranks.size == 1 else lambda: False)

    def together(self, facts: Facts) -> AbstractContextManager[None]:
        """Train in step with any other ranks, which must agree on ``facts``."""
        learner = self.learner
        return self.ranks.together(learner.policy.device, [learner.policy, learner.optimizers], facts)

    @contextmanager
    def in_background(
        self, replay: SequenceReplayBuffer, on_result: Callable[[UpdateResult], None], updates: int
    ) -> Iterator[Background]:
        """Put the learner on a thread of its own for a block. ``updates`` is the agent's count so far."""
        device = existing_device("acting_device", self.settings.run.acting_device or self.learner.policy.device)
        self.background = background = Background(self.learner, replay, device, self.stopwatch, on_result, updates)
        try:
            with self.collector.acting_with(background.acting_policy), background.running(self.ranks.size == 1):
                yield background
        finally:
            self.background = self._updates = None

    @property
    def _explores(self) -> bool:
        limit = self.settings.run.exploration_steps
        return self.learner.policy.explorer is not None and (limit is None or self.counters.collected_steps < limit)


class WaitsForLearner(Generic[T]):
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
