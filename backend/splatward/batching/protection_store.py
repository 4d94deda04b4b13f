"""A private store of the protections that batches have made, from which any format can be written without loss.

Only the columns that differ from the original are stored: 12 bytes for each Gaussian with the baked method.

Entries are never evicted. Nothing on this machine shows whether a protection has been sold, and without its entry the
next batch into another output directory would make an independent protection, which can be averaged with the first.
"""

import contextlib
import json
import logging
import time
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatward_core import (
    Splats,
    SplatwardError,
    __version__,
    create_home_directory,
    create_record_array,
    get_home_directory,
    read_splats,
)
from splatward_core.files import open_atomic

from .manifest import ProtectionInfo

FORMAT_VERSION = 1
_DIRECTORY_NAME = "protections"
_METADATA_KEY = "metadata"
_MAX_PARTIAL_FILE_AGE_SECONDS = 24 * 60 * 60
_DAMAGED_ARCHIVE_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)

logger = logging.getLogger(__name__)


class StoredProtection(NamedTuple):
    """A protection that has been applied to its original. The caller sets the marker of `splats`."""

    info: ProtectionInfo
    splats: Splats


def save_protection(info: ProtectionInfo, protected: Splats, source_path: Path) -> bool:
    """Store the columns in which `protected` differs from the original at `source_path`, and return the success."""
    original = read_splats(source_path)
    arrays = {
        name: protected.rows[name]
        for name in protected.rendered_column_names
        if protected.rows[name].tobytes() != original.rows[name].tobytes()
    }
    stored_info = {"order": info.cache_key, "identifier": info.identifier, "grade": info.grade, "figures": info.metrics}
    metadata = {"version": FORMAT_VERSION, "release": __version__, "info": stored_info}
    arrays[_METADATA_KEY] = np.array(json.dumps(metadata))
    try:
        directory = create_home_directory() / _DIRECTORY_NAME
        directory.mkdir(mode=0o700, exist_ok=True)
        _remove_stale_partial_files(directory)
        with open_atomic(directory / f"{info.cache_key}-{info.identifier}.npz", private=True) as stream:
            np.savez(stream, **arrays)  # type: ignore[arg-type]
    except (OSError, SplatwardError) as error:
        logger.info("The protection of %s can't be stored: %s", source_path, error)
        return False
    return True


def load_protection(cache_key: str, identifier: str | None, source_path: Path) -> StoredProtection | None:
    """Apply a stored protection to the original at `source_path`, or return None if there is none.

    With `identifier` None, any protection with `cache_key` is used, provided that this release made it: a cache key
    omits the default settings, which another release may change.
    """
    paths: list[Path] = []
    with contextlib.suppress(OSError):
        paths = sorted((get_home_directory() / _DIRECTORY_NAME).glob(f"{cache_key}-*.npz"))
    for path in paths:
        try:
            protection = _read_archive(path, identifier, source_path)
        except _DAMAGED_ARCHIVE_ERRORS as error:
            logger.info("Ignoring the damaged protection %s: %r", path, error)
            continue
        if protection:
            return protection
    return None


def _read_archive(path: Path, identifier: str | None, source_path: Path) -> StoredProtection | None:
    with path.open("rb") as stream, np.load(stream) as archive:
        metadata = json.loads(archive[_METADATA_KEY].item())
        stored_info = metadata["info"]
        is_match = stored_info["identifier"] == identifier if identifier else metadata["release"] == __version__
        if not is_match or metadata["version"] != FORMAT_VERSION:
            return None
        original = read_splats(source_path)
        columns = {
            name: archive[name] if name in archive else original.rows[name] for name in original.rendered_column_names
        }
    info = ProtectionInfo(stored_info["order"], stored_info["identifier"], stored_info["grade"], stored_info["figures"])
    return StoredProtection(info, replace(original, rows=create_record_array(columns)))


def _remove_stale_partial_files(directory: Path) -> None:
    """Delete the partial files of killed batches. A recent one may belong to a running batch."""
    for path in directory.glob(".splatward-*.partial"):
        with contextlib.suppress(OSError):  # another batch renamed or deleted it first
            if time.time() - path.stat().st_mtime > _MAX_PARTIAL_FILE_AGE_SECONDS:
                path.unlink()
