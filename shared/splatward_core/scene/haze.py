"""Haze detection: the Gaussians that lie mostly in space where nothing adds up to a surface.

Size and opacity alone do not identify haze, since a plain wall consists of large, faint Gaussians too. So each Gaussian
spreads its cross-section over a voxel grid. A voxel is solid if its neighborhood is opaque or holds fine detail.
Probes, which are viewpoints in clear space, then spare two kinds of diffuse space: a ceiling or a sky, without which
they would see a hole, and the inside of an object, which they can't see and where training puts reflections.
"""

import logging
from typing import NamedTuple

import numpy as np

from .activated_splats import ActivatedSplats
from .camera_rig import ElevationRange, compute_z_up_rotation, create_fibonacci_directions
from .transforms import rotate_vectors
from .voxel_grid import NEIGHBOR_KEY_OFFSETS, compute_voxel_keys, find_adjacent_voxels, find_voxels

logger = logging.getLogger(__name__)

# Lengths are in voxels, except for the next two, which are in radii of the scan.
_VOXEL_SIZE = 0.04
_CONTRACTION_RADIUS = 2  # beyond it, voxels grow with their distance, as a scan's Gaussians do
_MIN_VOXEL_SCALES = 2  # the smallest voxel, in median scales

_MIN_SAMPLED_SCALE = 1 / 3  # a smaller Gaussian is represented by its center
_SAMPLES_PER_VOXEL = 6
_MAX_SAMPLES_PER_GAUSSIAN = 512
_MAX_EXTRA_SAMPLES = 2_000_000

_MAX_SOLID_FRACTION = 0.5  # of a haze Gaussian's samples
_MAX_SHARP_SCALES = 2  # in median scales
_NEIGHBORHOOD_AREA = 9  # the cross-section of a voxel's 26-neighborhood
_SOLID_OPTICAL_DEPTH = 1.5
_SOLID_DEPTH_FRACTION = 0.3  # of the median Gaussian's optical depth; it applies to a scan whose surfaces are faint
_DETAIL_FRACTION = 0.1  # of the centers around the median Gaussian: a neighborhood with as many holds detail
_STRUCTURE_FRACTION = 0.01  # likewise, for the neighborhood of a sharp Gaussian

_CELL_SIZE = 2
_PROBE_COUNT = 128
_PROBE_CANDIDATE_COUNT = 4000
_PROBE_DISTANCES = (4, 16)  # from a Gaussian
_MAX_PROBE_OPTICAL_DEPTH = 0.05  # of the cells around a probe
_PANORAMA_SHAPE = (8, 16)  # bins of equal solid angle, by height and by azimuth
_BIN_COUNT = _PANORAMA_SHAPE[0] * _PANORAMA_SHAPE[1]
_SHELLS_PER_OCTAVE = 8  # of distance
_SHELL_COUNT = 80
_MAX_VISIBLE_OPTICAL_DEPTH = 0.3
_MIN_VIEW_COUNT = 3
_OPAQUE_OPTICAL_DEPTH = 1.0
_MIN_ENCLOSED_FRACTION = 0.7  # of a panorama's bins
_MIN_BACKGROUND_TRANSMITTANCE = 0.04  # its rise in a bin if only what is solid remained
_MIN_BACKGROUND_DISTANCE = 0.6  # relative to the mean distance in its bin

_MIN_BACKING_OPACITY = 0.3
_SILHOUETTE_COUNT = 24
_IMAGE_SIZE = 192  # pixels
_PIXEL_SIZE = 1.5
_HOLE_RADIUS = 5  # pixels
_MIN_INTERIOR_FRACTION = 0.75  # of the pixels around a hole, which are covered
_MIN_HOLE_TRANSMITTANCE = 0.1  # its rise without the haze
_MIN_BACKING_FRACTION = 0.2  # of a Gaussian's samples, which lie in holes


class _Samples(NamedTuple):
    points: np.ndarray  # [M, 3] in voxels
    masses: np.ndarray  # [M] opacity times cross-section
    gaussian_ids: np.ndarray  # [M]


class _Cells(NamedTuple):
    """A coarser grid, which the probes look at."""

    keys: np.ndarray  # [C] in ascending order
    points: np.ndarray  # [C, 3] one in each cell, in voxels
    masses: np.ndarray  # [C]
    solid_masses: np.ndarray  # [C] the part of `masses` that is in solid voxels


class _Panorama(NamedTuple):
    bins: np.ndarray  # [C] the direction of each cell
    distances: np.ndarray  # [C]
    inverse_areas: np.ndarray  # [C] of a bin at that distance, which convert masses to optical depths


def _compute_contraction(points: np.ndarray, radius: float) -> np.ndarray:
    """Return the factors [N, 1] that make the distances of `points` [N, 3] logarithmic beyond `radius`."""
    distances = (np.sqrt(np.einsum("ni,ni->n", points, points, dtype=float)) / radius).clip(1)[:, None]
    return ((1 + np.log(distances)) / distances).astype(np.float32)


def _sample_gaussians(gaussians: ActivatedSplats, voxel_size: float, contraction_radius: float) -> _Samples:
    """Return at least one point of each Gaussian, and several for each voxel that a large one covers."""
    scales = np.exp(gaussians.log_scales)
    contracted_scales = np.sort(scales, axis=1) * _compute_contraction(gaussians.positions, contraction_radius)
    voxel_scales = (contracted_scales / voxel_size).clip(max=_MAX_SAMPLES_PER_GAUSSIAN)
    voxel_counts = (2 * voxel_scales).clip(1).prod(axis=1)
    is_sampled = voxel_scales[:, 2] > _MIN_SAMPLED_SCALE
    extra_counts = np.where(is_sampled, (_SAMPLES_PER_VOXEL * voxel_counts).clip(max=_MAX_SAMPLES_PER_GAUSSIAN), 0)
    extra_counts *= min(_MAX_EXTRA_SAMPLES / max(extra_counts.sum(), 1), 1)
    sample_counts = 1 + extra_counts.astype(int)
    masses = 2 * np.pi * gaussians.opacities * voxel_scales[:, 1] * voxel_scales[:, 2] / sample_counts
    # The samples of a huge Gaussian are sparse, and with all of its mass each would make its voxel solid.
    masses *= (_MAX_SAMPLES_PER_GAUSSIAN / voxel_counts).clip(max=1)

    extra_ids = np.repeat(np.arange(len(gaussians)), sample_counts - 1)
    offsets = np.random.default_rng(0).standard_normal((len(extra_ids), 3), np.float32) * scales[extra_ids]
    extra_points = gaussians.positions[extra_ids] + rotate_vectors(gaussians.quats[extra_ids], offsets)
    points = np.concatenate([gaussians.positions, extra_points])
    points *= _compute_contraction(points, contraction_radius) / voxel_size
    gaussian_ids = np.concatenate([np.arange(len(gaussians)), extra_ids])
    return _Samples(points, masses[gaussian_ids], gaussian_ids)


def _sum_neighborhoods(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Add to each of `values` [V] those of its neighbors in `edges` [2, E]."""
    first, second = edges
    return values + np.bincount(first, values[second], len(values)) + np.bincount(second, values[first], len(values))


def _place_probes(surface_points: np.ndarray, cells: _Cells) -> np.ndarray:
    """Return viewpoints [P, 3] in clear space near the scan's `surface_points` [N, 3]."""
    rng = np.random.default_rng(0)
    offsets = rng.normal(size=(_PROBE_CANDIDATE_COUNT, 3))
    offsets *= rng.uniform(*_PROBE_DISTANCES, (len(offsets), 1)) / np.linalg.norm(offsets, axis=1, keepdims=True)
    # Half start from any cell, so that a plain room gets probes too.
    origins = [rng.choice(points, _PROBE_CANDIDATE_COUNT // 2) for points in (surface_points, cells.points)]
    probes = rng.permutation(np.concatenate(origins)) + offsets
    neighbor_ids = find_voxels(cells.keys, compute_voxel_keys(probes, _CELL_SIZE)[:, None] + NEIGHBOR_KEY_OFFSETS)
    nearby_masses = np.where(neighbor_ids >= 0, cells.masses[neighbor_ids], 0).sum(axis=1)
    is_clear = nearby_masses < _MAX_PROBE_OPTICAL_DEPTH * _NEIGHBORHOOD_AREA * _CELL_SIZE**2
    return probes[is_clear][:_PROBE_COUNT]


def _create_panorama(coordinates: np.ndarray, probe: np.ndarray) -> _Panorama:
    """Return the cells at `coordinates` [3, C] as the viewpoint `probe` [3] sees them."""
    row_count, column_count = _PANORAMA_SHAPE
    x, y, z = coordinates - probe[:, None]
    distances = np.sqrt(x * x + y * y + z * z + 1)
    rows = ((z / distances + 1) * (row_count / 2)).astype(int).clip(max=row_count - 1)
    columns = ((np.arctan2(y, x) / np.pi + 1) * (column_count / 2)).astype(int).clip(max=column_count - 1)
    return _Panorama(rows * column_count + columns, distances, _BIN_COUNT / (4 * np.pi) / np.square(distances))


def _find_background(cells: _Cells, panorama: _Panorama) -> np.ndarray:
    """Return the mask [C] of the cells that close the view. There are none if the viewpoint is outside the scan."""
    bins, distances, inverse_areas = panorama
    depths = cells.masses * inverse_areas
    bin_depths = np.bincount(bins, depths, _BIN_COUNT)
    is_opaque = bin_depths > _OPAQUE_OPTICAL_DEPTH
    if is_opaque.mean() < _MIN_ENCLOSED_FRACTION:
        return np.zeros(len(bins), bool)
    solid_depths = np.bincount(bins, cells.solid_masses * inverse_areas, _BIN_COUNT)
    is_needed = is_opaque & (np.exp(-solid_depths) - np.exp(-bin_depths) > _MIN_BACKGROUND_TRANSMITTANCE)
    mean_distances = np.bincount(bins, depths * distances, _BIN_COUNT) / bin_depths.clip(1e-30)
    return distances > np.where(is_needed, _MIN_BACKGROUND_DISTANCE * mean_distances, np.inf)[bins]


def _find_visible(cells: _Cells, panorama: _Panorama) -> np.ndarray:
    """Return the mask [C] of the cells that nothing solid hides."""
    shells = (np.log2(panorama.distances) * _SHELLS_PER_OCTAVE).astype(int).clip(max=_SHELL_COUNT - 1)
    indices = panorama.bins * _SHELL_COUNT + shells
    depths = np.bincount(indices, cells.solid_masses * panorama.inverse_areas, _BIN_COUNT * _SHELL_COUNT)
    return depths.reshape(_BIN_COUNT, _SHELL_COUNT).cumsum(axis=1).take(indices) < _MAX_VISIBLE_OPTICAL_DEPTH


def _find_removable_cells(cells: _Cells, probes: np.ndarray) -> np.ndarray:
    """Return the mask [C] of the cells that some of `probes` [P, 3] see, and that none needs as a background."""
    coordinates = np.ascontiguousarray(cells.points.T)
    is_background = np.zeros(len(cells.keys), bool)
    view_counts = np.zeros(len(cells.keys), int)
    for probe in probes.astype(np.float32):
        panorama = _create_panorama(coordinates, probe)
        is_background |= _find_background(cells, panorama)
        view_counts += _find_visible(cells, panorama)
    return (view_counts >= _MIN_VIEW_COUNT) & ~is_background


def _group_voxels(points: np.ndarray, masses: np.ndarray, is_solid: np.ndarray) -> tuple[_Cells, np.ndarray]:
    """Return the cells that hold the voxels at `points` [V, 3], and the index [V] of each voxel's cell."""
    keys, cell_ids = np.unique(compute_voxel_keys(points, _CELL_SIZE), return_inverse=True)
    cell_points = np.empty((len(keys), 3), np.float32)
    cell_points[cell_ids] = points
    return _Cells(keys, cell_points, np.bincount(cell_ids, masses), np.bincount(cell_ids, masses * is_solid)), cell_ids


def _compute_pixel_ids(points: np.ndarray, image_axes: np.ndarray) -> np.ndarray:
    """Return the flat pixel index [N] of `points` [N, 3] in an orthographic image along `image_axes` [2, 3]."""
    pixels = (points @ image_axes.T / _PIXEL_SIZE + _IMAGE_SIZE / 2).clip(0, _IMAGE_SIZE - 1).astype(int)
    return pixels[:, 0] * _IMAGE_SIZE + pixels[:, 1]


def _find_backing(samples: _Samples, kept_points: np.ndarray, kept_masses: np.ndarray) -> np.ndarray:
    """Return the ids of the Gaussians in `samples` whose removal would open a hole in the rest's silhouette.

    Training often leaves a plain surface translucent, with its color in blobs far behind it.
    """
    window_mask = np.abs(np.subtract.outer(np.arange(_IMAGE_SIZE), np.arange(_IMAGE_SIZE))) <= _HOLE_RADIUS
    box_filter = (window_mask / (2 * _HOLE_RADIUS + 1)).astype(np.float32)
    ids, labels, sample_counts = np.unique(samples.gaussian_ids, return_inverse=True, return_counts=True)
    is_backing = np.zeros(len(ids), bool)
    for direction in create_fibonacci_directions(_SILHOUETTE_COUNT, ElevationRange(0, 90)):
        image_axes = compute_z_up_rotation(direction)[:2].astype(np.float32)
        pixel_ids = _compute_pixel_ids(samples.points, image_axes)
        depths = np.bincount(_compute_pixel_ids(kept_points, image_axes), kept_masses, _IMAGE_SIZE**2) / _PIXEL_SIZE**2
        total_depths = depths + np.bincount(pixel_ids, samples.masses, _IMAGE_SIZE**2) / _PIXEL_SIZE**2
        is_covered = (depths > _OPAQUE_OPTICAL_DEPTH).reshape(_IMAGE_SIZE, _IMAGE_SIZE).astype(np.float32)
        is_interior = (box_filter @ is_covered @ box_filter).ravel() > _MIN_INTERIOR_FRACTION
        is_hole = is_interior & (np.exp(-depths) - np.exp(-total_depths) > _MIN_HOLE_TRANSMITTANCE)
        is_backing |= np.bincount(labels, is_hole[pixel_ids], len(ids)) > _MIN_BACKING_FRACTION * sample_counts
    return ids[is_backing]


def find_haze(gaussians: ActivatedSplats, is_surface: np.ndarray, radius: float, level: float) -> np.ndarray:
    """Return the mask [N] of haze.

    Args:
        gaussians: The scan, centered on the origin.
        is_surface: The mask [N] of the Gaussians that are opaque enough to count as detail. It is not empty.
        radius: The result of `compute_scan_radius`.
        level: Multiplies the density up to which space counts as haze.
    """
    if not level or not radius:
        return np.zeros(len(gaussians), bool)
    median_scale = float(np.exp(np.median(gaussians.log_scales[is_surface].max(axis=1))))
    voxel_size = max(_VOXEL_SIZE * radius, _MIN_VOXEL_SCALES * median_scale)
    samples = _sample_gaussians(gaussians, voxel_size, _CONTRACTION_RADIUS * radius)
    keys, voxel_ids = np.unique(compute_voxel_keys(samples.points, 1), return_inverse=True)
    edges = find_adjacent_voxels(keys)
    masses = np.bincount(voxel_ids, samples.masses)
    optical_depths = _sum_neighborhoods(masses, edges) / _NEIGHBORHOOD_AREA
    surface_ids = np.flatnonzero(is_surface)  # a Gaussian's first sample is its center
    center_counts = _sum_neighborhoods(np.bincount(voxel_ids[surface_ids], minlength=len(keys)), edges)
    median_count = np.median(center_counts[voxel_ids[surface_ids]])
    solid_depth = min(_SOLID_OPTICAL_DEPTH, _SOLID_DEPTH_FRACTION * np.median(optical_depths[voxel_ids[surface_ids]]))
    is_solid = (optical_depths > level * solid_depth) | (center_counts > level * _DETAIL_FRACTION * median_count)

    voxel_points = np.empty((len(keys), 3), np.float32)
    voxel_points[voxel_ids] = samples.points
    cells, cell_ids = _group_voxels(voxel_points, masses, is_solid)
    is_kept = is_solid | ~_find_removable_cells(cells, _place_probes(samples.points[surface_ids], cells))[cell_ids]
    kept_fractions = np.bincount(samples.gaussian_ids, is_kept[voxel_ids]) / np.bincount(samples.gaussian_ids)
    logger.debug("Of %d voxels, %d are solid, and %d are kept.", len(keys), is_solid.sum(), is_kept.sum())
    # A wire or a mast is too thin to be solid, but its Gaussians are sharp and have neighbors.
    is_sharp = np.median(gaussians.log_scales, axis=1) < np.log(_MAX_SHARP_SCALES * median_scale)
    is_thin_structure = is_sharp & (
        center_counts[voxel_ids[: len(gaussians)]] >= int(level * _STRUCTURE_FRACTION * median_count)
    )
    is_haze = (kept_fractions < _MAX_SOLID_FRACTION) & ~is_thin_structure

    is_dense_haze = is_haze & (gaussians.opacities > _MIN_BACKING_OPACITY)
    kept_masses = np.bincount(voxel_ids, samples.masses * ~is_haze[samples.gaussian_ids])
    dense_samples = _Samples(*(values[is_dense_haze[samples.gaussian_ids]] for values in samples))
    is_haze[_find_backing(dense_samples, voxel_points, kept_masses)] = False
    return is_haze
