"""Filters and sampling for the analysis of views. Everything is on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ...ops.image import resize_image

_MIN_WEIGHT = 1e-6
_EIGHT_CONNECTED = np.ones((3, 3))


def smoothstep(values: Tensor, start: float, end: float) -> Tensor:
    """Rise smoothly from 0 where `values` is `start` to 1 where it is `end`, which may be the smaller of the two."""
    fraction = ((values - start) / (end - start)).clamp(0, 1)
    return fraction.square() * (3 - 2 * fraction)


def compute_max_norm(colors: Tensor) -> Tensor:
    """Return the largest absolute channel [...] of `colors` [..., 3]."""
    return colors.abs().amax(-1)


def blur_image(image: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian filter of `sigma` pixels to `image` [H, W] or [H, W, C]."""
    return torch.from_numpy(ndimage.gaussian_filter(image.float().numpy(), sigma, axes=(0, 1), truncate=3))


def compute_local_mean(image: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """Blur `image` [H, W] or [H, W, C] by normalized convolution, in which pixels count by their `weights` [H, W]."""
    weights = weights.float() if image.ndim == 2 else weights.float()[..., None]
    return blur_image(image * weights, sigma) / blur_image(weights, sigma).clamp_min(_MIN_WEIGHT)


def compute_local_contrast(image: Tensor, size: int = 3) -> Tensor:
    """Return the range [H, W] of `image` [H, W, C] within `size` × `size` pixels, in its most varied channel."""
    return torch.from_numpy(ndimage.morphological_gradient(image.numpy(), (size, size, 1))).amax(2)


def compute_distances(mask: Tensor) -> Tensor:
    """Return the distance [H, W] from each pixel to the nearest one in `mask` [H, W]."""
    if not mask.any():
        return torch.full(mask.shape, torch.inf)
    return torch.from_numpy(ndimage.distance_transform_edt(~mask.numpy())).float()


def dilate_mask(mask: Tensor, radius: float) -> Tensor:
    """Return the pixels [H, W] that are within `radius` of `mask` [H, W]."""
    return compute_distances(mask) <= radius


def erode_mask(mask: Tensor, radius: float) -> Tensor:
    """Return the pixels of `mask` [H, W] that are further than `radius` from its complement."""
    return ~dilate_mask(~mask, radius)


def resize_mask(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the pixels of an image of `shape` that overlap `mask` [H, W]."""
    height, width = shape
    return resize_image(mask[..., None].float(), height, width)[..., 0] > 0


def fill_holes(mask: Tensor) -> Tensor:
    """Return `mask` [H, W] with the pixels that it encloses."""
    return torch.from_numpy(ndimage.binary_fill_holes(mask.numpy()))


def fill_from_nearest(image: Tensor, mask: Tensor) -> Tensor:
    """Give each pixel of `image` [H, W, ...] the value of the nearest pixel in `mask` [H, W]."""
    rows, columns = ndimage.distance_transform_edt(~mask.numpy(), return_distances=False, return_indices=True)
    return image[torch.from_numpy(rows).long(), torch.from_numpy(columns).long()]


def count_components(mask: Tensor) -> int:
    """Return the number of connected components of `mask` [H, W]."""
    return int(ndimage.label(mask.numpy(), _EIGHT_CONNECTED)[1])


def list_components(mask: Tensor, min_area: float, max_count: int) -> list[Tensor]:
    """Return up to `max_count` connected components [H, W] of `mask` with at least `min_area` pixels, largest first."""
    component_ids = torch.from_numpy(ndimage.label(mask.numpy(), _EIGHT_CONNECTED)[0])
    areas, indices = component_ids.flatten().bincount()[1:].sort(descending=True, stable=True)
    return [component_ids == index + 1 for index in indices[areas >= min_area][:max_count]]


def sample_indices(weights: Tensor, count: int) -> Tensor:
    """Draw up to `count` distinct indices in proportion to `weights` [N], in random order and deterministically."""
    weights = weights.flatten().float()
    # Efraimidis and Spirakis's keys. Unlike `torch.multinomial`, they have no limit on N.
    keys = weights / torch.empty_like(weights).exponential_(generator=torch.Generator().manual_seed(0))
    return keys.topk(min(count, int((weights > 0).sum()))).indices
