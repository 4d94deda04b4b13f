"""Residue: remaining Gaussians that reach into the deleted part and have its color. They are covered, not changed."""

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree

from ...ops.nearest import find_nearest
from ...rendering import Gaussians
from .chart import Chart
from .cloning import Clones, to_tensor
from .hole import Hole
from .quilting import Quilt
from .surfels import Surfels, compute_palette_distances

_MAX_REACH = 2.0  # standard deviations between a Gaussian's center and the deleted surface
_NEIGHBOR_COUNT = 8
_SURROUNDING_SHARE = 0.15  # of the surrounding surface, which must resemble a color for it to belong there
_SURROUNDING_QUANTILE = 0.4  # of the surfels, by distance from the deleted surface
_MIN_COLOR_DISTANCE = 0.25  # from the surrounding surface
_MAX_COLOR_DISTANCE_RATIO = 0.5  # of the distance from the deleted surface's color, to that from the surrounding's
_OUTER_DISTANCE = 6.0  # chart pixels from the deleted surface, beyond which residue is not expected
_OUTER_NEIGHBOR_COUNT = 24
_MIN_CONTINUED_SHARE = 0.4
_THICKNESS_VARIANCE = 1.0  # squared chart pixels, added for the spacing of the surfels
_EXPOSED_HEIGHTS = (-1.5, 10.0)  # chart pixels above the continued surface
_MIN_HIDDEN_DISTANCE = 2.0  # chart pixels from the surface that was visible
_WALL_THICKNESS = 4.0  # chart pixels within a cap's boundary. The chart sees a wall edge-on, and has few surfels of it.
_MIN_EXPOSED_COLOR_DISTANCE = 0.15  # from the fill
_MAX_COVER_DISTANCE = 4.0  # chart pixels from the hole, beyond a Gaussian's largest scale
_COVER_HEIGHTS = (0.3, 0.6)  # chart pixels above the covered Gaussian, one for each copy
_COVER_LOG_SCALE_OFFSET = 0.1
_COVER_COLOR_NEIGHBOR_COUNT = 64


def _compute_continued_mask(centers: np.ndarray, colors: np.ndarray, outer_surfels: Surfels) -> np.ndarray:
    """Return [C] whether each color [C, 3] continues in the `outer_surfels` nearest to its center, as a surface."""
    if len(outer_surfels) < _OUTER_NEIGHBOR_COUNT:
        return np.zeros(len(centers), bool)
    neighbor_ids = outer_surfels.tree.query(centers, _OUTER_NEIGHBOR_COUNT, eps=0.2)[1]
    color_distances = np.linalg.norm(outer_surfels.colors[neighbor_ids] - colors[:, None], axis=2)
    return (color_distances < _MIN_COLOR_DISTANCE).mean(1) > _MIN_CONTINUED_SHARE


def find_residue(
    gaussians: Gaussians, is_deleted: np.ndarray, chart: Chart, surfels: Surfels, deleted_surfels: Surfels
) -> np.ndarray:
    """Return the mask [N] of the `gaussians` that remain, but look like a part of `deleted_surfels`."""
    is_residue = np.zeros(len(gaussians), bool)
    if min(len(surfels), len(deleted_surfels)) < _NEIGHBOR_COUNT:
        return is_residue
    deleted_distances = find_nearest(surfels.points, deleted_surfels.points, 1, tolerance=0.3)[0][:, 0]
    palette = surfels.colors[deleted_distances <= np.quantile(deleted_distances, _SURROUNDING_QUANTILE)]
    ids = np.flatnonzero(~is_deleted)
    colors = gaussians.base_colors.numpy()[ids].clip(0, 1)
    palette_distances = compute_palette_distances(colors, palette, _SURROUNDING_SHARE)
    is_foreign = palette_distances > _MIN_COLOR_DISTANCE
    if not is_foreign.any():
        return is_residue

    candidates = gaussians.take(torch.from_numpy(ids[is_foreign]))
    centers = chart.to_chart(candidates.means.numpy())
    neighbor_ids = deleted_surfels.tree.query(centers, _NEIGHBOR_COUNT, eps=1)[1]  # [C, K]
    axes = chart.axes.T @ candidates.compute_scaled_axes().permute(2, 0, 1).numpy() / chart.pixel_size
    precisions = np.linalg.inv(axes @ axes.transpose(0, 2, 1) + _THICKNESS_VARIANCE * np.eye(3))
    offsets = deleted_surfels.points[neighbor_ids] - centers[:, None]
    is_reached = ((offsets @ precisions) * offsets).sum(2) < _MAX_REACH**2
    color_distances = np.linalg.norm(deleted_surfels.colors[neighbor_ids] - colors[is_foreign, None], axis=2)
    is_similar = color_distances < _MAX_COLOR_DISTANCE_RATIO * palette_distances[is_foreign, None]
    is_continued = _compute_continued_mask(
        centers, colors[is_foreign], surfels.take(deleted_distances > _OUTER_DISTANCE)
    )
    is_residue[ids[is_foreign]] = (is_reached & is_similar).any(1) & ~is_continued
    return is_residue


def find_exposed(gaussians: Gaussians, chart: Chart, hole: Hole, surfels: Surfels, quilt: Quilt) -> np.ndarray:
    """Return the mask [N] of the `gaussians` that were inside the deleted part, and would show on top of the fill."""
    centers = chart.to_chart(gaussians.means.numpy())
    heights = centers[:, 2] - hole.sample_heights(centers)
    ids = np.flatnonzero((heights > _EXPOSED_HEIGHTS[0]) & (heights < _EXPOSED_HEIGHTS[1]))
    distances, point_ids = KDTree(hole.points[:, :2]).query(centers[ids, :2], distance_upper_bound=1)
    ids = ids[np.isfinite(distances)]
    point_ids = point_ids[np.isfinite(distances)]
    color_distances = np.linalg.norm(gaussians.base_colors.numpy()[ids].clip(0, 1) - quilt.colors[point_ids], axis=1)
    was_hidden = surfels.tree.query(centers[ids])[0] > _MIN_HIDDEN_DISTANCE
    if hole.is_cap:
        was_hidden &= hole.depths[point_ids] > _WALL_THICKNESS
    is_exposed = np.zeros(len(gaussians), bool)
    is_exposed[ids] = was_hidden & (color_distances > _MIN_EXPOSED_COLOR_DISTANCE)
    return is_exposed


def cover_residue(residue: Gaussians, chart: Chart, hole: Hole, quilt: Quilt) -> Clones:
    """Return copies, in the fill's color, of the `residue` at `hole`. The parents are indices into `residue`.

    Renderers sort by the centers, so only a Gaussian just above another's center hides it from every outer view.
    """
    centers = chart.to_chart(residue.means.numpy())
    neighbor_count = min(_COVER_COLOR_NEIGHBOR_COUNT, len(hole.points))
    distances, point_ids = KDTree(hole.points).query(centers, np.arange(neighbor_count) + 1)
    reaches = residue.log_scales.amax(1).exp().numpy() / chart.pixel_size
    ids = np.flatnonzero(distances[:, 0] < _MAX_COVER_DISTANCE + reaches)
    parent_ids = np.tile(ids, len(_COVER_HEIGHTS))
    heights = np.repeat(_COVER_HEIGHTS, len(ids))[:, None] * chart.pixel_size
    parents = residue.take(torch.from_numpy(parent_ids))
    covers = replace(
        parents,
        means=parents.means + to_tensor(heights * chart.axes[:, 2]),
        log_scales=parents.log_scales + _COVER_LOG_SCALE_OFFSET,
        base_colors=to_tensor(quilt.colors[point_ids[parent_ids]].mean(1)),
        sh_rest=torch.zeros_like(parents.sh_rest),
    )
    return Clones(covers, parent_ids)
