"""SB3's off-policy loop, for an agent that has a memory and learns from sequences."""

import io
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import itemgetter
from typing import Any, Literal, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import (
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.collector import checked_noise, reset_noise
from sb3_dreamer.collection.masks import require_masks
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.config.user_code import without_user_code
from sb3_dreamer.config.validation import Number
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.learning.learner import UpdateRequest, UpdateResult
from sb3_dreamer.learning.optimizers import Optimizers
from sb3_dreamer.learning.schedule import checked_train_freq
from sb3_dreamer.learning.trainer import Trainer, WaitsForLearner
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.replay.schema import mask_column
from sb3_dreamer.runtime.callback_lists import as_one_callback
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.interruptions import interruptible
from sb3_dreamer.runtime.log_setup import next_logger

_ENDLESS = 10**9  # steps; such a run is meant to be stopped by a callback
_read_settings = itemgetter(*Settings.names())


class SequenceAlgorithm(OffPolicyAlgorithm):
    """Collects and trains, with SB3's callbacks, counts and logs. Its subclass supplies the settings and the parts."""

    policy: WaitsForLearner[DreamerPolicy] = WaitsForLearner()
    replay_buffer: WaitsForLearner[SequenceReplayBuffer] = WaitsForLearner()
    optimizers: WaitsForLearner[Optimizers] = WaitsForLearner()
    batch_length: int
    train_freq: TrainFreq  # type: ignore[assignment]
    train_ratio: float | None
    actor_learning_rate: float | Schedule | None
    critic_learning_rate: float | Schedule | None
    exploration_noise: float | Schedule
    compile: bool | Literal["auto"]
    _trainer: Trainer
    _ranks: Ranks
    _applied_settings: tuple[Any, ...]
    _budget: int
    _rate_ratios: dict[str, float]

    def __repr__(self) -> str:
        """Give the preset, the number of parameters, and the train ratio that the settings come to."""
        if "_trainer" not in vars(self):
            return super().__repr__()
        rows, (frequency, unit) = self.batch_size * self.batch_length, self.train_freq
        if self.train_ratio is not None or self.gradient_steps < 0:
            ratio = f"{rows if self.train_ratio is None else self.train_ratio:g}"
        elif unit == TrainFrequencyUnit.STEP:
            ratio = f"{rows * self.gradient_steps / (frequency * self._all_envs):g}"
        else:
            ratio = f"{rows * self.gradient_steps / frequency:g} / episode length"
        weights = sum(weight.numel() for weight in vars(self)["policy"].parameters() if weight.requires_grad)
        preset = vars(self)["_preset"] or self.policy_class.__name__
        return f"{type(self).__name__}({preset}, {weights:,} trainable parameters, train_ratio {ratio})"

    @property
    def _replay(self) -> SequenceReplayBuffer:
        """Replay, which is made anew if the user has freed it by setting ``replay_buffer`` to ``None``."""
        if self.replay_buffer is None:
            self._setup_replay()
        return self.replay_buffer

    def _setup_replay(self) -> None:
        earlier = vars(self).get("replay_buffer")  # by save(include=["replay_buffer"]), say
        options, run = dict(self.replay_buffer_kwargs), self._trainer.settings.run
        latent_size = self.policy.world_model.rssm.packed_size if options.pop("store_latents") else 0
        spaces = self.observation_space, self.action_space
        self.replay_buffer = SequenceReplayBuffer(
            run.buffer_size // self._ranks.size,
            *spaces,
            self.device,
            self.n_envs,
            batch_length=run.batch_length,
            latent_size=latent_size,
            pad_classes=self.policy.architecture.pad_classes,
            extra_columns=mask_column(self.action_space) if self.policy.mask_head else None,
            **options,
        )
        self.replay_buffer.rng = self._trainer.randomness.replay
        if earlier is not None:
            earlier.save(file := io.BytesIO())
            self.replay_buffer.load(file)

    def _apply_settings(self) -> None:
        """Check the attributes, which ``load`` or the user may have changed, and put them into effect."""
        settings, before = Settings.pick(vars(self)), self._trainer.settings
        if settings.run.buffer_size != before.run.buffer_size:
            raise DreamerError("buffer_size is fixed once replay exists. Pass it to the constructor or to load().")
        if settings.run.learning_rate != before.run.learning_rate:
            self._setup_lr_schedule()
        self._replay.batch_length = settings.run.batch_length
        vars(self).update(settings.flat())
        self.train_freq = checked_train_freq(self.train_freq, self._all_envs)
        if self.env is not None:
            self._ranks.check(settings.run)
        self.action_noise = checked_noise(self.action_noise, self.action_space, self.n_envs)
        self._trainer.change_settings(settings)
        self._applied_settings = _read_settings(vars(self))

    def _check_env(self, env: VecEnv) -> None:
        """Refuse an env that lacks a method that training calls."""
        if self.policy.mask_head is not None:
            require_masks(env)
        self._trainer.hindsight(env)

    def _apply_changed_settings(self) -> None:
        if _read_settings(vars(self)) != self._applied_settings:
            self._apply_settings()

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str = "Dreamer",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Collect and train.

        :param total_timesteps: Agent steps to take. ``None`` is the preset's budget or, if ``reset_num_timesteps`` is
            false, what remains of the run that was cut short, or else of that budget
        :param callback: Called at every step, once that step is in replay. An edit of ``rewards`` in place is stored
        :param log_interval: Episodes between log dumps; ``None`` or 0 for none
        :param tb_log_name: Name of the run in TensorBoard
        :param reset_num_timesteps: Count from 0 and reset the envs. The random steps are not repeated either way
        :param progress_bar: Show a progress bar
        :return: The trained agent
        """
        if total_timesteps is None:
            was_cut_short = self.num_timesteps < self._total_timesteps or self._trainer.counters.rollout_steps
            budget = self._total_timesteps if was_cut_short else self._budget
            total_timesteps = self._budget if reset_num_timesteps else max(budget - self.num_timesteps, 0)
        if self.env is None:
            raise DreamerError("This agent has no env to learn in. Pass env= to load(), or call set_env().")
        self._apply_settings()
        self._check_env(self.env)
        run, replay = self._trainer.settings.run, self._replay
        if total_timesteps != math.inf:
            Number(0).check("total_timesteps", total_timesteps)
        if total_timesteps < _ENDLESS:
            replay.reserve(total_timesteps // self._ranks.size)
        self._trainer.follow_policy()
        with self._together(total_timesteps=total_timesteps):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            with self._in_background() if run.async_collection else nullcontext(self.train) as train:
                while self.num_timesteps < total_timesteps or self._trainer.counters.rollout_steps:
                    rollout = self.collect_rollouts(
                        self.env,
                        callback,
                        self.train_freq,
                        replay,
                        self.action_noise,
                        self.learning_starts,
                        log_interval,
                    )
                    if not rollout.continue_training:
                        break
                    self._apply_changed_settings()  # even if no update is owed, as at a train_ratio of 0
                    train(self._trainer.end_rollout(replay))
            with interruptible():
                callback.on_training_end()
        return self

    def learn_offline(
        self,
        total_updates: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "Dreamer",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train from replay alone. For callbacks, schedules and logs, each update counts as one timestep.

        :param total_updates: Updates to run
        :param callback: Called after every update
        :param log_interval: Updates between log dumps; ``None`` or 0 for none
        :param tb_log_name: Name of the run in TensorBoard
        :param reset_num_timesteps: Count from 0
        :param progress_bar: Show a progress bar
        :return: The trained agent. If it goes on to ``learn``, it takes no random steps
        """
        total_updates = Number(0, whole=True).check("total_updates", total_updates)
        self._apply_settings()
        Normalization(self.env).warn_if_unfitted()
        with self._together(total_updates=total_updates):
            self.replay_buffer.require_sequence()
            total_timesteps, callback = self._begin_run(
                total_updates, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback.on_training_start(locals(), globals())
            for update in range(1, total_updates + 1):
                self.train(1)
                self._trainer.counters.offline_rows += self.batch_size * self.batch_length
                self.num_timesteps += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                callback.update_locals(locals())
                if not self._callbacks_go_on(callback):
                    break
                if log_interval and (update % log_interval == 0 or update == total_updates):
                    self.dump_logs()
            with interruptible():
                callback.on_training_end()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        # SB3's own would reset the envs unchecked, and the action noise in the middle of an episode.
        if reset_num_timesteps or self._last_obs is None:
            self._reset_envs(self.env, 0 if reset_num_timesteps else self.num_timesteps)
        return self._begin_run(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _reset_envs(self, env: VecEnv, step: int) -> None:
        self._last_obs = None  # in case the reset raises
        self._end_episodes()
        self._last_obs = self._trainer.collector.reset(env, step)
        self._last_episode_starts = np.ones(self.n_envs, bool)
        reset_noise(self.action_noise, self._last_episode_starts)

    def _begin_run(
        self, steps: int, callback: MaybeCallback, reset_counts: bool, tb_log_name: str, progress_bar: bool
    ) -> tuple[int, BaseCallback]:
        """Set up the counts, the log and the callbacks. Give the step at which the run ends, and one callback."""
        self.start_time = time.time_ns()
        if reset_counts:
            self.num_timesteps = self._episode_num = 0
            self._trainer.counters.forget_rollout()
        if reset_counts or self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self._num_timesteps_at_start, self._total_timesteps = self.num_timesteps, self.num_timesteps + steps
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if self._ranks.leads and not self._custom_logger:
            self._logger = next_logger(self._logger, self.verbose, self.tensorboard_log, tb_log_name, reset_counts)
        if self.verbose and self._ranks.leads:
            print(self)
        callback = as_one_callback(callback, progress_bar, self._ranks.leads)
        callback.init_callback(self)
        self._trainer.stopwatch.begin_run(self.num_timesteps, self._n_updates, self._trainer.counters.replayed_rows)
        return self._total_timesteps, callback

    @property
    def _all_envs(self) -> int:
        return self.n_envs * self._ranks.size

    def _together(self, **facts: Any) -> AbstractContextManager[None]:
        names = "train_freq", "n_envs", "num_timesteps", "_n_updates"
        facts["policy_kwargs"] = without_user_code(self.policy_kwargs)
        return self._trainer.together(lambda: facts | self._shared_settings() | {n: vars(self)[n] for n in names})

    def _shared_settings(self) -> dict[str, Any]:
        """Give the settings that all ranks must have alike. Schedules are compared by their present values."""
        shared = {name: vars(self)[name] for name in (*Settings.names(), "lr_schedule") if name != "acting_device"}
        return {name: self._scheduled(value) if callable(value) else value for name, value in shared.items()}

    @contextmanager
    def _in_background(self) -> Iterator[Callable[[int], None]]:
        """Give a stand-in for :meth:`train` that does not wait for its updates."""
        with self._trainer.in_background(self.replay_buffer, self._record, self._n_updates) as background:
            yield lambda updates: background.request(self._request(updates)) if updates else None

    def _end_episodes(self) -> None:
        self._trainer.collector.restart()
        self._replay.end_episodes()

    def collect_rollouts(  # type: ignore[override]
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: SequenceReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step the envs for one ``train_freq``. Arguments, and the locals that callbacks see, are SB3's."""
        trainer, steps_at_once = self._trainer, env.num_envs * self._ranks.size
        num_collected_steps, num_collected_episodes = trainer.counters.rollout_steps, trainer.counters.rollout_episodes
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if trainer.collector.lost_track(env):
                warnings.warn(
                    "The training env was stepped or reset from outside, as by an evaluation, so its episodes are cut "
                    "short and begin anew. Evaluate in an env of its own.",
                    stacklevel=1,
                )
                self._reset_envs(env, self.num_timesteps)
            choice = trainer.choice(learning_starts, self._scheduled(self.exploration_noise), action_noise)
            # If the step raises, the envs are in an unknown state, and the next learn() must reset them.
            obs, self._last_obs = self._last_obs, None
            # Unlike SB3, this stores before the callbacks run: one that stops or saves must not lose the step.
            step = trainer.step(env, replay_buffer, obs, choice, self.num_timesteps + steps_at_once)
            self._last_obs, self._last_episode_starts, finished = step.new_obs, step.dones, int(step.dones.sum())
            self.num_timesteps += steps_at_once
            num_collected_steps += 1
            num_collected_episodes += finished
            self._episode_num += finished
            self._update_info_buffer(step.infos, step.dones)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)

            callback.update_locals(locals() | step._asdict())
            paid = step.rewards.copy()
            goes_on = self._callbacks_go_on(callback)
            if step.rewards.tobytes() != paid.tobytes():
                trainer.add_to_latest_rewards(step.rewards - paid, env, replay_buffer)
            if not goes_on:
                return RolloutReturn(num_collected_steps * steps_at_once, num_collected_episodes, False)
            self._on_step()
            if log_interval and self._episode_num % log_interval < finished:
                self.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * steps_at_once, num_collected_episodes, True)

    def _callbacks_go_on(self, callback: BaseCallback) -> bool:
        with self._trainer.stopwatch.phase("callbacks"), interruptible():
            willing = callback.on_step()
        return self._ranks.go_on(bool(willing), self._shared_settings)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Run updates from replay, and log the last.

        :param gradient_steps: Number of updates
        :param batch_size: Sequences in each; ``None`` for the agent's own
        """
        if gradient_steps <= 0:
            return
        request = self._request(gradient_steps, batch_size)
        with self._together(gradient_steps_asked_for=gradient_steps):
            self._record(self._trainer.train(self._replay, request))

    def _request(self, updates: int, batch_size: int | None = None) -> UpdateRequest:
        self._apply_changed_settings()
        self._trainer.follow_policy()
        rates = {"world_model": self._scheduled(self.lr_schedule)}
        for part, given in (("actor", self.actor_learning_rate), ("critic", self.critic_learning_rate)):
            rates[part] = self._rate_ratios[part] * rates["world_model"] if given is None else self._scheduled(given)
        return self._trainer.request(updates, batch_size or self.batch_size, rates, self.env)

    def _record(self, outcome: UpdateResult) -> None:
        self._n_updates += outcome.updates
        self._trainer.stopwatch.note_training(self.num_timesteps)
        self._trainer.counters.record_updates(outcome.rows, outcome.postponed)
        counts = {"train/train_ratio": self._trainer.counters.train_ratio, "train/n_updates": self._n_updates}
        for name, value in (outcome.log | counts).items():
            self.logger.record(name, value)

    def dump_logs(self) -> None:
        """Write the log, with the speed since the last time and an estimate of the time left."""
        counts = self.num_timesteps, self._n_updates, self._trainer.counters.replayed_rows
        self._trainer.stopwatch.record(self.logger, self.env, self.device, *counts)
        if (left := self._trainer.stopwatch.seconds_left(self.num_timesteps, self._total_timesteps)) is not None:
            self.logger.record("time/time_left", round(left), exclude="tensorboard")
        super().dump_logs()

    def _scheduled(self, value: float | Schedule) -> float:
        return float(value(self._current_progress_remaining) if callable(value) else value)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may pass the budget, and a linear schedule must not turn negative there.
        self._current_progress_remaining = max(1 - num_timesteps / max(total_timesteps, 1), 0.0)
