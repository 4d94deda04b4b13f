"""The panels of the sidebar's Splatward tab, the menus and the preferences."""

import bpy

from . import (
    camera_panel,
    cleanup_panel,
    deliver_panel,
    edit_panel,
    evaluate_panel,
    main_panel,
    menus,
    preferences,
    preview_icons,
    protect_panel,
    render_panel,
    results_panel,
    trace_panel,
    versions_panel,
)

# Panels with the same `bl_order` appear in the order of their registration, which is that of the workflow.
CLASSES = (
    *preferences.CLASSES,
    *menus.CLASSES,
    *main_panel.CLASSES,
    *versions_panel.CLASSES,
    *cleanup_panel.CLASSES,
    *edit_panel.CLASSES,
    *protect_panel.CLASSES,
    *evaluate_panel.CLASSES,
    *render_panel.CLASSES,
    *deliver_panel.CLASSES,
    *camera_panel.CLASSES,
    *trace_panel.CLASSES,
    *results_panel.CLASSES,
)
_register_classes, _unregister_classes = bpy.utils.register_classes_factory(CLASSES)


def register() -> None:
    preview_icons.register()
    _register_classes()
    menus.register()


def unregister() -> None:
    menus.unregister()
    _unregister_classes()
    preview_icons.unregister()
