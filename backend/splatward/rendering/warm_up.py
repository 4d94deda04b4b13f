"""Compilation of the CPU rasterizer ahead of the first job. numba stores the compiled kernels on disk."""

import numpy as np

from splatward_core import Camera, Splats

from .blend_weights import compute_blend_weights
from .gaussians import Gaussians
from .renderer import render


def compile_kernels() -> None:
    """Render one Gaussian in each way that a job does, which compiles each kernel unless it is stored already."""
    zeros = np.zeros((1, 3))
    gaussians = Gaussians.from_splats(Splats.from_arrays(zeros, np.eye(1, 4), zeros, np.zeros(1), zeros))
    camera = Camera.from_look_at(np.array([0, 0, -3.0]), zeros[0], np.array([0, 1.0, 0]), size=1)
    compute_blend_weights(gaussians, camera).render_image()
    gaussians.opacity_logits.requires_grad_()
    compute_blend_weights(gaussians, camera)
    render(gaussians, camera)[1].sum().backward()
