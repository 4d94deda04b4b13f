"""GT (ground-truth) images and candidates. Each is a packed image that stores the camera of its view."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import bpy
import numpy as np
from bpy.types import Image

from .. import core
from .snapshot import Placement

# Where the pixels came from, before any paint. Version 1 of the record did not tell a render from a file.
ImageSource = Literal["render", "file", "candidate", "unknown"]

ANY_DIGEST = ""  # of a view that came with a file, and whose asset's state at that time is unknown

_VIEW_KEY = "splatward_view"  # JSON: a `GtView`, and a digest of the packed file without paint
_VIEW_VERSION = 2
_DIGEST_LENGTH = 16

_digests: dict[tuple[int, int, int], str] = {}  # of packed files, which the panel needs at each redraw


@dataclass(frozen=True)
class SavedFile:
    """What identifies the file that Save Image last wrote for a view."""

    stem: str = ""
    camera: core.Camera | None = None  # the one in its metadata


@dataclass(frozen=True)
class GtView:
    """The view that an image shows. It refers to no Blender data, so another thread may use it."""

    camera: core.Camera
    placement: Placement  # of the asset, when `camera` saw it
    source: ImageSource
    saved_file: SavedFile = field(default_factory=SavedFile)

    def with_source(self, source: ImageSource) -> Self:
        """Return the same view, for an image from `source`."""
        return replace(self, source=source)

    def matches_points(self, placement: Placement) -> bool:
        """Return whether the asset, which now has `placement`, still has the points that the image shows."""
        return self.placement.digest in (placement.digest, ANY_DIGEST)

    def transform_camera(self, matrix: np.ndarray) -> core.Camera | None:
        """Return the camera of this view for a placement `matrix` [4, 4], or None if that distorts the asset."""
        return self.camera.with_transform(matrix @ np.linalg.pinv(self.placement.matrix))

    def follow_asset(self, matrix: np.ndarray, label: str) -> core.Camera:
        """Call `transform_camera`, and raise an error that names the view as `label` if there is no such camera."""
        camera = self.transform_camera(matrix)
        if camera is None:
            raise core.SplatwardError(
                f"The asset was stretched or mirrored since {label} was set: undo that, or remove it and set it again."
            )
        return camera

    def compute_camera(self, placement: Placement, label: str = "its GT view") -> core.Camera:
        """Return the camera that shows the asset, at its current `placement`, as the image does."""
        if not self.matches_points(placement):  # the difference would be detected as paint
            raise core.SplatwardError(
                f"The asset's points have changed since {label} was set: undo that, or press Render Again."
            )
        return self.follow_asset(placement.matrix, label)


def _hash_packed_file(image: Image) -> str:
    packed_file = image.packed_file
    if packed_file is None:
        return ""
    key = (image.session_uid, packed_file.as_pointer(), packed_file.size)
    if key not in _digests:
        _digests[key] = hashlib.sha256(packed_file.data).hexdigest()[:_DIGEST_LENGTH]
    return _digests[key]


def _read_record(image: Image) -> dict:
    return json.loads(image.get(_VIEW_KEY, "{}"))


def _write_record(image: Image, view: GtView, unpainted_digest: str) -> None:
    saved_camera = view.saved_file.camera
    record = {
        "version": _VIEW_VERSION,
        "camera": core.serialize_camera(view.camera),
        "placement": view.placement.matrix.tolist(),
        "asset": view.placement.digest,
        "unpainted": unpainted_digest,
        "source": view.source,
        "saved_stem": view.saved_file.stem,
        "saved_camera": core.serialize_camera(saved_camera) if saved_camera else None,
    }
    image[_VIEW_KEY] = json.dumps(record)


def store_view(image: Image, view: GtView) -> None:
    """Record that the new, unpainted `image` shows `view`."""
    _write_record(image, view, _hash_packed_file(image))


def store_saved_file(image: Image, saved_file: SavedFile) -> None:
    """Record that `image` was saved as `saved_file`."""
    _write_record(image, replace(read_view(image), saved_file=saved_file), _read_record(image)["unpainted"])


def read_view(image: Image) -> GtView:
    """Return the view that `image` shows."""
    record = _read_record(image)
    if not record:
        raise core.SplatwardError(f"{image.name} is not an image of a GT view: press Set GT View, then Load.")
    if record["version"] > _VIEW_VERSION:
        raise core.SplatwardError(f"{image.name} was saved by a newer Splatward: update the add-on.")
    saved_camera = record.get("saved_camera")
    return GtView(
        camera=core.parse_camera(record["camera"]),
        placement=Placement(np.array(record["placement"]), record["asset"]),
        source=record.get("source", "unknown"),
        saved_file=SavedFile(record.get("saved_stem", ""), core.parse_camera(saved_camera) if saved_camera else None),
    )


def is_painted(image: Image) -> bool:
    """Return whether `image` was painted on in Blender."""
    return image.is_dirty or _hash_packed_file(image) != _read_record(image).get("unpainted")


def is_edited(image: Image) -> bool:
    """Return whether `image` may be more than a plain render of its view."""
    return _read_record(image).get("source") != "render" or is_painted(image)


@bpy.app.handlers.persistent
def _pack_painted_images(*_: object) -> None:
    """Repack the painted GT images, since Blender would save the .blend file without the paint."""
    for image in bpy.data.images:
        if _VIEW_KEY in image and image.is_dirty:
            image.pack()


def register() -> None:
    bpy.app.handlers.save_pre.append(_pack_painted_images)


def unregister() -> None:
    bpy.app.handlers.save_pre.remove(_pack_painted_images)
