"""The base of a scan whose centers show no ground: from the flat faces of a pedestal or a room, or from its feet.

A plain face consists of a few large Gaussians, so faces are found by the Gaussians' normals and areas. Z is roughly up.
"""

from typing import NamedTuple

import numpy as np

from .activated_splats import ActivatedSplats
from .camera_rig import ElevationRange, create_fibonacci_directions
from .scene_layout import compute_scan_radius, compute_subject_mask
from .transforms import rotate_vectors

MAX_TILT_DEGREES = 50  # a steeper plane is a wall

_MIN_UP_COSINE = np.cos(np.radians(MAX_TILT_DEGREES))
_MAX_AREA_QUANTILE = 0.99  # so that no single Gaussian makes a face
_SEED_COUNT = 300
_REFIT_COUNT = 8
_MAX_FACE_COUNT = 12
_FACE_DISTANCE = 0.02  # half the thickness of a face, in radii of the scan
_INLIER_COSINE = np.cos(np.radians(25))  # between a face's normal and those of its Gaussians
_MIN_FACE_FRACTION = 0.012
_MIN_FACE_WIDTH = 0.1  # a standard deviation, in radii of the scan
_MIN_LEVEL_COSINE = np.cos(np.radians(4))
_MAX_VERTICAL_SINE = np.sin(np.radians(4))  # of the angle by which a vertical face leans

_LAYER_THICKNESS = 0.03  # in radii of the scan
_MIN_LAYER_FRACTION = 0.3  # of the area of the largest level layer
_MAX_FRACTION_BELOW_FLOOR = 0.25
_BOTTOM_QUANTILE = 0.002

_POSE_COUNT = 1500
_MAX_POSE_POINT_COUNT = 8000
_OUTLIER_COUNT = 2  # the lowest points of a pose, which may lie below its base
_CONTACT_DISTANCE = 0.025  # in radii of the scan
_LATERAL_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_MIN_SUPPORT_RADIUS = 0.08  # in radii of the scan
_MIN_CONTACT_FRACTION = 0.003
_MAX_SUPPORT_GROWTH = 1.4  # at four times the contact distance, where a round bottom doubles its radius


class Plane(NamedTuple):
    point: np.ndarray  # [3]
    normal: np.ndarray  # [3] of unit length

    def compute_heights(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distances [N] of `points` [N, 3] from the plane."""
        return (points - self.point) @ self.normal


class _Face(NamedTuple):
    normal: np.ndarray  # [3] with either sign
    area: float  # as a fraction of the scan's


class _UpFit(NamedTuple):
    up: np.ndarray  # [3]
    level_area: float
    vertical_area: float


class _Surfels(NamedTuple):
    points: np.ndarray  # [N, 3]
    normals: np.ndarray  # [N, 3]
    areas: np.ndarray  # [N] they sum to 1, and favor the Gaussians that are opaque and flat


def _compute_surfels(gaussians: ActivatedSplats, center: np.ndarray, radius: float) -> _Surfels:
    """Return `gaussians` as oriented patches, relative to `center` [3] and in units of `radius`."""
    normals = rotate_vectors(gaussians.quats, np.eye(3)[gaussians.log_scales.argmin(axis=1)])
    shortest, middle, longest = np.exp(np.sort(gaussians.log_scales.astype(float), axis=1)).T
    areas = gaussians.opacities * longest * (middle - shortest)
    areas = areas.clip(max=np.quantile(areas, _MAX_AREA_QUANTILE))
    return _Surfels((gaussians.positions - center) / radius, normals, areas / max(areas.sum(), 1e-300))


def _fit_face(surfels: _Surfels, plane: Plane) -> tuple[Plane, np.ndarray, float]:
    """Refit `plane` to its inliers. Return it with their mask [N], and their standard deviation across the face."""
    for _ in range(_REFIT_COUNT):
        is_inlier = np.abs(plane.compute_heights(surfels.points)) < _FACE_DISTANCE
        is_inlier &= np.abs(surfels.normals @ plane.normal) > _INLIER_COSINE
        areas = surfels.areas[is_inlier]
        if not areas.any():
            return plane, is_inlier, 0
        centroid = np.average(surfels.points[is_inlier], axis=0, weights=areas)
        offsets = surfels.points[is_inlier] - centroid
        variances, axes = np.linalg.eigh(offsets.T * areas @ offsets / areas.sum())
        plane = Plane(centroid, axes[:, 0])
    return plane, is_inlier, float(np.sqrt(abs(variances[1])))


def _find_faces(surfels: _Surfels) -> list[_Face]:
    """Return the large planar patches. This is RANSAC, in which one Gaussian and its normal are a hypothesis."""
    points, normals, areas = surfels
    seed_ids = np.random.default_rng(0).choice(len(points), _SEED_COUNT, p=areas)
    seed_normals = normals[seed_ids].astype(np.float32)
    seed_offsets = (seed_normals * points[seed_ids]).sum(axis=1, keepdims=True, dtype=np.float32)
    inlier_masks = np.abs(seed_normals @ points.T.astype(np.float32) - seed_offsets) < _FACE_DISTANCE  # [seeds, N]
    inlier_masks &= np.abs(seed_normals @ normals.T.astype(np.float32)) > _INLIER_COSINE
    seed_areas = np.array([areas[mask].sum() for mask in inlier_masks])
    faces = []
    for _ in range(_MAX_FACE_COUNT):
        best = seed_areas.argmax()
        seed_plane = Plane(points[seed_ids[best]], normals[seed_ids[best]])
        plane, is_inlier, width = _fit_face(_Surfels(points, normals, areas), seed_plane)
        face_area = areas[is_inlier].sum()
        if face_area > _MIN_FACE_FRACTION and width > _MIN_FACE_WIDTH:
            faces.append(_Face(plane.normal, face_area))
        claimed_ids = np.flatnonzero(is_inlier | inlier_masks[best])
        seed_areas -= inlier_masks[:, claimed_ids] @ areas[claimed_ids]
        areas = areas.copy()
        areas[claimed_ids] = 0
    return faces


def _fit_up_direction(faces: list[_Face], initial_up: np.ndarray) -> _UpFit:
    """Return the least squares up direction of those `faces` that are level or vertical under `initial_up` [3]."""
    residual_matrix = np.zeros((3, 3))
    level_area = vertical_area = 0.0
    for normal, area in faces:
        cosine = abs(normal @ initial_up)
        if cosine < _MAX_VERTICAL_SINE:
            residual_matrix += area * np.outer(normal, normal)
            vertical_area += area
        elif cosine > _MIN_LEVEL_COSINE:
            residual_matrix += area * (np.eye(3) - np.outer(normal, normal))
            level_area += area
    up = np.linalg.eigh(residual_matrix)[1][:, 0]
    return _UpFit(up * np.sign(up[2]), level_area, vertical_area)


def _find_up_direction(faces: list[_Face]) -> np.ndarray | None:
    """Return the up direction [3] that makes the most area level or vertical, or None if `faces` define none.

    It needs faces of both kinds. A single face, or two sides alone, may belong to something that leans.
    """
    fits = [_fit_up_direction(faces, face.normal) for face in faces if abs(face.normal[2]) > _MIN_UP_COSINE]
    fits = [fit for fit in fits if fit.vertical_area]
    # The axes of a box have the same area, and the one nearest to z wins.
    return max(fits, key=lambda fit: (fit.level_area + fit.vertical_area) * fit.up[2]).up if fits else None


def _find_base_height(heights: np.ndarray, level_areas: np.ndarray, areas: np.ndarray) -> float:
    """Return the height of the lowest large level layer if that is a floor, and otherwise of the scan's bottom."""
    order = np.argsort(heights)
    heights = heights[order]
    level_sums = np.concatenate([[0], np.cumsum(level_areas[order])])
    layer_ends = np.searchsorted(heights, heights + _LAYER_THICKNESS, side="right")
    layer_areas = level_sums[layer_ends] - level_sums[:-1]
    start = np.argmax(layer_areas >= _MIN_LAYER_FRACTION * layer_areas.max())
    start += layer_areas[start : layer_ends[start]].argmax()
    if layer_areas[start] and areas[order[:start]].sum() < _MAX_FRACTION_BELOW_FLOOR:
        layer = slice(start, layer_ends[start])
        return float(np.average(heights[layer], weights=level_areas[order[layer]]))
    return float(np.quantile(heights, _BOTTOM_QUANTILE))


def fit_base_to_faces(gaussians: ActivatedSplats) -> Plane | None:
    """Return the base under which the flat faces of `gaussians` are level or vertical, or None if they have too few."""
    center = np.median(gaussians.positions, axis=0).astype(float)
    radius = compute_scan_radius(gaussians.positions)
    if not radius:
        return None
    surfels = _compute_surfels(gaussians, center, radius)
    up = _find_up_direction(_find_faces(surfels)) if surfels.areas.any() else None
    if up is None:
        return None
    level_areas = surfels.areas * (np.abs(surfels.normals @ up) > _INLIER_COSINE)
    return Plane(center + radius * _find_base_height(surfels.points @ up, level_areas, surfels.areas) * up, up)


def _find_contacts(points: np.ndarray, up: np.ndarray, distance: float) -> np.ndarray:
    """Return those of `points` [N, 3] that are within `distance` of the bottom."""
    heights = points @ up
    return points[np.abs(heights - np.partition(heights, _OUTLIER_COUNT)[_OUTLIER_COUNT]) <= distance]


def _compute_support_radius(contacts: np.ndarray, up: np.ndarray) -> float:
    """Return how far the vertical through the origin lies inside the convex hull of `contacts` [M, 3]."""
    right = np.array([up[2], 0, -up[0]]) / np.hypot(up[0], up[2])
    directions = np.outer(right, np.cos(_LATERAL_ANGLES)) + np.outer(np.cross(up, right), np.sin(_LATERAL_ANGLES))
    return float((contacts @ directions).max(axis=0).min())


def fit_base_to_feet(points: np.ndarray) -> Plane | None:
    """Return the plane on which `points` [N, 3] would stand most stably, or None if they would roll or topple."""
    points = points[:_MAX_POSE_POINT_COUNT].astype(float)
    points = points[compute_subject_mask(points)]
    radius = compute_scan_radius(points)
    if len(points) <= _OUTLIER_COUNT or not radius:
        return None
    centroid = points.mean(axis=0)
    points = (points - centroid) / radius
    poses = create_fibonacci_directions(_POSE_COUNT, ElevationRange(90 - MAX_TILT_DEGREES, 90))
    up = max(poses, key=lambda pose: _compute_support_radius(_find_contacts(points, pose, _CONTACT_DISTANCE), pose))
    for _ in range(_REFIT_COUNT):
        contacts = _find_contacts(points, up, _CONTACT_DISTANCE)
        if len(contacts) < max(_MIN_CONTACT_FRACTION * len(points), 3):
            return None
        up = np.linalg.eigh(np.cov(contacts.T))[1][:, 0]
        up *= np.copysign(1, up[2])
        if up[2] < _MIN_UP_COSINE:
            return None
    support_radius = _compute_support_radius(contacts, up)
    higher_radius = _compute_support_radius(_find_contacts(points, up, 4 * _CONTACT_DISTANCE), up)
    if support_radius < max(_MIN_SUPPORT_RADIUS, higher_radius / _MAX_SUPPORT_GROWTH):
        return None
    return Plane(centroid + radius * np.median(contacts @ up) * up, up)
