"""Recoloring a part while preserving its shading and its highlights.

As in the dichromatic reflection model (Shafer 1985), shading scales the new color, and highlights add white to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from splatward_core import Camera
from splatward_core.scene.camera_rig import ElevationRange, create_fibonacci_directions

from ..ops.image import compute_luma
from ..ops.sh_sampling import create_sh_sample_basis
from ..rendering import Gaussians, compute_blend_weights
from .state import EditState

# The part's brightness is measured in renders, because most of its Gaussians may be hidden and dark.
_VIEW_COUNT = 8
_VIEW_SIZE = 96  # pixels
_VIEW_FOV_DEGREES = 30
_VIEW_DISTANCE = 2  # in diagonals of the part's bounding box
_BOUNDS_QUANTILES = (0.02, 0.98)
_MIN_PART_WEIGHT = 0.5  # of a pixel that shows the part
_MIN_PIXEL_COUNT = 50

_MIN_MEAN_LUMA = 0.35  # limits the gain on a darker part, whose noise would be amplified with its brightness
_MIN_SHADING_GAIN = 0.25  # A darker color gets gray shading, or the part would be a silhouette.
_SHADOW_SATURATION = 0.7  # Light in a crevice is reflected repeatedly, so the weaker channels fall off faster.
_HIGHLIGHT_QUANTILE = 0.8  # A larger bright region is a light material, and no highlight.
_MIN_HIGHLIGHT_CONTRAST = 0.08  # luma above the mean
_MIN_HIGHLIGHT_RANGE = 0.4  # the luma over which a highlight fades in, even if that ends beyond white
_OVERFLOW_GAIN = 0.3  # A translucent Gaussian must be brighter than white to show a highlight.
_EPSILON = 1e-4
_BLOCK_SIZE = 1 << 13


@dataclass(frozen=True)
class _GradientMap:
    """Maps the part's luma to colors, with `color` [3] at `mean_luma`."""

    color: Tensor
    mean_luma: float
    highlight_luma: float  # where highlights begin

    def map_luma(self, luma: Tensor) -> Tensor:
        """Return the colors [..., 3] for `luma` [..., 1]."""
        shading = (luma - self.mean_luma) / max(self.mean_luma, _MIN_MEAN_LUMA)  # 0 at the mean, and -1 at black
        peak = self.color.max().clamp_min(_EPSILON)
        exponents = 1 + _SHADOW_SATURATION * (1 - self.color / peak).sqrt()
        colors = self.color * (1 + shading).clamp(0, 1) ** exponents

        # The strongest channel never clips, which would shift the hue, as from gold to lemon.
        headroom = (1 / peak - 1).clamp_min(_EPSILON)
        colors = colors * (1 + headroom * (shading.clamp_min(0) / headroom).tanh())
        colors = colors + shading.clamp_min(0) * (_MIN_SHADING_GAIN - peak).clamp_min(0)

        excess = (luma - self.highlight_luma).clamp_min(0) / max(1 - self.highlight_luma, _MIN_HIGHLIGHT_RANGE)
        excess = excess * (
            1 + compute_luma(self.color)
        )  # A light color is closer to white, and needs more for contrast.
        whiteness = excess * excess.clamp_max(1).sqrt()  # It starts with a slope of 0, so that no edge shows.
        # Extrapolating beyond white would give the complementary hue, so the rest is added as gray.
        overflow = _OVERFLOW_GAIN * (whiteness - 1).clamp_min(0)
        return colors + whiteness.clamp_max(1) * (1 - colors).clamp_min(0) + overflow


def _sample_visible_luma(gaussians: Gaussians, part_mask: Tensor) -> Tensor:
    """Return the luma [P] of the pixels that show the part, in views around it. Its surroundings may hide it."""
    lower, upper = np.quantile(gaussians.means[part_mask].cpu().numpy(), _BOUNDS_QUANTILES, axis=0)
    center = (lower + upper) / 2
    diagonal = float(np.linalg.norm(upper - lower))
    if diagonal == 0:
        return gaussians.means.new_empty(0)
    nearby_ids = ((gaussians.means - gaussians.means.new_tensor(center)).norm(dim=1) < diagonal).nonzero()[:, 0]
    nearby = gaussians if len(nearby_ids) == len(gaussians) else gaussians.take(nearby_ids)
    samples = []
    for direction in create_fibonacci_directions(_VIEW_COUNT, ElevationRange(-90, 90)):
        position = center + _VIEW_DISTANCE * diagonal * direction
        camera = Camera.from_look_at(position, center, np.array([0, 0, 1.0]), size=_VIEW_SIZE, fov=_VIEW_FOV_DEGREES)
        view = compute_blend_weights(nearby, camera)
        is_part = part_mask[nearby_ids[view.gaussian_ids], None].float()
        luma = compute_luma(view.colors.clamp_min(0))
        luma_sums, part_weights = view.blend(torch.cat([is_part * luma, is_part], dim=1)).unbind(2)
        samples.append((luma_sums / part_weights)[part_weights > _MIN_PART_WEIGHT])
    return torch.cat(samples)


def _fit_gradient_map(state: EditState, color: Sequence[float]) -> _GradientMap:
    base_colors = state.gaussians.base_colors
    luma = _sample_visible_luma(state.gaussians, state.editable_mask)
    if len(luma) < _MIN_PIXEL_COUNT:
        luma = compute_luma(base_colors[state.editable_mask])
    samples = luma.clamp(0, 1).cpu().numpy()
    mean_luma = float(samples.mean())
    highlight_luma = max(float(np.quantile(samples, _HIGHLIGHT_QUANTILE)), mean_luma + _MIN_HIGHLIGHT_CONTRAST)
    return _GradientMap(base_colors.new_tensor(color), mean_luma, highlight_luma)


@torch.no_grad()
def recolor_part(state: EditState, color: Sequence[float]) -> EditState:
    """Give the editable Gaussians `color` at their mean brightness, in every direction that their SH describes."""
    gradient_map = _fit_gradient_map(state, color)
    indices = state.editable_mask.nonzero()[:, 0]
    part = state.gaussians.take(indices)
    basis = create_sh_sample_basis(part.sh_rest.shape[1])  # [S, K + 1]
    projection = torch.linalg.pinv(basis).to(part.device)
    basis = basis.to(part.device)
    luma_coefficients = torch.cat([compute_luma(part.base_colors)[:, None], compute_luma(part.sh_rest)], dim=1)
    blocks = luma_coefficients.split(_BLOCK_SIZE)
    coefficients = torch.cat([projection @ gradient_map.map_luma(basis @ block) for block in blocks])  # [R, K + 1, 3]
    return state.with_rows(indices, replace(part, base_colors=coefficients[:, 0], sh_rest=coefficients[:, 1:]))
