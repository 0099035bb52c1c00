"""Where recorded episodes come from: dicts of arrays, a replay file, or a local Minari dataset."""

import dataclasses
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.files import describe_spaces, read_replay
from sb3_dreamer.replay.recorded.episodes import KEYS, Episode, checked_episode, episode_rows, is_flat, split_flat
from sb3_dreamer.replay.schema import observation_columns
from sb3_dreamer.replay.storage import Streams
from sb3_dreamer.spaces.images import is_image, shape_before_transposing
from sb3_dreamer.spaces.masks import MASKS
from sb3_dreamer.spaces.observations import subspaces


def episodes_in(source: Any, buffer: SequenceReplayBuffer) -> Iterator[Episode]:
    """Walk the episodes of any source, as checked rows that suit ``buffer``."""
    if isinstance(source, str | os.PathLike) and not any(os.path.isfile(f"{source}{end}") for end in ("", ".pkl")):
        if not (isinstance(source, str) and re.fullmatch(r"\w[\w/-]*-v\d+", source)):
            raise DreamerError(
                f"There is no file {str(source)!r}. Name one from save_replay_buffer, or the id of a local Minari "
                "dataset, such as 'pendulum/random-v0'."
            )
        source = _local_dataset(source)
    if isinstance(source, str | os.PathLike | io.BufferedIOBase):
        return _from_replay_file(source, buffer)
    if hasattr(source, "iterate_episodes"):
        _refuse_other_spaces(source, buffer)
        source = _dataset_episodes(source)
    elif isinstance(source, Mapping) or dataclasses.is_dataclass(source):
        source = [source]
    elif not isinstance(source, Iterable):
        raise DreamerError(
            "Episodes must be dicts of arrays, the path of a replay file, or a Minari dataset or its id, "
            f"not a {type(source).__name__}."
        )
    return _from_dicts(source, buffer)


def _from_dicts(episodes: Iterable[Any], buffer: SequenceReplayBuffer) -> Iterator[Episode]:
    for index, episode in enumerate(part for each in episodes for part in _episodes_of(each)):
        fields = vars(episode) if dataclasses.is_dataclass(episode) else episode  # Minari's are dataclasses
        try:
            if not isinstance(fields, Mapping):
                raise DreamerError(f"It is a {type(episode).__name__}. Expected a dict with the keys {list(KEYS)}.")
            rows = checked_episode(fields, buffer)
        except DreamerError as error:
            raise DreamerError(f"Episode {index} cannot be used, so none was added. {error}") from None
        # A generator may fill the same arrays again for its next episode.
        yield rows if isinstance(episodes, Sequence) else {name: values.copy() for name, values in rows.items()}


def _episodes_of(given: Any) -> Iterable[Any]:
    return split_flat(given) if isinstance(given, Mapping) and is_flat(given) else [given]


def _from_replay_file(path: Any, buffer: SequenceReplayBuffer) -> Iterator[Episode]:
    # Other optional columns than the masks, such as latents, belong to the agent that collected the rows.
    layout = {name: column for name, column in buffer.streams.layout.items() if column.default is None or name == MASKS}
    one_stream = Streams(1, 1, layout, buffer.streams.placement)
    saved = read_replay(path, one_stream, describe_spaces(buffer.observation_space, buffer.action_space)).streams
    rows = {name: saved.view(name, 0) for name in layout}
    observed = [*observation_columns(buffer.observation_space).values(), *layout.keys() & {MASKS}]
    # The oldest episode may have lost its beginning, and the newest be unfinished. What remains of them is kept.
    for start, stop in pairwise([0, *np.flatnonzero(rows["is_first"]), len(rows["is_first"])]):
        if stop - start > 1:
            observations = {name: rows[name][start:stop] for name in observed}
            steps = slice(start + 1, stop)
            yield episode_rows(
                observations, rows["action"][steps], rows["reward"][steps], rows["is_terminal"][stop - 1]
            )


def _local_dataset(name: str) -> Any:
    try:
        import minari  # type: ignore[import-untyped]

        return minari.load_dataset(name, download=False)
    except ImportError as error:
        raise DreamerError(
            f"There is no file {name!r}, and reading it as a Minari dataset needs an extra ({error}). "
            'Run pip install "sb3_dreamer[minari]".'
        ) from error
    except FileNotFoundError as error:
        raise DreamerError(
            f"There is no file or local Minari dataset {name!r}. `minari list local` shows those here, and "
            "`minari download` fetches others."
        ) from error
    except (OSError, ValueError, KeyError) as error:
        raise DreamerError(f"Minari cannot read the dataset {name!r}: {error}. Use another copy.") from error


def _dataset_episodes(dataset: Any) -> Iterator[Any]:
    try:
        yield from dataset.iterate_episodes()
    except (OSError, ValueError, KeyError) as error:
        raise DreamerError(f"Minari cannot read the dataset {dataset.id!r}: {error}. Use another copy.") from error


def _refuse_other_spaces(dataset: Any, buffer: SequenceReplayBuffer) -> None:
    theirs, ours = subspaces(dataset.observation_space), subspaces(buffer.observation_space)
    pairs = [(dataset.action_space, buffer.action_space), *((theirs.get(key), ours[key]) for key in ours)]
    fits = len(theirs) == len(ours) and all(_same_kind(*pair) for pair in pairs)
    if fits and isinstance(actions := buffer.action_space, spaces.Box):  # other bounds mean other units
        fits = np.allclose([dataset.action_space.low, dataset.action_space.high], [actions.low, actions.high])
    if not fits:
        raise DreamerError(
            f"The dataset has observations in {dataset.observation_space} and actions in {dataset.action_space}, but "
            f"this agent has {buffer.observation_space} and {buffer.action_space}. Build the agent on the env that "
            "recorded it, such as dataset.recover_environment()."
        )


def _same_kind(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, spaces.Box) and isinstance(ours, spaces.Box):
        return theirs.shape in (ours.shape, shape_before_transposing(ours)) and is_image(theirs) == is_image(ours)
    return bool(ours == theirs)
