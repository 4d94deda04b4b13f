"""The size of a step's batch of tiles, which follows the asset's area so that each Gaussian gets enough updates."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from splatward_core.scene.camera import Camera

from ..rendering import Gaussians, render

# The batch's side, in pixels.
MIN_BATCH_SIZE = 160
MAX_BATCH_SIZE = 224
_BATCH_SIZE_MULTIPLE = 16
_FULL_BATCH_FILL_FRACTION = 0.6  # an asset that fills this much of its views gets the largest batch
_PROBE_VIEW_COUNT = 12
_PROBE_RESOLUTION = 64


@torch.no_grad()
def select_batch_size(gaussians: Gaussians, cameras: Sequence[Camera]) -> int:
    """Return the side in pixels of a batch whose area is proportional to the asset's in `cameras`, within limits."""
    probe_cameras = cameras[:: math.ceil(len(cameras) / _PROBE_VIEW_COUNT)]
    alphas = [render(gaussians, camera.with_resolution(_PROBE_RESOLUTION))[1] for camera in probe_cameras]
    fill_fraction = np.mean([float(alpha.mean()) for alpha in alphas])
    size = MAX_BATCH_SIZE * math.sqrt(fill_fraction / _FULL_BATCH_FILL_FRACTION)
    return min(max(round(size / _BATCH_SIZE_MULTIPLE) * _BATCH_SIZE_MULTIPLE, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
