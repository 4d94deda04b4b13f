"""Tests of a real server process, over real sockets."""

import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest
import zmq

import splatward
from helpers.scenes import BAD_FILES, create_ball_columns, write_ply
from helpers.servers import COMMAND, find_files, is_alive, run_command, run_server, wait_until
from splatward_core import (
    Cancelled,
    Client,
    InternalError,
    Notice,
    NoticeCode,
    ProtectSettings,
    SplatwardError,
    Status,
    create_home_directory,
    get_home_directory,
    get_notice_code,
    local_server,
    run_blocking,
)
from splatward_core.rpc import protocol
from splatward_core.rpc.connection import Connection, Endpoint

ENDLESS_SETTINGS = {"resolution": 32, "steps": 900_000}
SEED = 271828
VIEW_COUNT = 24

# A server with a bug in one request handler, in its cleanup, and in its supervision of the worker.
BUGGY_SERVER_SCRIPT = """
from splatward.cli import main
from splatward.execution.worker_process import WorkerProcess
from splatward.server.handlers import RequestHandler

RequestHandler._handle_jobs = lambda *_: {}["handler bug"]
RequestHandler.delete_expired_data = lambda *_: {}["cleanup bug"]
WorkerProcess.poll = lambda *_: {}["queue bug"]
main()
"""

OLD_VERSION_SCRIPT = """
from splatward.cli import main
from splatward_core.rpc import protocol

protocol.__version__ = "0.0.1"
main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Run a server in the session's home directory, with its debug log in `log_path`."""
    log_path = tmp_path_factory.mktemp("log") / "server.log"
    with log_path.open("wb") as log_stream, run_server(COMMAND, "--verbose", stderr=log_stream) as process:
        process.log_path = log_path
        yield process


@pytest.fixture(scope="module")
def seeded_job(server, tmp_path_factory):
    """Run one seeded protection on the server."""
    directory = tmp_path_factory.mktemp("seeded_job")
    scene = write_ply(directory / "ball.ply")
    settings = {"resolution": 32, "steps": 12, "seed": SEED}
    statuses = []
    address = local_server.read_server_info()["address"]
    result = splatward.protect(scene, directory / "remote.ply", server=address, progress=statuses.append, **settings)
    return SimpleNamespace(scene=scene, settings=settings, statuses=statuses, result=result)


def call_during_protection(action):
    """Return a progress callback that calls `action` at each status after the first protection step."""

    def on_progress(status):
        if status.stage == "Protecting" and status.done:
            action()

    return on_progress


def test_server_job_matches_in_process_job(seeded_job, tmp_path):
    expected = splatward.protect(seeded_job.scene, tmp_path / "in_process.ply", **seeded_job.settings)
    actual = seeded_job.result
    assert actual.files[0].read_bytes() == expected.files[0].read_bytes()
    assert actual.summary == expected.summary


def test_server_job_reports_its_steps(seeded_job):
    assert ("Protecting", 12) in {(status.stage, status.total) for status in seeded_job.statuses}


def test_server_job_sends_previews(seeded_job):
    assert any(status.preview.startswith(b"\x89PNG") for status in seeded_job.statuses)


def test_finished_job_leaves_no_seed_in_the_records(seeded_job):
    for path in find_files(get_home_directory(), "*.json"):
        assert str(SEED).encode() not in path.read_bytes()


def test_debug_log_holds_no_seed_key_or_pairing_code(server, seeded_job):
    log = server.log_path.read_text()
    assert "DEBUG splatward.execution.worker_process: Running job" in log
    assert str(SEED) not in log
    assert server.pairing_code not in log
    for name in ("client.key", "server.key"):
        assert (get_home_directory() / name).read_text() not in log


def test_large_asset_is_uploaded_in_chunks_and_only_once(server, tmp_path):
    scene = write_ply(tmp_path / "large.ply", create_ball_columns(60_000, 3))
    assert scene.stat().st_size > 3 * protocol.CHUNK_BYTES
    with run_blocking(local_server.connect_to_server()) as client:
        asset_id = run_blocking(client.upload_asset(scene))
        (stored_path,) = find_files(get_home_directory(), asset_id)
        expected_inode = stored_path.stat().st_ino
        run_blocking(client.upload_asset(scene))
    assert stored_path.read_bytes() == scene.read_bytes()
    assert stored_path.stat().st_ino == expected_inode


def test_damaged_file_fails_its_job_under_its_own_name_and_logs_the_traceback(server, tmp_path):
    (tmp_path / "my scan.ply").write_bytes(BAD_FILES["truncated"][0])
    with pytest.raises(SplatwardError, match=r"^my scan\.ply is cut short"):
        splatward.protect(tmp_path / "my scan.ply", tmp_path / "b.ply", server="local")
    last_failure = server.log_path.read_text().rpartition("The worker failed in job")[2]
    assert "Traceback (most recent call last)" in last_failure
    assert "my scan.ply is cut short" in last_failure


def test_next_job_runs_after_a_cancellation(server, scene, tmp_path):
    def cancel_job():
        raise Cancelled

    on_progress = call_during_protection(cancel_job)
    with pytest.raises(Cancelled):
        splatward.protect(scene, tmp_path / "b.ply", server="local", progress=on_progress, **ENDLESS_SETTINGS)
    assert not (tmp_path / "b.ply").exists()
    assert len(splatward.render(scene, tmp_path / "out", server="local", resolution=8).files) == VIEW_COUNT


def test_server_listens_on_loopback_by_default(server):
    hosts = {connection.laddr.ip for connection in server.net_connections() if connection.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


@pytest.mark.parametrize("name", ["client.key", "server.key", "assets", "jobs"])
def test_keys_and_data_are_private(server, name):
    mode = (get_home_directory() / name).stat().st_mode
    assert stat.S_IMODE(mode) & 0o077 == 0


def test_unknown_key_is_refused(server):
    server_info = local_server.read_server_info()
    _, unknown_key = zmq.curve_keypair()
    endpoint = Endpoint(server_info["address"], server_info["key"], unknown_key.decode())
    with Client(Connection(endpoint)) as client, pytest.raises(SplatwardError, match="does not know this client's key"):
        run_blocking(client.get_server_info())


@pytest.mark.parametrize(
    "message",
    [
        {"op": "upload", "asset": "../server.key", "offset": 0, "size": 40},
        {"op": "forget", "asset": "../*"},
        {"op": "hello", "padding": "x" * protocol.MAX_REQUEST_BYTES},
        {"op": "upload", "asset": "0" * 64, "offset": 0, "size": 0},
        {"op": "status", "job": "missing", "previews": 0},
        {"op": "submit", "kind": "__init__", "inputs": {"scene": {}}},
        {"op": "submit", "kind": "protect", "inputs": {"scene": {}}, "settings": {"steps": -1}},
        {"op": "unknown"},
    ],
)
def test_server_keeps_answering_after_an_invalid_request(server, message):
    with run_blocking(local_server.connect_to_server()) as client:
        with pytest.raises(SplatwardError) as raised:
            run_blocking(client.connection.send_request(**message))
        assert type(raised.value) is SplatwardError
        assert run_blocking(client.get_server_info())["version"] == splatward.__version__


def test_second_server_is_refused(server):
    process = run_command("serve")
    assert process.returncode == 2
    assert "already running" in process.stderr


def test_missing_server_is_reported(isolated_home, scene, tmp_path):
    with pytest.raises(SplatwardError, match="No Splatward backend is running"):
        splatward.protect(scene, tmp_path / "b.ply", server="tcp://127.0.0.1:1")


def test_killed_server_is_reported_with_its_address(isolated_home, scene, tmp_path):
    with run_server() as process:
        process.kill()
    with pytest.raises(SplatwardError, match="No Splatward backend answers at tcp"):
        splatward.protect(scene, tmp_path / "b.ply", server=local_server.read_server_info()["address"])


def test_stopping_the_server_during_a_job_is_reported_and_leaves_no_worker(isolated_home, scene, tmp_path):
    workers = []

    def stop_server_once():
        if not workers:
            workers.extend(process.children())
            run_blocking(local_server.stop_server())

    on_progress = call_during_protection(stop_server_once)
    with run_server() as process, pytest.raises(SplatwardError, match="backend was stopped"):
        splatward.protect(scene, tmp_path / "b.ply", server="local", progress=on_progress, **ENDLESS_SETTINGS)
    assert not (tmp_path / "b.ply").exists()
    wait_until(lambda: not any(map(is_alive, workers)))


def test_server_of_another_version_is_identified_and_can_be_stopped(isolated_home, scene, tmp_path):
    with run_server([sys.executable, "-c", OLD_VERSION_SCRIPT]):
        with pytest.raises(SplatwardError, match=f"version 0.0.1 but this is version {splatward.__version__}"):
            splatward.protect(scene, tmp_path / "b.ply", server="local")
        assert run_blocking(local_server.stop_server())
        assert not local_server.get_server_info_path().exists()


def test_job_outlives_its_client_and_its_result_and_log_outlive_the_server(isolated_home, scene, tmp_path):
    launch_config = local_server.LaunchConfig(COMMAND)
    settings = ProtectSettings(draft=True, resolution=32, steps=2)
    try:
        with run_blocking(local_server.connect_or_start(launch_config)) as client:
            job_id = run_blocking(client.submit_job("protect", settings, {"scene": scene}, "ball"))
        with run_blocking(local_server.connect_to_server()) as client:
            run_blocking(client.wait_for_job(job_id))
        run_blocking(local_server.stop_server())
        with run_blocking(local_server.connect_or_start(launch_config)) as client:
            assert [(job["label"], job["state"]) for job in run_blocking(client.list_jobs())] == [("ball", "done")]
            status = run_blocking(client.wait_for_job(job_id))
            run_blocking(client.download_outputs(job_id, status, tmp_path))
    finally:
        run_blocking(local_server.stop_server())
    assert splatward.info(tmp_path / "result.ply")["protection"] == "draft"
    log = local_server.get_log_path().read_text()
    assert log.count("Listening on") == 2
    assert "SW1" not in log


def test_idle_server_exits(isolated_home):
    assert subprocess.run([*COMMAND, "serve", "--idle-minutes", "0.005"], timeout=60).returncode == 0
    assert not local_server.get_server_info_path().exists()


def start_failing_server(previous_log, script):
    """Launch `script` as the local server after writing `previous_log`, and return the start-up error."""
    create_home_directory()
    local_server.get_log_path().write_text(previous_log)
    with pytest.raises(SplatwardError, match="did not start") as raised:
        run_blocking(local_server.connect_or_start(local_server.LaunchConfig([sys.executable, "-c", script])))
    return str(raised.value)


def test_startup_error_does_not_quote_an_earlier_launch(isolated_home):
    assert "(it printed nothing)" in start_failing_server("earlier failure\n", script="")


def test_oversized_log_is_rotated_at_launch(isolated_home, monkeypatch):
    monkeypatch.setattr(local_server, "MAX_LOG_BYTES", 5)
    assert "(new failure)" in start_failing_server("earlier failure\n", script="print('new failure')")
    assert local_server.get_log_path().read_text() == "new failure\n"
    assert local_server.get_log_path().with_name("backend.log.1").read_text() == "earlier failure\n"


@pytest.fixture(scope="module")
def buggy_server(tmp_path_factory):
    """Run BUGGY_SERVER_SCRIPT, and return a client of it and the path of its log."""
    home = tmp_path_factory.mktemp("buggy_server")
    log_path = home / "server.log"
    command = [sys.executable, "-c", BUGGY_SERVER_SCRIPT]
    with log_path.open("wb") as log_stream, run_server(command, home=home, stderr=log_stream):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("SPLATWARD_HOME", str(home))
            client = run_blocking(local_server.connect_to_server())
        with client:
            yield SimpleNamespace(client=client, log_path=log_path)


def assert_server_survived_bug(buggy_server, key):
    """Check that the server still answers, and that its log has the traceback of the KeyError for `key`."""
    assert run_blocking(buggy_server.client.get_server_info())["version"] == splatward.__version__
    log_before_error, error_line, _ = buggy_server.log_path.read_text().partition(f"\nKeyError: '{key}'")
    assert error_line
    assert "Traceback (most recent call last)" in log_before_error.rpartition(" ERROR ")[2]


def test_bug_in_a_request_handler_is_answered_as_an_internal_error(buggy_server):
    with pytest.raises(InternalError, match=r"internal error: KeyError\('handler bug'\).*traceback"):
        run_blocking(buggy_server.client.list_jobs())
    assert_server_survived_bug(buggy_server, "handler bug")


def test_bug_in_the_cleanup_does_not_stop_the_server(buggy_server):
    assert_server_survived_bug(buggy_server, "cleanup bug")


def test_bug_in_the_queue_fails_the_job_with_an_internal_error(buggy_server, scene):
    job_id = run_blocking(buggy_server.client.submit_job("protect", ProtectSettings(), {"scene": scene}, "ball"))
    with pytest.raises(InternalError, match=r"internal error: KeyError\('queue bug'\)"):
        run_blocking(buggy_server.client.wait_for_job(job_id))
    assert_server_survived_bug(buggy_server, "queue bug")


def test_notice_codes_survive_the_wire():
    status = Status(notices=["plain", Notice("estimate", NoticeCode.TIME_ESTIMATE)])
    message, _ = protocol.decode_message(protocol.encode_message(status.to_message()))
    notices = Status.from_message(message).notices
    assert notices == ["plain", "estimate"]
    assert [get_notice_code(notice) for notice in notices] == ["general", "time_estimate"]
