"""The round trip of a GT image through an outside editor: writing its file, and loading the edited one back."""

import re
from pathlib import Path

import numpy as np
from bpy.types import Image, Object

from .. import core
from . import asset, cameras, gt_images, gt_list, mesh_storage, packed_images
from .gt_images import ANY_DIGEST, GtView
from .packed_images import ImageEncoder
from .snapshot import Placement

_CAMERA_TOLERANCE = 1e-4


def compute_file_camera(asset_object: Object, view: GtView) -> core.Camera:
    """Return the camera of `view` for the file that the asset came from, which no later transform affects."""
    camera = view.transform_camera(np.eye(4)) or view.camera
    return camera.with_translation(mesh_storage.read_origin(asset_object.data))


def _is_same_camera(first: core.Camera, second: core.Camera | None) -> bool:
    if second is None:
        return False
    first_values, second_values = (
        np.array([*camera.position, *camera.rotation.ravel(), camera.fx / camera.width]) for camera in (first, second)
    )
    return np.allclose(first_values, second_values, rtol=0, atol=_CAMERA_TOLERANCE)


def _find_image_by_camera(asset_object: Object, file_camera: core.Camera) -> Image | None:
    """Return the GT image whose view has `file_camera`, which is from a file's metadata. The active one comes first."""
    origin = mesh_storage.read_origin(asset_object.data)
    for image in sorted(gt_list.list_images(asset_object), key=lambda image: image != asset_object.splatward.gt_image):
        view = gt_images.read_view(image)
        rendered_camera = view.camera.with_translation(origin)
        known_cameras = (view.saved_file.camera, compute_file_camera(asset_object, view), rendered_camera)
        if any(_is_same_camera(file_camera, camera) for camera in known_cameras):
            return image
    return None


def _find_image_by_file_name(asset_object: Object, path: Path) -> Image | None:
    """Return the only GT image that was saved under a name that `path` contains as whole words, or None."""
    matches = []
    for image in gt_list.list_images(asset_object):
        stem = gt_images.read_view(image).saved_file.stem
        if stem and re.search(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])", path.stem, re.IGNORECASE):
            matches.append(image)
    return matches[0] if len(matches) == 1 else None


def write_gt_file(encode: ImageEncoder, file_camera: core.Camera, path: Path) -> None:
    """Write a PNG that has `file_camera` in its metadata. Another thread may call this."""
    core.write_bytes(path, core.embed_camera(core.images.convert_to_png(encode()), file_camera))


def identify_view(asset_object: Object, path: Path) -> Image | GtView | None:
    """Return the GT image that the file at `path` was made from, by its metadata or its name, or None.

    For a file with a camera that the asset does not list, such as one from `splatward render`, return that view.
    """
    file_camera = core.read_embedded_camera(packed_images.read_image_file(path), path.name)
    if file_camera is None:
        return _find_image_by_file_name(asset_object, path)
    if image := _find_image_by_camera(asset_object, file_camera):
        return image
    gt_list.check_capacity(asset_object)
    return GtView(cameras.subtract_origin(file_camera, asset_object), Placement(np.eye(4), ANY_DIGEST), "file")


def _read_checked_file(path: Path) -> bytes:
    content = packed_images.read_image_file(path)
    core.images.check_portable_image(content, path.name)
    return content


def load_gt_file(asset_object: Object, path: Path, target: Image | GtView) -> core.Coroutine[None]:
    """Pack the file at `path` unchanged, instead of the GT image `target`, or as the image of a new view `target`."""
    asset_uid = asset_object.session_uid
    view = target if isinstance(target, GtView) else gt_images.read_view(target)
    replaced_uid = None if isinstance(target, GtView) else target.session_uid
    yield 0  # so that the undo step of a button's operator precedes the change
    content = yield from core.run_in_thread(lambda: _read_checked_file(path))
    if owner := asset.find_object_by_uid(asset_uid):
        image = packed_images.pack_image(path, content, f"{owner.name} GT")
        gt_images.store_view(image, view.with_source("file"))
        gt_list.insert_image(owner, image, gt_list.find_image_by_uid(owner, replaced_uid))
