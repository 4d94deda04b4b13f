"""The update rule of `baked` in release 0.1.0. It only finishes a run from a checkpoint of that release.

That rule has no LPIPS limit. It holds the RMS error at a fraction of the budget, and allows some chroma.
"""

from functools import partial

import torch
from torch import Tensor

from ...engine.phase import StateDict
from ...engine.state_loading import check_keys
from ...ops.image import compute_luma
from ...rendering import BlendWeights
from ..base import Perturbation, ProtectionContext
from ..objectives import compute_gradient
from ..perceptual_penalty import (
    blur_within_asset,
    clamp_chroma,
    compute_chroma,
    compute_perceptual_penalty,
)
from ..tile_batch import TileBatch
from ..visibility import measure_visibility
from .baked import FINAL_BATCH_COUNT, BakedMethod

_TARGET_RMS = 0.13  # as a fraction of the budget
_RMS_EMA_WEIGHT = 0.3
_RESCALE_EXPONENT = 0.4
_MAX_RESCALE_FACTOR = 1.1
_LOWPASS_SIGMA = 1.9  # pixels
_LUMA_WEIGHT = 0.75
_CHROMA_WEIGHT = 3.0
_SATURATION_MASKING = 3
_MAX_CHROMA_WIDTH = 2.0  # pixels
_MIN_CHROMA_LIMIT = 1e-9
# The chroma limit, as a fraction of the budget, is a base value plus the larger of two squared ramps.
_BASE_CHROMA_LIMIT = 0.02
_SATURATION_RAMP_START = 0.07
_SATURATION_RAMP_WIDTH = 0.12
_DARKNESS_RAMP_START = 0.6
_DARKNESS_RAMP_WIDTH = 0.2
_DARKNESS_WEIGHT = 0.15
_FULL_CHROMA_RESOLUTION = 128  # pixels
_MIN_RESOLUTION_SCALE = 0.6
_CHECKERBOARD_SQUARE_SIZE = 2  # pixels


def create_checkerboard(size: int) -> Tensor:
    """Return that release's default target [size, size, 3]."""
    square_indices = torch.arange(size) // _CHECKERBOARD_SQUARE_SIZE
    return ((square_indices[:, None] + square_indices) % 2).float()[..., None].expand(-1, -1, 3)


def _compute_local_color(original: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Return the luma and the saturation [H, W, 1] around each pixel of `original` [H, W, 3]."""
    color = blur_within_asset(original.clamp(0, 1), alpha, 2 * _LOWPASS_SIGMA)
    return compute_luma(color), compute_chroma(color).norm(dim=2, keepdim=True)


def _compute_rms_error(batch: TileBatch, image: Tensor) -> float:
    return float(measure_visibility(batch, image, None).squared_error.sqrt())


class BakedV1Method(BakedMethod):
    """`BakedMethod` with the penalty, the projection and the rescaling of release 0.1.0."""

    name = "baking"

    def __init__(self, context: ProtectionContext) -> None:
        super().__init__(context)
        self._target_rms = _TARGET_RMS * context.budget
        self._rms_error = self._target_rms
        self._chroma_limits: list[Tensor] = []  # [h, w, 1] for each tile of the current batch

    def finalize(self) -> Perturbation:
        batches = (self._sample_batch() for _ in range(min(FINAL_BATCH_COUNT, self.step_count)))
        rms_errors = torch.tensor([_compute_rms_error(batch, batch.render(self._colors)) for batch in batches])
        self._colors.rescale(min(float(self._target_rms / rms_errors.square().mean().sqrt()), 1))
        return self.perturbation

    def state_dict(self) -> StateDict:
        averages = {"gain": self._adversarial_gain, "cost": self._penalty_cost, "grain": self._rms_error}
        return self._context.state_dict() | self._colors.state_dict() | {"running": averages}

    def load_state_dict(self, state: StateDict) -> None:
        self._context.load_state_dict(state)
        self._colors.load_state_dict(state)
        averages = state["running"]
        check_keys(averages, self.state_dict()["running"])
        self._adversarial_gain = float(averages["gain"])
        self._penalty_cost = float(averages["cost"])
        self._rms_error = float(averages["grain"])

    def _assess_visibility(self, batch: TileBatch, image: Tensor) -> tuple[Tensor, float]:
        luma, saturation = _compute_local_color(batch.original, batch.alpha)
        self._chroma_limits = batch.split_tiles(self._compute_chroma_limits(luma, saturation))
        penalty_fn = partial(
            compute_perceptual_penalty,
            lowpass_sigma=_LOWPASS_SIGMA,
            luma_weight=_LUMA_WEIGHT,
            chroma_weight=_CHROMA_WEIGHT / (1 + _SATURATION_MASKING * saturation).square(),
        )
        gradient = compute_gradient(penalty_fn, image - batch.original) / batch.alpha.sum().clamp_min(1).sqrt()

        self._rms_error += _RMS_EMA_WEIGHT * (_compute_rms_error(batch, image) - self._rms_error)
        factor = min((self._target_rms / self._rms_error) ** _RESCALE_EXPONENT, _MAX_RESCALE_FACTOR)
        self._rms_error *= factor
        return gradient, factor

    def _compute_chroma_limits(self, luma: Tensor, saturation: Tensor) -> Tensor:
        saturation_ramp = ((saturation - _SATURATION_RAMP_START) / _SATURATION_RAMP_WIDTH).clamp(0, 1)
        darkness_ramp = ((_DARKNESS_RAMP_START - luma) / _DARKNESS_RAMP_WIDTH).clamp(0, 1)
        masking = torch.maximum(saturation_ramp.square(), _DARKNESS_WEIGHT * darkness_ramp.square())
        resolution_scale = (_FULL_CHROMA_RESOLUTION / self._context.camera_sampler.resolution) ** 2
        resolution_scale = min(max(resolution_scale, _MIN_RESOLUTION_SCALE), 1)
        return self._context.budget * (_BASE_CHROMA_LIMIT + resolution_scale * masking)

    def _update_offsets(self, tile: int, view: BlendWeights, gradient: Tensor, learning_rate: float) -> None:
        offsets = self._colors.get_visible_offsets(view) - self._compute_update(view, gradient, learning_rate)
        width_factors = (_MAX_CHROMA_WIDTH * self._colors.compute_inverse_pixel_widths(view)).clamp_max(1)
        max_chroma = view.compute_weighted_mean(self._chroma_limits[tile]) * width_factors.square()  # [V, 1]
        max_chroma.nan_to_num_(0).clamp_min_(_MIN_CHROMA_LIMIT)
        self._colors.set_visible_offsets(view, clamp_chroma(offsets, max_chroma))
