"""PSNR of Blender's renders against the backend's, over the asset's pixels. It runs in the environment with bpy.

.venv-blender/bin/python -m benchmarks.blender_render ADDON_ZIP SCENE... [--engines CYCLES] [--output DIRECTORY]
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROFILE_DIRECTORY = tempfile.TemporaryDirectory(prefix="splatward-profile-")
os.environ["BLENDER_USER_RESOURCES"] = PROFILE_DIRECTORY.name  # bpy reads it on import

import bpy  # noqa: E402
import numpy as np  # noqa: E402

SPLATWARD_PATH = Path(__file__).parents[1] / ".venv" / ("Scripts" if sys.platform == "win32" else "bin") / "splatward"
TURNTABLE_FRAME = 100  # of 250
MIN_ASSET_ALPHA = 0.5


def read_rgba(path):
    image = bpy.data.images.load(str(path))
    return np.array(image.pixels).reshape(image.size[1], image.size[0], 4)


def render_reference(addon, directory):
    """Return the backend's image [H, W, 3] of the active asset over black, from the scene's camera."""
    context = bpy.context
    file_to_world = addon.data.asset.get_file_to_world(context.active_object)
    camera = addon.data.cameras.from_camera_object(context, context.scene.camera, file_to_world)
    addon.core.write_cameras([camera], directory / "cameras.json")
    with tempfile.TemporaryDirectory() as temporary_directory:
        scene_path = Path(temporary_directory, "scene.ply")
        bpy.ops.splatward.export_splats(filepath=str(scene_path))
        command = [SPLATWARD_PATH, "render", scene_path, "--cameras", "cameras.json", "-o", "backend"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return read_rgba(next((directory / "backend").glob("*.png")))[..., :3]


def measure_scene(addon, scene_path, arguments):
    """Print the PSNR and the CPU time of Render Image, and of each engine after Render as Splats."""
    directory = arguments.output.absolute() / scene_path.stem
    directory.mkdir(parents=True, exist_ok=True)
    bpy.ops.wm.read_homefile(use_empty=True)
    bpy.ops.splatward.import_splats(filepath=str(scene_path))
    scene = bpy.context.scene
    scene.render.resolution_x = scene.render.resolution_y = arguments.resolution
    bpy.ops.splatward.add_turntable()
    scene.frame_set(TURNTABLE_FRAME)
    expected = render_reference(addon, directory)
    scene.render.film_transparent = True
    scene.render.filepath = str(directory / "transparent.png")
    bpy.ops.splatward.render_image()
    asset_mask = read_rgba(scene.render.filepath)[..., 3] > MIN_ASSET_ALPHA
    scene.render.film_transparent = False

    def measure(name, render):
        scene.render.filepath = str(directory / f"{name}.png")
        start_time = time.process_time()
        render()
        seconds = time.process_time() - start_time
        squared_errors = np.square(read_rgba(scene.render.filepath)[..., :3] - expected)[asset_mask]
        print(f"| {scene_path.name} | {name} | {-10 * np.log10(squared_errors.mean()):.1f} dB | {seconds:.1f} s |")

    measure("still", bpy.ops.splatward.render_image)
    bpy.ops.splatward.make_native()
    scene.cycles.samples = scene.eevee.taa_render_samples = arguments.samples
    scene.cycles.use_denoising = arguments.denoise
    for engine in arguments.engines:
        scene.render.engine = engine
        measure(engine, lambda: bpy.ops.render.render(write_still=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("addon_zip", type=Path)
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--engines", nargs="*", default=["CYCLES"])
    parser.add_argument("--resolution", type=int, default=384)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--denoise", action="store_true")
    parser.add_argument("--output", type=Path, default=Path(PROFILE_DIRECTORY.name), help="keep the images here")
    arguments = parser.parse_args()
    zip_path = str(arguments.addon_zip.absolute())
    bpy.ops.extensions.package_install_files(filepath=zip_path, repo="user_default", enable_on_install=True)
    addon = importlib.import_module("bl_ext.user_default.splatward")
    for scene_path in arguments.scenes:
        measure_scene(addon, scene_path.absolute(), arguments)
    PROFILE_DIRECTORY.cleanup()
    sys.stdout.flush()
    os._exit(0)  # bpy 4.5 hangs at exit once an extension has been installed.


if __name__ == "__main__":
    main()
