"""Render as Splats and Render as Points."""

import bpy
from bpy.types import Context

from .. import core
from ..data import native_splats, versions
from ..runtime import scheduler
from ..runtime.state import runtime_state
from .base import AssetOperator, prepare_asset


class SPLATWARD_OT_make_native(AssetOperator):
    """Add a copy that EEVEE and Cycles render as splats, and set the view transform and bounces that it needs"""

    bl_idname = "splatward.make_native"
    bl_label = "Render as Splats"

    def run(self, context: Context) -> None:
        is_update = native_splats.find_copy(context, context.active_object) is not None
        is_blocking = self.is_blocking

        def create() -> core.Coroutine[str]:
            asset_object = yield from native_splats.create_copy(prepare_asset(context))
            versions.render_in_place_of_versions(bpy.context, asset_object)
            changes = [] if is_update else native_splats.adjust_scene(bpy.context.scene)
            runtime_state.info_message = f"Render as Splats changed {', and '.join(changes)}." if changes else ""
            if not is_blocking:
                scheduler.push_undo_step(SPLATWARD_OT_make_native.bl_label)
            return runtime_state.info_message

        if message := self.run_background_task("Copying the asset for EEVEE and Cycles", create()):
            self.report({"INFO"}, message)


class SPLATWARD_OT_remove_native(AssetOperator):
    """Delete the copy that Render as Splats made, so that EEVEE and Cycles render the asset as points again"""

    bl_idname = "splatward.remove_native"
    bl_label = "Render as Points"

    def run(self, context: Context) -> None:
        native_splats.remove_copy(context, context.active_object)


CLASSES = (SPLATWARD_OT_make_native, SPLATWARD_OT_remove_native)
