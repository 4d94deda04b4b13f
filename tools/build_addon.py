"""Build the Blender extension: one zip for every supported Blender version, Python version and platform."""

import argparse
import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from splatward_core import __version__
from splatward_core.files import open_atomic

ROOT = Path(__file__).resolve().parent.parent
ADDON_DIRECTORY = ROOT / "blender_addon"
CORE_DIRECTORY = ROOT / "shared" / "splatward_core"

# Later plyfiles need numpy 2, which Blender 4 lacks. Blender has zstandard already.
WHEELS = ("pyzmq==27.1.0", "plyfile==1.1.3", "pillow==11.3.0")
# A Linux distribution's Blender uses the system Python, which may lack pip and ensurepip.
PIP_WHEEL = "pip==25.3"

# The builds from blender.org have Python 3.11 up to Blender 5.0, and 3.13 after it.
PYTHON_VERSIONS = ("3.11", "3.13")
LINUX_PYTHON_VERSIONS = ("3.11", "3.12", "3.13", "3.14")

# Blender's name for each system, and the wheel tags that it can load.
PLATFORMS = {
    "linux-x64": ["manylinux_2_28_x86_64", "manylinux_2_26_x86_64", "manylinux2014_x86_64"],
    "windows-x64": ["win_amd64"],
    "windows-arm64": ["win_arm64"],
    "macos-arm64": ["macosx_11_0_arm64"],
    "macos-x64": ["macosx_11_0_x86_64"],
}

_MANIFEST_NAME = "blender_manifest.toml"
_PARALLEL_DOWNLOADS = 4


def _run_pip(arguments: list[str]) -> None:
    process = subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-deps"], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"pip could not get the extension's wheels:\n{process.stderr}")


def _generate_download_arguments(directory: Path) -> Iterator[list[str]]:
    """Yield pip's arguments for each platform and Python version, each with its own subdirectory of `directory`."""
    for platform, tags in PLATFORMS.items():
        is_linux = platform.startswith("linux")
        for python_version in LINUX_PYTHON_VERSIONS if is_linux else PYTHON_VERSIONS:
            options = [f"--python-version={python_version}", *(f"--platform={tag}" for tag in tags)]
            destination = directory / f"{platform}-{python_version}"
            yield ["download", "--only-binary=:all:", f"--dest={destination}", *options, *WHEELS]


def _get_bundled_filename(wheel: Path) -> str:
    """Return the filename of `wheel`, with a build tag added if it is for a Python later than 3.11.

    Blender 4.2.0 ignores a wheel's Python tag, and installs the filename that sorts last. A build tag sorts first.
    """
    distribution, version, python_tag, other_tags = wheel.name.split("-", 3)
    if python_tag in ("py3", "cp311"):
        return wheel.name
    return f"{distribution}-{version}-0-{python_tag}-{other_tags}"


def _collect_wheels(directory: Path) -> dict[str, Path]:
    """Download or build every wheel in `directory`, and map its name in the zip to its path."""
    commands = [
        ["wheel", f"--wheel-dir={directory / 'backend_wheel'}", str(ROOT)],
        ["download", "--only-binary=:all:", f"--dest={directory / 'pip_wheel'}", PIP_WHEEL],
        *_generate_download_arguments(directory / "wheels"),
    ]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(_run_pip, commands))
    wheels = directory.rglob("*.whl")
    return {f"{wheel.relative_to(directory).parts[0]}/{_get_bundled_filename(wheel)}": wheel for wheel in wheels}


def _collect_sources() -> dict[str, Path]:
    """Map the name of each source file in the zip to its path."""
    sources = {"LICENSE": ROOT / "LICENSE"}
    for path in (*ADDON_DIRECTORY.rglob("*.py"), *ADDON_DIRECTORY.rglob("*.glsl")):
        sources[path.relative_to(ADDON_DIRECTORY).as_posix()] = path
    # The core is a subpackage, because Blender would keep an old wheel of the same version, and share it.
    for path in (*CORE_DIRECTORY.rglob("*.py"), *CORE_DIRECTORY.rglob("*.json")):
        sources[path.relative_to(CORE_DIRECTORY.parent).as_posix()] = path
    return sources


def _create_manifest(wheel_names: list[str]) -> str:
    """Return the manifest's text, with the keys that depend on the build."""
    generated_values = {
        "version": __version__,
        "platforms": list(PLATFORMS),
        "wheels": [f"./{name}" for name in wheel_names],
    }
    generated_text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in generated_values.items())
    return generated_text + (ADDON_DIRECTORY / _MANIFEST_NAME).read_text("utf-8")


def build_zip(output_directory: Path) -> Path:
    """Write the zip into `output_directory`, and return its path."""
    zip_path = output_directory / f"splatward-{__version__}.zip"
    with tempfile.TemporaryDirectory() as wheel_directory, open_atomic(zip_path) as stream:
        wheels = _collect_wheels(Path(wheel_directory))
        extension_wheels = sorted(name for name in wheels if name.startswith("wheels/"))
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(_MANIFEST_NAME, _create_manifest(extension_wheels))
            for name, path in sorted(_collect_sources().items()):
                archive.write(path, name)
            for name, path in sorted(wheels.items()):
                archive.write(path, name, zipfile.ZIP_STORED)
    return zip_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist", help="the directory to write the zip in")
    arguments = parser.parse_args()
    print(f"Built {build_zip(arguments.output)}")


if __name__ == "__main__":
    main()
