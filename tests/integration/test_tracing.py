"""Fingerprints through the terminal, Python, a batch and a paired backend."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

import splatward
from helpers.fake_protection import FakeWorker, write_protected
from helpers.fingerprints import list_recipients
from helpers.scenes import write_ply
from helpers.servers import run_server
from splatward.cli import main
from splatward_core import Cancelled, Client, Registry, SplatwardError, get_home_directory, read_splats
from splatward_core.rpc.connection import Connection

pytestmark = pytest.mark.usefixtures("isolated_home")

NAME = "Wilhelmina Quarrington"


@pytest.fixture
def protected_path(scene, tmp_path):
    return write_protected(scene, tmp_path / "protected.ply")


def list_secrets():
    keys = [recipient.key for recipient in Registry().list_recipients()]
    return [NAME.encode(), *keys, *(key.hex().encode() for key in keys)]


def list_leaks(directory):
    """Return the files under `directory` whose name or content has the recipient's name or key."""
    contents = {path: path.name.encode() + path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    assert contents
    return [path for path, content in contents.items() if any(secret in content for secret in list_secrets())]


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog", "spz", "splat", "glb"])
def test_copy_is_traced_and_keeps_its_marker(extension, protected_path, tmp_path):
    (path,) = splatward.deliver(protected_path, tmp_path / "out" / f"sold.{extension}", recipient=NAME).files
    assert list_recipients(splatward.trace(path).summary) == [NAME]
    assert (splatward.info(path)["protection"], splatward.info(path)["grade"]) == ("protected", "strong")
    assert list_leaks(tmp_path / "out") == []


def test_copy_differs_from_a_plain_delivery_only_in_its_positions(protected_path, tmp_path):
    plain = read_splats(splatward.deliver(protected_path, tmp_path / "plain.ply", credit="Me").files[0])
    assert not Registry().directory.exists()
    copy = read_splats(splatward.deliver(protected_path, tmp_path / "copy.ply", credit="Me", recipient=NAME).files[0])
    assert copy.header == plain.header
    assert [name for name in plain.column_names if (copy.rows[name] != plain.rows[name]).any()] == ["x", "y", "z"]


def test_terminal_delivers_lists_and_traces(protected_path, tmp_path, capsys):
    assert main(["deliver", str(protected_path), "-o", str(tmp_path / "sold.sog"), "--recipient", "Ann\x1b[2J"]) == 0
    capsys.readouterr()
    assert main(["trace", str(tmp_path / "sold.sog"), "--json", "-o", str(tmp_path / "page.html")]) == 0
    assert list_recipients(json.loads(capsys.readouterr().out)) == ["Ann\x1b[2J"]
    assert (tmp_path / "page.html").exists()
    assert main(["trace", str(tmp_path / "sold.sog")]) == main(["recipients"]) == 0
    output = capsys.readouterr().out
    assert r"Match: Ann\x1b[2J, who received protected.ply" in output
    assert r"Ann\x1b[2J received protected.ply as sold.sog" in output
    assert str(Registry().directory) in output


def test_debug_log_and_errors_hold_no_secret(protected_path, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SPLATWARD_LOG_LEVEL", "DEBUG")
    sold_path = str(tmp_path / "sold.ply")
    assert main(["deliver", str(protected_path), "-o", sold_path, "--recipient", NAME]) == 0
    assert main(["deliver", sold_path, "-o", str(tmp_path / "resold.ply"), "--recipient", f"{NAME} II"]) == 2
    assert main(["deliver", sold_path, "-o", "unused.ply", "--recipient", NAME, "--recipient", NAME]) == 2
    delivery_output = "".join(capsys.readouterr())
    assert main(["trace", sold_path]) == 0
    log = delivery_output + capsys.readouterr().err
    monkeypatch.delenv("SPLATWARD_LOG_LEVEL")
    main(["recipients"])  # restores the log level
    assert "Traceback" in log
    assert not any(secret in log.encode() for secret in list_secrets())


def test_no_file_is_delivered_if_the_registry_cannot_be_written(protected_path, tmp_path):
    get_home_directory().mkdir(exist_ok=True)
    Registry().directory.touch()
    with pytest.raises(SplatwardError, match="fingerprints can't be written"):
        splatward.deliver(protected_path, tmp_path / "sold.ply", recipient=NAME)
    assert not (tmp_path / "sold.ply").exists()


def test_delivery_that_is_cancelled_before_its_entry_leaves_no_file(protected_path, tmp_path):
    def cancel_before_recording(status):
        if status.stage == "Recording the delivery":
            raise Cancelled

    with pytest.raises(Cancelled):
        splatward.deliver(protected_path, tmp_path / "sold.ply", recipient=NAME, progress=cancel_before_recording)
    assert not (tmp_path / "sold.ply").exists()
    assert splatward.recipients().summary["deliveries"] == []


def test_backend_is_sent_nothing_that_depends_on_the_recipient(protected_path, tmp_path, monkeypatch):
    """What is never sent can't remain after a failure, a cancellation or a kill."""
    requests = []
    send_request = Connection.send_request

    def record_request(connection, *arguments, **options):
        requests.append(repr((arguments, options)).encode())
        return send_request(connection, *arguments, **options)

    submissions = []
    submit_job = Client.submit_job

    def record_submission(client, kind, settings, inputs, *arguments):
        submissions.append((kind, settings, [path.read_bytes() for path in inputs.values()], arguments))
        return submit_job(client, kind, settings, inputs, *arguments)

    monkeypatch.setattr(Connection, "send_request", record_request)
    monkeypatch.setattr(Client, "submit_job", record_submission)
    with run_server(home=tmp_path / "server") as server:
        assert main(["pair", server.pairing_code]) == 0
        splatward.deliver(protected_path, tmp_path / "plain.ply", server="remote")
        splatward.deliver(protected_path, tmp_path / "remote.ply", server="remote", recipient=NAME)
    splatward.deliver(protected_path, tmp_path / "local.ply", recipient=NAME)
    assert (tmp_path / "remote.ply").read_bytes() == (tmp_path / "local.ply").read_bytes()
    assert submissions[0] == submissions[1]
    assert requests
    assert not any(secret in request for secret in list_secrets() for request in requests)
    assert list_leaks(tmp_path / "server") == []


@pytest.fixture
def run_batch(tmp_path, monkeypatch):
    """Return a function that runs a batch of one asset into a directory of `tmp_path`."""
    monkeypatch.setattr("splatward.batching.runner.open_local_workers", lambda: nullcontext([FakeWorker()]))
    (tmp_path / "scans").mkdir()
    write_ply(tmp_path / "scans/a.ply")
    return lambda name, **options: splatward.batch(tmp_path / "scans", tmp_path / name, **options)


def test_batch_gives_each_recipient_the_same_protection_and_their_own_fingerprint(run_batch, tmp_path):
    assert main(["batch", str(tmp_path / "scans"), "-o", str(tmp_path / "first"), "--recipient", NAME]) == 0
    run_batch("second", recipient="Bob")
    paths = [tmp_path / "first/a.ply", tmp_path / "second/a.ply"]
    assert [list_recipients(splatward.trace(path).summary) for path in paths] == [[NAME], ["Bob"]]
    np.testing.assert_array_equal(*(read_splats(path).base_colors for path in paths))
    assert list_leaks(tmp_path / "first") == []


def test_second_batch_for_the_same_recipient_is_skipped(run_batch):
    run_batch("out", recipient=NAME)
    assert run_batch("out", recipient=f" {NAME} ").summary["skipped"] == 1


@pytest.mark.parametrize(("first", "second"), [(NAME, "Bob"), (NAME, None), (None, NAME)])
def test_batch_refuses_the_directory_of_another_recipient(first, second, run_batch, tmp_path):
    run_batch("out", recipient=first)
    with pytest.raises(SplatwardError, match="one output directory for each recipient") as error:
        run_batch("out", recipient=second, format="sog")
    assert NAME not in str(error.value)
    assert not (tmp_path / "out/a.sog").exists()


def test_batch_without_a_stored_protection_converts_the_recipients_own_copy(run_batch, tmp_path):
    run_batch("out", recipient=NAME)
    for path in (get_home_directory() / "protections").iterdir():
        path.unlink()
    assert run_batch("out", recipient=NAME, format="sog").summary["protected"] == 1
    assert list_recipients(splatward.trace(tmp_path / "out/a.sog").summary) == [NAME]
