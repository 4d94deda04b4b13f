"""The extent and shape of one hole: the part of the continued surface that no remaining Gaussians show."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import Delaunay, KDTree

from ...ops.nearest import find_nearest
from ...rendering import Gaussians, compute_blend_weights
from .chart import Chart
from .height_field import MIN_NORMAL_HEIGHT, fit_height_field
from .rims import NEIGHBOR_COUNT, Rim
from .surfels import Surfels, blend_base_colors, compute_palette_distances

# All lengths are in chart pixels.
_RIM_WIDTH = 3.0
_RIM_REACH = 1.5  # neighborhood radii
_BAND_WIDTH = 0.3  # rim radii around the rim, within which surfels determine the height field
_MIN_BAND_WIDTH = 6.0
_MIN_RIM_SURFEL_COUNT = 12
_COVER_DISTANCE = 1.8  # between the continued surface and a surfel that covers it
_INTACT_RADIUS_RATIO = 1.2  # of a neighborhood's radius, to the median one around the hole
_INTACT_COLOR_SHARE = 0.1  # of the colors around the hole, which an intact surface must resemble
_INTACT_COLOR_DISTANCE = 0.1
_MIN_INTACT_ALPHA = 0.85  # of the median alpha around the hole
_INTACT_WINDOW = 9
_MIN_INTACT_SHARE = 0.7  # of that window
_MIN_OPEN_NORMAL_HEIGHT = 0.6  # a rim whose median normal has less height is that of a severed protrusion
_MIN_HIDDEN_SHARE = 0.7  # of an enclosed gap, which the deleted part must have hidden
_MIN_VISIBLE_SHARE = 0.3  # of any hole
_LAYER_THICKNESS = 7.0  # on either side of the continued surface
_MIN_HOLE_AREA = 12
_MAX_OVERLAP = 3
_MIN_RIM_ALPHA = 0.95  # of the median alpha around the hole


@dataclass(frozen=True, eq=False)
class Hole:
    """A hole in its chart."""

    mask: np.ndarray  # [H, W]
    heights: np.ndarray  # [H, W] of the continued surface, which also extends beyond `mask`
    is_cap: bool  # whether it closes a severed protrusion, whose wall is then at its boundary

    @cached_property
    def grid_points(self) -> np.ndarray:
        """The chart coordinates [H, W, 3] of the continued surface."""
        rows, columns = np.indices(self.heights.shape)
        return np.stack([columns, rows, self.heights], axis=2)

    @cached_property
    def points(self) -> np.ndarray:
        """The chart coordinates [P, 3] of the hole's pixels, in row-major order."""
        return self.grid_points[self.mask]

    @cached_property
    def depths(self) -> np.ndarray:
        """The distance [P] of each of `points` from the hole's boundary."""
        return ndimage.distance_transform_edt(self.mask)[self.mask]

    def sample_heights(self, points: np.ndarray) -> np.ndarray:
        """Return the height [N] of the continued surface at the column and row of each of `points` [N, 3]."""
        return ndimage.map_coordinates(self.heights, points[:, 1::-1].T, order=1, mode="nearest")

    def take_layer(self, gaussians: Gaussians, chart: Chart) -> Gaussians:
        """Return those of `gaussians` that are near the continued surface."""
        centers = chart.to_chart(gaussians.means.numpy())
        heights = self.sample_heights(centers)
        return gaussians.take(torch.from_numpy(np.flatnonzero(np.abs(centers[:, 2] - heights) < _LAYER_THICKNESS)))


def compute_distances(queries: np.ndarray, points: np.ndarray, limit: float) -> np.ndarray:
    """Return the distance [Q] from each of `queries` [Q, 3] to `points` [N, 3], or infinity beyond `limit`."""
    return KDTree(np.unique(points, axis=0)).query(queries, distance_upper_bound=limit)[0]


def _compute_intact_mask(hole: Hole, chart: Chart, band: Surfels, layer: Gaussians) -> np.ndarray:
    """Return [H, W] where the deleted part hid a surface with the density, opacity and colors of `band`."""
    if len(layer) < NEIGHBOR_COUNT:
        return np.zeros_like(hole.mask)
    centers = chart.to_chart(layer.means.numpy())
    radii = find_nearest(hole.points, centers, NEIGHBOR_COUNT)[0][:, -1]
    band_radius = np.median(find_nearest(band.points, centers, NEIGHBOR_COUNT)[0][:, -1])
    colors, alpha = blend_base_colors(layer, compute_blend_weights(layer, chart.create_camera()))
    color_distances = compute_palette_distances(colors[hole.mask], band.colors, _INTACT_COLOR_SHARE)
    is_intact = np.zeros(hole.mask.shape)
    is_intact[hole.mask] = (
        (radii < _INTACT_RADIUS_RATIO * band_radius)
        & (color_distances < _INTACT_COLOR_DISTANCE)
        & (alpha[hole.mask] > _MIN_INTACT_ALPHA * np.median(band.alphas))
    )
    hole_shares = ndimage.uniform_filter(hole.mask.astype(float), _INTACT_WINDOW)
    return ndimage.uniform_filter(is_intact, _INTACT_WINDOW) > _MIN_INTACT_SHARE * hole_shares


def _compute_spanned_mask(hole: Hole, chart: Chart, surfels: Surfels, max_depth: float) -> np.ndarray:
    """Return [H, W] where the continued surface would span a visible one that is less than `max_depth` below it."""
    depths = hole.sample_heights(surfels.points) - surfels.points[:, 2]
    is_below = (depths > 0) & (depths < max_depth) & (surfels.smoothed[1][:, 2] > 0)
    return ndimage.binary_closing(chart.rasterize_points(surfels.points[is_below]), np.ones((3, 3), bool))


def _select_enclosed_gaps(is_covered: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
    """Return [H, W] the gaps in `is_covered` that are mostly `is_hidden`. Any other, such as a window, stays open."""
    labels, count = ndimage.label(ndimage.binary_fill_holes(is_covered) & ~is_covered)
    hidden_shares = ndimage.mean(is_hidden, labels, np.arange(count) + 1)
    return np.append(False, hidden_shares > _MIN_HIDDEN_SHARE)[labels]


def _select_main_components(hole: Hole, deleted_points: np.ndarray, max_distance: float) -> np.ndarray:
    """Return [H, W] the largest part of `hole`, and each other part within `max_distance` of `deleted_points`."""
    labels, count = ndimage.label(hole.mask)
    areas = np.bincount(labels.ravel())[1:]
    is_near = np.isfinite(compute_distances(hole.points, deleted_points, max_distance))
    near_shares = ndimage.mean(is_near, labels[hole.mask], np.arange(count) + 1)
    is_selected = (areas >= _MIN_HOLE_AREA) & ((areas == areas.max()) | (near_shares > _MIN_HIDDEN_SHARE))
    return np.append(False, is_selected)[labels]


def _raise_walls(points: np.ndarray, normals: np.ndarray, rim_centers: np.ndarray) -> np.ndarray:
    """Return `points` [N, 3] with those on a wall raised to the nearest of `rim_centers` [R, 3], where it was cut."""
    cut_heights = rim_centers[KDTree(rim_centers).query(points)[1], 2]
    is_below_cut = (normals[:, 2] < MIN_NORMAL_HEIGHT) & (points[:, 2] < cut_heights)
    return np.column_stack([points[:, :2], np.where(is_below_cut, cut_heights, points[:, 2])])


def find_hole(
    chart: Chart, rim: Rim, surfels: Surfels, deleted_surfels: Surfels, remaining: Gaussians, deleted: np.ndarray
) -> Hole | None:
    """Return the hole within `rim`, if there is one. `deleted` [D, 3] are centers in chart coordinates."""
    neighborhood_radius = rim.neighborhood_radius / chart.pixel_size
    gap = rim.gap / chart.pixel_size
    band_width = max(_MIN_BAND_WIDTH, _BAND_WIDTH * rim.radius / chart.pixel_size, _RIM_REACH * neighborhood_radius)
    deleted_points = np.concatenate([deleted, deleted_surfels.points])
    deleted_distances = compute_distances(surfels.points, deleted_points, gap + band_width)
    rim_distances = compute_distances(surfels.points, chart.to_chart(rim.points), 2 * band_width)
    is_in_band = np.isfinite(deleted_distances + rim_distances)
    band = surfels.take(is_in_band)
    normals = surfels.smoothed[1][is_in_band]
    is_on_rim = deleted_distances[is_in_band] < gap + max(_RIM_WIDTH, neighborhood_radius)
    is_on_rim &= rim_distances[is_in_band] < _RIM_WIDTH + _RIM_REACH * neighborhood_radius
    if is_on_rim.sum() < _MIN_RIM_SURFEL_COUNT:
        return None
    is_cap = np.median(normals[is_on_rim, 2]) < _MIN_OPEN_NORMAL_HEIGHT
    # A cap closes the rim itself, and ignores a surface further down, such as the floor around a stump.
    is_fitted = is_on_rim | (not is_cap)
    band_points = _raise_walls(band.points, normals, chart.to_chart(rim.points)) if is_cap else band.points
    get_heights = fit_height_field(band_points[is_fitted], normals[is_fitted], is_on_rim[is_fitted])
    if get_heights is None:
        return None

    shape = (chart.resolution, chart.resolution)
    pixels = np.indices(shape)[::-1].reshape(2, -1).T.astype(float)
    hole = Hole(np.zeros(shape, bool), get_heights(pixels).reshape(shape), bool(is_cap))
    is_covered = np.isfinite(surfels.tree.query(hole.grid_points, distance_upper_bound=_COVER_DISTANCE)[0])
    is_hidden = ndimage.binary_dilation(chart.rasterize_points(deleted_surfels.points))
    mask = _select_enclosed_gaps(is_covered, is_hidden)
    rim_points = band_points[is_on_rim]
    rim_points = rim_points[np.abs(get_heights(rim_points[:, :2]) - rim_points[:, 2]) < _RIM_WIDTH]
    if gap == 0 and len(rim_points) >= _MIN_RIM_SURFEL_COUNT:
        # Where the rim is not closed, as at the edge of a scan, the hole ends at its convex hull.
        is_in_hull = Delaunay(rim_points[:, :2], qhull_options="QJ").find_simplex(pixels).reshape(shape) >= 0
        footprint = ndimage.binary_dilation(chart.rasterize_points(deleted_points), iterations=2)
        is_spanned = _compute_spanned_mask(hole, chart, surfels, 2 * band_width)
        mask |= is_in_hull & ~is_covered & ~is_spanned & ndimage.binary_fill_holes(footprint)
    layer = hole.take_layer(remaining, chart)
    # The inside of a severed protrusion is never a surface, however dense it is.
    if mask.any() and not is_cap:
        mask &= ~_compute_intact_mask(replace(hole, mask=mask), chart, band, layer)
    mask = ndimage.binary_opening(mask)
    if mask.any():
        mask = _select_main_components(replace(hole, mask=mask), deleted_points, max(_RIM_WIDTH, neighborhood_radius))
    # Deleting what was barely visible, such as floaters, opens no hole.
    if not mask.any() or ndimage.binary_fill_holes(is_hidden)[mask].mean() < _MIN_VISIBLE_SHARE:
        return None
    if is_cap:  # A wall has nothing to extend under.
        return replace(hole, mask=mask)
    # The rim's Gaussians fade out gradually, and the fill extends under them until they are opaque.
    alpha = compute_blend_weights(layer, chart.create_camera()).alpha[..., 0].numpy()
    is_fading = is_covered & (alpha < _MIN_RIM_ALPHA * np.median(band.alphas))
    mask = ndimage.binary_dilation(mask, iterations=_MAX_OVERLAP, mask=is_fading)
    return replace(hole, mask=ndimage.binary_dilation(mask, np.ones((3, 3), bool)))
