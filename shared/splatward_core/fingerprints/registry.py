"""The private registry of recipients' keys, delivered assets and deliveries.

Each entry is a file that is written atomically and never changed. Different entries have different names on every
machine, so two registries merge by copying one over the other. The names reveal no recipient.
"""

import errno
import hashlib
import json
import logging
import os
import re
import secrets
import sys
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from ..errors import FileFormatError, SettingsError
from ..files import create_write_error, open_atomic, open_for_reading, write_private_json
from ..formats.validation import DamagedDataError, JsonValue, parse_json
from ..home import create_home_directory, get_home_directory
from .cloud import Cloud
from .embedding import KEY_BYTES, Reference

FORMAT_VERSION = 1
MAX_NAME_LENGTH = 200  # characters

_DIRECTORY_NAME = "fingerprints"
_RECIPIENTS = "recipients"
_REFERENCES = "assets"
_DELIVERIES = "deliveries"
_LOCK_NAME = "lock"
_PRIVATE_DIRECTORY_MODE = 0o700
_ID_LENGTH = 32  # hexadecimal digits
_ID_PATTERN = re.compile(f"[0-9a-f]{{{_ID_LENGTH}}}")
_KEY_PATTERN = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}")
_UNIQUE_SUFFIX_BYTES = 8
_DAMAGED_ARCHIVE_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile)

Entry = TypeVar("Entry")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipient:
    """A name and its secret key. Neither is in the `repr`, which may reach a log."""

    name: str = field(repr=False)
    key: bytes = field(repr=False)
    time: str  # of its creation, in ISO 8601

    @property
    def identifier(self) -> str:
        return hashlib.sha256(self.key).hexdigest()[:_ID_LENGTH]

    def has_name(self, name: str) -> bool:
        return normalize_name(self.name) == normalize_name(name)


@dataclass(frozen=True)
class Delivery:
    """One fingerprinted file."""

    recipient: Recipient
    reference_id: str
    asset_name: str
    file_name: str = field(repr=False)  # users often name a file after its recipient
    digest: str  # the file's SHA-256
    time: str  # in ISO 8601

    @property
    def date(self) -> str:
        return self.time.partition("T")[0]

    def describe(self) -> str:
        """Return one line that says who received what."""
        return f"{self.date}: {self.recipient.name} received {self.asset_name} as {self.file_name}"

    def to_dict(self) -> dict[str, str]:
        """Return what the owner may see, which excludes the key."""
        return {
            "recipient": self.recipient.name,
            "asset": self.asset_name,
            "file": self.file_name,
            "sha256": self.digest,
            "time": self.time,
        }


def parse_recipient_name(name: object) -> str:
    """Return `name` without surrounding spaces, or raise a SettingsError, which does not quote it."""
    if not isinstance(name, str) or not 0 < len(name.strip()) <= MAX_NAME_LENGTH:
        raise SettingsError(
            f"`recipient` must be a name of 1 to {MAX_NAME_LENGTH} characters: give one, or omit it for a copy without"
            " a fingerprint."
        )
    return unicodedata.normalize("NFC", name.strip())


def normalize_name(name: str) -> str:
    """Return the form in which two spellings of one recipient's name are equal."""
    return unicodedata.normalize("NFKC", name).strip()


def _get_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def _acquire_lock(stream: BinaryIO) -> None:
    """Wait for an exclusive lock, which the system releases when `stream` is closed or its process is killed."""
    if sys.platform == "win32":
        import msvcrt

        while True:
            try:
                return msvcrt.locking(stream.fileno(), msvcrt.LK_LOCK, 1)
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # which it raises after waiting for ten seconds
                    raise
    else:
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX)


def _sync_directory(directory: Path) -> None:
    """Make the names in `directory` survive a power failure. Windows and some file systems can't do this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise FileFormatError(f"{path} was written by a later release of Splatward: continue with that release.")


def _parse_recipient(record: JsonValue) -> Recipient:
    key_text = record["key"].to_str()
    if not _KEY_PATTERN.fullmatch(key_text):
        raise DamagedDataError("The key is malformed.")
    return Recipient(record["name"].to_str(), bytes.fromhex(key_text), record["time"].to_str())


def _parse_delivery(record: JsonValue, recipients: Mapping[str, Recipient]) -> Delivery:
    recipient = recipients.get(record["recipient"].to_str())
    reference_id = record["asset"].to_str()
    if recipient is None or not _ID_PATTERN.fullmatch(reference_id):
        raise DamagedDataError("The recipient or the asset is unknown.")
    asset_name, file_name, digest, time = (record[key].to_str() for key in ("asset_name", "file", "sha256", "time"))
    return Delivery(recipient, reference_id, asset_name, file_name, digest, time)


class Registry:
    """The registry in SPLATWARD_HOME. `notices` names each entry that was skipped because it is damaged."""

    def __init__(self) -> None:
        self.directory = get_home_directory() / _DIRECTORY_NAME
        self.notices: list[str] = []

    def list_recipients(self) -> list[Recipient]:
        """Return the recipients, oldest first. After a merge, one name may have several keys."""
        recipients = self._read_entries(_RECIPIENTS, _parse_recipient)
        return sorted(recipients, key=lambda recipient: (recipient.time, recipient.identifier))

    def list_deliveries(self) -> list[Delivery]:
        """Return the deliveries, oldest first."""
        recipients = {recipient.identifier: recipient for recipient in self.list_recipients()}
        deliveries = self._read_entries(_DELIVERIES, lambda record: _parse_delivery(record, recipients))
        return sorted(deliveries, key=lambda delivery: delivery.time)

    def list_deliveries_to(self, name: str) -> list[Delivery]:
        """Return the deliveries to the recipient called `name`, oldest first."""
        return [delivery for delivery in self.list_deliveries() if delivery.recipient.has_name(name)]

    def ensure_recipient(self, name: str) -> Recipient:
        """Return the recipient called `name`, who gets a new random key if the name is new."""
        name = parse_recipient_name(name)
        with self._lock_for_writing():
            for recipient in self.list_recipients():
                if recipient.has_name(name):
                    return recipient
            recipient = Recipient(name, secrets.token_bytes(KEY_BYTES), _get_current_time())
            self._write_recipient(recipient)
        return recipient

    def add_delivery(
        self, recipient: Recipient, reference: Reference, asset_name: str, file_name: str, digest: str
    ) -> None:
        """Durably record that `recipient` gets a file whose SHA-256 is `digest`, with all that tracing it needs."""
        record = {
            "recipient": recipient.identifier,
            "asset": reference.identifier,
            "asset_name": asset_name,
            "file": file_name,
            "sha256": digest,
        }
        prefix = hashlib.sha256(json.dumps(record).encode()).hexdigest()[:_ID_LENGTH]
        with self._lock_for_writing():
            self._write_recipient(recipient)
            self._write_reference(reference)
            if not any((self.directory / _DELIVERIES).glob(f"{prefix}-*.json")):
                stem = f"{prefix}-{secrets.token_hex(_UNIQUE_SUFFIX_BYTES)}"
                self._write_record(_DELIVERIES, stem, record | {"time": _get_current_time()})

    def load_reference(self, identifier: str) -> Reference | None:
        """Return the stored reference, or None if there is none. A damaged one raises a `DamagedDataError`."""
        path = self._get_reference_path(identifier)
        if not os.path.lexists(path):
            return None
        try:
            with path.open("rb") as stream, np.load(stream) as archive:
                _check_version(int(archive["version"]), path)
                positions = archive["positions"].astype(float)
                rgba = archive["rgba"].astype(np.float32)
                cloud = Cloud(positions, archive["quats"], archive["log_scales"], rgba, archive["up"])
                return Reference(identifier, cloud, archive["spacings"], archive["amplitudes"])
        except _DAMAGED_ARCHIVE_ERRORS as error:
            raise DamagedDataError(
                f"{path} is damaged: restore it from a backup, or move it away and deliver the same asset again."
            ) from error

    def _get_reference_path(self, identifier: str) -> Path:
        return self.directory / _REFERENCES / f"{identifier}.npz"

    def _read_entries(self, kind: str, parse_entry: Callable[[JsonValue], Entry]) -> list[Entry]:
        directory = self.directory / kind
        try:
            # Unlike `glob`, this raises for an unreadable directory, which must not pass for an empty one.
            paths = [path for path in directory.iterdir() if path.suffix == ".json" and path.name[0] != "."]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise FileFormatError(f"{directory} can't be read: {error.strerror}.") from error
        entries = []
        for path in sorted(paths):
            with open_for_reading(path) as stream:
                data = stream.read()
            try:
                record = parse_json(data, path.name)
                _check_version(record["version"].to_int(), path)
                entries.append(parse_entry(record))
            except DamagedDataError:  # its message may quote a name or a key
                notice = f"{path} is damaged or lacks its recipient, and is skipped: restore the registry's backup."
                if notice not in self.notices:
                    self.notices.append(notice)
        return entries

    @contextmanager
    def _lock_for_writing(self) -> Iterator[None]:
        """Create the directories, hold the lock, and delete the partial files of killed writers."""
        home_directory = create_home_directory()
        directories = [self.directory, *(self.directory / kind for kind in (_RECIPIENTS, _REFERENCES, _DELIVERIES))]
        try:
            for directory in directories:
                directory.mkdir(mode=_PRIVATE_DIRECTORY_MODE, exist_ok=True)
            with suppress(PermissionError):  # some file systems have no modes
                self.directory.chmod(_PRIVATE_DIRECTORY_MODE)  # a restored backup may have lost it
            for directory in (home_directory, self.directory):
                _sync_directory(directory)
            with (self.directory / _LOCK_NAME).open("ab") as stream:
                _acquire_lock(stream)
                for path in list(self.directory.glob("*/.splatward-*.partial")):
                    path.unlink()
                yield
        except OSError as error:
            raise create_write_error(self.directory, error) from error

    def _write_record(self, kind: str, stem: str, record: Mapping[str, Any]) -> None:
        path = self.directory / kind / f"{stem}.json"
        if not path.exists():
            write_private_json(path, {"version": FORMAT_VERSION, **record})
            _sync_directory(path.parent)

    def _write_recipient(self, recipient: Recipient) -> None:
        record = {"name": recipient.name, "key": recipient.key.hex(), "time": recipient.time}
        self._write_record(_RECIPIENTS, recipient.identifier, record)

    def _write_reference(self, reference: Reference) -> None:
        path = self._get_reference_path(reference.identifier)
        if path.exists():
            return
        cloud = reference.cloud
        single_positions = cloud.positions.astype(np.float32)
        with open_atomic(path, private=True) as stream:
            np.savez(
                stream,
                version=FORMAT_VERSION,
                positions=single_positions if np.array_equal(single_positions, cloud.positions) else cloud.positions,
                quats=cloud.quats,
                log_scales=cloud.log_scales,
                rgba=cloud.rgba.astype(np.float16),
                up=cloud.up,
                spacings=reference.spacings,
                amplitudes=reference.amplitudes,
            )
        _sync_directory(path.parent)
        logger.debug("Stored reference %s, of %d Gaussians.", reference.identifier, len(cloud))
