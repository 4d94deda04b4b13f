"""Import Splats and Export Splats."""

import logging
from pathlib import Path

import bpy
from bpy import props
from bpy.types import Context, Event
from bpy_extras.io_utils import ImportHelper

from .. import core
from ..data import asset, mesh_storage
from ..data.snapshot import DeferredSnapshot, Snapshot
from ..properties import ARGUMENT_OPTIONS
from ..runtime import scheduler
from ..runtime.state import runtime_state
from .base import SPLAT_EXTENSIONS, SPLAT_FILE_GLOB, ExportOperator, Operator, to_absolute_path

logger = logging.getLogger(__name__)

_SOG_INDEX_NAMES = ("meta.json", "lod-meta.json")  # an unbundled SOG is named for its directory
_AUTO_UP = "AUTO"
_UP_ITEMS = [
    (_AUTO_UP, "As the File Says", "Use the up axis that the file states, or the usual one for its format"),
    *((axis, axis.upper(), f"Treat the file's {axis.upper()} axis as up") for axis in core.UP_AXES),
]


def _import_file(path: Path, up: str | None, *, push_undo_step: bool) -> core.Coroutine[list[str]]:
    """Add an asset for the file at `path`, and return its notices."""
    logger.info("Importing %s.", path)
    yield 0  # so that the undo step of a button's operator holds no partial mesh
    collector = core.NoticeCollector((yield from core.run_in_thread(lambda: core.read_blocks(path, up))))
    name = path.parent.name if path.name in _SOG_INDEX_NAMES else path.stem.removesuffix(".compressed")
    mesh = yield from mesh_storage.create_mesh(collector.blocks, name)
    notices = collector.list_notices()
    origin = mesh_storage.read_origin(mesh)
    if origin != core.ZERO_ORIGIN:
        offset = core.format_origin(origin)
        notices.append(f"The asset is at map coordinates, so it is shown without its offset {offset}. Export adds it.")
    asset_object = asset.add_asset(bpy.context, mesh, name)
    asset_object.splatward.source = core.hash_path(path)
    asset_object.splatward.report = "\n".join(notices)
    if push_undo_step:
        scheduler.push_undo_step(f"Import {name}")
    return notices


class SPLATWARD_OT_import_splats(Operator, ImportHelper):
    """Import Gaussian splats from a PLY, compressed PLY, SOG, SPZ, .splat, ksplat or GLB file"""

    bl_idname = "splatward.import_splats"
    bl_label = "Import Splats"

    filter_glob: props.StringProperty(default=SPLAT_FILE_GLOB, options={"HIDDEN"})
    directory: props.StringProperty(
        description="The directory of the files to import", subtype="DIR_PATH", options=ARGUMENT_OPTIONS
    )
    files: props.CollectionProperty(
        description="The names of the files to import from the directory",
        type=bpy.types.OperatorFileListElement,
        options=ARGUMENT_OPTIONS,
    )
    up: props.EnumProperty(
        name="Up", description="The axis of the file that points up", items=_UP_ITEMS, options={"SKIP_SAVE"}
    )

    def invoke(self, context: Context, event: Event) -> set[str]:
        is_drag_and_drop = self.properties.is_property_set("directory")
        return self.execute(context) if is_drag_and_drop else ImportHelper.invoke(self, context, event)

    def run(self, context: Context) -> None:
        up = None if self.up == _AUTO_UP else self.up
        paths = [to_absolute_path(self.directory) / file.name for file in self.files]
        for path in paths or [to_absolute_path(self.filepath)]:
            coroutine = _import_file(path, up, push_undo_step=not self.is_blocking)
            notices = self.run_background_task(f"Reading {path.name}", coroutine)
            for notice in notices or ():
                self.report_message("WARNING", notice)


class SPLATWARD_FH_splats(bpy.types.FileHandler):
    """Imports the files that are dropped on the viewport or the Outliner."""

    bl_label = "Gaussian Splats"
    bl_import_operator = SPLATWARD_OT_import_splats.bl_idname
    bl_file_extensions = ";".join(SPLAT_EXTENSIONS)

    @classmethod
    def poll_drop(cls, context: Context) -> bool:
        return context.area is not None and context.area.type in ("VIEW_3D", "OUTLINER")


def _write_file(snapshot: Snapshot, path: Path) -> list[str]:
    splats = snapshot.to_file_splats()
    core.write_splats(splats, path)
    return core.list_dropped_attributes(splats, core.get_output_format(path))


def _export_file(deferred_snapshot: DeferredSnapshot, path: Path) -> core.Coroutine[list[str]]:
    """Write an asset to `path`, and return a notice for each attribute that the format drops."""
    with deferred_snapshot:
        snapshot = yield from deferred_snapshot.read()
    notices = yield from core.run_in_thread(lambda: _write_file(snapshot, path))
    logger.info("Exported %s.", path)
    if notices:  # a button's operator has returned by now, and can no longer report
        runtime_state.info_message = "\n".join([f"Wrote {path.name}.", *notices])
    return notices


class SPLATWARD_OT_export_splats(ExportOperator):
    """Export the active asset at its current position, with all its data. For a buyer, use Export for Delivery"""

    bl_idname = "splatward.export_splats"
    bl_label = "Export Splats"

    def run(self, context: Context) -> None:
        path = self.get_output_path(context)
        coroutine = _export_file(DeferredSnapshot(context, context.active_object), path)
        notices = self.run_background_task(f"Writing {path.name}", coroutine, persistent=True)
        for notice in notices or ():
            self.report_message("WARNING", notice)


CLASSES = (SPLATWARD_OT_import_splats, SPLATWARD_FH_splats, SPLATWARD_OT_export_splats)
