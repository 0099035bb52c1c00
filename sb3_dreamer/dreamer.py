"""Dreamer as an SB3 algorithm: its arguments and its lifecycle."""

import copy
import inspect
import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.masks import chosen_masking
from sb3_dreamer.collection.preprocessing import describe_preprocessing, rebuilt_env
from sb3_dreamer.collection.vec_env import as_vec_env, describe_task
from sb3_dreamer.config.architecture import Exploration, Representation
from sb3_dreamer.config.changes import Changes
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.config.resolve import needs_pixels, resolve, resolve_replay
from sb3_dreamer.config.settings import Precision, Settings, ValueConvention
from sb3_dreamer.config.user_code import USER_CODE, user_code_of, without_user_code
from sb3_dreamer.config.validation import checked_seed
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.errors import DreamerError, refuse_unknown_arguments
from sb3_dreamer.files.agent import checked_agent_file
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.files.migrations import AGENT_FORMAT
from sb3_dreamer.files.names import File
from sb3_dreamer.learning.trainer import Trainer
from sb3_dreamer.model_based import ModelBasedAlgorithm
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.runtime.devices import choose_device, existing_device
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.interruptions import uninterruptible
from sb3_dreamer.runtime.randomness import GLOBAL_GENERATORS, SeededWeights, global_generators_kept


class Dreamer(ModelBasedAlgorithm):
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
    :param action_masking: Take only the actions that the env's ``action_masks()`` allows; ``"auto"``: if it has one
    :param goal_relabeling: Also learn as if the goals achieved had been the desired ones, in an env that suits HER
    :param buffer_size: Most rows in replay
    :param replay_buffer_kwargs: ``online_queue``, ``store_latents``, and ``storage`` and ``folder`` for replay on disk
    :param learning_starts: Random steps before training, once in the agent's life
    :param pretraining_updates: Extra updates as soon as those steps are over
    :param batch_size: Sequences in a batch
    :param batch_length: Steps in a sequence
    :param promising_fraction: Share of a batch's sequences chosen for a high predicted reward; see docs/settings.md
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
    :param fit_first_rows: Also fit the reward and continue heads to each episode's first row, which follows no step
    :param gamma: Discount
    :param gae_lambda: Lambda of the returns
    :param horizon: Steps imagined
    :param formula_horizon: More of them, in pairs from half as many starts, while a formula for the reward suits that
    :param imagination_fraction: Share of the replayed states that imagination starts from
    :param value_convention: Whether a value includes the reward received on arrival; see docs/arguments.md
    :param actor_gradient: Through the world model, by REINFORCE, or ``"auto"``: REINFORCE for discrete actions only
    :param actor_objective: Which of a rollout's returns the gradient through the world model raises
    :param closed_loop_gradient: Let the first return's gradient pass through the actor too; see docs/settings.md
    :param advantage_lambda: Upper limit on ``gae_lambda`` in the advantages of discrete actions
    :param ent_coef: Weight of the actor's entropy
    :param saturation_coef: Weight of the actor's squared means or logits, before they are squashed
    :param memoryless_fraction: Share of the rollouts in which the actor has no memory, as in a predict with no state
    :param novelty_coef: Weight of a reward for new states, paid only while the env's rewards show no goal
    :param center_values: Have the critic predict the difference from the running mean return
    :param paired_critic_coef: Weight of the critic's loss on pairs of rollouts that part at their first action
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
    :param averaged_updates: The policy keeps a running mean of its weights over this many updates; 1 for the latest
    :param async_collection: Step the envs while updates run. With ``"real_time"``, acting never waits for them
    :param acting_device: Where that acting runs; by default, on ``device``
    :param acting_update_interval: Updates after which that acting is given new weights
    :param compile: Run updates and acting as compiled C++ on a CPU, and as CUDA graphs on a GPU; see docs/speed.md
    :param precision: Precision of the layers in an update. Weights, losses and acting stay float32
    :param stats_window_size: Episodes in the logged averages
    :param tensorboard_log: Folder for TensorBoard logs
    :param verbose: 0 for no output, 1 for the log on standard output
    :param seed: Seed for all random generators
    :param device: ``"auto"`` uses CUDA where there is one
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(PRESETS, DreamerPolicy)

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
        action_masking: bool | Literal["auto"] = "auto",
        goal_relabeling: bool | None = None,
        buffer_size: int | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        learning_starts: int | None = None,
        pretraining_updates: int | None = None,
        batch_size: int | None = None,
        batch_length: int | None = None,
        promising_fraction: float | None = None,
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
        fit_first_rows: bool | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        horizon: int | None = None,
        formula_horizon: int | None = None,
        imagination_fraction: float | None = None,
        value_convention: ValueConvention | None = None,
        actor_gradient: Literal["auto", "dynamics", "reinforce"] | None = None,
        actor_objective: Literal["all_returns", "first_return"] | None = None,
        closed_loop_gradient: bool | None = None,
        advantage_lambda: float | None = None,
        ent_coef: float | None = None,
        saturation_coef: float | None = None,
        memoryless_fraction: float | None = None,
        novelty_coef: float | None = None,
        center_values: bool | None = None,
        paired_critic_coef: float | None = None,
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
        averaged_updates: int | None = None,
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
        if isinstance(env, str) and needs_pixels(policy):
            env = make_env(env, pixels=True)
        vec_env = None if env is None else self._wrap_env(env)
        task = None if vec_env is None else describe_task(vec_env)
        arguments["action_masking"] = chosen_masking(action_masking, policy_kwargs, vec_env)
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
            seed=checked_seed(seed),
            support_multi_env=True,
            sde_support=False,
        )
        # Plain attributes are saved as JSON, so that retuning a preset never changes a saved agent.
        vars(self).update(resolved)
        self._format_version = AGENT_FORMAT
        self._ranks = Ranks.current()
        self._preprocessing = None if vec_env is None else describe_preprocessing(vec_env)
        self._saw_normalized = False  # for when the agent is loaded with no env
        self._progress: dict[str, Any] = {}  # filled in by save(), and emptied after load()
        self._logger = Logger(None, [])  # train() may be called before any learn()
        if acting_device is not None:
            existing_device("acting_device", acting_device)
        if _init_setup_model and vec_env is not None:
            self._setup_model()
            self._check_env(vec_env)
            if buffer_size is not None:  # a preset's size is a ceiling, of which learn() reserves what it can fill
                self.replay_buffer.streams.plan()

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        """Train in another env from now on, as in SB3. An id is built with the agent's own preprocessing.

        :param env: An env, a VecEnv or an id
        :param force_reset: Reset it before training
        """
        before = self._present_preprocessing()
        if isinstance(env, str):
            env = rebuilt_env(env, before, self._sees_normalized())
        super().set_env(env, force_reset)
        self._adopt_preprocessing(before)

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, monitor_wrapper)

    def _setup_model(self) -> None:
        progress, self._progress = self._progress, {}
        self.policy_kwargs |= {name: vars(self).pop(name) for name in USER_CODE if name in vars(self)}  # from a file
        if self._last_obs is not None and (len(progress["acting"][0]) != self.n_envs or not self._ranks.leads):
            self._last_obs = None
        self.seed = checked_seed(self.seed)
        seed = self._ranks.own_seed(self.seed, self.n_envs)
        if self._last_obs is None or self.env is None:  # seeding would change the next episodes of a live env
            with GLOBAL_GENERATORS:
                super().set_random_seed(seed)
        with SeededWeights(seed):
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

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators and the env as SB3 does, and Dreamer's own generators.

        :param seed: ``None`` changes nothing
        """
        if seed is not None:
            seed = self._ranks.own_seed(checked_seed(seed), self.n_envs)
            with GLOBAL_GENERATORS:
                super().set_random_seed(seed)
            self._trainer.randomness.seed(seed)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Choose an action. Pass the returned state to the next call: it is the agent's only memory.

        :param observation: One observation, or one for each env
        :param state: The state that the last call returned, or ``None`` to start afresh
        :param episode_start: True for each env whose episode begins with this observation
        :param deterministic: Take the mode of the latent and of the action
        :param action_masks: True for each legal action, as in sb3-contrib. Without them, a masked agent predicts them
        :return: The action, and the next state
        """
        policy, arguments = self.policy, (observation, state, episode_start, deterministic)
        if type(policy).predict is DreamerPolicy.predict:
            return policy.predict_with(self._trainer.acting_function, *arguments, action_masks)
        # The user's own may have SB3's signature.
        return policy.predict(*arguments) if action_masks is None else policy.predict(*arguments, action_masks)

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
        stamp = self._replay.contents.stamp  # first, since this waits for a background learner
        self._preprocessing = self._present_preprocessing()
        self._saw_normalized = self._sees_normalized()
        self._progress = self._trainer.get_state() | {"replay_stamp": stamp}
        saved = copy.copy(self)
        vars(saved).update(user_code_of(self.policy_kwargs), policy_kwargs=without_user_code(self.policy_kwargs))
        with uninterruptible(), replacing(path, "zip") as file:  # an exception inside torch.save can abort Python
            super(Dreamer, saved).save(file, exclude, include)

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
        :param env: An env, a VecEnv, or an id to build with the agent's own preprocessing; ``None`` to only predict
        :param device: Where the agent runs
        :param custom_objects: Attributes to use in place of saved ones that cannot be unpickled
        :param print_system_info: Print the versions that saved the file, and the present ones
        :param force_reset: Reset the env before training. Otherwise it must be the live env of the saved agent
        :param kwargs: Settings to change: any but the networks' shape. ``exploration``, ``action_masking`` and an
            auxiliary loss can be added or dropped
        :return: The agent
        """
        refuse_unknown_arguments("argument", kwargs, _argument_names(cls, Dreamer))
        changes, device = Changes.read(kwargs), choose_device(device)
        (file, saved), attributes = checked_agent_file(path), changes.attributes
        if isinstance(env, str):
            env = rebuilt_env(env, saved.get("_preprocessing"), saved.get("_saw_normalized", False))
        vec_env = None if env is None else cls._wrap_env(env)
        with nullcontext() if force_reset else global_generators_kept():
            model = super().load(file, vec_env, device, custom_objects, print_system_info, force_reset, **attributes)
            model._change_parts(*changes.other_parts(model.policy.architecture))
        model.set_random_seed(attributes.get("seed"))
        model._adopt_preprocessing(model._preprocessing)
        if changes.replay:
            model.replay_buffer_kwargs = resolve_replay(changes.replay, model.replay_buffer_kwargs)
            model._setup_replay()
        return model

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_trainer", "_ranks", "_applied_settings"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "optimizers"], []


def _argument_names(*classes: type) -> list[str]:
    parameters = [parameter for cls in classes for parameter in inspect.signature(cls).parameters.values()]
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
