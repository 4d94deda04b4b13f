"""Composition and PNG encoding of the images that jobs write."""

import io
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ...ops.image import to_pil_image
from .provenance import create_png_stamp

DIFFERENCE_GAIN = 4
_LABEL_MARGIN_X = 6  # pixels
_LABEL_MARGIN_Y = 4
_MIN_FONT_SIZE = 11
_WIDTH_PER_FONT_SIZE = 28


def encode_png(image: Tensor | Image.Image) -> bytes:
    """Return `image` [H, W, 3] as a PNG, with the stamp that `is_unmodified_output` checks."""
    pil_image = to_pil_image(image) if isinstance(image, Tensor) else image
    stream = io.BytesIO()
    pil_image.save(stream, "PNG", compress_level=1, pnginfo=create_png_stamp(pil_image))
    return stream.getvalue()


def create_comparison_image(before: Tensor, after: Tensor) -> Image.Image:
    """Return `before` and `after` [H, W, 3] and their amplified difference, side by side."""
    difference = 0.5 + DIFFERENCE_GAIN * (after.clamp(0, 1) - before.clamp(0, 1))
    return create_labeled_row([before, after, difference], ["before", "after", f"difference x{DIFFERENCE_GAIN}"])


def create_labeled_row(images: Sequence[Tensor], labels: Sequence[str]) -> Image.Image:
    """Return `images` [H, W, 3] of equal size in a row, each with its label."""
    row = to_pil_image(torch.cat(list(images), dim=1))
    image_width = row.width // len(images)
    font_size = max(_MIN_FONT_SIZE, image_width // _WIDTH_PER_FONT_SIZE)
    for index, label in enumerate(labels):
        position = (index * image_width + _LABEL_MARGIN_X, _LABEL_MARGIN_Y)
        ImageDraw.Draw(row).text(position, label, "white", font_size=font_size, stroke_width=1, stroke_fill="black")
    return row
