"""Random Gaussians and cameras, and a comparison of blend weights, for the tests of the rasterizers."""

from dataclasses import replace

import numpy as np
import torch

from splatward.rendering import Gaussians
from splatward_core import Camera


def create_random_gaussians(count, seed):
    """Return Gaussians in a cube, whose sizes span two orders of magnitude. `seed` also sets the SH degree."""
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(count, *shape, generator=generator)

    return Gaussians(
        means=2 * torch.rand(count, 3, generator=generator) - 1,
        quats=sample_normal(4),
        log_scales=-3.5 + 0.8 * sample_normal(1) + 0.5 * sample_normal(3),
        opacity_logits=3 * sample_normal(),
        base_colors=0.5 + 0.3 * sample_normal(3),
        sh_rest=0.2 * sample_normal((0, 3, 8, 15)[seed % 4], 3),
        antialiased=seed % 5 == 2,
    )


def create_random_view(seed, width, height):
    """Return an off-center camera, which is inside the cube for an odd `seed` and orthographic for every fifth."""
    rng = np.random.default_rng(seed)
    position = rng.normal(size=3)
    position *= (0.7 if seed % 2 else 3) / np.linalg.norm(position)
    camera = Camera.from_look_at(position, np.zeros(3), np.array([0, -1.0, 0]), fov=rng.uniform(30, 90), size=width)
    camera = replace(camera, height=height, fy=1.1 * camera.fy, cx=camera.cx + 3, cy=height / 2, near=0.1)
    return replace(camera, orthographic=True, fx=width / 2, fy=width / 3) if seed % 5 == 4 else camera


def assert_weights_close(actual, expected):
    """Assert that two views agree, except at the few entries where rounding crosses a threshold of blending."""
    gaussian_count = 1 + max([0, *actual.gaussian_ids.tolist(), *expected.gaussian_ids.tolist()])

    def compute_dense_weights(view):
        matrix = torch.zeros(view.camera.height * view.camera.width, gaussian_count)
        indices = (view.pixel_ids, view.gaussian_ids[view.local_gaussian_ids])
        return matrix.index_put_(indices, view.weights, accumulate=True)

    errors = (compute_dense_weights(actual) - compute_dense_weights(expected)).abs()
    assert (errors > 1e-4).sum() <= len(expected.weights) // 2000
    assert (actual.gaussian_ids.diff() > 0).all()
    assert (actual.weight_sums > 0).all()
    is_expected = torch.isin(actual.gaussian_ids, expected.gaussian_ids)
    is_actual = torch.isin(expected.gaussian_ids, actual.gaussian_ids)
    torch.testing.assert_close(actual.colors[is_expected], expected.colors[is_actual])
    torch.testing.assert_close(actual.depths[is_expected], expected.depths[is_actual])
