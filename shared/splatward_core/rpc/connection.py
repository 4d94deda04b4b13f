"""A CURVE-encrypted connection to a server. It reconnects and resends, because every request is idempotent."""

import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..coroutines import Coroutine
from ..errors import InternalError, SplatwardError
from ..version import __version__
from . import protocol
from .protocol import Message

REQUEST_TIMEOUT_SECONDS = 15.0  # without a reply for this long, the connection counts as lost
RECONNECT_TIMEOUT_SECONDS = 600.0

_MIN_CHUNK_BYTES = 32 << 10
_INITIAL_CHUNK_BYTES = 512 << 10
_TARGET_CHUNK_SECONDS = 1.0
_MAX_CHUNK_GROWTH = 4
_MIN_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.1
_MIN_RECONNECT_DELAY_SECONDS = 0.1
_MAX_RECONNECT_DELAY_SECONDS = 2.0
_BACKOFF_FRACTION = 0.25  # a delay grows by this fraction of the time already waited
_LAST_REPLY_TIMEOUT_MS = 20


logger = logging.getLogger(__name__)


class ServerUnreachableError(SplatwardError):
    """No server answers, or the server has stopped answering."""


@dataclass(frozen=True)
class Endpoint:
    """A server's address and public key, and the client's secret key. The field names are stored."""

    address: str
    server_key: str = field(repr=False)
    secret_key: str = field(repr=False)


class Connection:
    """Sends requests to one server.

    `resolve_endpoint` is called before each reconnection, to find a server that may have moved.
    `connect_timeout_seconds` is how long to retry a server that has not answered yet.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        resolve_endpoint: Callable[[], Coroutine[Endpoint]] | None = None,
        connect_timeout_seconds: float = 0,
    ) -> None:
        self.endpoint = endpoint
        self.on_reconnect: Callable[[], None] = lambda: None  # it may raise, to stop retrying
        self.chunk_bytes = _INITIAL_CHUNK_BYTES  # adapts to the measured throughput
        self._resolve_endpoint = resolve_endpoint
        self._connect_timeout_seconds = connect_timeout_seconds
        self._request_numbers = itertools.count()
        self._has_received_reply = False
        self._open_socket()

    def close(self) -> None:
        """Close the socket, and drop any unsent request."""
        self._context.destroy(linger=0)

    def send_request(
        self, op: str, raw: bytes = b"", *, any_release: bool = False, retry: bool = True, **fields: Any
    ) -> Coroutine[tuple[Message, bytes]]:
        """Send the operation `op`, and return the reply and its raw frame, or raise the error that it holds.

        `any_release` accepts a reply from another version. With `retry=False`, a lost connection fails at once.
        """
        start_time = time.monotonic()
        while True:
            response = yield from self._attempt_request({"op": op, **fields}, raw)
            if response is not None:
                break
            if not retry:
                raise ServerUnreachableError(f"The connection to {self.endpoint.address} is down.")
            yield from self._reconnect(start_time)
            # The connection may be up, but too slow for the previous chunk size.
            raw = raw[: self.chunk_bytes]
            if "most" in fields:
                fields["most"] = self.chunk_bytes
        self._has_received_reply = True
        reply, _ = response
        if not any_release and not protocol.is_same_release(reply):
            raise protocol.create_version_mismatch_error(reply.get("version"), __version__)
        if "error" in reply:
            error_class = InternalError if reply.get("is_internal_error") else SplatwardError
            raise error_class(str(reply["error"]))
        return response

    def _open_socket(self) -> None:
        import zmq

        address = self.endpoint.address
        logger.debug("Connecting to %s.", address)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.maxmsgsize = protocol.MAX_FRAME_BYTES
        self._socket.ipv6 = "[" in address
        try:
            self._socket.curve_serverkey = self.endpoint.server_key.encode()
            self._socket.curve_secretkey = self.endpoint.secret_key.encode()
            self._socket.curve_publickey = zmq.curve_public(self.endpoint.secret_key.encode())
            events = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            self._monitor_socket = self._socket.get_monitor_socket(events)
            self._socket.connect(address)
        except (zmq.ZMQError, ValueError) as error:
            self.close()
            raise ServerUnreachableError(
                f"{address} is not a backend's address, such as tcp://127.0.0.1:5555 ({error})."
            ) from error

    def _create_authentication_error(self) -> SplatwardError:
        return SplatwardError(
            f"The backend at {self.endpoint.address} does not know this client's key: it was revoked, or its pairing"
            " code is used or expired, so pair with a new code."
        )

    def _attempt_request(self, message: Message, raw: bytes) -> Coroutine[tuple[Message, bytes] | None]:
        """Send `message` once, and return the reply and its raw frame, or None if the connection is lost."""
        import zmq
        from zmq.utils.monitor import recv_monitor_message

        request_number = next(self._request_numbers)
        start_time = time.monotonic()
        frames = protocol.encode_message(message | {"number": request_number}, raw)
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:  # ZeroMQ has dropped a peer that refused its key
            raise self._create_authentication_error() from None
        while True:
            # The monitor is polled first, so that a reply sent just before a disconnection is still read.
            has_socket_event = self._monitor_socket.poll(0)
            elapsed_seconds = time.monotonic() - start_time
            if self._socket.poll(_LAST_REPLY_TIMEOUT_MS if has_socket_event else 0):
                reply, reply_raw = protocol.decode_message(self._socket.recv_multipart())
                if reply.get("number") in (request_number, None):  # None if the server could not parse the request
                    self._update_chunk_size(len(raw) + len(reply_raw), elapsed_seconds)
                    return reply, reply_raw
            elif has_socket_event:
                if recv_monitor_message(self._monitor_socket)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    raise self._create_authentication_error()
                return None
            elif elapsed_seconds > REQUEST_TIMEOUT_SECONDS:
                return None
            else:
                yield min(_MIN_POLL_SECONDS + _BACKOFF_FRACTION * elapsed_seconds, _MAX_POLL_SECONDS)

    def _update_chunk_size(self, byte_count: int, elapsed_seconds: float) -> None:
        if byte_count < self.chunk_bytes and elapsed_seconds <= _TARGET_CHUNK_SECONDS:
            return  # a small, fast request does not measure the throughput
        growth = _TARGET_CHUNK_SECONDS / max(elapsed_seconds, _MIN_POLL_SECONDS)
        target_bytes = int(byte_count * min(growth, _MAX_CHUNK_GROWTH))
        self.chunk_bytes = min(max(target_bytes, _MIN_CHUNK_BYTES), protocol.CHUNK_BYTES)

    def _reconnect(self, start_time: float) -> Coroutine[None]:
        """Wait and open a new socket, or raise if the request that began at `start_time` has timed out."""
        address = self.endpoint.address
        elapsed_seconds = time.monotonic() - start_time
        if not self._has_received_reply and elapsed_seconds >= self._connect_timeout_seconds:
            raise ServerUnreachableError(
                f"No Splatward backend answers at {address}: start one with `splatward serve`, and check that its port"
                " is open."
            )
        if elapsed_seconds > RECONNECT_TIMEOUT_SECONDS:
            raise ServerUnreachableError(
                f"The backend at {address} has not answered for {protocol.format_duration(elapsed_seconds)}. Its jobs"
                " are kept: repeat the request once it is reachable."
            )
        logger.info("The connection to %s is down; reconnecting.", address)
        self.on_reconnect()
        yield min(_MIN_RECONNECT_DELAY_SECONDS + _BACKOFF_FRACTION * elapsed_seconds, _MAX_RECONNECT_DELAY_SECONDS)
        self.close()
        if self._resolve_endpoint:
            self.endpoint = yield from self._resolve_endpoint()
        self.chunk_bytes = _MIN_CHUNK_BYTES
        self._open_socket()
