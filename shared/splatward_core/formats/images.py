"""Image files as bytes. Unlike Blender's own codecs, these functions may run on any thread."""

import io

import numpy as np
from PIL import Image, ImageOps

from ..errors import FileFormatError

MAX_IMAGE_PIXEL_COUNT = 64_000_000

_PORTABLE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")  # Blender and the backend both decode these.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError)
_PNG_COMPRESS_LEVEL = 1
_MIN_ALPHA = 1e-6


def create_damaged_image_error(name: str) -> FileFormatError:
    """Return the error for the file called `name`, which can't be decoded as an image."""
    return FileFormatError(f"{name} is damaged, or is not an image: save it as a PNG or a JPEG.")


def check_image_size(width: int, height: int, name: str) -> None:
    """Raise if the image called `name` has more than MAX_IMAGE_PIXEL_COUNT pixels."""
    if width * height > MAX_IMAGE_PIXEL_COUNT:
        raise create_image_size_error(name)


def create_image_size_error(name: str) -> FileFormatError:
    """Return the error for the image called `name`, which has too many pixels."""
    return FileFormatError(f"{name} is over the limit of {MAX_IMAGE_PIXEL_COUNT // 10**6} megapixels.")


def _open_image(content: bytes, name: str) -> Image.Image | None:
    try:
        image = Image.open(io.BytesIO(content), formats=_PORTABLE_FORMATS)
    except Image.DecompressionBombError:
        raise create_image_size_error(name) from None
    except _DECODING_ERRORS:
        return None
    check_image_size(*image.size, name)
    return image


def is_portable_image(content: bytes, name: str) -> bool:
    """Return whether the file `content` has the header of a format that both Blender and the backend decode."""
    return _open_image(content, name) is not None


def check_portable_image(content: bytes, name: str) -> None:
    """Raise if the file `content` has a portable format, and is damaged or too large."""
    try:
        if image := _open_image(content, name):
            image.load()
    except _DECODING_ERRORS as error:
        raise create_damaged_image_error(name) from error


def _save_png(image: Image.Image, icc_profile: bytes | None = None) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=_PNG_COMPRESS_LEVEL, icc_profile=icc_profile)
    return stream.getvalue()


def unpremultiply_alpha(rgba: np.ndarray) -> np.ndarray:
    """Convert a float image [H, W, 4] from premultiplied alpha to straight alpha, which image files store."""
    alpha = rgba[..., 3:]
    return np.concatenate([rgba[..., :3] / alpha.clip(_MIN_ALPHA), alpha], axis=2)


def quantize_image(image: np.ndarray) -> np.ndarray:
    """Clip a float `image` to [0, 1], and convert it to uint8."""
    return np.rint(image.clip(0, 1) * 255).astype(np.uint8)


def encode_png(pixels: np.ndarray) -> bytes:
    """Return a PNG file of `pixels` [H, W, 3 or 4], which is uint8 with the top row first."""
    return _save_png(Image.fromarray(pixels))


def decode_rgba_png(content: bytes) -> np.ndarray:
    """Return the uint8 pixels [H, W, 4] of a PNG file, with the top row first."""
    return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]).convert("RGBA"))


def convert_to_png(content: bytes) -> bytes:
    """Return the portable image file `content` as a PNG. A PNG is returned unchanged."""
    image = Image.open(io.BytesIO(content), formats=_PORTABLE_FORMATS)
    if image.format == "PNG":
        return content
    icc_profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None
    return _save_png(ImageOps.exif_transpose(image).convert("RGBA"), icc_profile)
