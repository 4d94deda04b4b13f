"""The orthographic view in which a hole's surface is a height field."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from splatward_core import Camera

from ...rendering import Gaussians, compute_blend_weights
from .rims import Rim

_CONTEXT_RADIUS = 2.2  # rim radii within which the surface is a source of texture
_MIN_CONTEXT_MARGIN = 5.0  # neighborhood radii
_MAX_RESOLUTION = 176  # pixels
_MIN_RESOLUTION = 48
_PIXELS_PER_NEIGHBORHOOD_RADIUS = 4
_CAMERA_DISTANCE = 3.0  # chart radii
_AXIS_ITERATIONS = 4
_MIN_PROTRUSION = 0.3  # rim radii by which the deleted part must stand out to determine the outer side
_RIM_HEIGHT_QUANTILES = (0.05, 0.95)
_OVERHEAD_CLEARANCE = 0.4  # rim radii
_SCALE_VOTE_WEIGHT = 3.0
_OUTSIDE_FRUSTUM_WEIGHT = 0.05


@dataclass(frozen=True, eq=False)
class Chart:
    """A square grid around a rim. Chart coordinates are (column, row, height), in pixels, with the height outwards."""

    center: np.ndarray  # [3]
    axes: np.ndarray  # [3, 3] the columns are the world directions of the three coordinates
    radius: float  # half the grid's side, in scene units
    resolution: int

    @property
    def pixel_size(self) -> float:
        return 2 * self.radius / self.resolution

    @property
    def origin(self) -> np.ndarray:
        """The chart coordinates [3] of `center`."""
        middle = (self.resolution - 1) / 2
        return np.array([middle, middle, 0])

    def to_chart(self, points: np.ndarray) -> np.ndarray:
        return (points - self.center) @ self.axes / self.pixel_size + self.origin

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) * self.pixel_size @ self.axes.T + self.center

    def rasterize_points(self, points: np.ndarray) -> np.ndarray:
        """Return the mask [H, W] of the pixels that hold one of `points` [N, 3], in chart coordinates."""
        pixels = np.rint(points[:, :2]).astype(int)
        pixels = pixels[((pixels >= 0) & (pixels < self.resolution)).all(1)]
        mask = np.zeros((self.resolution, self.resolution), bool)
        mask[pixels[:, 1], pixels[:, 0]] = True
        return mask

    def create_camera(self) -> Camera:
        """Return the orthographic camera on the outer side, whose pixels are those of the grid."""
        focal_length = 1 / self.pixel_size
        principal_point = self.resolution / 2
        return Camera(
            name="chart",
            width=self.resolution,
            height=self.resolution,
            fx=focal_length,
            fy=focal_length,
            cx=principal_point,
            cy=principal_point,
            rotation=self.axes * (1, 1, -1),
            position=self.center + _CAMERA_DISTANCE * self.radius * self.axes[:, 2],
            orthographic=True,
            near=self.pixel_size,
        )

    def with_opposite_side(self) -> Self:
        return replace(self, axes=self.axes * (1, -1, -1))


def _fit_axes(points: np.ndarray) -> np.ndarray:
    """Return left-handed axes [3, 3] whose last is the normal of a robust plane through `points` [N, 3]."""
    weights = np.ones(len(points))
    for _ in range(_AXIS_ITERATIONS):
        offsets = points - np.average(points, axis=0, weights=weights)
        axes = np.linalg.eigh((offsets.T * weights) @ offsets)[1][:, ::-1]
        distances = np.abs(offsets @ axes[:, 2])
        weights = 1 / (1 + (distances / (3 * np.median(distances) + np.finfo(np.float32).tiny)) ** 2)
    return axes * (-np.linalg.det(axes), 1, 1)


def create_chart(rim: Rim) -> Chart:
    """Return the chart of `rim`, which may face either side."""
    radius = max(_CONTEXT_RADIUS * rim.radius, rim.radius + _MIN_CONTEXT_MARGIN * rim.neighborhood_radius)
    resolution = math.ceil(2 * radius / rim.neighborhood_radius * _PIXELS_PER_NEIGHBORHOOD_RADIUS)
    resolution = min(max(resolution, _MIN_RESOLUTION), _MAX_RESOLUTION)
    # One point for each voxel keeps a dense stretch of the rim from determining the plane.
    voxels = np.floor((rim.points - rim.center) / (radius / _MIN_RESOLUTION * 4))
    points = rim.points[np.unique(voxels, axis=0, return_index=True)[1]]
    return Chart(rim.center, _fit_axes(points), radius, resolution)


def _compute_protrusion(chart: Chart, rim: Rim, deleted: np.ndarray) -> float:
    """Return the mean height, in rim radii, by which the centers `deleted` [D, 3] stand out from the rim."""
    offsets = (deleted - chart.center) @ chart.axes
    heights = offsets[np.linalg.norm(offsets[:, :2], axis=1) < rim.radius, 2]
    if not len(heights):
        return 0.0
    rim_heights = (rim.points - chart.center) @ chart.axes[:, 2]
    return float((heights - heights.clip(*np.quantile(rim_heights, _RIM_HEIGHT_QUANTILES))).mean() / rim.radius)


def _compute_visible_log_scale(chart: Chart, gaussians: Gaussians) -> float:
    """Return the mean logarithm of the middle scale of the Gaussians that the chart's camera sees."""
    view = compute_blend_weights(gaussians, chart.create_camera().with_resolution(_MIN_RESOLUTION * 2))
    weights = view.weight_sums[:, 0]
    log_scales = gaussians.log_scales[view.gaussian_ids].sort(1).values[:, 1]
    return float(weights @ log_scales / weights.sum().clamp_min(1e-6))


def _compute_camera_vote(chart: Chart, cameras: Sequence[Camera]) -> float:
    """Return the mean cosine between the chart's normal and the directions to `cameras`, mainly the nearest."""
    offsets = np.array([camera.position for camera in cameras]) - chart.center
    distances = np.linalg.norm(offsets, axis=1).clip(chart.radius)
    is_in_view = [camera.compute_frustum_mask(chart.center[None])[0] for camera in cameras]
    weights = np.where(is_in_view, 1, _OUTSIDE_FRUSTUM_WEIGHT) * (distances.min() / distances) ** 4
    return float(np.average(offsets @ chart.axes[:, 2] / distances, weights=weights))


def orient_chart(
    chart: Chart, rim: Rim, gaussians: Gaussians, is_deleted: np.ndarray, cameras: Sequence[Camera]
) -> Chart:
    """Turn `chart` to the outer side of the surface of `gaussians`."""
    means = gaussians.means.numpy()
    vote = _compute_protrusion(chart, rim, means[is_deleted])
    if abs(vote) < _MIN_PROTRUSION:
        # The side that was scanned has the finer Gaussians. If neither has, the cameras decide.
        is_near = np.linalg.norm(means - chart.center, axis=1) < rim.radius + rim.neighborhood_radius
        near = gaussians.take(torch.from_numpy(np.flatnonzero(is_near)))
        scale_gain = _compute_visible_log_scale(chart.with_opposite_side(), near)
        scale_gain -= _compute_visible_log_scale(chart, near)
        vote = _compute_camera_vote(chart, cameras) + _SCALE_VOTE_WEIGHT * scale_gain
    return chart if vote >= 0 else chart.with_opposite_side()


def compute_overhead_mask(chart: Chart, rim: Rim, points: np.ndarray) -> np.ndarray:
    """Return [N] whether each of `points` [N, 3] is in the cone above `rim`, and would hide it as a ceiling does."""
    offsets = (points - chart.center) @ chart.axes
    rim_top = np.quantile((rim.points - chart.center) @ chart.axes[:, 2], _RIM_HEIGHT_QUANTILES[1])
    lateral_distances = (np.linalg.norm(offsets[:, :2], axis=1) - rim.radius).clip(0)
    clearance = max(_OVERHEAD_CLEARANCE * rim.radius, rim.neighborhood_radius)
    return offsets[:, 2] > rim_top + clearance + lateral_distances
