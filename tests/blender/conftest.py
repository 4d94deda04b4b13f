"""Real bpy, with the built zip installed into an empty profile, and a real backend from `.venv`."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from gpu_backend import BACKEND_TYPES, select_gpu_backend

from helpers.scenes import ROOT, write_ply

PROFILE_DIRECTORY = Path(tempfile.mkdtemp(prefix="splatward-profile-"))
os.environ["BLENDER_USER_RESOURCES"] = str(PROFILE_DIRECTORY)  # bpy reads it on import, so fixtures import bpy
SCRIPTS_DIRECTORY = ROOT / ".venv" / ("Scripts" if sys.platform == "win32" else "bin")
ADDON_ID = "bl_ext.user_default.splatward"
TIMER_TIMEOUT_SECONDS = 120
PREFERENCE_NAMES = ("backend", "folder", "weights", "server", "log_level")


def pytest_addoption(parser):
    parser.addoption("--gpu-backend", type=str.upper, choices=BACKEND_TYPES, help="draw with this backend (Linux only)")
    parser.addoption("--addon-zip", type=Path, help="install this zip instead of building one")


def pytest_configure(config):
    if backend_name := config.getoption("gpu_backend"):
        select_gpu_backend(backend_name)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main():
    exit_code = yield
    shutil.rmtree(PROFILE_DIRECTORY, ignore_errors=True)
    sys.stdout.flush()
    os._exit(int(exit_code))  # bpy 4.5 hangs at exit once an extension has been installed


@pytest.fixture(scope="session")
def addon_zip(pytestconfig):
    if path := pytestconfig.getoption("addon_zip"):
        return path.absolute()
    output_directory = PROFILE_DIRECTORY / "dist"
    subprocess.run([SCRIPTS_DIRECTORY / "python", ROOT / "tools/build_addon.py", "-o", output_directory], check=True)
    return next(output_directory.iterdir())


@pytest.fixture(scope="session")
def addon(addon_zip, _session_home):
    """Install and enable the extension, and yield its package."""
    import bpy

    os.environ["PATH"] = f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    bpy.ops.extensions.package_install_files(filepath=str(addon_zip), repo="user_default", enable_on_install=True)
    package = importlib.import_module(ADDON_ID)
    yield package
    package.core.run_blocking(package.core.local_server.stop_server())
    bpy.ops.preferences.addon_disable(module=ADDON_ID)


@pytest.fixture(autouse=True)
def _reset_blender(addon):
    import bpy

    bpy.ops.wm.read_homefile(use_empty=True)
    for name in PREFERENCE_NAMES:
        addon.runtime.addon_info.get_preferences().property_unset(name)
    addon.runtime.log_level.apply_log_level()


@pytest.fixture
def core(addon):
    """Return the add-on's own copy of splatward_core."""
    return addon.core


@pytest.fixture
def runtime_state(addon):
    return addon.runtime.state.runtime_state


@pytest.fixture
def preferences(addon, _reset_blender):
    return addon.runtime.addon_info.get_preferences()


@pytest.fixture
def ball(scene):
    """Import a ball of 300 Gaussians, and return its object."""
    from bpy_helpers import import_asset

    return import_asset(scene)


@pytest.fixture
def export_active(core, tmp_path):
    """Return a function that exports the active object to `exported.ply`, and reads that file back."""
    import bpy

    def export():
        bpy.ops.splatward.export_splats(filepath=str(tmp_path / "exported.ply"))
        return core.read_splats(tmp_path / "exported.ply")

    return export


@pytest.fixture
def receive_result(addon, core, tmp_path):
    """Return a function that adds `columns` as the result of a job on `original`, and returns the new object."""
    import bpy

    def receive(original, columns=None, notices=()):
        write_ply(tmp_path / core.ASSET_FILE_NAME, columns)
        status = core.Status("done", notices=list(notices), summary={"label": "edited", "report": []})
        add_asset = addon.client.job_io.create_asset_handler(original.name, original)
        core.run_blocking(add_asset(tmp_path, status))
        return bpy.context.view_layer.objects.active

    return receive


@pytest.fixture
def press_button(monkeypatch):
    """Return a function that calls a job's operator through `invoke`, as its button does.

    Without window events, Blender calls `execute` even for INVOKE_DEFAULT, so this forwards that call.
    """
    import bpy

    def press(operator_name, **arguments):
        operator_class = getattr(bpy.types, f"SPLATWARD_OT_{operator_name}")
        with monkeypatch.context() as patch:
            patch.setattr(operator_class, "execute", lambda operator, context: operator.invoke(context, None))
            return getattr(bpy.ops.splatward, operator_name)(**arguments)

    return press


@pytest.fixture
def run_timers(addon):
    """Return a function that runs the background tasks until they end or `until()` is true. bpy calls no timers."""

    def run(until=lambda: False):
        deadline = time.monotonic() + TIMER_TIMEOUT_SECONDS
        while not until() and (delay := addon.runtime.scheduler.run_pending()) is not None:
            assert time.monotonic() < deadline
            time.sleep(delay)

    return run


@pytest.fixture
def draw_ui(addon, monkeypatch):
    """Return a function that calls the `draw` of a panel's or a menu's class, and returns the MagicMock layout."""
    import bpy

    monkeypatch.setattr(addon.client.connection, "poll_backend_status", lambda: None)

    def draw(ui_class):
        context = SimpleNamespace(**bpy.context.copy() | {"region": SimpleNamespace(width=10_000)})
        instance = MagicMock()
        ui_class.draw(instance, context)
        return instance.layout

    return draw
