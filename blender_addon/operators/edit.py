"""Edit Asset, its preview, and the candidates for a GT (ground-truth) image."""

import tempfile
from dataclasses import replace
from pathlib import Path

import bpy
from bpy import props
from bpy.types import Context, OperatorProperties

from .. import core, properties
from ..client import edit_jobs, editor_inputs, job_io, job_runner
from ..client.job_runner import EncodableInput, JobRequest
from ..data import asset, cameras, edit_preview, gt_files, gt_images, gt_list, packed_images
from ..data.gt_images import GtView
from ..data.snapshot import Placement, Snapshot
from ..properties import ARGUMENT_OPTIONS
from ..runtime.state import runtime_state
from ..viewport import areas
from .base import NO_UNDO, AssetOperator, JobOperator, Operator, prepare_asset, to_absolute_path

_ALIGNMENT_IMAGE_NAME = "Splatward alignment"


@properties.add_setting_properties(core.CandidatesSettings, exclude=["gt_view", "rig"])
class SPLATWARD_OT_make_candidates(JobOperator, AssetOperator):
    """Generate candidates for the GT image by the prompt, from the GT view or else from views all around the asset"""

    bl_idname = "splatward.make_candidates"
    bl_label = "Make Candidates"

    more: props.BoolProperty(description="Keep the existing candidates, and add the new ones", options={"SKIP_SAVE"})

    @classmethod
    def description(cls, context: Context, arguments: OperatorProperties) -> str:
        return "Generate more candidates for the GT image, and keep the existing ones" if arguments.more else ""

    def start_job(self, context: Context, *, blocking: bool) -> None:
        settings = properties.resolve_edit_settings(core.CandidatesSettings, self, context)
        asset_object = prepare_asset(context)
        keep_existing = self.more
        if keep_existing:  # the same seed would give the same images
            settings = replace(settings, seed=settings.seed + len(asset_object.splatward.candidates))
        asset_uid = asset_object.session_uid
        asset_name = asset_object.name
        gt_image = asset_object.splatward.gt_image
        gt_view = gt_images.read_view(gt_image) if gt_image else None
        # With neither a GT view nor listed cameras, the job plans its own.
        inputs = job_io.collect_scene_inputs(context, asset_object, [] if gt_view else None)
        inputs |= editor_inputs.collect_workflow_input(settings, self, context.scene.splatward.edit)
        placement: Placement

        def derive_cameras(scene: Snapshot) -> dict[str, EncodableInput]:
            nonlocal placement
            placement = Placement.from_snapshot(scene)
            return {"cameras": [gt_view.compute_camera(placement)]} if gt_view else {}

        def add_candidates(output_directory: Path, status: core.Status) -> None:
            owner = asset.find_object_by_uid(asset_uid)
            if owner is None:
                return
            if not keep_existing:
                owner.splatward.candidates.clear()
            for candidate in status.summary["candidates"]:
                image = packed_images.load_packed_image(output_directory / candidate["file"], f"{asset_name} candidate")
                camera = cameras.subtract_origin(core.parse_camera(candidate["camera"]), owner)
                gt_images.store_view(image, GtView(camera.with_resolution(max(image.size)), placement, "candidate"))
                owner.splatward.candidates.add().image = image

        request = JobRequest("candidates", settings, inputs, asset_name, derive_inputs=derive_cameras)
        job_runner.run_job(request, add_candidates, blocking=blocking)


class SPLATWARD_OT_use_candidate(AssetOperator):
    """Make this candidate the image of the active GT view, or of a new one"""

    bl_idname = "splatward.use_candidate"
    bl_label = "Use Candidate"

    index: props.IntProperty(description="The index of the candidate to use, from 0", options={"HIDDEN"})

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        candidates = asset_object.splatward.candidates
        if not 0 <= self.index < len(candidates) or candidates[self.index].image is None:
            raise core.SplatwardError(
                f"index={self.index} names no candidate of {asset_object.name}, which has {len(candidates)}."
            )
        image = candidates[self.index].image.copy()  # so that painting leaves the candidate unchanged
        image.name = f"{asset_object.name} GT"
        gt_list.insert_image(asset_object, image, asset_object.splatward.gt_image)


@properties.add_setting_properties(core.EditSettings, exclude=["gt_view", "rig"])
class SPLATWARD_OT_edit_asset(JobOperator, AssetOperator):
    """Make a copy of the asset that follows the edited GT images, the prompt, or both"""

    bl_idname = "splatward.edit_asset"
    bl_label = "Edit Asset"

    gt_image: props.StringProperty(
        description="The path of an image of the GT view, to load as the GT image", options=ARGUMENT_OPTIONS
    )

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = prepare_asset(context)
        if self.gt_image:
            path = to_absolute_path(self.gt_image)
            target = gt_files.identify_view(asset_object, path) or gt_list.get_image(asset_object)
            core.run_blocking(gt_files.load_gt_file(asset_object, path, target))
        settings = properties.resolve_edit_settings(core.EditSettings, self, context)
        group = context.scene.splatward.edit
        inputs = editor_inputs.collect_workflow_input(settings, self, group) if settings.prompt.strip() else {}
        edit_jobs.edit_asset(context, asset_object, settings, inputs, blocking=blocking)


class SPLATWARD_OT_preview_edit(JobOperator, AssetOperator):
    """Show a quick draft of what the edited GT images do to the asset, all round. It changes and adds nothing"""

    bl_idname = "splatward.preview_edit"
    bl_label = "Preview"

    def start_job(self, context: Context, *, blocking: bool) -> None:
        settings = properties.resolve_edit_settings(core.EditSettings, self, context)
        edit_jobs.preview_edit(context, prepare_asset(context), settings, blocking=blocking)


class SPLATWARD_OT_discard_preview(Operator):
    """Show the asset itself again, instead of the preview of its edit"""

    bl_idname = "splatward.discard_preview"
    bl_label = "Close Preview"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        edit_preview.set_preview(None)


class SPLATWARD_OT_show_alignment(Operator):
    """Show in the image editor how the latest edit or preview aligned each GT image with its view"""

    bl_idname = "splatward.show_alignment"
    bl_label = "Show Alignment"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        outcome = runtime_state.edit_outcome
        if outcome is None or not outcome.alignment_png:
            raise core.SplatwardError("No GT image has been aligned yet: press Preview or Edit Asset.")
        if old_image := bpy.data.images.get(_ALIGNMENT_IMAGE_NAME):
            bpy.data.images.remove(old_image)
        with tempfile.TemporaryDirectory(prefix="splatward-") as directory:
            path = Path(directory, core.registry.ALIGNMENT_FILE_NAME)
            path.write_bytes(outcome.alignment_png)
            image = packed_images.load_packed_image(path, _ALIGNMENT_IMAGE_NAME)
        areas.show_image(context, image).mode = "VIEW"


CLASSES = (
    SPLATWARD_OT_make_candidates,
    SPLATWARD_OT_use_candidate,
    SPLATWARD_OT_edit_asset,
    SPLATWARD_OT_preview_edit,
    SPLATWARD_OT_discard_preview,
    SPLATWARD_OT_show_alignment,
)
