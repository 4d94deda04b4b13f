"""How well haze detection, decimation, levelling and colour grading work on real scenes."""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import splatward_core as core
from splatward.planning.planner import create_plan
from splatward.rendering import Gaussians, render
from splatward_core import Camera, Splats
from splatward_core.scene.scene_layout import compute_scan_radius

from .tables import print_header, print_row

RESOLUTION = 384  # pixels
VIEW_COUNT = 4
BACKGROUND = (0.5, 0.5, 0.5)
KEPT_FRACTIONS = (0.5, 0.1)
SCALE_EXPONENTS = (0, 0.15, 0.3)  # a baseline's Gaussians may grow by the decimation factor to these powers
OPAQUE_ALPHA = 0.95
HOLE_ALPHA = 0.7
HAZE_COUNT = 300
TILTS_DEGREES = (0, 10, 20, 30, 40)
GRADE = {"exposure": 0.7, "temperature": 0.3, "tint": -0.2, "saturation": 1.3}


class Views(NamedTuple):
    images: np.ndarray  # [V, H, W, 3], which may exceed 1
    alphas: np.ndarray  # [V, H, W, 1]


@torch.no_grad()
def render_views(splats: Splats, cameras: list[Camera], background: tuple[float, ...] = BACKGROUND) -> Views:
    gaussians = Gaussians.from_splats(splats)
    images, alphas = zip(*(render(gaussians, camera, background) for camera in cameras), strict=True)
    return Views(torch.stack(images).numpy(), torch.stack(alphas).numpy())


def compute_psnr(images: np.ndarray, expected_images: np.ndarray) -> float:
    return float(-10 * np.log10(np.square(images.clip(0, 1) - expected_images.clip(0, 1)).mean() + 1e-10))


def add_haze(splats: Splats) -> Splats:
    """Append large, faint, light Gaussians around the scan's surfaces."""
    rng = np.random.default_rng(0)
    radius = compute_scan_radius(splats.positions)
    haze = splats.take(rng.integers(len(splats), size=HAZE_COUNT))
    opacities = rng.uniform(0.03, 0.25, (HAZE_COUNT, 1))
    haze = haze.with_columns(core.POSITION_COLUMNS, haze.positions + rng.normal(0, 0.3 * radius, (HAZE_COUNT, 3)))
    haze = haze.with_columns(core.SCALE_COLUMNS, np.log(radius * rng.uniform(0.02, 0.1, (HAZE_COUNT, 3))))
    haze = haze.with_columns(["opacity"], np.log(opacities / (1 - opacities)))
    return splats.concatenate(haze.with_base_colors(rng.uniform(0.7, 1, (HAZE_COUNT, 3))))


def measure_haze(splats: Splats, cameras: list[Camera]) -> list[str]:
    """Return the PSNR with added haze, after each method, and of the scan's own selection alone."""
    expected_images = render_views(splats, cameras).images
    hazy = add_haze(splats)
    mask = core.find_floaters(hazy)
    results = [hazy, hazy.take(~core.find_floaters(hazy, haze_level=0)), hazy.take(~mask)]
    results.append(splats.take(~mask[: len(splats)]))
    cells = [f"{compute_psnr(render_views(result, cameras).images, expected_images):.1f}" for result in results]
    return [*cells, f"{mask[len(splats) :].mean():.0%}", f"{mask[: len(splats)].mean():.2%}"]


def measure_decimation(splats: Splats, cameras: list[Camera]) -> list[str]:
    """Return the PSNR and the holes of each method at each fraction. A baseline gets its best scale exponent."""
    expected = render_views(splats, cameras)

    def measure(result: Splats) -> tuple[float, float]:
        views = render_views(result, cameras)
        holes = (views.alphas < HOLE_ALPHA)[expected.alphas > OPAQUE_ALPHA].mean()
        return compute_psnr(views.images, expected.images), float(holes)

    log_opacities = -np.logaddexp(0, -splats.opacity_logits)
    log_areas = np.sort(splats.log_scales, axis=1)[:, 1:].sum(axis=1)
    rankings = (np.random.default_rng(0).random(len(splats)), log_opacities, log_opacities + log_areas)
    measurements = []
    for fraction in KEPT_FRACTIONS:
        count = round(fraction * len(splats))
        for scores in rankings:
            kept = splats.take(np.argsort(-scores)[:count])
            log_scales = [kept.log_scales - exponent * np.log(fraction) for exponent in SCALE_EXPONENTS]
            measurements.append(max(measure(kept.with_columns(core.SCALE_COLUMNS, values)) for values in log_scales))
        measurements.append(measure(core.decimate_splats(splats, count).splats))
    return [f"{psnr:.1f} ({holes:.1%})" for psnr, holes in measurements]


def measure_leveling(splats: Splats, cameras: list[Camera]) -> list[str]:
    """Return the angle between the file's up axis and the one that is found, after each tilt about a random axis."""
    rng = np.random.default_rng(1)
    cells = []
    for tilt_degrees in TILTS_DEGREES:
        axis = np.cross(splats.up, rng.normal(size=3))
        tilted_up = Rotation.from_rotvec(tilt_degrees * axis / np.linalg.norm(axis), degrees=True).apply(splats.up)
        try:
            rotation = core.compute_leveling(splats, tilted_up).matrix[:3, :3]
            cells.append(f"{np.degrees(np.arccos(np.clip(tilted_up @ rotation @ splats.up, -1, 1))):.1f}°")
        except core.SplatwardError:
            cells.append("refused")
    return cells


def measure_grading(splats: Splats, cameras: list[Camera]) -> list[str]:
    """Return the PSNR against the graded render: of the graded asset, and of one whose base colors alone are graded."""
    matrix = core.compute_color_matrix(**GRADE)
    expected_images = render_views(splats, cameras, (0, 0, 0)).images @ matrix.T
    results = (core.grade_colors(splats, matrix), splats.with_base_colors(splats.base_colors @ matrix.T))
    return [f"{compute_psnr(render_views(item, cameras, (0, 0, 0)).images, expected_images):.1f}" for item in results]


def measure_time(splats: Splats, cameras: list[Camera]) -> list[str]:
    """Return the CPU seconds of each operation."""
    operations = (
        lambda: core.find_floaters(splats),
        lambda: core.grade_colors(splats, core.compute_color_matrix(**GRADE)),
        lambda: core.decimate_splats(splats, len(splats) // 4),
    )
    cells = []
    for operation in operations:
        start_time = time.process_time()
        operation()
        cells.append(f"{time.process_time() - start_time:.1f}")
    return cells


METHOD_NAMES = ("random", "opacity", "opacity × area", "merged")
TABLES = {
    "haze": (measure_haze, ["With haze", "Islands deleted", "Haze deleted", "Own loss", "Haze found", "Own selected"]),
    "decimate": (measure_decimation, [f"{item:.0%}: {name}" for item in KEPT_FRACTIONS for name in METHOD_NAMES]),
    "level": (measure_leveling, [f"{tilt}°" for tilt in TILTS_DEGREES]),
    "grade": (measure_grading, ["With SH", "Base colours only"]),
    "time": (measure_time, ["Floaters", "Grade", "Decimate to 25%"]),
}
UNRENDERED_TABLES = ("level", "time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("scenes", type=Path, nargs="+")
    arguments = parser.parse_args()
    measure, titles = TABLES[arguments.table]
    print_header("Scene", *titles)
    for path in arguments.scenes:
        splats = core.read_splats(path)
        cameras = [] if arguments.table in UNRENDERED_TABLES else create_plan(splats).rig.held_out[:VIEW_COUNT]
        print_row(path.name, *measure(splats, [camera.with_resolution(RESOLUTION) for camera in cameras]))


if __name__ == "__main__":
    main()
