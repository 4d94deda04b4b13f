"""Sampling of view-dependent colors, so that a nonlinear color map can be projected back onto the SH."""

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera_rig import ElevationRange, create_fibonacci_directions
from splatward_core.scene.spherical_harmonics import evaluate_sh_rest_basis

_SAMPLES_PER_COEFFICIENT = 2  # view directions


def create_sh_sample_basis(rest_count: int) -> Tensor:
    """Return the basis [S, 1 + rest_count] of a base color and its SH coefficients, at S evenly spread directions."""
    if not rest_count:
        return torch.ones(1, 1)
    directions = create_fibonacci_directions(_SAMPLES_PER_COEFFICIENT * (rest_count + 1), ElevationRange(-90, 90))
    x, y, z = directions.T
    rest_basis = torch.from_numpy(np.stack(evaluate_sh_rest_basis(x, y, z, rest_count), axis=1))
    return torch.nn.functional.pad(rest_basis.float(), (1, 0), value=1)
