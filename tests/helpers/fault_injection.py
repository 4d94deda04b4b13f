"""Fault injection: jobs on a paired server, whose worker, server and client processes are killed at random times."""

import os
import random
import subprocess
import time
from collections import Counter
from unittest import mock

import psutil

import splatward

from .servers import COMMAND, POLL_INTERVAL_SECONDS, get_environment, list_workers, run_command, start_server

KILL_TARGETS = ("worker", "server", "client")
MIN_KILLS_FOR_RANDOM_TARGETS = 6  # with fewer, a random choice would often miss a target
MAX_KILL_DELAY_SECONDS = 1.5
CHECKPOINT_WAIT_PROBABILITY = 0.5
CHECKPOINT_INTERVAL_SECONDS = 0.2


class _FaultInjector:
    """Owns the server and client processes of one run, and counts the kills."""

    def __init__(self, scene, directory, kill_count, seed, settings):
        self.kills = Counter()
        self.server_home = directory / "server"
        self.client_home = directory / "client"
        self.server = None
        self._client = None
        self._scene = scene
        self._expected_path = directory / "uninterrupted.ply"
        self._output_path = directory / "out" / "result.ply"
        self._kill_count = kill_count
        self._rng = random.Random(seed)
        self._settings = settings

    @property
    def has_kills_left(self):
        return self.kills.total() < self._kill_count

    def start_server(self):
        flags = [f"--model={self._settings['encoder']}"] if "encoder" in self._settings else []
        self.server = start_server(*flags, home=self.server_home, stderr=subprocess.DEVNULL)

    def run_job(self, job_seed):
        """Run one job under kills, and check that its output equals that of an uninterrupted job."""
        splatward.protect(self._scene, self._expected_path, seed=job_seed, **self._settings)
        expected = self._expected_path.read_bytes()
        self._start_client(job_seed)
        while True:
            self._wait_for_kill_time(expected)
            if self._client.poll() is not None:
                assert self._client.returncode == 0
                break
            target = self._kill_next_target()
            if target == "server":
                self.server.communicate()
                self.start_server()
            elif target == "client":
                self._client.wait()
                if self._output_path.exists():
                    break
                self._start_client(job_seed)
        assert self._output_path.read_bytes() == expected
        self._output_path.unlink()

    def stop_processes(self):
        for process in (self.server, self._client):
            if process and process.poll() is None:
                process.terminate()
                process.wait()

    def _start_client(self, job_seed):
        flags = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [*COMMAND, "protect", self._scene, "-o", self._output_path, "--server=remote", f"--seed={job_seed}"]
        self._client = psutil.Popen(
            [*command, *flags], env=get_environment(self.client_home), stdout=subprocess.DEVNULL
        )

    def _wait_for_kill_time(self, expected):
        """Wait for a random time, or for the client to exit, and check that no partial output appears."""
        # Starting a worker takes longer than the job, so some kills wait for a new checkpoint.
        if self._rng.random() < CHECKPOINT_WAIT_PROBABILITY:
            previous_time = self._get_checkpoint_time()
            while self._get_checkpoint_time() == previous_time and self._client.poll() is None:
                time.sleep(POLL_INTERVAL_SECONDS)
        deadline = time.monotonic() + self._rng.uniform(0, MAX_KILL_DELAY_SECONDS)
        while self._client.poll() is None and (time.monotonic() < deadline or not self.has_kills_left):
            if self._output_path.exists():
                assert self._output_path.read_bytes() == expected
            time.sleep(POLL_INTERVAL_SECONDS / 2)

    def _kill_next_target(self):
        if self._kill_count < MIN_KILLS_FOR_RANDOM_TARGETS:
            target = KILL_TARGETS[self.kills.total() % len(KILL_TARGETS)]
        else:
            target = self._rng.choice(KILL_TARGETS)
        processes = {"worker": list_workers(self.server), "server": [self.server], "client": [self._client]}
        for process in processes[target]:
            process.kill()
            phase = "after a checkpoint" if self._get_checkpoint_time() else "with no checkpoint"
            self.kills[target, phase] += 1
        return target

    def _get_checkpoint_time(self):
        try:
            return max((path.stat().st_mtime_ns for path in self.server_home.glob("assets/*/*.checkpoint")), default=0)
        except FileNotFoundError:
            return 0


def run_with_kills(scene, directory, kill_count, seed, settings):
    """Run jobs until `kill_count` processes are killed. Return the kills by (target, phase), and the number of jobs."""
    injector = _FaultInjector(scene, directory, kill_count, seed, settings)
    job_count = 0
    with mock.patch.dict(os.environ, SPLATWARD_CHECKPOINT_SECONDS=str(CHECKPOINT_INTERVAL_SECONDS)):
        try:
            injector.start_server()
            assert run_command("pair", injector.server.pairing_code, home=injector.client_home).returncode == 0
            while injector.has_kills_left:
                job_count += 1
                injector.run_job(job_seed=job_count)
            job_lines = run_command("jobs", "--server=remote", home=injector.client_home).stdout.splitlines()
        finally:
            injector.stop_processes()
    states = [line.split()[3] for line in job_lines]
    assert states == ["done"] * job_count, states
    return injector.kills, job_count
