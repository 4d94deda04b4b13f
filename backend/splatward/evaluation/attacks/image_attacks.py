"""Attacks on a rendered image [H, W, 3], which an attacker applies before editing it."""

import io

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from ...ops.image import to_pil_image

_BLUR_SIGMA = 1  # pixels


def compress_jpeg(image: Tensor, quality: int) -> Tensor:
    """Encode `image` as a JPEG of `quality`, and decode it again."""
    stream = io.BytesIO()
    to_pil_image(image).save(stream, "JPEG", quality=quality)
    return _to_tensor(Image.open(stream), image.device)


def downsample_and_upsample(image: Tensor) -> Tensor:
    """Downsample `image` by 2 and upsample it again, with Lanczos filtering."""
    pil_image = to_pil_image(image)
    downsampled = pil_image.resize((pil_image.width // 2, pil_image.height // 2), Image.Resampling.LANCZOS)
    return _to_tensor(downsampled.resize(pil_image.size, Image.Resampling.LANCZOS), image.device)


def blur_image(image: Tensor) -> Tensor:
    """Apply a Gaussian blur to `image`."""
    return _to_tensor(to_pil_image(image).filter(ImageFilter.GaussianBlur(_BLUR_SIGMA)), image.device)


def add_noise(image: Tensor, sigma: float) -> Tensor:
    """Add Gaussian noise to `image`. The noise is the same in each call, so it adds no difference between images."""
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    return (image + sigma * noise.to(image.device)).clamp(0, 1)


def _to_tensor(pil_image: Image.Image, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(pil_image)).to(device) / 255
