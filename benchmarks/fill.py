"""The accuracy of `delete --fill`: random patches are cut from scans, filled, and compared with the uncut scan."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splatward.editing.depth import compute_median_depths, unproject
from splatward.editing.fill import fill_holes
from splatward.engine.progress import ProgressReporter
from splatward.jobs.common.image_output import encode_png, to_pil_image
from splatward.models.vgg import Vgg, compute_lpips_map, load_vgg
from splatward.ops.metrics import compute_psnr
from splatward.rendering import BlendWeights, Gaussians, compute_blend_weights
from splatward_core import Camera, EditSettings, create_automatic_rig, read_cameras, read_splats

from .tables import print_header, print_row
from .timing import tile_scene

PATCH_RADIUS = 0.05  # of the width of the view in which the patch is chosen
VIEW_WIDTH = 4.5  # patch radii
VIEW_SIZE = 128  # pixels
ORBIT_DEGREES = (0, -35, 35)
OPAQUE_ALPHA = 0.95
MIN_HOLE_SHARE = 0.05  # of a view's pixels; a view with less of the hole is not scored
MIN_DELETED_COUNT = 30
SEE_THROUGH_DEPTH = 0.5  # patch radii behind the uncut surface


class Patch(NamedTuple):
    is_deleted: np.ndarray  # [N]
    radius: float
    cameras: list[Camera]


class Scores(NamedTuple):
    psnr: float
    lpips: float
    see_through: float  # the share of a pixel's weight that is background, or far behind the uncut surface
    gradient_ratio: float  # the mean image gradient, over that of the uncut scan


def choose_patches(gaussians: Gaussians, cameras: list[Camera], count: int) -> Iterator[Patch]:
    """Yield up to `count` balls around random opaque pixels of `cameras`, each with close views of it."""
    rng = np.random.default_rng(0)
    for camera_index in rng.integers(len(cameras), size=10 * count):
        camera = cameras[camera_index].with_resolution(VIEW_SIZE)
        view = compute_blend_weights(gaussians, camera)
        pixels = (view.alpha[..., 0] > OPAQUE_ALPHA).nonzero()
        if not len(pixels):
            continue
        row, column = pixels[rng.integers(len(pixels))]
        depth = compute_median_depths(view)[row, column]
        center = unproject(camera, torch.tensor([[column + 0.5, row + 0.5]]), depth[None])[0].numpy()
        radius = PATCH_RADIUS * VIEW_SIZE * float(depth) / camera.fx
        is_deleted = np.linalg.norm(gaussians.means.numpy() - center, axis=1) < radius
        if is_deleted.sum() < MIN_DELETED_COUNT:
            continue
        fov = np.degrees(VIEW_WIDTH * radius / float(depth))
        close_camera = Camera.from_look_at(camera.position, center, -camera.rotation[:, 1], fov=fov, size=VIEW_SIZE)
        close_camera = replace(close_camera, near=camera.near)
        yield Patch(is_deleted, radius, [close_camera.with_orbit(center, degrees) for degrees in ORBIT_DEGREES])
        count -= 1
        if count == 0:
            return


def compute_gradient_magnitude(image: Tensor) -> Tensor:
    """Return the gradient magnitude [H, W] of the brightness of `image` [H, W, 3]."""
    return torch.hypot(*torch.gradient(image.mean(2)))


def score_view(view: BlendWeights, uncut: BlendWeights, hole_mask: Tensor, radius: float, vgg: Vgg | None) -> Scores:
    """Compare `view` with `uncut` in the pixels of `hole_mask` [H, W]."""
    image = view.render_image().clamp(0, 1)
    expected = uncut.render_image().clamp(0, 1)
    lpips = float("nan")
    if vgg is not None:
        features = (vgg.compute_unit_features(each) for each in (image, expected))
        lpips = float(compute_lpips_map(*features, hole_mask.shape).cpu()[hole_mask].mean())
    max_depths = compute_median_depths(uncut).flatten() + SEE_THROUGH_DEPTH * radius
    is_near = view.depths[view.local_gaussian_ids] < max_depths[view.pixel_ids]
    near_alpha = torch.bincount(view.pixel_ids, view.weights * is_near, hole_mask.numel()).view_as(hole_mask)
    gradient, expected_gradient = (compute_gradient_magnitude(each)[hole_mask].mean() for each in (image, expected))
    psnr = compute_psnr((image - expected)[hole_mask].square())
    return Scores(psnr, lpips, 1 - float(near_alpha[hole_mask].mean()), float(gradient / expected_gradient))


def fill_patch(gaussians: Gaussians, is_deleted: np.ndarray, cameras: list[Camera]) -> tuple[Gaussians, float]:
    """Return the new Gaussians, and the CPU seconds that the fill took."""
    start_time = time.process_time()
    fill = fill_holes(gaussians, is_deleted, cameras, ProgressReporter(lambda status: None, encode_png))
    return fill.clones.gaussians, time.process_time() - start_time


@torch.no_grad()
def benchmark_scene(gaussians: Gaussians, cameras: list[Camera], count: int, vgg: Vgg | None, output: Path) -> None:
    """Print the scene's row, and save each patch uncut, deleted and filled in the image `output`."""
    scores: dict[str, list[Scores]] = {"uncut": [], "deleted": [], "filled": []}
    columns = []
    seconds = []
    filled_count = 0
    for patch in choose_patches(gaussians, cameras, count):
        remaining = gaussians.take(torch.from_numpy(np.flatnonzero(~patch.is_deleted)))
        added, patch_seconds = fill_patch(gaussians, patch.is_deleted, cameras)
        seconds.append(patch_seconds)
        filled_count += len(added) > 0
        versions = (gaussians, remaining, remaining.concatenate(added))
        images = []
        for camera in patch.cameras:
            views = [compute_blend_weights(version, camera) for version in versions]
            images += [view.render_image() for view in views]
            deleted_flags = torch.from_numpy(patch.is_deleted)[views[0].gaussian_ids, None].float()
            hole_mask = views[0].blend(deleted_flags)[..., 0] > 0.5
            if hole_mask.float().mean() >= MIN_HOLE_SHARE:
                for name, view in zip(scores, views, strict=True):
                    view_vgg = None if name == "uncut" else vgg
                    scores[name].append(score_view(view, views[0], hole_mask, patch.radius, view_vgg))
        columns.append(torch.cat(images[:6]))
    if not scores["uncut"]:
        print_row(output.stem, "no view shows enough of a hole: raise --patches")
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    image: Image.Image = to_pil_image(torch.cat(columns, dim=1))
    image.save(output)
    uncut, deleted, filled = (Scores(*np.mean(values, axis=0)) for values in scores.values())
    print_row(
        output.stem,
        f"{filled_count} of {len(seconds)}",
        f"{deleted.psnr:.1f} → {filled.psnr:.1f}",
        f"{deleted.lpips:.2f} → {filled.lpips:.2f}",
        f"{deleted.see_through:.0%} → {filled.see_through:.0%} ({uncut.see_through:.0%})",
        f"{deleted.gradient_ratio:.2f} → {filled.gradient_ratio:.2f}",
        f"{np.median(seconds):.1f}",
    )


def benchmark_scaling(scene_path: Path, gaussian_count: int) -> None:
    """Print the CPU time of the same hole in the scene, and in `gaussian_count` Gaussians of copies of it."""
    splats = read_splats(scene_path)
    gaussians = Gaussians.from_splats(splats)
    cameras = create_automatic_rig(splats).training
    patch = next(choose_patches(gaussians, cameras, 1))
    copies = Gaussians.from_splats(tile_scene(splats, gaussian_count - len(gaussians)))
    copies.means[:, 1] += 2 * np.ptp(gaussians.means.numpy(), axis=0).max()
    for scene in (gaussians, gaussians.concatenate(copies)):
        _, seconds = fill_patch(scene, np.pad(patch.is_deleted, (0, len(scene) - len(gaussians))), cameras)
        print(f"{scene_path.stem} in {len(scene):,} Gaussians: {seconds:.1f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the images")
    parser.add_argument("--patches", type=int, default=8, help="the number of patches in each scene")
    parser.add_argument("--cameras", type=Path, help="the views in which patches are chosen; by default an orbit")
    parser.add_argument("--no-lpips", action="store_true", help="do not load VGG")
    parser.add_argument("--scale-to", type=int, help="also time one hole of the first scene among this many Gaussians")
    arguments = parser.parse_args()
    vgg = None if arguments.no_lpips else load_vgg(EditSettings().perceptual)
    print_header("scene", "filled", "PSNR, dB", "LPIPS", "see-through (uncut)", "gradient ratio", "CPU seconds")
    for scene_path in arguments.scenes:
        splats = read_splats(scene_path)
        cameras = read_cameras(arguments.cameras) if arguments.cameras else create_automatic_rig(splats).training
        output = arguments.output / f"{scene_path.stem}.png"
        benchmark_scene(Gaussians.from_splats(splats), cameras, arguments.patches, vgg, output)
    if arguments.scale_to:
        benchmark_scaling(arguments.scenes[0], arguments.scale_to)


if __name__ == "__main__":
    main()
