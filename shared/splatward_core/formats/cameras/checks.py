"""The checks that a camera from any file must pass."""

import math

import numpy as np

from ...scene.camera import MAX_RESOLUTION, Camera
from ..validation import DamagedDataError

_ORTHONORMALITY_TOLERANCE = 0.02


def check_camera(camera: Camera, index: int) -> None:
    """Check that `camera` can be rendered. `index` identifies it in error messages."""
    if not (0 < camera.width <= MAX_RESOLUTION and 0 < camera.height <= MAX_RESOLUTION):
        raise DamagedDataError(
            f"Camera {index} is {camera.width}×{camera.height} px, and its size must be from 1 to {MAX_RESOLUTION} px."
        )
    for name in ("fx", "fy", "cx", "cy", "near"):
        value = getattr(camera, name)
        if not math.isfinite(value):
            raise DamagedDataError(f"The {name} of camera {index} must be finite, not {value}.")
        if name in ("fx", "fy", "near") and value <= 0:
            raise DamagedDataError(f"The {name} of camera {index} must be positive, not {value}.")
    if not np.isfinite(camera.position).all():
        raise DamagedDataError(f"The position of camera {index} must be finite, not {camera.position.tolist()}.")
    gram_matrix = camera.rotation @ camera.rotation.T
    is_orthonormal = np.allclose(gram_matrix, np.eye(3), atol=_ORTHONORMALITY_TOLERANCE)
    if not is_orthonormal or np.linalg.det(camera.rotation) < 0:
        raise DamagedDataError(
            f"The rotation of camera {index}, {camera.rotation.round(3).tolist()}, is not a rotation matrix."
        )
