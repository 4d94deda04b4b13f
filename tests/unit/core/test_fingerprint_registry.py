"""The registry is private, only grows, and survives copying, damage, kills and concurrent deliveries."""

import json
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.fingerprints import create_asset, deliver_copy, list_recipients
from helpers.scenes import ROOT
from splatward_core import Registry, SplatwardError, read_splats, trace_file

pytestmark = pytest.mark.usefixtures("isolated_home")

ASSET = create_asset(300, size=0.08)
STORED_DIRECTORY = ROOT / "tests/data/fingerprints"
# It exits without any cleanup, as a kill does, before the registry's nth file takes its name.
KILLED_DELIVERY_SCRIPT = """
import itertools, os, pathlib, sys
from helpers.fingerprints import create_asset, deliver_copy
numbers, replace = itertools.count(1), pathlib.Path.replace
def replace_or_exit(source, target):
    if "fingerprints" in target.parts and next(numbers) == int(sys.argv[2]):
        os._exit(9)
    return replace(source, target)
pathlib.Path.replace = replace_or_exit
deliver_copy(create_asset(300, size=0.08), "Ann", pathlib.Path(sys.argv[1]))
"""


def read_files(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.glob("*/*")}


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog", "spz", "splat"])
def test_second_delivery_gives_the_same_bytes_and_changes_no_entry(extension, tmp_path):
    path = tmp_path / f"copy.{extension}"
    deliver_copy(ASSET, "Ann", path)
    expected = (path.read_bytes(), read_files(Registry().directory))
    deliver_copy(ASSET, "Ann", path)
    assert (path.read_bytes(), read_files(Registry().directory)) == expected


def test_normalization_and_surrounding_spaces_do_not_make_a_new_recipient():
    registry = Registry()
    keys = {registry.ensure_recipient(name).key for name in ("Zo\u00eb", " Zoe\u0308\n", "\uff3ao\u00eb\u3000")}
    assert len(keys) == 1
    assert registry.ensure_recipient("Zoe").key not in keys


@pytest.mark.parametrize("name", ["", " \t", "x" * 201, 7])
def test_invalid_name_is_refused(name):
    with pytest.raises(SplatwardError, match="1 to 200 characters"):
        Registry().ensure_recipient(name)


def test_name_reaches_no_path(tmp_path):
    deliver_copy(ASSET, "../../Ann\0\udc80", tmp_path / "copy.ply")
    assert list_recipients(trace_file(tmp_path / "copy.ply")) == ["../../Ann\0\udc80"]
    assert [path for path in tmp_path.rglob("*") if "Ann" in path.name] == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX modes")
def test_only_the_owner_can_read_the_entries(tmp_path):
    deliver_copy(ASSET, "Ann", tmp_path / "copy.ply")
    directory = Registry().directory
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (directory, *directory.glob("*/*"))} == {0}


def test_further_recipient_adds_under_a_kilobyte(tmp_path):
    deliver_copy(ASSET, "Ann", tmp_path / "copy.ply")
    old_files = read_files(Registry().directory)
    deliver_copy(ASSET.with_base_colors(1 - ASSET.base_colors), "Bob", tmp_path / "copy.ply")
    new_files = read_files(Registry().directory)
    assert sum(len(data) for path, (data, _) in new_files.items() if path not in old_files) < 1000


def test_concurrent_deliveries_to_one_recipient_share_one_key(tmp_path):
    paths = [tmp_path / f"{index}.ply" for index in range(6)]
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(lambda path: deliver_copy(ASSET, "Ann", path), paths))
    assert len({path.read_bytes() for path in paths}) == 1
    assert len(Registry().list_deliveries()) == len(paths)


@pytest.mark.parametrize("file_number", [1, 2, 3])
def test_delivery_succeeds_after_a_kill_at_each_write(file_number, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "shared")])}
    command = [sys.executable, "-c", KILLED_DELIVERY_SCRIPT, tmp_path / "killed.ply", str(file_number)]
    assert subprocess.run(command, env=environment).returncode == 9
    deliver_copy(ASSET, "Ann", tmp_path / "copy.ply")
    summary = trace_file(tmp_path / "copy.ply")
    assert (list_recipients(summary), summary["notices"]) == (["Ann"], [])
    assert len(read_files(Registry().directory)) == 3


@pytest.fixture
def merge_registry(tmp_path, monkeypatch):
    """Return a function that runs a delivery on another machine, and then copies that registry over this one."""

    def merge(splats, name, path):
        with monkeypatch.context() as patch:
            patch.setenv("SPLATWARD_HOME", str(tmp_path / "other home"))
            deliver_copy(splats, name, path)
            other_directory = Registry().directory
        shutil.copytree(other_directory, Registry().directory, dirs_exist_ok=True)

    return merge


def test_merged_registry_traces_both_keys_of_one_name(merge_registry, tmp_path):
    deliver_copy(ASSET, "Ann", tmp_path / "here.ply")
    merge_registry(ASSET, "Ann", tmp_path / "there.ply")
    assert (tmp_path / "here.ply").read_bytes() != (tmp_path / "there.ply").read_bytes()
    assert [list_recipients(trace_file(tmp_path / name)) for name in ("here.ply", "there.ply")] == [["Ann"], ["Ann"]]


def test_recipient_whose_copy_was_resold_from_another_machine_is_not_accused(merge_registry, tmp_path):
    merge_registry(deliver_copy(ASSET, "Ann", tmp_path / "ann.ply"), "Bob", tmp_path / "bob.ply")
    assert [list_recipients(trace_file(tmp_path / name)) for name in ("ann.ply", "bob.ply")] == [["Ann"], ["Bob"]]


@pytest.mark.parametrize("kind", ["recipients", "assets", "deliveries"])
def test_damaged_entry_is_reported_and_the_others_are_traced(kind, tmp_path):
    deliver_copy(create_asset(300, seed=1), "Ann", tmp_path / "other.ply")
    (damaged_path,) = (Registry().directory / kind).iterdir()
    deliver_copy(ASSET, "Bob", tmp_path / "copy.ply")
    damaged_path.write_bytes(damaged_path.read_bytes()[:50])
    summary = trace_file(tmp_path / "copy.ply")
    assert list_recipients(summary) == ["Bob"]
    assert str(damaged_path) in " ".join(summary["notices"])


def test_entry_of_a_later_release_is_refused(tmp_path):
    Registry().ensure_recipient("Ann")
    (Registry().directory / "recipients/later.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(SplatwardError, match="later release"):
        deliver_copy(ASSET, "Ann", tmp_path / "copy.ply")


def test_stored_registry_of_version_1_traces_and_reproduces_its_delivery(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "registry", Registry().directory)
    assert list_recipients(trace_file(STORED_DIRECTORY / "copy.ply")) == ["Ann"]
    deliver_copy(read_splats(ROOT / "tests/data/scene.ply"), "Ann", tmp_path / "copy.ply")
    assert (tmp_path / "copy.ply").read_bytes() == (STORED_DIRECTORY / "copy.ply").read_bytes()
