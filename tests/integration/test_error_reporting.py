"""Tests of how the command line reports errors, with and without --verbose."""

import logging
import subprocess
import sys

import pytest

import splatward
from splatward.cli import main
from splatward_core import local_server
from splatward_core.logging_config import LOG_LEVEL_VARIABLE, set_backend_log_level

API_SCRIPT = """
import logging, sys, splatward

splatward.info(sys.argv[1])
print(logging.getLogger("splatward").hasHandlers())
"""


@pytest.fixture(autouse=True)
def _reset_log_level(monkeypatch):
    monkeypatch.setenv(LOG_LEVEL_VARIABLE, "")
    yield
    set_backend_log_level("")


@pytest.fixture
def buggy_command(monkeypatch):
    """Return the arguments of a command that raises a KeyError."""
    monkeypatch.setattr("splatward_core.pairing.list_server_names", lambda: {}["injected bug"])
    return ["pair"]


def test_user_error_is_one_line_with_status_2(tmp_path, capsys):
    assert main(["info", str(tmp_path / "missing.ply")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "does not exist" in line


def test_bug_is_one_internal_error_line_with_status_70(buggy_command, capsys):
    assert main(buggy_command) == 70
    (line,) = capsys.readouterr().err.splitlines()
    assert "internal error: KeyError('injected bug')" in line
    assert "--verbose" in line


@pytest.mark.parametrize("index", [0, 1])
def test_verbose_prints_the_traceback_before_or_after_the_command(buggy_command, index, capsys):
    buggy_command.insert(index, "--verbose")
    assert main(buggy_command) == 70
    assert "Traceback (most recent call last)" in capsys.readouterr().err


def test_debug_level_prints_the_cause_of_a_user_error(isolated_home, monkeypatch, capsys):
    monkeypatch.setenv(LOG_LEVEL_VARIABLE, "debug")
    assert main(["clients", "--invite"]) == 2
    assert "FileNotFoundError" in capsys.readouterr().err


def test_verbose_reaches_a_local_server_and_its_worker(isolated_home, tmp_path):
    (tmp_path / "empty.ply").touch()
    try:
        assert main(["--verbose", "render", str(tmp_path / "empty.ply"), "-o", str(tmp_path), "--server=local"]) == 2
    finally:
        main(["serve", "--stop"])
    assert "DEBUG splatward.execution.worker_process: Running job" in local_server.get_log_path().read_text()


def test_log_escapes_control_characters(capsys):
    set_backend_log_level("INFO")
    logging.getLogger(splatward.__name__).info("name\x1b[2J")
    assert r"name\x1b[2J" in capsys.readouterr().err


def test_python_api_configures_no_logging(scene):
    assert subprocess.check_output([sys.executable, "-c", API_SCRIPT, scene], text=True).strip() == "False"
