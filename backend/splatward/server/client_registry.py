"""The keys that may use this server: its own user's, paired clients', and for one request those of pairing codes.

Each record is a file, so that `splatward clients` works beside a running server, and a revocation applies at once.
"""

import hashlib
import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from splatward_core import ProtocolError, SplatwardError, create_home_directory, local_server, write_bytes
from splatward_core.files import write_private_json
from splatward_core.rpc.connection import Endpoint
from splatward_core.rpc.pairing import encode_pairing_code
from splatward_core.rpc.protocol import get_typed_field

RECORD_VERSION = 1
CODE_LIFETIME_HOURS = 24
CLIENT_ID_LENGTH = 32
SHORT_ID_LENGTH = 8

_PAIRING_RETRY_SECONDS = 60  # a used code may repeat its request for this long, in case the reply was lost
_Z85_KEY_LENGTH = 40
_MAX_NAME_LENGTH = 80

logger = logging.getLogger(__name__)


def _load_or_create_secret_key(path: Path) -> bytes:
    import zmq

    if not path.exists() or len(path.read_bytes()) != _Z85_KEY_LENGTH:
        _, secret_key = zmq.curve_keypair()
        write_bytes(path, secret_key, private=True)
    return path.read_bytes()


def compute_client_id(public_key: bytes) -> str:
    """Compute the id under which a key's record, assets and jobs are stored."""
    return hashlib.sha256(public_key).hexdigest()[:CLIENT_ID_LENGTH]


@dataclass(frozen=True)
class ClientRecord:
    """A paired client or a pairing code. The field names are stored."""

    name: str
    since: float  # creation time
    expires: float | None = None  # expiry time, which only a pairing code has
    enrolled: str = ""  # id of the client that a pairing code has registered

    @property
    def is_pairing_code(self) -> bool:
        return self.expires is not None

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires < time.time()


class ClientRegistry:
    """The client records and the server's key in the home directory."""

    def __init__(self) -> None:
        import zmq

        home_directory = create_home_directory()
        self._directory = home_directory / "clients"
        self._directory.mkdir(mode=0o700, exist_ok=True)
        local_secret_key = _load_or_create_secret_key(local_server.get_client_key_path())
        self.local_client_id = compute_client_id(zmq.curve_public(local_secret_key))
        self.server_secret_key = _load_or_create_secret_key(home_directory / "server.key")
        self.server_public_key = zmq.curve_public(self.server_secret_key).decode()

    def find_client(self, client_id: str) -> ClientRecord | None:
        """Return the record of `client_id`, or None if it is unknown, unreadable or expired."""
        if client_id == self.local_client_id:
            return ClientRecord("this user", since=0)
        record = self._read_record(client_id)
        return None if record is None or record.is_expired else record

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether the public `key` may connect. ZeroMQ's authenticator requires this name."""
        return self.find_client(compute_client_id(key)) is not None

    def is_revoked(self, client_id: str) -> bool:
        """Return whether the record is deleted. One that is temporarily unreadable does not count."""
        return client_id != self.local_client_id and not self._get_record_path(client_id).exists()

    def list_clients(self) -> dict[str, ClientRecord]:
        """Return the paired clients and the unused pairing codes by id, oldest first."""
        records = {}
        for path in self._directory.glob("*.json"):
            record = self.find_client(path.stem)
            if record and not record.enrolled:
                records[path.stem] = record
        return dict(sorted(records.items(), key=lambda entry: entry[1].since))

    def create_pairing_code(self, address: str) -> str:
        """Delete the expired codes, and return a new one for the server at `address`."""
        import zmq

        for path in self._directory.glob("*.json"):
            record = self._read_record(path.stem)
            if record and record.is_expired:
                path.unlink(missing_ok=True)
        public_key, secret_key = zmq.curve_keypair()
        now = time.time()
        code_record = ClientRecord("", since=now, expires=now + 3600 * CODE_LIFETIME_HOURS)
        self._write_record(compute_client_id(public_key), code_record)
        return encode_pairing_code(Endpoint(address, self.server_public_key, secret_key.decode()))

    def register_client(self, code_id: str, code_record: ClientRecord, public_key: bytes, name: str) -> None:
        """Use up a pairing code to register `public_key`. Repeating the request with the same key succeeds."""
        client_id = compute_client_id(public_key)
        if code_record.enrolled not in ("", client_id) or client_id == code_id:
            raise SplatwardError("That pairing code has been used: get a new one with `splatward clients --invite`.")
        if code_record.enrolled:
            return
        if self.find_client(client_id) is None:
            self._write_record(client_id, ClientRecord(name[:_MAX_NAME_LENGTH], since=time.time()))
        retry_deadline = time.time() + _PAIRING_RETRY_SECONDS
        self._write_record(code_id, ClientRecord("", code_record.since, expires=retry_deadline, enrolled=client_id))
        logger.info("Paired client %s.", client_id[:SHORT_ID_LENGTH])

    def revoke_client(self, name_or_id: str) -> ClientRecord:
        """Delete and return the one record that has this id prefix or, failing that, this name."""
        records = self.list_clients()
        matching_ids = []
        if len(name_or_id) >= SHORT_ID_LENGTH:
            matching_ids = [client_id for client_id in records if client_id.startswith(name_or_id)]
        if name_or_id and not matching_ids:
            matching_ids = [client_id for client_id, record in records.items() if record.name == name_or_id]
        if len(matching_ids) != 1:
            raise SplatwardError(
                f"--revoke {name_or_id!r} matches {len(matching_ids)} clients: give an id from `splatward clients`."
            )
        self._get_record_path(matching_ids[0]).unlink()
        return records[matching_ids[0]]

    def _get_record_path(self, client_id: str) -> Path:
        return self._directory / f"{client_id}.json"

    def _write_record(self, client_id: str, record: ClientRecord) -> None:
        write_private_json(self._get_record_path(client_id), {"version": RECORD_VERSION, **asdict(record)})

    def _read_record(self, client_id: str) -> ClientRecord | None:
        try:
            stored = json.loads(self._get_record_path(client_id).read_bytes())
            name = get_typed_field(stored, "name", str)
            is_permanent = "expires" in stored and stored["expires"] is None
            return ClientRecord(
                name,
                since=get_typed_field(stored, "since", float),
                expires=None if is_permanent else get_typed_field(stored, "expires", float),
                enrolled=get_typed_field(stored, "enrolled", str),
            )
        except (OSError, ValueError, ProtocolError):
            return None
