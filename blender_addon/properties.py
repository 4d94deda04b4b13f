"""The properties on scenes and objects. Those of a job are generated from its settings class in the core.

A .blend file stores each property by name and each enum item by position, so neither may change.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import bpy
from bpy import props
from bpy.types import Context, Image, Object, Operator, PropertyGroup

from . import core
from .data import version_tree
from .data.mesh_storage import is_asset
from .runtime.redraw import redraw_viewports
from .runtime.state import runtime_state

SettingsType = TypeVar("SettingsType", bound=core.Settings)
StructType = TypeVar("StructType", bound=type)
UpdateCallback = Callable[[PropertyGroup, Context], None]

# An operator's argument that is neither shown nor remembered between calls.
ARGUMENT_OPTIONS = {"HIDDEN", "SKIP_SAVE"}

_MAX_INT32 = 2**31 - 1
_LIST_SEPARATOR = ";"
_PROPER_NAMES = {name.lower(): name for name in ("AdLift", "ComfyUI", "DGE", "GT", "LoRA", "SAM", "SH", "URL")}
_FILL_SPEC = next(spec for spec in core.DeleteSettings.list_specs() if spec.name == "fill")


def _format_label(identifier: str) -> str:
    """Return the label of a setting or of a choice."""
    return " ".join(_PROPER_NAMES.get(word, word.title()) for word in identifier.split("_"))


def create_property(spec: core.SettingSpec, options: set[str], update: UpdateCallback | None = None) -> Any:
    """Return the property declaration for a setting. A default of None is shown as 0 or as an empty string."""
    keywords: dict[str, Any] = {"name": _format_label(spec.name), "description": spec.help, "options": options}
    if update:
        keywords["update"] = update
    if spec.value_type is list:
        keywords["description"] = f"{spec.help.removesuffix('.')}. Separate several with {_LIST_SEPARATOR}"
        return props.StringProperty(default=spec.default_text, **keywords)
    if spec.choices:
        items = [
            (identifier, f".{identifier}" if spec.name == "format" else _format_label(identifier), description)
            for identifier, description in spec.choices.items()
        ]
        return props.EnumProperty(items=items, default=spec.default, **keywords)
    if spec.value_type is bool:
        return props.BoolProperty(default=spec.default, **keywords)
    if spec.value_type is str:
        return props.StringProperty(default=spec.default or "", **keywords)

    # The limits are soft, because Blender would silently clamp a script's value to a hard one.
    minimum = 0 if spec.default is None else spec.minimum
    maximum = min(spec.maximum, _MAX_INT32)
    default = spec.default or 0
    if spec.value_type is int:
        return props.IntProperty(default=default, soft_min=math.ceil(minimum), soft_max=int(maximum), **keywords)
    if spec.value_type is float:
        if spec.unit.startswith("percent") and maximum < 100:  # A slider up to 100 is too coarse for a size.
            keywords["subtype"] = "PERCENTAGE"
        return props.FloatProperty(default=default, soft_min=minimum, soft_max=maximum, **keywords)
    return props.FloatVectorProperty(
        size=spec.component_count, default=spec.default or (0,) * spec.component_count, **keywords
    )


def _create_text_menu(
    text_name: str, items: list[tuple[str, str, str]], find_identifier: Callable[[str], str], description: str
) -> Any:
    """Return a menu that stores nothing, and instead sets the text property `text_name`. Its last item clears that."""
    identifiers = [identifier for identifier, _, _ in items[:-1]]

    def get_index(group: PropertyGroup) -> int:
        identifier = find_identifier(getattr(group, text_name))
        return identifiers.index(identifier) if identifier in identifiers else len(identifiers)

    def set_index(group: PropertyGroup, index: int) -> None:
        if index != get_index(group):
            setattr(group, text_name, [*identifiers, ""][index])

    return props.EnumProperty(
        name=text_name.title(), description=description, items=items, get=get_index, set=set_index
    )


def _find_short_name(editor: str) -> str:
    spec = core.editors.find_editor_spec(editor)
    return spec.name if spec else ""


def _create_editor_properties(*, is_operator: bool) -> dict[str, Any]:
    """Return the properties that accompany the settings of `core.EditorChoiceSettings`."""
    description = "The path of a ComfyUI workflow in API format, or the name of an example"
    if is_operator:
        return {"workflow": props.StringProperty(description=description, options=ARGUMENT_OPTIONS)}
    editor_items = [
        (spec.name, spec.display_name, spec.describe_requirements() if spec.repository else "Run a workflow in ComfyUI")
        for spec in core.editors.EDITOR_SPECS.values()
    ]
    editor_items.append(("OTHER", "Other Checkpoint", "Name another checkpoint of one of these models"))
    workflow_items = [
        (name, f"Example: {name}", "Run this example workflow")
        for name in core.comfyui_workflow.list_example_workflows()
    ]
    workflow_items.append(("FILE", "File", "Run a workflow that you exported with File > Export (API)"))
    return {
        "workflow": props.StringProperty(name="Workflow", description=description, subtype="FILE_PATH"),
        "editor_menu": _create_text_menu(
            "editor", editor_items, _find_short_name, "The AI editor that runs the prompt"
        ),
        "workflow_menu": _create_text_menu(
            "workflow", workflow_items, str, "The workflow that ComfyUI runs on each view"
        ),
    }


def add_setting_properties(
    settings_class: type[core.Settings], *, exclude: Collection[str] = (), update: UpdateCallback | None = None
) -> Callable[[StructType], StructType]:
    """Return a decorator that gives a property group or an operator one property for each setting."""

    def decorate(struct_class: StructType) -> StructType:
        options = ARGUMENT_OPTIONS if issubclass(struct_class, Operator) else set()
        specs = [spec for spec in settings_class.list_specs() if spec.name not in exclude]
        generated = {spec.name: create_property(spec, options, update) for spec in specs}
        if issubclass(settings_class, core.EditorChoiceSettings):
            generated |= _create_editor_properties(is_operator=issubclass(struct_class, Operator))
        struct_class.__annotations__ = generated | struct_class.__annotations__
        return struct_class

    return decorate


def _split_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(_LIST_SEPARATOR) if name.strip()]


def _to_setting_value(spec: core.SettingSpec, value: Any, *, is_argument: bool) -> Any:
    """Convert a property's value. Zero or empty means None, unless a script passed a zero that is valid."""
    if spec.value_type is list:
        value = _split_list(value)
    is_valid_zero = is_argument and spec.minimum == 0
    if spec.default is None and not value and not is_valid_zero:
        return None
    return value if isinstance(value, str | int | float) else tuple(value)


def resolve_settings(
    settings_class: type[SettingsType], operator: Operator | None, *groups: PropertyGroup, **overrides: Any
) -> SettingsType:
    """Return a job's settings. Each comes from `overrides`, the operator's arguments, `groups`, or its default."""
    values = {}
    for spec in settings_class.list_specs():
        name = spec.name
        if operator and hasattr(operator.properties, name) and operator.properties.is_property_set(name):
            values[name] = _to_setting_value(spec, getattr(operator, name), is_argument=True)
        elif sources := [group for group in groups if name in group.bl_rna.properties]:
            values[name] = _to_setting_value(spec, getattr(sources[0], name), is_argument=False)
    return settings_class.from_dict(values | overrides)


def resolve_edit_settings(
    settings_class: type[SettingsType], operator: Operator | None, context: Context, **overrides: Any
) -> SettingsType:
    """Call `resolve_settings` with the Edit panel's values and the rig of the Cameras panel."""
    scene_properties = context.scene.splatward
    rig = scene_properties.protect.rig
    return resolve_settings(settings_class, operator, scene_properties.edit, rig=rig, **overrides)


def resolve_filter_settings(operator: Operator | None, context: Context) -> core.FilterSettings:
    """Return the criteria that were passed to `operator`, or if there are none, those of the Tidy panel."""
    if operator and (passed_settings := resolve_settings(core.FilterSettings, operator)).has_criteria:
        return passed_settings
    tidy = context.scene.splatward.tidy
    colour = tuple(tidy.colour) if tidy.use_colour else None
    return resolve_settings(core.FilterSettings, operator, tidy, colour=colour)


def get_measurement_settings(context: Context) -> dict[str, Any]:
    """Return the settings of the Protect panel that the jobs which measure a protection also use."""
    protect = context.scene.splatward.protect
    return {"rig": protect.rig, "encoder": _split_list(protect.encoder)}


def get_measurement_overrides(context: Context, operator: Operator) -> dict[str, Any]:
    """Return those of `get_measurement_settings` that were not passed to `operator`."""
    values = get_measurement_settings(context)
    return {name: value for name, value in values.items() if not operator.properties.is_property_set(name)}


def _poll_asset(group: PropertyGroup, obj: Object) -> bool:
    return is_asset(obj)


def _on_view_update(group: PropertyGroup, context: Context) -> None:
    redraw_viewports()


def _get_version_index(group: PropertyGroup) -> int:
    active_object = bpy.context.view_layer.objects.active
    return next((index for index, obj in enumerate(group.id_data.objects) if obj == active_object), -1)


def _set_version_index(group: PropertyGroup, index: int) -> None:
    objects = group.id_data.objects
    if not 0 <= index < len(objects) or not is_asset(objects[index]):
        return
    try:
        version_tree.switch_version(bpy.context, objects[index])
    except core.SplatwardError as error:
        runtime_state.error_message = str(error)


def _get_editor_flags(group: PropertyGroup) -> int:
    selected_families = core.select_editor_families(_split_list(group.encoder))
    return sum(1 << index for index, name in enumerate(core.EDITOR_FAMILIES) if name in selected_families)


def _set_editor_flags(group: PropertyGroup, flags: int) -> None:
    """Rewrite `group.encoder` for the families in `flags`. It keeps any other model, and never becomes empty."""
    family_names = [name for index, name in enumerate(core.EDITOR_FAMILIES) if flags & (1 << index)]
    other_models = [name for name in _split_list(group.encoder) if not core.select_editor_families([name])]
    if family_names or other_models:
        group.encoder = f"{_LIST_SEPARATOR} ".join(family_names + other_models)


# A seed in the .blend file would let an attacker reproduce the perturbation and subtract it.
@add_setting_properties(core.ProtectSettings, exclude=["draft", "again", "seed"])
class SplatwardProtect(PropertyGroup):
    editors: props.EnumProperty(  # This is a view of `encoder`, and is not stored.
        name="Editors",
        description="The AI editors that the protection is for. Tick one or several",
        items=[
            (name, family.display_name, f"Protect against the editors that use the VAE of {family.display_name}")
            for name, family in core.EDITOR_FAMILIES.items()
        ],
        options={"ENUM_FLAG"},
        get=_get_editor_flags,
        set=_set_editor_flags,
    )
    target: props.PointerProperty(
        name="Target",
        type=Image,
        description="The image that the targeted objective makes an AI editor see. By default it is rows of blocks",
    )


@add_setting_properties(core.EvaluateSettings, exclude=["full", "rig", "encoder"])
class SplatwardCheck(PropertyGroup):
    original: props.PointerProperty(
        name="Original",
        type=Object,
        poll=_poll_asset,
        description=(
            "The unprotected asset to compare the active asset with. By default it is the other selected asset, or the"
            " one that the active asset was made from"
        ),
    )
    second_copy: props.PointerProperty(
        name="Second Copy",
        type=Object,
        poll=_poll_asset,
        description="Another protected copy of the original, to test whether averaging two copies removes protection",
    )
    prompt: props.StringProperty(
        name="Prompt", description="An editing instruction to test AI editors with. Their models are large downloads"
    )


@add_setting_properties(
    core.EditSettings,
    exclude=["gt_view", "draft", "rig", "click", "subtract_click", "rectangle", "box", "words", "track"],
)
class SplatwardEdit(PropertyGroup):
    gt_resolution: props.IntProperty(
        name="GT Image Size",
        description="The longer side of the image that the Set GT View button renders",
        subtype="PIXEL",
        default=1024,
        min=64,
        max=4096,
    )
    only_selected: props.BoolProperty(
        name="Only the Selected Points",
        description="Edit only the selected points, and leave every other Gaussian exactly as it is",
    )
    part_words: props.StringProperty(name="Words", description="A description of the part to select, such as: a helmet")
    part_box: props.PointerProperty(
        name="Box", type=Object, description="A cube or an empty whose bounds contain the part to select"
    )
    fill: create_property(_FILL_SPEC, set())
    colour: props.FloatVectorProperty(
        name="Colour",
        description="The colour that Recolour gives the selected points",
        subtype="COLOR_GAMMA",
        default=(0.8, 0.15, 0.1),
        min=0,
        max=1,
    )


class SplatwardView(PropertyGroup):
    mode: props.EnumProperty(
        name="Draw As",
        description="How the viewport draws assets",
        items=[
            ("SPLATS", "Splats", "Draw assets as Gaussians, as a splat viewer does"),
            ("POINTS", "Points", "Draw assets as coloured points, which is faster for large scans"),
        ],
        update=_on_view_update,
    )
    compare: props.EnumProperty(
        name="Compare",
        description="How the viewport compares the active version with another",
        items=[
            ("OFF", "Off", "Show only the active version"),
            ("TOGGLE", "Toggle", "Switch between the two versions"),
            ("SPLIT", "Split", "Show the other version on the left, and the active one on the right"),
            ("DIFFERENCE", "Change", "Show the amplified difference between the versions. Grey means no change"),
        ],
        update=_on_view_update,
    )
    compared_identity: props.StringProperty(
        description="The identity of the version to compare with. By default it is the active one's original",
        update=_on_view_update,
    )
    version_index: props.IntProperty(  # This is a view of the active object, and is not stored.
        name="Version",
        description="Click a version to show it instead of the others, and to work on it",
        get=_get_version_index,
        set=_set_version_index,
    )
    show_original: props.BoolProperty(
        name="Show the Other Version",
        description="Draw the compared version instead of the active one",
        update=_on_view_update,
    )
    split: props.FloatProperty(
        name="Split",
        description="The fraction of the viewport's width that shows the other version",
        default=0.5,
        min=0.001,
        max=1,
        update=_on_view_update,
    )
    gain: props.FloatProperty(
        name="Gain",
        description="The factor that amplifies the difference between the versions",
        default=4,
        min=1,
        max=32,
        update=_on_view_update,
    )


def _on_crop_box_update(group: PropertyGroup, context: Context) -> None:
    group.preview_crop = group.box is not None


def _on_filter_update(group: PropertyGroup, context: Context) -> None:
    group.preview_filter = True


@add_setting_properties(core.FloaterSettings)
@add_setting_properties(core.FilterSettings, exclude=["colour"], update=_on_filter_update)
@add_setting_properties(core.ColorGradeSettings, update=_on_view_update)
@add_setting_properties(core.DecimateSettings)
class SplatwardCleanup(PropertyGroup):
    box: props.PointerProperty(
        name="Crop Box",
        type=Object,
        description="A cube or an empty. Crop deletes the Gaussians outside its bounds",
        update=_on_crop_box_update,
    )
    preview_crop: props.BoolProperty(
        name="Preview Crop", description="Hide the Gaussians that Crop would delete", update=_on_view_update
    )
    preview_filter: props.BoolProperty(
        name="Preview Matches", description="Tint the Gaussians that meet the criteria", update=_on_view_update
    )
    use_colour: props.BoolProperty(
        name="Use Colour", description="Match only the Gaussians of this colour", update=_on_filter_update
    )
    colour: props.FloatVectorProperty(
        name="Colour",
        description="The base colour of the Gaussians to match",
        subtype="COLOR_GAMMA",
        default=(1, 1, 1),
        min=0,
        max=1,
        update=_on_filter_update,
    )


class SplatwardRender(PropertyGroup):
    background: props.FloatVectorProperty(
        name="Background",
        description="The colour behind the assets and the meshes, in a render that is not transparent",
        subtype="COLOR_GAMMA",
        default=(0, 0, 0),
        min=0,
        max=1,
    )


class SplatwardScene(PropertyGroup):
    view: props.PointerProperty(type=SplatwardView, description="The settings of the Versions panel")
    tidy: props.PointerProperty(type=SplatwardCleanup, description="The settings of the Tidy panel")
    protect: props.PointerProperty(type=SplatwardProtect, description="The settings of the Protect panel")
    check: props.PointerProperty(type=SplatwardCheck, description="The settings of the Check panel")
    edit: props.PointerProperty(type=SplatwardEdit, description="The settings of the Edit panel")
    render: props.PointerProperty(type=SplatwardRender, description="The settings of the Render panel")


class SplatwardCandidate(PropertyGroup):
    image: props.PointerProperty(type=Image, description="An edited view that can become the GT image")


class SplatwardGtView(PropertyGroup):
    image: props.PointerProperty(type=Image, description="The GT image, which stores the camera of its view")


class SplatwardCamera(PropertyGroup):
    camera: props.PointerProperty(type=Object, description="A camera from which jobs render the asset")


class SplatwardAsset(PropertyGroup):
    cameras: props.CollectionProperty(type=SplatwardCamera, description="The cameras from which jobs render the asset")
    camera_index: props.IntProperty(name="Camera", description="The highlighted entry in the asset's list of cameras")
    gt_views: props.CollectionProperty(type=SplatwardGtView, description="The views whose images Edit Asset follows")
    gt_image: props.PointerProperty(name="GT Image", type=Image, description="The image of the active GT view")
    candidates: props.CollectionProperty(
        type=SplatwardCandidate, description="The edited views that Make Candidates has generated"
    )
    source: props.StringProperty(description="A hash of the imported file, so that no export overwrites that file")
    # A pointer would bring the original along when this object is appended to another file.
    made_from: props.StringProperty(description="The identity of the asset that a job made this one from")
    ancestor: props.StringProperty(description="The identity of its nearest ancestor, once its original is deleted")
    identity: props.StringProperty(description="A random id of the asset, which stays when the object is renamed")
    report: props.StringProperty(description="The summary and the notices of the job or import that made the asset")
    headline: props.StringProperty(description="The verdict that the panel shows instead of the whole report")
    warnings: props.StringProperty(description="The notices that the panel shows below the headline")


_CLASSES = (
    SplatwardProtect,
    SplatwardCheck,
    SplatwardView,
    SplatwardCleanup,
    SplatwardEdit,
    SplatwardRender,
    SplatwardScene,
    SplatwardCandidate,
    SplatwardGtView,
    SplatwardCamera,
    SplatwardAsset,
)
_register_classes, _unregister_classes = bpy.utils.register_classes_factory(_CLASSES)


def register() -> None:
    _register_classes()
    bpy.types.Scene.splatward = props.PointerProperty(type=SplatwardScene)
    bpy.types.Object.splatward = props.PointerProperty(type=SplatwardAsset)


def unregister() -> None:
    del bpy.types.Scene.splatward
    del bpy.types.Object.splatward
    _unregister_classes()
