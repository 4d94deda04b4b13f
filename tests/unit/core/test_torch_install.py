"""The choice of a torch build, and the rejection of unsupported machines before anything is installed."""

import re
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from helpers.scenes import ROOT
from splatward_core import torch_install
from splatward_core.torch_install import Gpu, Host

LINUX = Host("linux", "x86_64", (3, 11), (2, 36))
WINDOWS = Host("win32", "amd64", (3, 13), ())
MACOS = Host("darwin", "arm64", (3, 11), (14, 0))

GTX_780 = Gpu("GTX 780", (470, 256), (3, 5))
GTX_1080 = Gpu("GTX 1080", (580, 95), (6, 1))
RTX_4090 = Gpu("RTX 4090", (580, 95), (8, 9))
RTX_5090 = Gpu("RTX 5090", (580, 95), (12, 0))


@pytest.mark.parametrize(
    ("gpus", "host", "expected_builds"),
    [
        ([], LINUX, []),
        ([GTX_780], LINUX, []),
        ([GTX_1080], LINUX, ["cu126"]),
        ([GTX_1080], WINDOWS, ["cu126"]),
        ([RTX_4090], WINDOWS, ["cu130", "cu126"]),
        ([RTX_4090._replace(driver_version=(550, 54))], LINUX, ["cu126", "cu129"]),
        ([RTX_4090._replace(driver_version=(522, 25))], WINDOWS, []),
        ([RTX_5090], WINDOWS, ["cu130"]),
        ([RTX_5090._replace(driver_version=(575, 57))], LINUX, ["cu129"]),
        ([RTX_5090._replace(driver_version=(576, 2))], WINDOWS, []),
        ([GTX_1080, RTX_4090], WINDOWS, ["cu126", "cu130"]),
        ([GTX_1080, RTX_5090], WINDOWS, ["cu130"]),
    ],
)
def test_build_follows_compute_capability_and_driver(gpus, host, expected_builds):
    assert torch_install.select_cuda_builds(gpus, host) == expected_builds


@pytest.mark.skipif(torch.__version__.split("+")[0] != torch_install.TORCH_VERSION, reason="needs the pinned torch")
@pytest.mark.parametrize("build", torch_install.CUDA_BUILDS, ids=lambda build: build.name)
def test_kernel_targets_are_those_that_torch_publishes(build):
    expected_targets = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{build.name[2:4]}.{build.name[4:]}"]
    assert {architecture: set(targets) for architecture, targets in build.kernel_targets.items()} == expected_targets


@pytest.mark.parametrize(
    ("gpu", "expected_text"),
    [
        (GTX_780, "has a kernel for the GTX 780 (compute capability 3.5)"),
        (RTX_5090._replace(driver_version=(576, 2)), "needs 580 or later"),
        (GTX_780._replace(compute_capability=()), "driver 470.256, which is too old"),
    ],
)
def test_unsupported_gpu_is_explained(gpu, expected_text):
    assert expected_text in torch_install.explain_unsupported_gpu(gpu, WINDOWS)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one build")
def test_failed_cuda_install_falls_back_to_the_cpu_build():
    cuda_attempt, next_attempt, *_ = torch_install.list_install_attempts(Path("venv"), ["cu126"])
    assert "--torch-backend=cu126" in cuda_attempt[-1]
    assert next_attempt[-1][-1] == f"torch=={torch_install.TORCH_VERSION}+cpu"


@pytest.mark.parametrize(
    "host",
    [
        LINUX,
        WINDOWS,
        MACOS,
        LINUX._replace(system_version=(2, 28)),
        LINUX._replace(architecture="aarch64", can_compile=True),
        LINUX._replace(python_version=(3, 14), can_compile=True),
    ],
)
def test_supported_host_is_accepted(host):
    assert torch_install.get_unsupported_reason(host) is None


@pytest.mark.parametrize(
    ("host", "expected_text"),
    [
        (MACOS._replace(architecture="x86_64"), "macOS on x86_64"),
        (MACOS._replace(system_version=(13, 6)), "this is macOS 13.6"),
        (WINDOWS._replace(architecture="arm64"), "Windows on arm64"),
        (LINUX._replace(system="freebsd14"), "freebsd14 on x86_64"),
        (LINUX._replace(system_version=(2, 17)), "has glibc 2.17"),
        (LINUX._replace(system_version=()), "musl"),
        (LINUX._replace(architecture="aarch64"), "no wheel for Linux on aarch64"),
        (LINUX._replace(python_version=(3, 10)), "this is Python 3.10"),
        (LINUX._replace(python_version=(3, 14)), "no wheel for Python 3.14"),
        (LINUX._replace(python_version=(3, 15), can_compile=True), "this is Python 3.15"),
        (LINUX._replace(is_free_threaded=True), "free-threaded Python"),
    ],
)
def test_unsupported_host_is_rejected_with_its_reason(host, expected_text):
    assert expected_text in torch_install.get_unsupported_reason(host)


@pytest.fixture
def run_module(tmp_path):
    """Return the globals of a copy of run.py, whose environments would be in `tmp_path`."""
    for name in ("run.py", "pyproject.toml", "shared/splatward_core/torch_install.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return runpy.run_path(str(tmp_path / "run.py"))["main"].__globals__


def test_setup_rejects_an_unsupported_python_before_installing(run_module, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"this is Python 3\.9"):
        patch.setattr(sys, "version_info", (3, 9, 6))
        run_module["main"]("setup")
    assert not (tmp_path / ".venv").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="expects the builds for Linux")
def test_setup_reinstalls_torch_only_if_the_gpu_needs_another_build(run_module, tmp_path):
    python_path = torch_install.get_program_path(tmp_path / ".venv")
    python_path.parent.mkdir(parents=True)
    python_path.touch()
    commands = []
    run_module["run_command"] = lambda *command, **options: commands.append(" ".join(map(str, command))) or 0
    run_module["torch_install"].get_unsupported_reason = lambda: None
    for gpu in (RTX_5090, RTX_5090, RTX_4090._replace(driver_version=(550, 54))):
        run_module["torch_install"].detect_gpus = lambda gpu=gpu: [gpu]
        run_module["main"]("setup")
    assert re.findall(r"--torch-backend=(\w+)", " ".join(commands)) == ["cu130", "cu126"]


def test_installing_the_project_keeps_the_pinned_torch():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert f"torch>={torch_install.TORCH_VERSION.removesuffix('.0')}" in dependencies


@pytest.mark.parametrize(("build_name", "extra", "version"), [("cu126", "cu12", "12.6"), ("cu130", "cu13", "13.0")])
def test_kernel_compiler_has_the_cuda_version_of_torch(build_name, extra, version):
    requirements = {item.name: item for item in map(Requirement, torch_install.list_kernel_requirements(build_name))}
    assert requirements["numba-cuda"].extras == {extra}
    assert list(requirements["cuda-toolkit"].specifier.filter(["12.6.3", "12.9.1", "13.0.3", "13.5.1"])) == [
        f"{version}.3"
    ]
    assert f"{torch_install.TORCH_VERSION}+{build_name}" in requirements["torch"].specifier
