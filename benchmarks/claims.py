"""The AdLift paper's claims that need no editor's weights: every method and baseline, on training and on new views."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from splatward.evaluation.context import sample_cameras_evenly
from splatward.evaluation.metrics.image_quality import ViewComparison
from splatward.evaluation.metrics.latent_shift import LatentShiftEvaluator
from splatward.evaluation.noise_baseline import create_noise_baseline
from splatward.jobs.common.image_output import create_labeled_row
from splatward.models.vae_encoder import load_encoder
from splatward.protection.base import ProtectionContext
from splatward.protection.registry import METHOD_CLASSES, create_context
from splatward.rendering import Gaussians
from splatward_core import Camera, ProtectSettings

from . import baselines
from .runs import Scene
from .tables import print_header, print_row

FIXED_VIEW_COUNT = 24
MEASURED_TRAINING_VIEW_COUNT = 4


class Experiment(NamedTuple):
    """One row of the table."""

    protect: Callable[[ProtectionContext], Gaussians]
    budget: float | None = None  # in 8-bit levels
    embeds_watermark: bool = False  # whether a watermark's loss replaces the objective


def run_method(method: str, context: ProtectionContext) -> Gaussians:
    return METHOD_CLASSES[method](context).run().apply_to(context.gaussians)


def run_adlift_on_fixed_views(context: ProtectionContext) -> Gaussians:
    """Run AdLift on only the given cameras, as the paper does, instead of on a new nearby view at each step."""
    cameras = context.camera_sampler.select_fixed_cameras(FIXED_VIEW_COUNT)
    indices = iter(context.rng.integers(FIXED_VIEW_COUNT, size=context.step_count))
    camera_sampler = SimpleNamespace(sample_camera=lambda: cameras[next(indices)])
    return run_method("adlift", replace(context, camera_sampler=camera_sampler))


EXPERIMENTS = {
    "noise": Experiment(baselines.add_uniform_noise, budget=16),
    "GuardSplat-like watermark": Experiment(
        partial(baselines.run_guardsplat, fidelity_weight=6000), embeds_watermark=True
    ),
    "GaussianMarker-like watermark": Experiment(
        partial(baselines.run_gaussianmarker, fidelity_weight=300), embeds_watermark=True
    ),
    "GuardSplat-like, untargeted": Experiment(partial(baselines.run_guardsplat, fidelity_weight=5000)),
    "fit2d": Experiment(partial(run_method, "fit2d"), budget=8),
    "adlift, fixed views": Experiment(run_adlift_on_fixed_views, budget=8),
    "adlift, budget 4": Experiment(partial(run_method, "adlift"), budget=4),
    "adlift": Experiment(partial(run_method, "adlift"), budget=8),
    "adlift, budget 16": Experiment(partial(run_method, "adlift"), budget=16),
    "adlift-warm": Experiment(partial(run_method, "adlift-warm"), budget=8),
}


def run_experiment(
    experiment: Experiment, context: ProtectionContext, held_out_cameras: Sequence[Camera]
) -> tuple[Gaussians, str]:
    """Return the protected Gaussians, and a note with the bit accuracy if they have a watermark."""
    if not experiment.embeds_watermark:
        return experiment.protect(context), ""
    watermark = baselines.Watermark(context)
    protected = experiment.protect(replace(context, objective=watermark.create_loss))
    return protected, f"{watermark.measure_bit_accuracy(protected, held_out_cameras):.0%} of bits read"


def benchmark_scene(scene: Scene, arguments: argparse.Namespace) -> None:
    """Print a row for each experiment, and save one held-out view of all their results."""
    encoder = load_encoder(ProtectSettings.encoder[0])

    def create_evaluator(cameras: Sequence[Camera]) -> LatentShiftEvaluator:
        resized_cameras = [camera.with_resolution(arguments.resolution) for camera in cameras]
        return LatentShiftEvaluator(scene.gaussians, resized_cameras, encoder)

    training = create_evaluator(sample_cameras_evenly(scene.rig.training, MEASURED_TRAINING_VIEW_COUNT))
    held_out = create_evaluator(scene.rig.held_out)
    example_images = {"original": held_out.images[0]}
    for name in arguments.runs:
        experiment = EXPERIMENTS[name]
        settings = ProtectSettings(
            resolution=arguments.resolution, steps=arguments.steps, seed=arguments.seed, budget=experiment.budget
        )
        start_time = time.perf_counter()
        context = create_context(scene.gaussians, scene.splats, scene.rig, settings)
        protected, note = run_experiment(experiment, context, held_out.cameras)
        seconds = time.perf_counter() - start_time

        images = held_out.render_images(protected)
        example_images[name] = images[0]
        with torch.no_grad():
            noise_baseline = create_noise_baseline(scene.gaussians, protected, same_rows=False)
            strength = held_out.measure_strength(images, noise_baseline)
        training_shift = training.measure_latent_shift(training.render_images(protected))
        quality = ViewComparison(held_out, images).compute_image_quality()
        print_row(
            scene.name,
            name,
            f"{seconds:.0f}",
            f"{training_shift:.2f}",
            f"{strength.latent_shift:.2f}",
            f"{strength.times_noise:.1f}",
            f"{quality.asset_psnr:.1f}",
            f"{quality.flip:.3f}",
            f"{quality.worst_pixel:.0f}",
            note,
        )
    comparison = create_labeled_row(list(example_images.values()), list(example_images))
    comparison.save(arguments.output / f"{scene.name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the images")
    parser.add_argument("--runs", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--resolution", type=int, default=128)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print_header(
        "scene", "method", "seconds", "shift, training", "shift, new", "× noise, new", "PSNR", "FLIP", "worst pixel", ""
    )
    for scene_path in arguments.scenes:
        benchmark_scene(Scene(scene_path), arguments)


if __name__ == "__main__":
    main()
