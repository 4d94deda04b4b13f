"""antimatter15's .splat: 32 bytes for each Gaussian, with no header and no SH."""

from collections.abc import Iterable

import numpy as np

from ..lazy_rows import LazyRows
from ..scene.activated_splats import ActivatedSplats, LazySplats, create_empty_sh_rest
from ..scene.origin import get_sample_rows
from .quantization import MAX_UINT8, compute_log_scales, dequantize, quantize
from .validation import DamagedDataError, check_gaussian_count

_ROW_DTYPE = np.dtype([("position", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("rotation", "u1", 4)])
_QUAT_ZERO_LEVEL = 128
_QUAT_NORM_TOLERANCE = 0.05
_MIN_QUAT_NORM = 1e-6
_MIN_PLAUSIBLE_FRACTION = 0.5


def _decode_quats(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the stored quaternions [N, 4], and their norms [N]."""
    components = dequantize(np.ascontiguousarray(rows["rotation"].T), _QUAT_ZERO_LEVEL) - 1  # [4, N]
    return components.T, np.sqrt(np.square(components).sum(axis=0))


def _check_rows_are_gaussians(rows: np.ndarray) -> None:
    """Check a sample of `rows`. Without a header, nothing else tells a .splat from another file."""
    sample = rows[get_sample_rows(len(rows))]
    _, quat_norms = _decode_quats(sample)
    is_plausible = (np.abs(quat_norms - 1) < _QUAT_NORM_TOLERANCE) & (sample["scale"] >= 0).all(axis=1)
    plausible_count = np.count_nonzero(is_plausible)
    if plausible_count < _MIN_PLAUSIBLE_FRACTION * len(sample):
        raise DamagedDataError(
            f"Only {plausible_count:,} of {len(sample):,} sampled rows have a unit quaternion and non-negative scales."
        )


def _decode_rows(rows: np.ndarray) -> ActivatedSplats:
    quats, quat_norms = _decode_quats(rows)
    rgba = dequantize(np.ascontiguousarray(rows["rgba"].T)).T
    return ActivatedSplats(
        positions=rows["position"],
        quats=quats / quat_norms.clip(_MIN_QUAT_NORM)[:, None],
        log_scales=compute_log_scales(rows["scale"]),
        opacities=rgba[:, 3],
        base_colors=rgba[:, :3],
        sh_rest=create_empty_sh_rest(len(rows)),
    )


def decode(data: bytes) -> LazySplats:
    """Decode a .splat file."""
    if len(data) % _ROW_DTYPE.itemsize:
        raise DamagedDataError(f"Its size, {len(data):,} bytes, is not a multiple of {_ROW_DTYPE.itemsize}.")
    rows = np.frombuffer(data, _ROW_DTYPE)
    check_gaussian_count(len(rows), len(data))
    _check_rows_are_gaussians(rows)
    return LazyRows(len(rows), lambda row_slice: _decode_rows(rows[row_slice]))


def _encode_rows(cloud: ActivatedSplats) -> bytes:
    rows = np.empty(len(cloud), _ROW_DTYPE)
    rows["position"] = cloud.positions
    rows["scale"] = np.exp(cloud.log_scales)
    rows["rgba"][:, :3] = quantize(cloud.base_colors)
    rows["rgba"][:, 3] = quantize(cloud.opacities)
    rows["rotation"] = quantize((cloud.quats + 1) * (_QUAT_ZERO_LEVEL / MAX_UINT8))
    return rows.view(np.uint8).tobytes()


def encode(clouds: LazySplats) -> Iterable[bytes]:
    """Return the consecutive parts of a .splat file."""
    return clouds.map(_encode_rows)
