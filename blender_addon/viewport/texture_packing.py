"""Packs an asset into the RGBA32F texels that `splat_vertex.glsl` reads."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from gpu.types import Buffer, GPUTexture

from .. import core
from ..data.snapshot import Snapshot

TEXTURE_WIDTH = 8192

_SELECTION_COLOR = (1.0, 0.1, 0.8)
_UNCOVERED_COLOR = np.array([0.0, 0.9, 1.0])
_UNCOVERED_TINT_WEIGHT = 0.7
_TEXTURE_FORMATS = {1: "R32F", 2: "RG32F", 4: "RGBA32F"}  # by channel count
_FLOATS_PER_TEXEL = 4
_BASE_TEXEL_COUNT = 4  # the texels of a Gaussian that precede its SH coefficients

# The floats of one Gaussian.
_POSITION = slice(0, 3)
_OPACITY = 3
_QUAT = slice(4, 8)
_SCALES = slice(8, 11)
_BASE_COLOR = slice(12, 15)
_SH_SCALE = 15
_SH_COEFFICIENTS = slice(16, None)

# Blender's Python API uploads only floats. A float32 holds 24 bits exactly, so two 12-bit coefficients share one.
_SH_COEFFICIENTS_PER_TEXEL = 2 * _FLOATS_PER_TEXEL
_SH_LEVEL_COUNT = 4096
_SH_ZERO_LEVEL = 2047
_MIN_SH_SCALE = 1e-20


def create_texture(texels: np.ndarray) -> GPUTexture:
    """Upload float32 `texels` [H, W, C]."""
    height, width, channel_count = texels.shape
    buffer = Buffer("FLOAT", texels.size, texels.reshape(-1))
    return GPUTexture((width, height), format=_TEXTURE_FORMATS[channel_count], data=buffer)


def apply_selection_tint(colors: np.ndarray) -> np.ndarray:
    """Return `colors` [N, 3] as the viewport shows selected points."""
    return (colors + _SELECTION_COLOR) / 2


def apply_uncovered_tint(colors: np.ndarray) -> np.ndarray:
    """Return `colors` [N, 3] as Show Uncovered shows the Gaussians that no camera reaches."""
    return colors + _UNCOVERED_TINT_WEIGHT * (_UNCOVERED_COLOR - colors)


def _compute_texture_height(texel_count: int) -> int:
    return max(math.ceil(texel_count / TEXTURE_WIDTH), 1)


def _get_gaussian_rows(texels: np.ndarray, gaussian_count: int, texels_per_gaussian: int) -> np.ndarray:
    """Return a view of `texels` that has one row of floats for each Gaussian."""
    used_texels = texels.reshape(-1, _FLOATS_PER_TEXEL)[: gaussian_count * texels_per_gaussian]
    return used_texels.reshape(gaussian_count, texels_per_gaussian * _FLOATS_PER_TEXEL)


def _pack_sh(sh_rest: np.ndarray, rows: np.ndarray) -> None:
    """Quantize `sh_rest` [N, K, 3] relative to each Gaussian's largest coefficient, and write it into `rows`."""
    sh_scales = np.abs(sh_rest).max(axis=(1, 2)).clip(_MIN_SH_SCALE)  # [N]
    coefficients = sh_rest.reshape(len(sh_rest), -1)  # [N, 3K]
    levels = np.zeros((len(sh_rest), 2 * rows[:, _SH_COEFFICIENTS].shape[1]), np.float32)
    levels[:, : coefficients.shape[1]] = np.rint(coefficients / sh_scales[:, None] * _SH_ZERO_LEVEL + _SH_ZERO_LEVEL)
    rows[:, _SH_SCALE] = sh_scales
    rows[:, _SH_COEFFICIENTS] = levels[:, 0::2] + _SH_LEVEL_COUNT * levels[:, 1::2]


def _pack_gaussians(activated: core.ActivatedSplats, selection_mask: np.ndarray, rows: np.ndarray) -> None:
    """Write each Gaussian into its entry of `rows`, with a tint on those in `selection_mask` [N]."""
    rows[:, _POSITION] = activated.positions
    rows[:, _OPACITY] = activated.opacities
    rows[:, _QUAT] = activated.quats
    rows[:, _SCALES] = np.exp(activated.log_scales)
    rows[:, _BASE_COLOR] = activated.base_colors
    rows[selection_mask, _BASE_COLOR] = apply_selection_tint(rows[selection_mask, _BASE_COLOR])
    if activated.sh_rest.size:
        _pack_sh(activated.sh_rest, rows)


@dataclass(frozen=True, eq=False)
class PackedAsset:
    """Each Gaussian's texels are its position and opacity; quaternion; scales; base color and SH scale; then its SH."""

    texels: np.ndarray  # [rows, TEXTURE_WIDTH, 4]
    positions: np.ndarray  # [N, 3] in object space
    texels_per_gaussian: int
    sh_basis_count: int  # without degree 0
    antialiased: bool
    valid_mask: np.ndarray  # for each vertex, whether it is one of the N Gaussians

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        schema = snapshot.columns.schema
        sh_basis_count = core.count_sh_rest_coefficients(schema.sh_degree)
        texels_per_gaussian = _BASE_TEXEL_COUNT + math.ceil(3 * sh_basis_count / _SH_COEFFICIENTS_PER_TEXEL)
        vertex_count = len(snapshot.vertex_positions)
        texture_height = _compute_texture_height(vertex_count * texels_per_gaussian)
        texels = np.zeros((texture_height, TEXTURE_WIDTH, _FLOATS_PER_TEXEL), np.float32)
        rows = _get_gaussian_rows(texels, vertex_count, texels_per_gaussian)
        valid_mask = np.empty(vertex_count, bool)
        gaussian_count = 0
        for row_slice, block in snapshot.iterate_blocks():
            valid_mask[row_slice] = block.valid_mask
            activated = core.ActivatedSplats.from_splats(block)
            selection_mask = snapshot.selection_mask[row_slice][block.valid_mask]
            _pack_gaussians(activated, selection_mask, rows[gaussian_count : gaussian_count + len(activated)])
            gaussian_count += len(activated)
        texels = texels[: _compute_texture_height(gaussian_count * texels_per_gaussian)]
        positions = rows[:gaussian_count, _POSITION].copy()
        return cls(texels, positions, texels_per_gaussian, sh_basis_count, schema.antialiased, valid_mask)

    def with_uncovered_tint(self, uncovered_mask: np.ndarray) -> Self:
        """Return a copy in which the vertices of `uncovered_mask` are tinted."""
        texels = self.texels.copy()
        rows = _get_gaussian_rows(texels, len(self.positions), self.texels_per_gaussian)
        row_mask = uncovered_mask[self.valid_mask]
        rows[row_mask, _BASE_COLOR] = apply_uncovered_tint(rows[row_mask, _BASE_COLOR])
        return replace(self, texels=texels)
