"""The time and accuracy of `splatward edit` on a disc and text that are painted onto one view at 512 px."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from splatward.editing.depth import compute_median_depths, unproject
from splatward.jobs.common.image_output import create_labeled_row
from splatward.ops.metrics import compute_psnr
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward_core import create_automatic_rig, read_splats, write_cameras

from .known_edits import find_innermost_pixel, paint_test_pattern
from .tables import print_header, print_row

OPAQUE_ALPHA = 0.9
COVERED_ALPHA = 0.5
ORBIT_DEGREES = {"result": 0, "30° left": -30, "30° right": 30, "behind": 180}


def benchmark_scene(scene_path: Path, output_directory: Path) -> None:
    """Paint over one view of the scene, print the result's row, and save its views in `output_directory`."""
    splats = read_splats(scene_path)
    original = Gaussians.from_splats(splats)
    camera = create_automatic_rig(splats).held_out[1]
    view = compute_blend_weights(original, camera)
    original_image = view.render_image()
    x, y = find_innermost_pixel(view.alpha[..., 0] > OPAQUE_ALPHA)
    write_cameras([camera], output_directory / "camera.json")
    painted_image = paint_test_pattern(original_image, x, y)
    painted_image.save(output_directory / "gt.png")

    command = [sys.executable, "-m", "splatward", "edit", scene_path.absolute(), "-o", "out.ply"]
    command += ["--cameras", "camera.json", "--gt-image", "gt.png"]
    start_time = time.perf_counter()
    subprocess.run(command, cwd=output_directory, check=True, capture_output=True)
    seconds = time.perf_counter() - start_time
    edited = Gaussians.from_splats(read_splats(output_directory / "out.ply"))

    pivot = unproject(camera, torch.tensor([[x, y]]), compute_median_depths(view)[y, x][None])[0].numpy()
    cameras = {label: camera.with_orbit(pivot, degrees) for label, degrees in ORBIT_DEGREES.items()}
    renders = {label: render(edited, orbit_camera)[0].clamp(0, 1) for label, orbit_camera in cameras.items()}
    target = torch.from_numpy(np.array(painted_image)) / 255
    painted_mask = (target - original_image.clamp(0, 1)).abs().amax(2) > 1 / 255
    unpainted_mask = (view.alpha[..., 0] > COVERED_ALPHA) & ~painted_mask
    front_error = renders["result"] - target
    original_back_image, back_alpha = render(original, cameras["behind"])
    back_error = renders["behind"] - original_back_image.clamp(0, 1)
    errors = [front_error[painted_mask], front_error[unpainted_mask], back_error[back_alpha[..., 0] > COVERED_ALPHA]]
    psnr_cells = [f"{compute_psnr(error.square()):.1f}" for error in errors]
    print_row(scene_path.stem, f"{len(original):,}", f"{len(edited) - len(original):,}", f"{seconds:.1f}", *psnr_cells)
    create_labeled_row([target, *renders.values()], ["painted", *renders]).save(output_directory / "views.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the results and their images")
    arguments = parser.parse_args()
    print_header("scene", "Gaussians", "added", "seconds", "painted, dB", "unpainted, dB", "from behind, dB")
    for scene_path in arguments.scenes:
        benchmark_scene(scene_path, arguments.output / scene_path.stem)


if __name__ == "__main__":
    main()
