"""Tests of a server with its own home directory, as on another machine, and of the clients that pair with it."""

import contextlib
import os
import signal
import stat
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import zmq

import splatward
from helpers.scenes import create_ball_columns, write_ply
from helpers.servers import COMMAND, TcpProxy, create_pairing_code, find_files, run_command, run_server, wait_until
from splatward.cli import main
from splatward.server import job_queue
from splatward.server.asset_store import AssetStore
from splatward.server.client_registry import ClientRegistry
from splatward.server.job_record import JobInput, JobRequest
from splatward_core import (
    Client,
    ProtectSettings,
    RenderSettings,
    SplatwardError,
    get_home_directory,
    local_server,
    pairing,
    run_blocking,
)
from splatward_core.rpc import connection, protocol
from splatward_core.rpc.client import compute_asset_id
from splatward_core.rpc.connection import Connection

ENDLESS_SETTINGS = ProtectSettings(resolution=32, steps=900_000)
RENDER_SETTINGS = RenderSettings(resolution=8)
VIEW_COUNT = 24


@pytest.fixture(scope="module")
def remote_server(tmp_path_factory):
    with run_server(home=tmp_path_factory.mktemp("server")) as process:
        address = pairing.decode_pairing_code(process.pairing_code).address
        process.port = int(address.rpartition(":")[2])
        yield process


def pair_and_connect(code, client_name, **options):
    server_name = run_blocking(pairing.pair_server(code, client_name, **options))
    return run_blocking(pairing.connect_to_server(server_name))


@pytest.fixture
def pair_user(remote_server, tmp_path, monkeypatch):
    """Return a function that pairs a new user, switches this process to their home directory, and returns a client."""
    with contextlib.ExitStack() as stack:

        def pair(name, **options):
            monkeypatch.setenv("SPLATWARD_HOME", str(tmp_path / name))
            code = create_pairing_code(remote_server.home)
            return stack.enter_context(pair_and_connect(code, name, **options))

        yield pair


@pytest.fixture
def proxy(remote_server):
    with contextlib.closing(TcpProxy(remote_server.port)) as tcp_proxy:
        yield tcp_proxy


def list_stored_copies(server, path):
    """Return the files in the server's home directory that are named by the hash of `path`."""
    return find_files(server.home, run_blocking(compute_asset_id(path)) + "*")


@pytest.fixture(scope="module")
def first_pairing(remote_server, tmp_path_factory):
    """Pair with the code that the server printed, pasted in quotes, on two lines and partly in lowercase."""
    home = tmp_path_factory.mktemp("first_client")
    code = remote_server.pairing_code
    process = run_command("pair", f' "{code[:50].lower()}\r\n{code[50:]}" ', home=home)
    return SimpleNamespace(home=home, stdout=process.stdout)


def test_truncated_code_is_refused(remote_server, tmp_path):
    assert "not a whole pairing code" in run_command("pair", remote_server.pairing_code[:-3], home=tmp_path).stderr


def test_pasted_code_pairs_a_client_that_can_run_jobs(first_pairing, scene, tmp_path):
    assert "--server remote" in first_pairing.stdout
    arguments = ["render", scene, "-o", tmp_path / "views", "--resolution", 8, "--server", "remote"]
    assert run_command(*arguments, home=first_pairing.home).stdout
    assert len(list((tmp_path / "views").glob("*.png"))) == VIEW_COUNT


@pytest.fixture
def used_code(remote_server, tmp_path, monkeypatch):
    """Return a code that has just been used, and so can still connect in order to repeat its request."""
    monkeypatch.setenv("SPLATWARD_HOME", str(remote_server.home))
    code = ClientRegistry().create_pairing_code(f"tcp://127.0.0.1:{remote_server.port}")
    monkeypatch.setenv("SPLATWARD_HOME", str(tmp_path / "ann"))
    run_blocking(pairing.pair_server(code, "ann"))
    return code


def test_code_pairs_only_once(used_code, tmp_path):
    attacker_home = tmp_path / "attacker"
    process = run_command("pair", used_code, home=attacker_home)
    assert process.returncode == 2
    assert "has been used" in process.stderr
    assert not list(attacker_home.rglob("*.json"))


def test_code_key_cannot_make_client_requests(used_code):
    endpoint = pairing.decode_pairing_code(used_code)
    with Client(Connection(endpoint)) as client, pytest.raises(SplatwardError, match="does not take"):
        run_blocking(client.list_jobs())


def test_server_files_and_pairing_records_are_private(remote_server, first_pairing, scene, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(first_pairing.home))
    splatward.render(scene, tmp_path / "views", server="remote", resolution=8)
    for directory in (remote_server.home, first_pairing.home / "remotes"):
        paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"]
        assert paths
        assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_code_expires_after_a_day(isolated_home, monkeypatch):
    registry = ClientRegistry()
    endpoint = pairing.decode_pairing_code(registry.create_pairing_code("tcp://127.0.0.1:1"))
    public_key = zmq.curve_public(endpoint.secret_key.encode())
    assert registry.callback("*", public_key)
    expired_time = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: expired_time)
    assert not registry.callback("*", public_key)


def test_encrypted_job_resumes_after_a_disconnection_in_each_stage(pair_user, proxy, tmp_path):
    padding_bytes = 12_000_000
    scene = write_ply(tmp_path / "a.ply", comments=["my secret"])
    padded_header_end = f"element padding {padding_bytes // 4}\nproperty uint value\nend_header\n".encode()
    scene.write_bytes(scene.read_bytes().replace(b"end_header\n", padded_header_end) + os.urandom(padding_bytes))
    settings = {"resolution": 32, "steps": 12, "seed": 1}
    disconnect_offsets = {"Sending the asset": 6_000_000, "Protecting": 1, "Receiving the result": 6_000_000}

    def schedule_disconnection(status):
        if status.stage in disconnect_offsets:
            proxy.bytes_until_disconnect = disconnect_offsets.pop(status.stage)

    pair_user("ann", address=proxy.address)
    splatward.protect(scene, tmp_path / "actual.ply", server="remote", progress=schedule_disconnection, **settings)
    splatward.protect(scene, tmp_path / "expected.ply", **settings)
    assert (tmp_path / "actual.ply").read_bytes() == (tmp_path / "expected.ply").read_bytes()
    assert proxy.disconnect_count == 3
    # Each transfer may lose one chunk. Restarting one would cost 6 MB more.
    max_overhead_bytes = 4_400_000
    assert len(proxy.traffic) < 2 * (padding_bytes + max_overhead_bytes)
    assert b"my secret" not in proxy.traffic


def test_repeated_request_resumes_the_download_after_a_timeout(pair_user, proxy, tmp_path, monkeypatch):
    scene = write_ply(tmp_path / "a.ply", create_ball_columns(20_000, 3, size=0.01))
    output_path = tmp_path / "out" / "b.ply"
    client = pair_user("ann", address=proxy.address)

    def schedule_disconnection(status):
        is_first = proxy.disconnect_count == 0 and proxy.bytes_until_disconnect is None
        if status.stage == "Receiving the result" and is_first:
            proxy.bytes_until_disconnect = 3_500_000

    options = {"server": "remote", "progress": schedule_disconnection, "resolution": 32, "steps": 1, "draft": True}
    monkeypatch.setattr(protocol, "CHUNK_BYTES", 1 << 19)
    monkeypatch.setattr(connection, "RECONNECT_TIMEOUT_SECONDS", 0)
    with pytest.raises(SplatwardError, match="jobs are kept"):
        splatward.protect(scene, output_path, **options)
    assert not output_path.parent.exists()

    monkeypatch.setattr(connection, "RECONNECT_TIMEOUT_SECONDS", 60)
    first_attempt_bytes = len(proxy.traffic)
    splatward.protect(scene, output_path, **options)
    (job,) = run_blocking(client.list_jobs())
    second_attempt_bytes = len(proxy.traffic) - first_attempt_bytes
    output_bytes = sum(run_blocking(client.get_status(job["job"])).files.values())
    assert second_attempt_bytes < output_bytes - 2_500_000
    assert not list(tmp_path.glob(".splatward*"))
    assert not list(get_home_directory().glob("staging/*"))
    assert splatward.info(output_path)["protection"] == "draft"


def test_client_cannot_read_cancel_or_detect_another_clients_job(remote_server, pair_user, scene):
    ann = pair_user("ann")
    bob = pair_user("bob")
    asset_id = run_blocking(compute_asset_id(scene))

    def collect_replies_to_bob(job_id):
        job_fields = {"kind": "protect", "label": "a", "settings": {}}
        requests = [
            {"op": "cancel", "job": job_id},
            {"op": "collected", "job": job_id},
            {"op": "forget", "job": job_id},
            {"op": "status", "job": job_id, "previews": 0},
            {"op": "hello"},
            {"op": "jobs"},
            {"op": "stop"},
            {"op": "download", "job": job_id, "file": "result.ply", "offset": 0, "most": 9},
            {"op": "upload", "asset": asset_id, "offset": 0, "size": scene.stat().st_size},
            {"op": "forget", "asset": asset_id},
            {"op": "forget", "everything": True},
            {"op": "submit", **job_fields, "inputs": {"scene": {"asset": asset_id, "name": "a.ply"}}},
            {"op": "check", **job_fields, "settings": {"encoder": str(remote_server.home / "assets")}},
        ]
        replies = []
        for request in requests:
            try:
                reply, _ = run_blocking(bob.connection.send_request(**request))
                replies.append(reply | {"number": 0})
            except SplatwardError as error:
                replies.append(str(error))
        return replies

    expected = collect_replies_to_bob("0" * 24)
    assert "does not offer" in expected[-1]
    job_id = run_blocking(ann.submit_job("protect", ENDLESS_SETTINGS, {"scene": scene}, "ann's"))
    assert collect_replies_to_bob(job_id) == expected
    assert not run_blocking(ann.get_status(job_id)).finished
    assert list_stored_copies(remote_server, scene)
    run_blocking(ann.delete_data())


def test_camera_file_that_names_other_files_is_refused(pair_user, scene, tmp_path):
    cameras_path = tmp_path / "transforms.json"
    cameras_path.write_text('{"frames": [{"file_path": "../../../../server.key"}]}')
    client = pair_user("ann")
    with pytest.raises(SplatwardError, match=r"only as a cameras\.json"):
        run_blocking(client.submit_job("render", RENDER_SETTINGS, {"scene": scene, "cameras": cameras_path}, "a"))


def test_revoked_client_is_refused_and_its_files_are_deleted(remote_server, pair_user, tmp_path):
    eve = pair_user("eve\x1b[2J")
    scene = write_ply(tmp_path / "a.ply", create_ball_columns(seed=77))
    job_id = run_blocking(eve.submit_job("protect", ENDLESS_SETTINGS, {"scene": scene}, "a"))
    client_lines = run_command("clients", home=remote_server.home).stdout.splitlines()
    (short_id,) = (line.split()[0] for line in client_lines if r"eve\x1b[2J" in line)
    assert run_command("clients", "--revoke", short_id, home=remote_server.home).returncode == 0

    with pytest.raises(SplatwardError, match="no longer knows"):
        run_blocking(eve.get_status(job_id))
    _, unknown_key = zmq.curve_keypair()
    for endpoint in (eve.connection.endpoint, replace(eve.connection.endpoint, secret_key=unknown_key.decode())):
        with Client(Connection(endpoint)) as client, pytest.raises(SplatwardError, match="not know this client's key"):
            run_blocking(client.get_server_info())
    wait_until(lambda: not list_stored_copies(remote_server, scene))
    wait_until(lambda: not (remote_server.home / "jobs" / job_id).exists())


def test_result_is_kept_until_it_is_collected_and_forgotten(remote_server, pair_user, tmp_path):
    client = pair_user("ann")
    scene = write_ply(tmp_path / "a.ply", create_ball_columns(seed=78))
    settings = ProtectSettings(draft=True, resolution=32, steps=1)
    job_id = run_blocking(client.submit_job("protect", settings, {"scene": scene}, "a"))
    assert run_command("jobs", "--server", "remote").stdout.split()[0] == job_id
    assert run_command("collect", job_id, "-o", tmp_path / "b.sog", "--server", "remote").returncode == 0
    assert splatward.info(tmp_path / "b.sog")["protection"] == "draft"
    assert list_stored_copies(remote_server, scene)
    assert "would be lost" in run_command("collect", job_id, "-o", scene, "--server", "remote").stderr

    assert run_command("forget", scene, "--server", "remote").returncode == 0
    assert not list_stored_copies(remote_server, scene)
    assert not (remote_server.home / "jobs" / job_id).exists()
    assert run_blocking(client.list_jobs()) == []
    assert run_command("forget", scene, "--server", "remote").returncode == 2


def test_forget_requires_a_server_name_once_a_server_is_paired(first_pairing):
    assert "Say which backend" in run_command("forget", "--all", home=first_pairing.home).stderr


def test_forget_deletes_the_cached_camera_plan(remote_server, pair_user, scene):
    ann = pair_user("ann")
    earlier_paths = set(find_files(remote_server.home, "*.plan"))
    run_blocking(ann.wait_for_job(run_blocking(ann.submit_job("render", RENDER_SETTINGS, {"scene": scene}, "ann's"))))
    (plan_path,) = set(find_files(remote_server.home, "*.plan")) - earlier_paths
    run_blocking(ann.delete_data())
    assert not plan_path.exists()


def test_clients_are_scheduled_in_round_robin_order(pair_user, scene):
    ann = pair_user("ann")
    bob = pair_user("bob")
    running_job_id = run_blocking(ann.submit_job("protect", ENDLESS_SETTINGS, {"scene": scene}, "running"))
    run_blocking(ann.submit_job("protect", ENDLESS_SETTINGS, {"scene": scene}, "queued"))
    bob_job_id = run_blocking(bob.submit_job("render", RENDER_SETTINGS, {"scene": scene}, "bob's"))
    run_blocking(ann.cancel_job(running_job_id))
    assert len(run_blocking(bob.wait_for_job(bob_job_id)).files) == VIEW_COUNT + 1  # the cameras file
    run_blocking(ann.delete_data())


def test_queue_limit_applies_to_new_jobs_of_one_client(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(job_queue, "MAX_UNFINISHED_JOBS", 2)
    (tmp_path / "jobs").mkdir()
    queue = job_queue.JobQueue(tmp_path / "jobs", AssetStore(tmp_path))
    requests = [JobRequest("protect", label, ENDLESS_SETTINGS, {"scene": JobInput(scene, "a.ply")}) for label in "abc"]
    first_job = queue.submit_job("ann", requests[0])
    queue.submit_job("ann", requests[1])
    with pytest.raises(SplatwardError, match="2 jobs waiting"):
        queue.submit_job("ann", requests[2])
    assert queue.submit_job("ann", requests[0]) is first_job
    assert queue.submit_job("bob", requests[0]) is not first_job


def write_random_file(path, size):
    path.write_bytes(os.urandom(size))
    return path


def test_store_enforces_its_quota_and_after_a_restart_its_retention(isolated_home, tmp_path):
    evicted_path = write_random_file(tmp_path / "evicted", 600_000)
    kept_path = write_random_file(tmp_path / "kept", 600_000)
    oversized_path = write_random_file(tmp_path / "oversized", 1_100_000)
    with (
        run_server(COMMAND, "--store-gb", "0.001", "--keep-days", "0.5", home=tmp_path / "server") as server,
        pair_and_connect(server.pairing_code, "ann") as client,
    ):
        run_blocking(client.upload_asset(evicted_path))
        run_blocking(client.upload_asset(kept_path))
        with pytest.raises(SplatwardError, match="space on the backend is full"):
            run_blocking(client.upload_asset(oversized_path))
        with pytest.raises(SplatwardError, match="over the limit of 32 GB"):
            run_blocking(client.connection.send_request("upload", asset="0" * 64, offset=0, size=1 << 40))
    assert not list_stored_copies(server, evicted_path)
    assert not list_stored_copies(server, oversized_path)

    (stored_path,) = list_stored_copies(server, kept_path)
    os.utime(stored_path, (0, time.time() - 13 * 3600))
    # Without flags, the server uses its saved port and config.
    with run_server(home=server.home), run_blocking(pairing.connect_to_server("remote")) as client:
        assert run_blocking(client.get_server_info())["keep_days"] == 0.5
        assert not list_stored_copies(server, kept_path)


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    """Run a server with a quota of 100 KB, in a home directory that already holds the old files `user_paths`."""
    home = tmp_path_factory.mktemp("small_server")
    user_paths = [home / "assets/props/chair.ply", home / "jobs/client a/scan.ply"]
    for path in user_paths:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"user data")
        os.utime(path, (0, 0))
    with run_server(COMMAND, "--store-gb", "0.0001", home=home) as process:
        process.user_paths = user_paths
        yield process


def test_eviction_deletes_collected_results_but_no_user_files(small_server, scene, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(small_server.home))
    for resolution in (64, 65, 66):
        result = splatward.render(scene, tmp_path / "views", server="local", resolution=resolution)
    assert sum(path.stat().st_size for path in result.files) > 100_000
    assert [path.read_bytes() for path in small_server.user_paths] == [b"user data"] * 2


def test_server_ignores_sighup(small_server, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(small_server.home))
    small_server.send_signal(signal.SIGHUP)
    with run_blocking(local_server.connect_to_server()) as client:
        assert run_blocking(client.get_server_info())["version"] == splatward.__version__
    assert small_server.poll() is None


def test_invalid_port_is_refused(capsys):
    assert main(["serve", "--port", "99999"]) == 2
    assert "invalid port" in capsys.readouterr().err
