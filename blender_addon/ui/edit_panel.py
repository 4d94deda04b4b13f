"""The Edit panel, and its subpanels."""

from bpy.types import Context, Image, Object, UILayout

from .. import core
from ..client import selection_jobs
from ..data import edit_preview, gt_images, gt_list, snapshot_cache, versions
from ..runtime.state import runtime_state
from .editor_widgets import draw_editor_choice, draw_editor_reminder, draw_editor_summary
from .widgets import (
    AssetPanel,
    SidebarPanel,
    add_job_column,
    add_primary_row,
    draw_paragraph,
    draw_selection_row,
    use_property_split,
)

_CANDIDATE_ICON_SCALE = 4.5
_GT_IMAGE_ICON_SCALE = 4
_GT_IMAGE_WIDTH_FRACTION = 0.38
_GT_VIEW_EXPLANATION = "GT (ground truth) view: edit its image, and the asset follows."
_PROPAGATION_TEXTS = {
    "all": "Auto chose All: a restyle.",
    "visible": "Auto chose Visible: local paint.",
}
_ADVANCED_PROPERTIES = (
    "gt_resolution",
    "method",
    "resolution",
    "seed",
    "denoising_steps",
    "text_guidance",
    "image_guidance",
    "views",
    "update_steps",
    "sam",
)


def _draw_candidates(layout: UILayout, asset_object: Object, *, has_prompt: bool) -> None:
    row = layout.row(align=True)
    row.enabled = has_prompt
    row.operator("splatward.make_candidates", icon="RENDERLAYERS")
    if not asset_object.splatward.candidates:
        return
    row.operator("splatward.make_candidates", text="", icon="ADD").more = True
    grid = layout.grid_flow(row_major=True, columns=2, even_columns=True, align=True)
    for index, candidate in enumerate(asset_object.splatward.candidates):
        if candidate.image:
            cell = grid.box().column(align=True)
            cell.template_icon(candidate.image.preview_ensure().icon_id, scale=_CANDIDATE_ICON_SCALE)
            cell.operator("splatward.use_candidate", text="Use").index = index


def _draw_add_button(layout: UILayout, context: Context, text: str, icon: str) -> None:
    arguments = layout.operator("splatward.set_gt_view", text=text, icon=icon, translate=False)
    arguments.add = True
    arguments.crop = True
    arguments.resolution = context.scene.splatward.edit.gt_resolution


def _is_outdated(asset_object: Object, image: Image) -> bool:
    """Return whether the asset's points have changed since `image` was rendered."""
    placement = snapshot_cache.request_placement(asset_object)
    try:
        return placement is not None and not gt_images.read_view(image).matches_points(placement)
    except core.SplatwardError:  # Each operator on the image reports this.
        return False


def _draw_gt_view(layout: UILayout, asset_object: Object, index: int, image: Image, *, is_highlighted: bool) -> None:
    split = layout.box().split(factor=_GT_IMAGE_WIDTH_FRACTION)
    split.template_icon(image.preview_ensure().icon_id, scale=_GT_IMAGE_ICON_SCALE)
    column = split.column(align=True)
    row = column.row(align=True)
    label = gt_list.format_label(index)
    row.operator("splatward.look_through_gt_view", text=label, depress=is_highlighted).index = index
    row.operator("splatward.clear_gt_view", text="", icon="X").index = index
    if _is_outdated(asset_object, image):
        column.label(text="Asset changed", icon="ERROR")
        column.operator("splatward.render_gt_view", icon="FILE_REFRESH").index = index
        return
    column.operator("splatward.save_gt_image").index = index
    row = column.row(align=True)
    row.operator("splatward.load_gt_image", text="Load").index = index
    row.operator("splatward.paint_gt_image").index = index
    if gt_images.is_edited(image):
        row = column.row(align=True)
        row.label(text="Edited", icon="CHECKMARK")
        row.operator("splatward.render_gt_view", text="", icon="FILE_REFRESH").index = index
    else:
        column.label(text="Not edited yet")


def _draw_gt_views(layout: UILayout, context: Context) -> None:
    asset_object = context.active_object
    images = gt_list.list_images(asset_object)
    for index, image in enumerate(images):
        is_highlighted = len(images) > 1 and image == asset_object.splatward.gt_image
        _draw_gt_view(layout, asset_object, index, image, is_highlighted=is_highlighted)
    if images:
        _draw_add_button(layout, context, "Add GT View", "ADD")
    else:
        _draw_add_button(layout, context, "Set GT View", "VIEW_CAMERA")


def _draw_outcome(layout: UILayout, context: Context) -> None:
    """Draw what the edit that made the active asset reported, or what its preview did."""
    outcome = runtime_state.edit_outcome
    if outcome is None or outcome.object_uid != context.active_object.session_uid:
        return
    if outcome.is_preview and edit_preview.request_preview(context) is None:
        return
    if outcome.is_automatic and outcome.propagation in _PROPAGATION_TEXTS:
        draw_paragraph(layout, context, _PROPAGATION_TEXTS[outcome.propagation])
    if outcome.is_preview:  # The Versions panel shows a result's notices.
        for notice in outcome.notices:
            draw_paragraph(layout, context, notice, "INFO")
    if outcome.alignment_png:
        layout.operator("splatward.show_alignment", icon="IMAGE_DATA")


def _draw_actions(layout: UILayout, context: Context) -> None:
    settings = context.scene.splatward.edit
    has_prompt = bool(settings.prompt.strip())
    has_edited_image = bool(gt_list.list_edited_images(context.active_object))
    if has_prompt:  # Its own panel may be closed.
        draw_paragraph(layout, context, f"Prompt: {settings.prompt}", is_verbatim=True)
        draw_editor_reminder(layout, context)
    elif has_edited_image:
        row = layout.row()
        row.label(text="Propagate")
        row.prop(settings, "propagate", text="")
    elif gt_list.list_images(context.active_object):
        draw_paragraph(layout, context, "Save it, edit it in any program, and load it or drop it back here.")
    layout.prop(settings, "only_selected")
    if has_edited_image and not has_prompt:
        row = layout.row(align=True)
        if edit_preview.request_preview(context):
            row.operator("splatward.preview_edit", text="Update Preview", icon="FILE_REFRESH")
            row.operator("splatward.discard_preview", text="", icon="X")
        else:
            row.operator("splatward.preview_edit", icon="HIDE_OFF")
    row = add_primary_row(layout)
    row.enabled = has_prompt or has_edited_image
    row.operator("splatward.edit_asset", icon="SHADERFX")


class SPLATWARD_PT_edit(SidebarPanel):
    bl_label = "Edit"
    bl_options = {"DEFAULT_CLOSED"}

    @classmethod
    def poll(cls, context: Context) -> bool:
        return versions.find_subject(context) is not None

    def draw(self, context: Context) -> None:
        draw_paragraph(self.layout, context, _GT_VIEW_EXPLANATION)
        column = add_job_column(self.layout)
        subject = versions.find_subject(context)
        if subject is not None and subject != context.active_object:
            _draw_add_button(column, context, "Set GT View", "VIEW_CAMERA")
            draw_paragraph(column, context, f"It shows {subject.name} from {context.active_object.name}.")
            return
        _draw_gt_views(column, context)
        _draw_actions(column, context)
        _draw_outcome(self.layout, context)


class SPLATWARD_PT_prompt(AssetPanel):
    bl_label = "Prompt"
    bl_parent_id = "SPLATWARD_PT_edit"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        settings = context.scene.splatward.edit
        column = add_job_column(self.layout)
        column.prop(settings, "prompt", text="", placeholder="Prompt, such as: make it bronze")
        use_property_split(column)
        draw_editor_choice(column, settings)
        if settings.editor != core.editors.COMFYUI or not settings.prompt.strip():  # Otherwise the Edit panel has it.
            draw_editor_summary(column, context, settings)
        _draw_candidates(column, context.active_object, has_prompt=bool(settings.prompt.strip()))


def _draw_selection_progress(layout: UILayout) -> None:
    task = runtime_state.selection_task
    if task is None:
        return
    status = task.status
    layout.label(text=task.title, icon="TIME")
    row = layout.row(align=True)
    row.progress(factor=status.done / max(status.total, 1), text=status.stage)
    row.operator("splatward.stop_refining", text="", icon="CANCEL")
    if selection_jobs.has_follow_up():
        layout.label(text="Your edit starts when this ends")


class SPLATWARD_PT_part(AssetPanel):
    bl_label = "Part"
    bl_parent_id = "SPLATWARD_PT_edit"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        settings = context.scene.splatward.edit
        column = add_job_column(self.layout)
        selected_count = draw_selection_row(column, context.active_object, "Select points in Edit Mode, or:")
        column.operator("splatward.click_part", icon="EYEDROPPER")
        row = column.row(align=True)
        row.prop(settings, "part_words", text="", placeholder="Words, such as: a helmet")
        row.operator("splatward.select_part", text="", icon="VIEWZOOM")
        row = column.row(align=True)
        row.prop(settings, "part_box", text="", placeholder="A box")
        row.operator("splatward.select_box", text="", icon="MESH_CUBE")

        _draw_selection_progress(column)

        action_column = column.column()
        action_column.enabled = selected_count > 0
        row = action_column.row(align=True)
        row.prop(settings, "colour", text="")
        row.operator("splatward.recolour_part")
        row = action_column.row()
        row.prop(settings, "fill", text="Fill Hole")
        row.operator("splatward.delete_part", icon="TRASH")


class SPLATWARD_PT_edit_advanced(AssetPanel):
    bl_label = "Advanced"
    bl_parent_id = "SPLATWARD_PT_edit"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        use_property_split(self.layout)
        for name in _ADVANCED_PROPERTIES:
            self.layout.prop(context.scene.splatward.edit, name)


CLASSES = (SPLATWARD_PT_edit, SPLATWARD_PT_prompt, SPLATWARD_PT_part, SPLATWARD_PT_edit_advanced)
