"""A job between two network namespaces, whose link goes down during the upload, the job and the download.

Needs Linux and root.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.helpers.servers import COMMAND, run_command, run_server

import splatward
from splatward_core import Client, SplatwardError, Status, pairing, run_blocking
from splatward_core.rpc.connection import REQUEST_TIMEOUT_SECONDS, Connection

from .tables import print_header, print_row

PROTECT_SETTINGS = {"resolution": 64, "steps": 60, "seed": 0}
CLIENT_NAMESPACE = "splatward-client"
SERVER_NAMESPACE = "splatward-server"
ADDRESSES = {CLIENT_NAMESPACE: "10.77.0.1/24", SERVER_NAMESPACE: "10.77.0.2/24"}
INTERFACE = "veth0"
CLIENT_NAME = "laptop"
OUTAGE_SECONDS = REQUEST_TIMEOUT_SECONDS + 5
# The value of `Status.done` at which each stage is interrupted. The benchmark fails if one of them never occurs.
OUTAGE_STEPS = {"Sending the asset": 2, "Protecting": 10, "Receiving the result": 2}


def create_namespace_command(namespace: str, *arguments: object) -> list[str]:
    return ["ip", "netns", "exec", namespace, *map(str, arguments)]


def run_in_namespace(namespace: str, command_line: str, *, check: bool = True) -> int:
    """Run `command_line`, which is split at spaces, and return its exit code."""
    return subprocess.run(create_namespace_command(namespace, *command_line.split()), check=check).returncode


@contextmanager
def create_network(megabits_per_second: int) -> Iterator[None]:
    """Connect two new network namespaces by a rate-limited veth pair, for the duration of the block."""
    created_namespaces = []
    try:
        for namespace in ADDRESSES:
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            created_namespaces.append(namespace)
        run_in_namespace(
            CLIENT_NAMESPACE, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {SERVER_NAMESPACE}"
        )
        rate_limit = f"tc qdisc add dev {INTERFACE} root tbf rate {megabits_per_second}mbit burst 64k latency 200ms"
        for namespace, address in ADDRESSES.items():
            run_in_namespace(namespace, f"ip address add {address} dev {INTERFACE}")
            run_in_namespace(namespace, f"ip link set {INTERFACE} up")
            run_in_namespace(namespace, "ip link set lo up")
            if run_in_namespace(namespace, rate_limit, check=False):
                print("This kernel can't limit the link's rate, so --megabits has no effect.")
        yield
    finally:
        for namespace in created_namespaces:
            subprocess.run(["ip", "netns", "delete", namespace])


class Outage(NamedTuple):
    stage: str
    done: int
    timeout_time: float  # by then, the client's request has timed out


class OutageInjector:
    """Takes the link down once in each stage of `OUTAGE_STEPS`, and prints where the job resumes."""

    def __init__(self) -> None:
        self.remaining_steps = dict(OUTAGE_STEPS)
        self._outage: Outage | None = None

    def update_status(self, status: Status) -> None:
        # The status that reports a reconnection attempt has no total.
        if self._outage and status.total and time.monotonic() > self._outage.timeout_time:
            print_row(self._outage.stage, self._outage.done, f"{status.stage} {status.done}")
            self._outage = None
        if status.stage in self.remaining_steps and status.done >= self.remaining_steps[status.stage]:
            del self.remaining_steps[status.stage]
            # The server's interface goes down, so the client gets neither a refusal nor a reset.
            run_in_namespace(SERVER_NAMESPACE, f"ip link set {INTERFACE} down")
            restore_script = f"sleep {OUTAGE_SECONDS}; ip link set {INTERFACE} up"
            subprocess.Popen(create_namespace_command(SERVER_NAMESPACE, "sh", "-c", restore_script))
            self._outage = Outage(status.stage, status.done, time.monotonic() + REQUEST_TIMEOUT_SECONDS)


def check_revoked_key_is_rejected(server_home: Path) -> None:
    run_command("clients", "--revoke", CLIENT_NAME, home=server_home)
    with Client(Connection(pairing.load_endpoint("remote"))) as client:
        try:
            jobs = run_blocking(client.list_jobs())
        except SplatwardError as error:
            print(f"After revocation: {error}")
        else:
            sys.exit(f"The server answered a revoked key: {jobs}")


def run_client(scene_path: Path, directory: Path, pairing_code: str) -> None:
    """Run a remote job with outages, and compare its output with a local job's."""
    run_blocking(pairing.pair_server(pairing_code, CLIENT_NAME))
    print_header("link down during", "at", "resumed from")
    injector = OutageInjector()
    remote_path = directory / "remote.ply"
    local_path = directory / "local.ply"
    splatward.protect(scene_path, remote_path, server="remote", progress=injector.update_status, **PROTECT_SETTINGS)
    if injector.remaining_steps:
        sys.exit(f"These stages were not interrupted: {list(injector.remaining_steps)}. Use a scene of 4 MB or more.")
    splatward.protect(scene_path, local_path, **PROTECT_SETTINGS)
    if remote_path.read_bytes() != local_path.read_bytes():
        sys.exit("The remote job's output differs from the local job's.")
    print("\nThe remote job's output is byte-identical to the local job's.")
    check_revoked_key_is_rejected(directory / "server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="a file of 4 MB or more")
    parser.add_argument("--megabits", type=int, default=8, help="the link's rate per second")
    parser.add_argument("--laptop", dest="client", nargs=2, help=argparse.SUPPRESS)  # for the child process
    arguments = parser.parse_args()
    if arguments.client:
        directory, pairing_code = arguments.client
        run_client(arguments.scene, Path(directory), pairing_code)
        return
    os.environ["HF_HUB_OFFLINE"] = "1"  # Neither namespace has a route to the internet.
    server_command = create_namespace_command(SERVER_NAMESPACE, *COMMAND)
    with (
        tempfile.TemporaryDirectory() as directory,
        create_network(arguments.megabits),
        run_server(server_command, "--host", "0.0.0.0", home=Path(directory, "server")) as server,
    ):
        os.environ["SPLATWARD_HOME"] = str(Path(directory, "client"))
        client_arguments = ["-m", __spec__.name, arguments.scene, "--laptop", directory, server.pairing_code]
        subprocess.run(create_namespace_command(CLIENT_NAMESPACE, sys.executable, *client_arguments), check=True)


if __name__ == "__main__":
    main()
