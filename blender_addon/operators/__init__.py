"""The operators of `bpy.ops.splatward`. Modules import shared code from `base` and lower layers, never each other.

Blender shows an operator's docstring as its tooltip, and adds the final period itself.
"""

import bpy

from . import (
    backend,
    cameras,
    cleanup,
    deliver,
    edit,
    evaluate,
    gt_views,
    import_export,
    jobs,
    native_splats,
    protect,
    render,
    selection,
    trace,
    versions,
)

CLASSES = (
    *backend.CLASSES,
    *cameras.CLASSES,
    *cleanup.CLASSES,
    *deliver.CLASSES,
    *edit.CLASSES,
    *evaluate.CLASSES,
    *gt_views.CLASSES,
    *import_export.CLASSES,
    *jobs.CLASSES,
    *native_splats.CLASSES,
    *protect.CLASSES,
    *render.CLASSES,
    *selection.CLASSES,
    *trace.CLASSES,
    *versions.CLASSES,
)
register, unregister = bpy.utils.register_classes_factory(CLASSES)
