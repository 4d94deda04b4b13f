"""Turntables: a camera that turns about the up axis, around an object or in place inside a room."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from .camera import Camera
from .camera_rig import compute_z_up_rotation, sample_surface_points
from .scene_layout import BOUNDS_QUANTILES, compute_subject_mask, sample_surface_splats
from .splats import Splats

logger = logging.getLogger(__name__)

_MIN_OBJECT_FRACTION = 0.5  # of the scene's surface: a camera that has less in its frustum is inside the scene
_PIVOT_QUANTILES = (0.01, 0.99)

_ORBIT_FOV_DEGREES = 30  # across the shorter side of the image
_ORBIT_ELEVATION_DEGREES = 15
_ROOM_FOV_DEGREES = 65
_ROOM_ELEVATION_DEGREES = 8
_FRAMING_QUANTILE = 0.999
_FRAMING_MARGIN = 1.12
_MARGIN_SIGMAS = 2
_FRAMING_AZIMUTH_COUNT = 24
_MIN_LOG_SIZE = math.log(1e-6)
_MAX_WHOLE_SCENE_DISTANCE_RATIO = 1.4  # an orbit grows by up to this factor to frame sparse parts, such as a base

_CORE_FRACTIONS = (0.6, 0.3)  # of the subject: the closer orbits frame this many of its most central points
_ROOM_POSITION_QUANTILES = (0.2, 0.35, 0.5, 0.65, 0.8)  # along each horizontal axis
_MIN_SCORE_RATIO = 1.5  # by which another candidate must exceed the orbit around the whole subject
_FINE_SIZE_QUANTILE = 0.25  # a larger Gaussian counts for less, in inverse proportion to its size
_SCORE_POINT_COUNT = 20_000
_SCORE_AZIMUTH_COUNT = 6
_SCORE_LEVEL_COUNT = 6  # of the depth pyramid
_SCORE_RESOLUTION = 2**_SCORE_LEVEL_COUNT
_DEPTH_TOLERANCE = 0.03  # relative


class _Occluders(NamedTuple):
    points: np.ndarray  # [M, 3]
    radii: np.ndarray  # [M]


@dataclass(frozen=True)
class Turntable:
    """A camera, and the axis that it turns about. The axis passes through `pivot` in the direction `up`."""

    camera: Camera
    pivot: np.ndarray  # [3]
    up: np.ndarray  # [3], of unit length

    @classmethod
    def from_camera(cls, splats: Splats, camera: Camera) -> Self:
        """Start at `camera`, and turn around the object that it shows, or in place if it is inside the scene."""
        points = sample_surface_points(splats)
        is_in_frustum = camera.compute_frustum_mask(points)
        if is_in_frustum.mean() <= _MIN_OBJECT_FRACTION:
            return cls(camera, camera.position, splats.up)
        return cls(camera, np.quantile(points[is_in_frustum], _PIVOT_QUANTILES, axis=0).mean(axis=0), splats.up)

    def create_camera(self, degrees: float) -> Camera:
        """Return the camera after a turn of `degrees`, which is counterclockwise from above."""
        cos = math.cos(math.radians(degrees))
        sin = math.sin(math.radians(degrees))
        z_up_rotation = compute_z_up_rotation(self.up)
        rotation = z_up_rotation.T @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ z_up_rotation
        position = self.pivot + rotation @ (self.camera.position - self.pivot)
        return replace(self.camera, rotation=rotation @ self.camera.rotation, position=position)

    def create_loop(self, frame_count: int) -> list[Camera]:
        """Return the cameras of one revolution. The frame after the last is the first, so the loop has no seam."""
        return [self.create_camera(360 * index / frame_count) for index in range(frame_count)]


def turn_camera(splats: Splats, camera: Camera, angles: Iterable[float]) -> list[Camera]:
    """Return the cameras of `Turntable.from_camera` at each of `angles` degrees."""
    turntable = Turntable.from_camera(splats, camera)
    return [turntable.create_camera(angle) for angle in angles]


def _create_front_camera(
    target: np.ndarray, up: np.ndarray, size: tuple[int, int], fov_degrees: float, elevation_degrees: float
) -> Camera:
    """Return a camera at `target` with the direction of Blender's front view, tilted down by `elevation_degrees`."""
    elevation = math.radians(elevation_degrees)
    forward = np.array([0, math.cos(elevation), -math.sin(elevation)]) @ compute_z_up_rotation(up)
    camera = Camera.from_look_at(np.zeros(3), forward, up, fov=fov_degrees, size=min(size))
    width, height = size
    return replace(camera, name="turntable", width=width, height=height, cx=width / 2, cy=height / 2, position=target)


def _create_orbit(points: np.ndarray, margin: float, up: np.ndarray, size: tuple[int, int]) -> Turntable:
    """Return the closest orbit that keeps `points` [N, 3], grown by the distance `margin`, in the image."""
    z_up_rotation = compute_z_up_rotation(up)
    pivot = np.quantile(points @ z_up_rotation.T, BOUNDS_QUANTILES, axis=0).mean(axis=0) @ z_up_rotation
    camera = _create_front_camera(pivot, up, size, _ORBIT_FOV_DEGREES, _ORBIT_ELEVATION_DEGREES)
    half_fov_tangents = np.array(size) / (2 * camera.fx * _FRAMING_MARGIN)
    distance = 0.0
    for view in Turntable(camera, pivot, up).create_loop(_FRAMING_AZIMUTH_COUNT):
        camera_points = (points - pivot) @ view.rotation
        required_depths = ((np.abs(camera_points[:, :2]) + margin) / half_fov_tangents).max(axis=1)
        distance = max(distance, float(np.quantile(required_depths - camera_points[:, 2], _FRAMING_QUANTILE)))
    position = pivot - distance * camera.rotation[:, 2]
    near = Camera.from_look_at(position, pivot, up).near
    return Turntable(replace(camera, position=position, near=near), pivot, up)


def _create_subject_orbit(
    points: np.ndarray, subject_points: np.ndarray, margin: float, up: np.ndarray, size: tuple[int, int]
) -> Turntable:
    """Return the orbit around all `points` [N, 3], or around `subject_points` [M, 3] if that is much closer."""
    orbits = [_create_orbit(framed_points, margin, up, size) for framed_points in (points, subject_points)]
    scene_distance, subject_distance = (np.linalg.norm(orbit.camera.position - orbit.pivot) for orbit in orbits)
    return orbits[0] if scene_distance <= _MAX_WHOLE_SCENE_DISTANCE_RATIO * subject_distance else orbits[1]


def _iterate_core_orbits(
    points: np.ndarray, margin: float, up: np.ndarray, size: tuple[int, int]
) -> Iterator[Turntable]:
    """Yield orbits around the central parts of `points` [N, 3], which may fit inside a background shell."""
    for fraction in _CORE_FRACTIONS:
        core_points = points
        for _ in range(3):  # Each pass moves the center towards the densest part.
            distances = np.linalg.norm(points - np.median(core_points, axis=0), axis=1)
            core_points = points[distances <= np.quantile(distances, fraction)]
        yield _create_orbit(core_points, margin, up, size)


def _iterate_room_turntables(points: np.ndarray, up: np.ndarray, size: tuple[int, int]) -> Iterator[Turntable]:
    """Yield cameras that turn in place, on a horizontal grid at half the height of `points` [N, 3]."""
    z_up_rotation = compute_z_up_rotation(up)
    z_up_points = points @ z_up_rotation.T
    height = np.quantile(z_up_points[:, 2], _PIVOT_QUANTILES).mean()
    xs, ys = np.quantile(z_up_points[:, :2], _ROOM_POSITION_QUANTILES, axis=0).T
    for x in xs:
        for y in ys:
            position = np.array([x, y, height]) @ z_up_rotation
            camera = _create_front_camera(position, up, size, _ROOM_FOV_DEGREES, _ROOM_ELEVATION_DEGREES)
            yield Turntable(camera, position, up)


def _sample_occluders(splats: Splats, stride: int) -> _Occluders:
    """Sample the Gaussians in proportion to their opaque area, and enlarge each to stand for those that are left out.

    A uniform sample would hit or miss by chance the few huge Gaussians that hide a room from the outside.
    """
    indices = np.flatnonzero(splats.valid_mask)
    log_areas = np.sort(splats.log_scales[indices].clip(_MIN_LOG_SIZE, -_MIN_LOG_SIZE), axis=1)[:, 1:].sum(axis=1)
    areas = stride * np.exp(log_areas, dtype=float) * (0.5 + 0.5 * np.tanh(splats.opacity_logits[indices] / 2))
    # This is priority sampling (Duffield, Lund and Thorup 2007).
    priorities = areas / (1 - np.random.default_rng(0).random(len(areas)))
    threshold = 0.0
    if len(areas) > _SCORE_POINT_COUNT:
        threshold = np.partition(priorities, -_SCORE_POINT_COUNT - 1)[-_SCORE_POINT_COUNT - 1]
    is_sampled = priorities > threshold
    points = splats.take(indices[is_sampled]).positions.astype(float)
    return _Occluders(points, np.sqrt(areas[is_sampled].clip(threshold)))


def _create_depth_pyramid(camera: Camera, occluders: _Occluders) -> np.ndarray:
    """Draw each occluder as a square, in the level [levels, H, W] whose pixels have its size."""
    is_in_frustum = camera.compute_frustum_mask(occluders.points)
    pixels, depths = camera.project(occluders.points[is_in_frustum])
    radii = occluders.radii[is_in_frustum]
    columns, rows = pixels.astype(int).T
    levels = np.log2((2 * radii * camera.fx / depths).clip(1, _SCORE_RESOLUTION)).round().astype(int)
    pyramid = np.full((_SCORE_LEVEL_COUNT + 1, _SCORE_RESOLUTION, _SCORE_RESOLUTION), np.inf)
    np.minimum.at(pyramid, (levels, rows >> levels, columns >> levels), depths + radii)
    return pyramid


def _sum_visible_weights(camera: Camera, points: np.ndarray, weights: np.ndarray, occluders: _Occluders) -> float:
    """Sum the `weights` [N] of the `points` [N, 3] that `camera` sees."""
    camera = camera.with_resolution(_SCORE_RESOLUTION)
    pyramid = _create_depth_pyramid(camera, occluders)
    is_in_frustum = camera.compute_frustum_mask(points)
    pixels, depths = camera.project(points[is_in_frustum])
    columns, rows = pixels.astype(int).T
    occluder_depths = np.min([image[rows >> level, columns >> level] for level, image in enumerate(pyramid)], axis=0)
    return float(weights[is_in_frustum][depths <= occluder_depths * (1 + _DEPTH_TOLERANCE)].sum())


def _score_turntable(turntable: Turntable, points: np.ndarray, weights: np.ndarray, occluders: _Occluders) -> float:
    """Return the geometric mean of the views' visible weights, so that one obstructed direction lowers the score."""
    cameras = turntable.create_loop(_SCORE_AZIMUTH_COUNT)
    view_scores = [_sum_visible_weights(camera, points, weights, occluders) for camera in cameras]
    return float(np.exp(np.log1p(view_scores).mean()))


def plan_turntable(splats: Splats, size: tuple[int, int], kind: str = "auto", stride: int = 1) -> Turntable:
    """Return the turntable that shows the most of the scene, for images of `size` (width, height).

    `kind` is "object", "room" or "auto". If `splats` is a subsample, it has one of every `stride` Gaussians.
    The side that the scanner saw has many fine Gaussians, and the back of a wall has few, so good views score higher.
    """
    surface_splats = sample_surface_splats(splats)
    points = surface_splats.positions[:_SCORE_POINT_COUNT].astype(float)
    log_sizes = np.median(surface_splats.log_scales[:_SCORE_POINT_COUNT].astype(float), axis=1)
    sizes = np.exp(log_sizes.clip(_MIN_LOG_SIZE, -_MIN_LOG_SIZE))
    occluders = _sample_occluders(splats, stride)
    weights = np.minimum(np.quantile(sizes, _FINE_SIZE_QUANTILE) / sizes, 1)
    subject_points = points[compute_subject_mask(points)]
    margin = _MARGIN_SIGMAS * float(np.quantile(sizes, _FINE_SIZE_QUANTILE))

    orbit = _create_subject_orbit(points, subject_points, margin, splats.up, size)
    candidates = [] if kind == "room" else [orbit, *_iterate_core_orbits(subject_points, margin, splats.up, size)]
    if kind != "object":
        candidates += _iterate_room_turntables(subject_points, splats.up, size)
    scores = [_score_turntable(candidate, points, weights, occluders) for candidate in candidates]
    logger.debug("Turntable scores for kind=%s: %s", kind, np.round(scores))
    if kind != "room":
        scores[0] *= _MIN_SCORE_RATIO
    return candidates[int(np.argmax(scores))]
