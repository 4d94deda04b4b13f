"""Reading of the image files that a user supplies."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, JpegImagePlugin

from splatward_core.files import open_for_reading
from splatward_core.formats.images import check_image_size, create_damaged_image_error, create_image_size_error

from ...editing.input_image import MAX_RESOLUTION, InputImage


def _convert_to_srgba(source: Image.Image) -> Image.Image:
    """Return `source` as 8-bit sRGB with alpha, with its EXIF orientation and its ICC profile applied."""
    image = ImageOps.exif_transpose(source)
    if image.mode.startswith("I"):  # This is 16-bit grayscale, which `convert` would clip instead of scaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    profile = source.info.get("icc_profile")
    if profile and image.mode in ("RGB", "RGBA", "CMYK"):
        output_mode = "RGBA" if image.mode == "RGBA" else "RGB"
        srgb_profile = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb_profile, outputMode=output_mode) or image
    return image.convert("RGBA")


def _get_jpeg_options(source: Image.Image) -> dict[str, object] | None:
    if not isinstance(source, JpegImagePlugin.JpegImageFile):
        return None
    return {"qtables": source.quantization, "subsampling": JpegImagePlugin.get_sampling(source)}


def read_image(path: Path) -> InputImage:
    """Decode the image file at `path`, and downsample it to at most `MAX_RESOLUTION`."""
    with open_for_reading(path) as stream:
        try:
            source = Image.open(stream)
            check_image_size(*source.size, path.name)
            image = _convert_to_srgba(source)
            jpeg_options = _get_jpeg_options(source)
        except Image.DecompressionBombError:
            raise create_image_size_error(path.name) from None
        except (OSError, ValueError, SyntaxError, ImageCms.PyCMSError) as error:
            raise create_damaged_image_error(path.name) from error
    image.thumbnail((MAX_RESOLUTION, MAX_RESOLUTION), Image.Resampling.LANCZOS)
    return InputImage(path.name, torch.from_numpy(np.array(image)) / 255, jpeg_options)
