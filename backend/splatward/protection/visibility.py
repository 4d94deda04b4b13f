"""Holds a perturbation at its limits of PSNR and LPIPS.

The controller works on each limit's *excess*: the logarithm of the factor by which the perturbation is too large for
it. The larger excess sets the perturbation's amplitude, and their difference sets the mix of the two penalties.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from splatward_core.settings.protection_presets import VisibilityLimits

from ..engine.phase import StateDict
from ..engine.state_loading import load_tensors
from ..models.vgg import LPIPS_AMPLITUDE_EXPONENT, Vgg, compute_lpips_map
from .tile_batch import TileBatch

_MIN_DISTANCE = 1e-12  # keeps a logarithm finite on an empty view
_EMA_WEIGHT = 0.15  # of the current batch in the moving averages. Batches show different parts of the asset.
_RESCALE_EXPONENT = 0.4  # below 1, each step corrects only part of the excess
_MAX_RESCALE_FACTOR = 1.1
_MIX_LEARNING_RATE = 0.5
_MAX_MIX_LOGIT = 3.0  # neither penalty vanishes, so that either can take over within a few steps
# LPIPS and the squared error grow as the perturbation's amplitude to these powers.
_AMPLITUDE_EXPONENTS = (LPIPS_AMPLITUDE_EXPONENT, 2.0)


class Visibility(NamedTuple):
    """The visibility of a perturbation in one batch, over the asset's pixels. Both scalars are differentiable."""

    lpips: Tensor  # zero without a perceptual model
    squared_error: Tensor


def scale_limits(limits: VisibilityLimits, amplitude_factor: float) -> VisibilityLimits:
    """Return the limits of a perturbation that is `amplitude_factor` times as large."""
    return VisibilityLimits(
        min_psnr=limits.min_psnr - 20 * math.log10(amplitude_factor),
        max_lpips=limits.max_lpips * amplitude_factor**LPIPS_AMPLITUDE_EXPONENT,
    )


def measure_visibility(batch: TileBatch, image: Tensor, vgg: Vgg | None) -> Visibility:
    """Compare `image` [H, W, 3] with the original of `batch`. Both are clipped at white, as in an image file."""
    image = image.clamp_max(1)
    original = batch.original.clamp_max(1)
    pixel_count = batch.alpha.sum().clamp_min(1)
    squared_error = (image - original).square().sum() / (3 * pixel_count)
    if vgg is None:
        return Visibility(torch.zeros_like(squared_error), squared_error)
    features = vgg.compute_unit_features(image)
    distances = compute_lpips_map(vgg.compute_unit_features(original), features, image.shape[:2])  # [H, W]
    lpips = (distances.to(image.device) * batch.alpha[..., 0]).sum() / pixel_count
    return Visibility(lpips, squared_error)


class VisibilityController:
    """Tracks the visibility over the steps of one optimization. Its tensors [2] are in the order of `Visibility`."""

    def __init__(self, limits: VisibilityLimits) -> None:
        self._limits = torch.tensor([limits.max_lpips, 10 ** (-limits.min_psnr / 10)])
        self._exponents = torch.tensor(_AMPLITUDE_EXPONENTS)
        self._mean_visibility = self._limits.clone()
        self._mix_logit = torch.zeros(())  # of the weight of LPIPS in the penalty

    def state_dict(self) -> StateDict:
        return {"mean_visibility": self._mean_visibility, "mix_logit": self._mix_logit}

    def load_state_dict(self, state: StateDict) -> None:
        load_tensors(self.state_dict(), state)

    def compute_penalty(self, visibility: Visibility) -> Tensor:
        """Return the mix of both distances, each relative to its mean."""
        lpips_weight = float(self._mix_logit.sigmoid())
        mean_lpips, mean_squared_error = self._mean_visibility.clamp_min(_MIN_DISTANCE).tolist()
        lpips_penalty = lpips_weight * visibility.lpips / mean_lpips
        return lpips_penalty + (1 - lpips_weight) * visibility.squared_error / mean_squared_error

    def compute_excesses(self, distances: Tensor) -> Tensor:
        """Return the excess [2] of `distances` [2] over each limit. It is negative within the limit."""
        return (distances.clamp_min(_MIN_DISTANCE) / self._limits).log() / self._exponents

    def update_rescale_factor(self, visibility: Visibility) -> float:
        """Record one step's `visibility`, and return the factor by which the caller must scale the perturbation."""
        self._mean_visibility.lerp_(torch.stack(list(visibility)).detach().cpu(), _EMA_WEIGHT)
        lpips_excess, error_excess = self.compute_excesses(self._mean_visibility).tolist()
        self._mix_logit += _MIX_LEARNING_RATE * (lpips_excess - error_excess)
        self._mix_logit.clamp_(-_MAX_MIX_LOGIT, _MAX_MIX_LOGIT)
        factor = min(math.exp(-_RESCALE_EXPONENT * max(lpips_excess, error_excess)), _MAX_RESCALE_FACTOR)
        self._mean_visibility *= factor**self._exponents
        return factor
