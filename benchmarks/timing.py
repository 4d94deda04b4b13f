"""Measuring a process's time and memory, and generating scenes of any size to run it on. Needs Linux or macOS."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatward_core import POSITION_COLUMNS, Splats, read_splats, write_splats

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
IMPORT_SCENE = "bpy.ops.splatward.import_splats(filepath=scene_path)"

SECONDS_PREFIX = "seconds "
_CPU_SECONDS_PREFIX = "CPU seconds "
_PYTHON_SCRIPT = """
import sys
import time

import splatward

scene_path = sys.argv[1]
{setup}
start_time = time.perf_counter()
{statement}
print({prefix!r} + str(time.perf_counter() - start_time))
"""
_BLENDER_SCRIPT = """
import os
import sys
import time

import bpy

scene_path = sys.argv[1]
bpy.ops.extensions.package_install_files(filepath=sys.argv[2], repo="user_default", enable_on_install=True)
{setup}
start_time = time.perf_counter()
start_cpu_time = time.process_time()
{statement}
print({prefix!r} + str(time.perf_counter() - start_time))
print({cpu_prefix!r} + str(time.process_time() - start_cpu_time), flush=True)
os._exit(0)
"""
MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_COPY_SPACING = 1.1  # in bounding boxes
_COLOR_JITTER = 0.01  # without it, the copies would compress to almost nothing
_EXTENT_SAMPLE_SIZE = 2000

Command = Sequence[str | Path]


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: int
    cpu_seconds: float  # of all threads, in user and system mode


def format_measurement(measurement: Measurement | None) -> str:
    """Format a result of `measure_process` as a table cell."""
    if measurement is None:
        return "failed"
    decimal_count = 2 if measurement.seconds < 10 else 0
    return f"{measurement.seconds:.{decimal_count}f} s, {measurement.peak_megabytes:,} MB"


def create_python_command(scene_path: Path, statement: str, setup: str = "") -> Command:
    """Return a command that runs `setup` and then times `statement`. Both can use `splatward` and `scene_path`."""
    script = _PYTHON_SCRIPT.format(setup=setup, statement=statement, prefix=SECONDS_PREFIX)
    return [sys.executable, "-c", script, scene_path]


def create_blender_command(
    bpy_python: str, zip_path: Path, scene_path: Path, statement: str, setup: str = ""
) -> Command:
    """Return a command like that of `create_python_command`, for code that uses `bpy` with the add-on installed."""
    script = _BLENDER_SCRIPT.format(
        setup=setup, statement=statement, prefix=SECONDS_PREFIX, cpu_prefix=_CPU_SECONDS_PREFIX
    )
    return [bpy_python, "-c", script, scene_path, zip_path.absolute()]


def isolate_user_directories(directory: Path) -> None:
    """Make child processes keep Splatward's and Blender's user data in `directory`."""
    os.environ["SPLATWARD_HOME"] = str(directory / "home")
    os.environ["BLENDER_USER_RESOURCES"] = str(directory / "profile")


def measure_process(command: Command, working_directory: Path) -> Measurement | None:
    """Run `command`, and return None if it fails. Each time is the first that it prints, or else the process's."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, cwd=working_directory, stdout=subprocess.PIPE, text=True)
    with process.stdout as stdout:
        lines = stdout.read().splitlines()
    _, wait_status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start_time
    if wait_status:
        return None

    def find_seconds(prefix: str, default: float) -> float:
        return next((float(line.removeprefix(prefix)) for line in lines if line.startswith(prefix)), default)

    return Measurement(
        seconds=find_seconds(SECONDS_PREFIX, wall_seconds),
        peak_megabytes=(usage.ru_maxrss * MAX_RSS_UNIT_BYTES) >> 20,
        cpu_seconds=find_seconds(_CPU_SECONDS_PREFIX, usage.ru_utime + usage.ru_stime),
    )


def tile_scene(splats: Splats, gaussian_count: int) -> Splats:
    """Return `gaussian_count` Gaussians, drawn at random from copies of `splats` on a grid in the XZ plane."""
    rng = np.random.default_rng(0)
    copy_count = math.ceil(gaussian_count / len(splats))
    indices = rng.permutation(copy_count * len(splats))[:gaussian_count]
    grid_cells = np.stack(np.divmod(indices // len(splats), math.isqrt(copy_count)), axis=1)  # [N, 2]
    grid_positions = grid_cells @ np.eye(3)[[0, 2]]  # [N, 3]
    extent = np.ptp(splats.positions[:: max(1, len(splats) // _EXTENT_SAMPLE_SIZE)], axis=0)
    tiled = splats.take(indices % len(splats))
    names = [*POSITION_COLUMNS, *(name for name in tiled.column_names if name.startswith("f_"))]
    for row_slice, block in tiled.iterate_blocks():
        offsets = _COLOR_JITTER * rng.standard_normal((len(block), len(names)), "f4")
        offsets[:, :3] = grid_positions[row_slice] * extent * _COPY_SPACING
        tiled.rows[row_slice] = block.with_columns(names, block.get_columns(names) + offsets).rows
    return tiled


def write_tiled_scene(source_path: Path, gaussian_count: int, output_path: Path) -> None:
    write_splats(tile_scene(read_splats(source_path), gaussian_count), output_path)
