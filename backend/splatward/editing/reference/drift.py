"""The comparison of an editor's image with the render that it should resemble. All tensors are on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..field.filters import compute_distances, compute_local_contrast, compute_local_mean, compute_max_norm, smoothstep

# These two are fractions of the image's longer side.
_LOOK_SIGMA = 0.04  # averages a texture out
_CONTENT_SIGMA = 0.01  # averages misalignment out
_MIN_SIGMA = 1.0  # pixels
_ROBUST_ITERATION_COUNT = 5
_RIDGE = 1e-5
_MIN_ERROR_SCALE = 0.01
_ERROR_SCALE_PER_MEDIAN = 2
# The weight of a pixel that only the edit field predicts, relative to one that a GT image shows.
_PREDICTED_FIT_WEIGHT = 0.5
_PREDICTED_CHECK_WEIGHT = 0.05
# The allowed distance from the reference is a fraction of the edit's own size, within these limits.
_MAX_DISTANCE_RATIO = 0.6
_DISTANCE_LIMITS = (0.1, 0.25)
_MAX_REMAINING_DISTANCE = 0.08  # after the drift is removed
# Detail is noise below a constant plus a fraction of the local contrast, with which misalignment grows.
_MIN_DETAIL = 3 / 255
_NOISE_PER_CONTRAST = 0.04
_CONTRAST_WINDOW = 5  # pixels
_NOISE_RAMP = (1, 2)  # in units of that threshold
_BORDER_RAMP = (1, 4)  # pixels from the silhouette or the frame


class ViewComparison(NamedTuple):
    """One view as the editor returned it, and as it was before."""

    edited: Tensor  # [H, W, 3] aligned with the view
    reference: Tensor  # [H, W, 3] the render of the edit so far
    original: Tensor  # [H, W, 3] the unedited render
    weights: Tensor  # [H, W] in 0..1: how far each pixel of `edited` is evidence
    gt_fractions: Tensor  # [H, W] in 0..1: how far a GT image shows each pixel's surface


def _compute_weighted_median(values: Tensor, weights: Tensor) -> float:
    sorted_values, order = values.flatten().sort()
    cumulative_weights = weights.flatten()[order].cumsum(0)
    return float(sorted_values[torch.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)])


def _blur_relative(image: Tensor, weights: Tensor, relative_sigma: float) -> Tensor:
    return compute_local_mean(image, weights, max(_MIN_SIGMA, relative_sigma * max(weights.shape)))


def _create_drift_terms(comparison: ViewComparison, mask: Tensor) -> Tensor:
    """Return the regressors [P, D] at the pixels of `mask` [H, W]: colors, and a quadratic in the position.

    The reference is blurred, so that its synthesized texture is replaced by the editor's and not added to it.
    """
    original = comparison.original[mask]
    reference = _blur_relative(comparison.reference, comparison.weights, _LOOK_SIGMA)[mask]
    x, y = (mask.nonzero() / max(mask.shape) - 0.5).T
    scalar_terms = [torch.ones_like(x), original.mean(1).square(), x, y, x * x, x * y, y * y]
    return torch.cat([torch.stack(scalar_terms, dim=1), original, reference], dim=1)


def estimate_drift(comparison: ViewComparison) -> Tensor:
    """Return the part [H, W, 3] of `edited - reference` that is a smooth function of color and position.

    The regression has a Cauchy loss, so what the editor has drawn on a minority of the pixels is an outlier.
    """
    mask = comparison.weights > 0
    terms = _create_drift_terms(comparison, mask).double()
    differences = (comparison.edited - comparison.reference)[mask].double()  # [P, 3]
    prior_weights = (comparison.weights * comparison.gt_fractions.clamp_min(_PREDICTED_FIT_WEIGHT))[mask].double()
    predictions = differences.median(0).values
    for _ in range(_ROBUST_ITERATION_COUNT):
        errors = compute_max_norm(differences - predictions)
        scale = max(_MIN_ERROR_SCALE, _ERROR_SCALE_PER_MEDIAN * _compute_weighted_median(errors, prior_weights))
        weights = prior_weights / (1 + (errors / scale).square())
        weighted_terms = terms.T * (weights / weights.sum())
        normal_matrix = weighted_terms @ terms + _RIDGE * torch.eye(terms.shape[1])
        predictions = terms @ torch.linalg.solve(normal_matrix, weighted_terms @ differences)
    drift = torch.zeros_like(comparison.edited)
    drift[mask] = predictions.float()
    return drift


def contradicts_gt(comparison: ViewComparison, drift: Tensor) -> bool:
    """Return whether the edit has another look than the GT images, or other content even without `drift` [H, W, 3]."""
    weights = comparison.weights * comparison.gt_fractions.clamp_min(_PREDICTED_CHECK_WEIGHT)

    def measure_distance(difference: Tensor, relative_sigma: float) -> float:
        blurred = _blur_relative(difference, comparison.weights, relative_sigma)
        return _compute_weighted_median(compute_max_norm(blurred), weights)

    min_limit, max_limit = _DISTANCE_LIMITS
    edit_size = measure_distance(comparison.original - comparison.reference, _LOOK_SIGMA)
    difference = comparison.edited - comparison.reference
    if measure_distance(difference, _LOOK_SIGMA) > min(max(_MAX_DISTANCE_RATIO * edit_size, min_limit), max_limit):
        return True
    # The editor is free to draw other content where no GT image shows any.
    remainder = (difference - drift) * comparison.gt_fractions[..., None]
    return measure_distance(remainder, _CONTENT_SIGMA) > _MAX_REMAINING_DISTANCE


def extract_detail(comparison: ViewComparison, drift: Tensor) -> Tensor:
    """Return what the edit adds [H, W, 3] to the reference, without `drift` [H, W, 3] and without resampling noise."""
    detail = comparison.edited - drift - comparison.reference
    magnitudes = compute_max_norm(compute_local_mean(detail, comparison.weights, _MIN_SIGMA))
    noise = _MIN_DETAIL + _NOISE_PER_CONTRAST * compute_local_contrast(comparison.original, _CONTRAST_WINDOW)
    # An editor blends the asset with its background and with its padding, which is not detail of the surface.
    outside_mask = torch.nn.functional.pad(comparison.weights == 0, (1, 1, 1, 1), value=True)
    feather = smoothstep(compute_distances(outside_mask)[1:-1, 1:-1], *_BORDER_RAMP)
    return detail * (comparison.weights * feather * smoothstep(magnitudes / noise, *_NOISE_RAMP))[..., None]
