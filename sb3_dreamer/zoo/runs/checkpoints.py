"""A run's resumable checkpoints: an agent and its replay, together or not at all. See docs/checkpoints.md."""

import json
import pickle
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import NewerFormatError, refuse_newer
from sb3_dreamer.files.atomic import rename_durably, replacing
from sb3_dreamer.replay.journal import Index, Journal
from sb3_dreamer.replay.placement import NoRoomError
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.zoo.reporting import one_line
from sb3_dreamer.zoo.runs.agents import SavedAgent, agent_file, restore_statistics

_FORMAT_VERSION = 2


class Checkpoints:
    """Numbered folders, each of which gets its name only once it is whole. They share one journal of replay a rank.

    With several ranks, all call :meth:`save` and :meth:`load` together, and only rank 0 touches the numbered folders.
    """

    def __init__(self, folder: Path, ranks: Ranks | None = None) -> None:
        self.folder = folder
        self._ranks = ranks or Ranks()
        self._journal = Journal(folder / ("replay" if self._ranks.leads else f"replay.rank{self._ranks.rank}"))
        self._partial = folder / "partial"
        self._latest: Path | None = None  # of those that this process has written or read

    def all(self) -> list[Path]:
        """List the checkpoints, newest first."""
        numbered = [path for path in self.folder.glob("*") if path.name.isascii() and path.name.isdigit()]
        return sorted(numbered, key=lambda path: int(path.name), reverse=True)

    def save(self, model: Dreamer, run_state: dict[str, Any], notes: Mapping[str, bytes], keep_previous: bool) -> None:
        """Add a checkpoint, and then remove all others but the one before it.

        :param run_state: JSON that :meth:`load` gives back
        :param notes: Files to put into the agent's
        """
        shard: Index | OSError
        try:
            shard = self._journal.save(model.replay_buffer)
        except OSError as error:
            shard = error
        shards = self._ranks.collect(shard)
        try:
            for each in shards:
                if isinstance(each, OSError):
                    raise each
            if self._ranks.leads:
                state = {"format_version": _FORMAT_VERSION, "run": run_state}
                state |= {"replay": shards[0], "replay_of_other_ranks": shards[1:]}
                files = {"agent.zip": agent_file(model, notes), "state.json": json.dumps(state).encode()}
                self._replace_older(self._write(files), keep_previous)
        finally:
            self._tidy()

    def _write(self, files: Mapping[str, bytes]) -> Path:
        shutil.rmtree(self._partial, ignore_errors=True)
        for name, content in files.items():
            with replacing(self._partial / name) as file:
                file.write(content)
        number = max((int(path.name) for path in self.all()), default=0) + 1
        rename_durably(self._partial, saved := self.folder / f"{number:06}")
        return saved

    def _replace_older(self, saved: Path, keep_previous: bool) -> None:
        previous, self._latest = self._latest, saved
        for path in self.all():
            if path != saved and not (keep_previous and path == previous):
                # Take the name away first, so that a kill leaves no half of a checkpoint under it.
                shutil.rmtree(path.rename(self._partial))

    def _tidy(self) -> None:
        kept = None
        if self._ranks.leads:
            shutil.rmtree(self._partial, ignore_errors=True)
            # If any checkpoint cannot be read just now, the files that it needs are unknown, and all stay.
            with suppress(OSError, ValueError, KeyError):
                kept = [_shards(_read_state(path)) for path in self.all()]
        if (kept := self._ranks.collect(kept)[0]) is not None:
            with suppress(OSError, KeyError, IndexError):
                self._journal.prune([shards[self._ranks.rank] for shards in kept])

    def load(self, env: VecEnv, **arguments: Any) -> tuple[Dreamer, dict[str, Any]]:
        """Restore the newest checkpoint that is whole for all ranks. ``arguments`` are those of ``Dreamer.load``."""
        faults: list[str] = []
        for name in self._ranks.collect([path.name for path in self.all()])[0]:
            path, fault = self.folder / name, None
            try:
                restored = self._load(path, env, arguments)
            except (NewerFormatError, NoRoomError, _OtherRanksError):
                raise  # the checkpoint is sound, and going back to an older one would lose it
            except (ValueError, KeyError, TypeError, EOFError, OSError, pickle.UnpicklingError) as error:
                fault = f"{path}: {one_line(error)}"
            if fault := next(filter(None, self._ranks.collect(fault)), None):
                faults.append(fault)
                continue
            if faults:
                warnings.warn(f"Going back to checkpoint {name}, since {' '.join(faults)}", stacklevel=1)
            self._latest = path
            return restored
        advice = "If an agent.zip there is whole, -i continues it."
        raise DreamerError(f"No checkpoint can be resumed. {' '.join(faults)} {advice}")

    def _load(self, path: Path, env: VecEnv, arguments: dict[str, Any]) -> tuple[Dreamer, dict[str, Any]]:
        state = _read_state(path)
        if len(shards := _shards(state)) != self._ranks.size:
            raise _OtherRanksError(
                f"{path} holds the replay of {len(shards)} rank(s), and this job has {self._ranks.size}. "
                f"Resume it with {len(shards)}, or continue its agent in a new run with -i."
            )
        restore_statistics(env, SavedAgent.at(path / "agent.zip").statistics())
        model = Dreamer.load(path / "agent.zip", env, **arguments)
        self._journal.load(model.replay_buffer, shards[self._ranks.rank])
        return model, state["run"]

    def lend_replay(self, model: Dreamer) -> bool:
        """Give an agent of another run the newest replay, and change nothing here. Tell whether there was any."""
        for path in self.all():
            try:
                index = _shards(_read_state(path))[self._ranks.rank]
            except (ValueError, KeyError, IndexError, OSError):
                continue
            self._journal.load(model.replay_buffer, index, sets_aside=False)
            model.replay_buffer.end_episodes()
            return True
        return False


class _OtherRanksError(DreamerError):
    """A checkpoint of another number of ranks."""


def _shards(state: dict[str, Any]) -> list[Index]:
    return [state["replay"], *state.get("replay_of_other_ranks", ())]


def _read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / "state.json").read_bytes())
    refuse_newer(checkpoint, state["format_version"], _FORMAT_VERSION)
    return dict(state)
