"""Training and held-out cameras, either placed automatically or split from the user's cameras."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import SplatwardError
from .camera import Camera
from .scene_layout import BOUNDS_QUANTILES, compute_subject_mask, has_ground, is_room, sample_surface_splats
from .splats import Splats

logger = logging.getLogger(__name__)


class ElevationRange(NamedTuple):
    min_degrees: float
    max_degrees: float


TRAINING_VIEW_COUNT = 24
HELD_OUT_VIEW_COUNT = 4
MIN_COVERAGE = 0.7  # a rig with a lower `CameraRig.coverage` leaves much of the asset unprotected
ASSET_NOT_VISIBLE_MESSAGE = (
    "None of the cameras sees the asset: check that they belong to this scene, or omit them for an automatic rig."
)

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_OBJECT_FOV_DEGREES = 40
_ROOM_FOV_DEGREES = 70
_ROOM_ELEVATIONS = ElevationRange(-55, 55)
_GROUNDED_OBJECT_ELEVATIONS = ElevationRange(0, 70)
_FREE_OBJECT_ELEVATIONS = ElevationRange(-30, 70)
_HELD_OUT_ELEVATIONS = ElevationRange(0, 45)
_HELD_OUT_START_AZIMUTH = 1.1  # radians; that of the training views is 0
_ROOM_CAMERA_OFFSETS = (0.15, 0.15, 0.05)  # from the center, as fractions of the bounding box
_RADIUS_QUANTILE = 0.995
_RADIUS_MARGIN = 2  # in median Gaussian sizes
_MIN_LOG_SIZE = -60

_SURFACE_POINT_COUNT = 10_000
_SPAN_QUANTILES = (0.01, 0.99)
_MIN_IMAGE_SPAN = 0.25  # of an image's side: cameras in which the asset spans less hardly see it
_MAX_CHECKED_CAMERAS = 64
_SAME_CAMERA_TOLERANCE = 1e-3
_MIN_CAMERAS_TO_HOLD_OUT = 8 * HELD_OUT_VIEW_COUNT
_HELD_OUT_ORBIT_DEGREES = ((15, 5), (-15, 5), (-12, -8), (12, -8))  # right and up, for each held-out view


@dataclass(frozen=True)
class CameraRig:
    """The cameras on which a job optimizes, and those on which its result is measured."""

    training: list[Camera]
    held_out: list[Camera]
    kind: str  # "object", "room", "planned" or "given"
    # The fraction of what independently planned cameras show that `training` reaches, or None if it was not measured.
    coverage: float | None = None
    # The number of views that the asset's surface needs, or None if it is an object that an orbit covers.
    required_view_count: int | None = None


def create_fibonacci_directions(count: int, elevations: ElevationRange, start_azimuth: float = 0) -> np.ndarray:
    """Return z-up unit vectors [count, 3] on a spherical Fibonacci lattice within `elevations`, by azimuth."""
    min_height, max_height = np.sin(np.radians(elevations))
    heights = min_height + (max_height - min_height) * (np.arange(count) + 0.5) / count
    azimuths = start_azimuth + np.arange(count) * _GOLDEN_ANGLE
    radii = np.sqrt(1 - heights**2)
    directions = np.stack([np.cos(azimuths) * radii, np.sin(azimuths) * radii, heights], axis=1)
    return directions[np.argsort(azimuths % (2 * math.pi))]


def compute_z_up_rotation(up: np.ndarray) -> np.ndarray:
    """Return the rotation [3, 3] that maps the unit vector `up` to +Z, about the X axis where that is possible."""
    right = np.array([0.0, 1.0, 0.0] if np.abs(up).argmax() == 0 else [1.0, 0.0, 0.0])
    right -= (right @ up) * up
    right /= np.linalg.norm(right)
    return np.stack([right, np.cross(up, right), up]) + 0.0  # adding zero turns -0.0 into 0.0


def compute_negative_y_up_matrix(up: np.ndarray) -> np.ndarray:
    """Return the rotation [4, 4] that maps the unit vector `up` to -Y, which is a PLY's default."""
    matrix = np.eye(4)
    matrix[:3, :3] = compute_z_up_rotation(np.array([0.0, -1, 0])).T @ compute_z_up_rotation(up)
    return matrix


def create_automatic_rig(splats: Splats, kind: str = "auto", views: int = TRAINING_VIEW_COUNT) -> CameraRig:
    """Place `views` training cameras around an object or inside a room, in order of azimuth.

    `kind` is "object", "room", or "auto" to detect which of them the scan is.
    """
    surface_splats = sample_surface_splats(splats)
    z_up_rotation = compute_z_up_rotation(splats.up)
    points = surface_splats.positions.astype(float) @ z_up_rotation.T
    subject_mask = compute_subject_mask(points)
    points = points[subject_mask]
    log_sizes = surface_splats.log_scales[subject_mask].max(axis=1).clip(_MIN_LOG_SIZE)
    box_min, box_max = np.quantile(points, BOUNDS_QUANTILES, axis=0)
    center = (box_min + box_max) / 2
    centered_points = points - center
    radius = np.quantile(np.linalg.norm(centered_points, axis=1), _RADIUS_QUANTILE)
    radius += _RADIUS_MARGIN * np.exp(np.median(log_sizes))
    if kind == "auto":
        kind = "room" if is_room(centered_points, log_sizes) else "object"

    def create_camera(name: str, direction: np.ndarray) -> Camera:
        if kind == "room":
            # The camera looks across the center from behind it, so that the views differ in position too.
            position = center - direction * (box_max - box_min) * _ROOM_CAMERA_OFFSETS
            target = position + direction * radius
            fov = _ROOM_FOV_DEGREES
        else:
            position = center + direction * radius / math.sin(math.radians(_OBJECT_FOV_DEGREES) / 2)
            target = center
            fov = _OBJECT_FOV_DEGREES
        camera = Camera.from_look_at(position @ z_up_rotation, target @ z_up_rotation, z_up_rotation[2], fov=fov)
        return replace(camera, name=name)

    if kind == "room":
        elevations = _ROOM_ELEVATIONS
    elif has_ground(centered_points):
        elevations = _GROUNDED_OBJECT_ELEVATIONS
    else:
        elevations = _FREE_OBJECT_ELEVATIONS
    logger.debug("Automatic rig: kind=%s, radius=%.4g, elevations from %g to %g degrees", kind, radius, *elevations)
    training_directions = create_fibonacci_directions(views, elevations)
    held_out_directions = create_fibonacci_directions(
        HELD_OUT_VIEW_COUNT, _HELD_OUT_ELEVATIONS, _HELD_OUT_START_AZIMUTH
    )
    training = [create_camera(f"view_{index:02}", direction) for index, direction in enumerate(training_directions)]
    held_out = [create_camera(f"held_out_{index}", direction) for index, direction in enumerate(held_out_directions)]
    return CameraRig(training, held_out, kind)


def sample_surface_points(splats: Splats) -> np.ndarray:
    """Return a deterministic sample [M, 3] of positions on the asset's surfaces."""
    return sample_surface_splats(splats).positions[:_SURFACE_POINT_COUNT]


def compute_focus_point(camera: Camera, points: np.ndarray) -> np.ndarray | None:
    """Return the point on the optical axis at the median depth of the visible `points`, or None if there are none."""
    visible_points = points[camera.compute_frustum_mask(points)]
    if not len(visible_points):
        return None
    _, depths = camera.project(visible_points)
    return camera.position + camera.rotation[:, 2] * np.median(depths)


def _measure_image_span(camera: Camera, visible_points: np.ndarray) -> float:
    """Return the larger of the fractions of the image's width and height that `visible_points` [M, 3] span."""
    pixels, _ = camera.project(visible_points)
    min_pixel, max_pixel = np.quantile(pixels, _SPAN_QUANTILES, axis=0)
    return float(((max_pixel - min_pixel) / (camera.width, camera.height)).max())


def get_camera_notices(splats: Splats, cameras: Sequence[Camera]) -> list[str]:
    """Return a notice if the asset is small in the cameras that see it, as when they are in other axes or units."""
    points = sample_surface_points(splats)
    stride = max(len(cameras) // _MAX_CHECKED_CAMERAS, 1)
    spans = []
    for camera in cameras[::stride]:
        visible_points = points[camera.compute_frustum_mask(points)]
        if len(visible_points):
            spans.append(_measure_image_span(camera, visible_points))
    if not spans or np.median(spans) >= _MIN_IMAGE_SPAN:
        return []
    return [
        f"The cameras hardly see the asset: it spans {np.median(spans):.0%} of a typical image, so they may be in"
        " other axes or units. For a nerfstudio export, copy dataparser_transforms.json beside the cameras' file."
    ]


def create_rig_from_cameras(splats: Splats, cameras: Sequence[Camera]) -> CameraRig:
    """Split the user's `cameras` into training and held-out views, omitting those that do not see the asset.

    If there are many, some of them are held out. If there are few, the user chose each one to be covered, so all are
    training views, and the held-out views are new cameras near them.
    """
    points = sample_surface_points(splats)
    usable_cameras = []
    focus_points = []
    for camera in cameras:
        focus_point = compute_focus_point(camera, points)
        if focus_point is not None:
            usable_cameras.append(camera)
            focus_points.append(focus_point)
    camera_count = len(usable_cameras)
    logger.debug("%d of %d given cameras see the asset", camera_count, len(cameras))
    if not camera_count:
        raise SplatwardError(ASSET_NOT_VISIBLE_MESSAGE)
    held_out_indices = [int((index + 0.5) * camera_count / HELD_OUT_VIEW_COUNT) for index in range(HELD_OUT_VIEW_COUNT)]
    if camera_count >= _MIN_CAMERAS_TO_HOLD_OUT:
        training = [camera for index, camera in enumerate(usable_cameras) if index not in held_out_indices]
        held_out = [usable_cameras[index] for index in held_out_indices]
    else:
        training = usable_cameras
        held_out = [
            usable_cameras[index].with_orbit(focus_points[index], *degrees)
            for index, degrees in zip(held_out_indices, _HELD_OUT_ORBIT_DEGREES, strict=True)
        ]
    return CameraRig(training, held_out, "given")


def are_same_cameras(cameras: Sequence[Camera], others: Sequence[Camera]) -> bool:
    """Return whether both lists have the same poses and fields of view in the same order, to within rounding."""
    if len(cameras) != len(others):
        return False
    rig_size = np.ptp([camera.position for camera in others], axis=0).max()
    return all(
        np.abs(camera.position - other.position).max() <= _SAME_CAMERA_TOLERANCE * rig_size
        and np.abs(camera.rotation - other.rotation).max() <= _SAME_CAMERA_TOLERANCE
        and math.isclose(camera.fx / camera.width, other.fx / other.width, rel_tol=_SAME_CAMERA_TOLERANCE)
        for camera, other in zip(cameras, others, strict=True)
    )
