"""The rigid transform that puts a scan's ground or base level, at a height of zero."""

from typing import NamedTuple

import numpy as np

from .activated_splats import ActivatedSplats
from .base_plane import Plane, fit_base_to_faces, fit_base_to_feet
from .camera_rig import compute_z_up_rotation
from .ground_plane import NoGroundError, fit_ground_plane
from .splats import Splats
from .transforms import quats_to_matrices, transform_splats

_SAMPLE_SIZE = 40_000
_MIN_FOOT_OPACITY = 0.3  # unless most Gaussians are fainter
_MIN_HALF_ANGLE_COSINE = 1e-9


class Leveling(NamedTuple):
    matrix: np.ndarray  # [4, 4] for `transform_splats`
    angle_degrees: float


def _fit_base_plane(splats: Splats, to_z_up: np.ndarray) -> Plane:
    """Return the base of `splats` after the transform `to_z_up` [4, 4], or raise if they have none."""
    sample = splats.take(np.random.default_rng(0).permutation(np.flatnonzero(splats.valid_mask))[:_SAMPLE_SIZE])
    gaussians = ActivatedSplats.from_splats(transform_splats(sample, to_z_up))
    is_opaque = gaussians.opacities >= min(_MIN_FOOT_OPACITY, np.median(gaussians.opacities))
    plane = fit_base_to_faces(gaussians) or fit_base_to_feet(gaussians.positions[is_opaque])
    if plane is None:
        raise NoGroundError
    return plane


def _compute_shortest_rotation(normal: np.ndarray) -> np.ndarray:
    """Return the rotation [3, 3] by the smallest angle that maps the unit vector `normal` [3] to +Z."""
    x, y, z = normal
    quat = [1 + z, y, -x, 0] if 1 + z > _MIN_HALF_ANGLE_COSINE else [0, 1, 0, 0]
    return quats_to_matrices(np.array([quat], float))[0]


def compute_leveling(splats: Splats, up: np.ndarray, selection_mask: np.ndarray | None = None) -> Leveling:
    """Return the transform that makes the ground or the base of `splats` perpendicular to the unit vector `up` [3].

    The ground is fitted to `selection_mask` [N] if that has any point. Otherwise `up` must be roughly right already.
    """
    to_z_up = np.eye(4)
    to_z_up[:3, :3] = compute_z_up_rotation(up)
    if selection_mask is None:
        selection_mask = np.zeros(len(splats), bool)
    with np.errstate(invalid="ignore"):
        points = splats.positions @ to_z_up[:3, :3].T
    try:
        center, normal = fit_ground_plane(points, selection_mask)
    except NoGroundError:
        if not splats.valid_mask.any():
            raise
        center, normal = _fit_base_plane(splats, to_z_up)
    matrix = np.eye(4)
    matrix[:3, :3] = _compute_shortest_rotation(normal)
    matrix[:3, 3] = center * (1, 1, 0) - matrix[:3, :3] @ center
    return Leveling(to_z_up.T @ matrix @ to_z_up, float(np.degrees(np.arccos(normal[2].clip(-1, 1)))))
