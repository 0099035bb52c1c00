"""Real episodes that are played outside training, kept as replay would keep them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dreamer.collection.masks import env_masks, offers_masks
from sb3_dreamer.dream.replayed import Episode
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.composite import flattened
from sb3_dreamer.spaces.observations import Entries

_NUMBERS_PER_EPISODE, _STEP_LIMITS = 2**24, (1000, 10_000)


class EpisodeRecorder:
    """Keeps what an agent plays, in the env's own units. Pass it to SB3's ``evaluate_policy`` as the ``callback``.

    :param most_steps: Steps to keep of each episode; ``None`` for 10,000, or as few as 1,000 of large observations
    """

    def __init__(self, policy: DreamerPolicy, most_steps: int | None = None) -> None:
        self._codec, self._action_space = policy.observations, policy.action_space
        size = sum(math.prod(space.shape) for space in self._codec.entries.values())
        self.most_steps = most_steps or int(np.clip(_NUMBERS_PER_EPISODE // size, *_STEP_LIMITS))
        self._episodes: list[Episode] = []
        self._observations: dict[int, list[Entries]] = defaultdict(list)  # of each env's present episode
        self._steps: dict[int, list[tuple[Any, float]]] = defaultdict(list)

    def __call__(self, local: dict[str, Any], _: dict[str, Any]) -> None:
        """Keep the step that ``evaluate_policy`` has just taken."""
        names = "env", "i", "observations", "actions", "new_observations", "rewards", "dones", "infos"
        self.add(*(local[name] for name in names))

    def add(
        self, env: VecEnv, index: int, before: Any, actions: Any, after: Any, rewards: Any, dones: Any, infos: Any
    ) -> None:
        """Keep one env's part of the step that ``env`` has just taken from the observations ``before``."""
        normalization, observations, steps = Normalization(env), self._observations[index], self._steps[index]

        def raw(observation: Any, row: int) -> Entries:
            entries = {key: values[row] for key, values in self._codec.as_batch(observation)[0].items()}
            return {key: np.array(values) for key, values in normalization.undo(entries).items()}

        is_kept = len(steps) < self.most_steps
        if not observations:
            observations.append(raw(before, index))
        if is_kept:
            observations.append(raw(infos[index]["terminal_observation"], 0) if dones[index] else raw(after, index))
            action = flattened("action", actions[index], self._action_space).copy()
            steps.append((action, normalization.latest_raw_reward(rewards)[index]))
        if dones[index]:
            self._finish(index, is_kept and not infos[index].get("TimeLimit.truncated"))

    def take(self) -> list[Episode]:
        """Hand over the episodes so far, with the unfinished ones as if they had run out of time, and start afresh."""
        for index in list(self._steps):
            self._finish(index, terminated=False)
        episodes, self._episodes = self._episodes, []
        return episodes

    def _finish(self, index: int, terminated: bool) -> None:
        rows, (actions, rewards) = self._observations.pop(index), zip(*self._steps.pop(index), strict=True)
        observations = {key: np.stack([row[key] for row in rows]) for key in self._codec.entries}
        self._episodes.append(Episode(observations, np.stack(actions), np.array(rewards), terminated))


def play_episodes(
    policy: DreamerPolicy, env: VecEnv, own_env: VecEnv, count: int, deterministic: bool, most_steps: int | None = None
) -> list[Episode]:
    """Play ``count`` episodes in ``env``, leaving each after :class:`EpisodeRecorder`'s ``most_steps``.

    :param own_env: The env whose ``VecNormalize`` the agent has learnt under, if it has one
    """
    recorder, codec = EpisodeRecorder(policy, most_steps), policy.observations
    given, own = Normalization(env), Normalization(own_env)
    is_masked = policy.mask_head is not None and offers_masks(env)
    episodes: list[Episode] = []
    while len(episodes) < count:
        # Each env plays one episode in a round, so that short episodes are not favoured.
        playing, state = np.arange(env.num_envs)[: count - len(episodes)], None
        with _statistics_held(env), given.unclipped():
            before = env.reset()
        for step in range(recorder.most_steps):
            seen = codec.join(own.apply(given.undo(codec.split(before))))
            masks = [env_masks(policy, env)] if is_masked else []  # a user's own predict may not take any
            actions, state = policy.predict(seen, state, np.array([step == 0]), deterministic, *masks)
            with _statistics_held(env), given.unclipped():
                after, rewards, dones, infos = env.step(actions)
            for index in playing.tolist():
                recorder.add(env, index, before, actions, after, rewards, dones, infos)
            before, playing = after, playing[~dones[playing]]
            if not len(playing):
                break
        episodes += recorder.take()
    return episodes


@contextmanager
def _statistics_held(env: VecEnv) -> Iterator[None]:
    if (wrapper := unwrap_vec_normalize(env)) is None:
        yield
        return
    was_training, wrapper.training = wrapper.training, False
    try:
        yield
    finally:
        wrapper.training = was_training
