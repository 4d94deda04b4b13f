"""What a camera shows of a `SceneProxy`."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from splatward_core import Camera

from ..rendering import compute_blend_weights
from .proxy import SceneProxy

_MAX_THREAD_COUNT = 4
_BATCH_SIZE = 32  # the views that are rendered ahead of their consumer
_RESOLUTION_RANGE = (32, 64)  # pixels
_GAUSSIANS_PER_PIXEL = 6  # sets the resolution within that range
_TRANSMITTANCE_CUTOFF = 0.02  # as in training
_REFERENCE_RESOLUTION = 128  # pixels: `View.areas` are given at this size
_MAX_RESOLVED_COUNT = 1_000_000  # a denser asset counts as this many Gaussians, so it needs no more cameras
_SATURATION_AREA = 0.5  # pixels: a Gaussian that is shown this large gains nothing from a further view


@dataclass(frozen=True, eq=False)
class View:
    """The V Gaussians of a proxy that a camera shows."""

    camera: Camera
    gaussian_ids: np.ndarray  # [V]
    image_fractions: np.ndarray  # [V] the sum of a Gaussian's blend weights, over the number of pixels
    areas: np.ndarray  # [V] that sum in pixels, for each one of the asset's Gaussians that it represents
    sides: np.ndarray  # [V] 1 if the camera is on the side that the normal points to, and otherwise 0
    blur: float  # the mean size of the asset's Gaussians over the image, as a fraction of its longer side


def compute_view(proxy: SceneProxy, camera: Camera) -> View:
    """Render the blend weights of `camera` at a low resolution, and sum them for each Gaussian."""
    resolution = int(np.clip(math.isqrt(len(proxy) // _GAUSSIANS_PER_PIXEL), *_RESOLUTION_RANGE))
    thumbnail = camera.with_resolution(resolution)
    weights = compute_blend_weights(proxy.gaussians, thumbnail, transmittance_cutoff=_TRANSMITTANCE_CUTOFF)
    gaussian_ids = weights.gaussian_ids.numpy()
    image_fractions = weights.weight_sums[:, 0].numpy() / (thumbnail.width * thumbnail.height)
    areas = image_fractions * _REFERENCE_RESOLUTION**2 / proxy.multiplicities[gaussian_ids]
    areas *= max(proxy.asset_count / _MAX_RESOLVED_COUNT, 1)
    directions = -camera.rotation[:, 2] if camera.orthographic else camera.position - proxy.positions[gaussian_ids]
    sides = (proxy.normals[gaussian_ids] * directions).sum(axis=1) > 0
    image_sizes = np.exp(proxy.log_sizes[gaussian_ids]) / (weights.pixel_sizes.numpy() * resolution)
    blur = float(np.average(image_sizes.clip(max=1), weights=image_fractions)) if len(gaussian_ids) else math.inf
    return View(camera, gaussian_ids, image_fractions, areas, sides.astype(np.int8), blur)


def compute_views(proxy: SceneProxy, cameras: Sequence[Camera]) -> Iterator[View]:
    """Yield the view of each of `cameras`, so that thousands of them need not be in memory together."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
        for start in range(0, len(cameras), _BATCH_SIZE):
            yield from pool.map(partial(compute_view, proxy), cameras[start : start + _BATCH_SIZE])


def sum_areas(proxy: SceneProxy, views: Iterable[View]) -> np.ndarray:
    """Return the area [M, 2] with which `views` together show each side of each Gaussian."""
    areas = np.zeros((len(proxy), 2))
    for view in views:
        areas[view.gaussian_ids, view.sides] += view.areas
    return areas


def compute_utility(areas: np.ndarray) -> np.ndarray:
    """Return the value, from 0 to 1, of showing a Gaussian with each of `areas`. It has diminishing returns."""
    return np.sqrt(np.minimum(areas / _SATURATION_AREA, 1))
