"""Affine transforms of Gaussians: their positions, covariances and view-dependent colors."""

import numpy as np

from .spherical_harmonics import compute_sh_rotation_matrix
from .splats import MIP_FILTER_COLUMN, POSITION_COLUMNS, ROTATION_COLUMNS, SCALE_COLUMNS, Splats, list_sh_rest_columns

_LINEAR_TOLERANCE = 1e-6  # the rounding error of a float32 matrix
_UNIFORM_SCALE_TOLERANCE = 10 * _LINEAR_TOLERANCE  # relative to the largest scale factor
_TRANSLATION_TOLERANCE = 1e-12

_ColumnValues = dict[str, np.ndarray]


def replace_zero_quats(quats: np.ndarray) -> None:
    """Replace each zero quaternion in `quats` [N, 4] wxyz with the identity, in place."""
    quats[~quats.any(axis=1), 0] = 1


def quats_to_matrices(quats: np.ndarray) -> np.ndarray:
    """Convert `quats` [N, 4] wxyz of any length to rotation matrices [N, 3, 3]. A zero quaternion is the identity."""
    unit_quats = quats / np.linalg.norm(quats, axis=1, keepdims=True).clip(1e-20)
    skew = np.cross(np.eye(3), unit_quats[:, None, 1:])  # [N, 3, 3] the cross-product matrix of the vector part
    return np.eye(3) + 2 * unit_quats[:, :1, None] * skew + 2 * skew @ skew


def rotate_vectors(quats: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Rotate each of `vectors` [N, 3] by its unit quaternion in `quats` [N, 4] wxyz."""
    # The unit quaternion (w, u) rotates v to v + 2 u × (u × v + w v).
    inner_term = np.cross(quats[:, 1:], vectors) + quats[:, :1] * vectors
    return vectors + 2 * np.cross(quats[:, 1:], inner_term)


def matrices_to_quats(matrices: np.ndarray) -> np.ndarray:
    """Convert rotation `matrices` [N, 3, 3] to unit quaternions [N, 4] wxyz, by Shepperd's method."""
    traces = np.trace(matrices, axis1=1, axis2=2)
    transposed = matrices.transpose(0, 2, 1)
    # This is 4 q qᵀ. Each row is a multiple of q, and the one with the largest diagonal entry is the most accurate.
    outer_products = np.empty((len(matrices), 4, 4))
    outer_products[:, 0, 0] = 1 + traces
    outer_products[:, 0, 1:] = (matrices - transposed)[:, (2, 0, 1), (1, 2, 0)]
    outer_products[:, 1:, 0] = outer_products[:, 0, 1:]
    outer_products[:, 1:, 1:] = matrices + transposed + (1 - traces)[:, None, None] * np.eye(3)
    best_rows = np.einsum("nii->ni", outer_products).argmax(axis=1)
    quats = outer_products[np.arange(len(matrices)), best_rows]
    return quats / np.linalg.norm(quats, axis=1, keepdims=True)


def create_left_multiplication_matrix(quat: np.ndarray) -> np.ndarray:
    """Return the matrix [4, 4] that maps a quaternion p to the Hamilton product `quat` × p."""
    w, x, y, z = quat
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])


def _is_identity(linear: np.ndarray) -> bool:
    return np.allclose(linear, np.eye(3), rtol=0, atol=_LINEAR_TOLERANCE)


def _transform_covariances(splats: Splats, linear: np.ndarray) -> _ColumnValues:
    """Return the rotation and scale columns after a non-uniform scale, from the SVD of each Gaussian's new axes."""
    scales = np.exp(splats.log_scales.astype(float))
    scaled_axes = linear @ quats_to_matrices(splats.quats.astype(float)) * scales[:, None]
    rotations, new_scales, _ = np.linalg.svd(scaled_axes)
    rotations[:, :, 2] *= np.linalg.det(rotations)[:, None]  # makes each rotation proper
    columns = dict(zip(ROTATION_COLUMNS, matrices_to_quats(rotations).T, strict=True))
    columns.update(zip(_list_scale_columns(splats), np.log(new_scales.clip(1e-30)).T, strict=False))
    return columns


def _list_scale_columns(splats: Splats) -> list[str]:
    """Return the scale columns that `splats` have, which are only two for 2DGS."""
    return [name for name in SCALE_COLUMNS if name in splats.column_names]


def _rotate_quats(splats: Splats, rotation: np.ndarray) -> _ColumnValues:
    """Return the rotation columns after `rotation` [3, 3], which may be improper."""
    # A Gaussian is symmetric about its center, so a reflection acts on it as a proper rotation.
    proper_rotation = rotation * np.linalg.det(rotation)
    rotation_quat = matrices_to_quats(proper_rotation[None])[0]
    quats = splats.quats
    replace_zero_quats(quats)
    return dict(zip(ROTATION_COLUMNS, create_left_multiplication_matrix(rotation_quat) @ quats.T, strict=True))


def _rotate_sh(splats: Splats, rotation: np.ndarray) -> _ColumnValues:
    """Return the `f_rest` columns after `rotation` [3, 3], which may be improper."""
    sh_rest = splats.sh_rest.transpose(0, 2, 1)  # [N, 3, K]
    coefficient_count = sh_rest.shape[2]
    sh_rotation = compute_sh_rotation_matrix(rotation, coefficient_count)
    rotated_sh = sh_rest.reshape(-1, coefficient_count) @ sh_rotation.T.astype(np.float32)
    return dict(zip(list_sh_rest_columns(coefficient_count), rotated_sh.reshape(len(splats), -1).T, strict=True))


def _transform_attributes(splats: Splats, linear: np.ndarray) -> _ColumnValues:
    """Return the columns, other than the position, that the map `linear` [3, 3] changes."""
    left_vectors, scale_factors, right_vectors = np.linalg.svd(linear)
    rotation = left_vectors @ right_vectors  # the orthogonal factor of the polar decomposition
    has_rotation = not _is_identity(rotation)
    columns: _ColumnValues = {}
    if np.ptp(scale_factors) > _UNIFORM_SCALE_TOLERANCE * scale_factors[0]:
        columns |= _transform_covariances(splats, linear)
    else:
        if has_rotation:
            columns |= _rotate_quats(splats, rotation)
        log_scale_factor = np.log(scale_factors).mean()
        if abs(log_scale_factor) > _LINEAR_TOLERANCE:
            columns |= {name: splats.rows[name] + log_scale_factor for name in _list_scale_columns(splats)}
    if splats.has_columns([MIP_FILTER_COLUMN]):
        columns[MIP_FILTER_COLUMN] = splats.rows[MIP_FILTER_COLUMN] * np.cbrt(scale_factors.prod())
    if has_rotation and splats.sh_degree:
        columns |= _rotate_sh(splats, rotation)
    return columns


def transform_splats(splats: Splats, matrix: np.ndarray, where: np.ndarray | None = None) -> Splats:
    """Apply the affine `matrix` [4, 4], relative to `splats.origin`, to all Gaussians or to the mask `where` [N].

    The identity changes no bit.
    """
    linear = matrix[:3, :3]
    translation = matrix[:3, 3:]  # [3, 1]
    is_translation = _is_identity(linear)
    if is_translation and np.allclose(translation, 0, rtol=0, atol=_TRANSLATION_TOLERANCE):
        return splats
    mask = splats.valid_mask if where is None else where & splats.valid_mask
    origin = np.reshape(splats.origin, (3, 1))
    result = splats.copy()
    for row_slice, block in result.iterate_blocks():
        indices = np.flatnonzero(mask[row_slice])
        if not len(indices):
            continue
        selected = block.take(indices)
        positions = np.stack([selected.rows[name] for name in POSITION_COLUMNS]).astype(float) - origin  # [3, M]
        columns = dict(zip(POSITION_COLUMNS, linear @ positions + (translation + origin), strict=True))
        if not is_translation:
            columns |= _transform_attributes(selected, linear)
        destination = slice(None) if len(indices) == len(block) else indices  # a slice is faster to assign to
        for name, values in columns.items():
            block.rows[name][destination] = values
    return result
