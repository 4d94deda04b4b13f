"""A backend's response latency and memory, with many clients and a long queue, while a job runs."""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tests.helpers.servers import create_pairing_code, run_server

from splatward_core import Client, ProtectSettings, pairing, run_blocking

from .tables import print_header, print_row

POLL_INTERVAL_SECONDS = 0.1  # as in the add-on
UPLOAD_BYTES = 50 << 20
ROUND_HAS_UPLOADS = {"1": False, "2": False, "3": False, "with uploads": True}


def pair_client(name: str, directory: Path, server_home: Path) -> Client:
    """Return a newly paired client that has its own home in `directory`."""
    os.environ["SPLATWARD_HOME"] = str(directory / name)
    remote = run_blocking(pairing.pair_server(create_pairing_code(server_home), name))
    return run_blocking(pairing.connect_to_server(remote))


def submit_jobs(client: Client, scene_path: Path, job_count: int) -> list[str]:
    """Submit draft protections with distinct labels, and return their ids."""
    settings = ProtectSettings(draft=True)
    return [
        run_blocking(client.submit_job("protect", settings, {"scene": scene_path}, str(index)))
        for index in range(job_count)
    ]


def measure_latencies(client: Client, job_ids: Sequence[str], duration_seconds: float) -> list[float]:
    """Poll the status of `job_ids` in turn, and return the latency of each request in seconds."""
    latencies = []
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        start_time = time.perf_counter()
        run_blocking(client.get_status(job_ids[len(latencies) % len(job_ids)]))
        latencies.append(time.perf_counter() - start_time)
        time.sleep(POLL_INTERVAL_SECONDS)
    return latencies


def upload_repeatedly(client: Client, path: Path, duration_seconds: float) -> None:
    """Upload and delete files of random bytes, which are written to `path`."""
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        path.write_bytes(os.urandom(UPLOAD_BYTES))
        asset_id = run_blocking(client.upload_asset(path))
        run_blocking(client.delete_data(asset_id=asset_id))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=200, help="the total for all clients")
    parser.add_argument("--seconds", type=float, default=20, help="the duration of each round")
    arguments = parser.parse_args()
    if arguments.jobs < arguments.clients:
        parser.error(f"--jobs={arguments.jobs} must be at least --clients={arguments.clients}")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server_home = directory / "server"
        server = stack.enter_context(run_server(home=server_home))
        uploader = stack.enter_context(pair_client("uploader", directory, server_home))
        job_ids_by_client = {}
        for index in range(arguments.clients):
            client = stack.enter_context(pair_client(f"client-{index}", directory, server_home))
            job_ids_by_client[client] = submit_jobs(client, arguments.scene, arguments.jobs // arguments.clients)

        print_header("round", "requests", "median, ms", "99th percentile", "worst", "server's memory, MB")
        for round_name, has_uploads in ROUND_HAS_UPLOADS.items():
            with ThreadPoolExecutor(arguments.clients + 1) as pool:
                futures = [
                    pool.submit(measure_latencies, client, job_ids, arguments.seconds)
                    for client, job_ids in job_ids_by_client.items()
                ]
                if has_uploads:
                    pool.submit(upload_repeatedly, uploader, directory / "upload", arguments.seconds).result()
                latencies_ms = 1000 * np.concatenate([future.result() for future in futures])
            percentiles = np.percentile(latencies_ms, [50, 99, 100]).round(1)
            print_row(round_name, len(latencies_ms), *percentiles, round(server.memory_info().rss / 1e6, 1))


if __name__ == "__main__":
    main()
