"""Dreamer as an SB3 algorithm: its arguments and its lifecycle."""

import copy
import inspect
import io
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
)
from stable_baselines3.common.utils import FloatSchedule, configure_logger, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.collector import checked_noise, reset_noise
from sb3_dreamer.collection.vec_env import as_vec_env, describe_task
from sb3_dreamer.config.architecture import Exploration, Representation
from sb3_dreamer.config.changes import Changes
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.config.resolve import resolve, resolve_replay
from sb3_dreamer.config.settings import Precision, Settings, ValueConvention
from sb3_dreamer.config.validation import Number
from sb3_dreamer.dream.rollouts import Dream, Imagination
from sb3_dreamer.errors import DreamerError, refuse_unknown_arguments
from sb3_dreamer.files.agent import checked_agent_file
from sb3_dreamer.files.atomic import File, replacing
from sb3_dreamer.files.migrations import AGENT_FORMAT
from sb3_dreamer.learning.learner import UpdateRequest, UpdateResult
from sb3_dreamer.learning.optimizers import Optimizers
from sb3_dreamer.learning.schedule import checked_train_freq
from sb3_dreamer.learning.trainer import Trainer, WaitsForLearner
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.datasets import read_episodes, write_episodes
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.callback_lists import as_one_callback
from sb3_dreamer.runtime.devices import choose_device, existing_device
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.interruptions import interruptible, uninterruptible
from sb3_dreamer.runtime.randomness import global_generators_kept


class Dreamer(OffPolicyAlgorithm):
    """Dreamer: learns a world model from replay, and trains its policy in that model's imagination.

    Papers: https://arxiv.org/abs/1912.01603, https://arxiv.org/abs/2010.02193, https://arxiv.org/abs/2301.04104.
    ``None`` means "from the preset". Steps are agent steps, all envs and all ranks together.

    :param policy: A preset (``"MlpPolicy"``, ``"dmc-walker"``, ``"dreamer-v3"``, ...) or a ``DreamerPolicy`` class
    :param env: An env, a VecEnv, or an id for ``make_env``
    :param learning_rate: The world model's: a number, or a function of the progress remaining (1 to 0)
    :param actor_learning_rate: The actor's. Unless given, it keeps the preset's ratio to ``learning_rate``
    :param critic_learning_rate: The critic's, likewise
    :param size: ``"tiny"``, ``"small"``, or V3's ``"1m"`` to ``"400m"``; shorthand for several ``policy_kwargs``
    :param policy_kwargs: The networks' shape; see docs/arguments.md
    :param representation: Learn the state by reconstructing observations, or ``"decoder_free"``, as R2-Dreamer does
    :param exploration: ``"plan2explore"`` has a second actor collect, which seeks what the world model does not know
    :param exploration_steps: Steps of the agent's life for which it does; by default, all
    :param disagreement_coef: Weight of the ensemble's disagreement in that actor's reward
    :param task_reward_coef: Weight of the predicted task reward in it
    :param buffer_size: Most rows in replay
    :param replay_buffer_kwargs: ``online_queue``, ``store_latents``, and ``storage`` and ``folder`` for replay on disk
    :param learning_starts: Random steps before training, once in the agent's life
    :param batch_size: Sequences in a batch
    :param batch_length: Steps in a sequence
    :param train_ratio: Replayed steps for each collected step. Fractions of an update carry over
    :param train_freq: How often the owed updates run: a number of vector steps, or ``(n, "episode")``
    :param gradient_steps: Updates after each rollout, in place of ``train_ratio``; -1 for one a step
    :param action_noise: SB3 noise added to continuous actions when collecting
    :param exploration_noise: When collecting, the standard deviation of noise on continuous actions, or the
        probability of a random discrete one; a number or a schedule
    :param noise_span: Steps over which the randomness of continuous actions is correlated when collecting; 1 for none
    :param store_executed_action: Store ``info["action"]``, and feed it to the model, in place of the chosen action
    :param reconstruction_coef: Weight of the summed squared error on observations
    :param redundancy_coef: Weight of the decoder-free loss, which takes that one's place
    :param reward_coef: Weight of the reward loss
    :param continue_coef: Weight of the continue loss
    :param kl_prior_coef: Weight of the KL that pulls the prior towards the posterior
    :param kl_posterior_coef: Weight of the KL that pulls the posterior towards the prior
    :param free_nats: KL below which there is no pull
    :param free_nats_per_step: Apply that floor at each step, not to the batch's mean
    :param reward_transform: Squash rewards before learning from them
    :param discount_in_continue: Have the continue head predict ``gamma`` where an episode goes on, not 1
    :param gamma: Discount
    :param gae_lambda: Lambda of the returns
    :param horizon: Steps imagined
    :param imagination_fraction: Share of the replayed states that imagination starts from
    :param value_convention: Whether a value includes the reward received on arrival; see docs/arguments.md
    :param actor_gradient: Through the world model, by REINFORCE, or ``"auto"``: REINFORCE for discrete actions only
    :param ent_coef: Weight of the actor's entropy
    :param saturation_coef: Weight of the actor's squared means or logits, before they are squashed
    :param memoryless_coef: Weight of the loss that has the actor do without its state what it does with it
    :param scale_returns: Divide the actor's objective by the running range of the returns, if above 1
    :param slow_critic: Use a slow copy of the critic to bootstrap from, to regularise towards, or not at all
    :param tau: Share of the way that the slow critic moves
    :param target_update_interval: Updates between those moves
    :param replay_critic_coef: Weight of the critic's loss on recorded rewards
    :param optimizer: Adam or LaProp
    :param adam_eps: Adam's epsilon
    :param max_grad_norm: Limit on the gradient norm of the world model, of the actor and of the critic; 0 for none
    :param adaptive_clip: Limit on each tensor's gradient norm, relative to its weights' norm; 0 for none
    :param weight_decay: Share by which weights shrink at each update
    :param warmup_updates: Updates over which the learning rates rise from 0
    :param async_collection: Step the envs while updates run. With ``"real_time"``, acting never waits for them
    :param acting_device: Where that acting runs; by default, on ``device``
    :param acting_update_interval: Updates after which that acting is given new weights
    :param compile: Run updates and acting as compiled C on a CPU, and as CUDA graphs on a GPU; see docs/speed.md
    :param precision: Precision of the layers in an update. Weights, losses and acting stay float32
    :param stats_window_size: Episodes in the logged averages
    :param tensorboard_log: Folder for TensorBoard logs
    :param verbose: 0 for no output, 1 for the log on standard output
    :param seed: Seed for all random generators
    :param device: ``"auto"`` uses CUDA where there is one
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(PRESETS, DreamerPolicy)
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
    _budget: int
    _rate_ratios: dict[str, float]

    def __init__(
        self,
        policy: str | type[DreamerPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        *,
        actor_learning_rate: float | Schedule | None = None,
        critic_learning_rate: float | Schedule | None = None,
        size: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        representation: Representation | None = None,
        exploration: Exploration | None = None,
        exploration_steps: int | None = None,
        disagreement_coef: float | None = None,
        task_reward_coef: float | None = None,
        buffer_size: int | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        batch_length: int | None = None,
        train_ratio: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        exploration_noise: float | Schedule | None = None,
        noise_span: int | None = None,
        store_executed_action: bool | None = None,
        reconstruction_coef: float | None = None,
        redundancy_coef: float | None = None,
        reward_coef: float | None = None,
        continue_coef: float | None = None,
        kl_prior_coef: float | None = None,
        kl_posterior_coef: float | None = None,
        free_nats: float | None = None,
        free_nats_per_step: bool | None = None,
        reward_transform: Literal["none", "tanh"] | None = None,
        discount_in_continue: bool | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        horizon: int | None = None,
        imagination_fraction: float | None = None,
        value_convention: ValueConvention | None = None,
        actor_gradient: Literal["auto", "dynamics", "reinforce"] | None = None,
        ent_coef: float | None = None,
        saturation_coef: float | None = None,
        memoryless_coef: float | None = None,
        scale_returns: bool | None = None,
        slow_critic: Literal["none", "bootstrap", "regularizer"] | None = None,
        tau: float | None = None,
        target_update_interval: int | None = None,
        replay_critic_coef: float | None = None,
        optimizer: Literal["adam", "laprop"] | None = None,
        adam_eps: float | None = None,
        max_grad_norm: float | None = None,
        adaptive_clip: float | None = None,
        weight_decay: float | None = None,
        warmup_updates: int | None = None,
        async_collection: bool | Literal["real_time"] | None = None,
        acting_device: torch.device | str | None = None,
        acting_update_interval: int | None = None,
        compile: bool | Literal["auto"] | None = None,
        precision: Precision | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        arguments = dict(locals())
        refuse_unknown_arguments("argument", unknown, _argument_names(Dreamer))
        if not (isinstance(policy, str) or (isinstance(policy, type) and issubclass(policy, DreamerPolicy))):
            raise DreamerError(f"policy must be a preset's name or a DreamerPolicy class, not {policy!r}.")
        if env is None and _init_setup_model:
            raise DreamerError("Dreamer needs an env to take its spaces from. To use a saved agent, call Dreamer.load.")
        vec_env = None if env is None else self._wrap_env(env)
        task = None if vec_env is None else describe_task(vec_env)
        resolved = resolve(policy if isinstance(policy, str) else None, arguments, task)
        super().__init__(
            DreamerPolicy if isinstance(policy, str) else policy,
            vec_env,  # type: ignore[arg-type]
            resolved["learning_rate"],
            train_freq=1 if train_freq is None else train_freq,
            action_noise=action_noise,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=choose_device(device),
            seed=seed,
            support_multi_env=True,
            sde_support=False,
        )
        # Plain attributes are saved as JSON, so that retuning a preset never changes a saved agent.
        vars(self).update(resolved)
        self._format_version = AGENT_FORMAT
        self._ranks = Ranks.current()
        self._saw_normalized = False  # for when the agent is loaded with no env
        self._progress: dict[str, Any] = {}  # filled in by save(), and emptied after load()
        self._logger = Logger(None, [])  # train() may be called before any learn()
        if acting_device is not None:
            existing_device("acting_device", acting_device)
        if _init_setup_model:
            self._setup_model()
            if buffer_size is not None:  # a preset's size is a ceiling, of which learn() reserves what it can fill
                self.replay_buffer.reserve()

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, monitor_wrapper)

    def _setup_model(self) -> None:
        progress, self._progress = self._progress, {}
        if self._last_obs is not None and (len(progress["acting"][0]) != self.n_envs or not self._ranks.leads):
            self._last_obs = None
        seed = self._ranks.own_seed(self.seed, self.n_envs)
        if self._last_obs is None or self.env is None:  # seeding would change the next episodes of a live env
            super().set_random_seed(seed)
        self.policy = self.policy_class(self.observation_space, self.action_space, None, **self.policy_kwargs)  # type: ignore[assignment]
        self.policy.to(self.device)
        self._trainer = Trainer(self.policy, Settings.pick(vars(self)), self.n_envs, self._ranks)
        self.optimizers = self._trainer.learner.optimizers
        self._setup_replay()
        if progress:
            self._trainer.set_state(progress, episodes_go_on=self._last_obs is not None)
            self.replay_buffer.stamp = progress["replay_stamp"]
        else:
            self._trainer.randomness.seed(seed)
        self._setup_lr_schedule()
        self._apply_settings()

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
        self.replay_buffer.batch_length = settings.run.batch_length
        vars(self).update(settings.flat())
        self.train_freq = checked_train_freq(self.train_freq, self._all_envs)
        if self.env is not None:
            self._ranks.check(settings.run)
        self.action_noise = checked_noise(self.action_noise, self.action_space, self.n_envs)
        self._trainer.change_settings(settings)

    def _apply_changed_settings(self) -> None:
        if any(vars(self)[name] != value for name, value in self._trainer.settings.flat().items()):
            self._apply_settings()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators and the env as SB3 does, and Dreamer's own generators.

        :param seed: ``None`` changes nothing
        """
        if seed is not None:
            seed = self._ranks.own_seed(seed, self.n_envs)
            super().set_random_seed(seed)
            self._trainer.randomness.seed(seed)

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
        :param callback: Called at every step, once that step is in replay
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
        run, replay = self._trainer.settings.run, self.replay_buffer
        replay.reserve(total_timesteps // self._ranks.size)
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
        observation, self._last_obs = None if reset_num_timesteps else self._last_obs, None
        if observation is None:
            self._end_episodes()
            observation = self._trainer.collector.reset(self.env, 0 if reset_num_timesteps else self.num_timesteps)
            self._last_episode_starts = np.ones(self.n_envs, bool)
            reset_noise(self.action_noise, self._last_episode_starts)
        self._last_obs = observation
        return self._begin_run(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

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
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_counts)
        callback = as_one_callback(callback, progress_bar, self._ranks.leads)
        callback.init_callback(self)
        self._trainer.stopwatch.restart(self.num_timesteps, self._n_updates, self._trainer.counters.replayed_rows)
        return self._total_timesteps, callback

    @property
    def _all_envs(self) -> int:
        return self.n_envs * self._ranks.size

    def _together(self, **facts: Any) -> AbstractContextManager[None]:
        names = "policy_kwargs", "train_freq", "n_envs", "num_timesteps", "_n_updates"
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
        self.replay_buffer.end_episodes()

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
            if not self._callbacks_go_on(callback):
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
            self._record(self._trainer.train(self.replay_buffer, request))

    def _request(self, updates: int, batch_size: int | None = None) -> UpdateRequest:
        self._apply_changed_settings()
        rates = {"world_model": self._scheduled(self.lr_schedule)}
        for part, given in (("actor", self.actor_learning_rate), ("critic", self.critic_learning_rate)):
            rates[part] = self._rate_ratios[part] * rates["world_model"] if given is None else self._scheduled(given)
        return self._trainer.request(updates, batch_size or self.batch_size, rates, self.env)

    def _record(self, outcome: UpdateResult) -> None:
        self._n_updates += outcome.updates
        self._trainer.counters.record_updates(outcome.rows, outcome.postponed)
        counts = {"train/train_ratio": self._trainer.counters.train_ratio, "train/n_updates": self._n_updates}
        for name, value in (outcome.log | counts).items():
            self.logger.record(name, value)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Choose an action. Pass the returned state to the next call: it is the agent's only memory.

        :param observation: One observation, or one for each env
        :param state: The state that the last call returned, or ``None`` to start afresh
        :param episode_start: True for each env whose episode begins with this observation
        :param deterministic: Take the mode of the latent and of the action
        :return: The action, and the next state
        """
        policy = self.policy
        if type(policy).predict is not DreamerPolicy.predict:  # the user's own
            return policy.predict(observation, state, episode_start, deterministic)
        return policy.predict_with(self._trainer.acting_function, observation, state, episode_start, deterministic)

    def predict_values(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
    ) -> np.ndarray:
        """Give the critic's estimate of the discounted rewards that follow an observation, in their own units.

        :param observation: One observation, or one for each env
        :param state: The state that :meth:`predict` takes with this observation, or ``None`` to start afresh
        :param episode_start: True for each env whose episode begins with this observation
        :return: One value, or one for each env
        """
        return self._imagination(True, None).predict_values(observation, state, episode_start)

    def encode(
        self, observations: Any, actions: Any, *, deterministic: bool = True, seed: int | None = None
    ) -> np.ndarray:
        """Give the latent state at each observation of a sequence, which is read as the start of an episode.

        :param observations: T + 1 observations in the env's own units, time first, or a batch of such sequences
        :param actions: The T actions taken between them
        :param deterministic: Take the mode of each latent
        :param seed: Seed for the latents that are sampled otherwise
        :return: The recurrent and stochastic states side by side, (T + 1, F) or (batch, T + 1, F)
        """
        return self._imagination(deterministic, seed).encode(observations, actions)

    def imagine(
        self,
        observations: Any,
        actions: Any = None,
        future_actions: Any = None,
        *,
        horizon: int | None = None,
        deterministic: bool = True,
        seed: int | None = None,
    ) -> Dream:
        """Predict what follows a context, with no env.

        :param observations: The context, as for :meth:`encode`
        :param actions: The actions within the context; ``None`` if it is a single observation
        :param future_actions: The actions to take from its last observation on; ``None`` for the policy's
        :param horizon: Steps for the policy to take; ``None`` for the agent's own ``horizon``
        :param deterministic: Take the mode of each latent, and of each of the policy's actions
        :param seed: Seed for what is sampled otherwise
        :return: The ``actions``, and after each the ``observations``, ``rewards``, ``continues``, ``values`` and
            ``latents``
        """
        return self._imagination(deterministic, seed).imagine(observations, actions, future_actions, horizon)

    def _imagination(self, deterministic: bool, seed: int | None) -> Imagination:
        return Imagination(self.policy, self._trainer.settings, self.env, deterministic, seed)

    def dump_logs(self) -> None:
        """Write the log, with the speed since the last time."""
        counts = self.num_timesteps, self._n_updates, self._trainer.counters.replayed_rows
        self._trainer.stopwatch.record(self.logger, self.env, self.device, *counts)
        super().dump_logs()

    def _scheduled(self, value: float | Schedule) -> float:
        return FloatSchedule(value)(self._current_progress_remaining)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may pass the budget, and a linear schedule must not turn negative there.
        self._current_progress_remaining = max(1 - num_timesteps / max(total_timesteps, 1), 0.0)

    def add_episodes(self, episodes: Any) -> Self:
        """Add recorded episodes to replay. If any is faulty, none is added.

        :param episodes: Dicts of arrays, the path of a saved replay file, or a Minari dataset; see docs/offline.md
        :return: The agent
        """
        checked = read_episodes(episodes, self.replay_buffer, self._ranks.size)
        self._end_episodes()
        write_episodes(checked, self.replay_buffer)
        return self

    def save_replay_buffer(self, path: File) -> None:
        """Save the rows in replay. If that fails or is killed, an earlier file at ``path`` stays whole.

        :param path: A file, or its path; ``.pkl`` is added to one with no suffix, as in SB3
        """
        self.replay_buffer.save(self._ranks.own_file(path, "pkl"))

    def load_replay_buffer(self, path: File, truncate_last_traj: bool | None = None) -> None:
        """Replace replay by a saved one, from the same spaces and any number of envs.

        :param path: A file from ``save_replay_buffer``, or its path
        :param truncate_last_traj: End the saved episodes, because the envs will not continue them. ``None`` does so
            unless the file was saved at the very step that this agent is at
        """
        stamp = self.replay_buffer.stamp
        shard = self._ranks.own_file(path, "pkl")
        self.replay_buffer.load(shard if isinstance(shard, Path) and shard.exists() else path)
        if truncate_last_traj is None:
            truncate_last_traj = stamp is None or stamp != self.replay_buffer.stamp
        if truncate_last_traj or self.replay_buffer.stamp is None:  # no stamp: dealt out among other envs
            self._end_episodes()

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save all that training needs but replay. If that fails or is killed, an earlier file stays whole.

        :param path: A file, or its path; ``.zip`` is added to one with no suffix
        :param exclude: Attributes to leave out
        :param include: Attributes to save that are left out by default
        """
        if isinstance(path, str | os.PathLike):
            self._ranks.write_once(lambda: self._write(path, exclude, include))
        else:
            self._write(path, exclude, include)

    def _write(self, path: File, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
        stamp = self.replay_buffer.contents.stamp  # first, since this waits for a background learner
        if self.env is not None:
            self._saw_normalized = bool(Normalization(self.env).normalized_keys)
        self._progress = self._trainer.get_state() | {"replay_stamp": stamp}
        with uninterruptible(), replacing(path, "zip") as file:  # an exception inside torch.save can abort Python
            super().save(file, exclude, include)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Set the weights and the optimisers' state, as in SB3. If they do not fit, nothing changes.

        :param load_path_or_dict: A saved agent, or what ``get_parameters`` gave
        :param exact_match: Refuse parameters that leave something out
        :param device: Where a file is read to
        """
        source: Any = (
            load_path_or_dict if isinstance(load_path_or_dict, dict) else checked_agent_file(load_path_or_dict)
        )
        before: dict[str, Any] = copy.deepcopy(self.get_parameters())
        try:
            super().set_parameters(source, exact_match, device)
        except (RuntimeError, ValueError) as error:
            super().set_parameters(before)
            if isinstance(load_path_or_dict, dict):
                raise
            raise DreamerError(f"{load_path_or_dict} is for other networks or spaces: {str(error)[:500]}") from error

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | str | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load an agent, as in SB3.

        :param path: A file from ``save``, or its path
        :param env: An env, a VecEnv or an id to train on; ``None`` to only predict
        :param device: Where the agent runs
        :param custom_objects: Attributes to use in place of saved ones that cannot be unpickled
        :param print_system_info: Print the versions that saved the file, and the present ones
        :param force_reset: Reset the env before training. Otherwise it must be the live env of the saved agent
        :param kwargs: Settings to change: any but the networks' shape
        :return: The agent
        """
        refuse_unknown_arguments("argument", kwargs, _argument_names(cls, Dreamer))
        changes, device = Changes.read(kwargs), choose_device(device)
        vec_env = None if env is None else cls._wrap_env(env)
        file, attributes = checked_agent_file(path), changes.attributes
        with nullcontext() if force_reset else global_generators_kept():
            model = super().load(file, vec_env, device, custom_objects, print_system_info, force_reset, **attributes)
        model.set_random_seed(attributes.get("seed"))
        changes.check_networks(model.policy.architecture)
        if changes.replay:
            model.replay_buffer_kwargs = resolve_replay(changes.replay, model.replay_buffer_kwargs)
            model._setup_replay()
        return model

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_trainer", "_ranks"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "optimizers"], []


def _argument_names(*classes: type) -> list[str]:
    parameters = [parameter for cls in classes for parameter in inspect.signature(cls).parameters.values()]
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
