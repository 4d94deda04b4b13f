"""The batch of a protection step grows with the asset's area in its views."""

import math

import numpy as np
import pytest
import torch

from splatward.protection.batch_size import select_batch_size
from splatward.rendering import Gaussians
from splatward_core import Camera

GRID_SIZE = 60


def create_square(side):
    """Return an opaque square of `side` in the plane z = 0."""
    coordinates = side * ((torch.arange(GRID_SIZE) + 0.5) / GRID_SIZE - 0.5)
    count = GRID_SIZE**2
    return Gaussians(
        means=torch.cartesian_prod(coordinates, coordinates, torch.zeros(1)),
        quats=torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        log_scales=torch.full((count, 3), math.log(0.5 * side / GRID_SIZE)),
        opacity_logits=torch.full((count,), 2.0),
        base_colors=torch.ones(count, 3),
        sh_rest=torch.zeros(count, 0, 3),
    )


@pytest.mark.parametrize(("fill_fraction", "expected"), [(0.05, 160), (0.41, 192), (0.7, 224), (1, 224)])
def test_batch_area_follows_the_filled_fraction_of_the_view(fill_fraction, expected):
    # At this distance, the view is 2 wide.
    camera = Camera.from_look_at(np.array([0, 0, 1.0]), np.zeros(3), np.array([0, 1.0, 0]), fov=90)
    assert select_batch_size(create_square(2 * math.sqrt(fill_fraction)), [camera]) == expected
