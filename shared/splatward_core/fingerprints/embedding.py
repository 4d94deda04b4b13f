"""The fingerprint: each Gaussian moves along each of its three axes by a small amplitude, with a keyed sign.

Delivered files depend on `compute_reference_id` and `derive_sign_bits`, so neither may ever change. The amplitudes
are stored in the registry, so they are the same on every platform and in every release.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..scene.duplicates import find_duplicates
from ..scene.splats import OPACITY_COLUMN, POSITION_COLUMNS, ROTATION_COLUMNS, SCALE_COLUMNS, Splats
from .cloud import Cloud

KEY_BYTES = 32
SCALE_FRACTION = 0.03  # the largest amplitude, as a fraction of the Gaussian's standard deviation along that axis
MAX_SPACING_FRACTION = 0.1  # the largest amplitude, as a fraction of the distance to the nearest Gaussian

_NEIGHBOR_COUNT = 8
_MAX_CONTRAST = 0.01  # the mean squared color difference, times the squared opacity, above which amplitudes shrink
_MIN_GAIN = 0.1
_SIGN_DOMAIN = b"splatward fingerprint 1"
_REFERENCE_ID_LENGTH = 32  # hexadecimal digits
_BLOCK_SIZE = 1 << 16


@dataclass(frozen=True, eq=False)
class Reference:
    """An asset without a fingerprint, from which all of its recipients' copies are made and measured."""

    identifier: str
    cloud: Cloud
    spacings: np.ndarray  # [N] the distance to the nearest Gaussian at another position
    amplitudes: np.ndarray  # [N, 3] along each Gaussian's own axes

    @classmethod
    def from_splats(cls, splats: Splats) -> Self:
        """Compute the reference of `splats`, whose rows are all valid."""
        cloud = Cloud.from_splats(splats)
        scales = np.exp(cloud.log_scales.astype(float))
        spacings, neighbor_indices = _find_neighbors(cloud)
        spacings = np.where(np.isfinite(spacings) & (spacings > 0), spacings, scales.max(axis=1))
        amplitudes = np.minimum(SCALE_FRACTION * scales, MAX_SPACING_FRACTION * spacings[:, None])
        amplitudes *= _compute_masking_gains(cloud, neighbor_indices)[:, None]
        return cls(compute_reference_id(splats), cloud, spacings.astype(np.float32), amplitudes.astype(np.float32))


def _find_neighbors(cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """Return each Gaussian's distance [N] to the nearest one at another position, and its nearest ones [N, K]."""
    first_rows, ranks = find_duplicates(cloud.positions - cloud.positions[0])
    distinct_rows = np.flatnonzero(ranks == 0)
    distinct_cloud = cloud.take(distinct_rows)
    distances, indices = distinct_cloud.find_nearest(distinct_cloud.positions, _NEIGHBOR_COUNT + 1)
    rows = np.searchsorted(distinct_rows, first_rows)
    return distances[rows, 1], distinct_rows[indices[rows, 1:]]


def _compute_masking_gains(cloud: Cloud, neighbor_indices: np.ndarray) -> np.ndarray:
    """Return the factors [N] that attenuate the displacements that would be the most visible.

    Most of the visible error comes from overlapping Gaussians that swap their depth order. Its mean square grows with
    the amplitude, the area, and the squares of the opacity and of the difference from the neighbors' colors.
    """
    colors = cloud.rgba[:, :3]
    contrasts = np.mean([np.square(colors[indices] - colors).mean(axis=1) for indices in neighbor_indices.T], axis=0)
    contrast_gains = _MAX_CONTRAST / np.maximum(np.square(cloud.rgba[:, 3]) * contrasts, _MAX_CONTRAST)
    log_radii = cloud.sorted_log_scales[:, :2].mean(axis=1)
    size_gains = np.exp(np.minimum(np.median(log_radii) - log_radii, 0))
    return np.maximum(contrast_gains * size_gains, _MIN_GAIN)


def compute_reference_id(splats: Splats) -> str:
    """Hash the stored geometry and opacities, so that recolored or newly protected versions share one reference."""
    names = [name for name in (*ROTATION_COLUMNS, *SCALE_COLUMNS, OPACITY_COLUMN) if name in splats.column_names]
    digest = hashlib.sha256(splats.file_positions.astype("<f8", copy=False).data)
    digest.update(splats.get_columns(names).astype("<f4", copy=False).data)
    return digest.hexdigest()[:_REFERENCE_ID_LENGTH]


def derive_sign_bits(key: bytes, reference: Reference) -> np.ndarray:
    """Return uint8 bits [N, 3] from SHAKE-256, where 1 is a positive sign. Each reference has independent ones."""
    bit_count = reference.amplitudes.size
    stream = hashlib.shake_256(_SIGN_DOMAIN + key + bytes.fromhex(reference.identifier)).digest(-(-bit_count // 8))
    return np.unpackbits(np.frombuffer(stream, np.uint8), count=bit_count).reshape(-1, 3)


def embed_fingerprint(splats: Splats, reference: Reference, key: bytes) -> Splats:
    """Return `splats`, whose reference is `reference`, with the fingerprint of `key`. Only the positions change."""
    local_offsets = np.where(derive_sign_bits(key, reference), reference.amplitudes, -reference.amplitudes)
    positions = reference.cloud.positions.copy()
    for start in range(0, len(positions), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        positions[rows] += np.einsum("nij,nj->ni", reference.cloud.compute_axes(rows), local_offsets[rows])
    return splats.with_columns(POSITION_COLUMNS, positions)
