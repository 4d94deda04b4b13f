"""Moves of finished files, and backups of the files that they would replace."""

import errno
import itertools
import shutil
from pathlib import Path

from ..files import create_write_error, open_atomic
from .cameras.view_files import BACKUP_DIRECTORY_NAME


def move_file(source: Path, target: Path) -> None:
    """Replace `target` with `source` atomically, even if they are on different file systems."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise create_write_error(target, error) from error
        with source.open("rb") as source_stream, open_atomic(target) as target_stream:
            shutil.copyfileobj(source_stream, target_stream)
        source.unlink()


def find_unused_path(directory: Path, stem: str, suffix: str) -> Path:
    """Return the first of `stem`-1`suffix`, `stem`-2`suffix` and so on that does not exist in `directory`."""
    paths = (directory / f"{stem}-{number}{suffix}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def back_up_file(path: Path) -> Path:
    """Move `path` into the backup directory beside it, and return its new path."""
    backup_path = find_unused_path(path.parent / BACKUP_DIRECTORY_NAME, path.stem, path.suffix)
    move_file(path, backup_path)
    return backup_path
