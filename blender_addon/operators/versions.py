"""The operators of the Versions panel."""

from bpy import props
from bpy.types import Context, Event, Object

from .. import core
from ..data import asset, version_tree
from ..data.mesh_storage import is_asset
from ..properties import ARGUMENT_OPTIONS
from .base import Operator


class _VersionOperator(Operator):
    """An operator on a version that is given by name."""

    version: props.StringProperty(
        description="The name of the version's object. By default it is the active one", options=ARGUMENT_OPTIONS
    )

    def get_version(self, context: Context) -> Object:
        version = context.scene.objects.get(self.version) if self.version else context.active_object
        if not is_asset(version):
            raise core.SplatwardError(f"version={self.version!r} names no asset in this scene.")
        return version


class SPLATWARD_OT_switch_version(_VersionOperator):
    """Show this version of the asset instead of the others, and make it the active one"""

    bl_idname = "splatward.switch_version"
    bl_label = "Switch Version"

    def run(self, context: Context) -> None:
        version_tree.switch_version(context, self.get_version(context))


class SPLATWARD_OT_compare_version(_VersionOperator):
    """Compare the active version with this one in the viewport. Press it again to end the comparison"""

    bl_idname = "splatward.compare_version"
    bl_label = "Compare"

    def run(self, context: Context) -> None:
        version = self.get_version(context)
        active_object = context.active_object
        if version == active_object or version not in version_tree.find_tree(context, active_object):
            raise core.SplatwardError(f"{version.name} is not another version of the active asset: choose one that is.")
        view = context.scene.splatward.view
        is_comparing = view.compare != "OFF" and view.mode == "SPLATS"
        if is_comparing and version == version_tree.find_compared_version(context, active_object):
            view.compare = "OFF"
            view.compared_identity = ""
            return
        view.compared_identity = asset.ensure_unique_identity(version)
        view.mode = "SPLATS"  # Points can't be compared.
        if view.compare == "OFF":
            view.compare = "SPLIT"


class SPLATWARD_OT_delete_version(_VersionOperator):
    """Delete this version, and keep those that were made from it. Deleting an original needs a confirmation"""

    bl_idname = "splatward.delete_version"
    bl_label = "Delete Version"

    force: props.BoolProperty(description="Delete the version even if it is an original", options=ARGUMENT_OPTIONS)

    def invoke(self, context: Context, event: Event) -> set[str]:
        try:
            version = self.get_version(context)
        except core.SplatwardError:  # `execute` reports it
            return self.execute(context)
        loss = version_tree.describe_deletion_loss(context, version)
        if not loss:
            return self.execute(context)
        self.force = True  # Only a confirmation leads to `execute`.
        return context.window_manager.invoke_confirm(
            self, event, title=f"Delete {version.name}?", message=loss, confirm_text="Delete", icon="WARNING"
        )

    def run(self, context: Context) -> None:
        version = self.get_version(context)
        if not self.force and (loss := version_tree.describe_deletion_loss(context, version)):
            raise core.SplatwardError(f"{loss} To delete it, pass force=True.")
        version_tree.delete_version(context, version)


CLASSES = (SPLATWARD_OT_switch_version, SPLATWARD_OT_compare_version, SPLATWARD_OT_delete_version)
