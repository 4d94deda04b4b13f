"""A temporary change of how one asset is drawn, which needs no new upload of the asset itself."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gpu.types import GPUTexture

from .. import core
from .texture_packing import TEXTURE_WIDTH, create_texture

TINTED_MARK = 1
HIDDEN_MARK = 2
TINT_COLOR = (0.2, 1.0, 0.1)
TINT_WEIGHT = 0.8


def create_mark_texture(values: np.ndarray) -> GPUTexture:
    """Upload the marks `values` [N], one in each texel."""
    texels = np.zeros((max(math.ceil(len(values) / TEXTURE_WIDTH), 1), TEXTURE_WIDTH, 1), np.float32)
    texels.reshape(-1)[: len(values)] = values
    return create_texture(texels)


@dataclass(frozen=True, eq=False)
class Marks:
    """Which of an asset's vertices are tinted or hidden."""

    values: np.ndarray  # [N] 0, TINTED_MARK or HIDDEN_MARK
    valid_mask: np.ndarray  # [N] the vertices that `PackedAsset` holds

    @cached_property
    def texture(self) -> GPUTexture:
        return create_mark_texture(self.values[self.valid_mask])


@dataclass(frozen=True)
class Overlay:
    """A color grade and marks. All overlays of one image share their marks."""

    grade: core.ColorGradeSettings
    marks: Marks | None

    @property
    def color_matrix(self) -> np.ndarray:
        return core.compute_color_matrix(**self.grade.to_dict())
