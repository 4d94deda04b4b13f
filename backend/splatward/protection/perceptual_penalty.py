"""Penalties and limits on low-frequency error.

High-frequency error is much less visible than low-frequency error, and low-frequency chroma error is the most visible.
PSNR does not distinguish them.
"""

import torch
from torch import Tensor

from ..ops.image import compute_luma

_MIN_BLURRED_ALPHA = 0.25  # limits the amplification of a blurred image outside the asset's silhouette


def apply_gaussian_blur(image: Tensor, sigma: float) -> Tensor:
    """Blur `image` [H, W, C] with a Gaussian of `sigma` pixels, with zero padding."""

    def create_blur_matrix(size: int) -> Tensor:
        coordinates = torch.arange(size, device=image.device, dtype=image.dtype)
        distances = (coordinates[:, None] - coordinates) / sigma
        weights = (-0.5 * distances.square()).exp()  # [size, size]
        return weights / weights[size // 2].sum()

    height, width = image.shape[:2]
    return torch.einsum("ah,hwc,bw->abc", create_blur_matrix(height), image, create_blur_matrix(width))


def compute_chroma(colors: Tensor) -> Tensor:
    """Return the difference [..., 3] between `colors` and the gray of the same luma."""
    return colors - compute_luma(colors)


def _compute_norm(colors: Tensor) -> Tensor:
    """Return the Euclidean norm [..., 1] of `colors` [..., 3]."""
    return (colors.square() @ colors.new_ones(3, 1)).sqrt()


def blur_within_asset(image: Tensor, alpha: Tensor, sigma: float) -> Tensor:
    """Blur `image` [H, W, C], normalized by `alpha` [H, W, 1] so that the background does not darken the edges."""
    return apply_gaussian_blur(image, sigma) / apply_gaussian_blur(alpha, sigma).clamp_min(_MIN_BLURRED_ALPHA)


def compute_perceptual_penalty(
    error: Tensor, lowpass_sigma: float, luma_weight: float, chroma_weight: Tensor | float
) -> Tensor:
    """Return the sum of the squared `error` [H, W, 3], plus weighted terms for its low-frequency luma and chroma."""
    low_frequency = apply_gaussian_blur(error, lowpass_sigma)
    penalty = error.square() + luma_weight * compute_luma(low_frequency).square()
    penalty = penalty + chroma_weight * compute_chroma(low_frequency).square()
    return penalty.sum()


def compute_excess_chroma(error: Tensor, alpha: Tensor, lowpass_sigma: float, max_chroma: float) -> Tensor:
    """Return the part [H, W, 3] of the low-frequency chroma of `error` that exceeds `max_chroma`.

    A penalty bounds only the mean error, so without this the optimizer still tints a single region.
    """
    chroma = compute_chroma(blur_within_asset(error, alpha, lowpass_sigma))
    return chroma * (1 - max_chroma / _compute_norm(chroma).clamp_min(max_chroma))


def clamp_chroma(offsets: Tensor, max_chroma: Tensor) -> Tensor:
    """Limit the chroma norm of `offsets` [V, 3] to `max_chroma` [V, 1], and preserve their luma."""
    chroma = compute_chroma(offsets)
    return offsets - chroma * (1 - max_chroma / _compute_norm(chroma).maximum(max_chroma))
