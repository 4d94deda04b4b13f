"""The effect of the segmentation objective on SAM's masks in held-out views, and on what `select` picks in 3D."""

import argparse
import time
from pathlib import Path

import numpy as np

import splatward
from splatward.rendering import Gaussians, render
from splatward_core import (
    Camera,
    ProtectSettings,
    SelectionSettings,
    SplatwardError,
    create_automatic_rig,
    read_splats,
    write_cameras,
)
from splatward_core.scene.camera_rig import compute_focus_point, sample_surface_points

from .tables import print_header, print_row

FORWARD_FACING_CAMERA_COUNT = 36  # the job holds out four of them
MIN_CLICK_ALPHA = 0.9
SELECTION_MODELS = (ProtectSettings.sam, SelectionSettings.sam)  # the one that is attacked, and `select`'s default


def create_forward_facing_cameras(scene_path: Path, max_yaw_degrees: float) -> list[Camera]:
    """Return random cameras near one view of the scene, as in the AdLift paper's forward-facing scenes."""
    splats = read_splats(scene_path)
    front_camera = create_automatic_rig(splats).held_out[0]
    pivot = compute_focus_point(front_camera, sample_surface_points(splats))
    max_degrees = (max_yaw_degrees, max_yaw_degrees / 2)
    angles = np.random.default_rng(0).uniform(-1, 1, (FORWARD_FACING_CAMERA_COUNT, 2)) * max_degrees
    return [front_camera.with_orbit(pivot, yaw, pitch) for yaw, pitch in angles]


def measure_selection_ious(scene_path: Path, protected_path: Path, click_count: int, sam: str) -> list[float]:
    """Click at random on both assets in held-out views, and return the IoU of each pair of selections.

    Added Gaussians are left out. An empty selection of the protected asset has an IoU of 0.
    """
    splats = read_splats(scene_path)
    cameras = create_automatic_rig(splats).held_out
    cameras_path = protected_path.with_suffix(".held-out.json")
    mask_path = protected_path.with_suffix(".npy")
    write_cameras(cameras, cameras_path)
    rng = np.random.default_rng(0)
    ious = []
    for click_index in range(click_count):
        view_index = click_index % len(cameras)
        _, alpha = render(Gaussians.from_splats(splats), cameras[view_index])
        row, column = rng.choice(np.argwhere(alpha[..., 0].numpy() > MIN_CLICK_ALPHA)).tolist()
        settings = {"cameras": cameras_path, "gt_view": view_index, "click": (column, row), "sam": sam}
        expected_mask = np.load(splatward.select(scene_path, mask_path, **settings).files[0])
        try:
            mask = np.load(splatward.select(protected_path, mask_path, **settings).files[0])[: len(splats)]
        except SplatwardError as error:
            print(error)
            mask = np.zeros_like(expected_mask)
        ious.append(float((mask & expected_mask).sum() / (mask | expected_mask).sum()))
    return ious


def benchmark_scene(scene_path: Path, arguments: argparse.Namespace) -> None:
    """Protect the scene against segmentation, and print its row."""
    start_time = time.perf_counter()
    output_path = arguments.output / f"{scene_path.stem}.ply"
    cameras_path = None
    if arguments.facing:
        cameras_path = output_path.with_suffix(".json")
        write_cameras(create_forward_facing_cameras(scene_path, arguments.facing), cameras_path)
    result = splatward.protect(
        scene_path,
        output_path,
        cameras=cameras_path,
        picture=output_path.with_suffix(".png"),
        objective="segmentation",
        method=arguments.method,
        steps=arguments.steps,
        budget=arguments.budget,
        seed=0,
    )
    minutes = (time.perf_counter() - start_time) / 60
    metrics = result.summary["held_out"]
    ious = [metrics["mask_overlap"].get(key) for key in ("whole", "parts", "clicks")]
    iou_cells = ["" if iou is None else f"{iou:.2f}" for iou in ious]
    for sam in SELECTION_MODELS:
        selection_ious = measure_selection_ious(scene_path, output_path, arguments.clicks, sam)
        iou_cells.append(", ".join(f"{iou:.2f}" for iou in selection_ious))
    print_row(scene_path.stem, f"{minutes:.0f}", *iou_cells, f"{metrics['asset_psnr']:.1f}", f"{metrics['flip']:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the results and their images")
    parser.add_argument(
        "--facing", type=float, metavar="DEGREES", help="the cameras' yaw to each side; by default they are all around"
    )
    parser.add_argument("--steps", type=int)
    parser.add_argument("--method", default="baked")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--clicks", type=int, default=4, help="the number of selections to compare in 3D")
    arguments = parser.parse_args()
    iou_columns = ["IoU, whole asset", "IoU, parts", "IoU, clicks", *(f"3D IoU, {sam}" for sam in SELECTION_MODELS)]
    print_header("scene", "minutes", *iou_columns, "PSNR on the asset", "FLIP")
    for scene_path in arguments.scenes:
        benchmark_scene(scene_path, arguments)


if __name__ == "__main__":
    main()
