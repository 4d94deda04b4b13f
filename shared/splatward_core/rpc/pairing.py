"""Pairing with servers on other machines, and connecting to a server by name.

A pairing code holds a single-use key. Its only permission is to register another key, which never leaves the client.
"""

import base64
import hashlib
import json
import logging
import re
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from pathlib import Path

from ..coroutines import Coroutine
from ..errors import FileFormatError, ProtocolError, SplatwardError
from ..files import write_private_json
from ..home import create_home_directory, get_home_directory
from . import local_server
from .client import Client, connect_client
from .connection import Connection, Endpoint, ServerUnreachableError
from .protocol import get_typed_field

DEFAULT_SERVER_NAME = "remote"
RECORD_VERSION = 1
MAX_PORT = 65535

_CONNECT_TIMEOUT_SECONDS = 5  # covers a server that is restarting
_CODE_PREFIX = "SW1"
_MIN_CODE_LENGTH = 100
_KEY_BYTES = 32
_CHECKSUM_BYTES = 4
_BASE32_BLOCK_LENGTH = 8
_ADDRESS_PATTERN = re.compile(r"(?:[\w.-]{1,253}|\[[0-9a-f:.]+\]):(?P<port>\d{1,5})", re.ASCII | re.IGNORECASE)
_SERVER_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")

logger = logging.getLogger(__name__)


def parse_address(text: str) -> str:
    """Validate HOST:PORT, with or without its scheme, and return it as tcp://HOST:PORT."""
    host_and_port = text.strip().removeprefix("tcp://")
    match = _ADDRESS_PATTERN.fullmatch(host_and_port)
    if not match or not 0 < int(match["port"]) <= MAX_PORT:
        raise SplatwardError(f"{text:.80} is not an address: give a host and a port, such as 192.168.1.20:7000.")
    return f"tcp://{host_and_port}"


def _compute_checksum(payload: bytes) -> bytes:
    return hashlib.sha256(payload).digest()[:_CHECKSUM_BYTES]


def encode_pairing_code(endpoint: Endpoint) -> str:
    """Encode `endpoint` in letters and digits, which a double click selects and no shell or chat program changes."""
    from zmq.utils import z85

    server_key = z85.decode(endpoint.server_key.encode())
    secret_key = z85.decode(endpoint.secret_key.encode())
    payload = server_key + secret_key + endpoint.address.removeprefix("tcp://").encode()
    encoded = base64.b32encode(_compute_checksum(payload) + payload).decode()
    return _CODE_PREFIX + encoded.rstrip("=")


def decode_pairing_code(code: str) -> Endpoint:
    """Decode a pasted code, which may span lines, be quoted, be in either case or follow `splatward pair`."""
    from zmq.utils import z85

    compact_code = re.sub(r"""[\s"'`]""", "", code).upper()
    encoded = compact_code.rpartition("SPLATWARDPAIR")[2].removeprefix(_CODE_PREFIX)
    padding = "=" * (-len(encoded) % _BASE32_BLOCK_LENGTH)
    try:
        decoded = base64.b32decode(encoded + padding)
    except ValueError:
        decoded = b""
    checksum = decoded[:_CHECKSUM_BYTES]
    payload = decoded[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(payload) or len(payload) <= 2 * _KEY_BYTES:
        raise SplatwardError(f"That is not a whole pairing code: copy all of it, from {_CODE_PREFIX} to its end.")
    return Endpoint(
        address=parse_address(payload[2 * _KEY_BYTES :].decode(errors="replace")),
        server_key=z85.encode(payload[:_KEY_BYTES]).decode(),
        secret_key=z85.encode(payload[_KEY_BYTES : 2 * _KEY_BYTES]).decode(),
    )


def _get_record_path(name: str) -> Path:
    if not _SERVER_NAME_PATTERN.fullmatch(name) or name == "local":
        raise SplatwardError(
            f"{name!r} can't name a backend: use lowercase letters, digits and dashes, and not `local`."
        )
    return get_home_directory() / "remotes" / f"{name}.json"


def list_server_names() -> list[str]:
    """Return the sorted names of the paired servers."""
    return sorted(path.stem for path in get_home_directory().glob("remotes/*.json"))


def load_endpoint(name: str) -> Endpoint:
    """Load the address and the keys of the paired server `name`."""
    server_names = list_server_names()
    if name not in server_names:
        message = f"No backend is paired as {name!r}: pair with `splatward pair CODE`."
        if server_names:
            message += f" The paired backends are {', '.join(server_names)}."
        raise SplatwardError(message)
    record_path = _get_record_path(name)
    try:
        record = json.loads(record_path.read_bytes())
        return Endpoint(*(get_typed_field(record, entry.name, str) for entry in fields(Endpoint)))
    except (OSError, ValueError, ProtocolError) as error:
        raise FileFormatError(f"{record_path} is damaged: delete it, and pair again.") from error


def _find_unused_name(used_names: Collection[str]) -> str:
    name = DEFAULT_SERVER_NAME
    number = 1
    while name in used_names:
        number += 1
        name = f"{DEFAULT_SERVER_NAME}-{number}"
    return name


def pair_server(code: str, client_name: str, name: str | None = None, address: str | None = None) -> Coroutine[str]:
    """Register as `client_name` with the server that issued `code`, and return the server's local name.

    `name` overrides the default name, and `address` the address in the code.
    """
    import zmq

    code_endpoint = decode_pairing_code(code)
    if address:
        code_endpoint = replace(code_endpoint, address=parse_address(address))
    paired = {paired_name: load_endpoint(paired_name) for paired_name in list_server_names()}

    # A known server keeps its name and its client key, and therefore its jobs. Another server never replaces it.
    existing_names = [other for other in paired if paired[other].server_key == code_endpoint.server_key]
    if existing_names:
        name = name or existing_names[0]
        secret_key = paired[existing_names[0]].secret_key
    else:
        name = name or _find_unused_name(paired)
        secret_key = zmq.curve_keypair()[1].decode()
    if name in paired and name not in existing_names:
        raise SplatwardError(f"Another backend is paired as {name}: choose another name, or unpair that one.")

    record_path = _get_record_path(name)
    endpoint = replace(code_endpoint, secret_key=secret_key)
    public_key = zmq.curve_public(secret_key.encode()).decode()
    create_home_directory()
    with (yield from connect_client(Connection(code_endpoint))) as client:
        # The record is written first, because the code is used up even if the reply is lost.
        write_private_json(record_path, {"version": RECORD_VERSION, **asdict(endpoint)})
        try:
            yield from client.connection.send_request("pair", key=public_key, name=client_name)
        except SplatwardError as error:
            if name not in paired and not isinstance(error, ServerUnreachableError):
                record_path.unlink()
            raise
    logger.info("Paired with %s as %s.", endpoint.address, name)
    return name


def unpair_server(name: str) -> None:
    """Delete the record of the paired server `name`, including the client's key."""
    if name not in list_server_names():
        raise SplatwardError(f"No backend is paired as {name!r}: `splatward pair` lists the names.")
    _get_record_path(name).unlink()


def _connect_to_paired_server(endpoint: Endpoint) -> Coroutine[Client]:
    return connect_client(Connection(endpoint, connect_timeout_seconds=_CONNECT_TIMEOUT_SECONDS))


def connect_to_server(server: str, launch_config: local_server.LaunchConfig | None = None) -> Coroutine[Client]:
    """Connect to `server`: "local", which is started if necessary, a paired server's name, or the address of either."""
    if server == "local":
        return (yield from local_server.connect_or_start(launch_config))
    if server.upper().startswith(_CODE_PREFIX) and len(server) > _MIN_CODE_LENGTH:
        raise SplatwardError("That is a pairing code: give it to `splatward pair`, which prints the name to use here.")
    if ":" not in server:
        return (yield from _connect_to_paired_server(load_endpoint(server)))
    address = parse_address(server)
    for endpoint in map(load_endpoint, list_server_names()):
        if endpoint.address == address:
            return (yield from _connect_to_paired_server(endpoint))
    return (yield from local_server.connect_to_server(address, launch_config))
