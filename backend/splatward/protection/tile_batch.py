"""Crops of several views, packed into one encoder input.

An asset covers about a third of a view, and a background pixel costs the encoder as much as an asset pixel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..ops.image import resize_image
from ..rendering import BlendWeights
from .color_perturbation import ColorPerturbation


@dataclass(frozen=True, eq=False)
class TileBatch:
    """A square grid of equally sized views."""

    views: Sequence[BlendWeights]  # in row-major order
    grid_size: int  # tiles per side

    def join_tiles(self, tiles: Sequence[Tensor]) -> Tensor:
        """Return the image [H, W, C] that has one of `tiles` [h, w, C] for each view."""
        row_starts = range(0, len(tiles), self.grid_size)
        rows = [torch.cat(list(tiles[start : start + self.grid_size]), dim=1) for start in row_starts]
        return torch.cat(rows)

    def split_tiles(self, image: Tensor) -> list[Tensor]:
        """Return the tiles [h, w, C] of `image` [H, W, C]. This is the inverse of `join_tiles`."""
        return [tile for row in image.chunk(self.grid_size) for tile in row.chunk(self.grid_size, dim=1)]

    def render(self, perturbation: ColorPerturbation) -> Tensor:
        """Return the perturbed image [H, W, 3] on black."""
        return self.join_tiles([view.render_image(perturbation.get_visible_offsets(view)) for view in self.views])

    def render_background(self, gray_levels: np.ndarray) -> Tensor:
        """Return the image [H, W, 1] that a background of one of `gray_levels` behind each view adds."""
        pairs = zip(self.views, gray_levels, strict=True)
        return self.join_tiles([float(gray_level) * (1 - view.alpha) for view, gray_level in pairs])

    def resample_tiles(self, image: Tensor, tile_mask: np.ndarray) -> Tensor:
        """Downsample the tiles in `tile_mask` by 2 and upsample them again, which removes about what JPEG does."""
        tiles = self.split_tiles(image)
        for index in np.flatnonzero(tile_mask):
            height, width = tiles[index].shape[:2]
            downsampled = resize_image(tiles[index], height // 2, width // 2, "bicubic")
            tiles[index] = resize_image(downsampled, height, width, "bicubic")
        return self.join_tiles(tiles)

    @cached_property
    def original(self) -> Tensor:
        """The unperturbed image [H, W, 3] on black."""
        return self.join_tiles([view.render_image() for view in self.views])

    @cached_property
    def alpha(self) -> Tensor:
        """The accumulated opacity [H, W, 1]."""
        return self.join_tiles([view.alpha for view in self.views])
