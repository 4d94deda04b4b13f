"""Random cameras that a person might use: each faces a part of the asset, from free space above the ground."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from splatward_core import Camera
from splatward_core.scene.camera_rig import ElevationRange, create_fibonacci_directions

from .occupancy import OccupancyGrid
from .proxy import SceneProxy

_FOV_DEGREES = 60
_PART_FRACTION_RANGE = (0.002, 1.0)  # of the asset's Gaussians, drawn log-uniformly
_MIN_PART_RADIUS = 6  # in sizes of the anchor: a closer view shows single Gaussians
_DISTANCE_RANGE = (1.0, 2.4)  # in radii of the part
_ELEVATION_RANGE_DEGREES = (-20, 45)
_RANDOM_VALUE_COUNT = 4  # for each candidate
_SURFACE_THICKNESS_VOXELS = 2.5
_OCCLUDER_DISTANCE_FRACTION = 0.75  # a camera stops at this fraction of the distance to an obstacle
_MIN_DISTANCE = 0.6  # from the anchor, in radii of the part
_MIN_CLEARANCE_VOXELS = 1.0
_RAY_COUNT = 48
_STEEP_RAY_SINE = 0.7
_MIN_ENCLOSED_FRACTION = 0.6  # of all directions; at most half are blocked outside an asset's convex hull
_MIN_FLOOR_FRACTION = 0.8  # of the steep downward rays
_EXTENT_QUANTILE = 0.75  # of the rays' lengths, which measures the space around a camera
_MIN_RELATIVE_EXTENT = 1 / 3  # of the median enclosed camera's: a smaller space is a cavity, as in furniture
_MAX_TYPICAL_EXTENT = 2  # in median radii of the asset: the space under a backdrop does not make a room a cavity

_SOURCE_DEPTH_QUANTILE = 0.1
_MAX_SOURCE_OFFSET = 0.15  # along each axis of the image, as a fraction of the depth at that quantile
_MAX_SOURCE_ZOOM = 2.5


@dataclass(frozen=True, eq=False)
class Candidate:
    camera: Camera
    anchor_id: int  # the proxy's Gaussian that the camera was aimed by
    is_enclosed: bool = False  # surfaces surround the camera, as in a room or a street
    has_floor: bool = False


def _sample_anchors(proxy: SceneProxy, draws: range, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an anchor [C] for each of `draws`, and uniform values [4, C] that depend on `seed` and on its row."""
    repetitions, indices = np.divmod(np.array(draws), len(proxy.surface_ids))
    anchor_ids = proxy.surface_ids[indices]
    keys = zip(proxy.rows[anchor_ids].tolist(), repetitions.tolist(), strict=True)
    values = [np.random.default_rng([seed, *key]).random(_RANDOM_VALUE_COUNT) for key in keys]
    return anchor_ids, np.transpose(values)


def _interpolate(bounds: tuple[float, float] | np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return bounds[0] + (bounds[1] - bounds[0]) * fractions


def _measure_parts(proxy: SceneProxy, anchor_ids: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid [C, 3] and the radius [C] of the nearest `fractions` [C] of the asset to each anchor."""
    points = proxy.positions[proxy.surface_ids]
    centroids = np.empty((len(anchor_ids), 3))
    radii = np.empty(len(anchor_ids))
    for index, (anchor_id, fraction) in enumerate(zip(anchor_ids, fractions, strict=True)):
        distances = cdist(proxy.positions[anchor_id, None], points)[0]
        count = math.ceil(fraction * len(points))
        part = points[np.argpartition(distances, count - 1)[:count]]
        centroids[index] = part.mean(axis=0)
        radii[index] = cdist(centroids[index, None], part).max()
    return centroids, np.maximum(radii, _MIN_PART_RADIUS * np.exp(proxy.log_sizes[anchor_ids], dtype=float))


class _Surroundings(NamedTuple):
    """Masks [C] that describe the space around each camera."""

    is_usable: np.ndarray  # in free space, above the ground, and not in a cavity
    is_enclosed: np.ndarray
    has_floor: np.ndarray


def _inspect_surroundings(
    proxy: SceneProxy, grid: OccupancyGrid, positions: np.ndarray, anchor_distances: np.ndarray
) -> _Surroundings:
    """Cast rays in all directions from each of `positions` [C, 3]."""
    directions = create_fibonacci_directions(_RAY_COUNT, ElevationRange(-90, 90))
    origins = np.repeat(positions, _RAY_COUNT, axis=0)
    distances = grid.cast_rays(origins, np.tile(directions @ grid.rotation, (len(positions), 1)))
    distances = distances.reshape(-1, _RAY_COUNT)
    is_hit = np.isfinite(distances)
    is_enclosed = is_hit.mean(axis=1) > _MIN_ENCLOSED_FRACTION
    has_floor = is_hit[:, directions[:, 2] < -_STEEP_RAY_SINE].mean(axis=1) > _MIN_FLOOR_FRACTION

    # A surface that is close above a camera with nothing below it is the ground. A distant one is the sky.
    is_roofed = np.median(distances[:, directions[:, 2] > _STEEP_RAY_SINE], axis=1) < anchor_distances
    voxel_sizes = grid.get_voxel_sizes(positions)
    is_above_ground = (positions @ proxy.up > proxy.height_range[0] + voxel_sizes) & (has_floor | ~is_roofed)
    is_usable = is_above_ground & (distances.min(axis=1) > _MIN_CLEARANCE_VOXELS * voxel_sizes)

    extents = np.quantile(distances, _EXTENT_QUANTILE, axis=1, method="lower")
    finite_extents = extents[is_usable & np.isfinite(extents)]
    if len(finite_extents):
        typical_extent = min(np.median(finite_extents), _MAX_TYPICAL_EXTENT * grid.median_radius)
        is_usable &= extents > _MIN_RELATIVE_EXTENT * typical_extent
    return _Surroundings(is_usable, is_enclosed & has_floor, has_floor)


def sample_candidates(proxy: SceneProxy, grid: OccupancyGrid, draws: range, seed: int) -> list[Candidate]:
    """Draw a camera for each of `draws`, from close-ups to whole views, and return those that can be used."""
    anchor_ids, (part_values, distance_values, elevation_values, azimuth_values) = _sample_anchors(proxy, draws, seed)
    anchors = proxy.positions[anchor_ids]
    part_fractions = np.exp(_interpolate(np.log(_PART_FRACTION_RANGE), part_values))
    centroids, radii = _measure_parts(proxy, anchor_ids, part_fractions)
    radii = np.maximum(radii, grid.get_voxel_sizes(anchors))
    elevations = np.radians(_interpolate(_ELEVATION_RANGE_DEGREES, elevation_values))
    azimuths = 2 * math.pi * azimuth_values
    directions = np.stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)], axis=1) @ grid.rotation
    directions *= np.cos(elevations)[:, None]
    offsets = centroids - anchors + directions * (radii * _interpolate(_DISTANCE_RANGE, distance_values))[:, None]

    # The camera backs away from its anchor, and stops before an obstacle such as the opposite wall.
    full_distances = np.linalg.norm(offsets, axis=1)
    ray_directions = offsets / full_distances[:, None]
    free_distances = _OCCLUDER_DISTANCE_FRACTION * grid.cast_rays(anchors, ray_directions, _SURFACE_THICKNESS_VOXELS)
    distances = np.minimum(full_distances, free_distances)
    positions = anchors + ray_directions * distances[:, None]
    targets = anchors + (centroids - anchors) * (distances / full_distances)[:, None]

    indices = np.flatnonzero(distances > _MIN_DISTANCE * radii)
    surroundings = _inspect_surroundings(proxy, grid, positions[indices], distances[indices])
    candidates = []
    for index, is_usable, is_enclosed, has_floor in zip(indices, *surroundings, strict=True):
        if is_usable:
            camera = Camera.from_look_at(positions[index], targets[index], proxy.up, fov=_FOV_DEGREES)
            candidates.append(Candidate(camera, anchor_ids[index], is_enclosed, has_floor))
    return candidates


def sample_source_candidates(proxy: SceneProxy, source: Camera, draws: range, seed: int) -> list[Candidate]:
    """Draw a camera for each of `draws` near `source`, from whose one photo the asset was predicted."""
    anchor_ids, (zoom_values, *offset_values) = _sample_anchors(proxy, draws, seed)
    _, depths = source.project(proxy.positions[proxy.surface_ids])
    max_offset = _MAX_SOURCE_OFFSET * np.quantile(depths, _SOURCE_DEPTH_QUANTILE)
    positions = source.position + max_offset * (2 * np.transpose(offset_values) - 1) @ source.rotation.T
    candidates = []
    for anchor_id, position, zoom in zip(anchor_ids, positions, _MAX_SOURCE_ZOOM**zoom_values, strict=True):
        # A narrower view turns further toward its anchor, and so stays within the photo.
        anchor = proxy.positions[anchor_id]
        axis_point = source.position + source.rotation[:, 2] * source.project(anchor[None])[1]
        target = anchor + (axis_point - anchor) / zoom
        rotation = Camera.from_look_at(position, target, -source.rotation[:, 1]).rotation
        candidates.append(Candidate(replace(source, position=position, rotation=rotation).with_zoom(zoom), anchor_id))
    return candidates
