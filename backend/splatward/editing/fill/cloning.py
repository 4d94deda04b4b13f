"""The Gaussians of a fill: copies of those in each tile's source patch, and a backing where they are too sparse."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from splatward_core.scene.spherical_harmonics import compute_sh_rotation_matrix
from splatward_core.scene.transforms import matrices_to_quats, quats_to_matrices

from ...ops.nearest import find_nearest
from ...rendering import Gaussians, compute_blend_weights
from .chart import Chart
from .hole import Hole
from .quilting import Quilt, Tile, compute_aligning_rotations
from .surfels import Surfels, blend_base_colors

# All lengths are in chart pixels.
_LAYER_HEIGHT = 6.0  # above the source surface, within which Gaussians are copied
_LAYER_DEPTH = 7.0  # and below it
_MIN_SCALE_LIMIT = 2.0
_SCALE_LIMIT = 0.6  # of the distance to the hole's boundary, by which a copy's scale may exceed the minimum limit
_BACKING_STRIDE = 2
_BACKING_SCALES = (1.6, 1.6, 0.2)
_BACKING_DEPTH = 2.5
_BACKING_OPACITY_LOGIT = 2.0
_BOUNDARY_WIDTH = 4.0
_ALPHA_TOLERANCE = 0.04
_COLOR_FIT_ITERATIONS = 3
_COLOR_FIT_SIGMA = 6.0
_MAX_COLOR_CORRECTION = 0.12


@dataclass(frozen=True, eq=False)
class Clones:
    """New Gaussians, each with the Gaussian from which it inherits the file's other columns."""

    gaussians: Gaussians
    parent_ids: np.ndarray  # [M]

    def with_parents_in(self, ids: np.ndarray) -> Self:
        """Convert the parents from indices into a subset to indices into the set, of which `ids` are that subset."""
        return replace(self, parent_ids=ids[self.parent_ids])

    def concatenate(self, other: Self) -> Self:
        parent_ids = np.concatenate([self.parent_ids, other.parent_ids])
        return replace(self, gaussians=self.gaussians.concatenate(other.gaussians), parent_ids=parent_ids)


def to_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float()


def _rotate_gaussians(gaussians: Gaussians, rotation: np.ndarray) -> Gaussians:
    """Apply `rotation` [3, 3] to each Gaussian's axes and view-dependent color, but not to its center."""
    quats = matrices_to_quats(rotation @ quats_to_matrices(gaussians.quats.double().numpy()))
    sh_rest = gaussians.sh_rest
    if sh_rest.shape[1]:
        sh_rest = to_tensor(compute_sh_rotation_matrix(rotation, sh_rest.shape[1])) @ sh_rest
    return replace(gaussians, quats=to_tensor(quats), sh_rest=sh_rest)


def _compute_quadratic_terms(offsets: np.ndarray) -> np.ndarray:
    """Return the monomials [N, 6] of degree 0 to 2 in the first two coordinates of `offsets` [N, 3]."""
    x, y, _ = offsets.T
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)


def _bend_to_hole(points: np.ndarray, tile: Tile, hole: Hole, surfels: Surfels, tile_radius: float) -> np.ndarray:
    """Move `points` [N, 3] along the tile's normal, so that the source's curvature becomes the hole's."""
    tile_points = hole.points[tile.point_ids]
    source_points = tile.to_target(surfels.smoothed[0][surfels.tree.query(tile.to_source(tile_points))[1]])
    gaps = (tile_points - source_points) @ tile.normal
    design = _compute_quadratic_terms((tile_points - tile.center) / tile_radius)
    coefficients = np.linalg.lstsq(design, gaps, rcond=0.02)[0]
    shifts = _compute_quadratic_terms((points - tile.center) / tile_radius) @ coefficients
    return points + shifts.clip(gaps.min(), gaps.max())[:, None] * tile.normal


def clone_patches(source: Gaussians, chart: Chart, hole: Hole, surfels: Surfels, quilt: Quilt) -> Clones:
    """Copy the Gaussians of each tile's source patch into `hole`. The parents are indices into `source`."""
    centers = chart.to_chart(source.means.numpy())
    center_tree = KDTree(centers)
    surface_tree = KDTree(hole.grid_points.reshape(-1, 3))
    hole_point_ids = np.where(hole.mask.ravel(), hole.mask.ravel().cumsum() - 1, -1)
    parts = []
    for tile in quilt.tiles:
        tile_extent = np.linalg.norm(hole.points[tile.point_ids] - tile.center, axis=1).max()
        ids = np.sort(np.array(center_tree.query_ball_point(tile.source_center, tile_extent + _LAYER_DEPTH), int))
        points = _bend_to_hole(tile.to_target(centers[ids]), tile, hole, surfels, quilt.tile_radius)
        distances, pixel_ids = surface_tree.query(points)
        is_above = (points - surface_tree.data[pixel_ids]) @ tile.normal > 0
        is_copied = distances < np.where(is_above, _LAYER_HEIGHT, _LAYER_DEPTH)
        is_copied &= np.isin(hole_point_ids[pixel_ids], tile.point_ids)
        point_ids = hole_point_ids[pixel_ids[is_copied]]
        copies = source.take(torch.from_numpy(ids[is_copied]))
        copies = _rotate_gaussians(copies, chart.axes @ tile.rotation @ chart.axes.T)
        # A large copy would reach out of the hole, and blur the surface that remains.
        scale_limits = (_MIN_SCALE_LIMIT + _SCALE_LIMIT * hole.depths[point_ids]) * chart.pixel_size
        copies = replace(
            copies,
            means=to_tensor(chart.to_world(points[is_copied])),
            log_scales=copies.log_scales.minimum(to_tensor(np.log(scale_limits))[:, None]),
            base_colors=copies.base_colors + to_tensor(quilt.color_offsets[point_ids]),
        )
        parts.append(Clones(copies, ids[is_copied]))
    return reduce(Clones.concatenate, parts)


def create_backing(source: Gaussians, clones: Clones, chart: Chart, hole: Hole, quilt: Quilt) -> Clones:
    """Return discs behind the pixels of `hole` at which `clones` are more transparent than their source patches."""
    alpha = compute_blend_weights(clones.gaussians, chart.create_camera()).alpha[..., 0].numpy()
    combined = clones.gaussians.concatenate(hole.take_layer(source, chart))
    combined_alpha = compute_blend_weights(combined, chart.create_camera()).alpha[..., 0].numpy()
    # The rim's Gaussians belong to the surface near the boundary. Further in, what remains must be hidden.
    alphas = np.where(hole.depths > _BOUNDARY_WIDTH, alpha[hole.mask], combined_alpha[hole.mask])
    is_sparse = np.zeros_like(hole.mask)
    is_sparse[hole.mask] = alphas < quilt.alphas - _ALPHA_TOLERANCE
    is_sparse = ndimage.maximum_filter(is_sparse, _BACKING_STRIDE)[hole.mask]
    point_ids = np.flatnonzero(is_sparse & (hole.points[:, :2] % _BACKING_STRIDE == 0).all(1))

    row_gradients, column_gradients = (gradients[hole.mask][point_ids] for gradients in np.gradient(hole.heights))
    normals = np.column_stack([-column_gradients, -row_gradients, np.ones(len(point_ids))])
    stretches = np.linalg.norm(normals, axis=1, keepdims=True)  # the surface's area in each pixel
    normals /= stretches
    rotations = compute_aligning_rotations(normals, np.array([0.0, 0, 1])).transpose(0, 2, 1)
    points = chart.to_world(hole.points[point_ids] - _BACKING_DEPTH * normals)
    parent_ids = find_nearest(points, source.means.numpy(), 1)[1][:, 0] if len(points) else point_ids
    parents = source.take(torch.from_numpy(parent_ids))
    discs = replace(
        parents,
        means=to_tensor(points),
        quats=to_tensor(matrices_to_quats(chart.axes @ rotations * (1, 1, -1))),  # The chart is left-handed.
        log_scales=to_tensor(np.log(np.sqrt(stretches.clip(max=4)) * _BACKING_SCALES * chart.pixel_size)),
        opacity_logits=torch.full((len(points),), _BACKING_OPACITY_LOGIT),
        base_colors=to_tensor(quilt.colors[point_ids]),
        sh_rest=clones.gaussians.sh_rest.nanmean(0).nan_to_num().expand_as(parents.sh_rest),
    )
    return Clones(discs, parent_ids)


def fit_colors(clones: Clones, layer: Gaussians, chart: Chart, hole: Hole, quilt: Quilt) -> Clones:
    """Shift the colors of `clones` smoothly until, blended with the remaining `layer`, they give those of `quilt`."""
    combined = clones.gaussians.concatenate(layer)
    view = compute_blend_weights(combined, chart.create_camera())
    is_clone = view.gaussian_ids < len(clones.gaussians)
    corrections = torch.zeros_like(combined.base_colors)
    for _ in range(_COLOR_FIT_ITERATIONS):
        colors, _ = blend_base_colors(combined.with_color_offsets(corrections), view)
        residuals = np.zeros_like(colors)
        residuals[hole.mask] = quilt.colors - colors[hole.mask]
        residuals = ndimage.gaussian_filter(residuals, _COLOR_FIT_SIGMA, axes=(0, 1))
        steps = view.compute_weighted_mean(torch.from_numpy(residuals))
        corrections[view.gaussian_ids[is_clone]] += steps[is_clone]
        corrections.clamp_(-_MAX_COLOR_CORRECTION, _MAX_COLOR_CORRECTION)
    return replace(clones, gaussians=clones.gaussians.with_color_offsets(corrections[: len(clones.gaussians)]))
