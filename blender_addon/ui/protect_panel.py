"""The Protect panel."""

from bpy.types import Context, Object, PropertyGroup, UILayout

from .. import core
from ..data import snapshot_cache, version_tree
from ..runtime.state import runtime_state
from .preview_icons import load_preview
from .widgets import AssetPanel, add_job_column, add_primary_row, draw_paragraph, use_property_split

_PREVIEW_SCALE = 8


def _draw_strength_preview(layout: UILayout, asset_object: Object, strength: str) -> None:
    """Draw the previewed window at `strength` below the original's, if `asset_object` is the previewed asset."""
    preview = runtime_state.strength_preview
    if preview is None or preview.asset_uid != asset_object.session_uid:
        return
    box = layout.box()
    for name in ("original", strength):
        box.label(text=name.title())
        box.template_icon(load_preview(preview.images[name]).icon_id, scale=_PREVIEW_SCALE)


def _draw_settings(layout: UILayout, settings: PropertyGroup) -> None:
    layout.row().prop(settings, "strength", expand=True)
    names = [family.display_name for name, family in core.EDITOR_FAMILIES.items() if name in settings.editors]
    layout.prop_menu_enum(settings, "editors", text=f"Editors: {'; '.join(names) or 'as in Advanced'}")


def _draw_first_protection(layout: UILayout, context: Context) -> None:
    settings = context.scene.splatward.protect
    _draw_settings(layout, settings)
    add_primary_row(layout).operator("splatward.protect_asset", icon="LOCKED")
    column = layout.column(align=True)
    column.operator("splatward.protect_asset", text="Quick Draft").draft = True
    column.operator("splatward.preview_strengths", icon="HIDE_OFF")
    _draw_strength_preview(layout, context.active_object, settings.strength)


def _draw_next_step(layout: UILayout, context: Context, state: core.ProtectionState) -> None:
    """Draw what to do with a version that has a protection marker. Each remedy starts from its original."""
    asset_object = context.active_object
    original = version_tree.find_unprotected_original(context, asset_object)
    grade = snapshot_cache.request_grade(asset_object)
    refusal = core.get_refusal(state, "This version", "", grade=grade)
    can_repeat = original is not None and state in ("draft", "failed")
    is_plain_draft = state == "draft" and grade != core.NOT_COVERED
    if refusal and not (can_repeat and is_plain_draft):  # For that, the button is explanation enough.
        draw_paragraph(layout, context, refusal)
    if original is None:
        if refusal is None:
            layout.label(text="This version is protected")
        return
    if can_repeat:
        _draw_settings(layout, context.scene.splatward.protect)
        text = "Protect in Full" if state == "draft" else "Protect the Original Again"
        add_primary_row(layout).operator("splatward.protect_asset", text=text, icon="LOCKED").from_original = True
    else:
        layout.operator("splatward.switch_version", text="Switch to the Original").version = original.name


def _request_marked_state(asset_object: Object) -> core.ProtectionState | None:
    """Return the asset's protection state if it is known, and is not "unprotected"."""
    state = snapshot_cache.request_protection_state(asset_object)
    return state if isinstance(state, str) and state != "unprotected" else None


class SPLATWARD_PT_protect(AssetPanel):
    bl_label = "Protect"

    def draw(self, context: Context) -> None:
        column = add_job_column(self.layout)
        if state := _request_marked_state(context.active_object):
            _draw_next_step(column, context, state)
        else:
            _draw_first_protection(column, context)


class SPLATWARD_PT_protect_advanced(AssetPanel):
    bl_label = "Advanced"
    bl_parent_id = "SPLATWARD_PT_protect"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        layout = self.layout
        settings = context.scene.splatward.protect
        use_property_split(layout)
        layout.prop(settings, "method")
        layout.prop(settings, "objective")
        job_settings = core.ProtectSettings(strength=settings.strength, objective=settings.objective)
        if job_settings.resolved_objective == "targeted":
            layout.template_ID(settings, "target", open="image.open", text="Target")
        layout.prop(settings, "sam" if settings.objective == "segmentation" else "encoder")
        for name in ("budget", "resolution", "steps"):
            layout.prop(settings, name)
        layout.label(text="0 leaves a value to the preset")
        if _request_marked_state(context.active_object):
            add_job_column(layout).operator("splatward.protect_asset", text="Protect Again Anyway").again = True


CLASSES = (SPLATWARD_PT_protect, SPLATWARD_PT_protect_advanced)
