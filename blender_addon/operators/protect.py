"""Protect Asset, and its preview."""

from pathlib import Path

from bpy import props
from bpy.types import Context, Object, OperatorProperties

from .. import core, properties
from ..client import job_io, job_runner
from ..client.job_runner import JobRequest
from ..data import asset, packed_images, snapshot_cache, version_tree
from ..properties import ARGUMENT_OPTIONS
from ..runtime.state import StrengthPreview, runtime_state
from .base import AssetOperator, JobOperator

_ADDED_GAUSSIANS_WARNING = "This copy still holds the original Gaussians: to sell it, protect with the baked method."


@properties.add_setting_properties(core.ProtectSettings)
class SPLATWARD_OT_protect_asset(JobOperator, AssetOperator):
    """Make a copy of the active asset with an adversarial perturbation, which degrades the results of AI editors"""

    bl_idname = "splatward.protect_asset"
    bl_label = "Protect Asset"

    target: props.StringProperty(
        description="The path of the image that the targeted objective makes an AI editor see", options=ARGUMENT_OPTIONS
    )
    from_original: props.BoolProperty(
        description="Protect the unprotected asset that the active one was made from", options=ARGUMENT_OPTIONS
    )

    @classmethod
    def description(cls, context: Context, arguments: OperatorProperties) -> str:
        if arguments.from_original:
            return "Make a fully protected copy of the unprotected asset that this version was made from"
        if arguments.draft:
            return "Make a quick copy of the active asset with a weak protection, to try the workflow. Do not sell it"
        if arguments.again:
            return "Add a second perturbation to a copy of this protected asset, which makes the change more visible"
        return ""

    def _find_input_asset(self, context: Context) -> Object:
        active_object = context.active_object
        if not self.from_original:
            return active_object
        original = version_tree.find_unprotected_original(context, active_object)
        if original is None:
            raise core.SplatwardError(
                f"{active_object.name} has no unprotected original in this scene: import that, and protect it."
            )
        asset.exit_edit_mode(active_object)
        return original

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = self._find_input_asset(context)
        panel_settings = context.scene.splatward.protect
        settings = properties.resolve_settings(core.ProtectSettings, self, panel_settings)
        if not settings.again:
            core.check_not_protected(snapshot_cache.get_protection_state(context, asset_object), asset_object.name)
        inputs = job_io.collect_scene_inputs(context, asset_object)
        if self.properties.is_property_set("target"):
            inputs["target"] = job_io.read_file(self.target)
        elif settings.resolved_objective == "targeted" and panel_settings.target:
            inputs["target"] = packed_images.create_encoder(panel_settings.target)()
        request = JobRequest("protect", settings, inputs, asset_object.name)
        warnings = [_ADDED_GAUSSIANS_WARNING] if settings.method_spec.adds_gaussians else []
        add_asset = job_io.create_asset_handler(asset_object.name, asset_object, warnings)
        job_runner.run_job(request, add_asset, blocking=blocking)


@properties.add_setting_properties(core.PreviewSettings)
class SPLATWARD_OT_preview_strengths(JobOperator, AssetOperator):
    """Show how each strength looks on a small window of the active asset, without protecting the asset"""

    bl_idname = "splatward.preview_strengths"
    bl_label = "Preview Strengths"

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = context.active_object
        asset_uid = asset_object.session_uid
        overrides = properties.get_measurement_overrides(context, self)
        settings = properties.resolve_settings(core.PreviewSettings, self, **overrides)

        def store_images(output_directory: Path, status: core.Status) -> None:
            file_names = core.registry.PREVIEW_WINDOW_FILE_NAMES
            images = {name: (output_directory / file_name).read_bytes() for name, file_name in file_names.items()}
            runtime_state.strength_preview = StrengthPreview(asset_uid, images)

        request = JobRequest("preview", settings, job_io.collect_scene_inputs(context, asset_object), asset_object.name)
        job_runner.run_job(request, store_images, blocking=blocking)


CLASSES = (SPLATWARD_OT_protect_asset, SPLATWARD_OT_preview_strengths)
