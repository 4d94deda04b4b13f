"""How well one GT image restyles the far side of a scan, and how well several GT images blend.

Every edit goes through `splatward.edit`. The far side is the GT view after half a turn, over the asset's pixels.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

import splatward
from splatward.editing.field.filters import compute_local_mean
from splatward.jobs.common.image_output import create_labeled_row
from splatward.ops.image import to_pil_image
from splatward.ops.metrics import compute_psnr
from splatward.rendering import Gaussians, render
from splatward_core import create_automatic_rig, read_splats, write_cameras
from splatward_core.scene.camera_rig import compute_z_up_rotation
from splatward_core.scene.turntable import turn_camera

from .known_edits import EDITS, PAINTINGS, apply_edit, apply_gradient_map, normalize_positions
from .tables import print_header, print_row

COVERED_ALPHA = 0.5
OPAQUE_ALPHA = 0.95
ZOOM = 1.03
SHIFT = (7, -5)  # pixels
ASPECT_RATIO = 3 / 2
JPEG_QUALITY = 90
TEXTURE_SIGMAS = (1, 2, 4, 8)  # pixels: the bounds of three frequency bands
GT_ANGLES = (0, 120, 240)  # degrees
BETWEEN_ANGLES = (60, 180, 300)
DISAGREEMENTS = ((1, 1, 1), (1.08, 1.05, 1), (0.94, 0.95, 1.05))  # each GT image's gain of red, green and blue
SEAM_SIGMA = 6  # pixels
SEAM_ERROR = 0.1


def save_reframed(image: Tensor, path: Path) -> None:
    """Save `image` as an outside editor might return it: zoomed, shifted, padded and compressed."""
    height, width = image.shape[:2]
    zoomed = to_pil_image(image).resize((round(width * ZOOM), round(height * ZOOM)), Image.Resampling.LANCZOS)
    canvas = Image.new("RGB", (round(height * ASPECT_RATIO), height))
    canvas.paste(zoomed, ((canvas.width - zoomed.width) // 2 + SHIFT[0], (height - zoomed.height) // 2 + SHIFT[1]))
    canvas.save(path, quality=JPEG_QUALITY)


class Outcome(NamedTuple):
    gaussians: Gaussians
    propagation: str
    seconds: float
    cpu_seconds: float


class SceneBenchmark:
    """A scene with its GT views and its far view, and a directory for its results."""

    def __init__(self, path: Path, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.name = path.name.partition(".")[0]
        self.path = path
        self.directory = directory
        self.splats = read_splats(path)
        self.original = Gaussians.from_splats(self.splats)
        self.positions = normalize_positions(self.original, compute_z_up_rotation(self.splats.up))
        self.gt_cameras = turn_camera(self.splats, create_automatic_rig(self.splats).held_out[1], GT_ANGLES)
        self.side_camera, self.far_camera = turn_camera(self.splats, self.gt_cameras[0], (90, 180))
        self.far_alpha = render(self.original, self.far_camera)[1][..., 0]
        write_cameras(self.gt_cameras, directory / "cameras.json")

    def run_edit(self, scene: Path, output_name: str, **options: Any) -> Outcome:
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        output_path = self.directory / output_name
        result = splatward.edit(scene, output_path, cameras=self.directory / "cameras.json", **options)
        times = (time.perf_counter() - start_time, time.process_time() - start_cpu_time)
        return Outcome(Gaussians.from_splats(read_splats(output_path)), result.summary["propagation"], *times)

    def render_far_side(self, gaussians: Gaussians) -> Tensor:
        return render(gaussians, self.far_camera)[0].clamp(0, 1)

    def measure_far_side(self, gaussians: Gaussians, expected: Tensor) -> str:
        error = (self.render_far_side(gaussians) - expected)[self.far_alpha > COVERED_ALPHA]
        return f"{compute_psnr(error.square()):.1f}"

    def measure_texture(self, gaussians: Gaussians) -> Tensor:
        """Return the mean of green minus red on the far side, and its contrast in each band."""
        image = self.render_far_side(gaussians)
        mask = self.far_alpha > OPAQUE_ALPHA
        greenness = image[..., 1] - image[..., 0]
        levels = torch.stack([compute_local_mean(greenness, mask, sigma)[mask] for sigma in TEXTURE_SIGMAS])
        return torch.cat([greenness[mask].mean()[None], levels.diff(dim=0).std(1)])

    def save_views(self, name: str, gt_image: Tensor, result: Gaussians, expected: Tensor) -> None:
        cameras = (self.gt_cameras[0], self.side_camera, self.far_camera)
        images = [gt_image, *(render(result, camera)[0] for camera in cameras), expected]
        labels = ["GT image", "result", "from the side", "from behind", "reference, from behind"]
        create_labeled_row(images, labels).save(self.directory / f"{name}.png")

    def run_known_edits(self, names: Sequence[str], *, with_baseline: bool) -> None:
        for name in names:
            truth = apply_edit(self.original, EDITS[name], self.positions)
            expected = self.render_far_side(truth)
            gt_image = render(truth, self.gt_cameras[0])[0]
            save_reframed(gt_image, self.directory / "gt.jpg")
            options = {"gt_image": self.directory / "gt.jpg", "gt_view": 0}
            baseline = ""
            if with_baseline:
                visible = self.run_edit(self.path, "visible.ply", propagate="visible", **options)
                baseline = self.measure_far_side(visible.gaussians, expected)
            outcome = self.run_edit(self.path, "auto.ply", **options)
            statistics = ""
            if name == "texture":
                actual, reference = self.measure_texture(outcome.gaussians), self.measure_texture(truth)
                ratios = ", ".join(f"{ratio:.2f}" for ratio in actual[1:] / reference[1:])
                statistics = f"{actual[0]:.3f} for {reference[0]:.3f}; {ratios}"
            unedited, auto = (self.measure_far_side(item, expected) for item in (self.original, outcome.gaussians))
            growth = f"{len(outcome.gaussians) / len(self.original):.2f}"
            times = f"{outcome.seconds:.1f} ({outcome.cpu_seconds:.1f})"
            print_row(self.name, name, unedited, baseline, auto, growth, times, statistics)
            self.save_views(name, gt_image, outcome.gaussians, expected)

    def run_paintings(self, names: Sequence[str]) -> None:
        image, alpha = render(self.original, self.gt_cameras[0])
        original_far_side = self.render_far_side(self.original)
        for name in names:
            paint, is_restyle = PAINTINGS[name]
            gt_image = paint(image.clamp(0, 1), alpha).clamp(0, 1)
            to_pil_image(gt_image).save(self.directory / "gt.png")
            outcome = self.run_edit(self.path, "auto.ply", gt_image=self.directory / "gt.png", gt_view=0)
            painted_mask = ((gt_image - image.clamp(0, 1)).abs().amax(2) > 1 / 255) & (alpha[..., 0] > COVERED_ALPHA)
            error = (render(outcome.gaussians, self.gt_cameras[0])[0].clamp(0, 1) - gt_image)[painted_mask]
            expected = "all" if is_restyle else "visible"
            far_psnr = self.measure_far_side(outcome.gaussians, original_far_side)
            growth = f"{len(outcome.gaussians) / len(self.original):.2f}"
            front_psnr = f"{compute_psnr(error.square()):.1f}"
            print_row(self.name, name, expected, outcome.propagation, front_psnr, far_psnr, growth)
            self.save_views(name, gt_image, outcome.gaussians, original_far_side)

    def run_blending(self, names: Sequence[str]) -> None:
        truth = apply_edit(self.original, apply_gradient_map, self.positions)
        paths = [self.directory / f"gt_{index}.png" for index in range(len(GT_ANGLES))]
        for path, camera, gains in zip(paths, self.gt_cameras, DISAGREEMENTS, strict=True):
            to_pil_image(render(truth, camera)[0] * torch.tensor(gains)).save(path)
        cameras = turn_camera(self.splats, self.gt_cameras[0], BETWEEN_ANGLES)
        references = [render(truth, camera) for camera in cameras]
        for name in names:
            if name == "visible in turn":
                scene = self.path
                for index, path in enumerate(paths):
                    outcome = self.run_edit(
                        scene, f"turn_{index}.ply", gt_image=path, gt_view=index, propagate="visible"
                    )
                    scene = self.directory / f"turn_{index}.ply"
            else:
                outcome = self.run_edit(self.path, "blend.ply", gt_image=paths, gt_view=(0, 1, 2), propagate=name)
            images = [render(outcome.gaussians, camera)[0].clamp(0, 1) for camera in cameras]
            errors = []  # A seam is an error that changes within a few pixels.
            for image, (reference, alpha) in zip(images, references, strict=True):
                mask = alpha[..., 0] > COVERED_ALPHA
                error = image - reference.clamp(0, 1)
                errors.append((error - compute_local_mean(error, mask, SEAM_SIGMA))[mask])
            error = torch.cat(errors)
            seam_fraction = f"{(error.abs().amax(1) > SEAM_ERROR).float().mean():.2%}"
            growth = f"{len(outcome.gaussians) / len(self.original):.2f}"
            print_row(self.name, name, f"{compute_psnr(error.square()):.1f}", seam_fraction, growth)
            labels = [f"{angle}°" for angle in BETWEEN_ANGLES]
            create_labeled_row(images, labels).save(self.directory / f"three images, {name}.png")


def main() -> None:
    blendings = ("auto", "visible", "visible in turn")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the results and their images")
    parser.add_argument("--cases", nargs="+", choices=[*EDITS, *PAINTINGS, *blendings], help="by default, all of them")
    parser.add_argument("--no-baseline", action="store_true", help="skip `--propagate visible` on the known edits")
    arguments = parser.parse_args()
    benchmarks = [SceneBenchmark(path, arguments.output / path.name.partition(".")[0]) for path in arguments.scenes]

    def select_cases(names: Sequence[str]) -> list[str]:
        return [name for name in names if not arguments.cases or name in arguments.cases]

    if names := select_cases(list(EDITS)):
        titles = ("unedited, dB", "visible, dB", "auto, dB", "Gaussians, ×", "seconds (CPU)")
        print_header("scene", "known edit", *titles, "greenness; contrast ratio in three bands")
        for benchmark in benchmarks:
            benchmark.run_known_edits(names, with_baseline=not arguments.no_baseline)
    if names := select_cases(list(PAINTINGS)):
        print_header(
            "scene", "2D look", "expected", "chosen", "painted, dB", "far side against unedited, dB", "Gaussians, ×"
        )
        for benchmark in benchmarks:
            benchmark.run_paintings(names)
    if names := select_cases(blendings):
        print_header("scene", "three GT images", "detail between them, dB", "seam pixels", "Gaussians, ×")
        for benchmark in benchmarks:
            benchmark.run_blending(names)


if __name__ == "__main__":
    main()
