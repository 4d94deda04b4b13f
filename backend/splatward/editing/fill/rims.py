"""The rims of a deletion: the connected groups of remaining Gaussians that were next to deleted ones."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

from ...ops.nearest import find_nearest

NEIGHBOR_COUNT = 12
_MIN_RIM_SIZE = 10  # Gaussians
_LINK_DISTANCE = 2.0  # neighborhood radii within which two Gaussians are on the same rim
_LINK_COUNT = 24
_GRID_SIZE = 48  # cells along the selection's longest side
_GRID_MARGIN = 4.0  # median neighborhood radii of the selection
_SAMPLE_COUNT = 2000
_MAX_GAP = 0.25  # of the selection's longest side
_GAP_MARGIN = 1.5  # times the smallest gap
_SEARCH_TOLERANCE = 0.2
_EXTENT_QUANTILES = (0.01, 0.99)


@dataclass(frozen=True, eq=False)
class Rim:
    """The boundary of one possible hole."""

    points: np.ndarray  # [R, 3]
    neighborhood_radius: float  # the median distance from a point to its `NEIGHBOR_COUNT`-th neighbor
    gap: float = 0.0  # the distance that may separate the points from the deleted Gaussians

    @property
    def center(self) -> np.ndarray:
        return np.quantile(self.points, _EXTENT_QUANTILES, axis=0).mean(0)

    @property
    def radius(self) -> float:
        return float(np.quantile(np.linalg.norm(self.points - self.center, axis=1), _EXTENT_QUANTILES[1]))


def _compute_proximity_mask(points: np.ndarray, targets: np.ndarray, cell_size: float) -> np.ndarray:
    """Return [N] whether each of `points` [N, 3] is in or beside a grid cell that holds one of `targets` [T, 3]."""
    lower = targets.min(0) - cell_size
    upper = targets.max(0) + cell_size
    mask = ((points >= lower) & (points <= upper)).all(1)
    occupancy = np.zeros(((upper - lower) / cell_size).astype(int) + 2, bool)
    occupancy[tuple(((targets - lower) / cell_size).astype(int).T)] = True
    occupancy = ndimage.maximum_filter(occupancy, size=3)
    mask[mask] = occupancy[tuple(((points[mask] - lower) / cell_size).astype(int).T)]
    return mask


def _label_linked_points(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the connected component [R] of each of `points` [R, 3], whose neighborhoods have `radii` [R]."""
    distances, neighbor_ids = find_nearest(points, points, _LINK_COUNT)
    rows, columns = np.nonzero(distances <= _LINK_DISTANCE * np.sqrt(radii[:, None] * radii[neighbor_ids]))
    graph = sparse.coo_array((np.ones(len(rows)), (rows, neighbor_ids[rows, columns])), (len(points), len(points)))
    return connected_components(graph, directed=False)[1]


def find_rims(remaining: np.ndarray, deleted: np.ndarray, *, across_gap: bool = False) -> list[Rim]:
    """Return the rims between the centers `remaining` [N, 3] and `deleted` [D, 3], the largest first.

    With `across_gap`, the rim is the nearest surface, which the deleted part may overhang without touching it.
    """
    if not len(deleted):
        return []
    extent = float(np.ptp(deleted, axis=0).max())
    if extent == 0:
        return []
    sample = deleted[:: max(1, len(deleted) // _SAMPLE_COUNT)]
    deleted_radius = float(np.median(find_nearest(sample, deleted, NEIGHBOR_COUNT)[0][:, -1]))
    cell_size = max(extent / _GRID_SIZE, _GRID_MARGIN * deleted_radius, _MAX_GAP * extent if across_gap else 0)
    remaining = remaining[_compute_proximity_mask(remaining, deleted, cell_size)]
    if len(remaining) < _MIN_RIM_SIZE:
        return []
    distances = find_nearest(remaining, deleted, 1, _SEARCH_TOLERANCE)[0][:, 0]
    gap = _GAP_MARGIN * float(distances.min()) + deleted_radius if across_gap else 0.0
    if across_gap and distances.min() > _MAX_GAP * extent:
        return []

    # A Gaussian is on a rim if its neighborhood holds a deleted one, a test that adapts to the local density.
    radii = find_nearest(remaining, remaining, NEIGHBOR_COUNT)[0][:, -1]
    is_on_rim = distances < gap + radii
    if is_on_rim.sum() < _MIN_RIM_SIZE:
        return []
    points = remaining[is_on_rim].astype(float)
    radii = radii[is_on_rim]
    labels = _label_linked_points(points, radii)
    groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    rims = [Rim(points[ids], float(np.median(radii[ids])), gap) for ids in groups if len(ids) >= _MIN_RIM_SIZE]
    return sorted((rim for rim in rims if rim.radius > 0), key=lambda rim: -len(rim.points))
