"""What the automatic cameras show of each scene, and how long planning them takes."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from splatward.planning.planner import create_plan
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward_core import Camera, Splats, create_automatic_rig, read_splats
from splatward_core.scene.camera_rig import TRAINING_VIEW_COUNT, CameraRig

from .tables import print_header, print_row

RESOLUTION = 128  # pixels
MIN_SHOWN_AREA = 0.03  # pixels, summed over all views
SHEET_COLUMN_COUNT = 12
SHEET_CELL_SIZE = RESOLUTION + 2
SHEET_COLOR = (50, 50, 90)


def measure_shown_fraction(gaussians: Gaussians, cameras: list[Camera]) -> float:
    """Return the fraction of all Gaussians whose blend weights in `cameras` sum to over `MIN_SHOWN_AREA`."""
    areas = torch.zeros(len(gaussians))
    for camera in cameras:
        view = compute_blend_weights(gaussians, camera.with_resolution(RESOLUTION))
        areas[view.gaussian_ids] += view.weight_sums[:, 0]
    return float((areas > MIN_SHOWN_AREA).float().mean())


def write_contact_sheet(gaussians: Gaussians, rig: CameraRig, path: Path) -> None:
    """Write the training views in order, and the held-out views in the last row."""
    row_count = math.ceil(len(rig.training) / SHEET_COLUMN_COUNT)
    sheet = Image.new("RGB", (SHEET_COLUMN_COUNT * SHEET_CELL_SIZE, (row_count + 1) * SHEET_CELL_SIZE), SHEET_COLOR)
    for index, camera in [*enumerate(rig.training), *enumerate(rig.held_out, row_count * SHEET_COLUMN_COUNT)]:
        image, _ = render(gaussians, camera.with_resolution(RESOLUTION))
        row, column = divmod(index, SHEET_COLUMN_COUNT)
        pixels = (255 * image.clamp(0, 1)).byte().numpy()
        sheet.paste(Image.fromarray(pixels), (column * SHEET_CELL_SIZE, row * SHEET_CELL_SIZE))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def resample_scene(splats: Splats, count: int) -> Splats:
    """Return `count` Gaussians that are drawn from those of `splats`, and scaled to cover the same area."""
    rng = np.random.default_rng(0)
    sample = splats.take(np.resize(rng.permutation(len(splats)), count))
    log_scales = sample.log_scales
    positions = sample.positions + rng.normal(size=(count, 3)) * np.exp(np.median(log_scales, axis=1, keepdims=True))
    log_scales += math.log(len(splats) / count) / 2
    resampled = Splats.from_arrays(positions, sample.quats, log_scales, sample.opacity_logits, sample.base_colors)
    return Splats(resampled.rows, header=tuple(f"comment {text}" for text in splats.comments))


def benchmark_coverage(scene_paths: list[Path], sheet_directory: Path | None) -> None:
    print_header("Scene", "Rig", "Cameras", "Coverage", "Shown", "By the first 24", "By the orbit")
    for path in scene_paths:
        splats = read_splats(path)
        gaussians = Gaussians.from_splats(splats)
        rig = create_plan(splats).rig
        camera_lists = (rig.training, rig.training[:TRAINING_VIEW_COUNT], create_automatic_rig(splats).training)
        fractions = [f"{measure_shown_fraction(gaussians, cameras):.0%}" for cameras in camera_lists]
        print_row(path.name, rig.kind, len(rig.training), f"{rig.coverage:.0%}", *fractions)
        if sheet_directory is not None:
            write_contact_sheet(gaussians, rig, sheet_directory / f"{path.name.partition('.')[0]}.png")


def benchmark_speed(scene_paths: list[Path], counts: list[int]) -> None:
    print_header("Scene", "Gaussians", "Cameras", "Elapsed", "CPU time")
    for path in scene_paths:
        for count in counts:
            splats = resample_scene(read_splats(path), count)
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            rig = create_plan(splats).rig
            seconds = (time.perf_counter() - start_time, time.process_time() - start_cpu_time)
            print_row(path.name, f"{count:,}", len(rig.training), *(f"{value:.1f} s" for value in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--sheets", type=Path, help="write a contact sheet of each scene in this directory")
    parser.add_argument("--counts", nargs="+", type=int, help="time planning with each scene resampled to these sizes")
    arguments = parser.parse_args()
    if arguments.counts:
        benchmark_speed(arguments.scenes, arguments.counts)
    else:
        benchmark_coverage(arguments.scenes, arguments.sheets)


if __name__ == "__main__":
    main()
