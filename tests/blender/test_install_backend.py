"""Install Backend: its checks before any download, and a whole installation from the zip."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import MagicMock

import bpy
import pytest
from bpy_helpers import QUICK_SETTINGS, list_label_texts


@pytest.fixture
def installation(addon, preferences, tmp_path):
    """Return an installation in an empty directory, with online access and no cached facts about the machine."""
    preferences.folder = str(tmp_path)
    bpy.context.preferences.system.use_online_access = True
    addon.client.machine.clear_cache()
    yield addon.client.installer.Installation.from_preferences()
    addon.client.machine.clear_cache()


@pytest.fixture
def task(addon, core):
    return addon.runtime.state.Task("Installing", core.Status())


@pytest.fixture
def unsupported_host(core, monkeypatch):
    host = core.torch_install.Host("darwin", "arm64", (3, 11), (13, 6))
    monkeypatch.setattr(core.torch_install, "detect_host", lambda: host)


@pytest.fixture
def set_compute_capability(core, monkeypatch):
    def set_gpu(compute_capability):
        rows = [["test GPU", "580.95", compute_capability]]
        monkeypatch.setattr(core.torch_install, "_query_nvidia_smi", lambda fields: rows)

    return set_gpu


@pytest.fixture
def read_preferences_text(preferences, draw_ui):
    return lambda: " ".join(list_label_texts(draw_ui(type(preferences))))


def test_installing_needs_online_access(installation, tmp_path):
    bpy.context.preferences.system.use_online_access = False
    with pytest.raises(RuntimeError, match="allow Online Access"):
        bpy.ops.splatward.install_backend()
    assert not list(tmp_path.iterdir())


def test_unsupported_platform_is_rejected_before_anything_is_written(installation, unsupported_host):
    with pytest.raises(RuntimeError, match=r"this is macOS 13\.6"):
        bpy.ops.splatward.install_backend()
    assert not installation.directory.exists()


def test_preferences_name_an_unsupported_platform(installation, unsupported_host, read_preferences_text):
    assert "this is macOS 13.6" in read_preferences_text()


def test_preferences_say_that_an_unsupported_gpu_means_the_cpu(
    installation, set_compute_capability, read_preferences_text
):
    set_compute_capability("3.5")
    assert "Jobs will run on the CPU, because no build" in read_preferences_text()


def test_repair_selects_the_build_for_the_current_gpu(
    installation, task, set_compute_capability, addon, core, monkeypatch
):
    set_compute_capability("12.0")
    assert addon.client.machine.select_cuda_builds()[0] == "cu130"
    set_compute_capability("6.1")
    list_install_attempts = MagicMock(side_effect=core.Cancelled)
    monkeypatch.setattr(core.torch_install, "list_install_attempts", list_install_attempts)
    monkeypatch.setattr(type(installation), "_check_free_space", MagicMock())
    monkeypatch.setattr(type(installation), "_create_venv", MagicMock(return_value=[]))
    with pytest.raises(core.Cancelled):
        core.run_blocking(installation.install(task, reinstall=True, all_models=False))
    assert list_install_attempts.call_args.args[1] == ["cu126"]


def test_environment_gets_the_pip_of_the_zip(installation, task, addon, core):
    installation.directory.mkdir()
    core.run_blocking(installation._create_venv(task))
    (pip_wheel,) = Path(addon.__file__).with_name("pip_wheel").iterdir()
    version_text = subprocess.check_output([installation.python_path, "-m", "pip", "--version"], text=True)
    assert version_text.split()[1] == pip_wheel.name.split("-")[1]


@pytest.mark.network
def test_backend_from_the_zip_is_cancelled_repaired_used_offline_and_removed(
    ball, addon, core, preferences, runtime_state, task, run_timers, tmp_path, monkeypatch
):
    """These are the stages of one installation, which takes too long to repeat for each."""
    core.run_blocking(core.local_server.stop_server())
    monkeypatch.setenv("PATH", os.defpath)
    parent_directory = tmp_path / "another disk"
    parent_directory.mkdir()
    (parent_directory / "user's file").touch()
    preferences.folder = str(parent_directory)
    # The other tests have already downloaded the models into this cache.
    preferences.weights = os.environ.get("HF_HUB_CACHE", "~/.cache/huggingface/hub")
    bpy.context.preferences.system.use_online_access = True
    installation = addon.client.installer.Installation.from_preferences()
    assert shutil.which("splatward") is None
    with pytest.raises(RuntimeError, match="press Install Backend"):
        bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)

    addon.runtime.scheduler.schedule_coroutine(installation.install(task, reinstall=False, all_models=False))
    run_timers(until=lambda: task.status.stage == "Installing torch")
    task.is_cancelled = True
    run_timers()
    assert installation.state == "broken"
    assert runtime_state.error_message == ""

    bpy.ops.splatward.install_backend(repair=True)
    assert installation.state == "ready"
    assert installation.size_bytes > 500e6
    assert installation.read_device_description().startswith("Jobs run on")

    bpy.context.preferences.system.use_online_access = False
    bpy.ops.splatward.protect_asset(draft=True, **QUICK_SETTINGS)
    assert bpy.context.active_object.name == "ball draft"
    with pytest.raises(RuntimeError, match="online access"):
        bpy.ops.splatward.protect_asset(again=True, encoder="nobody/not-fetched-yet", **QUICK_SETTINGS)

    bpy.ops.splatward.remove_backend()
    assert [path.name for path in parent_directory.iterdir()] == ["user's file"]
    assert not core.local_server.get_server_info_path().exists()
