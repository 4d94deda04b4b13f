"""Converts between image files and the images that are packed in the .blend file."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bpy
import numpy as np
from bpy.types import Image

from .. import core

logger = logging.getLogger(__name__)

ImageEncoder = Callable[[], bytes]  # returns an image file; it uses no Blender data, so another thread may call it

_MAX_FILE_BYTES = 2**29


def read_image_file(path: Path) -> bytes:
    """Return the content of the image file at `path`. Another thread may call this."""
    with core.open_for_reading(path) as stream:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise core.FileFormatError(f"{path.name} is over the limit of {_MAX_FILE_BYTES // 2**20} MB for an image.")
        return stream.read()


def pack_image(path: Path, content: bytes, name: str) -> Image:
    """Add `content`, which was read from `path`, to the .blend file, which keeps no trace of `path`."""
    is_portable = core.images.is_portable_image(content, path.name)
    try:
        file_image = bpy.data.images.load(str(path))  # reads only the header, which gives the color space
    except RuntimeError as error:
        raise core.SplatwardError(f"{path.name} can't be read: check the file name and the directory.") from error
    try:
        if not is_portable:
            width, height = file_image.size
            if not width:
                raise core.images.create_damaged_image_error(path.name)
            core.images.check_image_size(width, height, path.name)
        # Packing `file_image` would save its path, and a shorter path overwrites only the start of Blender's buffer.
        image = bpy.data.images.new(name, 1, 1, alpha=True)
        image.filepath_raw = f"//{bpy.path.clean_name(name)}{path.suffix}"  # so that Save can't overwrite `path`
        image.pack(data=content, data_len=len(content))
        image.source = "FILE"
        image.colorspace_settings.name = file_image.colorspace_settings.name
        image.alpha_mode = file_image.alpha_mode
    finally:
        bpy.data.images.remove(file_image)
    logger.debug("Packed %s as the image %s.", path.name, image.name)
    return image


def load_packed_image(path: Path, name: str) -> Image:
    """Call `pack_image` with the content of `path`."""
    return pack_image(path, read_image_file(path), name)


def _encode_pixels(pixels: np.ndarray, *, is_float: bool) -> bytes:
    """Return a PNG of Blender's `pixels` [H, W, 4], whose bottom row is first."""
    rgba = pixels[::-1]
    if is_float:  # float buffers are linear and premultiplied
        rgba = core.images.unpremultiply_alpha(rgba)
        rgba[..., :3] = core.linear_to_srgb(rgba[..., :3].clip(0, 1))
    return core.images.encode_png(core.images.quantize_image(rgba))


def create_encoder(image: Image) -> ImageEncoder:
    """Return an encoder of the packed file of `image`, or of a PNG if it has unsaved paint or no portable format."""
    if image.packed_file and not image.is_dirty:
        content = image.packed_file.data
        if core.images.is_portable_image(content, image.name):
            return lambda: content
    width, height = image.size
    if not width:
        raise core.SplatwardError(f"{image.name} has no pixels, since its file is missing or damaged: load it again.")
    pixels = np.empty(len(image.pixels), np.float32)
    image.pixels.foreach_get(pixels)
    return partial(_encode_pixels, pixels.reshape(height, width, -1), is_float=image.is_float)
