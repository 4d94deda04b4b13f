"""One zip suits every supported Blender, whichever Python it has."""

import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import bpy
import pytest

from helpers.scenes import ROOT

DISTRIBUTIONS = ["pillow", "plyfile", "pyzmq"]
LINUX_TARGETS = [("linux-x86_64", (3, minor)) for minor in (11, 12, 13, 14)]
OTHER_PLATFORMS = ["win-amd64", "win-arm64", "macosx-11.2-arm64", "macosx-11.2-x86_64"]
OTHER_TARGETS = [(platform, (3, minor)) for platform in OTHER_PLATFORMS for minor in (11, 13)]


@pytest.fixture
def manifest(addon_zip):
    with zipfile.ZipFile(addon_zip) as zip_file:
        return tomllib.loads(zip_file.read("blender_manifest.toml").decode())


def test_blender_validates_the_zip(addon_zip):
    validator = next(Path(bpy.utils.resource_path("LOCAL")).rglob("blender_ext.py"))
    process = subprocess.run([sys.executable, validator, "validate", addon_zip], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_the_zip_holds_every_file_of_the_addon(addon_zip):
    source_directory = ROOT / "blender_addon"
    paths = (path for path in source_directory.rglob("*.*") if "__pycache__" not in path.parts)
    expected_names = {path.relative_to(source_directory).as_posix() for path in paths if not path.name.startswith(".")}
    with zipfile.ZipFile(addon_zip) as zip_file:
        assert expected_names - set(zip_file.namelist()) == set()


def test_the_zip_suits_every_blender_from_4_2(manifest):
    assert (manifest["blender_version_min"], manifest.get("blender_version_max")) == ("4.2.0", None)


@pytest.mark.parametrize(("platform", "python_version"), LINUX_TARGETS + OTHER_TARGETS)
def test_blender_selects_one_wheel_of_each_distribution(platform, python_version, manifest, monkeypatch):
    from bl_pkg.bl_extension_ops import _extensions_wheel_filter_for_this_system

    with monkeypatch.context() as patch:
        patch.setattr(sysconfig, "get_platform", lambda: platform)
        patch.setattr(sys, "version_info", python_version)
        wheels = _extensions_wheel_filter_for_this_system(manifest["wheels"])
    assert sorted(Path(wheel).name.split("-")[0] for wheel in wheels) == DISTRIBUTIONS


def test_wheels_for_python_3_11_sort_last_as_blender_4_2_0_requires(manifest):
    for distribution in ("pillow", "pyzmq"):
        is_for_3_11 = ["-cp311-" in wheel for wheel in sorted(manifest["wheels"]) if distribution in wheel]
        assert is_for_3_11 == sorted(is_for_3_11)
        assert is_for_3_11[-1]
