"""GPU detection and the Dockerfile's install command, run against shell scripts that replace the real programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.scenes import ROOT
from splatward_core import torch_install
from splatward_core.torch_install import Gpu

GTX_1080 = Gpu("GTX 1080", (580, 95), (6, 1))
RTX_5090 = Gpu("RTX 5090", (580, 95), (12, 0))

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("script", "expected_gpus"),
    [
        ("echo 'GTX 1080, 580.95, 6.1'; echo 'RTX 5090, 580.95, 12.0'", [GTX_1080, RTX_5090]),
        ("case $1 in *compute_cap) exit 2;; esac; echo 'GTX 780, 470.256'", [Gpu("GTX 780", (470, 256), ())]),
        ("echo 'GTX 780, 470.256, [N/A]'", [Gpu("GTX 780", (470, 256), ())]),
        ("echo 'Failed to initialize NVML'; exit 9", []),
        ("echo 'No devices were found'", []),
    ],
)
def test_gpus_are_parsed_from_nvidia_smi(script, expected_gpus, tmp_path, monkeypatch):
    write_script(tmp_path / "nvidia-smi", script)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert torch_install.detect_gpus() == expected_gpus


@pytest.mark.parametrize(("build_name", "expected_options"), [("", []), ("cu126", ["--torch-backend=cu126"])])
def test_dockerfile_installs_the_pinned_torch(build_name, expected_options, tmp_path):
    instructions = (ROOT / "Dockerfile").read_text("utf-8").replace("\\\n", "")
    command = re.search(r"^RUN (.*)", instructions, re.M)[1].replace("/source", str(tmp_path))
    shutil.copy(ROOT / re.search(r"^COPY (\S+)", instructions, re.M)[1], tmp_path)
    write_script(tmp_path / "pip", "true")
    write_script(tmp_path / "uv", 'echo "$@"')
    environment = {"PATH": f"{tmp_path}{os.pathsep}{Path(sys.executable).parent}", "TORCH_BUILD": build_name}
    arguments = subprocess.check_output(command, shell=True, env=environment, text=True).split()
    assert arguments[4:] == [*expected_options, f"torch=={torch_install.TORCH_VERSION}"]
