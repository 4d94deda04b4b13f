"""Texture synthesis on a hole's surface: each tile takes the patch nearby that best continues what is around it.

This is image quilting (Efros and Freeman, 2001) on surfels, with a gradient-domain correction of the colors.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from .hole import Hole
from .surfels import Surfels, compute_palette_distances, fit_local_planes

# All lengths are in chart pixels.
_TILE_RADIUS = 0.7  # of the hole's inradius
_MIN_TILE_RADIUS = 4.0
_MAX_TILE_COUNT = 120
_MATCH_RADIUS = 1.7  # tile radii
_MATCH_POINT_COUNT = 96
_SHAPE_POINT_COUNT = 64
_CANDIDATE_COUNT = 700
_REFINED_COUNT = 8  # the best candidates, whose neighbors are tried as well
_REFINEMENT_NEIGHBOR_COUNT = 30
_MEAN_COLOR_WEIGHT = 0.5  # below 1, since the color correction removes most of a difference in mean color
_COLOR_NOISE = 0.04
_SHAPE_WEIGHT = 0.25
_MAX_SHAPE_DISTANCE = 6.0
_ROTATION_WEIGHT = 2.0
_REUSE_WEIGHT = 0.15
_OUTLIER_WEIGHT = 1.0
_WORST_OUTLIER_WEIGHT = 0.15
_COMMON_COLOR_SHARE = 0.06
_MAX_COLOR_DEVIATION = 0.12
_CONTRAST_WEIGHT = 3.0
_CONTRAST_NEIGHBOR_COUNT = 10
_CONTRAST_NOISE = 0.01
_EDGE_CONTRAST = 0.2  # a larger color difference across a seam is mostly kept, as an edge of the texture
_SEAM_WEIGHT = 0.15  # of an edge across a seam, in the color correction
_LOOKUP_CELL_SIZE = 1.5
_COLOR_REGULARIZATION = 1e-4


@dataclass(frozen=True, eq=False)
class Tile:
    """A part of the hole, and the rigid motion that brings its source patch there."""

    point_ids: np.ndarray  # indices into the hole's points
    center: np.ndarray  # [3]
    normal: np.ndarray  # [3]
    source_center: np.ndarray  # [3]
    rotation: np.ndarray  # [3, 3] from the source to the tile

    def to_source(self, points: np.ndarray) -> np.ndarray:
        return (points - self.center) @ self.rotation + self.source_center

    def to_target(self, points: np.ndarray) -> np.ndarray:
        return (points - self.source_center) @ self.rotation.T + self.center


@dataclass(frozen=True, eq=False)
class Quilt:
    """The tiles of a hole with P points, and the appearance that they should give it."""

    tiles: list[Tile]
    tile_radius: float
    colors: np.ndarray  # [P, 3] including `color_offsets`
    color_offsets: np.ndarray  # [P, 3] from the source's colors
    alphas: np.ndarray  # [P]


def compute_aligning_rotations(sources: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the smallest rotations [C, 3, 3] that take the unit vectors `sources` [C, 3] to `target` [3]."""
    skew = np.cross(np.eye(3), np.cross(sources, target)[:, None])
    return np.eye(3) + skew + skew @ skew / (1 + sources @ target)[:, None, None]


def _partition_hole(hole: Hole, tile_radius: float) -> list[tuple[int, np.ndarray]]:
    """Return each tile's center and points, as indices into the hole's points, from the boundary inwards."""
    distances = np.full(len(hole.points), np.inf)
    labels = np.zeros(len(hole.points), int)
    count = 0
    while distances.max() > tile_radius and count < _MAX_TILE_COUNT:  # farthest-point sampling
        new_distances = np.linalg.norm(hole.points - hole.points[distances.argmax()], axis=1)
        labels[new_distances < distances] = count
        distances = np.minimum(distances, new_distances)
        count += 1
    cells = []
    for label in range(count):
        ids = np.flatnonzero(labels == label)
        points = hole.points[ids]
        cells.append((int(ids[np.linalg.norm(points - points.mean(0), axis=1).argmin()]), ids))
    return sorted(cells, key=lambda cell: hole.depths[cell[0]])


class _PatchSearch:
    """A search of the surfels for the patch that best fits a tile."""

    def __init__(self, surfels: Surfels, boundary_colors: np.ndarray) -> None:
        self._surfels = surfels
        self._points, self._normals = surfels.smoothed
        self._random = np.random.default_rng(0)
        self._use_counts = np.zeros(len(surfels))
        # A color that is rare around the hole belongs to another object, which must not be repeated in the hole.
        color_distances = compute_palette_distances(surfels.colors, boundary_colors, _COMMON_COLOR_SHARE)
        color_variance = min(boundary_colors.var(0).sum(), _MAX_COLOR_DEVIATION**2)
        self._outlier_costs = color_distances**2 / (color_variance + _COLOR_NOISE**2)
        neighbor_ids = surfels.tree.query(surfels.points, min(_CONTRAST_NEIGHBOR_COUNT, len(surfels)))[1]
        self._contrasts = np.linalg.norm(surfels.colors[neighbor_ids].std(1), axis=1)

        # A voxel grid answers the millions of nearest-surfel queries many times faster than a KD-tree.
        self._lower = surfels.points.min(0) - _LOOKUP_CELL_SIZE
        voxels = ((surfels.points - self._lower) / _LOOKUP_CELL_SIZE).astype(int)
        surfel_ids = np.full(voxels.max(0) + 2, -1, np.int32)
        surfel_ids[tuple(voxels.T)] = np.arange(len(surfels))
        nearest = ndimage.distance_transform_edt(surfel_ids < 0, return_distances=False, return_indices=True)
        self._nearest_ids = surfel_ids[tuple(nearest)]

    def _compute_costs(
        self, candidate_ids: np.ndarray, normal: np.ndarray, offsets: np.ndarray, known_ids: np.ndarray
    ) -> np.ndarray:
        """Return the costs [C] of patches. `offsets` [K, 3] start with those of the surfels `known_ids` [M]."""
        normals = self._normals[candidate_ids]
        points = offsets @ compute_aligning_rotations(normals, normal) + self._points[candidate_ids, None]  # [C, K, 3]
        voxels = ((points - self._lower) / _LOOKUP_CELL_SIZE).astype(int).clip(0, np.array(self._nearest_ids.shape) - 1)
        ids = self._nearest_ids[voxels[..., 0], voxels[..., 1], voxels[..., 2]]
        squared_distances = ((self._points[ids] - points) ** 2).sum(2).clip(max=_MAX_SHAPE_DISTANCE**2)
        known_count = len(known_ids)
        colors = self._surfels.colors[known_ids]
        costs = _SHAPE_WEIGHT * squared_distances[:, known_count:].mean(1)
        outlier_costs = self._outlier_costs[ids[:, known_count:]]
        costs += _OUTLIER_WEIGHT * outlier_costs.mean(1) + _WORST_OUTLIER_WEIGHT * outlier_costs.max(1)
        costs += _REUSE_WEIGHT * self._use_counts[ids[:, known_count:]].mean(1)
        costs += _ROTATION_WEIGHT * (1 - normals @ normal)
        if known_count:
            errors = self._surfels.colors[ids[:, :known_count]] - colors
            errors -= (1 - _MEAN_COLOR_WEIGHT) * errors.mean(1, keepdims=True)
            costs += (errors**2).sum(2).mean(1) / (colors.var(0).sum() + _COLOR_NOISE**2)
            # The squared error alone prefers smooth patches, which would wash out the texture.
            contrasts = self._contrasts[ids[:, known_count:]].mean(1) + _CONTRAST_NOISE
            expected_contrast = self._contrasts[known_ids].mean() + _CONTRAST_NOISE
            costs += _CONTRAST_WEIGHT * np.log(contrasts / expected_contrast) ** 2
            costs += _SHAPE_WEIGHT / 4 * squared_distances[:, :known_count].mean(1)
        return costs

    def _subsample(self, ids: np.ndarray, count: int) -> np.ndarray:
        return self._random.permutation(ids)[:count]

    def find_source(
        self, center: np.ndarray, normal: np.ndarray, points: np.ndarray, known: np.ndarray, known_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the source center [3] and rotation [3, 3] for the tile of `points` [T, 3].

        The points `known` [M, 3] around it have the appearance of the surfels `known_ids` [M].
        """
        sample = self._subsample(np.arange(len(known)), _MATCH_POINT_COUNT)
        offsets = np.concatenate([known[sample], self._subsample(points, _SHAPE_POINT_COUNT)]) - center
        is_eligible = self._normals @ normal > -0.5  # The rotation between opposite normals is undefined.
        if not is_eligible.any():
            return center, np.eye(3)
        ids = self._subsample(np.flatnonzero(is_eligible), _CANDIDATE_COUNT)
        costs = self._compute_costs(ids, normal, offsets, known_ids[sample])
        best_points = self._surfels.points[ids[costs.argsort()[:_REFINED_COUNT]]]
        ids = np.unique(self._surfels.tree.query(best_points, min(_REFINEMENT_NEIGHBOR_COUNT, len(self._points)))[1])
        ids = ids[is_eligible[ids]]
        best_id = ids[self._compute_costs(ids, normal, offsets, known_ids[sample]).argmin()]
        return self._points[best_id], compute_aligning_rotations(self._normals[best_id, None], normal)[0]

    def record_use(self, surfel_ids: np.ndarray) -> None:
        self._use_counts[surfel_ids] += 1


def _solve_color_offsets(hole: Hole, surfels: Surfels, tiles: list[Tile], colors: np.ndarray) -> np.ndarray:
    """Return the smooth offsets [P, 3] to the source `colors` [P, 3] that hide the seams at the tiles and the rim."""
    point_count = len(hole.points)
    point_ids = np.full(np.add(hole.mask.shape, 2), -1)
    point_ids[1:-1, 1:-1][hole.mask] = np.arange(point_count)
    rows, columns = np.nonzero(point_ids >= 0)
    tile_ids = np.zeros(point_count, int)
    for index, tile in enumerate(tiles):
        tile_ids[tile.point_ids] = index
    rim_distances, rim_ids = surfels.tree.query(hole.points)

    diagonal = np.full(point_count, _COLOR_REGULARIZATION)
    right_side = np.zeros((point_count, 3))
    adjacency = sparse.csr_array((point_count, point_count))
    for row_step, column_step in ((0, 1), (1, 0), (0, -1), (-1, 0)):
        neighbor_ids = point_ids[rows + row_step, columns + column_step]
        is_inner = neighbor_ids >= 0
        is_seam = ~is_inner | (tile_ids[neighbor_ids] != tile_ids)
        neighbor_colors = np.where(is_inner[:, None], colors[neighbor_ids], surfels.colors[rim_ids])
        differences = neighbor_colors - colors
        seam_weights = _SEAM_WEIGHT / (1 + (differences**2).sum(1) / _EDGE_CONTRAST**2) ** 2
        weights = np.where(is_seam, seam_weights, 1.0) * (is_inner | (rim_distances < _MAX_SHAPE_DISTANCE))
        diagonal += weights
        right_side += (weights * is_seam)[:, None] * differences
        indices = (np.flatnonzero(is_inner), neighbor_ids[is_inner])
        adjacency += sparse.csr_array((weights[is_inner], indices), adjacency.shape)
    return spsolve((sparse.diags_array(diagonal) - adjacency).tocsc(), right_side).reshape(point_count, 3)


def synthesize_quilt(hole: Hole, surfels: Surfels) -> Quilt:
    """Cover `hole` with patches of `surfels`."""
    tile_radius = max(_MIN_TILE_RADIUS, _TILE_RADIUS * hole.depths.max(), np.sqrt(len(hole.points) / _MAX_TILE_COUNT))
    cells = _partition_hole(hole, tile_radius)
    hole_tree = KDTree(hole.points)
    hole_distances = hole_tree.query(surfels.points)[0]
    is_near_hole = hole_distances <= max(tile_radius, hole_distances.min() + _MIN_TILE_RADIUS)
    search = _PatchSearch(surfels, surfels.colors[is_near_hole])
    centers = hole.points[[center_id for center_id, _ in cells]]
    _, normals = fit_local_planes(centers, KDTree(hole.grid_points.reshape(-1, 3)), np.array([0, 0, 1]))

    source_ids = np.full(len(hole.points), -1)
    tiles = []
    for (_, point_ids), center, normal in zip(cells, centers, normals, strict=True):
        surfel_ids = np.array(surfels.tree.query_ball_point(center, _MATCH_RADIUS * tile_radius), int)
        filled_ids = np.array(hole_tree.query_ball_point(center, _MATCH_RADIUS * tile_radius), int)
        filled_ids = filled_ids[source_ids[filled_ids] >= 0][::2]  # Pixels are about twice as dense as surfels.
        known = np.concatenate([surfels.smoothed[0][surfel_ids], hole.points[filled_ids]])
        known_ids = np.concatenate([surfel_ids, source_ids[filled_ids]])
        source_center, rotation = search.find_source(center, normal, hole.points[point_ids], known, known_ids)
        tile = Tile(point_ids, center, normal, source_center, rotation)
        source_ids[point_ids] = surfels.tree.query(tile.to_source(hole.points[point_ids]))[1]
        search.record_use(source_ids[point_ids])
        tiles.append(tile)
    colors = surfels.colors[source_ids]
    color_offsets = _solve_color_offsets(hole, surfels, tiles, colors)
    return Quilt(tiles, tile_radius, colors + color_offsets, color_offsets, surfels.alphas[source_ids])
