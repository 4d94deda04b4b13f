"""Icons for the preview images of a running job. They are not stored in the .blend file."""

import hashlib
import tempfile
from pathlib import Path

import bpy.utils.previews
from bpy.types import ImagePreview

_MAX_PREVIEW_COUNT = 64

_previews: bpy.utils.previews.ImagePreviewCollection


def load_preview(png: bytes) -> ImagePreview:
    """Return a cached preview of the content of a PNG file."""
    key = hashlib.sha256(png).hexdigest()
    if key not in _previews:
        if len(_previews) >= _MAX_PREVIEW_COUNT:
            _previews.clear()
        with tempfile.TemporaryDirectory(prefix="splatward-") as directory:
            path = Path(directory, f"{key}.png")
            path.write_bytes(png)
            preview = _previews.load(key, str(path), "IMAGE")
            # Blender loads the file lazily. Reading the sizes makes it do so while the file exists.
            _ = preview.image_size[:]
            _ = preview.icon_size[:]
    return _previews[key]


def register() -> None:
    global _previews
    _previews = bpy.utils.previews.new()


def unregister() -> None:
    bpy.utils.previews.remove(_previews)
