"""Real server processes, and a TCP proxy that can drop its connections."""

import contextlib
import fnmatch
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "splatward"]
POLL_INTERVAL_SECONDS = 0.02
RECEIVE_BYTES = 1 << 16


def wait_until(condition, timeout=60):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} seconds."
        time.sleep(POLL_INTERVAL_SECONDS)


def find_files(directory, pattern):
    """Return the files below `directory` whose names match `pattern`, while another process changes the tree.

    Path.rglob raises FileNotFoundError if a subdirectory is deleted during the scan; os.walk skips it.
    """
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in fnmatch.filter(names, pattern)]


def is_alive(process):
    """Return whether a psutil process exists and is not a zombie."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_environment(home=None):
    """Return this process's environment, with SPLATWARD_HOME set to `home` if that is given."""
    environment = dict(os.environ)
    if home:
        environment["SPLATWARD_HOME"] = str(home)
    return environment


def run_command(*arguments, home=None):
    """Run the command line in a new process, and capture its output."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=get_environment(home))


def find_pairing_code(lines):
    """Return the first pairing code among the output `lines` of a command."""
    return next(line.strip() for line in lines if line.startswith("SW1"))


def create_pairing_code(server_home):
    """Return a new pairing code for the running server whose home directory is `server_home`."""
    return find_pairing_code(run_command("clients", "--invite", home=server_home).stdout.splitlines())


def start_server(*flags, command=COMMAND, home=None, **popen_options):
    """Start a server, and return its process once it listens, with `pairing_code` and `home` attributes."""
    process = psutil.Popen(
        [*command, "serve", *flags], stdout=subprocess.PIPE, text=True, env=get_environment(home), **popen_options
    )
    process.pairing_code = find_pairing_code(process.stdout)
    process.home = home
    return process


@contextlib.contextmanager
def run_server(command=COMMAND, *flags, home=None, **popen_options):
    """Run a server for the duration of the block."""
    with start_server(*flags, command=command, home=home, **popen_options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


def list_workers(parent):
    """Return the worker processes of the psutil process `parent`."""
    workers = []
    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            if "run_worker" in " ".join(child.cmdline()):
                workers.append(child)
    return workers


class TcpProxy:
    """Forwards TCP to a loopback port, and records the traffic in both directions.

    Once `bytes_until_disconnect` is set and that many more bytes have passed, it closes all connections.
    """

    def __init__(self, target_port):
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._peers = {}
        self._is_open = True
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.traffic = bytearray()
        self.bytes_until_disconnect = None
        self.disconnect_count = 0
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def close(self):
        self._is_open = False
        self._thread.join()

    def _run_loop(self):
        while self._is_open:
            # Only the first event is handled, because handling it may close the other sockets.
            for key, _ in self._selector.select(POLL_INTERVAL_SECONDS)[:1]:
                if key.fileobj is self._listener:
                    self._accept_connection()
                else:
                    self._forward_data(key.fileobj)
        self._close_sockets(*self._peers)
        self._listener.close()

    def _accept_connection(self):
        client_socket, _ = self._listener.accept()
        server_socket = socket.create_connection(("127.0.0.1", self._target_port))
        self._peers[client_socket] = server_socket
        self._peers[server_socket] = client_socket
        self._selector.register(client_socket, selectors.EVENT_READ)
        self._selector.register(server_socket, selectors.EVENT_READ)

    def _forward_data(self, source):
        destination = self._peers[source]
        data = b""
        with contextlib.suppress(OSError):
            data = source.recv(RECEIVE_BYTES)
            destination.sendall(data)
        self.traffic += data
        if not data:
            self._close_sockets(source, destination)
        elif self.bytes_until_disconnect is not None:
            self.bytes_until_disconnect -= len(data)
            if self.bytes_until_disconnect <= 0:
                self.bytes_until_disconnect = None
                self.disconnect_count += 1
                self._close_sockets(*self._peers)

    def _close_sockets(self, *sockets):
        for open_socket in sockets:
            self._selector.unregister(open_socket)
            del self._peers[open_socket]
            open_socket.close()
