"""Tune a method's config for latent shift at equal visibility, at the training resolution and at twice that.

One run is too noisy to compare with another, so each round is a Plackett-Burman design: it moves every parameter up or
down at once, by the rows of a Hadamard matrix, and estimates each one's effect from all of the runs. The rounds use the
scenes in turn.
"""

import argparse
import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import hadamard

from splatward.evaluation.metrics.image_quality import ViewComparison
from splatward.evaluation.metrics.latent_shift import LatentShiftEvaluator
from splatward.models.vae_encoder import load_encoder
from splatward.protection.registry import METHOD_CLASSES, create_context
from splatward_core import ProtectSettings

from .runs import Scene
from .tables import print_header, print_row

TUNED_PARAMETERS = {
    "adlift": [
        "pgd_step_count",
        "pgd_step_size",
        "fitting_step_count",
        "initial_opacity",
        "geometry_lr",
        "opacity_lr",
        "color_lr",
    ],
    "fit2d": ["fit2d_pgd_step_count", "fit2d_epoch_count", "fit2d_lr_scale"],
    "adlift-warm": ["warm_start_fraction"],
}
FRACTION_PARAMETERS = {"initial_opacity", "warm_start_fraction"}
MAX_FRACTION = 0.9
FULL_STEP_EFFECT = 0.05  # an effect on the log score at which a parameter moves by the round's whole factor
REFERENCE_VISIBILITY = 0.05  # a score is the latent shift, extrapolated to this visibility


class TrialResult(NamedTuple):
    """Means over the two resolutions. The visibility is the geometric mean of FLIP and the RMS error."""

    log_shift: float
    log_visibility: float


class TrialRunner:
    """Protects one scene with any config of the method in `settings`, and measures the result."""

    def __init__(self, scene: Scene, settings: ProtectSettings) -> None:
        self._scene = scene
        self._settings = settings
        encoder = load_encoder(settings.encoder[0])
        self._evaluators = []
        for resolution in (settings.resolution, 2 * settings.resolution):
            cameras = [camera.with_resolution(resolution) for camera in scene.rig.held_out]
            self._evaluators.append(LatentShiftEvaluator(scene.gaussians, cameras, encoder))

    def run_trial(self, config: Any, **setting_overrides: Any) -> TrialResult:
        settings = replace(self._settings, **setting_overrides)
        context = create_context(self._scene.gaussians, self._scene.splats, self._scene.rig, settings)
        protected = METHOD_CLASSES[settings.method](context, config).run().apply_to(self._scene.gaussians)
        measurements = []
        for evaluator in self._evaluators:
            images = evaluator.render_images(protected)
            quality = ViewComparison(evaluator, images).compute_image_quality()
            rms_error = 10 ** (-quality.asset_psnr / 20)
            measurements.append([evaluator.measure_latent_shift(images), (quality.flip * rms_error) ** 0.5])
        return TrialResult(*np.log(measurements).mean(0))


def scale_parameters(config: Any, names: Sequence[str], factors: np.ndarray) -> Any:
    """Return `config` with each named parameter multiplied by its factor, and kept within its valid range."""
    values = {}
    for name, factor in zip(names, factors, strict=True):
        old_value = getattr(config, name)
        value = old_value * factor
        value = min(value, MAX_FRACTION) if name in FRACTION_PARAMETERS else float(f"{value:.2g}")
        values[name] = max(round(value), 1) if isinstance(old_value, int) else value
    return replace(config, **values)


def estimate_exponent(runner: TrialRunner, config: Any) -> float:
    """Return the exponent of the power law from visibility to latent shift, estimated from two strengths."""
    strong = runner.run_trial(config, strength="strong", objective="untargeted", seed=0)
    subtle = runner.run_trial(config, strength="subtle", seed=0)
    return (strong.log_shift - subtle.log_shift) / (strong.log_visibility - subtle.log_visibility)


def run_round(
    runner: TrialRunner, config: Any, names: Sequence[str], factor: float, exponent: float, round_index: int
) -> Any:
    """Try each parameter multiplied and divided by `factor`, and return `config` moved along the estimated effects."""
    design = hadamard(1 << len(names).bit_length())[:, 1 : len(names) + 1]  # [trials, parameters] of ±1
    log_scores = []
    for signs in design:
        trial_config = scale_parameters(config, names, factor ** signs.astype(float))
        result = runner.run_trial(trial_config, seed=round_index)
        log_score = result.log_shift - exponent * (result.log_visibility - np.log(REFERENCE_VISIBILITY))
        log_scores.append(log_score)
        parameter_cells = [f"{getattr(trial_config, name):.2g}" for name in names]
        print_row(round_index, *parameter_cells, *np.exp([*result, log_score]).round(3))
    effects = design.T @ log_scores / len(design)
    print_row("effect", *(f"{effect:+.2f}" for effect in effects), "", "", "")
    return scale_parameters(config, names, factor ** np.clip(effects / FULL_STEP_EFFECT, -1, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=TUNED_PARAMETERS)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("--resolution", type=int, default=128)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--spreads", type=float, nargs="+", default=[1.8, 1.6, 1.4], help="one factor for each round")
    parser.add_argument(
        "--slope", dest="exponent", type=float, help="of log shift over log visibility; by default it is estimated"
    )
    arguments = parser.parse_args()
    settings = ProtectSettings(method=arguments.method, resolution=arguments.resolution, steps=arguments.steps)
    runners = [TrialRunner(Scene(path), settings) for path in arguments.scenes]
    config = inspect.signature(METHOD_CLASSES[arguments.method]).parameters["config"].default
    names = TUNED_PARAMETERS[arguments.method]
    exponent = arguments.exponent
    if exponent is None:
        exponent = estimate_exponent(runners[0], config)
        print(f"Latent shift grows as visibility to the power {exponent:.2f}.\n")
    print_header("round", *names, "latent shift", "visibility", "score")
    for round_index, factor in enumerate(arguments.spreads):
        config = run_round(runners[round_index % len(runners)], config, names, factor, exponent, round_index)
    print(f"\n{config}")


if __name__ == "__main__":
    main()
