"""The mapping from a view to an image that was made from it."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

DRIFT_GRID_SIZE = 14  # basis functions along each side of the view


def resize_array(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resample `image` [H, W, C] to [height, width, C], with antialiasing."""
    if image.shape[:2] == (height, width):
        return image
    is_reduction = width <= image.shape[1] and height <= image.shape[0]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if is_reduction else cv2.INTER_LINEAR)


def evaluate_drift_basis(coordinates: np.ndarray) -> np.ndarray:
    """Return the Gaussian basis functions [N, DRIFT_GRID_SIZE] of one axis at the view `coordinates` [N]."""
    offsets = coordinates[:, None] * (DRIFT_GRID_SIZE - 1) - np.arange(DRIFT_GRID_SIZE)
    return np.exp(-0.5 * offsets**2)


@dataclass(frozen=True)
class Warp:
    """Adds a smooth drift to a point of the view, and then applies an affine map.

    Coordinates are normalized: in both the view and the image, (0, 0) and (1, 1) are opposite corners.
    """

    matrix: np.ndarray  # [2, 3]
    drift: np.ndarray | None = None  # [DRIFT_GRID_SIZE, DRIFT_GRID_SIZE, 2] coefficients, by row and column

    @classmethod
    def from_rectangle(cls, corner: np.ndarray | tuple[float, float], size: np.ndarray | tuple[float, float]) -> Self:
        """Return the warp that maps the view to the image's rectangle with the top-left `corner` and `size`."""
        return cls(np.column_stack([np.diag(size), corner]).astype(float))

    @property
    def scale(self) -> np.ndarray:
        """The view's width and height [2], as fractions of the image's."""
        return np.linalg.norm(self.matrix[:, :2], axis=0)

    @property
    def is_rectangle(self) -> bool:
        """Whether the warp only scales and translates."""
        return self.drift is None and not self.matrix[0, 1] and not self.matrix[1, 0]

    def compute_drift(self, points: np.ndarray) -> np.ndarray:
        """Return the drift [N, 2] at `points` [N, 2] of the view."""
        if self.drift is None:
            return np.zeros_like(points)
        column_basis, row_basis = map(evaluate_drift_basis, points.T)
        return np.einsum("nr,nc,rcd->nd", row_basis, column_basis, self.drift, optimize=True)

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Return the image coordinates [N, 2] of `points` [N, 2] of the view."""
        return (points + self.compute_drift(points)) @ self.matrix[:, :2].T + self.matrix[:, 2]

    def compute_grid(self, width: int, height: int) -> np.ndarray:
        """Return the image coordinates [height, width, 2] of each pixel center of the view."""
        x = (np.arange(width) + 0.5) / width
        y = (np.arange(height) + 0.5) / height
        points = np.dstack(np.meshgrid(x.astype(np.float32), y.astype(np.float32)))
        if self.drift is not None:
            points += (evaluate_drift_basis(y) @ self.drift.transpose(2, 0, 1) @ evaluate_drift_basis(x).T).transpose(
                1, 2, 0
            )
        return cv2.transform(points, self.matrix)

    def resample(
        self, image: np.ndarray, width: int, height: int, interpolation: int = cv2.INTER_LINEAR
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `image` [H, W, C] in the view's frame [height, width, C], and the mask of what it covers."""
        reduced_size = np.minimum(np.ceil((width, height) / self.scale), image.shape[1::-1]).astype(int)
        reduced = resize_array(image, *reduced_size.tolist())
        x, y = cv2.split(self.compute_grid(width, height))
        covered_mask = (x > 0) & (x < 1) & (y > 0) & (y < 1)
        columns = x * reduced.shape[1] - 0.5
        rows = y * reduced.shape[0] - 0.5
        return cv2.remap(reduced, columns, rows, interpolation, borderMode=cv2.BORDER_REPLICATE), covered_mask
