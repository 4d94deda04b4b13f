"""The real spherical harmonics (SH) of 3DGS, in its order and with its signs."""

from math import pi, sqrt
from typing import Any

import numpy as np

SH_C0 = 0.5 / sqrt(pi)
MAX_SH_DEGREE = 3

# The normalization constants are named for the degree l and the absolute order |m|.
_C1 = sqrt(3 / pi) / 2
_C2_M0 = sqrt(5 / pi) / 4
_C2 = sqrt(15 / pi) / 2  # for |m| = 1 and 2
_C3_M0 = sqrt(7 / pi) / 4
_C3_M1 = sqrt(21 / (2 * pi)) / 4
_C3_M2 = sqrt(105 / pi) / 2
_C3_M3 = sqrt(35 / (2 * pi)) / 4

_ROTATION_SAMPLE_COUNT = 64


def count_sh_rest_coefficients(degree: int) -> int:
    """Return the number of coefficients per channel, excluding the constant (DC) term."""
    return (degree + 1) ** 2 - 1


def evaluate_sh_degree_1(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Evaluate the 3 basis functions of degree 1. The backend also compiles this function and the next two."""
    return -_C1 * y, _C1 * z, -_C1 * x


def evaluate_sh_degree_2(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Evaluate the 5 basis functions of degree 2."""
    return _C2 * x * y, -_C2 * y * z, _C2_M0 * (3 * (z * z) - 1), -_C2 * x * z, _C2 / 2 * (x * x - y * y)


def evaluate_sh_degree_3(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Evaluate the 7 basis functions of degree 3."""
    xx = x * x
    yy = y * y
    zz = z * z
    return (
        -_C3_M3 * y * (3 * xx - yy),
        _C3_M2 * x * y * z,
        -_C3_M1 * y * (5 * zz - 1),
        _C3_M0 * z * (5 * zz - 3),
        -_C3_M1 * x * (5 * zz - 1),
        _C3_M2 / 2 * z * (xx - yy),
        -_C3_M3 * x * (xx - 3 * yy),
    )


def evaluate_sh_rest_basis(x: Any, y: Any, z: Any, count: int) -> list[Any]:
    """Evaluate the first `count` non-constant basis functions at unit directions, given as arrays or tensors."""
    basis: list[Any] = []
    for evaluate_degree in (evaluate_sh_degree_1, evaluate_sh_degree_2, evaluate_sh_degree_3):
        if len(basis) < count:
            basis += evaluate_degree(x, y, z)
    return basis[:count]


def _create_basis_matrix(directions: np.ndarray, count: int) -> np.ndarray:
    """Return the values [M, count] of the non-constant basis functions at `directions` [3, M]."""
    x, y, z = directions
    return np.stack(evaluate_sh_rest_basis(x, y, z, count), axis=1)


def compute_sh_rotation_matrix(rotation: np.ndarray, count: int) -> np.ndarray:
    """Return the matrix [count, count] that applies `rotation` [3, 3], which may be improper, to SH coefficients."""
    directions = np.random.default_rng(0).normal(size=(3, _ROTATION_SAMPLE_COUNT))
    directions /= np.linalg.norm(directions, axis=0)
    # Each band is closed under rotation, so a least squares fit on enough directions is exact.
    basis = _create_basis_matrix(directions, count)
    rotated_basis = _create_basis_matrix(rotation @ directions, count)
    return np.linalg.lstsq(rotated_basis, basis, rcond=None)[0]
