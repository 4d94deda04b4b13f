"""The longest time for which each of the add-on's operators blocks Blender's main thread. Needs Linux or macOS.

The scene consists of copies of a real one. `operator_blocks` runs in bpy, and describes the method.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from .timing import REPOSITORY_ROOT, create_blender_command, isolate_user_directories, write_tiled_scene


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="a file of splats, which is tiled or subsampled to --count")
    parser.add_argument("--bpy-python", required=True, help="a Python that has bpy")
    parser.add_argument("--zip", type=Path, required=True, help="the built add-on")
    parser.add_argument("--count", type=int, default=1_000_000, help="the number of Gaussians")
    parser.add_argument("--only", nargs="+", default=[], help="measure only these operators")
    parser.add_argument("--profile", action="store_true", help="print where each block over 0.1 s spends its time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        isolate_user_directories(Path(directory))
        scene_path = Path(directory, "scene.ply")
        write_tiled_scene(arguments.scene, arguments.count, scene_path)
        setup = "from benchmarks.operator_blocks import measure_operators"
        statement = f"measure_operators(scene_path, {sys.executable!r}, {arguments.only!r}, {arguments.profile})"
        command = create_blender_command(arguments.bpy_python, arguments.zip, scene_path, statement, setup)
        subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)


if __name__ == "__main__":
    main()
