"""The manifest, which records what batches have written. It is stored in the output directory, and moves with it."""

import hashlib
import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from splatward_core import FileFormatError, Settings, run_blocking
from splatward_core.files import create_write_error
from splatward_core.formats import list_input_files
from splatward_core.rpc.client import compute_asset_id
from splatward_core.scene.protection_marker import GRADES

MANIFEST_NAME = ".splatward-batch.jsonl"
FORMAT_VERSION = 2
# An entry of this version is that of a fingerprinted output, which earlier releases must not reuse as a plain one.
FINGERPRINTED_VERSION = 3

logger = logging.getLogger(__name__)


class SourceKeys(NamedTuple):
    """The digests that identify a source. Without the original, they reveal neither its contents nor the settings."""

    cache_key: str  # of the settings and the contents of every input
    content_key: str  # of the scene's contents alone


@dataclass(frozen=True)
class ProtectionInfo:
    """Describes one protection of one asset. Outputs with different identifiers are independent protections."""

    cache_key: str
    identifier: str
    grade: str | None  # None if a version 1 batch made the protection
    metrics: Mapping[str, float]
    content_key: str | None = None  # None if a version 1 batch wrote the output


@dataclass(frozen=True)
class ManifestEntry:
    """One line of the manifest. Its paths are relative to the source directory and to the output directory."""

    version: int
    source: Path | None  # None if a version 1 batch wrote the output
    target: Path | None  # None if the protection was refused
    digest: str  # the output's SHA-256
    info: ProtectionInfo

    @property
    def is_fingerprinted(self) -> bool:
        return self.version == FINGERPRINTED_VERSION


def _compute_file_digest(path: Path) -> str:
    return run_blocking(compute_asset_id(path))


def _compute_json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def compute_source_keys(settings: Settings, inputs: Mapping[str, Path]) -> SourceKeys:
    """Hash `settings` and the contents of `inputs`. File names do not affect the keys."""
    # Defaults are omitted, so that a setting that a later release adds does not invalidate every cache key.
    overrides = settings.get_overrides()
    digests = {role: [_compute_file_digest(file) for file in list_input_files(path)] for role, path in inputs.items()}
    return SourceKeys(_compute_json_digest([overrides, digests]), _compute_json_digest(digests["scene"]))


def _parse_entry(record: Mapping[str, Any]) -> ManifestEntry:
    target = Path(record["target"])
    if target.anchor or ".." in target.parts:
        raise ValueError(f"target={target} is outside the output directory.")
    grade = record.get("grade")
    if grade not in (*GRADES, None):
        raise ValueError(f"grade={grade!r} is not one of {GRADES}.")
    info = ProtectionInfo(
        cache_key=str(record["order"]),
        identifier=str(record.get("protection", record["result"])),  # in version 1, every output is independent
        grade=grade,
        metrics={name: float(value) for name, value in dict(record["figures"]).items()},
        content_key=str(record["content"]) if record.get("content") else None,
    )
    return ManifestEntry(
        version=record["version"],
        source=Path(record["source"]) if record.get("source") else None,
        target=target if record["target"] else None,
        digest=str(record["result"]),
        info=info,
    )


class BatchManifest:
    """An append-only log, with one line for each output. Several threads may use it at once."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._path = output_directory / MANIFEST_NAME
        self._entries_by_output: dict[tuple[Path, str], ManifestEntry] = {}  # by target and digest
        self._entries_by_cache_key = defaultdict[str, list[ManifestEntry]](list)
        self._digest_cache: dict[tuple[Path, int, int, int], str] = {}
        self._lock = threading.Lock()
        if self._path.is_file():
            for line in filter(None, self._path.read_bytes().splitlines()):
                self._load_line(line)

    def find_entry(self, target: Path) -> ManifestEntry | None:
        """Return the entry of the file at `target`, or None unless a batch wrote exactly that file."""
        path = self._output_directory / target
        if not path.is_file():
            return None
        file_status = path.stat()
        file_key = (target, file_status.st_ino, file_status.st_size, file_status.st_mtime_ns)
        if file_key not in self._digest_cache:
            self._digest_cache[file_key] = _compute_file_digest(path)
        return self._entries_by_output.get((target, self._digest_cache[file_key]))

    def list_entries(self, cache_key: str) -> list[ManifestEntry]:
        """Return the entries with `cache_key`, oldest first, including those whose outputs no longer exist."""
        with self._lock:
            return list(self._entries_by_cache_key[cache_key])

    def list_output_entries(self) -> list[ManifestEntry]:
        """Return the latest entry of each file that was ever written."""
        with self._lock:
            return list(self._entries_by_output.values())

    def add_entry(
        self,
        info: ProtectionInfo,
        source: Path | None,
        target: Path | None = None,
        output_path: Path | None = None,
        *,
        is_fingerprinted: bool = False,
    ) -> None:
        """Append an entry for the file at `output_path`. A refused protection has no `target` and no `output_path`."""
        record = {
            "version": FINGERPRINTED_VERSION if is_fingerprinted else FORMAT_VERSION,
            "source": source.as_posix() if source else None,
            "target": target.as_posix() if target else "",
            "result": _compute_file_digest(output_path) if output_path else "",
            "order": info.cache_key,
            "content": info.content_key,
            "protection": info.identifier,
            "grade": info.grade,
            "figures": info.metrics,
        }
        try:
            with self._lock, self._path.open("a") as stream:
                stream.write("\n" + json.dumps(record))  # the newline ends a line that a kill truncated
                stream.flush()
                os.fsync(stream.fileno())
                self._index_entry(_parse_entry(record))
        except OSError as error:
            raise create_write_error(self._path, error) from error

    def _load_line(self, line: bytes) -> None:
        try:
            record = json.loads(line)
            if record["version"] > FINGERPRINTED_VERSION:
                raise FileFormatError(
                    f"{self._output_directory} was written by a later release of Splatward: continue with that release."
                )
            self._index_entry(_parse_entry(record))
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            logger.debug("Ignoring a truncated or malformed line of %s: %r", self._path, error)

    def _index_entry(self, entry: ManifestEntry) -> None:
        self._entries_by_cache_key[entry.info.cache_key].append(entry)
        if entry.target:
            self._entries_by_output[entry.target, entry.digest] = entry
