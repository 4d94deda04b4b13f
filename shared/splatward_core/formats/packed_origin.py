"""The local origin that is subtracted from an asset at map coordinates, which a packed format can't resolve."""

from dataclasses import replace

import numpy as np

from ..scene.activated_splats import ActivatedSplats
from ..scene.origin import ZERO_ORIGIN, Origin, format_origin, to_origin
from ..scene.splats import Splats
from .validation import DamagedDataError, parse_floats

_ORIGIN_COMMENT = "splatward origin "  # followed by the offset to add to the file's positions
_FORMATS_WITH_COMMENTS = ("compressed.ply", "sog", "glb")


def with_packing_origin(splats: Splats, format_name: str) -> Splats:
    """Give `splats` the origin that the packed format needs, and a comment that records it unless it is zero."""
    # Only SPZ's fixed point is coarser than the float32 that an asset may already be in.
    if splats.has_double_positions or format_name == "spz":
        splats = splats.with_local_origin()
    elif splats.origin != ZERO_ORIGIN:
        splats = replace(splats, origin=ZERO_ORIGIN)
    if splats.origin == ZERO_ORIGIN:
        return splats
    return splats.with_comment(_ORIGIN_COMMENT, " ".join(map(repr, splats.origin)))


def restore_origin(cloud: ActivatedSplats) -> ActivatedSplats:
    """Move a cloud that was recentered for packing back to its map coordinates."""
    origin_comments = [comment for comment in cloud.comments if comment.startswith(_ORIGIN_COMMENT)]
    if not origin_comments:
        return cloud
    fields = origin_comments[0].removeprefix(_ORIGIN_COMMENT).split()
    coordinates = parse_floats(fields, "coordinates in the origin comment")
    if len(coordinates) != 3:
        raise DamagedDataError(f"The origin comment must have 3 coordinates, not {len(coordinates)}.")
    positions = cloud.positions + np.array(to_origin(coordinates))
    other_comments = [comment for comment in cloud.comments if not comment.startswith(_ORIGIN_COMMENT)]
    return replace(cloud, positions=positions, comments=other_comments)


def get_lost_origin(splats: Splats, format_name: str) -> Origin:
    """Return the offset that is missing after the asset is written in the format and read back."""
    if format_name == "ply" or format_name in _FORMATS_WITH_COMMENTS:
        return ZERO_ORIGIN
    return with_packing_origin(splats, format_name).origin


def get_origin_notices(splats: Splats, format_name: str) -> list[str]:
    """Return a notice with the offset, if writing the asset in the format recenters it."""
    if format_name == "ply":
        return []
    origin = with_packing_origin(splats, format_name).origin
    if origin == ZERO_ORIGIN:
        return []
    notice = f"A .{format_name} can't resolve map coordinates, so the offset {format_origin(origin)} was subtracted."
    if format_name in _FORMATS_WITH_COMMENTS:
        notice += " A comment in the file holds it, and Splatward adds it back."
    return [notice]
