"""Stamps that distinguish a job's unmodified output from a user's file, such as a render that was painted on."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL import Image, PngImagePlugin

REPORT_FORMAT = "splatward-report"
_REPORT_HEADER_BYTES = 200  # a report has REPORT_FORMAT within these
_PNG_TEXT_KEY = "splatward"
_DIGEST_LENGTH = 16


def _hash_pixels(image: "Image.Image") -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()[:_DIGEST_LENGTH]


def create_png_stamp(image: "Image.Image") -> "PngImagePlugin.PngInfo":
    """Return a PNG text chunk with a digest of the pixels of `image`."""
    from PIL import PngImagePlugin

    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(_PNG_TEXT_KEY, _hash_pixels(image))
    return png_info


def is_unmodified_output(path: Path) -> bool:
    """Return whether `path` is a report, or an image whose pixels match its stamp."""
    from PIL import Image

    try:
        if path.suffix in (".html", ".json"):
            with path.open("rb") as stream:
                return REPORT_FORMAT.encode() in stream.read(_REPORT_HEADER_BYTES)
        with Image.open(path) as image:
            return _PNG_TEXT_KEY in image.info and image.info[_PNG_TEXT_KEY] == _hash_pixels(image)
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
