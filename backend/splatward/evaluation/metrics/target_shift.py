"""The strength of a targeted protection: how far it moves the encoder's latents toward those of the target image."""

from collections.abc import Sequence

from torch import Tensor

from ...rendering import Gaussians
from .latent_shift import SIGNIFICANCE_Z_SCORE, LatentShiftEvaluator, StrengthMetrics

# Noise moves away from the target more often than toward it. Its shift counts as at least this fraction of the
# original's squared distance to the target.
_MIN_NOISE_FRACTION = 0.005
_EPSILON = 1e-9


def measure_target_shift(
    evaluator: LatentShiftEvaluator,
    images: Sequence[Tensor],
    noise_baseline: Gaussians,
    target_latents: Tensor,
) -> StrengthMetrics:
    """Compare how far `images`, and equally visible noise, move the latents toward `target_latents`.

    There is one image [H, W, 3] for each of the evaluator's views, and `target_latents` broadcasts to its cells [C, L].
    In the result, a shift is the decrease in the mean squared distance to the target.
    """

    def compute_distances(latents: Tensor) -> Tensor:
        return (latents - target_latents).square().mean(0)  # [L]

    noise_images = evaluator.render_at_matched_psnr(noise_baseline, images)
    original_distances = compute_distances(evaluator.latents)
    shifts = original_distances - compute_distances(evaluator.encode_images(images))
    noise_shifts = original_distances - compute_distances(evaluator.encode_images(noise_images))

    shift = float(shifts.mean())
    noise_shift = float(noise_shifts.mean())
    noise_scale = max(noise_shift, _MIN_NOISE_FRACTION * float(original_distances.mean()), _EPSILON)
    # The cells that are farthest from the target hold most of the shift, so a sign test would often miss it.
    standard_error = float((shifts - noise_shifts).std(correction=0)) / len(shifts) ** 0.5
    is_beyond_chance = shift - noise_shift > SIGNIFICANCE_Z_SCORE * standard_error
    return StrengthMetrics(shift, noise_shift, max(shift, 0) / noise_scale, is_beyond_chance)
