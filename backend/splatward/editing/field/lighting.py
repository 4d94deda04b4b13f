"""A change of lighting: a gain that varies smoothly across one view, and falls on the hidden surfaces too."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ...ops.image import compute_luma
from ...rendering import Gaussians
from ..depth import unproject
from .filters import sample_indices
from .observation import MIN_PIXEL_WEIGHT, Observation

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 4000  # pixels
_MIN_SAMPLE_COUNT = 200
_MAX_LEVEL = 0.97  # A brighter pixel may be clipped.
_DEGREE = 4  # of the gain's polynomial
_ITERATION_COUNT = 10
_PENALTY = 1e-6
_MIN_ERROR_SCALE = 0.01
_MAX_ERROR = 0.08  # limits what a logo adds to the mean error
_MAX_ERROR_RATIO = 0.45  # of the error with the gain to that without it
_MIN_UNIFORM_ERROR = 0.015  # without the gain
_MAX_FLAT_FRACTION = 0.5  # of the asset: a gain that is constant over more is a local shadow or highlight
_FLAT_TOLERANCE = 0.03
_MIN_DIVISOR = 1e-9


def _compute_directions(camera: Camera, points: Tensor) -> Tensor:
    """Return coordinates [M, 2] of `points` [M, 3] that are constant along each ray, and continuous behind `camera`."""
    local_points = (points - points.new_tensor(camera.position)) @ points.new_tensor(camera.rotation)
    return (local_points if camera.orthographic else torch.nn.functional.normalize(local_points, dim=1))[:, :2]


def _evaluate_polynomials(directions: Tensor, samples: Tensor) -> Tensor:
    """Return the monomials [M, D] of `directions` [M, 2], which are clamped to the range of `samples` [S, 2]."""
    low, high = samples.aminmax(dim=0)
    x, y = (2 * (directions - low) / (high - low).clamp_min(_MIN_DIVISOR) - 1).clamp(-1, 1).T
    return torch.stack(
        [x**power * y ** (total - power) for total in range(_DEGREE + 1) for power in range(total + 1)], 1
    )


def _solve_channels(terms: Tensor, factors: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the coefficients [D, 3] for which `terms` [S, D] times `factors` [S, 3] best fit `targets` [S, 3]."""
    rows = (terms * (factors * weights).T[..., None]).double()  # [3, S, D]
    gram = rows.mT @ rows + _PENALTY * len(terms) * torch.eye(terms.shape[1])
    return torch.linalg.solve(gram, rows.mT @ (targets * weights).T[..., None].double())[..., 0].T.float()


def _fit_gain(polynomials: Tensor, originals: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Fit `targets` [S, 3] as a gain times a tone curve of `originals` [S, 3], by alternating least squares.

    The result is the coefficients [D, 3] of `polynomials` [S, D], and the mean error.
    """
    luma = compute_luma(originals)
    color_terms = torch.cat([originals, luma**0, luma**2, luma**3], dim=1)
    colors = originals
    weights = torch.ones_like(luma)
    for _ in range(_ITERATION_COUNT):
        coefficients = _solve_channels(polynomials, colors, targets, weights)
        gains = polynomials @ coefficients
        colors = color_terms @ _solve_channels(color_terms, gains, targets, weights)
        errors = (gains * colors - targets).abs().amax(1, keepdim=True)
        weights = (errors / errors.median().clamp_min(_MIN_ERROR_SCALE)).clamp_min(1).rsqrt()
    return coefficients, float(errors.clamp_max(_MAX_ERROR).mean())


def estimate_lighting(observation: Observation, means: Tensor) -> Tensor | None:
    """Return the gains [N, 3] at `means` [N, 3], or None unless a varying gain explains most of the view's change.

    Their median over the view is 1, since a uniform gain is part of the color map.
    """
    is_unclipped = observation.target.maximum(observation.original).amax(2) < _MAX_LEVEL
    indices = sample_indices((observation.weights > MIN_PIXEL_WEIGHT) & is_unclipped, _SAMPLE_COUNT)
    if len(indices) < _MIN_SAMPLE_COUNT:
        return None
    camera = observation.view.camera
    pixels = torch.stack([indices % camera.width, indices // camera.width], dim=1) + 0.5
    samples = _compute_directions(camera, unproject(camera, pixels, observation.depths.flatten()[indices]))
    polynomials = _evaluate_polynomials(samples, samples)
    originals, targets = (image.flatten(0, 1)[indices] for image in (observation.original, observation.target))
    _, uniform_error = _fit_gain(polynomials[:, :1], originals, targets)
    coefficients, error = _fit_gain(polynomials, originals, targets)
    coefficients /= (polynomials @ coefficients).median(0).values.clamp_min(_MIN_DIVISOR)
    seen_gains = polynomials @ coefficients
    flat_fraction = float(((seen_gains - 1).abs().amax(1) < _FLAT_TOLERANCE).float().mean())
    logger.debug("A gain lowers the error from %.3f to %.3f. %.2f of it is flat.", uniform_error, error, flat_fraction)
    is_explained = uniform_error > max(_MIN_UNIFORM_ERROR, error / _MAX_ERROR_RATIO)
    if not is_explained or flat_fraction > _MAX_FLAT_FRACTION:
        return None
    gains = _evaluate_polynomials(_compute_directions(camera, means), samples) @ coefficients
    return gains.clamp(*seen_gains.clamp_min(0).aminmax(dim=0))


def apply_lighting(gaussians: Gaussians, gains: Tensor) -> Gaussians:
    """Multiply the color of `gaussians` in every direction by `gains` [N, 3]."""
    gains = gains.to(gaussians.device)
    return replace(gaussians, base_colors=gaussians.base_colors * gains, sh_rest=gaussians.sh_rest * gains[:, None])


def relight_observation(observation: Observation, gains: Tensor) -> Observation:
    """Return `observation` as if it had been made of the result of `apply_lighting` with `gains` [N, 3]."""
    view = observation.view
    view = replace(view, colors=view.colors * gains[view.gaussian_ids])
    return replace(observation, view=view, original=view.render_image())
