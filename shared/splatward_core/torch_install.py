"""Whether this machine can run the backend, and which torch build suits it.

`run.py` and the Dockerfile read this before anything is installed, so it uses only the standard library, and must load
on Python 3.8 in order to reject it.
"""

from __future__ import annotations

import logging
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

TORCH_VERSION = "2.13.0"
_REQUIREMENT = f"torch=={TORCH_VERSION}"

# These limits are those of the wheels of torch 2.13.0 and flip-evaluator 1.7.
_MIN_PYTHON = (3, 11)
_MAX_PYTHON = (3, 14)
_MAX_FLIP_WHEEL_PYTHON = (3, 13)
_MIN_MACOS = (14,)
_MIN_GLIBC = (2, 28)
_ARCHITECTURES = {"linux": ("x86_64", "aarch64"), "win32": ("amd64",), "darwin": ("arm64",)}
_SYSTEM_NAMES = {"linux": "Linux", "win32": "Windows", "darwin": "macOS"}

_NVIDIA_SMI_TIMEOUT_SECONDS = 20


class Host(NamedTuple):
    """The properties of a machine and its Python that decide which wheels it can install."""

    system: str  # as in sys.platform
    architecture: str
    python_version: tuple[int, ...]
    system_version: tuple[int, ...]  # of macOS or glibc; empty elsewhere
    is_free_threaded: bool = False
    can_compile: bool = False


class Gpu(NamedTuple):
    """An NVIDIA GPU, as nvidia-smi reports it."""

    name: str
    driver_version: tuple[int, ...]
    compute_capability: tuple[int, ...]  # empty if the driver does not report it


class CudaBuild(NamedTuple):
    """One of torch's CUDA builds."""

    name: str  # as in uv's --torch-backend
    min_driver_versions: dict[str, tuple[int, ...]]  # for each system that has this build
    kernel_targets: dict[str, tuple[int, ...]]  # for each CPU architecture; 75 is compute capability 7.5

    def has_kernel(self, gpu: Gpu, host: Host) -> bool:
        """Return whether this build has kernels that `gpu` can run."""
        if not gpu.compute_capability:
            return False
        major, minor = gpu.compute_capability
        targets = self.kernel_targets["aarch64" if host.architecture == "aarch64" else "x86_64"]
        # A kernel also runs on later minor versions of its major version.
        return any(target // 10 == major and target % 10 <= minor for target in targets)

    def supports_gpu(self, gpu: Gpu, host: Host) -> bool:
        """Return whether this build has kernels for `gpu`, and its driver can load them."""
        min_driver_version = self.min_driver_versions.get(host.system)
        if min_driver_version is None:
            return False
        return gpu.driver_version >= min_driver_version and self.has_kernel(gpu, host)


# These are in order of preference. The kernel targets are torch.cuda.PYTORCH_RELEASES_CODE_CC.
CUDA_BUILDS = (
    CudaBuild(
        "cu130",
        {"linux": (580,), "win32": (580,)},
        {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)},
    ),
    CudaBuild(
        "cu126",
        {"linux": (525, 60, 13), "win32": (528, 33)},
        {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)},
    ),
    CudaBuild(
        "cu129",
        {"linux": (525, 60, 13)},
        {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 120)},
    ),
)
_DEFAULT_LINUX_BUILD = "cu130"


def get_program_path(environment: Path, name: str = "python") -> Path:
    """Return the path of the executable called `name` in the virtual `environment`."""
    if sys.platform == "win32":
        return environment / "Scripts" / f"{name}.exe"
    return environment / "bin" / name


def create_pip_command(environment: Path, *packages: str) -> list[str]:
    """Return the command that installs `packages` into the virtual `environment`."""
    return [str(get_program_path(environment)), "-m", "pip", "install", "--disable-pip-version-check", *packages]


def _parse_version(text: str) -> tuple[int, ...]:
    """Parse a dotted version. The result is empty for other text, such as "[N/A]"."""
    parts = text.strip().split(".")
    return tuple(map(int, parts)) if all(part.isdigit() for part in parts) else ()


def format_version(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def detect_host() -> Host:
    """Describe this machine and the running Python."""
    if sys.platform == "win32":
        # This gives the architecture of Python itself, which may be emulated or 32-bit.
        architecture = sysconfig.get_platform().replace("win-", "").replace("win32", "x86")
    else:
        architecture = platform.machine()
    system_version = platform.mac_ver()[0] if sys.platform == "darwin" else platform.libc_ver()[1]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return Host(
        system=sys.platform,
        architecture=architecture,
        python_version=tuple(sys.version_info[:2]),
        system_version=_parse_version(system_version),
        is_free_threaded=bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        can_compile=has_headers and any(map(shutil.which, ("c++", "cl"))),
    )


def _get_platform_error(host: Host) -> str | None:
    """Return why torch has no wheel for the system of `host`, or None if it has one."""
    if host.architecture not in _ARCHITECTURES.get(host.system, ()):
        system_name = _SYSTEM_NAMES.get(host.system, host.system)
        return (
            f"torch {TORCH_VERSION} has no build for {system_name} on {host.architecture}."
            " The backend needs Linux on x86_64 or aarch64, Windows on x86_64, or macOS on Apple silicon."
        )
    system_version = format_version(host.system_version)
    if host.system == "darwin" and host.system_version < _MIN_MACOS:
        return (
            f"torch {TORCH_VERSION} needs macOS {format_version(_MIN_MACOS)} or later,"
            f" and this is macOS {system_version}."
        )
    if host.system == "linux" and host.system_version < _MIN_GLIBC:
        c_library = f"glibc {system_version}" if system_version else "another C library, such as musl"
        return (
            f"torch {TORCH_VERSION} needs glibc {format_version(_MIN_GLIBC)} or later, and this system has {c_library}."
        )
    return None


def _get_python_error(host: Host) -> str | None:
    """Return why the dependencies can't be installed for the Python of `host`, or None if they can."""
    python_name = f"Python {format_version(host.python_version)}"
    if host.is_free_threaded:
        python_name = f"free-threaded {python_name}"
    supported_range = f"Python {format_version(_MIN_PYTHON)} to {format_version(_MAX_FLIP_WHEEL_PYTHON)}"
    if host.is_free_threaded or not _MIN_PYTHON <= host.python_version <= _MAX_PYTHON:
        return f"The backend needs {supported_range}, and this is {python_name}."
    if host.can_compile:
        return None
    remedy = "install a C++ compiler and Python's headers"
    if host.architecture == "aarch64":
        return f"The dependency flip-evaluator has no wheel for Linux on aarch64: {remedy}."
    if host.python_version > _MAX_FLIP_WHEEL_PYTHON:
        return f"The dependency flip-evaluator has no wheel for {python_name}: use {supported_range}, or {remedy}."
    return None


def get_unsupported_reason(host: Host | None = None) -> str | None:
    """Return why the backend can't be installed on `host`, by default this machine, or None if it can."""
    host = host or detect_host()
    return _get_platform_error(host) or _get_python_error(host)


def _query_nvidia_smi(fields: str) -> list[list[str]]:
    """Return one row of `fields` for each GPU, or no rows if nvidia-smi is absent or fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        logger.info("nvidia-smi did not report %s: %s", fields, error)
        return []
    field_count = len(fields.split(","))
    # Splitting from the right keeps any comma in the GPU's name, which is the first field.
    rows = [line.rsplit(",", field_count - 1) for line in output.decode(errors="replace").splitlines()]
    return [row for row in rows if len(row) == field_count]


def detect_gpus() -> list[Gpu]:
    """List this machine's NVIDIA GPUs."""
    rows = _query_nvidia_smi("name,driver_version,compute_cap")
    if not rows:
        # An old driver rejects a query that has the field compute_cap.
        rows = [[*row, ""] for row in _query_nvidia_smi("name,driver_version")]
    return [Gpu(name.strip(), _parse_version(driver), _parse_version(capability)) for name, driver, capability in rows]


def select_cuda_builds(gpus: Sequence[Gpu], host: Host | None = None) -> list[str]:
    """Return the names of the builds that support the newest usable GPU, those that support the most `gpus` first."""
    host = host or detect_host()
    for gpu in sorted(gpus, key=lambda gpu: gpu.compute_capability, reverse=True):
        builds = [build for build in CUDA_BUILDS if build.supports_gpu(gpu, host)]
        builds.sort(key=lambda build: -sum(build.supports_gpu(other, host) for other in gpus))
        if builds:
            return [build.name for build in builds]
    return []


def explain_unsupported_gpu(gpu: Gpu, host: Host | None = None) -> str:
    """Return why no build supports `gpu`, as a clause."""
    host = host or detect_host()
    builds = [build for build in CUDA_BUILDS if host.system in build.min_driver_versions]
    sufficient_drivers = [build.min_driver_versions[host.system] for build in builds if build.has_kernel(gpu, host)]
    driver_text = f"the {gpu.name} has driver {format_version(gpu.driver_version)}"
    if sufficient_drivers:
        minimum_driver = format_version(min(sufficient_drivers))
        return f"{driver_text}, and torch {TORCH_VERSION} needs {minimum_driver} or later: update it"
    if not gpu.compute_capability:
        return f"{driver_text}, which is too old to report a compute capability: update it"
    capability = format_version(gpu.compute_capability)
    return f"no build of torch {TORCH_VERSION} has a kernel for the {gpu.name} (compute capability {capability})"


def _create_uv_commands(environment: Path, build_name: str, *options: str) -> list[list[str]]:
    """Return the commands that install a torch build with uv, which knows the URL of each build's package index."""
    uv_path = str(get_program_path(environment, "uv"))
    python_path = str(get_program_path(environment))
    return [
        create_pip_command(environment, "--upgrade", "uv"),
        [uv_path, "pip", "install", "--python", python_path, f"--torch-backend={build_name}", *options, _REQUIREMENT],
    ]


def list_install_attempts(environment: Path, cuda_builds: Sequence[str]) -> list[list[list[str]]]:
    """Return lists of commands, to be tried until one list succeeds: `cuda_builds` first, and then the CPU build."""
    # The default build is for CUDA on Linux and for the CPU elsewhere. Any build can run on the CPU.
    default_attempt = [create_pip_command(environment, _REQUIREMENT)]
    if sys.platform == "darwin":
        return [default_attempt]
    # Without --reinstall, another build of the same version would satisfy the requirement.
    cuda_attempts = [_create_uv_commands(environment, build_name, "--reinstall") for build_name in cuda_builds]
    if sys.platform == "linux" and _DEFAULT_LINUX_BUILD in cuda_builds:
        return [*cuda_attempts, default_attempt]
    # This one succeeds only if pip's configured index has the CPU build.
    pip_cpu_attempt = [create_pip_command(environment, f"{_REQUIREMENT}+cpu")]
    return [*cuda_attempts, pip_cpu_attempt, _create_uv_commands(environment, "cpu"), default_attempt]


def list_kernel_requirements(build_name: str) -> list[str]:
    """Return the packages that compile the built-in CUDA kernels for torch's CUDA build `build_name`, such as cu130."""
    major, minor = build_name[2:-1], build_name[-1]
    return [
        f"numba-cuda[cu{major}]>=0.30.4,<0.31",
        "numpy<2.5",  # numba-cuda 0.30 needs np.row_stack.
        # Torch loads its own linker first, which rejects the output of a newer compiler.
        f"cuda-toolkit[nvjitlink]=={major}.{minor}.*",
        _REQUIREMENT,  # With it, pip fails instead of replacing a CUDA library that torch pins.
    ]
