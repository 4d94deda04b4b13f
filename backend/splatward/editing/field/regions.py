"""Tests that tell a restyled region of the atlas from local paint.

A restyle ends where the asset has an edge of its own, and keeps the asset's shading. Paint ends anywhere, and hides it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .atlas import Atlas
from .filters import compute_local_mean, compute_max_norm, dilate_mask, erode_mask, fill_holes

_EDGE_TOLERANCE = 3  # pixels between a region's outline and an edge that it follows
_MAX_HOLE_FRACTION = 0.15  # of a region's area
_SIDE_SIGMA = 2  # pixels over which the colors on the two sides of an outline are averaged
_MIN_COLOR_STEP = 0.12
_INTERIOR_MARGIN = 2  # pixels
_MIN_INTERIOR_PIXEL_COUNT = 30
_SHADING_SIGMA = 3  # pixels
_MIN_SHADING_CORRELATION = 0.35
_MIN_SHADING_GAIN = 0.1
_SHADING_CLIP_FACTOR = 3  # times the median detail, so that a few strong edges do not decide the correlation
_MIN_DETAIL = 1e-3
# The median distance from a region's median color, absolute and relative to the original's.
_MAX_FLAT_SPREAD = 0.03
_MAX_FLAT_SPREAD_RATIO = 0.25

# A part is joined to the rest by a short cut, such as a neck, whereas the blotches of a texture wind through it.
_MAX_CUT_LENGTH = 3.5  # relative to the square root of the region's area

# Fractions of a region's outline.
_MIN_OCCLUDING_FRACTION = 0.2  # With less, the region does not continue out of sight.
_MIN_NATURAL_FRACTION = 0.55  # for a region that keeps the shading
_MIN_OPAQUE_NATURAL_FRACTION = 0.9  # for one that does not


class Outline(NamedTuple):
    """The fractions of a region's outline that follow edges of the asset."""

    occluding: float  # a silhouette, a depth discontinuity, or the border of the image or of the mask
    natural: float  # those, or an edge in the original's colors
    length: int  # of the whole outline, in pixels


def measure_outline(atlas: Atlas, region: Tensor) -> Outline:
    """Measure the outline of `region` [H, W]. Holes of a small total area, such as a logo leaves, are ignored."""
    filled = fill_holes(region)
    if (filled & atlas.mask).sum() > (1 + _MAX_HOLE_FRACTION) * region.sum():
        filled = region
    outline = filled & ~erode_mask(filled, 1)
    # A sliver between the outline and the silhouette does not count as the surface going on.
    continues = dilate_mask(atlas.mask & ~dilate_mask(filled, _EDGE_TOLERANCE), _EDGE_TOLERANCE + 2)
    is_occluding = ~continues | dilate_mask(atlas.occlusion_mask, _EDGE_TOLERANCE - 1)
    original = atlas.original.clamp_max(1)
    inner_colors = compute_local_mean(original, erode_mask(filled, 1) & atlas.mask, _SIDE_SIGMA)
    outer_colors = compute_local_mean(original, ~filled & atlas.mask, _SIDE_SIGMA)
    is_natural = is_occluding | (compute_max_norm(inner_colors - outer_colors) > _MIN_COLOR_STEP)
    length = max(int(outline.sum()), 1)
    return Outline(int(is_occluding[outline].sum()) / length, int(is_natural[outline].sum()) / length, length)


def keeps_shading(atlas: Atlas, region: Tensor) -> bool:
    """Return whether the original's detail still shows in the target, within `region` [H, W]."""
    interior = erode_mask(region, _INTERIOR_MARGIN)
    if interior.sum() < _MIN_INTERIOR_PIXEL_COUNT:
        return False
    images = torch.cat([atlas.original.clamp_max(1), atlas.target], dim=2)
    details = (images - compute_local_mean(images, interior, _SHADING_SIGMA))[interior]  # [R, 6]
    original_details, target_details = details.split(3, dim=1)
    limit = _SHADING_CLIP_FACTOR * target_details.norm(dim=1).median().clamp_min(_MIN_DETAIL)
    if limit < _SHADING_CLIP_FACTOR * _MIN_SHADING_GAIN * original_details.norm(dim=1).median():
        return False
    weights = (limit / target_details.norm(dim=1, keepdim=True)).clamp_max(1)
    original_details, target_details = weights * original_details, weights * target_details
    # The detail may have changed its hue, so the correlation is that of the best linear map.
    gram = original_details.T @ original_details + _MIN_DETAIL**2 * len(details) * torch.eye(3)
    explained = original_details @ torch.linalg.solve(gram, original_details.T @ target_details)
    return bool(explained.norm() > _MIN_SHADING_CORRELATION * target_details.norm())


def _is_flat_paint(atlas: Atlas, region: Tensor) -> bool:
    """Return whether the target has one color within `region` [H, W], where the original has many."""
    colors = torch.stack([atlas.target[region], atlas.original[region].clamp_max(1)])  # [2, R, 3]
    target_spread, original_spread = compute_max_norm(colors - colors.median(1, keepdim=True).values).median(1).values
    return bool(target_spread < min(_MAX_FLAT_SPREAD, _MAX_FLAT_SPREAD_RATIO * original_spread))


def is_part(atlas: Atlas, region: Tensor) -> bool:
    """Return whether `region` [H, W] is the visible side of a part of the asset, or of all of it."""
    outline = measure_outline(atlas, region)
    if outline.occluding < _MIN_OCCLUDING_FRACTION or outline.natural < _MIN_NATURAL_FRACTION:
        return False
    cut_length = (1 - outline.natural) * outline.length
    if cut_length > _MAX_CUT_LENGTH * int(region.sum()) ** 0.5 or _is_flat_paint(atlas, region):
        return False
    return outline.natural >= _MIN_OPAQUE_NATURAL_FRACTION or keeps_shading(atlas, region)
