"""What an agent has learnt and seen, its networks and its replay: reading them, and taking them from elsewhere."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.save_util import json_to_data, load_from_zip_file

from sb3_dreamer.collection.preprocessing import (
    Preprocessing,
    describe_preprocessing,
    describe_vec_normalize,
    warn_of_other_preprocessing,
)
from sb3_dreamer.collection.vec_env import transposed_keys
from sb3_dreamer.config.changes import NOT_OF_THE_WORLD_MODEL, refuse_other_networks
from sb3_dreamer.dream.rollouts import Dream, Imagination
from sb3_dreamer.dream.units import with_channels_last
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.agent import checked_agent_file
from sb3_dreamer.files.names import File
from sb3_dreamer.learning.algorithm import SequenceAlgorithm
from sb3_dreamer.replay.files import describe_spaces
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.replay.recorded.datasets import read_episodes, write_episodes
from sb3_dreamer.replay.rewards import relabel
from sb3_dreamer.spaces.observations import Entries

_JUDGED_AFRESH = ".effort_verdict", ".deadline.", ".formula."  # parts of the names of buffers


class ModelBasedAlgorithm(SequenceAlgorithm):
    """Looks into the world model, and exchanges weights and episodes with files and with other tasks."""

    _preprocessing: Preprocessing | None
    _saw_normalized: bool
    _progress: dict[str, Any]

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

    def add_episodes(self, episodes: Any) -> Self:
        """Add recorded episodes to replay. If any is faulty, none is added.

        :param episodes: Dicts of arrays, the path of a saved replay file, or a Minari dataset; see docs/offline.md
        :return: The agent
        """
        checked = read_episodes(episodes, self._replay, self._ranks.size)
        self._end_episodes()
        write_episodes(checked, self.replay_buffer)
        return self

    def save_replay_buffer(self, path: File) -> None:
        """Save the rows in replay. If that fails or is killed, an earlier file at ``path`` stays whole.

        :param path: A file, or its path; ``.pkl`` is added to one with no suffix, as in SB3
        """
        self._replay.save(self._ranks.own_file(path, "pkl"))

    def load_replay_buffer(self, path: File, truncate_last_traj: bool | None = None) -> None:
        """Replace replay by a saved one, from the same spaces and any number of envs.

        :param path: A file from ``save_replay_buffer``, or its path
        :param truncate_last_traj: End the saved episodes, because the envs will not continue them. ``None`` does so
            unless the file was saved at the very step that this agent is at
        """
        stamp = self._replay.stamp
        shard = self._ranks.own_file(path, "pkl")
        self.replay_buffer.load(shard if isinstance(shard, Path) and shard.exists() else path)
        if truncate_last_traj is None:
            truncate_last_traj = stamp is None or stamp != self.replay_buffer.stamp
        if truncate_last_traj or self.replay_buffer.stamp is None:  # no stamp: dealt out among other envs
            self._end_episodes()

    def relabel_rewards(self, function: Callable[[Any, Any, Any], Any]) -> Self:
        """Give every step in replay the reward of another task. If the function fails, none is changed.

        :param function: Maps batches of observations, actions and next observations, in the env's own units, to one
            reward for each step
        :return: The agent
        """
        if not callable(function):
            raise DreamerError(
                f"relabel_rewards takes a function of (observation, action, next_observation), not {function!r:.80}."
            )
        codec, transposed = self.policy.observations, transposed_keys(self.observation_space, self.env)

        def as_in_env(entries: Entries) -> Any:
            return codec.join(with_channels_last(entries, transposed))

        relabel(self._replay, lambda before, actions, after: function(as_in_env(before), actions, as_in_env(after)))
        self._expect_other_rewards()
        return self

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Set the weights and the optimisers' state, as in SB3. If they do not fit, nothing changes.

        :param load_path_or_dict: A saved agent, or what ``get_parameters`` gave
        :param exact_match: Refuse parameters that leave something out
        :param device: Where a file is read to
        """
        source: Any = load_path_or_dict
        if not isinstance(source, dict):
            source, saved = checked_agent_file(source)
            if exact_match:
                refuse_other_networks(load_path_or_dict, saved["policy_kwargs"], self.policy.architecture)
        before: dict[str, Any] = copy.deepcopy(self.get_parameters())
        try:
            super().set_parameters(source, exact_match, device)
        except (RuntimeError, ValueError) as error:
            super().set_parameters(before)
            if isinstance(load_path_or_dict, dict):
                raise
            raise DreamerError(
                f"{load_path_or_dict} is for other networks or spaces. Nothing was changed. Open it with Dreamer.load, "
                f"which builds the saved networks. ({str(error)[:500]})"
            ) from error

    def load_world_model(self, path: File) -> Self:
        """Take the world model of a saved agent, and keep this one's actor and critic. On failure, nothing changes.

        :param path: A file from ``save``, or its path. That agent must have the same spaces and world model settings
        :return: The agent
        """
        policy, (file, saved) = self.policy, checked_agent_file(path)
        spaces = json_to_data(json.dumps({name: saved[name] for name in ("observation_space", "action_space")}))
        if describe_spaces(**spaces) != describe_spaces(self.observation_space, self.action_space):
            raise DreamerError(
                f"{path} observes {spaces['observation_space']} and acts in {spaces['action_space']}, but this agent "
                f"has {self.observation_space} and {self.action_space}. A world model serves only its own spaces."
            )
        refuse_other_networks(path, saved["policy_kwargs"], policy.architecture, NOT_OF_THE_WORLD_MODEL)
        theirs: Any = load_from_zip_file(file, load_data=False, device=self.device)[1]["policy"]
        has_masks = policy.mask_head is not None and saved["policy_kwargs"]["action_masking"]
        prefixes = ("world_model.", "mask_head.") if has_masks else ("world_model.",)
        given, own = (
            {
                (name, weight.shape)
                for name, weight in state.items()
                if name.startswith(prefixes) and not any(part in name for part in _JUDGED_AFRESH)
            }
            for state in (theirs, policy.state_dict())
        )
        if given != own:
            raise DreamerError(
                f"{path} differs from this agent in {min(given ^ own)[0]}. Nothing was changed. Give both the same "
                "policy_kwargs, features extractor included."
            )
        policy.load_state_dict({name: theirs[name] for name, _ in own}, strict=False)
        self._expect_other_rewards()
        if saved.get("_preprocessing") and (present := self._present_preprocessing()):
            warn_of_other_preprocessing(saved["_preprocessing"], present)
        return self

    def _change_parts(self, parts: list[str], policy_kwargs: dict[str, Any]) -> None:
        """Build the policy again with other optional ``parts``, and keep all that the rest has learnt."""
        if parts:
            # The optimisers of the explorer are its "ensemble", "explorer_actor" and "explorer_critic".
            anew = (*parts, *["ensemble"] * ("explorer" in parts))
            kept: Any = {
                owner: {name: value for name, value in state.items() if not name.startswith(anew)}
                for owner, state in self.get_parameters().items()
            }
            self._progress = self._trainer.get_state() | {"replay_stamp": self._replay.stamp}
            self.policy_kwargs |= policy_kwargs
            self._setup_model()
            self.set_parameters(kept, exact_match=False)

    def _expect_other_rewards(self) -> None:
        """Let the reward's statistics follow replay, however few rows that has, and judge its heads afresh."""
        if (rewards := self.policy.world_model.preprocessor.rewards) is not None:
            rewards.rows_seen.zero_()
            rewards.effort_verdict.zero_()
        if (plain_heads := self.policy.world_model.plain_heads) is not None:
            plain_heads.reward_blend.evidence.zero_()
        if (formula := self.policy.world_model.formula) is not None:
            formula.forget()

    def _adopt_preprocessing(self, before: Preprocessing | None) -> None:
        if self.env is not None:
            self._preprocessing = describe_preprocessing(self.env)
            warn_of_other_preprocessing(before or self._preprocessing, self._preprocessing)

    def _present_preprocessing(self) -> Preprocessing | None:
        """Only ``VecNormalize`` changes, and the env's workers may be gone by now, so they are not asked again."""
        if self.env is None or self._preprocessing is None:
            return self._preprocessing
        return {**self._preprocessing, "vec_normalize": describe_vec_normalize(self.env)}

    def _sees_normalized(self) -> bool:
        return self._saw_normalized if self.env is None else bool(Normalization(self.env).normalized_keys)
