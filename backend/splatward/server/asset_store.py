"""Each client's uploaded assets, named by their SHA-256, and its checkpoints. No path ever comes from a client."""

import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splatward_core import ProtocolError, SplatwardError
from splatward_core.rpc.protocol import CHUNK_BYTES
from splatward_core.settings.registry import PLAN_FILE_SUFFIX

from .client_registry import CLIENT_ID_LENGTH

MAX_ASSET_BYTES = 32 << 30
_RESERVED_DISK_BYTES = 16 << 20  # uploads leave this much free for job records
_MAX_FILES_PER_CLIENT = 10_000
_MAX_HASH_BYTES_PER_REQUEST = 2 * CHUNK_BYTES
_ASSET_ID_PATTERN = re.compile("[0-9a-f]{64}")
# No other name is touched, because the home directory may also hold the user's own files.
_CLIENT_DIRECTORY_GLOB = "[0-9a-f]" * CLIENT_ID_LENGTH

logger = logging.getLogger(__name__)


class QuotaExceededError(SplatwardError):
    """A client has used up its storage quota."""


@dataclass
class _UploadHash:
    hasher: Any = field(default_factory=hashlib.sha256)
    hashed_bytes: int = 0


class AssetStore:
    """A directory with one subdirectory for each client."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._upload_hashes: dict[Path, _UploadHash] = {}

    def get_path(self, client_id: str, asset_id: str, suffix: str = "") -> Path:
        """Validate `asset_id`, and return the path of the client's file with that name and `suffix`."""
        if not _ASSET_ID_PATTERN.fullmatch(asset_id):
            raise ProtocolError(f"The field 'asset' must be a SHA-256 in hexadecimal, not {asset_id!r:.80}.")
        return self._directory / client_id / (asset_id + suffix)

    def has_asset(self, client_id: str, asset_id: str) -> bool:
        """Return whether the asset is complete. This counts as a use, and so delays its expiry."""
        path = self.get_path(client_id, asset_id)
        if not path.exists():
            return False
        path.touch()
        return True

    def get_received_bytes(self, client_id: str, asset_id: str) -> int:
        """Return the size of a partial upload, or 0 if there is none."""
        partial_path = self.get_path(client_id, asset_id, ".partial")
        return partial_path.stat().st_size if partial_path.exists() else 0

    def evict_assets(self, client_id: str, needed_bytes: int, quota_bytes: float, ids_in_use: Collection[str]) -> None:
        """Delete the least recently used files, of which the client has copies, until `needed_bytes` more fit."""
        if needed_bytes > MAX_ASSET_BYTES:
            raise SplatwardError(f"A file of {needed_bytes:,} bytes is over the limit of {MAX_ASSET_BYTES >> 30} GB.")
        file_stats = {path: path.stat() for path in self._directory.glob(f"{client_id}/*")}
        evictable_paths = [path for path in file_stats if path.stem not in ids_in_use]
        used_bytes = sum(file_stat.st_size for file_stat in file_stats.values())
        excess_bytes = used_bytes + needed_bytes - quota_bytes
        if excess_bytes > sum(file_stats[path].st_size for path in evictable_paths):
            raise QuotaExceededError(
                "Your space on the backend is full: collect your results, free it with `splatward forget`, or have the"
                " backend started with a larger --store-gb."
            )
        file_count = len(file_stats)
        for path in sorted(evictable_paths, key=lambda path: file_stats[path].st_mtime):
            if excess_bytes <= 0 and file_count <= _MAX_FILES_PER_CLIENT:
                break
            self._delete_file(path)
            excess_bytes -= file_stats[path].st_size
            file_count -= 1
        if needed_bytes > shutil.disk_usage(self._directory).free - _RESERVED_DISK_BYTES:
            raise SplatwardError("The backend's disk is full: free some space on it, and try again.")

    def append_chunk(self, client_id: str, asset_id: str, offset: int, size: int, chunk: bytes) -> bool:
        """Append `chunk` if it is the next one, ignore it otherwise, and return whether all `size` bytes are stored."""
        partial_path = self.get_path(client_id, asset_id, ".partial")
        partial_path.parent.mkdir(mode=0o700, exist_ok=True)
        upload_hash = self._upload_hashes.setdefault(partial_path, _UploadHash())
        with partial_path.open("a+b") as stream:
            if chunk and offset == stream.tell() and offset + len(chunk) <= size:
                stream.write(chunk)
                stream.flush()
                os.fsync(stream.fileno())
            # After a restart the hash lags the file. It catches up in steps, so that other clients are answered.
            stream.seek(upload_hash.hashed_bytes)
            unhashed_data = stream.read(_MAX_HASH_BYTES_PER_REQUEST)
        upload_hash.hasher.update(unhashed_data)
        upload_hash.hashed_bytes += len(unhashed_data)
        if upload_hash.hashed_bytes < size:
            return False
        if upload_hash.hasher.hexdigest() != asset_id:
            self._delete_file(partial_path)
            raise SplatwardError("The file changed during its upload, so its SHA-256 does not match: try again.")
        partial_path.replace(self.get_path(client_id, asset_id))
        del self._upload_hashes[partial_path]
        return True

    def list_client_ids(self) -> set[str]:
        """Return the ids of the clients that have a directory in the store."""
        return {path.name for path in self._directory.glob(_CLIENT_DIRECTORY_GLOB)}

    def delete_asset(self, client_id: str, asset_id: str) -> int:
        """Delete an asset or its partial upload, and return the number of deleted files."""
        name = self.get_path(client_id, asset_id).name
        return self._delete_matching_files(f"{client_id}/{name}*")

    def delete_client_files(self, client_id: str) -> int:
        """Delete a client's directory, and return the number of deleted files."""
        file_count = self._delete_matching_files(f"{client_id}/*")
        shutil.rmtree(self._directory / client_id, ignore_errors=True)
        return file_count

    def delete_plans(self, client_id: str) -> None:
        """Delete all of a client's cached camera plans, since their names do not say which asset each is for."""
        self._delete_matching_files(f"{client_id}/*{PLAN_FILE_SUFFIX}")

    def delete_partial_checkpoints(self) -> None:
        """Delete the temporary files of checkpoints that a worker was writing when it died."""
        self._delete_matching_files(f"{_CLIENT_DIRECTORY_GLOB}/.*.partial")

    def delete_expired_files(self, client_id: str, max_age_seconds: float, ids_in_use: Collection[str]) -> None:
        """Delete the client's files that no job needs and that were last used over `max_age_seconds` ago."""
        for path in self._directory.glob(f"{client_id}/*"):
            if path.stem not in ids_in_use and time.time() - path.stat().st_mtime > max_age_seconds:
                self._delete_file(path)

    def _delete_matching_files(self, pattern: str) -> int:
        paths = list(self._directory.glob(pattern))
        for path in paths:
            self._delete_file(path)
        return len(paths)

    def _delete_file(self, path: Path) -> None:
        logger.debug("Deleting %s.", path)
        path.unlink(missing_ok=True)
        self._upload_hashes.pop(path, None)
