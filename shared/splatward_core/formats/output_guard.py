"""The check that stops a protected result from replacing a scan, which may be its owner's only original."""

import codecs
import logging
from pathlib import Path

from ..errors import SplatwardError
from ..scene.protection_marker import COMMENT_PREFIX, get_protection_state
from .delivery_records import has_markerless_format, is_recorded_output
from .detection import has_packed_signature, has_ply_signature
from .ply_elements import MAX_HEADER_BYTES
from .reading import read_splats
from .validation import is_file

logger = logging.getLogger(__name__)


def _is_unmarked_scan(path: Path) -> bool:
    """Return whether `path` holds 3D data without a protection marker."""
    with path.open("rb") as stream:
        prefix = stream.read(MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
    if has_ply_signature(prefix):  # the header is enough, and covers meshes and point clouds too
        header = prefix.partition(b"end_header")[0]
        return f"comment {COMMENT_PREFIX}".encode() not in header
    if has_markerless_format(path):
        return bool(prefix)
    return has_packed_signature(prefix) and get_protection_state(read_splats(path)) == "unprotected"


def is_unprotected_scan(path: Path) -> bool:
    """Return whether `path` holds 3D data, even damaged or unreadable, that is not a known result of Splatward."""
    if not is_file(path):
        return False
    try:
        return _is_unmarked_scan(path) and not is_recorded_output(path)
    except (OSError, SplatwardError) as error:
        logger.debug("%s is unreadable, so it counts as an unprotected scan: %s", path, error)
        return True


def check_output_is_not_scan(output: Path) -> None:
    """Refuse an `output` path at which writing would replace an unprotected scan."""
    if is_unprotected_scan(output):
        raise SplatwardError(
            f"{output} holds a scan that is not known to be protected, and would be lost: choose another name for"
            " the output, or move that file away."
        )
