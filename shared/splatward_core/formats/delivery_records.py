"""Private records of delivered files, by which a format that can't hold a marker is recognized.

Each record is a file of its own, named by the SHA-256 of the delivered file and written atomically. Concurrent writers
therefore need no lock, and a kill damages no other record. A home directory that can't be written only loses records.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import SplatwardError
from ..files import hash_path, write_private_json
from ..home import create_home_directory, get_home_directory
from ..scene.protection_marker import Marker, parse_marker
from .validation import DamagedDataError, is_directory, parse_json

FORMAT_VERSION = 1
MARKERLESS_FORMATS = ("spz", "splat")
_DIRECTORY_NAME = "deliveries"
_PRIVATE_DIRECTORY_MODE = 0o700

logger = logging.getLogger(__name__)


def _get_record_path(digest: str) -> Path:
    return get_home_directory() / _DIRECTORY_NAME / f"{digest}.json"


def _compute_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def has_markerless_format(path: Path) -> bool:
    """Return whether the extension of `path` is that of a format that can't hold a marker."""
    return path.suffix.lower().removeprefix(".") in MARKERLESS_FORMATS


def record_digest(digest: str, marker: Marker, output: Path | None = None) -> None:
    """Record the marker of the file whose SHA-256 is `digest`, and the hash of its `output` path."""
    record = {"version": FORMAT_VERSION, **marker.to_dict(), "output": hash_path(output) if output else None}
    try:
        directory = create_home_directory() / _DIRECTORY_NAME
        directory.mkdir(mode=_PRIVATE_DIRECTORY_MODE, exist_ok=True)
        write_private_json(_get_record_path(digest), record)
    except (OSError, SplatwardError) as error:
        logger.info("The delivery record can't be written: %s", error)


def record_delivery(path: Path, output: Path, summary: Mapping[str, Any]) -> None:
    """Record the deliver job's result at `path`, which is about to be moved to `output`."""
    marker = parse_marker(summary)
    if marker and (has_markerless_format(path) or marker.protection == "unprotected"):
        record_digest(_compute_digest(path), marker, output)


def _read_record(path: Path) -> dict[str, Any] | None:
    """Return the record of the file at `path`, or None if it has none."""
    if not is_directory(get_home_directory() / _DIRECTORY_NAME):  # hashing a large file takes time
        return None
    try:
        data = _get_record_path(_compute_digest(path)).read_bytes()
    except OSError:
        return None
    try:
        record = parse_json(data, "the delivery record").to_dict()
    except DamagedDataError:
        record = {}
    if record.get("version") == FORMAT_VERSION and parse_marker(record):
        return record
    # A damaged or newer record still shows that the file came from a protection.
    logger.info("The delivery record of %s is damaged, or from a later release.", path)
    return Marker("changed").to_dict()


def find_recorded_marker(path: Path) -> Marker | None:
    """Return the marker that the file at `path` would hold if its format could, or None."""
    marker = parse_marker(_read_record(path) or {})
    return marker if marker and marker.protection != "unprotected" else None


def is_recorded_output(path: Path) -> bool:
    """Return whether Splatward wrote the file at `path`.

    An unprotected delivery can equal its original byte for byte, so it counts only at the path that it was written to.
    """
    record = _read_record(path)
    if record is None:
        return False
    return record["protection"] != "unprotected" or record.get("output") == hash_path(path)


@contextlib.contextmanager
def discard_new_records(originals: Iterable[Path]) -> Iterator[None]:
    """Keep `originals` unprotected, even if quantization makes a failed protection equal one byte for byte."""
    record_paths = []
    for path in filter(has_markerless_format, originals):
        with contextlib.suppress(OSError):
            record_paths.append(_get_record_path(_compute_digest(path)))
    absent_paths = [path for path in record_paths if not os.path.lexists(path)]
    try:
        yield
    finally:
        for path in absent_paths:
            with contextlib.suppress(OSError):
                path.unlink()
