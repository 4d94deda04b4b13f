"""The surfaces that a camera really shows, for scenes in which most of its frustum is behind a wall."""

from typing import NamedTuple

import numpy as np

from splatward_core import Camera

from .proxy import SceneProxy
from .visibility import compute_view

_POINT_COUNT = 2000


class VisibleSurface(NamedTuple):
    points: np.ndarray  # [P, 3] spread evenly over the camera's image; empty if it shows nothing
    clearance: float  # the distance from the camera to the nearest opaque Gaussian, in any direction


def find_visible_surface(proxy: SceneProxy, camera: Camera) -> VisibleSurface:
    """Sample the Gaussians that `camera` shows, each in proportion to its part of the image."""
    view = compute_view(proxy, camera)
    points = proxy.positions[view.gaussian_ids]
    is_in_image = camera.compute_frustum_mask(points)
    points = points[is_in_image]
    if len(points):
        cumulative_fractions = view.image_fractions[is_in_image].cumsum()
        thresholds = cumulative_fractions[-1] * (np.arange(_POINT_COUNT) + 0.5) / _POINT_COUNT
        points = points[np.searchsorted(cumulative_fractions, thresholds)]
    clearance = np.linalg.norm(proxy.positions[proxy.opaque_ids] - camera.position, axis=1).min()
    return VisibleSurface(points, float(clearance))
