"""Image preprocessing in plain torch, so that it is differentiable and needs no torchvision."""

from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor


class ChannelStatistics(NamedTuple):
    """The mean and the standard deviation of each RGB channel in a network's training data."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
IMAGENET_STATISTICS = ChannelStatistics(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
CLIP_STATISTICS = ChannelStatistics(mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711))


def compute_luma(colors: Tensor) -> Tensor:
    """Return the luma [..., 1] of `colors` [..., 3], which approximates their luminance."""
    return (colors @ colors.new_tensor(LUMA_WEIGHTS))[..., None]


def dilate_with_square(mask: Tensor, radius: int) -> Tensor:
    """Dilate `mask` [H, W] with a square of `radius` pixels, in two separable passes."""
    kernel_size = 2 * radius + 1
    dilated = torch.nn.functional.max_pool2d(mask[None].float(), (kernel_size, 1), 1, (radius, 0))
    return torch.nn.functional.max_pool2d(dilated, (1, kernel_size), 1, (0, radius))[0] > 0


def to_pil_image(image: Tensor) -> Image.Image:
    """Clip `image` [H, W, C] to [0, 1], and quantize it to 8 bits."""
    pixels = (image.detach().clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.cpu().numpy())


def resize_image(image: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """Resample `image` [H, W, C] to [height, width, C], with antialiasing."""
    if image.shape[:2] == (height, width):
        return image
    batch = image.permute(2, 0, 1)[None]
    resized_batch = torch.nn.functional.interpolate(batch, (height, width), mode=mode, antialias=True)
    return resized_batch[0].permute(1, 2, 0)


def normalize_image(image: Tensor, statistics: ChannelStatistics) -> Tensor:
    """Standardize the channels of `image` [H, W, 3], and return it as a batch [1, 3, H, W]."""
    mean, std = image.new_tensor(statistics)
    return ((image - mean) / std)[None].permute(0, 3, 1, 2)


def compute_clipped_error(image: Tensor, target: Tensor) -> Tensor:
    """Return `image - target`. A value above 1 matches a white target, but keeps its gradient toward a darker one."""
    is_unsaturated = (image < 1) | (target < 1)
    return (image - target) * is_unsaturated
