"""A voxel grid of an asset's surfaces, which answers where a camera can stand without rendering."""

import math

import numpy as np

from splatward_core.scene.camera_rig import compute_z_up_rotation
from splatward_core.scene.scene_layout import BOUNDS_QUANTILES

from .proxy import SceneProxy

_MAX_VOXEL_COUNT = 2_000_000
_MAX_VOXELS_PER_SIDE = 400
_MIN_VOXEL_SIZE = 1.5  # in median Gaussian sizes
_SIZE_STEPS_PER_OCTAVE = 4  # the voxel size is rounded, so that a small edit does not change it
_PADDING_VOXELS = 3
_MIN_RADIUS_VOXELS = 15  # a finer level is added while half of the Gaussians are within fewer voxels of the center
_LEVEL_RATIO = 3  # between the sides of nested boxes
_MIN_REFINEMENT = 1.5  # a level whose voxels are not this many times smaller is left out
_SAMPLES_PER_VOXEL_FACE = 4
_MAX_SAMPLES_PER_GAUSSIAN = 128
_SAMPLE_SEED = 0
_MIN_OPAQUE_FRACTION = 0.3  # of a voxel's face: Gaussians that cover more of it make the voxel occupied
_STEP_VOXELS = 0.7
_MIN_LENGTH = 1e-20


def _create_frame(points: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a z-up rotation [3, 3] and a unit of length that follow the pose of `points` [P, 3]."""
    offsets = points - points[0]
    offsets -= np.outer(offsets @ up, up)
    lengths = np.linalg.norm(offsets, axis=1)
    index = int(np.argmax(lengths >= np.median(lengths) / 2))
    if lengths[index] < _MIN_LENGTH:  # The points are on one vertical line.
        return compute_z_up_rotation(up), 1.0
    forward = offsets[index] / lengths[index]
    return np.stack([forward, np.cross(up, forward), up]), float(lengths[index])


def _sample_opaque_area(proxy: SceneProxy, voxel_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return points [S, 3] that are spread over the Gaussians, and the opaque area [S] of each, in voxel faces."""
    gaussians = proxy.gaussians
    areas = 2 * math.pi * np.exp(2 * (proxy.log_sizes.astype(float) - math.log(voxel_size))) * proxy.multiplicities
    counts = np.ceil(areas * _SAMPLES_PER_VOXEL_FACE).clip(1, _MAX_SAMPLES_PER_GAUSSIAN).astype(int)
    gaussian_ids = np.repeat(np.arange(len(proxy)), counts)
    ranks = np.arange(len(gaussian_ids)) - (counts.cumsum() - counts)[gaussian_ids]
    unit_offsets = np.random.default_rng(_SAMPLE_SEED).normal(size=(_MAX_SAMPLES_PER_GAUSSIAN, 3))
    unit_offsets[0] = 0
    axes = gaussians.compute_scaled_axes().permute(2, 0, 1).numpy()  # [M, 3, 3]
    offsets = np.einsum("sij,sj->si", axes[gaussian_ids], unit_offsets[ranks])
    opaque_areas = areas * gaussians.opacity_logits.sigmoid().numpy() / counts
    return proxy.positions[gaussian_ids] + offsets, opaque_areas[gaussian_ids]


class _Level:
    """The voxels of one box. Its coordinates are those of the grid's frame, in scene units."""

    def __init__(self, box_min: np.ndarray, box_max: np.ndarray, gaussian_size: float, unit: float) -> None:
        extents = box_max - box_min
        min_size = max(
            np.cbrt(extents.prod() / _MAX_VOXEL_COUNT),
            extents.max() / _MAX_VOXELS_PER_SIDE,
            _MIN_VOXEL_SIZE * gaussian_size,
        )
        size_step = math.ceil(math.log2(min_size / unit) * _SIZE_STEPS_PER_OCTAVE)
        self.voxel_size = unit * 2 ** (size_step / _SIZE_STEPS_PER_OCTAVE)
        # The half voxel keeps a plane through the frame's origin off the boundaries, where rounding would decide.
        self._corner = np.floor(box_min / self.voxel_size + 0.5) - _PADDING_VOXELS - 0.5
        self._shape = np.ceil(box_max / self.voxel_size - self._corner).astype(int) + _PADDING_VOXELS
        self.is_occupied = np.zeros(self._shape.prod(), bool)

    def find_voxels(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask [P] of the `points` [P, 3] that are in the box, and the flat indices of those."""
        coordinates = points / self.voxel_size - self._corner
        is_in_range = (coordinates >= 0) & (coordinates < self._shape)
        is_inside = is_in_range[:, 0] & is_in_range[:, 1] & is_in_range[:, 2]
        x, y, z = coordinates[is_inside].astype(int).T
        return is_inside, (x * self._shape[1] + y) * self._shape[2] + z


class OccupancyGrid:
    """The occupied voxels within an asset's bounds. The grid rotates, moves and scales with the asset.

    If a distant backdrop makes those voxels too large for the subject, finer levels are nested around the subject.
    """

    def __init__(self, proxy: SceneProxy) -> None:
        points = proxy.positions[proxy.surface_ids]
        self.rotation, unit = _create_frame(points, proxy.up)  # from the scene's axes to the grid's
        self._origin = points[0]
        points = self._to_frame(points)
        center = np.median(points, axis=0)
        self.median_radius = float(np.median(np.linalg.norm(points - center, axis=1)))
        sizes = np.exp(proxy.log_sizes + np.log(proxy.multiplicities) / 2)
        center_distances = np.abs(self._to_frame(proxy.positions) - center).max(axis=1)

        box_min, box_max = np.quantile(points, BOUNDS_QUANTILES, axis=0)
        self._levels = [_Level(box_min, box_max, np.median(sizes), unit)]  # from coarse to fine
        half_side = (box_max - box_min).max() / 2
        while self.median_radius < _MIN_RADIUS_VOXELS * self._levels[-1].voxel_size:
            half_side /= _LEVEL_RATIO
            is_inside = center_distances < half_side
            if half_side <= self.median_radius or not is_inside.any():
                break
            level = _Level(center - half_side, center + half_side, np.median(sizes[is_inside]), unit)
            if level.voxel_size <= self._levels[-1].voxel_size / _MIN_REFINEMENT:
                self._levels.append(level)
        self._fill_levels(proxy)

    def _fill_levels(self, proxy: SceneProxy) -> None:
        """Add each part of a Gaussian to the finest level that holds it, so that no coarse voxel thickens it."""
        for index, level in enumerate(self._levels):
            samples, opaque_areas = _sample_opaque_area(proxy, level.voxel_size)
            samples = self._to_frame(samples)
            for finer_level in self._levels[index + 1 :]:
                opaque_areas[finer_level.find_voxels(samples)[0]] = 0
            is_inside, voxel_ids = level.find_voxels(samples)
            opaque_fractions = np.bincount(voxel_ids, opaque_areas[is_inside], len(level.is_occupied))
            level.is_occupied = opaque_fractions > _MIN_OPAQUE_FRACTION

    def _to_frame(self, points: np.ndarray) -> np.ndarray:
        return (points - self._origin) @ self.rotation.T

    def _look_up(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the size [P] of the finest voxel at each of `points` [P, 3], or 0, and whether it is occupied [P]."""
        voxel_sizes = np.zeros(len(points))
        is_occupied = np.zeros(len(points), bool)
        for level in self._levels:
            is_inside, voxel_ids = level.find_voxels(points)
            voxel_sizes[is_inside] = level.voxel_size
            is_occupied[is_inside] = level.is_occupied[voxel_ids]
        return voxel_sizes, is_occupied

    def get_voxel_sizes(self, points: np.ndarray) -> np.ndarray:
        """Return the size [P] of the voxel at each of `points` [P, 3], or the coarsest size outside the grid."""
        voxel_sizes, _ = self._look_up(self._to_frame(points))
        return np.where(voxel_sizes > 0, voxel_sizes, self._levels[0].voxel_size)

    def cast_rays(self, origins: np.ndarray, directions: np.ndarray, start_voxels: float = 0) -> np.ndarray:
        """Return each ray's distance [R] to an occupied voxel, or infinity if it is outside the grid before that.

        `origins` and the unit `directions` are [R, 3]. The first `start_voxels` of each ray are skipped.
        """
        distances = np.full(len(origins), np.inf)
        ray_ids = np.arange(len(origins))
        lengths = start_voxels * self.get_voxel_sizes(origins)
        origins = self._to_frame(origins)
        directions = directions @ self.rotation.T
        while len(ray_ids):
            voxel_sizes, is_hit = self._look_up(origins[ray_ids] + lengths[:, None] * directions[ray_ids])
            distances[ray_ids[is_hit]] = lengths[is_hit]
            is_active = (voxel_sizes > 0) & ~is_hit
            ray_ids = ray_ids[is_active]
            lengths = (lengths + _STEP_VOXELS * voxel_sizes)[is_active]
        return distances
