"""This user's server on this machine: its files, and how to find, start and stop it."""

import contextlib
import hashlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..coroutines import Coroutine
from ..errors import ProtocolError, SplatwardError
from ..home import create_home_directory, get_home_directory
from .client import Client, connect_client
from .connection import Connection, Endpoint, ServerUnreachableError
from .protocol import Message, get_typed_field

IDLE_TIMEOUT_MINUTES = 10
LAUNCH_VARIABLE = "SPLATWARD_LAUNCH"  # holds `LaunchConfig.tag` in a server that a client started
MAX_LOG_BYTES = 5 << 20

_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 10
_LAUNCH_RACE_TIMEOUT_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.05
_TAG_LENGTH = 16
_BLENDER_PYTHON_VARIABLES = ("PYTHONHOME", "PYTHONPATH")
_NOT_RUNNING_MESSAGE = "No Splatward backend is running for this user: start one with `splatward serve`."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchConfig:
    """The command that runs Splatward, and the environment variables that it needs."""

    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def tag(self) -> str:
        """A hash that identifies this config, or "" if it sets no variables."""
        if not self.environment:
            return ""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:_TAG_LENGTH]


def get_server_info_path() -> Path:
    """Return the file in which a running server publishes its address and its public key."""
    return get_home_directory() / "backend.json"


def get_client_key_path() -> Path:
    """Return the file that holds this user's secret key for the local server."""
    return get_home_directory() / "client.key"


def get_log_path() -> Path:
    """Return the log of a server that a client started."""
    return get_home_directory() / "backend.log"


def read_server_info() -> Message:
    """Read what the running server has published: `address`, `outward`, `key` and `launch`."""
    try:
        server_info = json.loads(get_server_info_path().read_bytes())
        for name in ("address", "key"):
            get_typed_field(server_info, name, str)
    except (OSError, ValueError, ProtocolError) as error:
        raise ServerUnreachableError(_NOT_RUNNING_MESSAGE) from error
    return server_info


def _read_endpoint(address: str | None = None) -> Endpoint:
    server_info = read_server_info()
    try:
        secret_key = get_client_key_path().read_text()
    except OSError as error:
        raise ServerUnreachableError(_NOT_RUNNING_MESSAGE) from error
    return Endpoint(address or server_info["address"], server_info["key"], secret_key)


def _resolve_endpoint(launch_config: LaunchConfig | None) -> Coroutine[Endpoint]:
    """Find the server after a lost connection, and restart it if it crashed."""
    if not get_server_info_path().exists():  # only a clean exit deletes this file
        raise ServerUnreachableError(
            "The backend was stopped. Its jobs resume when it next starts: repeat the request then."
        )
    if launch_config is None:
        return _read_endpoint()
    with (yield from connect_or_start(launch_config)) as client:
        return client.connection.endpoint


def connect_to_server(address: str | None = None, launch_config: LaunchConfig | None = None) -> Coroutine[Client]:
    """Connect to this user's running server, at `address` or by default at the one that it published."""
    resolve_endpoint = None
    if address in (None, read_server_info()["address"]):
        resolve_endpoint = partial(_resolve_endpoint, launch_config)
    return (yield from connect_client(Connection(_read_endpoint(address), resolve_endpoint)))


def start_detached_process(
    command: Sequence[str], log_path: Path, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start a process that outlives this one's window or terminal, and append its output to `log_path`."""
    # Blender's own Python must not leak into the backend's.
    inherited = {name: value for name, value in os.environ.items() if name not in _BLENDER_PYTHON_VARIABLES}
    creation_flags = 0
    if sys.platform == "win32":
        creation_flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    try:
        log_path.touch(mode=0o600)
        with log_path.open("ab") as log_stream:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_stream,
                stderr=log_stream,
                cwd=log_path.parent,
                env=inherited | dict(environment),
                start_new_session=True,
                creationflags=creation_flags,
            )
    except OSError as error:
        raise SplatwardError(f"The backend, {command[0]}, can't be started: {error.strerror}.") from error


def read_last_log_line(log_path: Path, start_offset: int = 0) -> str:
    """Return the last line after the byte `start_offset`, without its full stop, for use in an error message."""
    lines = log_path.read_bytes()[start_offset:].decode(errors="replace").strip().splitlines()
    return lines[-1].rstrip(".") if lines else "it printed nothing"


def _rotate_log(log_path: Path) -> int:
    """Move a log that exceeds MAX_LOG_BYTES to `NAME.1`, and return the offset at which new output will start."""
    try:
        size = log_path.stat().st_size
    except OSError:
        return 0
    if size > MAX_LOG_BYTES:
        with contextlib.suppress(OSError):  # Windows can't rename a file that another launch has open
            log_path.replace(log_path.with_name(f"{log_path.name}.1"))
            return 0
    return size


def stop_launched_server(keep_tag: str = "") -> Coroutine[None]:
    """Stop a server that was started with environment variables, unless its `LaunchConfig.tag` is `keep_tag`.

    Raise if this user has unfinished jobs on it.
    """
    try:
        launch_tag = read_server_info().get("launch", "")
    except ServerUnreachableError:
        return
    if launch_tag in ("", keep_tag):
        return
    with contextlib.suppress(ServerUnreachableError), Client(Connection(_read_endpoint())) as client:
        job_count = yield from client.count_unfinished_jobs()
        if job_count:
            raise SplatwardError(f"The backend has {job_count} unfinished job(s): wait for them, or cancel them.")
    yield from stop_server()


def _start_server(launch_config: LaunchConfig) -> Coroutine[Client]:
    environment = {
        **launch_config.environment,
        "SPLATWARD_HOME": str(create_home_directory()),
        LAUNCH_VARIABLE: launch_config.tag,
    }
    command = [*launch_config.command, "serve", "--idle-minutes", str(IDLE_TIMEOUT_MINUTES)]
    log_path = get_log_path()
    log_offset = _rotate_log(log_path)
    process = start_detached_process(command, log_path, environment)
    logger.info("Started a local server with pid %d, which logs to %s.", process.pid, log_path)
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        yield _POLL_INTERVAL_SECONDS
        try:
            return (yield from connect_to_server(launch_config=launch_config))
        except ServerUnreachableError:
            if process.poll() is not None:  # it may have lost a race with another server, which will answer soon
                deadline = min(deadline, time.monotonic() + _LAUNCH_RACE_TIMEOUT_SECONDS)
    last_line = read_last_log_line(log_path, log_offset)
    raise SplatwardError(f"The backend, {command[0]}, did not start ({last_line}). Its log is {log_path}.")


def connect_or_start(launch_config: LaunchConfig | None) -> Coroutine[Client]:
    """Connect to the running server, or start a detached one. `launch_config` is None if no backend is installed."""
    # A running server has already read its variables, such as whether it may go online.
    if launch_config and launch_config.environment:
        try:
            yield from stop_launched_server(keep_tag=launch_config.tag)
        except SplatwardError as error:
            logger.info("The running server keeps its environment: %s", error)
    try:
        return (yield from connect_to_server(launch_config=launch_config))
    except ServerUnreachableError:
        if launch_config is None:
            raise SplatwardError(
                "The Splatward backend was not found: press Install Backend, in the panel or the add-on's preferences."
            ) from None
    return (yield from _start_server(launch_config))


def stop_server() -> Coroutine[bool]:
    """Stop the running server, of any version, and return whether there was one."""
    try:
        with Client(Connection(_read_endpoint())) as client:
            yield from client.stop_server()
    except ServerUnreachableError:
        return False
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    while get_server_info_path().exists() and time.monotonic() < deadline:
        yield _POLL_INTERVAL_SECONDS
    return True
