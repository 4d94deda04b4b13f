"""The built wheel."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers.scenes import ROOT

PROTECT_SCRIPT = """
import splatward, splatward_core

splatward.protect("ball.ply", "b.ply", resolution=32, steps=2, draft=True)
print(splatward.__file__, splatward_core.__file__, splatward.info("b.ply")["protection"], sep="\\n")
"""


@pytest.mark.network
def test_wheel_protects_a_scene_without_the_checkout(scene, tmp_path):
    site_directory = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    stdout = subprocess.check_output([sys.executable, "-c", PROTECT_SCRIPT], cwd=tmp_path, env=environment, text=True)
    backend_path, core_path, protection = stdout.splitlines()
    assert Path(backend_path).is_relative_to(site_directory)
    assert Path(core_path).is_relative_to(site_directory)
    assert protection == "draft"
