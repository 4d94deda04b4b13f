"""Installs and removes a local backend, which is a virtual environment and a cache of model weights."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

import bpy

from .. import core
from ..runtime.addon_info import ADDON_DIRECTORY, get_preferences, get_user_directory
from ..runtime.state import Task
from . import machine

logger = logging.getLogger(__name__)

_RECORD_VERSION = 1
_DIRECTORY_NAME = "splatward-backend"
_DIGEST_LENGTH = 16
_MAX_LOG_LINE_LENGTH = 300
_POLL_INTERVAL_SECONDS = 0.1
_SIZE_INTERVAL_SECONDS = 2

# These are approximate sizes on disk.
_MEGABYTE = 10**6
_CPU_TORCH_BYTES = 1400 * _MEGABYTE
_CUDA_TORCH_BYTES = 6000 * _MEGABYTE
_PROTECTION_MODEL_BYTES = 900 * _MEGABYTE
_ALL_MODEL_BYTES = 6000 * _MEGABYTE
_DOWNLOAD_SPACE_FACTOR = 1.5  # a first install also needs space for the wheels that it downloads

_VERIFY_DEVICE_CODE = (
    "import pathlib, sys; from splatward.cli.doctor import verify_device;"
    " pathlib.Path(sys.argv[1]).write_text(verify_device(), 'utf-8')"
)


def _find_bundled_wheel(subdirectory: str) -> Path:
    return next((ADDON_DIRECTORY / subdirectory).glob("*.whl"))


@cache
def compute_wheel_digest() -> str:
    """Return a hash of the backend's wheel in the extension, which identifies the release."""
    return hashlib.sha256(_find_bundled_wheel("backend_wheel").read_bytes()).hexdigest()[:_DIGEST_LENGTH]


def _estimate_torch_bytes() -> int:
    return _CUDA_TORCH_BYTES if machine.has_supported_gpu() else _CPU_TORCH_BYTES


def _estimate_model_bytes(*, all_models: bool) -> int:
    return _ALL_MODEL_BYTES if all_models else _PROTECTION_MODEL_BYTES


def estimate_install_bytes(*, all_models: bool = False) -> int:
    """Return the approximate size of an installation on this machine."""
    return _estimate_torch_bytes() + _estimate_model_bytes(all_models=all_models)


def _measure_directory_bytes(directory: Path) -> int:
    total_bytes = 0
    for parent, _, file_names in os.walk(directory):
        for file_name in file_names:
            with contextlib.suppress(OSError):  # pip may be moving the file
                total_bytes += os.lstat(Path(parent, file_name)).st_size
    return total_bytes


def _parse_directory_preference(text: str) -> Path | None:
    return Path(bpy.path.abspath(text)).expanduser() if text.strip() else None


def _get_default_parent_directory() -> Path:
    # In the extension's directory, torch's longest paths would exceed Windows's limit of 260 characters.
    return core.get_home_directory() if sys.platform == "win32" else get_user_directory()


@dataclass(frozen=True)
class Installation:
    """A backend in a directory of its own, so that removing it can't delete any of the user's files."""

    directory: Path
    weights_directory: Path

    @classmethod
    def from_preferences(cls) -> Self:
        """Return the installation that the preferences Install In and Models In describe. It may not exist."""
        preferences = get_preferences()
        parent_directory = _parse_directory_preference(preferences.folder) or _get_default_parent_directory()
        directory = parent_directory.absolute() / _DIRECTORY_NAME
        weights_directory = _parse_directory_preference(preferences.weights) or directory / "weights"
        return cls(directory, weights_directory.absolute())

    @property
    def python_path(self) -> Path:
        return Path(core.torch_install.get_program_path(self._venv_directory))

    @property
    def command(self) -> list[str]:
        return [str(self.python_path), "-m", "splatward"]

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that `command` needs."""
        variables = {"HF_HUB_CACHE": str(self.weights_directory), "HF_XET_CACHE": str(self.weights_directory / ".xet")}
        if not bpy.app.online_access:
            variables["HF_HUB_OFFLINE"] = "1"
        return variables

    @property
    def state(self) -> Literal["absent", "broken", "ready"]:
        """It is "broken" if it is incomplete, was moved, is of another release, or has lost its base Python."""
        if not self.directory.exists():
            return "absent"
        record = self._read_record()
        is_current = record.get("wheel") == compute_wheel_digest() and record.get("folder") == str(self.directory)
        has_python = Path(str(record.get("base"))).exists() and self.python_path.exists()
        return "ready" if is_current and has_python else "broken"

    @property
    def has_models(self) -> bool:
        return self._read_record().get("models") is True

    @property
    def size_bytes(self) -> int:
        return int(self._read_record().get("bytes", 0))

    @property
    def _venv_directory(self) -> Path:
        return self.directory / "python"

    @property
    def _download_directory(self) -> Path:
        return self.directory / "downloads"

    @property
    def _record_path(self) -> Path:
        return self.directory / "installed.json"

    @property
    def _log_path(self) -> Path:
        return self.directory / "install.log"

    @property
    def _device_path(self) -> Path:
        return self.directory / "device.txt"

    def read_device_description(self) -> str:
        """Return the sentence that names the device that the last install verified, or "" if there is none."""
        try:
            return self._device_path.read_text("utf-8", errors="replace")
        except OSError:
            return ""

    def install(self, task: Task, *, reinstall: bool, all_models: bool) -> core.Coroutine[None]:
        """Install whatever is missing. `reinstall` replaces the packages too, and keeps the downloaded weights."""
        # The user may have updated the driver or installed a compiler since the panel was first drawn.
        machine.clear_cache()
        if reason := machine.find_install_error():
            raise core.SplatwardError(reason)
        self._create_directory()
        self._check_free_space(all_models=all_models)
        total_megabytes = estimate_install_bytes(all_models=all_models) // _MEGABYTE
        task.status = core.Status("running", "Starting", total=total_megabytes)
        if reinstall or self.state != "ready":
            yield from self._install_packages(task)
            yield from self._write_record(has_models=False)
        fetch_options = ["--all"] if all_models else []
        yield from self._run(task, "Fetching the models", [*self.command, "fetch", *fetch_options], self.variables)
        yield from self._write_record(has_models=True)

    def remove(self) -> core.Coroutine[None]:
        """Delete `directory`. Weights that are stored outside it stay."""
        logger.info("Removing the backend in %s.", self.directory)
        self._record_path.unlink(missing_ok=True)
        yield from core.run_in_thread(lambda: shutil.rmtree(self.directory, ignore_errors=True))
        if self.directory.exists():
            raise core.SplatwardError(f"Some files in {self.directory} are in use, and were not deleted: try again.")

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_path.read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) else {}

    def _write_record(self, *, has_models: bool) -> core.Coroutine[None]:
        shutil.rmtree(self._download_directory, ignore_errors=True)
        size_bytes = yield from core.run_in_thread(lambda: _measure_directory_bytes(self.directory))
        record = {
            "version": _RECORD_VERSION,
            "wheel": compute_wheel_digest(),
            "folder": str(self.directory),
            "base": sys.executable,
            "bytes": size_bytes,
            "models": has_models,
        }
        core.write_bytes(self._record_path, json.dumps(record).encode())

    def _create_directory(self) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._log_path.write_bytes(b"")
        except OSError as error:
            raise core.SplatwardError(
                f"{self.directory.parent} is not writable ({error.strerror}): set Install In to another directory."
            ) from error

    def _check_free_space(self, *, all_models: bool) -> None:
        required_bytes = 0.0
        if not self._venv_directory.exists():
            required_bytes += _DOWNLOAD_SPACE_FACTOR * _estimate_torch_bytes()
        if self.directory in self.weights_directory.parents and not self.weights_directory.exists():
            required_bytes += _estimate_model_bytes(all_models=all_models)
        free_bytes = shutil.disk_usage(self.directory).free
        if free_bytes < required_bytes:
            raise core.SplatwardError(
                f"The backend needs {required_bytes / 1e9:.1f} GB, and its disk has {free_bytes / 1e9:.1f} GB free:"
                " set Install In to a directory on another disk."
            )

    def _try_run(
        self, task: Task, stage: str, command: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> core.Coroutine[bool]:
        """Run `command` with the directory's size as its progress, and return whether it succeeded."""
        # Downloads go to the chosen disk too, and leave no cache elsewhere.
        self._download_directory.mkdir(exist_ok=True)
        environment = dict(variables or {})
        environment |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._download_directory))
        environment |= {"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}
        logger.info("%s. The output goes to %s.", stage, self._log_path)
        process = core.local_server.start_detached_process(command, self._log_path, environment)
        megabytes = task.status.done
        next_measurement_time = 0.0
        try:
            while process.poll() is None:
                if time.monotonic() > next_measurement_time:
                    size_bytes = yield from core.run_in_thread(lambda: _measure_directory_bytes(self.directory))
                    megabytes = size_bytes // _MEGABYTE
                    next_measurement_time = time.monotonic() + _SIZE_INTERVAL_SECONDS
                total_megabytes = max(task.status.total, megabytes)
                task.update_status(replace(task.status, stage=stage, done=megabytes, total=total_megabytes))
                yield _POLL_INTERVAL_SECONDS
        finally:
            process.kill()
            process.wait()
        logger.debug("%s ended with exit code %d.", stage, process.returncode)
        return process.returncode == 0

    def _run(
        self, task: Task, stage: str, command: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> core.Coroutine[None]:
        if not (yield from self._try_run(task, stage, command, variables)):
            raise self._create_stage_error(stage)

    def _create_stage_error(self, stage: str) -> core.SplatwardError:
        last_line = core.local_server.read_last_log_line(self._log_path)[:_MAX_LOG_LINE_LENGTH]
        return core.SplatwardError(
            f"{stage} failed ({last_line}): check the connection and the free disk space, and press Repair."
        )

    def _create_venv(self, task: Task) -> core.Coroutine[None]:
        """Create an empty environment with the zip's own pip, since Debian's Python has no ensurepip."""
        stage = "Creating a Python environment"
        venv_command = [sys.executable, "-m", "venv", "--clear", "--without-pip", str(self._venv_directory)]
        yield from self._run(task, stage, venv_command)
        pip_wheel = str(_find_bundled_wheel("pip_wheel"))
        pip_command = core.torch_install.create_pip_command(
            self._venv_directory, "--no-index", "--ignore-installed", pip_wheel
        )
        yield from self._run(task, stage, pip_command, {"PYTHONPATH": pip_wheel})

    def _install_torch(self, task: Task) -> core.Coroutine[None]:
        """Try each way of installing torch, until all the commands of one succeed."""
        stage = "Installing torch"
        for commands in core.torch_install.list_install_attempts(self._venv_directory, machine.select_cuda_builds()):
            for command in commands:
                if not (yield from self._try_run(task, stage, command)):
                    break
            else:
                return
        raise self._create_stage_error(stage)

    def _install_cuda_kernels(self, task: Task) -> core.Coroutine[None]:
        """Try to install numba-cuda. Without it, the GPU renders with plain torch."""
        cuda_builds = machine.select_cuda_builds()
        if cuda_builds:
            requirements = core.torch_install.list_kernel_requirements(cuda_builds[0])
            command = core.torch_install.create_pip_command(self._venv_directory, "--no-compile", *requirements)
            yield from self._try_run(task, "Installing the CUDA kernels' compiler", command)

    def _install_packages(self, task: Task) -> core.Coroutine[None]:
        self._record_path.unlink(missing_ok=True)
        yield from self._create_venv(task)
        yield from self._install_torch(task)
        backend_wheel = str(_find_bundled_wheel("backend_wheel"))
        pip_command = core.torch_install.create_pip_command(self._venv_directory, "--no-compile", backend_wheel)
        yield from self._run(task, "Installing Splatward", pip_command)
        yield from self._install_cuda_kernels(task)
        verify_command = [str(self.python_path), "-P", "-c", _VERIFY_DEVICE_CODE, str(self._device_path)]
        yield from self._run(task, "Testing torch", verify_command)
