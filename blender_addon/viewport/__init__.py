"""The 3D viewport, and the GPU drawing of assets in it."""

from . import draw_handler, preview_caption


def register() -> None:
    draw_handler.register()
    preview_caption.register()


def unregister() -> None:
    preview_caption.unregister()
    draw_handler.unregister()
