"""The Versions panel: one list of the active asset's versions, their comparison, and the active one's protection."""

from typing import NamedTuple

from bpy.types import Context, Object, Panel, PropertyGroup, Scene, UILayout, UIList

from .. import core
from ..data import edit_preview, snapshot_cache, version_tree
from ..data.mesh_storage import is_asset
from ..data.version_tree import VersionNode
from .widgets import SidebarPanel, draw_headline, draw_paragraph

_MAX_LIST_ROWS = 6
_MAX_INDENT_DEPTH = 4
_INDENT_FACTOR = 1.2
_MODE_WIDTH_UNITS = 5
_DETAILS_WIDTH_UNITS = 24
_PIXELS_PER_UI_UNIT = 20

# The property that controls each comparison mode.
_COMPARISON_PROPERTIES = {"TOGGLE": "show_original", "SPLIT": "split", "DIFFERENCE": "gain"}


class Label(NamedTuple):
    text: str
    icon: str


_PROTECTION_LABELS = {
    "unprotected": Label("Unprotected", "UNLOCKED"),
    "protected": Label("Protected", "LOCKED"),
    "draft": Label("Draft protection", "ERROR"),
    "failed": Label("Protection failed", "ERROR"),
    "changed": Label("Changed since protected", "ERROR"),
    None: Label("Loading, or in Edit Mode", "QUESTION"),
}


def describe_protection(asset_object: Object) -> Label:
    """Return the label of an asset's protection state."""
    state = snapshot_cache.request_protection_state(asset_object)
    if isinstance(state, core.SplatwardError):
        return Label(str(state), "ERROR")
    label = _PROTECTION_LABELS[state]
    if state in core.INTACT_STATES and (grade := snapshot_cache.request_grade(asset_object)):
        return Label(f"{label.text} (grade: {grade})", label.icon)
    return label


def list_nodes(context: Context) -> dict[Object, VersionNode]:
    """Return the rows of the list: the active asset's versions, or those of every asset if none is active."""
    return version_tree.find_tree(context, context.active_object) or {
        node.asset_object: node for tree in version_tree.list_trees(context) for node in tree
    }


def format_row_name(node: VersionNode) -> str:
    """Return the object's name without the prefix that it has inherited from its parent."""
    name = node.asset_object.name
    return name.removeprefix(f"{node.parent.name} ") if node.parent else name


def _is_comparing(context: Context) -> bool:
    view = context.scene.splatward.view
    return view.mode == "SPLATS" and view.compare != "OFF"


class SPLATWARD_UL_versions(UIList):
    def filter_items(self, context: Context, data: Scene, property_name: str) -> tuple[list[int], list[int]]:
        row_indices = {obj: index for index, obj in enumerate(list_nodes(context))}
        objects = getattr(data, property_name)
        flags = [self.bitflag_filter_item if obj in row_indices else 0 for obj in objects]
        for obj in objects:  # The order must be a permutation of all the objects.
            row_indices.setdefault(obj, len(row_indices))
        return flags, [row_indices[obj] for obj in objects]

    def draw_filter(self, context: Context, layout: UILayout) -> None:
        """Omit Blender's filter and sort controls, which would break up the tree."""

    def draw_item(
        self,
        context: Context,
        layout: UILayout,
        data: Scene,
        item: Object,
        icon: int,
        active_data: PropertyGroup,
        active_property: str,
    ) -> None:
        node = list_nodes(context)[item]
        row = layout.row(align=True)
        if node.depth:
            row.separator(factor=_INDENT_FACTOR * min(node.depth, _MAX_INDENT_DEPTH))
        row.label(text=format_row_name(node), icon=describe_protection(item).icon, translate=False)
        active_object = context.active_object
        if is_asset(active_object) and item != active_object:
            is_compared = _is_comparing(context) and item == version_tree.find_compared_version(context, active_object)
            button = row.operator(
                "splatward.compare_version", text="", icon="MOD_MIRROR", emboss=is_compared, depress=is_compared
            )
            button.version = item.name
        row.operator("splatward.delete_version", text="", icon="TRASH", emboss=False).version = item.name


def _draw_comparison(layout: UILayout, context: Context) -> None:
    """Draw the comparison's controls during a comparison, or during the preview of an edit."""
    view = context.scene.splatward.view
    if edit_preview.request_preview(context) and view.mode == "SPLATS":
        compared = context.active_object
    elif _is_comparing(context):
        compared = version_tree.find_compared_version(context, context.active_object)
    else:
        compared = None
    if compared is None:
        return
    column = layout.column(align=True)
    column.label(text=f"Compare with {compared.name}", translate=False)
    column.row(align=True).prop(view, "compare", expand=True)
    if view.compare in _COMPARISON_PROPERTIES:
        column.prop(view, _COMPARISON_PROPERTIES[view.compare], toggle=True, slider=True)


def _draw_summary(layout: UILayout, context: Context, asset_object: Object) -> None:
    """Draw the protection state, and the headline of the job that made the asset or else its whole report."""
    asset_properties = asset_object.splatward
    state = snapshot_cache.request_protection_state(asset_object)
    label = describe_protection(asset_object)
    if isinstance(state, core.SplatwardError):
        draw_paragraph(layout, context, label.text, label.icon)
        return
    row = layout.row()
    draw_paragraph(row, context, label.text, label.icon, is_verbatim=True)
    if not asset_properties.headline:
        draw_paragraph(layout, context, asset_properties.report)
        return
    row.popover("SPLATWARD_PT_details", text="", icon="INFO")
    if state in (*core.INTACT_STATES, "unprotected"):  # A verdict does not apply to an asset that has changed since.
        draw_headline(layout, context, asset_properties.headline.splitlines(), asset_properties.warnings.splitlines())


class SPLATWARD_PT_versions(SidebarPanel):
    bl_label = "Versions"

    @classmethod
    def poll(cls, context: Context) -> bool:
        return any(map(is_asset, context.scene.objects))

    def draw_header_preset(self, context: Context) -> None:
        row = self.layout.row()
        row.ui_units_x = _MODE_WIDTH_UNITS
        row.emboss = "NORMAL"
        row.prop(context.scene.splatward.view, "mode", expand=True)
        self.layout.separator()

    def draw(self, context: Context) -> None:
        scene = context.scene
        row_count = min(len(list_nodes(context)), _MAX_LIST_ROWS)
        column = self.layout.column()
        column.template_list(
            "SPLATWARD_UL_versions",
            "",
            scene,
            "objects",
            scene.splatward.view,
            "version_index",
            rows=row_count,
            maxrows=row_count,
        )
        if is_asset(context.active_object):
            _draw_comparison(column, context)
            _draw_summary(column, context, context.active_object)
        else:
            column.label(text="Click a version to work on it")


class SPLATWARD_PT_details(Panel):
    bl_label = "Details"
    bl_description = "Show the whole report of the job that made the asset"
    bl_space_type = "VIEW_3D"
    bl_region_type = "HEADER"  # so that it is drawn only as a popover
    bl_ui_units_x = _DETAILS_WIDTH_UNITS

    @classmethod
    def poll(cls, context: Context) -> bool:
        return is_asset(context.active_object)

    def draw(self, context: Context) -> None:
        for line in context.active_object.splatward.report.splitlines():
            draw_paragraph(self.layout, context, line, width=_DETAILS_WIDTH_UNITS * _PIXELS_PER_UI_UNIT)


CLASSES = (SPLATWARD_UL_versions, SPLATWARD_PT_versions, SPLATWARD_PT_details)
