"""Staging directories and checkpoint paths. Both are named by a hash, so that a rerun finds what a killed run left."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from splatward_core import (
    Cancelled,
    ServerUnreachableError,
    Settings,
    SplatwardError,
    create_home_directory,
    hash_path,
)
from splatward_core.formats import list_input_files
from splatward_core.settings.hashing import select_hashed_settings

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger(__name__)

_RETENTION_SECONDS = 7 * 86400  # of abandoned staging directories and checkpoints
_LOCK_NAME = "lock"
_LOCK_HASH_LENGTH = 16
_STAGING_DIRECTORY_PATTERN = "[0-9a-f]" * 32
_CHECKPOINT_PATTERNS = ("[0-9a-f]" * 64, ".splatward-*.partial")  # complete, and partly written
_PARTIAL_DOWNLOAD_PATTERN = "*/.*.partial"


def _is_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _RETENTION_SECONDS


def _acquire_lock(directory: Path, target: Path) -> "BaseFileLock":
    """Lock `directory` without waiting. The error names `target`."""
    import filelock

    lock = filelock.FileLock(directory / _LOCK_NAME)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise SplatwardError(f"Another Splatward is writing {target}: wait for it, or choose another name.") from None
    return lock


def remove_if_unlocked(directory: Path) -> None:
    """Remove a staging directory, unless a running job holds its lock."""
    if directory.is_dir() and not directory.is_symlink():
        with contextlib.suppress(SplatwardError):
            _acquire_lock(directory, directory).release()
            shutil.rmtree(directory)


def get_lock_directory(target: Path, destination_directory: Path) -> Path:
    """Return the lock directory of `target`, in `destination_directory` or its nearest existing ancestor."""
    absolute_path = destination_directory.absolute()
    parent = next(path for path in (absolute_path, *absolute_path.parents) if path.exists())
    return parent / f".splatward-{hash_path(target)[:_LOCK_HASH_LENGTH]}"


def _create_lock_directory(target: Path, destination_directory: Path) -> Path:
    directory = get_lock_directory(target, destination_directory)
    directory.mkdir(mode=0o700, exist_ok=True)
    # The name is predictable, so in a shared directory such as /tmp another user could have created it.
    if directory.parent.stat().st_mode & stat.S_ISVTX and directory.lstat().st_uid != os.getuid():
        raise SplatwardError(f"{directory} belongs to another user: write in a directory of your own.")
    return directory


@contextlib.contextmanager
def _lock_destination(target: Path, destination_directory: Path) -> Iterator[None]:
    """Hold a lock on the file system of `target`. An unwritable destination therefore fails before the job runs."""
    try:
        directory = _create_lock_directory(target, destination_directory)
        lock = _acquire_lock(directory, target)
        # Earlier releases staged outputs here, and those of a killed job include an image of the original.
        if not directory.is_symlink():
            for path in directory.iterdir():
                shutil.rmtree(path, ignore_errors=True)
    except OSError as error:
        raise SplatwardError(f"Nothing can be written in {destination_directory}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
        shutil.rmtree(directory, ignore_errors=True)


def _create_staging_directory(target: Path) -> Path | None:
    """Create the private staging directory of `target`, or return None if the home directory can't be written."""
    try:
        root = create_home_directory() / "staging"
        root.mkdir(mode=0o700, exist_ok=True)
        for path in root.glob(_STAGING_DIRECTORY_PATTERN):
            with contextlib.suppress(OSError):  # Another job removed it first.
                if _is_expired(path):
                    remove_if_unlocked(path)
        directory = root / hash_path(target)
        directory.mkdir(mode=0o700, exist_ok=True)
        (directory / _LOCK_NAME).touch()
    except (OSError, SplatwardError) as error:
        logger.info("Staging in a temporary directory, because the home directory failed: %s", error)
        return None
    return directory


@contextlib.contextmanager
def open_staging_directory(target: Path, destination_directory: Path) -> Iterator[Path]:
    """Lock `target`, which is or lies in `destination_directory`, and yield a private staging directory for it.

    The directory is never beside `target`, where a killed job would leave an image of the original. It is removed on
    exit, unless it holds a partial download that a rerun can resume.
    """
    with _lock_destination(target, destination_directory):
        persistent_directory = _create_staging_directory(target)
        directory = persistent_directory or Path(tempfile.mkdtemp(prefix="splatward-"))
        lock = _acquire_lock(directory, target)
        logger.debug("Staging %s in %s.", target, directory)
        is_resumable = False
        try:
            yield directory
        except ServerUnreachableError:
            is_resumable = persistent_directory is not None and any(directory.glob(_PARTIAL_DOWNLOAD_PATTERN))
            raise
        finally:
            lock.release()
            if not is_resumable:
                shutil.rmtree(directory, ignore_errors=True)


def _create_checkpoint_directory() -> Path:
    """Return the checkpoint directory, without its expired files. It is private: a checkpoint can undo a protection."""
    directory = create_home_directory() / "checkpoints"
    directory.mkdir(exist_ok=True)
    for pattern in _CHECKPOINT_PATTERNS:
        for path in list(directory.glob(pattern)):
            if _is_expired(path):
                path.unlink()
    return directory


def _compute_checkpoint_name(kind: str, settings: Settings, inputs: Mapping[str, Path], target: Path) -> str:
    """Return a hash of the request. A change to what is hashed would orphan the checkpoints of interrupted jobs."""
    file_records = []
    for role, input_path in inputs.items():
        for path in list_input_files(input_path):
            file_stat = path.stat()
            file_records.append((role, hash_path(path), file_stat.st_size, file_stat.st_mtime_ns))
    request = json.dumps([kind, select_hashed_settings(kind, settings), file_records, hash_path(target)])
    return hashlib.sha256(request.encode()).hexdigest()


@contextlib.contextmanager
def reserve_checkpoint_path(
    kind: str, settings: Settings, inputs: Mapping[str, Path], target: Path
) -> Iterator[Path | None]:
    """Yield the job's checkpoint path, or None if it has none. The file remains only if the job fails or is killed."""
    try:
        path = _create_checkpoint_directory() / _compute_checkpoint_name(kind, settings, inputs, target)
    except (OSError, SplatwardError) as error:  # A job needs no home directory, and reports a bad input itself.
        logger.info("The job has no checkpoint: %s", error)
        path = None
    is_finished = False
    try:
        yield path
        is_finished = True
    except (Cancelled, KeyboardInterrupt):
        is_finished = True
        raise
    finally:
        if is_finished and path is not None:
            path.unlink(missing_ok=True)
