"""A replay buffer of sequences."""

import io
import threading
import uuid
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.config.settings import ReplaySettings
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.names import File
from sb3_dreamer.maths.records import Batch
from sb3_dreamer.replay.files import describe_spaces, read_replay, write_replay
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.replay.placement import Placement
from sb3_dreamer.replay.samplers import Sampler, new_rows_first, uniform
from sb3_dreamer.replay.schema import ACHIEVED, DESIRED, FLAGS, LATENT, Schema, observation_columns, row_schema
from sb3_dreamer.replay.storage import Contents, Streams
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.observations import Entries, ObservationCodec
from sb3_dreamer.spaces.transfer import to_device

_SB3_ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"


class Windows(NamedTuple):
    """Where the sequences of a batch lie."""

    streams: np.ndarray  # (B,)
    rows: np.ndarray  # (T, B), row numbers


class SequenceReplayBuffer(ReplayBuffer):
    """One unbroken stream of rows for each env, sampled in windows that may span episodes.

    A row is the arrival at an observation, so an episode of n steps takes n + 1 rows. Memory grows with use.
    One thread may ``add`` while others ``sample``.

    :param buffer_size: Most rows kept, all envs together
    :param observation_space: Observation space
    :param action_space: Action space
    :param device: Where sampled batches go
    :param n_envs: Number of envs
    :param batch_length: Rows in a sampled sequence
    :param online_queue: Serve each stretch of new rows once before sampling uniformly
    :param latent_size: Numbers kept with each row for a sequence to start from; 0 to keep none
    :param storage: Where rows are kept. ``"auto"`` is memory if they fit, and else the disk, with a warning
    :param folder: Where on the disk; ``None`` for the system's temporary folder. Nothing is ever left in it
    :param pad_classes: As in the policy's ``policy_kwargs``
    :param extra_columns: Further columns, each with a default. A batch has them in ``extras``
    :param sampler: Chooses the windows of a batch, in place of what ``online_queue`` selects
    """

    streams: Streams
    stamp: str | None
    _queue_start: np.ndarray

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        *,
        batch_length: int = 64,
        online_queue: bool = False,
        latent_size: int = 0,
        storage: Literal["auto", "memory", "disk"] = "auto",
        folder: str | Path | None = None,
        pad_classes: bool = False,
        extra_columns: Schema | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        # The parents' constructors allocate everything up front, and refuse some of our spaces.
        self.buffer_size = buffer_size
        self.observation_space = observation_space
        self.action_space = action_space
        self.device = get_device(device)
        self.n_envs = n_envs
        self.sampler = sampler or (new_rows_first if online_queue else uniform)
        self._options = dict(
            online_queue=online_queue, latent_size=latent_size, pad_classes=pad_classes, extra_columns=extra_columns
        ) | ({"sampler": sampler} if sampler else {})
        self._latent_size, self._extras = latent_size, dict(extra_columns or {})
        self._observations = ObservationCodec(observation_space, pad_classes)
        self._actions = action_codec(action_space, pad_classes)
        self._columns = observation_columns(observation_space)
        checked = ReplaySettings(online_queue, bool(latent_size), storage, folder)  # type: ignore[arg-type]
        self._placement = Placement(checked.storage, checked.folder)
        self.rng = np.random.default_rng(torch.initial_seed())  # follows SB3's seeding, and draws nothing from it
        self._lock = threading.Lock()
        self.reset()
        self.batch_length = batch_length

    @property
    def batch_length(self) -> int:
        """Rows in a sampled sequence."""
        return self._batch_length

    @batch_length.setter
    def batch_length(self, length: int) -> None:
        window = length + bool(self._latent_size)  # a stored latent comes from the row before the sequence
        if self.streams.capacity < window:
            raise DreamerError(
                f"buffer_size={self.buffer_size} cannot hold one sequence of {window} rows for each of "
                f"{self.n_envs} env(s). Raise buffer_size to at least {window * self.n_envs}, or lower batch_length."
            )
        self._batch_length, self._window = length, window

    @property
    def pos(self) -> int:  # type: ignore[override]
        """The write position of the longest stream."""
        return self.streams.longest % self.streams.capacity

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether new rows have begun to evict old ones."""
        return self.streams.longest >= self.streams.capacity

    def size(self) -> int:
        """Count the rows held, all envs together."""
        return int((self.streams.written - self.streams.oldest).sum())

    def can_sample(self) -> bool:
        """Tell whether a full sequence exists."""
        return self.streams.longest >= self._window

    def require_sequence(self) -> None:
        """Raise unless a full sequence exists."""
        if not self.can_sample():
            raise DreamerError(
                f"Replay holds no sequence of {self._window} rows yet. Collect more steps, add recorded ones with "
                "add_episodes, or load a replay buffer."
            )

    def reset(self) -> None:
        """Drop all rows."""
        layout = row_schema(self.observation_space, self.action_space, self._latent_size) | self._extras
        streams = Streams(self.n_envs, self.buffer_size // self.n_envs, layout, self._placement)
        self.contents = Contents(streams, np.zeros(self.n_envs, np.int64), None)

    def reserve(self, steps: int) -> None:
        """Find room for ``steps`` more steps, all envs together, or raise with a ``buffer_size`` that would fit."""
        # Each episode takes one row more than it has steps. Should that come to more, room is sought again.
        self.streams.reserve(self.streams.longest + int(1.05 * steps / self.n_envs))

    @property
    def contents(self) -> Contents:
        """All that is saved. The stamp stays the same until the next step is added."""
        self.stamp = self.stamp or uuid.uuid4().hex
        return Contents(self.streams, self._queue_start, self.stamp)

    @contents.setter
    def contents(self, contents: Contents) -> None:
        self.streams, self._queue_start, self.stamp = contents
        self._mid_episode = self.streams.written > 0
        started = np.flatnonzero(self._mid_episode)
        self._mid_episode[started] = ~self.streams.read("is_last", started, self.streams.written[started] - 1)

    def save(self, path: File) -> None:
        """Write the rows held."""
        write_replay(path, self.contents, describe_spaces(self.observation_space, self.action_space))

    def load(self, path: File) -> None:
        """Replace the rows held. The buffer grows if the file holds more than it does."""
        self.contents = read_replay(path, self.streams, describe_spaces(self.observation_space, self.action_space))

    def __getattr__(self, name: str) -> Any:
        advice = (
            " Dreamer's replay holds sequences, not SB3's arrays of transitions. Use replay_buffer.sample(n), or read "
            "all rows with numpy.load from a file of model.save_replay_buffer()."
        )
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{advice * (name in _SB3_ARRAYS)}")

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the file format, so that it has no unused rows and names no private class.
        self.save(file := io.BytesIO())
        public = ("buffer_size", "observation_space", "action_space", "n_envs", "batch_length")
        arguments = {name: getattr(self, name) for name in public} | vars(self._placement)
        arguments |= {"device": str(self.device), **self._options}
        return {"arguments": arguments, "file": file.getvalue(), "rng": self.rng}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SequenceReplayBuffer.__init__(self, **state["arguments"])
        self.load(io.BytesIO(state["file"]))
        self.rng = state["rng"]

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        latent: np.ndarray | None = None,
        **extras: np.ndarray,
    ) -> None:
        """Store one step of every env, given as to SB3's buffers.

        :param obs: Observations before the step; stored only where they begin an episode
        :param next_obs: Observations after it: the final one where an episode ended
        :param action: Actions, scaled to [-1, 1] if continuous
        :param reward: Rewards
        :param done: Whether each episode ended
        :param infos: ``"TimeLimit.truncated"`` marks an ending that is not terminal
        :param latent: The agent's state at ``obs``, (n_envs, latent_size)
        :param extras: Values of the extra columns at ``obs``, each (n_envs, ...)
        """
        if latent is not None and self._latent_size:
            extras[LATENT] = latent
        is_last = np.array(done, bool).reshape(self.n_envs)
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        arrival = self._observation_columns(next_obs) | {
            "action": np.asarray(action).reshape(self.n_envs, *self._actions.space.shape),
            "reward": np.asarray(reward).reshape(self.n_envs),
            "is_last": is_last,
            "is_terminal": is_last & ~truncated,
        }
        with self._lock:
            streams, everyone, self.stamp = self.streams, np.arange(self.n_envs), None
            streams.claim(streams.longest + 2)  # a full disk must not leave half a step
            if not self._mid_episode.all():
                starting = np.flatnonzero(~self._mid_episode)
                first = {name: values[starting] for name, values in self._observation_columns(obs).items()}
                streams.append(starting, {**first, "is_first": True})
            for name, values in extras.items():
                streams.write(name, everyone, streams.written - 1, values)
            streams.append(everyone, arrival)
            self._mid_episode = ~is_last

    def add_to_latest_rewards(self, bonus: np.ndarray) -> None:
        """Add ``bonus`` (n_envs,) to the rewards of the step that was stored last."""
        latest = Windows(np.arange(self.n_envs), self.streams.written[None] - 1)
        self.write_back("reward", latest, self.streams.read("reward", *latest) + bonus)

    def end_episodes(self) -> None:
        """Mark the episodes under way as ended but not terminal, because the next step will not continue them."""
        cut = np.flatnonzero(self._mid_episode)
        self.streams.write("is_last", cut, self.streams.written[cut] - 1, True)
        self._mid_episode[:], self.stamp = False, None

    def sample(self, batch_size: int, env: VecEnv | None = None) -> Batch:  # type: ignore[override]
        """Sample sequences, time first: each field of the batch is (batch_length, batch_size, ...).

        :param batch_size: Number of sequences
        :param env: The agent's env. If it has a ``VecNormalize``, that is applied to the batch
        """
        with self._lock:
            return self.read(self.choose(batch_size), Normalization(env))

    def first_new_rows(self) -> np.ndarray:
        """Give the row (n_envs,) of each stream that the online queue will serve next."""
        return self._queue_start.copy()

    def choose(self, batch_size: int, sampler: Sampler | None = None) -> Windows:
        """Have the buffer's sampler, or the one given, pick the windows of a batch."""
        self.require_sequence()
        contents = Contents(self.streams, self._queue_start, self.stamp)
        streams, starts = (sampler or self.sampler)(contents, self._window, batch_size, self.rng)
        return Windows(streams, starts + np.arange(self._window - self.batch_length, self._window)[:, None])

    def read(self, windows: Windows, normalization: Normalization | None = None) -> Batch:
        """Gather the rows of ``windows`` as tensors."""
        return self.as_batch(self.read_rows(windows), normalization or Normalization(None))

    def read_rows(self, windows: Windows, with_latents: bool = True) -> dict[str, np.ndarray]:
        """Copy each column (T, B, ...) out, but of the latents only those (B, ...) that come before the windows."""
        streams = self.streams
        for name in self._columns.values():
            streams.prefetch(name, windows.streams, windows.rows[0], len(windows.rows))
        rows = streams.read_all(*windows, (name for name in streams.layout if name != LATENT))
        if self._latent_size and with_latents:
            rows[LATENT] = streams.read(LATENT, windows.streams, windows.rows[0] - 1)
        return rows

    def as_batch(self, rows: dict[str, np.ndarray], normalization: Normalization) -> Batch:
        """Turn what :meth:`read_rows` gave into tensors."""
        device = self.device
        entries = normalization.apply({key: rows[name] for key, name in self._columns.items()})
        flags = {name: to_device(rows[name], device) for name in FLAGS}
        return Batch(
            observation=self._observations.to_tensors(entries, device),
            # No action leads to a first row, but a stored discrete 0 would be read as one.
            action=self._actions.to_model(rows["action"], device) * to_device(~rows["is_first"][..., None], device),
            reward=to_device(normalization.apply_to_reward(rows["reward"]), device),
            context=to_device(rows[LATENT], device) if LATENT in rows else None,
            extras={name: to_device(rows[name], device) for name in self._extras},
            **flags,
        )

    def locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the streams and the rows of ``places``, which count all rows held from 0 to :meth:`size`."""
        ends = (self.streams.written - self.streams.oldest).cumsum()
        streams = np.searchsorted(ends, places, side="right")
        return streams, self.streams.written[streams] + places - ends[streams]

    def read_numbers(self, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Give all but the images of some rows' observations, in the env's own units, (*rows.shape, number_count)."""
        return self._observations.numbers(self._entries(streams, rows, self._observations.number_keys), rows.shape)

    def read_vectors(
        self, streams: np.ndarray, rows: np.ndarray, normalization: Normalization, mixes_goals: bool = False
    ) -> np.ndarray:
        """Give the continuous entries (n, vector_size) of some rows.

        :param mixes_goals: Fill both goals' entries alike, with values of either, as hindsight will
        """
        entries = self._entries(streams, rows, {*self._observations.vector_keys, *normalization.normalized_keys})
        if mixes_goals and {ACHIEVED, DESIRED} <= entries.keys():
            entries[DESIRED][::2] = entries[ACHIEVED][::2]
            entries[ACHIEVED] = entries[DESIRED]
        return self._observations.vector(normalization.apply(entries))

    def write_back(self, name: str, windows: Windows, values: np.ndarray) -> None:
        """Replace an editable column of ``windows`` by ``values`` (T, B, ...), but not in rows evicted since."""
        assert self.streams.layout[name].editable, f"checkpoints would miss changes to {name}"
        streams, rows = windows
        # A float16 overflow costs one update. Stored, it would spoil every later one that reads it.
        is_held, is_finite = rows >= self.streams.oldest[streams], np.isfinite(values)
        if not (is_held.all() and is_finite.all()):
            fit = is_held & is_finite.reshape(*rows.shape, -1).all(-1)
            streams, rows, values = np.broadcast_to(streams, fit.shape)[fit], rows[fit], values[fit]
        self.streams.write(name, streams, rows, values)

    def refresh_latents(self, windows: Windows, latents: torch.Tensor) -> None:
        """Write back ``latents`` (T, B, latent_size), if any are kept."""
        if self._latent_size:
            self.write_back(LATENT, windows, latents.cpu().numpy())

    def _entries(self, streams: np.ndarray, rows: np.ndarray, keys: Iterable[Hashable]) -> Entries:
        return {key: self.streams.read(self._columns[key], streams, rows) for key in keys}

    def _observation_columns(self, observation: Any) -> dict[str, np.ndarray]:
        return {
            self._columns[key]: np.asarray(values).reshape(self.n_envs, *self._observations.entries[key].shape)
            for key, values in self._observations.split(observation).items()
        }
