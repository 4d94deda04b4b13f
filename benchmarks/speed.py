"""Time and peak memory of each feature through each interface, at several scene sizes.

The terminal's times are those of whole commands. Python's are those of a call in a process that has loaded the models,
and Blender's those of an operator with the backend running. Memory is the peak of that process, so for Blender it
excludes the backend. With `--baseline`, each command that 0.1.0 has also runs in that checkout.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .checkouts import get_import_path
from .tables import print_header, print_row
from .timing import (
    IMPORT_SCENE,
    REPOSITORY_ROOT,
    Command,
    create_blender_command,
    create_python_command,
    format_measurement,
    isolate_user_directories,
    measure_process,
    write_tiled_scene,
)

INTERFACES = ("terminal", "Python", "Blender")
PROTECT_SETTINGS = {"resolution": 256, "steps": 10}
EDIT_SETTINGS = {
    "prompt": "paint it",
    "resolution": 64,
    "views": 4,
    "gt_iterations": 2,
    "view_iterations": 1,
    "update_steps": 10,
}
EVALUATE_SETTINGS = {"resolution": 128}
PAINT_OVER_INPUTS = {"gt_image": "gt.png", "cameras": "camera.json"}
RESTYLE_INPUTS = {"gt_image": "restyle.png", "cameras": "camera.json"}
CLEAN_SETTINGS = {"floaters": True, "exposure": 0.5}
TURNTABLE_FRAME_COUNT = 24
PART_COLOR = [0.9, 0.1, 0.1]
# Selections use another model in 0.1.0, so `selection` compares them.
BASELINE_FEATURE_NAMES = (
    *("import, or `info`", "export a PLY", "convert to SOG", "render a view"),
    *("recolour", "protect", "paint-over", "edit", "evaluate"),
)
PART_GAUSSIAN_FRACTION = 0.01  # those nearest to the clicked surface are recolored and deleted

# These fragments of code run in child processes.
PYTHON_WARM_UP = "splatward.protect('small.ply', 'warm.ply', resolution=32, steps=1)"
BLENDER_WARM_UP = f"""
bpy.ops.splatward.import_splats(filepath="small.ply")
bpy.ops.splatward.protect_asset(resolution=32, steps=1)
{IMPORT_SCENE}
"""
DRAW_FRAME = "offscreen.draw_viewport(addon, camera, (960, 540))"
PREVIEW_SETUP = f"""
import offscreen

{IMPORT_SCENE}
addon = sys.modules["bl_ext.user_default.splatward"]
camera = offscreen.add_camera_for(addon, bpy.context.active_object)
{DRAW_FRAME}
camera.rotation_euler.z += 0.01
"""
PAINT_OVER_SETUP = f"""
{BLENDER_WARM_UP}
bpy.ops.splatward.import_cameras(filepath="camera.json")
bpy.context.scene.camera = bpy.context.active_object.splatward.cameras[0].camera
bpy.context.scene.render.resolution_x = 512
bpy.context.scene.render.resolution_y = 512
bpy.ops.splatward.set_gt_view()
"""
MESH_STORAGE = "sys.modules['bl_ext.user_default.splatward'].data.mesh_storage"
PART_SETUP = f"""
import numpy

{BLENDER_WARM_UP}
{MESH_STORAGE}.write_selection(bpy.context.active_object.data, numpy.load("part.npy"))
"""
CLEAN_IN_BLENDER = f"""
{IMPORT_SCENE}
bpy.ops.splatward.select_floaters()
if {MESH_STORAGE}.read_selection(bpy.context.active_object.data).any():
    bpy.ops.splatward.delete_selected()
bpy.ops.splatward.apply_colour(exposure={CLEAN_SETTINGS["exposure"]})
bpy.ops.splatward.export_splats(filepath="out.ply")
"""
DELIVER_SETUP = f"""
{BLENDER_WARM_UP}
bpy.ops.splatward.import_splats(filepath="protected.ply")
"""
EVALUATE_SETUP = f"""
{BLENDER_WARM_UP}
original = bpy.context.active_object.name
bpy.ops.splatward.import_splats(filepath="protected.ply")
"""


class Feature(NamedTuple):
    """A table row. Its commands are in the order of `INTERFACES`, with None where an interface is not measured."""

    name: str
    commands: list[Command | None]


def write_inputs(source_path: Path, gaussian_count: int, directory: Path) -> None:
    """Write the scene and the features' other inputs to `directory`."""
    # These load torch, which must stay out of the parent process's memory.
    import numpy as np
    from tests.helpers import tiny_editor

    from splatward.cli.demo import create_vase
    from splatward.editing.depth import find_surface_gaussians
    from splatward.ops.image import to_pil_image
    from splatward.planning.planner import create_plan
    from splatward.rendering import Gaussians, compute_blend_weights
    from splatward_core import read_splats, write_cameras, write_splats

    from .known_edits import apply_gradient_map, find_innermost_pixel, paint_test_pattern

    write_tiled_scene(source_path, gaussian_count, directory / "scene.ply")
    write_splats(create_vase(500), directory / "small.ply")
    tiny_editor.create_pipeline().save_pretrained(directory / "editor")
    splats = read_splats(directory / "scene.ply")
    camera = create_plan(splats).rig.held_out[2]
    write_cameras([camera], directory / "camera.json")
    gaussians = Gaussians.from_splats(splats)
    view = compute_blend_weights(gaussians, camera)
    image = view.render_image()
    paint_test_pattern(image, camera.width // 2, camera.height // 2).save(directory / "gt.png")
    to_pil_image(apply_gradient_map(image.clamp(0, 1)) * view.alpha).save(directory / "restyle.png")
    x, y = find_innermost_pixel(view.alpha[..., 0] > view.alpha.max() / 2)
    (directory / "click.json").write_text(json.dumps([x, y]))
    center = gaussians.means[view.gaussian_ids[find_surface_gaussians(view)[y, x]]].numpy()
    distances = np.linalg.norm(splats.positions - center, axis=1)
    np.save(directory / "part.npy", distances < np.nanquantile(distances, PART_GAUSSIAN_FRACTION))


def format_flags(settings: dict[str, object]) -> list[str]:
    """Return the terminal's flags for the keyword arguments `settings`."""
    flags = []
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        flags.append(flag if value is True else f"{flag}={text}")
    return flags


def list_features(directory: Path, bpy_python: str | None, zip_path: Path | None) -> list[Feature]:
    """Return the features in order. "evaluate" and "deliver" read the output of "protect", and "trace" of "deliver"."""
    scene_path = directory / "scene.ply"
    edit_settings = EDIT_SETTINGS | {"editor": str(directory / "editor")}
    create_api_command = partial(create_python_command, scene_path)

    click = json.loads((directory / "click.json").read_text())

    def create_cli_command(subcommand: str, *arguments: str, **settings: object) -> Command:
        return ["splatward", subcommand, scene_path, *arguments, *format_flags(settings)]

    def create_job_commands(
        name: str, output: str, bpy_command: Command | None, source: str = "scene.ply", **settings: object
    ) -> list[Command | None]:
        """Return the commands of a feature that takes the same arguments in the terminal and in Python."""
        return [
            ["splatward", name, source, "-o", output, *format_flags(settings)],
            create_api_command(f"splatward.{name}({source!r}, {output!r}, **{settings})", PYTHON_WARM_UP),
            bpy_command,
        ]

    def create_bpy_command(statement: str, setup: str = "") -> Command | None:
        if bpy_python is None:
            return None
        return create_blender_command(bpy_python, zip_path, scene_path, statement, setup)

    commands_by_name = {
        "import, or `info`": [
            create_cli_command("info"),
            create_api_command("splatward.read_splats(scene_path)"),
            create_bpy_command(IMPORT_SCENE),
        ],
        "preview": [None, None, create_bpy_command(DRAW_FRAME, PREVIEW_SETUP)],
        "export a PLY": [
            create_cli_command("convert", "out.ply"),
            create_api_command(
                "splatward.write_splats(splats, 'out.ply')", "splats = splatward.read_splats(scene_path)"
            ),
            create_bpy_command("bpy.ops.splatward.export_splats(filepath='out.ply')", IMPORT_SCENE),
        ],
        "convert to SOG": [
            create_cli_command("convert", "out.sog"),
            create_api_command("splatward.convert(scene_path, 'out.sog')"),
            create_bpy_command(f"{IMPORT_SCENE}\nbpy.ops.splatward.export_splats(filepath='out.sog')"),
        ],
        "render a view": [
            create_cli_command("render", "-o", "views", cameras="camera.json"),
            create_api_command(
                "splatward.render(scene_path, 'views', cameras='camera.json')",
                "splatward.render('small.ply', 'warm', turntable=2, resolution=32)",
            ),
            None,
        ],
        "turntable": create_job_commands("render", "frames", None, turntable=TURNTABLE_FRAME_COUNT),
        "clean": create_job_commands("clean", "out.ply", create_bpy_command(CLEAN_IN_BLENDER), **CLEAN_SETTINGS),
        "select": create_job_commands(
            "select",
            "mask.npy",
            create_bpy_command(f"bpy.ops.splatward.select_part(click={click})", PAINT_OVER_SETUP),
            cameras="camera.json",
            click=click,
        ),
        "recolour": create_job_commands(
            "recolour",
            "out.ply",
            create_bpy_command(f"bpy.ops.splatward.recolour_part(colour={PART_COLOR})", PART_SETUP),
            mask="part.npy",
            colour=PART_COLOR,
        ),
        "delete and fill": create_job_commands(
            "delete",
            "out.ply",
            create_bpy_command("bpy.ops.splatward.delete_part(fill=True)", PART_SETUP),
            mask="part.npy",
            fill=True,
        ),
        "protect": create_job_commands(
            "protect",
            "protected.ply",
            create_bpy_command(f"bpy.ops.splatward.protect_asset(**{PROTECT_SETTINGS})", BLENDER_WARM_UP),
            **PROTECT_SETTINGS,
        ),
        "paint-over": create_job_commands(
            "edit",
            "out.ply",
            create_bpy_command("bpy.ops.splatward.edit_asset(gt_image='gt.png')", PAINT_OVER_SETUP),
            **PAINT_OVER_INPUTS,
        ),
        "restyle": create_job_commands(
            "edit",
            "out.ply",
            create_bpy_command("bpy.ops.splatward.edit_asset(gt_image='restyle.png')", PAINT_OVER_SETUP),
            **RESTYLE_INPUTS,
        ),
        "edit": create_job_commands(
            "edit",
            "out.ply",
            create_bpy_command(f"bpy.ops.splatward.edit_asset(**{edit_settings})", BLENDER_WARM_UP),
            **edit_settings,
        ),
        "evaluate": [
            create_cli_command("evaluate", "protected.ply", "-o", "report", **EVALUATE_SETTINGS),
            create_api_command(
                f"splatward.evaluate(scene_path, 'protected.ply', 'report', **{EVALUATE_SETTINGS})", PYTHON_WARM_UP
            ),
            create_bpy_command(
                f"bpy.ops.splatward.check_protection(original=original, directory='report', **{EVALUATE_SETTINGS})",
                EVALUATE_SETUP,
            ),
        ],
        "deliver": create_job_commands(
            "deliver",
            "sold.ply",
            create_bpy_command(
                "bpy.ops.splatward.export_delivery(filepath='sold.ply', recipient='Ann', anyway=True)", DELIVER_SETUP
            ),
            "protected.ply",
            recipient="Ann",
            anyway=True,
        ),
        "trace": create_job_commands(
            "trace",
            "evidence.html",
            create_bpy_command("bpy.ops.splatward.trace_file(filepath='sold.ply', output_directory='trace')"),
            "sold.ply",
        ),
    }
    return [Feature(name, commands) for name, commands in commands_by_name.items()]


def prepend_search_path(variable_name: str, directory: Path) -> None:
    """Put `directory` first in the environment variable `variable_name`, for child processes."""
    entries = [str(directory), os.environ.get(variable_name)]
    os.environ[variable_name] = os.pathsep.join(filter(None, entries))


def benchmark_features(gaussian_count: int, directory: Path, arguments: argparse.Namespace) -> None:
    """Print one row for each selected feature, on a scene of `gaussian_count` Gaussians."""
    # This runs in another process, since a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_inputs, arguments.scene, gaussian_count, directory).result()
    baseline_directory = directory / "baseline"  # for its outputs
    shutil.rmtree(baseline_directory, ignore_errors=True)
    baseline_directory.mkdir()
    for name in ("gt.png", "camera.json", "part.npy", "scene.ply"):
        (baseline_directory / name).symlink_to(directory / name)
    for feature in list_features(directory, arguments.bpy_python, arguments.zip):
        if not any(text in feature.name for text in arguments.only):
            continue
        cells = [
            format_measurement(measure_process(command, directory))
            if command and interface in arguments.through
            else ""
            for interface, command in zip(INTERFACES, feature.commands, strict=True)
        ]
        baseline_cell = ""
        if arguments.baseline and feature.name in BASELINE_FEATURE_NAMES:
            command = [
                "env",
                f"PYTHONPATH={get_import_path(arguments.baseline)}",
                sys.executable,
                "-m",
                *feature.commands[0],
            ]
            baseline_cell = format_measurement(measure_process(command, baseline_directory))
        print_row(f"{gaussian_count:,}", feature.name, baseline_cell, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument(
        "--counts", type=int, nargs="+", default=[30_000, 500_000, 5_000_000], help="numbers of Gaussians"
    )
    parser.add_argument("--baseline", type=Path, help="the root of a checkout of 0.1.0")
    parser.add_argument("--bpy-python", help="a Python interpreter that has bpy")
    parser.add_argument("--zip", type=Path, help="the extension's zip file for that interpreter")
    parser.add_argument("--only", nargs="+", default=[""], help="run only features whose names contain one of these")
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES, help="the interfaces to run")
    arguments = parser.parse_args()
    if arguments.bpy_python and not arguments.zip:
        parser.error("--bpy-python requires --zip")
    prepend_search_path("PATH", Path(sys.executable).parent)  # for the `splatward` executable
    # `PREVIEW_SETUP` imports a helper of the Blender tests, which needs the import paths that pytest gives it.
    prepend_search_path("PYTHONPATH", REPOSITORY_ROOT / "tests")
    prepend_search_path("PYTHONPATH", REPOSITORY_ROOT / "tests" / "blender")
    with tempfile.TemporaryDirectory() as temporary_directory:
        isolate_user_directories(Path(temporary_directory))
        print_header("Gaussians", "feature", "baseline's terminal", *INTERFACES)
        try:
            for gaussian_count in arguments.counts:
                benchmark_features(gaussian_count, Path(temporary_directory), arguments)
                subprocess.run(["splatward", "forget", "--all"], capture_output=True)
        finally:
            subprocess.run(["splatward", "serve", "--stop"], capture_output=True)


if __name__ == "__main__":
    main()
