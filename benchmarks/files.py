"""Time and memory of `convert` beside splat-transform's, and of import and export beside Blender's own importer.

Each scene consists of copies of a real one, tiled up to the requested size. The programs take turns, and each figure is
the median of its runs. Needs Linux or macOS.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .tables import print_header, print_row
from .timing import (
    IMPORT_SCENE,
    SECONDS_PREFIX,
    Command,
    Measurement,
    create_blender_command,
    isolate_user_directories,
    measure_process,
    write_tiled_scene,
)

SCENE_NAME = "scene.ply"
NATIVE_IMPORT_SCENE = "bpy.ops.wm.ply_import(filepath=scene_path)"
# This runs an operator as its button does, and prints the longest time between two turns of Blender's event loop.
LONGEST_STEP_SCRIPT = """
addon = sys.modules["bl_ext.user_default.splatward"]
addon.operators.base.Operator.is_blocking = False
times = [time.{clock}()]
{statement}
times.append(time.{clock}())
while addon.runtime.scheduler.run_pending() is not None:
    times.append(time.{clock}())
times.append(time.{clock}())
assert not addon.runtime.state.runtime_state.error_message
print({prefix!r} + str(max(end - start for start, end in zip(times, times[1:]))))
"""


class Conversion(NamedTuple):
    input_format: str
    output_format: str
    is_compared: bool = True

    @property
    def name(self) -> str:
        return f"{self.input_format} to {self.output_format}"


CONVERSIONS = (
    Conversion("ply", "ply"),
    Conversion("ply", "compressed.ply"),
    Conversion("compressed.ply", "ply"),
    Conversion("ply", "sog", is_compared=False),  # splat-transform clusters the SH on a GPU
    Conversion("sog", "ply"),
    Conversion("ply", "spz"),
    Conversion("spz", "ply"),
    Conversion("ply", "splat"),
    Conversion("splat", "ply"),
    Conversion("ply", "glb"),
    Conversion("glb", "ply"),
)


def measure_in_turns(commands: Sequence[Command], directory: Path, run_count: int) -> list[Measurement]:
    """Run each of `commands` `run_count` times, and return the medians. A last argument `out-*` is deleted first."""
    runs: list[list[Measurement]] = [[] for _ in commands]
    for _ in range(run_count):
        for command, measurements in zip(commands, runs, strict=True):
            if str(command[-1]).startswith("out-"):
                (directory / command[-1]).unlink(missing_ok=True)
            measurement = measure_process(command, directory)
            if measurement is None:
                sys.exit(f"The command {command} failed.")
            measurements.append(measurement)
    return [Measurement(*map(statistics.median_low, zip(*measurements, strict=True))) for measurements in runs]


def format_cell(measurement: Measurement) -> str:
    return f"{measurement.seconds:.2f} s ({measurement.cpu_seconds:.2f} s), {measurement.peak_megabytes:,} MB"


def iterate_scenes(directory: Path, arguments: argparse.Namespace) -> Iterator[str]:
    """Write the scene at each size in turn, and yield its formatted number of Gaussians."""
    for gaussian_count in arguments.counts:
        # This runs in another process, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_tiled_scene, arguments.scene, gaussian_count, directory / SCENE_NAME).result()
        yield f"{gaussian_count:,}"


def benchmark_conversions(directory: Path, arguments: argparse.Namespace) -> None:
    """Print one row for each conversion. Both programs read the same file, which Splatward wrote."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    splatward_command = [sys.executable, "-m", "splatward"]
    measure_process([*splatward_command, "--version"], directory)
    print_header("Gaussians", "Conversion", "Splatward", "splat-transform", "Speed-up", "Output, MB")
    for count_cell in iterate_scenes(directory, arguments):
        speedups = []
        for conversion in (conversion for conversion in CONVERSIONS if arguments.only in conversion.name):
            input_name = SCENE_NAME if conversion.input_format == "ply" else f"out-0.{conversion.input_format}"
            programs = [[*splatward_command, "convert"]]
            if arguments.splat_transform and conversion.is_compared:
                programs.append([arguments.splat_transform, "-q"])
            output_names = [f"out-{index}.{conversion.output_format}" for index in range(len(programs))]
            commands = [[*program, input_name, name] for program, name in zip(programs, output_names, strict=True)]
            ours, *peers = measure_in_turns(commands, directory, arguments.runs if conversion.is_compared else 1)
            comparison_cells = ["", ""]
            for peer in peers:
                speedup = peer.seconds / ours.seconds
                comparison_cells = [format_cell(peer), f"{speedup:.1f}"]
                if "glb" not in conversion.name:
                    speedups.append(speedup)
            sizes = "; ".join(f"{(directory / name).stat().st_size / 1e6:.1f}" for name in output_names)
            print_row(count_cell, conversion.name, format_cell(ours), *comparison_cells, sizes)
        if speedups:
            print_row(
                count_cell, "geometric mean, without glb", "", "", f"{statistics.geometric_mean(speedups):.1f}", ""
            )


def benchmark_blender(directory: Path, arguments: argparse.Namespace) -> None:
    """Print the two importers' times, and the longest time for which import and export block the interface."""

    def create_command(statement: str, setup: str = "") -> Command:
        return create_blender_command(arguments.bpy_python, arguments.zip, directory / SCENE_NAME, statement, setup)

    def measure_longest_step(statement: str, setup: str = "") -> str:
        script = LONGEST_STEP_SCRIPT.format(statement=statement, clock=arguments.step_clock, prefix=SECONDS_PREFIX)
        return f"{measure_in_turns([create_command(script, setup)], directory, 1)[0].seconds:.2f} s"

    print_header("Gaussians", "In Blender", "Splatward", "Blender's own", "Speed-up")
    for count_cell in iterate_scenes(directory, arguments):
        commands = [create_command(IMPORT_SCENE), create_command(NATIVE_IMPORT_SCENE)]
        ours, peer = measure_in_turns(commands, directory, arguments.runs)
        print_row(count_cell, "import", format_cell(ours), format_cell(peer), f"{peer.seconds / ours.seconds:.1f}")
        print_row(count_cell, "longest step of an import", measure_longest_step(IMPORT_SCENE), "", "")
        for extension in arguments.formats:
            statement = f"bpy.ops.splatward.export_splats(filepath={str(directory / f'out.{extension}')!r})"
            longest_step = measure_longest_step(statement, IMPORT_SCENE)
            print_row(count_cell, f"longest step of an export to {extension}", longest_step, "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(required=True)
    convert_parser = tables.add_parser("convert", help="time whole `convert` commands")
    convert_parser.add_argument("--splat-transform", help="the path of the splat-transform executable")
    convert_parser.add_argument("--only", default="", help="run only the rows whose names contain this text")
    convert_parser.set_defaults(benchmark=benchmark_conversions)
    blender_parser = tables.add_parser("blender", help="time Blender's operators")
    blender_parser.add_argument("--bpy-python", required=True, help="a Python interpreter that has bpy 5.3")
    blender_parser.add_argument("--zip", type=Path, required=True, help="the extension's zip file")
    blender_parser.add_argument("--formats", nargs="*", default=["ply", "sog", "glb"], help="the formats to export")
    blender_parser.add_argument(
        "--step-clock",
        choices=["perf_counter", "process_time"],
        default="perf_counter",
        help="the clock for the longest steps; on a busy machine, process_time gives an upper bound",
    )
    blender_parser.set_defaults(benchmark=benchmark_blender)
    for table_parser in (convert_parser, blender_parser):
        table_parser.add_argument("scene", type=Path)
        table_parser.add_argument("--counts", type=int, nargs="+", default=[1_000_000], help="numbers of Gaussians")
        table_parser.add_argument("--runs", type=int, default=3, help="the number of runs of each program")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        isolate_user_directories(Path(temporary_directory))
        arguments.benchmark(Path(temporary_directory), arguments)


if __name__ == "__main__":
    main()
