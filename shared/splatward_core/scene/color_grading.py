"""Exposure, white balance and saturation, as one linear map of color.

A render is linear in the Gaussians' colors, and those are linear in their SH coefficients. So mapping every coefficient
grades the image from every direction. Colors are gamma-encoded, where a gain g in linear light is g^(1 / gamma).
"""

import numpy as np

from .protection_marker import mark_changed
from .splats import Splats, list_sh_rest_columns

_GAMMA = 2.2
_LUMINANCE_WEIGHTS = np.array([0.2126, 0.7152, 0.0722])  # ITU-R BT.709
# The change of each channel, in stops, at a temperature or a tint of 1.
_TEMPERATURE_STOPS = np.array([1.0, 0.0, -1.0])
_TINT_STOPS = np.array([0.0, -1.0, 0.0])


def compute_color_matrix(
    *, exposure: float = 0, temperature: float = 0, tint: float = 0, saturation: float = 1
) -> np.ndarray:
    """Return the matrix [3, 3] that grades a gamma-encoded color. `ColorGradeSettings` describes the parameters."""
    gains = np.exp2(temperature * _TEMPERATURE_STOPS + tint * _TINT_STOPS)
    gains /= np.average(gains, weights=_LUMINANCE_WEIGHTS)  # so that white balance keeps the luminance of gray
    gains *= np.exp2(exposure)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) * _LUMINANCE_WEIGHTS
    return saturation_matrix * gains ** (1 / _GAMMA)


def is_identity_grade(color_matrix: np.ndarray) -> bool:
    """Return whether `color_matrix` [3, 3] changes no color."""
    return np.allclose(color_matrix, np.eye(3), rtol=0, atol=1e-7)


def _map_sh_rest(block: Splats, color_matrix: np.ndarray, valid_mask: np.ndarray) -> None:
    """Apply `color_matrix` to the view-dependent coefficients of the rows in `valid_mask`, in place."""
    sh_rest = block.sh_rest[valid_mask].transpose(2, 1, 0)  # [3, K, M]
    names = list_sh_rest_columns(sh_rest.shape[1])
    mapped_columns = np.tensordot(color_matrix, sh_rest, 1).reshape(len(names), sh_rest.shape[2])
    for name, values in zip(names, mapped_columns, strict=True):
        block.rows[name][valid_mask] = values


def grade_colors(splats: Splats, color_matrix: np.ndarray) -> Splats:
    """Apply `color_matrix` [3, 3] to each SH coefficient of the valid rows. The identity changes no bit.

    A protection was optimized for the old colors, so the result's marker is "changed".
    """
    if is_identity_grade(color_matrix):
        return splats
    color_matrix = color_matrix.astype(np.float32)
    valid_mask = splats.valid_mask
    result = splats.with_base_colors(splats.base_colors[valid_mask] @ color_matrix.T, valid_mask)
    for row_slice, block in result.iterate_blocks():
        _map_sh_rest(block, color_matrix, valid_mask[row_slice])
    return mark_changed(result)
