"""The checkpoint file, from which an interrupted job resumes to the same result as an uninterrupted one."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from splatward_core import SplatwardError
from splatward_core.files import open_atomic

from .phase import StateDict

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SEED_BITS = 128
_DAMAGED_NOTICE = "The job's checkpoint is damaged, so the job restarts."


class CheckpointMismatchError(Exception):
    """The checkpoint does not fit the job's phases. The phases may be partly restored, so the job must restart."""


@dataclass(frozen=True)
class Snapshot:
    """The position and state of a job's training after one step."""

    phase_names: list[str]  # the completed phases, then the current one
    completed_step_count: int  # of the current phase
    state: StateDict  # the union of those phases' state dicts


class Checkpoint:
    """A job's checkpoint file. If `path` is None, nothing is loaded or saved."""

    def __init__(self, path: Path | None, add_notice: Callable[[str], None]) -> None:
        self._path = path
        self._add_notice = add_notice
        # The seed of a job that was given none. It is saved so that the random draws before the first step repeat.
        self.seed: int = secrets.randbits(_SEED_BITS)
        self.pending_snapshot: Snapshot | None = None  # loaded, and not yet restored
        if path is not None and path.exists():
            self._load(path)

    def _load(self, path: Path) -> None:
        try:
            contents = torch.load(path, "cpu", weights_only=True)
            version = contents["version"]
        except Exception:  # zip, pickle and torch share no base class
            logger.warning("Checkpoint %s cannot be read.", path, exc_info=True)
            self._add_notice(_DAMAGED_NOTICE)
            return
        if version != FORMAT_VERSION:
            raise SplatwardError(
                f"The job's checkpoint has format version {version}, from a later release of Splatward, and this"
                f" release reads version {FORMAT_VERSION}: resume the job with the later release."
            )
        try:
            state = dict(contents["kept"])
            snapshot = Snapshot([*contents["ended"], contents["loop"]], int(contents["done"]), state)
            self.seed = int(contents["seed"])
        except (KeyError, TypeError, ValueError):
            logger.warning("Checkpoint %s has a missing or invalid field.", path, exc_info=True)
            self._add_notice(_DAMAGED_NOTICE)
            return
        state.pop("progress", None)  # Release 0.1.0 saved the progress bar, which is derived from the step count.
        self.pending_snapshot = snapshot

    def save(self, snapshot: Snapshot) -> None:
        """Replace the file atomically. A failure adds a notice, and does not end the job."""
        if self._path is None:
            return
        contents = {
            "version": FORMAT_VERSION,
            "seed": self.seed,
            "kept": snapshot.state,
            "ended": snapshot.phase_names[:-1],
            "loop": snapshot.phase_names[-1],
            "done": snapshot.completed_step_count,
        }
        try:
            with open_atomic(self._path, private=True) as stream:
                torch.save(contents, stream)
        except (SplatwardError, RuntimeError):  # torch converts an OSError to a RuntimeError
            logger.warning("Checkpoint %s cannot be saved.", self._path, exc_info=True)
            self._add_notice("A checkpoint could not be saved, perhaps because the disk is full. The job continues.")

    def check_restored(self) -> None:
        """Raise CheckpointMismatchError if the job has ended before the phase that the checkpoint was saved in."""
        if self.pending_snapshot is not None:
            raise CheckpointMismatchError(f"The job does not reach phase {self.pending_snapshot.phase_names[-1]!r}.")

    def discard(self) -> None:
        """Delete the file and the loaded snapshot, so that the next run starts at step 0."""
        self.pending_snapshot = None
        if self._path is not None:
            self._path.unlink(missing_ok=True)
