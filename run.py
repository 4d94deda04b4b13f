"""Set Splatward up in .venv on first use, then run one of its tasks. Needs Python 3.11 to 3.13, and nothing else.

python run.py demo             protect a generated scene, and write an image of the result
python run.py test             run all the tests
python run.py test ARGUMENTS   run pytest with these arguments, such as tests/unit
python run.py test --blender   run only the Blender tests; further arguments go to pytest
python run.py lint             run ruff and mypy
python run.py addon            build the Blender extension into dist/
python run.py setup            only create the environment
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parent
BACKEND_ENVIRONMENT = ROOT / ".venv"
BLENDER_ENVIRONMENT = ROOT / ".venv-blender"  # separate, because bpy 4.5 needs numpy 1
BPY_REQUIREMENTS = {(3, 11): "bpy==4.5.*", (3, 13): "bpy>=5.2"}  # each release of bpy is built for one Python
DRAWING_TESTS = ("tests/blender/test_viewport.py", "tests/blender/test_shaders.py")
TEST_PROCESS_COUNT = 2
USAGE_EXIT_CODE = 2

# The module is loaded by its path, because importing its package needs numpy.
torch_install = SimpleNamespace(**runpy.run_path(str(ROOT / "shared/splatward_core/torch_install.py")))
get_program_path = torch_install.get_program_path
BACKEND_PYTHON = get_program_path(BACKEND_ENVIRONMENT)


def run_command(*command: object, quiet: bool = False) -> int:
    """Run `command` in the repository's root, and return its exit code."""
    arguments = [str(argument) for argument in command]
    return subprocess.run(arguments, cwd=ROOT, capture_output=quiet).returncode


def run_concurrently(foreground: Sequence[object], background: Sequence[object], background_title: str) -> int:
    """Run two commands at once, print the output of `background` last, and return the first non-zero exit code."""
    arguments = [str(argument) for argument in background]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(arguments, cwd=ROOT, stdout=log, stderr=log) as process:
            exit_code = run_command(*foreground)
        log.seek(0)
        print(f"{background_title}:\n{log.read()}")
    return exit_code or process.returncode


def install_packages(environment: Path, *packages: str) -> None:
    if run_command(*torch_install.create_pip_command(environment, "-q", *packages)):
        sys.exit(f"pip could not install {' '.join(packages)}: check the connection and the disk, and run this again.")


def install_torch(cuda_builds: list[str]) -> None:
    attempts = torch_install.list_install_attempts(BACKEND_ENVIRONMENT, cuda_builds)
    for commands in attempts:
        is_last_attempt = commands is attempts[-1]
        if all(run_command(*command, quiet=not is_last_attempt) == 0 for command in commands):
            return
    sys.exit("torch could not be installed: check the connection and the disk, and run this again.")


def install_backend(cuda_builds: list[str]) -> None:
    """Install the project, and print which device passed a real operation."""
    install_packages(BACKEND_ENVIRONMENT, "-e", ".[cuda]" if shutil.which("nvcc") else ".")
    if cuda_builds:
        requirements = torch_install.list_kernel_requirements(cuda_builds[0])
        if run_command(*torch_install.create_pip_command(BACKEND_ENVIRONMENT, "-q", *requirements)):
            print("numba-cuda could not be installed, so the GPU will render with plain torch, which is slower.")
    if run_command(BACKEND_PYTHON, "-c", "from splatward.cli.doctor import verify_device; print(verify_device())"):
        sys.exit(f"torch was installed but does not run: delete {BACKEND_ENVIRONMENT}, and run this again.")


def ensure_installed(environment: Path, component: str, install: Callable[[], object], variant: str = "") -> None:
    """Call `install` once, and again if `variant`, pyproject.toml or the repository's path changes."""
    stamp_path = environment / f"splatward-{component}"
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT) + variant.encode()).hexdigest()
    if stamp_path.exists() and stamp_path.read_text() == digest:
        return
    print(f"Installing {component} in {environment.name}. This is done once, and may take some minutes.", flush=True)
    python = get_program_path(environment)
    if not python.exists() or run_command(python, "-m", "pip", "--version", quiet=True):
        if importlib.util.find_spec("ensurepip") is None:
            sys.exit(f"{sys.executable} has no ensurepip: on Debian or Ubuntu, install the package python3-venv.")
        venv.create(environment, with_pip=True, symlinks=sys.platform != "win32")
    install()
    stamp_path.write_text(digest)


def set_up_backend() -> None:
    unsupported_reason = torch_install.get_unsupported_reason()
    if unsupported_reason:
        sys.exit(unsupported_reason)
    cuda_builds = torch_install.select_cuda_builds(torch_install.detect_gpus())
    variant = cuda_builds[0] if cuda_builds else ""
    ensure_installed(BACKEND_ENVIRONMENT, "torch", lambda: install_torch(cuda_builds), variant)
    ensure_installed(BACKEND_ENVIRONMENT, "backend", lambda: install_backend(cuda_builds), variant)


def set_up_development_tools() -> None:
    ensure_installed(BACKEND_ENVIRONMENT, "tests", lambda: install_packages(BACKEND_ENVIRONMENT, "-e", ".[dev]"))


def has_software_vulkan() -> bool:
    """Return whether Mesa's lavapipe driver is installed, and nm, which the tests need to select Vulkan in bpy."""
    return any(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")) and shutil.which("nm") is not None


def run_blender_tests(arguments: list[str]) -> int:
    """Run the Blender tests. Without `arguments`, a second process runs the drawing tests on Vulkan meanwhile."""
    bpy_requirement = BPY_REQUIREMENTS.get(sys.version_info[:2])
    if bpy_requirement is None:
        print("The Blender tests were skipped: bpy needs Python 3.11 or 3.13.")
        return 0
    packages = (bpy_requirement, "pytest", "pytest-timeout")
    ensure_installed(BLENDER_ENVIRONMENT, "bpy", lambda: install_packages(BLENDER_ENVIRONMENT, *packages))
    with tempfile.TemporaryDirectory() as directory:
        exit_code = run_command(BACKEND_PYTHON, "tools/build_addon.py", "-o", directory)
        if exit_code:
            return exit_code
        zip_path = next(Path(directory).glob("*.zip"))
        pytest = [get_program_path(BLENDER_ENVIRONMENT), "-m", "pytest", f"--addon-zip={zip_path}"]
        if arguments:
            return run_command(*pytest, "-o", "testpaths=tests/blender", *arguments)
        if not has_software_vulkan():
            print("The Vulkan tests were skipped: they need Linux with mesa-vulkan-drivers and binutils.")
            return run_command(*pytest, "tests/blender")
        opengl_command = [*pytest, "--gpu-backend=opengl", "tests/blender"]
        vulkan_command = [*pytest, "--gpu-backend=vulkan", f"--basetemp={Path(directory, 'vulkan')}", *DRAWING_TESTS]
        return run_concurrently(opengl_command, vulkan_command, "The drawing tests on Vulkan")


def run_tests(arguments: list[str]) -> int:
    set_up_development_tools()
    if arguments[:1] == ["--blender"]:
        return run_blender_tests(arguments[1:])
    if arguments:
        return run_command(BACKEND_PYTHON, "-m", "pytest", *arguments)
    # Much of the time goes to starting processes, so several run side by side. Torch is slow if threads share cores.
    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // TEST_PROCESS_COUNT))
    backend_command = [BACKEND_PYTHON, "-m", "pytest", "-n", TEST_PROCESS_COUNT, "--dist", "loadfile"]
    blender_command = [sys.executable, ROOT / "run.py", "test", "--blender"]
    return run_concurrently(backend_command, blender_command, "The Blender tests")


def run_linters(arguments: list[str]) -> int:
    set_up_development_tools()
    commands = (["ruff", "check", *arguments], ["ruff", "format", "--check", *arguments], ["mypy"])
    return max(run_command(BACKEND_PYTHON, "-m", *command) for command in commands)


def run_demo(arguments: list[str]) -> int:
    return subprocess.call([get_program_path(BACKEND_ENVIRONMENT, "splatward"), "demo", *arguments])


def print_backend_path(arguments: list[str]) -> int:
    backend_path = get_program_path(BACKEND_ENVIRONMENT, "splatward")
    print(f"To use this checkout's backend in Blender, enter {backend_path} as Own Backend.")
    return 0


def build_addon(arguments: list[str]) -> int:
    return run_command(BACKEND_PYTHON, "tools/build_addon.py", *arguments) or print_backend_path([])


TASKS = {"demo": run_demo, "test": run_tests, "lint": run_linters, "addon": build_addon, "setup": print_backend_path}


def main(task: str = "", *arguments: str) -> int:
    if task not in TASKS:
        print(__doc__)
        return 0 if task in ("-h", "--help") else USAGE_EXIT_CODE
    set_up_backend()
    return TASKS[task](list(arguments))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
