"""The server's start-up, its CURVE-authenticated socket, and its main loop."""

import ipaddress
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from socket import AF_INET

import filelock
import zmq
from zmq.auth.thread import ThreadAuthenticator

from splatward_core import SplatwardError, create_home_directory, local_server
from splatward_core.files import write_private_json
from splatward_core.rpc.pairing import parse_address
from splatward_core.rpc.protocol import MAX_FRAME_BYTES

from .asset_store import AssetStore
from .client_registry import ClientRegistry, compute_client_id
from .config import ServerConfig
from .handlers import RequestHandler
from .job_queue import JobQueue

LOOPBACK_HOST = "127.0.0.1"
_WILDCARD_HOST = "0.0.0.0"
_CLEANUP_INTERVAL_SECONDS = 5
_MIN_RETRY_DELAY_SECONDS = 1
_LOCK_TIMEOUT_SECONDS = 0.5
_BUSY_POLL_TIMEOUT_MS = 20
_IDLE_POLL_TIMEOUT_MS = 250
_LINGER_MS = 200
_MAX_BUFFERED_MESSAGES = 4  # for each connection and direction
_KEEPALIVE_IDLE_SECONDS = 60

logger = logging.getLogger(__name__)


@dataclass
class _PeriodicTask:
    """Work that the main loop repeats. A failure is logged and retried later, so that the server keeps answering."""

    name: str
    function: Callable[[], None]
    interval_seconds: float
    due_time: float = 0

    def run_if_due(self) -> None:
        if time.monotonic() < self.due_time:
            return
        delay_seconds = max(self.interval_seconds, _MIN_RETRY_DELAY_SECONDS)
        try:
            self.function()
            delay_seconds = self.interval_seconds
        except OSError as error:  # such as a checkpoint that the worker has just replaced, or no memory for a worker
            logger.warning("The %s failed, and will be retried: %s", self.name, error)
        except Exception:
            logger.exception("Internal error in the %s, which will be retried.", self.name)
        self.due_time = time.monotonic() + delay_seconds


@contextmanager
def _open_socket(registry: ClientRegistry) -> Iterator[zmq.Socket[bytes]]:
    with ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        # Without an authenticator, CURVE encrypts but accepts any key.
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        stack.callback(authenticator.stop)
        authenticator.configure_curve_callback("*", registry)
        socket = stack.enter_context(context.socket(zmq.ROUTER))
        socket.linger = _LINGER_MS
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.rcvhwm = _MAX_BUFFERED_MESSAGES
        socket.sndhwm = _MAX_BUFFERED_MESSAGES
        socket.tcp_keepalive = 1  # closes connections whose peer has disappeared
        socket.tcp_keepalive_idle = _KEEPALIVE_IDLE_SECONDS
        socket.curve_secretkey = registry.server_secret_key
        socket.curve_server = True
        yield socket


def _bind_socket(socket: zmq.Socket[bytes], host: str, port: int) -> int:
    """Bind to `port`, or to any free port if it is 0, and return the bound port."""
    try:
        socket.bind(f"tcp://{host}:{port or '*'}")
    except zmq.ZMQError as error:
        reason = zmq.strerror(error.errno or 0)
        raise SplatwardError(
            f"The backend can't listen on {host}:{port} ({reason}): choose another --host or --port."
        ) from error
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def _bind_saved_port(socket: zmq.Socket[bytes], host: str, saved_port: int) -> int:
    """Bind to `saved_port`, or to any free port if that fails, and return the bound port."""
    try:
        return _bind_socket(socket, host, saved_port)
    except SplatwardError:
        return _bind_socket(socket, host, 0)


def _find_external_host(host: str) -> str:
    """Return `host`, or for the wildcard the IPv4 address by which other machines most likely reach this one."""
    if host != _WILDCARD_HOST:
        return host
    import psutil

    down_interfaces = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    ranked_hosts = []
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == AF_INET:
                ip = ipaddress.ip_address(entry.address)
                rank = (ip.is_loopback, interface in down_interfaces, ip.is_link_local, ip.is_private)
                ranked_hosts.append((rank, str(ip)))
    if not ranked_hosts:
        return LOOPBACK_HOST
    _, best_host = min(ranked_hosts, key=lambda ranked_host: ranked_host[0])
    return best_host


def _publish_server_info(host: str, port: int, external_address: str | None, public_key: str) -> None:
    local_host = LOOPBACK_HOST if host == _WILDCARD_HOST else host
    server_info = {
        "address": f"tcp://{local_host}:{port}",
        "outward": external_address or f"tcp://{_find_external_host(host)}:{port}",
        "key": public_key,
        "launch": os.environ.get(local_server.LAUNCH_VARIABLE, ""),
    }
    write_private_json(local_server.get_server_info_path(), server_info)


def _answer_request(socket: zmq.Socket[bytes], handler: RequestHandler) -> None:
    routing_id, *frames = socket.recv_multipart(copy=False)
    public_key = str(frames[0].get("User-Id")).encode()  # set by the authenticator
    reply_frames = handler.handle_request(compute_client_id(public_key), [frame.bytes for frame in frames])
    socket.send_multipart([routing_id.bytes, *reply_frames])


def _run_main_loop(
    socket: zmq.Socket[bytes], handler: RequestHandler, queue: JobQueue, idle_minutes: float | None
) -> None:
    cleanup_task = _PeriodicTask("cleanup", handler.delete_expired_data, _CLEANUP_INTERVAL_SECONDS)
    queue_task = _PeriodicTask("queue update", queue.poll_jobs, interval_seconds=0)
    last_activity_time = time.monotonic()
    while not handler.is_stop_requested:
        cleanup_task.run_if_due()
        has_request = socket.poll(_BUSY_POLL_TIMEOUT_MS if queue.has_unfinished_jobs else _IDLE_POLL_TIMEOUT_MS)
        if has_request:
            _answer_request(socket, handler)
        queue_task.run_if_due()
        if has_request or queue.has_unfinished_jobs:
            last_activity_time = time.monotonic()
        elif idle_minutes and time.monotonic() - last_activity_time > 60 * idle_minutes:
            logger.info("Exiting after %g idle minutes.", idle_minutes)
            return
    logger.info("Exiting on request.")


def run_server(
    config: ServerConfig,
    host: str = LOOPBACK_HOST,
    port: int = 0,
    idle_minutes: float | None = None,
    *,
    external_address: str | None = None,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Serve until a stop request, or until there has been no work for `idle_minutes`.

    `port=0` prefers the saved port. `external_address` is where other machines reach the server.
    """
    home_directory = create_home_directory()
    if external_address:
        external_address = parse_address(external_address)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(home_directory / "backend.lock", timeout=_LOCK_TIMEOUT_SECONDS))
        except filelock.Timeout:
            raise SplatwardError("A backend is already running: stop it with `splatward serve --stop`.") from None
        stack.callback(local_server.get_server_info_path().unlink, missing_ok=True)
        previous_umask = os.umask(0o077)
        stack.callback(os.umask, previous_umask)

        assets_directory = home_directory / "assets"
        jobs_directory = home_directory / "jobs"
        for directory in (assets_directory, jobs_directory):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o700)
        registry = ClientRegistry()
        store = AssetStore(assets_directory)
        queue = JobQueue(jobs_directory, store)
        stack.callback(queue.close)

        socket = stack.enter_context(_open_socket(registry))
        bound_port = _bind_socket(socket, host, port) if port else _bind_saved_port(socket, host, config.port)
        has_paired_clients = any(not record.is_pairing_code for record in registry.list_clients().values())
        if has_paired_clients and not port and config.port not in (0, bound_port):
            logger.warning("Paired clients expect port %d, which is in use: free it, and restart.", config.port)
            config.save()
        else:
            replace(config, port=bound_port).save()
        _publish_server_info(host, bound_port, external_address, registry.server_public_key)
        logger.info("Listening on %s:%d", host, bound_port)
        on_ready()
        _run_main_loop(socket, RequestHandler(registry, store, queue, config), queue, idle_minutes)
