"""The policy: it owns the networks and predicts actions."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn

from sb3_dreamer.config.resolve import resolve_architecture
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.files.migrations import upgraded_policy
from sb3_dreamer.files.names import kind_of, path_to_read, refuse_other_kind
from sb3_dreamer.maths.records import Observation, State
from sb3_dreamer.models.action_search import ActionSearch
from sb3_dreamer.models.actor_critic import ActorCritic
from sb3_dreamer.models.mask_head import MaskHead, legality_of
from sb3_dreamer.models.plan2explore import Plan2Explore
from sb3_dreamer.models.user_modules import ExtractorEncoder
from sb3_dreamer.models.world_model import WorldModel
from sb3_dreamer.spaces.actions import BoxActions, CompositeActions, action_codec
from sb3_dreamer.spaces.composite import nested, one_for_each_env
from sb3_dreamer.spaces.masks import MASKS, checked_masks
from sb3_dreamer.spaces.observations import Entries, ObservationCodec
from sb3_dreamer.spaces.transfer import float32_by_default, to_device


class ActingState(NamedTuple):
    """What an acting agent carries from one step to the next."""

    state: State  # (B, ...)
    action: Tensor  # (B, A), taken in that state


@dataclass
class _Calls:
    """Counts of ``predict``, which never decide an action. A module's own attributes are slow to set."""

    total: int = 0
    stateless_in_a_row: int = 0


ActingFunction = Callable[..., ActingState]

_STATELESS_CALLS_TO_WARN = 10
_MEMORY_MATTERS = 0.04  # of ``memory_use``


class DreamerPolicy(BasePolicy):
    """The world model, the actor and the critic.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Unused, since the algorithm owns the optimiser; SB3 passes it to every policy
    :param architecture: The ``policy_kwargs`` of docs/arguments.md. Those left out come from the general recipe.
    """

    no_effort: Tensor  # (A,), the continuous action that is nearest to 0 in the env's units

    @float32_by_default
    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        **architecture: Any,
    ) -> None:
        super().__init__(observation_space, action_space, squash_output=isinstance(action_space, spaces.Box))
        self.architecture = resolve_architecture(architecture)
        self.observations = ObservationCodec(observation_space, self.architecture.pad_classes)
        self.actions = action_codec(action_space, self.architecture.pad_classes)
        self.world_model = WorldModel(self.architecture, self.observations, self.actions.size)
        self.actor_critic = ActorCritic(self.architecture, self.actions, self.world_model.rssm)
        if isinstance(self.actions, BoxActions):
            zero = self.actions.clipped(self.actions.from_env(np.zeros(self.actions.space.shape)))
            self.register_buffer("no_effort", torch.as_tensor(zero).flatten(), persistent=False)
        self._calls = _Calls()
        self._state_sizes = self.world_model.rssm.recurrent_size, self.world_model.rssm.latent.size, self.actions.size
        self.explorer = None
        if self.architecture.exploration == "plan2explore":
            self.explorer = Plan2Explore(self.architecture, self.actions, self.world_model.rssm)
        self.mask_head = None
        if self.architecture.action_masking:
            if not (flags := int(self.actions.classes.sum())):
                raise DreamerError(f"action_masking needs discrete actions, not {action_space}. Leave it out.")
            self.mask_head = MaskHead(self.architecture, self.world_model.rssm.feature_size, flags)
        self.auxiliary_loss = None
        if (loss_class := self.architecture.auxiliary_loss_class) is not None:
            sizes = self.world_model.rssm.feature_size, self.actions.size
            self.auxiliary_loss = loss_class(*sizes, **self.architecture.auxiliary_loss_kwargs or {})
        self.action_search = None
        box = self.actions.box if isinstance(self.actions, CompositeActions) else self.actions
        if self.architecture.actor_search and isinstance(box, BoxActions):
            self.action_search = ActionSearch(self.architecture, self.world_model.rssm, box.size)
        self.train()

    @property
    def user_modules(self) -> list[nn.Module]:
        """The networks that the user's classes made."""
        encoder = self.world_model.encoder
        found = encoder.extractor if isinstance(encoder, ExtractorEncoder) else None, self.auxiliary_loss
        return [module for module in found if module is not None]

    def train(self, mode: bool = True) -> Self:
        """Set the mode, as in PyTorch. The user's networks are in training mode only within an update."""
        super().train(mode)
        for module in self.user_modules:
            module.eval()
        return self

    @property
    def device(self) -> torch.device:
        """Where the networks are. SB3's way walks the modules, which is slow beside one action."""
        return self.actor_critic.return_range.device

    @property
    def predictions(self) -> int:
        """How often :meth:`predict` has been called."""
        return self._calls.total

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
        :param episode_start: True for each env whose episode begins with this observation; ``None`` for none
        :param deterministic: Take the mode of the latent and of the action, so that the result repeats exactly
        :param action_masks: True for each legal action, as in sb3-contrib. Without them, a masked agent predicts them
        :return: The action, and the next state: arrays with one row for each env
        """
        return self.predict_with(None, observation, state, episode_start, deterministic, action_masks)

    @float32_by_default
    def predict_with(
        self,
        act: ActingFunction | None,
        observation: Any,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        masks: Any,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Do :meth:`predict`, with a faster form of :meth:`act` if one is given."""
        if self.training:
            self.set_training_mode(False)
        entries, is_batch = self.observations.as_batch(observation)
        count = len(next(iter(entries.values())))
        is_first = np.array(False if episode_start is None else episode_start, bool).reshape(-1)
        if len(is_first) not in (1, count):
            raise DreamerError(f"episode_start has {len(is_first)} values. Give one for each of {count} observations.")
        masks = None if masks is None else checked_masks(MASKS, masks, self.actions.classes, count)
        self._count_call(state is None and not is_first.all())
        latent_noise, action_noise = (None, None) if deterministic else self.draw_noise(count, None)
        is_first = is_first if len(is_first) == count else is_first.repeat(count)
        memory = self.step(
            entries, self.memory_from_arrays(state, count), is_first, latent_noise, action_noise, act=act, masks=masks
        )
        action, space = self.actions.to_env(self.actions.to_stored(memory.action)), self.action_space
        return one_for_each_env(action, space) if is_batch else nested(action.squeeze(0), space), self.memory_to_arrays(
            memory
        )

    def _count_call(self, is_stateless: bool) -> None:
        calls = self._calls
        calls.total += 1
        if calls.stateless_in_a_row < _STATELESS_CALLS_TO_WARN:  # once reached, it stays
            calls.stateless_in_a_row = calls.stateless_in_a_row + 1 if is_stateless else 0
            if calls.stateless_in_a_row == _STATELESS_CALLS_TO_WARN and self.actor_critic.memory_use > _MEMORY_MATTERS:
                warnings.warn(
                    "This agent acts on what it remembers, but predict() is being called without its state, so every "
                    "step is its first. Write: action, state = model.predict(observation, state, episode_start).",
                    stacklevel=5,
                )

    def draw_noise(self, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Draw the noise of the latent and of the action, for one step of ``count`` envs."""
        latent, distribution, device = self.world_model.rssm.latent, self.actor_critic.distribution, self.device
        return latent.noise((count,), device, generator), distribution.noise((count,), device, generator)

    @float32_by_default
    def empty_memory(self, count: int) -> ActingState:
        """Make the memory of ``count`` agents that have seen nothing."""
        device = self.device
        return ActingState(
            self.world_model.rssm.initial(count, device), torch.zeros(count, self.actions.size, device=device)
        )

    @torch.no_grad()
    def step(
        self,
        entries: Entries,
        memory: ActingState,
        is_first: np.ndarray,
        latent_noise: Tensor | None,
        action_noise: Tensor | None,
        explores: bool = False,
        act: ActingFunction | None = None,
        masks: np.ndarray | None = None,
    ) -> ActingState:
        """Take in one observation for each env, and choose the next action. With no noise, take the modes."""
        device = memory.action.device
        observation = self.observations.to_tensors(entries, device)
        first, legal = to_device(is_first, device), None if masks is None else to_device(masks, device)
        return (act or self.act)(memory, observation, first, latent_noise, action_noise, explores, legal)

    def act(
        self,
        memory: ActingState,
        observation: Observation,
        is_first: Tensor,
        latent_noise: Tensor | None,
        action_noise: Tensor | None,
        explores: bool = False,
        masks: Tensor | None = None,
    ) -> ActingState:
        """Do the part of :meth:`step` that is a function of tensors."""
        state = self.world_model.observe(*memory, observation, is_first, latent_noise)
        behavior = self.explorer.actor_critic if self.explorer is not None and explores else self.actor_critic
        features, legality = state.features, None if masks is None else legality_of(masks)
        if legality is None and self.mask_head is not None:
            legality = self.mask_head.legality(features, None)
        action = behavior.act(features, action_noise, legality)[0]
        return ActingState(state, self.best_known(action) if action_noise is None else action)

    def best_known(self, mode: Tensor) -> Tensor:
        """Give the actor's ``mode`` (B, A), or no effort while that is the best known and the actor seeks a goal."""
        rewards = self.world_model.preprocessor.rewards
        if rewards is None or not rewards.watches_effort or not isinstance(self.actions, BoxActions):
            return mode
        return self.no_effort.where(rewards.only_effort, mode)

    def acting_weights(self) -> list[Tensor]:
        """List the parameters and buffers that acting reads."""
        modules: list[nn.Module] = [
            self.world_model.preprocessor,
            self.world_model.encoder,
            self.world_model.rssm,
            self.actor_critic.actor,
        ]
        if self.explorer is not None:
            modules.append(self.explorer.actor_critic.actor)
        modules += [head for head in (self.mask_head, self.action_search) if head is not None]
        return [weight for module in modules for weight in (*module.parameters(), *module.buffers())]

    @staticmethod
    def memory_to_arrays(memory: ActingState) -> tuple[np.ndarray, ...]:
        """Give a memory the form that SB3 passes around as ``state``."""
        return tuple(part.cpu().numpy() for part in (*memory.state, memory.action))

    def memory_from_arrays(self, state: tuple[np.ndarray, ...] | None, count: int) -> ActingState:
        """Undo :meth:`memory_to_arrays` for ``count`` envs."""
        if state is None:
            return self.empty_memory(count)
        device, parts = self.device, [np.array(part, np.float32) for part in state]
        expected = [(count, size) for size in self._state_sizes]
        if (shapes := [part.shape for part in parts]) != expected:
            raise DreamerError(
                f"The state holds shapes {shapes}, but {count} observations need {expected}. "
                "Pass what the last predict() returned for the same envs, or None."
            )
        recurrent, stochastic, action = [to_device(part, device) for part in parts]
        return ActingState(State(recurrent, stochastic), action)

    def save(self, path: str) -> None:
        """Save the policy alone, as in SB3. If that fails or is killed, an earlier file at ``path`` stays whole."""
        is_taken = isinstance(path, str | os.PathLike) and kind_of(path)  # SB3 adds no suffix to a free name
        with replacing(path, "pth" if is_taken else "") as file:
            super().save(file)

    @classmethod
    def load(cls, path: str, device: torch.device | str = "auto") -> Self:
        """Load a policy that :meth:`save` wrote, as in SB3."""
        file: Any = path
        if isinstance(path, str | os.PathLike):
            refuse_other_kind(path, file := path_to_read(path, "pth"), "pth")
        saved = upgraded_policy(torch.load(file, map_location="cpu", weights_only=False))
        policy = cls(**saved["data"])
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        raise DreamerError("Dreamer is recurrent, and this call has no place for its state. Use predict().")

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return dict(observation_space=self.observation_space, action_space=self.action_space, **vars(self.architecture))
