"""The camera that Apple's SHARP stores after the vertices of a PLY, from whose one photo it predicted the asset."""

import io
import logging

import numpy as np

from ...errors import SplatwardError
from ...scene.camera import Camera
from ...scene.splats import Splats
from ..ply_elements import get_keyword, parse_schema, read_elements
from .checks import check_camera

logger = logging.getLogger(__name__)

# Each element has one property, of its own name, and one row for each value.
_ELEMENT_SHAPES = {"extrinsic": (4, 4), "intrinsic": (3, 3), "image_size": (2,)}
_VIEW_SIZE = 512  # the longer side, in pixels


def _read_camera_arrays(splats: Splats) -> list[np.ndarray] | None:
    """Return the arrays of `_ELEMENT_SHAPES`, or None if the elements after the vertices lack one."""
    starts = [index for index, line in enumerate(splats.header) if get_keyword(line) == "element"]
    names = [splats.header[index].split()[1] for index in starts]
    if "vertex" not in names[:-1] or not set(_ELEMENT_SHAPES) <= set(names):
        return None
    lines = ["format binary_little_endian 1.0", *splats.header[starts[names.index("vertex") + 1] :]]
    elements = read_elements(io.BytesIO(splats.trailing_elements), lines, parse_schema(lines), "The PLY")
    rows_by_name = {element.name: element.data for element in elements}
    return [rows_by_name[name][name].astype(float).reshape(shape) for name, shape in _ELEMENT_SHAPES.items()]


def read_embedded_camera(splats: Splats) -> Camera | None:
    """Return the camera in the PLY elements of `splats`, relative to its origin, or None if there is no valid one."""
    try:
        arrays = _read_camera_arrays(splats)
        if arrays is None:
            return None
        world_to_camera, intrinsics, (width, height) = arrays
        rotation = world_to_camera[:3, :3].T
        position = -rotation @ world_to_camera[:3, 3] - splats.origin
        (fx, _, cx), (_, fy, cy) = intrinsics[:2].tolist()
        camera = Camera("source", int(width), int(height), fx, fy, cx, cy, rotation, position)
        check_camera(camera, 0)
    except (KeyError, ValueError, OverflowError, SplatwardError) as error:
        logger.debug("Ignoring the camera in the PLY's elements: %r", error)
        return None
    return camera.with_resolution(_VIEW_SIZE)
