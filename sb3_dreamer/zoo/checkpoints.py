"""A run's resumable checkpoints: an agent and its replay, together or not at all. See docs/checkpoints.md."""

import json
import pickle
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.archives import NewerFormatError, refuse_newer
from sb3_dreamer.atomic import rename_durably, replacing
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.journal import Journal
from sb3_dreamer.replay.placement import NoRoomError
from sb3_dreamer.zoo.reporting import one_line

_FORMAT_VERSION = 1


class Checkpoints:
    """Numbered folders, each of which gets its name only once it is whole. They share one journal of replay."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._journal = Journal(folder / "replay")
        self._partial = folder / "partial"
        self._latest: Path | None = None  # of those that this process has written or read

    def all(self) -> list[Path]:
        """List the checkpoints, newest first."""
        numbered = [path for path in self.folder.glob("*") if path.name.isascii() and path.name.isdigit()]
        return sorted(numbered, key=lambda path: int(path.name), reverse=True)

    def save(self, model: Dreamer, run_state: dict[str, Any], keep_previous: bool = True) -> None:
        """Add a checkpoint, and then remove all others but the one before it.

        :param run_state: JSON that :meth:`load` gives back
        """
        try:
            saved = self._write(model, run_state)
            previous, self._latest = self._latest, saved
            for path in self.all():
                if path != saved and not (keep_previous and path == previous):
                    # Take the name away first, so that a kill leaves no half of a checkpoint under it.
                    shutil.rmtree(path.rename(self._partial))
        finally:
            shutil.rmtree(self._partial, ignore_errors=True)
            # If any checkpoint cannot be read just now, the files that it needs are unknown, and all stay.
            with suppress(OSError, ValueError, KeyError):
                self._journal.prune([_read_state(path)["replay"] for path in self.all()])

    def _write(self, model: Dreamer, run_state: dict[str, Any]) -> Path:
        partial = self._partial
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        model.save(partial / "agent.zip")
        if (normalization := model.get_vec_normalize_env()) is not None:
            with replacing(partial / "vecnormalize.pkl") as file:
                pickle.dump(normalization, file)
        state = {"format_version": _FORMAT_VERSION, "run": run_state, "replay": self._journal.save(model.replay_buffer)}
        with replacing(partial / "state.json") as file:
            file.write(json.dumps(state).encode())
        number = max((int(path.name) for path in self.all()), default=0) + 1
        rename_durably(partial, saved := self.folder / f"{number:06}")
        return saved

    def load(self, env: VecEnv, **arguments: Any) -> tuple[Dreamer, dict[str, Any]]:
        """Restore the newest checkpoint that is whole. ``arguments`` are those of ``Dreamer.load``."""
        faults: list[str] = []
        for path in self.all():
            try:
                restored = self._load(path, env, arguments)
            except (NewerFormatError, NoRoomError):
                raise  # the checkpoint is sound, and going back to an older one would lose it
            except (ValueError, KeyError, TypeError, EOFError, OSError, pickle.UnpicklingError) as error:
                faults.append(f"{path}: {one_line(error)}")
                continue
            if faults:
                warnings.warn(f"Going back to checkpoint {path.name}, since {' '.join(faults)}", stacklevel=1)
            self._latest = path
            return restored
        advice = "If an agent.zip there is whole, -i continues it without replay."
        raise DreamerError(f"No checkpoint can be resumed. {' '.join(faults)} {advice}")

    def _load(self, path: Path, env: VecEnv, arguments: dict[str, Any]) -> tuple[Dreamer, dict[str, Any]]:
        state = _read_state(path)
        model = Dreamer.load(path / "agent.zip", env, **arguments)
        self._journal.load(model.replay_buffer, state["replay"])
        if (live := model.get_vec_normalize_env()) is not None:
            saved = vars(pickle.loads((path / "vecnormalize.pkl").read_bytes()))
            vars(live).update({name: saved[name] for name in ("obs_rms", "ret_rms") if name in saved})
        return model, state["run"]


def _read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / "state.json").read_bytes())
    refuse_newer(checkpoint, state["format_version"], _FORMAT_VERSION)
    return dict(state)
