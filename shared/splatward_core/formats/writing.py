"""Writing a scene in the format of its file extension."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import FileFormatError
from ..files import PathLike, open_atomic
from ..lazy_rows import LazyRows
from ..scene.activated_splats import ActivatedSplats, LazySplats
from ..scene.camera_rig import compute_negative_y_up_matrix
from ..scene.morton import compute_morton_codes
from ..scene.protection_marker import COMMENT_PREFIX, Marker, get_packed_marker, mark_for_packing
from ..scene.spherical_harmonics import SH_C0
from ..scene.splats import SH_DC_COLUMNS, Splats
from ..scene.transforms import transform_splats
from . import compressed_ply, glb, sog, splat, spz
from .delivery_records import MARKERLESS_FORMATS, record_digest
from .detection import get_output_format
from .packed_origin import get_origin_notices, with_packing_origin
from .ply import write_ply_blocks
from .validation import UnsupportedDataError

_ENCODERS: dict[str, Callable[[LazySplats], Iterable[bytes | memoryview]]] = {
    "compressed.ply": compressed_ply.encode,
    "sog": sog.encode,
    "splat": splat.encode,
    "glb": glb.encode,
}
_FORMATS_WITH_FIXED_UP_AXIS = ("spz", "splat", "glb")
_SPATIALLY_ORDERED_FORMATS = ("compressed.ply", "sog")
_POSITIVE_Y = [0, 1, 0]
_NORMAL_COLUMNS = ("nx", "ny", "nz")  # the Inria trainer writes them, and nothing reads them

logger = logging.getLogger(__name__)


def _activate_valid_rows(splats: Splats, format_name: str) -> LazySplats:
    """Return the valid rows of `splats`, in the format's order, and with the comments that it is to hold."""
    valid_mask = splats.valid_mask
    if not valid_mask.any():
        raise UnsupportedDataError("No Gaussian has finite values, so the file would be empty.")
    comments = mark_for_packing(splats).comments
    antialiased = splats.antialiased
    row_indices = None if valid_mask.all() else np.flatnonzero(valid_mask)
    if format_name in _SPATIALLY_ORDERED_FORMATS:
        positions = splats.positions if row_indices is None else splats.positions[row_indices]
        order = np.argsort(compute_morton_codes(positions))
        row_indices = order if row_indices is None else row_indices[order]
    if not splats.has_columns(SH_DC_COLUMNS):  # the range of RGB columns is inferred from all rows, not from a block
        splats = splats.with_columns(SH_DC_COLUMNS, (splats.base_colors - 0.5) / SH_C0)
    splats = replace(splats, rows=np.asarray(splats.rows), header=())

    def read_rows(row_slice: slice) -> ActivatedSplats:
        block = splats.take(row_slice if row_indices is None else row_indices[row_slice])
        cloud = ActivatedSplats.from_valid_splats(block, with_sh_rest=format_name != "splat")
        return replace(cloud, antialiased=antialiased, comments=comments)

    return LazyRows(int(np.count_nonzero(valid_mask)), read_rows)


def _encode_packed(splats: Splats, format_name: str) -> Iterable[bytes | memoryview]:
    """Return the consecutive parts of the packed file."""
    splats = with_packing_origin(splats, format_name)
    is_y_up_spz = format_name == "spz" and splats.up.tolist() == _POSITIVE_Y
    if format_name in _FORMATS_WITH_FIXED_UP_AXIS and not is_y_up_spz:
        splats = transform_splats(splats, compute_negative_y_up_matrix(splats.up))
    clouds = _activate_valid_rows(splats, format_name)
    if format_name == "spz":
        return spz.encode(clouds, is_y_up=is_y_up_spz)
    return _ENCODERS[format_name](clouds)


def _write_packed(splats: Splats, path: PathLike, format_name: str) -> None:
    """Write a packed file. If its format can't hold the marker, that is recorded before the file takes its name."""
    parts = _encode_packed(splats, format_name)
    marker = get_packed_marker(splats) if format_name in MARKERLESS_FORMATS else Marker("unprotected")
    needs_record = marker.protection != "unprotected"
    digest = hashlib.sha256()
    with open_atomic(path) as stream:
        for part in parts:
            stream.write(part)
            if needs_record:
                digest.update(part)
        if needs_record:
            record_digest(digest.hexdigest(), marker)


def write_splats(splats: Splats, path: PathLike) -> None:
    """Write `splats` atomically. In a plain PLY, whatever was read and not changed is written bit for bit.

    Args:
        splats: The asset.
        path: The output file, whose extension is one of `WRITABLE_FORMATS`.

    Raises:
        FileFormatError: The format is not writable, or can't hold the asset.
    """
    format_name = get_output_format(path)
    logger.debug("Writing %d Gaussians to %s.", len(splats), path)
    if format_name == "ply":
        with open_atomic(path) as stream:
            write_ply_blocks(splats, len(splats), [splats.rows], stream)
        return
    try:
        _write_packed(splats, path, format_name)
    except UnsupportedDataError as error:
        raise FileFormatError(f"{Path(path).name} can't hold the asset. {error}") from error


def list_dropped_attributes(splats: Splats, format_name: str) -> list[str]:
    """Return notices of what the format omits from the asset, apart from quantization."""
    if format_name == "ply":
        return []
    attributes = []
    if format_name == "splat" and splats.sh_degree:
        attributes.append("view-dependent colour (SH)")
    if format_name == "splat" and splats.antialiased:
        attributes.append("the anti-aliasing mode")
    if format_name in MARKERLESS_FORMATS and any(COMMENT_PREFIX in comment for comment in splats.comments):
        attributes.append("the protection's marker")
    if set(splats.column_names) - {*splats.rendered_column_names, *_NORMAL_COLUMNS}:
        attributes.append("the further columns")
    notices = [f"A .{format_name} does not keep {', or '.join(attributes)}."] if attributes else []
    return notices + get_origin_notices(splats, format_name)
