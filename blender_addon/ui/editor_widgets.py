"""The choice of an image editor, with what it requires or where it sends the renders."""

import contextlib

from bpy.types import Context, PropertyGroup, UILayout

from .. import core, properties
from ..client import hardware
from .widgets import draw_paragraph

_OTHER_EDITOR_TEXT = "A job states this model's size and time before it downloads it. Its model card has its licence."
_MEASURING_TEXT = "Time: measuring the backend's speed, as soon as it is idle."


def _draw_comfyui_destination(layout: UILayout, context: Context, group: PropertyGroup) -> None:
    try:
        url = core.editors.normalize_comfyui_url(group.comfyui_url)
    except core.SplatwardError as error:
        draw_paragraph(layout, context, str(error), "ERROR")
    else:
        draw_paragraph(layout, context, core.editors.describe_comfyui_destination(url), "INFO")


def _estimate_edit_seconds(
    context: Context, spec: core.editors.EditorSpec, machine: core.Hardware
) -> tuple[float, float]:
    """Return the expected duration of one view, and of the editor's part of Edit Asset."""
    settings = properties.resolve_edit_settings(core.EditSettings, None, context)
    seconds = core.editor_costs.estimate_edit_seconds(spec, settings, machine)
    return seconds, seconds * settings.estimate_edit_count(spec)


def _describe_edit_time(context: Context, spec: core.editors.EditorSpec, machine: core.Hardware) -> str:
    view_time, total_time = map(core.format_duration, _estimate_edit_seconds(context, spec, machine))
    return f"{view_time} a view, and {total_time} for Edit Asset"


def _describe_check_time(context: Context, spec: core.editors.EditorSpec, machine: core.Hardware) -> str:
    settings = properties.resolve_settings(core.EditSettings, None, resolution=context.scene.splatward.check.resolution)
    return f"{core.format_duration(core.editor_costs.estimate_edit_seconds(spec, settings, machine))} a view"


def _draw_time(layout: UILayout, context: Context, group: PropertyGroup, spec: core.editors.EditorSpec) -> None:
    """Draw the editor's expected time on the backend, or why it can't run there."""
    machine = hardware.request_hardware()
    if machine is None:
        draw_paragraph(layout, context, _MEASURING_TEXT, "TIME")
    elif isinstance(machine, core.SplatwardError):
        draw_paragraph(layout, context, f"Time: unknown. {machine}", "TIME")
    elif shortage := core.editor_costs.describe_memory_shortage(spec, machine.memory_gb):
        draw_paragraph(layout, context, shortage, "ERROR")
    else:
        describe_time = _describe_edit_time if group == context.scene.splatward.edit else _describe_check_time
        device_name = "GPU" if machine.has_gpu else "CPU"
        try:
            text = f"On the {device_name}: roughly {describe_time(context, spec, machine)}."
        except core.SplatwardError as error:  # such as a method that the editor does not support
            draw_paragraph(layout, context, str(error), "ERROR")
        else:
            draw_paragraph(layout, context, text, "TIME")


def draw_editor_summary(layout: UILayout, context: Context, group: PropertyGroup) -> None:
    """Draw the size, memory need, licence and time of the editor of `group`, or where ComfyUI gets the renders."""
    spec = core.editors.find_editor_spec(group.editor)
    if spec is None:
        draw_paragraph(layout, context, _OTHER_EDITOR_TEXT, "INFO")
    elif spec.name == core.editors.COMFYUI:
        _draw_comfyui_destination(layout, context, group)
    else:
        draw_paragraph(layout, context, spec.describe_requirements(), "INFO")
        _draw_time(layout, context, group, spec)


def draw_editor_reminder(layout: UILayout, context: Context) -> None:
    """Draw the short form of the Prompt panel's summary, since that panel may be closed."""
    group = context.scene.splatward.edit
    spec = core.editors.find_editor_spec(group.editor)
    if spec is None:
        return
    if spec.name == core.editors.COMFYUI:
        _draw_comfyui_destination(layout, context, group)
        return
    text = f"{spec.display_name}: {spec.weights_gb:g} GB"
    machine = hardware.request_hardware()
    if isinstance(machine, core.Hardware):
        with contextlib.suppress(core.SplatwardError):  # The Prompt panel and the button report it.
            text += f", roughly {core.format_duration(_estimate_edit_seconds(context, spec, machine)[1])}"
    draw_paragraph(layout, context, text, "TIME")


def draw_editor_choice(layout: UILayout, group: PropertyGroup) -> None:
    """Draw the editor of `group`, which has the properties of `core.EditorChoiceSettings`."""
    layout.prop(group, "editor_menu")
    spec = core.editors.find_editor_spec(group.editor)
    if spec is None:
        layout.prop(group, "editor", text="", placeholder="A Hugging Face name, or a directory")
    elif spec.name == core.editors.COMFYUI:
        layout.prop(group, "comfyui_url")
        layout.prop(group, "workflow_menu")
        if group.workflow not in core.comfyui_workflow.list_example_workflows():
            layout.prop(group, "workflow", text="", placeholder="A workflow in API format")
