"""Assets, cameras and GT images as Blender data-blocks."""

from . import coverage, edit_preview, gt_images, snapshot_cache


def register() -> None:
    snapshot_cache.register()
    gt_images.register()
    coverage.register()
    edit_preview.register()


def unregister() -> None:
    edit_preview.unregister()
    coverage.unregister()
    gt_images.unregister()
    snapshot_cache.unregister()
