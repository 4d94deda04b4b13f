"""Small orthographic images of a cloud, made without the backend's renderer.

This is stochastic transparency: each Gaussian scatters opaque samples in proportion to its opacity and area, and the
nearest sample in each pixel wins. Averaging neighboring pixels approximates alpha blending.
"""

import io
from typing import NamedTuple

import numpy as np

from ..scene.camera_rig import ElevationRange, compute_z_up_rotation, create_fibonacci_directions
from .cloud import Cloud
from .matching import apply_matrix

IMAGE_SIZE = 420  # pixels

_SUPERSAMPLING = 2
_MAX_SAMPLES_PER_PIXEL = 12
_MAX_COVERED_FRACTION = 0.02  # of the image, by one Gaussian's samples, so that fog does not use up the budget
_MAX_OPACITY = 0.9
_SAMPLE_BLOCK_SIZE = 1 << 19
_BOUNDS_QUANTILES = (0.01, 0.99)
_BOUNDS_MARGIN = 1.25
_CANDIDATE_ELEVATIONS = ElevationRange(5, 45)
_CANDIDATE_COUNT = 10
_CANDIDATE_IMAGE_SIZE = 96
_CANDIDATE_GAUSSIAN_COUNT = 60_000
_BACKGROUND = (0.25, 0.25, 0.24)
_JPEG_QUALITY = 90
_MIN_EXTENT = 1e-30


class View(NamedTuple):
    """An orthographic view. It shows what `matrix` [4, 4] maps into the unit cube, and z is the depth."""

    matrix: np.ndarray

    def render_indices(self, cloud: Cloud, size: int = IMAGE_SIZE * _SUPERSAMPLING) -> np.ndarray:
        """Return the index [size, size] of the Gaussian that each pixel shows, or -1."""
        centers = apply_matrix(self.matrix, cloud.positions)
        indices = np.flatnonzero(((centers >= 0) & (centers <= 1)).all(axis=1))
        indices = indices[np.argsort(centers[indices, 2])]
        scaled_axes = cloud.compute_axes(indices) * np.exp(cloud.log_scales[indices, None].astype(float))
        spans = size * self.matrix[:2, :3] @ scaled_axes  # [M, 2, 3] in pixels
        areas = 2 * np.pi * np.linalg.norm(np.cross(spans[:, 0], spans[:, 1]), axis=1)
        densities = -np.log(1 - cloud.rgba[indices, 3].clip(max=_MAX_OPACITY))
        mean_counts = (areas * densities).clip(max=_MAX_COVERED_FRACTION * size**2)
        mean_counts *= min(_MAX_SAMPLES_PER_PIXEL * size**2 / max(mean_counts.sum(), 1), 1)
        rng = np.random.default_rng(0)
        sample_ranks = np.repeat(np.arange(len(indices)), rng.poisson(mean_counts))
        pixel_centers = size * centers[indices, :2]
        nearest_ranks = np.full(size**2, len(indices))
        for start in range(0, len(sample_ranks), _SAMPLE_BLOCK_SIZE):
            ranks = sample_ranks[start : start + _SAMPLE_BLOCK_SIZE]
            noise = rng.standard_normal((len(ranks), 3), np.float32)
            x, y = (pixel_centers[ranks] + np.einsum("sij,sj->si", spans[ranks], noise)).T
            is_inside = (x >= 0) & (x < size) & (y >= 0) & (y < size)
            np.minimum.at(nearest_ranks, y[is_inside].astype(int) * size + x[is_inside].astype(int), ranks[is_inside])
        return np.append(indices, -1)[nearest_ranks].reshape(size, size)


def _create_view(cloud: Cloud, direction: np.ndarray) -> View:
    """Return the view that frames `cloud` from the unit `direction` [3], which is not vertical."""
    right = np.cross(-direction, cloud.up)
    right /= np.linalg.norm(right)
    rotation = np.stack([right, np.cross(-direction, right), -direction])
    low, high = np.quantile(cloud.positions @ rotation.T, _BOUNDS_QUANTILES, axis=0)
    side = (high - low)[:2].max()
    extents = (_BOUNDS_MARGIN * np.array([side, side, max(side, high[2] - low[2])])).clip(_MIN_EXTENT)
    matrix = np.eye(4)
    matrix[:3, :3] = rotation / extents[:, None]
    matrix[:3, 3] = 0.5 - (low + high) / 2 / extents
    return View(matrix)


def select_view(cloud: Cloud, is_relevant: np.ndarray) -> View:
    """Return a view of the whole `cloud` that shows many of the Gaussians in the mask `is_relevant` [N]."""
    rows = slice(None, None, -(-len(cloud) // _CANDIDATE_GAUSSIAN_COUNT))
    sample = cloud.take(rows)
    directions = create_fibonacci_directions(_CANDIDATE_COUNT, _CANDIDATE_ELEVATIONS) @ compute_z_up_rotation(cloud.up)

    def count_visible(view: View) -> int:
        indices = np.unique(view.render_indices(sample, _CANDIDATE_IMAGE_SIZE))
        return int(np.count_nonzero(is_relevant[rows][indices[indices >= 0]]))

    return max((_create_view(sample, direction) for direction in directions), key=count_visible)


def encode_image(indices: np.ndarray, colors: np.ndarray) -> bytes:
    """Return a JPEG of the result of `View.render_indices`, with `colors` [N, 3] from 0 to 1."""
    from PIL import Image

    palette = np.rint(255 * np.vstack([colors, _BACKGROUND])).astype(np.uint8)
    stream = io.BytesIO()
    Image.fromarray(palette[indices]).reduce(_SUPERSAMPLING).save(stream, "JPEG", quality=_JPEG_QUALITY)
    return stream.getvalue()
