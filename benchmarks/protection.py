"""What each protection does to an editor's VAE on held-out views: its damage gain, and its shift toward the target.

The gain is measured by LPIPS, and again by ResNet-50 features, which no method trains on. With `--window`, each run
trains only on the most detailed 128 px window of one view, from directions within a cone of 50°.
"""

import argparse
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional

from splatward.engine.device import select_model_device
from splatward.evaluation.metrics.latent_shift import LatentShiftEvaluator
from splatward.evaluation.metrics.round_trip import AssetLpips, match_lpips
from splatward.evaluation.noise_baseline import create_noise_baseline
from splatward.evaluation.reference_views import ReferenceViews
from splatward.evaluation.windows import Window, find_filled_window
from splatward.jobs.common.image_output import create_labeled_row
from splatward.jobs.common.window_training import WINDOW_SIZE, restrict_to_window
from splatward.models.vae_decoder import load_decoder
from splatward.models.vae_encoder import load_encoder
from splatward.models.vgg import load_vgg
from splatward.ops.image import IMAGENET_STATISTICS, normalize_image, to_pil_image
from splatward.planning.cache import load_automatic_rig
from splatward.protection.base import ProtectionContext
from splatward.protection.methods.adlift import AdLiftConfig, AdLiftMethod
from splatward.protection.objectives import encode_target_pattern
from splatward.protection.registry import create_context, create_method
from splatward.rendering import Gaussians, select_render_device
from splatward_core import Camera, ProtectSettings, read_splats
from splatward_core.settings.editor_families import ENCODER_ALIASES
from splatward_core.settings.protect import FULL_RESOLUTION

from .tables import print_header, print_row

RESNET_NAME = "microsoft/resnet-50"
WINDOW_JITTER_DEGREES = 25
WINDOW_VIEW_COUNT = 3
RUNS = {
    "0.1.0": {},  # the default of that release
    "subtle": {"strength": "subtle"},
    "balanced": {},
    "balanced-targeted": {"objective": "targeted"},
    "strong": {"strength": "strong"},
    "adlift": {"method": "adlift", "objective": "targeted"},
}
COLUMNS = ("PSNR", "LPIPS", "damage", "gain", "gain by ResNet", "times noise", "toward the target")


@cache
def load_resnet() -> torch.nn.Module:
    classifier = transformers.ResNetForImageClassification.from_pretrained(RESNET_NAME)
    return classifier.resnet.eval().to(select_model_device())


class AssetResnetDistance:
    """Like `AssetLpips`, on ResNet-50's normalized features and with no learned weights."""

    def __init__(self, references: Sequence[Tensor], asset_mask: Tensor) -> None:
        self._asset_mask = asset_mask.cpu()
        self._reference_features = [self._compute_features(image) for image in references]

    @torch.no_grad()
    def _compute_features(self, image: Tensor) -> list[Tensor]:
        batch = normalize_image(image, IMAGENET_STATISTICS).to(select_model_device())
        stages = load_resnet()(batch, output_hidden_states=True).hidden_states
        return [functional.normalize(features) for features in stages]

    def measure_distance(self, images: Sequence[Tensor]) -> float:
        distance_maps = []
        for image, reference_features in zip(images, self._reference_features, strict=True):
            pairs = zip(self._compute_features(image), reference_features, strict=True)
            stage_maps = [(features - other).square().sum(1, keepdim=True) for features, other in pairs]
            distance_maps.append(sum(functional.interpolate(stage, image.shape[:2]) for stage in stage_maps).flatten())
        return float(torch.cat(distance_maps).cpu()[self._asset_mask].mean())


class Measurement(NamedTuple):
    cells: list[str]  # one for each of `COLUMNS`
    image: Tensor  # the first view [H, W, 3]
    round_trip: Tensor


class WindowEvaluator:
    """Measures protections of `original` against the VAE `encoder_name`, from `cameras`."""

    def __init__(self, original: Gaussians, cameras: Sequence[Camera], encoder_name: str) -> None:
        encoder = load_encoder(encoder_name)
        self._decoder = load_decoder(encoder_name)
        self._target = encode_target_pattern(encoder).flatten(1).to(original.device)  # [C, 1]
        self.views = LatentShiftEvaluator(original, cameras, encoder)
        self.round_trips = [self._decoder(latents) for latents in self.views.latent_maps]
        vgg = load_vgg(ProtectSettings.perceptual)
        mask = self.views.asset_mask
        self._lpips = AssetLpips(vgg, self.views.images, mask)
        self._distance_pairs = [  # of the renders, and of their round trips
            (self._lpips, AssetLpips(vgg, self.round_trips, mask)),
            (AssetResnetDistance(self.views.images, mask), AssetResnetDistance(self.round_trips, mask)),
        ]

    def _compute_round_trips(self, images: Sequence[Tensor]) -> list[Tensor]:
        return [self._decoder(latents) for latents in self.views.encode_latent_maps(images)]

    def _measure_target_shift(self, images: Sequence[Tensor]) -> float:
        """Return the fall in the mean squared distance to the target's latent."""
        original_distance = (self.views.latents - self._target).square().mean()
        return float(original_distance - (self.views.encode_images(images) - self._target).square().mean())

    def measure_protection(self, protected: Gaussians) -> Measurement:
        views = self.views
        noise = create_noise_baseline(views.original, protected, same_rows=len(protected) == len(views.original))
        images = views.render_images(protected)
        round_trips = self._compute_round_trips(images)
        gain_cells = []
        for visibility, damage in self._distance_pairs:
            distance = visibility.measure_distance(images)
            noise_images, _ = match_lpips(visibility, views.images, views.render_images(noise), distance)
            noise_damage = damage.measure_distance(self._compute_round_trips(noise_images))
            gain_cells.append(f"{damage.measure_distance(round_trips) / noise_damage:.2f}")
        cells = [
            f"{views.compute_asset_psnr(images):.1f}",
            f"{self._lpips.measure_distance(images):.3f}",
            f"{self._distance_pairs[0][1].measure_distance(round_trips):.3f}",
            *gain_cells,
            f"{views.measure_strength(images, noise).times_noise:.1f}",
            f"{self._measure_target_shift(images):.2f}",
        ]
        return Measurement(cells, images[0], round_trips[0])

    def compare_target_shifts(self, assets: Sequence[Gaussians]) -> tuple[float, list[float]]:
        """Scale the changes of `assets` down to the lowest LPIPS among them, and return it with each one's shift."""
        renders = [self.views.render_images(asset) for asset in assets]
        lpips = min(map(self._lpips.measure_distance, renders))
        matched_renders = [match_lpips(self._lpips, self.views.images, images, lpips)[0] for images in renders]
        return lpips, [self._measure_target_shift(images) for images in matched_renders]


class SceneBenchmark:
    """Protects and measures one scene, as `arguments` says."""

    def __init__(self, path: Path, arguments: argparse.Namespace) -> None:
        self._name = path.name.partition(".")[0]
        self._arguments = arguments
        self._splats = read_splats(path)
        self._original = Gaussians.from_splats(self._splats, select_render_device())
        self._rig = load_automatic_rig(self._splats, "auto")

    def _find_held_out_windows(self, resolution: int, view_count: int | None = None) -> list[tuple[Camera, Window]]:
        """Return each held-out camera at `resolution`, with its most detailed window."""
        cameras = [camera.with_resolution(resolution) for camera in self._rig.held_out[:view_count]]
        views = ReferenceViews(self._original, cameras)
        renders = zip(cameras, views.images, views.alphas, strict=True)
        return [(camera, find_filled_window(image, alpha, WINDOW_SIZE)) for camera, image, alpha in renders]

    def _create_context(self, settings: ProtectSettings, *, is_v1: bool = False) -> ProtectionContext:
        context = create_context(self._original, self._splats, self._rig, settings, is_v1=is_v1)
        if self._arguments.window:
            context = restrict_to_window(context, *self._find_held_out_windows(FULL_RESOLUTION, 1)[0])
            context.camera_sampler.jitter_degrees = WINDOW_JITTER_DEGREES
        return context

    def _create_test_cameras(self, resolution: int) -> list[Camera]:
        if not self._arguments.window:
            return [window.crop_camera(camera) for camera, window in self._find_held_out_windows(resolution)]
        # Another seed gives views that no run has trained on.
        sampler = self._create_context(ProtectSettings(seed=self._arguments.seed + 1)).camera_sampler
        zoom = resolution / FULL_RESOLUTION
        return [sampler.sample_tile_cameras((zoom, zoom))[0] for _ in range(WINDOW_VIEW_COUNT)]

    def _protect(self, run_name: str) -> Gaussians:
        arguments = self._arguments
        settings = ProtectSettings(
            **RUNS[run_name], steps=arguments.steps, seed=arguments.seed, encoder=arguments.encoders
        )
        if run_name != "adlift":
            method = create_method(self._create_context(settings, is_v1=run_name == "0.1.0"), settings)
            return method.run().apply_to(self._original)
        config = AdLiftConfig()
        names = ("geometry_lr", "opacity_lr", "color_lr")
        learning_rates = {name: arguments.adlift_lr_scale * getattr(config, name) for name in names}
        config = replace(config, pgd_step_size=arguments.adlift_step_size, **learning_rates)
        context = self._create_context(replace(settings, budget=arguments.adlift_budget))
        return AdLiftMethod(context, config).run().apply_to(self._original)

    def run(self) -> None:
        """Print a row for each run and condition, and save the first view of each with its round trip."""
        arguments = self._arguments
        assets = {}
        seconds = {}
        for run_name in arguments.runs:
            start_time = time.process_time()
            assets[run_name] = self._protect(run_name)
            seconds[run_name] = time.process_time() - start_time
        for encoder, resolution in itertools.product(arguments.test_encoders, arguments.test_resolutions):
            evaluator = WindowEvaluator(self._original, self._create_test_cameras(resolution), ENCODER_ALIASES[encoder])
            condition = (self._name, encoder, resolution)
            images = {"original": evaluator.views.images[0]}
            round_trips = [evaluator.round_trips[0]]
            for run_name, asset in assets.items():
                measurement = evaluator.measure_protection(asset)
                print_row(*condition, run_name, f"{seconds[run_name]:.0f}", *measurement.cells)
                images[run_name] = measurement.image
                round_trips.append(measurement.round_trip)
            if {"strong", "adlift"} <= set(assets):
                lpips, shifts = evaluator.compare_target_shifts([assets["strong"], assets["adlift"]])
                shift_cell = " against ".join(f"{shift:.2f}" for shift in shifts)
                print_row(*condition, "strong, adlift", "", "", f"{lpips:.3f}", "", "", "", "", shift_cell)
            rows = [create_labeled_row(list(images.values()), list(images)), to_pil_image(torch.cat(round_trips, 1))]
            Image.fromarray(np.vstack(rows)).save(arguments.output / f"{'-'.join(map(str, condition))}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the images")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["0.1.0", "balanced", "strong", "adlift"])
    parser.add_argument("--window", action="store_true", help="train on one window only")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoders", nargs="+", choices=ENCODER_ALIASES, default=["sd1"], help="to train against")
    parser.add_argument("--test-encoders", nargs="+", choices=ENCODER_ALIASES, default=["sd1"])
    parser.add_argument("--test-resolutions", type=int, nargs="+", default=[FULL_RESOLUTION])
    parser.add_argument("--adlift-budget", type=float, default=12)
    parser.add_argument("--adlift-lr-scale", type=float, default=1)
    parser.add_argument("--adlift-step-size", type=float, default=AdLiftConfig.pgd_step_size)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print_header("scene", "VAE", "px", "run", "CPU seconds", *COLUMNS)
    for scene_path in arguments.scenes:
        SceneBenchmark(scene_path, arguments).run()


if __name__ == "__main__":
    main()
