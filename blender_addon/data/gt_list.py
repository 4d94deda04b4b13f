"""The list of GT views that each asset has. An entry is a GT image, which stores its own view.

`gt_image` is the active entry. A file of release 0.1.0 has that property and no list, so it always counts as listed.
"""

import bpy
from bpy.types import Image, Object

from .. import core
from . import gt_images


def format_label(index: int) -> str:
    """Return what the panel and messages call the view at `index`. A number would clash with the backend's."""
    return f"GT view {chr(ord('A') + index)}"


def list_images(asset_object: Object) -> list[Image]:
    """Return the asset's GT images, except those that were deleted from the .blend file."""
    asset_properties = asset_object.splatward
    images = [*(entry.image for entry in asset_properties.gt_views), asset_properties.gt_image]
    return list(dict.fromkeys(image for image in images if image is not None))


def list_edited_images(asset_object: Object) -> list[Image]:
    """Return the GT images that an edit follows. A plain render would ask for its side to stay as it is."""
    return list(filter(gt_images.is_edited, list_images(asset_object)))


def get_image(asset_object: Object, index: int | None = None) -> Image:
    """Return the GT image at `index`. By default it is the active one, or else the first."""
    images = list_images(asset_object)
    if not images:
        raise core.SplatwardError(f"{asset_object.name} has no GT view yet: press Set GT View, or use a candidate.")
    if index is None:
        return asset_object.splatward.gt_image or images[0]
    if not 0 <= index < len(images):
        raise core.SplatwardError(f"index={index} names no GT view of {asset_object.name}, which has {len(images)}.")
    return images[index]


def get_label(asset_object: Object, image: Image) -> str:
    """Return `format_label` for one of the asset's GT images."""
    return format_label(list_images(asset_object).index(image))


def find_image_by_uid(asset_object: Object, session_uid: int | None) -> Image | None:
    """Return the asset's GT image with `session_uid`. During a background task it may be removed or undone."""
    return next((image for image in list_images(asset_object) if image.session_uid == session_uid), None)


def check_capacity(asset_object: Object) -> None:
    """Raise if the asset has as many GT views as an edit accepts."""
    max_count = len(core.GT_IMAGE_ROLES)
    if len(list_images(asset_object)) >= max_count:
        raise core.SplatwardError(f"{asset_object.name} has {max_count} GT views, which is the limit: remove one.")


def _write_list(asset_object: Object, images: list[Image], active_image: Image | None) -> None:
    entries = asset_object.splatward.gt_views
    entries.clear()
    for image in images:
        entries.add().image = image
    asset_object.splatward.gt_image = active_image


def activate_image(asset_object: Object, image: Image | None) -> None:
    """Make `image` the asset's active GT image, or have none."""
    _write_list(asset_object, list_images(asset_object), image)


def replace_in_image_editors(old_image: Image | None, new_image: Image | None) -> None:
    """Show `new_image` in every image editor that shows `old_image`, so that no stroke goes on an image out of use."""
    spaces = (space for screen in bpy.data.screens for area in screen.areas for space in area.spaces)
    for space in spaces:
        if space.type == "IMAGE_EDITOR" and old_image is not None and space.image == old_image:
            space.image = new_image


def _release_image(old_image: Image, new_image: Image | None) -> None:
    """Keep `old_image` in the .blend file if it was painted on, and show `new_image` in its image editors."""
    if gt_images.is_painted(old_image):
        old_image.use_fake_user = True
    replace_in_image_editors(old_image, new_image)


def insert_image(asset_object: Object, image: Image, replaced_image: Image | None = None) -> None:
    """List `image` instead of `replaced_image`, or else at the end, and make it active."""
    images = list_images(asset_object)
    if replaced_image is None:
        check_capacity(asset_object)
        images.append(image)
    else:
        images[images.index(replaced_image)] = image
        _release_image(replaced_image, image)
    _write_list(asset_object, images, image)


def remove_image(asset_object: Object, image: Image) -> None:
    """Remove `image` from the list. If it was active, the last remaining one becomes active."""
    images = [other for other in list_images(asset_object) if other != image]
    active_image = asset_object.splatward.gt_image
    if active_image == image:
        active_image = images[-1] if images else None
    _release_image(image, None)
    _write_list(asset_object, images, active_image)
