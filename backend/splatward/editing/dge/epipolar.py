"""Epipolar geometry between two cameras, each of which may be perspective or orthographic."""

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

GridShape = tuple[int, int]  # the rows and columns of the cells that an image is divided into

_MAX_CELL_DISTANCE = 1.0
_MIN_RELATIVE_BASELINE = 1e-9


def _compute_projection_matrix(camera: Camera, grid_shape: GridShape) -> np.ndarray:
    """Return the matrix [3, 4] from world points to homogeneous coordinates in cells."""
    rows, columns = grid_shape
    intrinsics = np.zeros((3, 4))
    intrinsics[[0, 1], [0, 1]] = camera.fx, camera.fy
    intrinsics[:, 3 if camera.orthographic else 2] = camera.cx, camera.cy, 1
    return np.diag([columns / camera.width, rows / camera.height, 1]) @ intrinsics @ camera.world_to_camera


def compute_fundamental_matrix(source: Camera, target: Camera, grid_shape: GridShape) -> np.ndarray:
    """Return F [3, 3], which maps a point of `source` to its epipolar line in `target`, both in cells.

    F = [e']× P' P⁺ (Hartley and Zisserman, eq. 9.1). It is zero if the cameras have the same center.
    """
    source_matrix = _compute_projection_matrix(source, grid_shape)
    target_matrix = _compute_projection_matrix(target, grid_shape)
    center = np.append(source.rotation[:, 2], 0) if source.orthographic else np.append(source.position, 1)
    epipole = target_matrix @ center
    if np.linalg.norm(epipole) <= _MIN_RELATIVE_BASELINE * np.linalg.norm(np.abs(target_matrix) @ np.abs(center)):
        return np.zeros((3, 3))
    matrix = np.cross(epipole, target_matrix @ np.linalg.pinv(source_matrix), axis=0)
    return matrix / np.linalg.norm(matrix)


def compute_epipolar_mask(source: Camera, target: Camera, grid_shape: GridShape, device: torch.device) -> Tensor:
    """Return [T, T] whether each cell of `target` is within one cell of the epipolar line of each cell of `source`.

    The T cells are in row-major order. A cell that has no line, or whose line misses `target`, matches every cell.
    """
    rows, columns = np.indices(grid_shape).reshape(2, -1) + 0.5
    points = np.stack([columns, rows, np.ones_like(rows)], axis=1)  # [T, 3]
    lines = points @ compute_fundamental_matrix(source, target, grid_shape).T
    lines /= np.linalg.norm(lines[:, :2], axis=1, keepdims=True).clip(np.finfo(np.float32).eps)
    line_tensor, point_tensor = (torch.from_numpy(array).float().to(device) for array in (lines, points))
    mask = (line_tensor @ point_tensor.T).abs_() <= _MAX_CELL_DISTANCE
    return mask | ~mask.any(1, keepdim=True)
