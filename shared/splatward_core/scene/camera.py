"""Pinhole and orthographic cameras in OpenCV's axes: x right, y down, z forward."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..errors import SplatwardError

MAX_RESOLUTION = 16384
# COLMAP has the first, and nerfstudio all of them.
PANORAMIC_MODELS = ("EQUIRECTANGULAR", "OMNIDIRECTIONALSTEREO_L", "OMNIDIRECTIONALSTEREO_R", "VR180_L", "VR180_R")

_DEFAULT_NEAR = 0.01
_MIN_TARGET_TO_NEAR_RATIO = 100  # brings the near plane closer for a target that is close
_PARALLEL_TOLERANCE = 1e-6  # of the cross product of two unit vectors
_ORTHOGONALITY_TOLERANCE = 1e-3
_MIN_PROJECTION_DEPTH = 1e-12
_ASPECT_RATIO_TOLERANCE_PIXELS = 1.01
_POSE_TOLERANCE = 1e-5
_INTRINSICS_TOLERANCE_PIXELS = 0.51  # A resize rounds the shorter side, which moves the principal point.


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera's intrinsics and pose.

    The top-left pixel's center is (0.5, 0.5). For an orthographic camera, `fx` and `fy` are pixels per scene unit.
    """

    name: str
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    rotation: np.ndarray  # [3, 3] camera to world: the columns are right, down and forward
    position: np.ndarray  # [3]
    orthographic: bool = False
    near: float = _DEFAULT_NEAR

    @classmethod
    def from_look_at(
        cls, position: np.ndarray, target: np.ndarray, up: np.ndarray, *, fov: float = 40, size: int = 512
    ) -> Self:
        """Create a camera of `size` × `size` pixels that faces `target`, with a field of view of `fov` degrees."""
        position = np.asarray(position, float)
        distance = float(np.linalg.norm(target - position))
        forward = (target - position) / distance
        right = np.cross(forward, up)
        if np.linalg.norm(right) < _PARALLEL_TOLERANCE:
            right = np.cross(forward, np.roll(up, 1))
        right /= np.linalg.norm(right)
        down = np.cross(forward, right)
        focal_length = size / 2 / math.tan(math.radians(fov) / 2)
        return cls(
            name="view",
            width=size,
            height=size,
            fx=focal_length,
            fy=focal_length,
            cx=size / 2,
            cy=size / 2,
            rotation=np.stack([right, down, forward], axis=1),
            position=position,
            near=min(_DEFAULT_NEAR, distance / _MIN_TARGET_TO_NEAR_RATIO),
        )

    @property
    def world_to_camera(self) -> np.ndarray:
        """The view matrix [4, 4]."""
        matrix = np.eye(4)
        matrix[:3, :3] = self.rotation.T
        matrix[:3, 3] = -self.rotation.T @ self.position
        return matrix

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel coordinates [N, 2] and the depths [N] of `points` [N, 3]."""
        # numpy is several times as fast along the N points as along their three coordinates.
        x, y, depths = self.rotation.T @ (np.ascontiguousarray(points.T) - self.position[:, None])
        if not self.orthographic:
            divisors = depths.clip(_MIN_PROJECTION_DEPTH)
            x = x / divisors
            y = y / divisors
        return np.stack([x * self.fx + self.cx, y * self.fy + self.cy], axis=1), depths

    def compute_frustum_mask(self, points: np.ndarray) -> np.ndarray:
        """Return the mask [N] of `points` [N, 3] that are beyond the near plane and project into the image."""
        pixels, depths = self.project(points)
        x, y = pixels.T
        is_in_image = (x >= 0) & (x < self.width) & (y >= 0) & (y < self.height)
        return (depths > self.near) & is_in_image

    def with_resolution(self, longer_side: int, multiple: int = 1) -> Self:
        """Scale the image to `longer_side` pixels, and then crop or extend each side to a `multiple`."""
        scale = longer_side / max(self.width, self.height)
        width = max(1, round(self.width * scale / multiple)) * multiple
        height = max(1, round(self.height * scale / multiple)) * multiple
        cx = width / 2 + (self.cx - self.width / 2) * scale
        cy = height / 2 + (self.cy - self.height / 2) * scale
        return replace(self, width=width, height=height, fx=self.fx * scale, fy=self.fy * scale, cx=cx, cy=cy)

    def has_aspect_ratio(self, width: int, height: int) -> bool:
        """Return whether `width` × `height` has this camera's aspect ratio, to within the rounding of a resize."""
        tolerance = _ASPECT_RATIO_TOLERANCE_PIXELS * max(width, height, self.width, self.height)
        return abs(width * self.height - height * self.width) <= tolerance

    def has_same_view(self, other: "Camera") -> bool:
        """Return whether `other` differs from this camera at most in its name and its resolution."""
        max_distance = _POSE_TOLERANCE * (np.linalg.norm(self.position) + self.near)
        if self.orthographic != other.orthographic or np.linalg.norm(self.position - other.position) > max_distance:
            return False
        smaller, larger = sorted([self, other], key=lambda camera: max(camera.width, camera.height))
        resized = larger.with_resolution(max(smaller.width, smaller.height))
        actual, expected = ([camera.fx, camera.fy, camera.cx, camera.cy] for camera in (resized, smaller))
        has_same_intrinsics = np.allclose(actual, expected, rtol=_POSE_TOLERANCE, atol=_INTRINSICS_TOLERANCE_PIXELS)
        return has_same_intrinsics and np.allclose(self.rotation, other.rotation, atol=_POSE_TOLERANCE)

    def with_crop(self, left: float, top: float, width: int, height: int) -> Self:
        """Restrict the image to a rectangle, which is given in pixels."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def with_transform(self, matrix: np.ndarray) -> Self | None:
        """Return the camera that has the same view of a scene transformed by `matrix` [4, 4].

        The result is None unless `matrix` is a similarity transform that preserves handedness.
        """
        linear = matrix[:3, :3]
        scale = float(np.cbrt(np.linalg.det(linear)))
        if scale <= 0:
            return None
        rotation = linear / scale
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=_ORTHOGONALITY_TOLERANCE):
            return None
        position = linear @ self.position + matrix[:3, 3]
        camera = replace(self, rotation=rotation @ self.rotation, position=position, near=self.near * scale)
        return camera.with_zoom(1 / scale) if self.orthographic else camera

    def with_translation(self, offset: np.ndarray | tuple[float, float, float]) -> Self:
        """Return the camera with `offset` added to its position."""
        return replace(self, position=self.position + offset)

    def with_zoom(self, factor: float) -> Self:
        """Multiply the focal lengths by `factor`."""
        return replace(self, fx=self.fx * factor, fy=self.fy * factor)

    def with_orbit(self, pivot: np.ndarray, degrees_right: float, degrees_up: float = 0) -> Self:
        """Rotate the camera around `pivot` [3], which keeps its pixel coordinates."""
        yaw = math.radians(-degrees_right)
        pitch = math.radians(-degrees_up)
        about_y = np.array([[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]])
        about_x = np.array([[1, 0, 0], [0, math.cos(pitch), -math.sin(pitch)], [0, math.sin(pitch), math.cos(pitch)]])
        world_rotation = self.rotation @ about_y @ about_x @ self.rotation.T
        position = pivot + world_rotation @ (self.position - pivot)
        return replace(self, rotation=world_rotation @ self.rotation, position=position)


def check_not_panoramic(model: object, image_name: object) -> None:
    """Raise if `model` is a camera model that no pinhole camera approximates."""
    if model in PANORAMIC_MODELS:
        raise SplatwardError(
            f"The camera of {image_name} is a panorama ({model}), and Splatward renders only perspective views: give"
            " perspective cameras, or none for an automatic rig."
        )


def create_aspect_ratio_error(name: str, width: int, height: int, camera: Camera) -> SplatwardError:
    """Return the error for the image called `name`, whose aspect ratio is not that of `camera`."""
    return SplatwardError(
        f"{name} is {width}×{height}, another aspect ratio than the view's {camera.width}×{camera.height}: start from"
        " the rendered image of that view, and do not crop it."
    )
