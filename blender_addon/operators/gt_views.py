"""The operators on an asset's list of GT (ground-truth) views, and on the image of each."""

from functools import partial
from pathlib import Path

import bpy
import numpy as np
from bpy import props
from bpy.types import Context, Event, Image, Menu, Object
from bpy_extras.io_utils import ExportHelper, ImportHelper

from .. import core, properties
from ..client import edit_jobs
from ..data import asset, cameras, gt_files, gt_images, gt_list, snapshot, versions
from ..data.camera_list import is_camera
from ..data.gt_images import SavedFile
from ..data.mesh_storage import is_asset
from ..data.packed_images import create_encoder
from ..properties import ARGUMENT_OPTIONS
from ..runtime import scheduler
from ..runtime.state import runtime_state
from ..viewport import areas
from .base import NO_UNDO, AssetOperator, JobOperator, prepare_asset, to_absolute_path

_IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".exr")
_MENU_ICON_SCALE = 5
_MENU_COLUMN_COUNT = 4


class _GtViewOperator(AssetOperator):
    """An operator on one GT view of the active asset."""

    index: props.IntProperty(
        description="The index of the GT view, from 0. By default it is the active one", options=ARGUMENT_OPTIONS
    )

    @property
    def has_index(self) -> bool:
        return self.properties.is_property_set("index")

    def get_image(self, context: Context) -> Image:
        return gt_list.get_image(context.active_object, self.index if self.has_index else None)


class SPLATWARD_OT_set_gt_view(JobOperator):
    """Render the asset from the selected camera or the viewport, as an image to edit in any program or to paint on"""

    bl_idname = "splatward.set_gt_view"
    bl_label = "Set GT View"

    camera: props.StringProperty(
        description="The name of the camera to render from. By default it is a selected camera, or else the viewport",
        options={"SKIP_SAVE"},
    )
    resolution: props.IntProperty(
        description="The longer side of the GT image, in pixels. By default it is the editor's resolution",
        options={"SKIP_SAVE"},
    )
    add: props.BoolProperty(description="Add a GT view instead of replacing the active one", options={"SKIP_SAVE"})
    crop: props.BoolProperty(description="Crop a viewport's image to the asset's bounds", options={"SKIP_SAVE"})

    @classmethod
    def poll(cls, context: Context) -> bool:
        cls.poll_message_set("Select an object that Splatward imported, or a camera that looks at one")
        return versions.find_subject(context) is not None

    def _find_camera_object(self, context: Context) -> Object | None:
        if self.camera:
            camera_object = context.scene.objects.get(self.camera)
            if not is_camera(camera_object):
                raise core.SplatwardError(f"The scene has no camera called {self.camera}.")
            return camera_object
        camera_object = next(filter(is_camera, [context.active_object, *context.selected_objects]), None)
        if camera_object is None and bpy.app.background:  # no user has set up a viewport
            camera_object = context.scene.camera
        return camera_object or areas.get_view_camera(areas.find_viewport_space(context))

    def _get_camera(self, context: Context, asset_object: Object) -> core.Camera:
        file_to_world = asset.get_file_to_world(asset_object)
        if camera_object := self._find_camera_object(context):
            return cameras.from_camera_object(context, camera_object, file_to_world)
        area = areas.find_viewport_area(context)
        camera = cameras.from_region(area, cameras.get_main_region(area), file_to_world)
        if not self.crop:
            return camera
        object_to_file = snapshot.compute_object_to_file(context, asset_object)
        return cameras.crop_to_points(camera, asset.transform_points(np.array(asset_object.bound_box), object_to_file))

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset.exit_edit_mode(context.active_object)
        context.view_layer.update()
        asset_object = versions.find_subject(context)
        assert asset_object is not None  # by `poll`
        settings = core.RenderSettings(resolution=self.resolution or context.scene.splatward.edit.resolution)
        camera = self._get_camera(context, asset_object).with_resolution(settings.resolution or 0)
        replaced_image = None if self.add else asset_object.splatward.gt_image
        edit_jobs.render_gt_view(context, asset_object, lambda _: camera, replaced_image, blocking=blocking)
        if asset_object != context.active_object:  # The following steps act on the active asset.
            asset.select_only(context, asset_object)


class SPLATWARD_OT_render_gt_view(JobOperator, _GtViewOperator):
    """Replace the image of this GT view with a new render of the asset as it is now"""

    bl_idname = "splatward.render_gt_view"
    bl_label = "Render Again"

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = prepare_asset(context)
        image = self.get_image(context)
        view = gt_images.read_view(image)
        label = gt_list.get_label(asset_object, image)
        edit_jobs.render_gt_view(
            context,
            asset_object,
            lambda placement: view.follow_asset(placement.matrix, label),
            image,
            saved_file=view.saved_file,
            blocking=blocking,
        )


class SPLATWARD_OT_clear_gt_view(_GtViewOperator):
    """Remove this GT view and its image from the asset's list"""

    bl_idname = "splatward.clear_gt_view"
    bl_label = "Remove GT View"

    def run(self, context: Context) -> None:
        if self.has_index or gt_list.list_images(context.active_object):
            gt_list.remove_image(context.active_object, self.get_image(context))


class SPLATWARD_OT_look_through_gt_view(_GtViewOperator):
    """Move the viewport to this GT view, and make it the one that Make Candidates and Select by Words work from"""

    bl_idname = "splatward.look_through_gt_view"
    bl_label = "Look Through"

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        image = self.get_image(context)
        area = areas.find_viewport_area(context)
        matrix, positions = snapshot.estimate_placement_matrix(context, asset_object)
        camera = gt_images.read_view(image).follow_asset(matrix, gt_list.get_label(asset_object, image))
        cameras.move_viewport(area, camera, asset.get_file_to_world(asset_object), positions)
        gt_list.activate_image(asset_object, image)


class SPLATWARD_OT_paint_gt_image(_GtViewOperator):
    """Open the image of this GT view in Blender's image editor, to paint on it"""

    bl_idname = "splatward.paint_gt_image"
    bl_label = "Paint"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        image = self.get_image(context)
        gt_list.activate_image(context.active_object, image)
        space = areas.show_image(context, image)
        space.mode = "PAINT"
        space.show_region_tool_header = True  # it has the brush's color


class SPLATWARD_OT_save_gt_image(_GtViewOperator, ExportHelper):
    """Save the image of this GT view as a PNG, to edit it in any other program"""

    bl_idname = "splatward.save_gt_image"
    bl_label = "Save Image"
    bl_options = NO_UNDO
    filename_ext = ".png"

    filter_glob: props.StringProperty(default="*.png", options={"HIDDEN"})

    def invoke(self, context: Context, event: Event) -> set[str]:
        stem = bpy.path.clean_name(f"{context.active_object.name} {gt_list.format_label(self.index)}")
        self.properties.filepath = str(Path(self.filepath).parent / f"{stem}{self.filename_ext}")
        return ExportHelper.invoke(self, context, event)

    def run(self, context: Context) -> None:
        path = to_absolute_path(self.filepath)
        if path.suffix.lower() != self.filename_ext:
            raise core.SplatwardError(f"filepath={path.name!r} must end in .png, since a GT image is saved as a PNG.")
        image = self.get_image(context)
        camera = gt_files.compute_file_camera(context.active_object, gt_images.read_view(image))
        write_file = partial(gt_files.write_gt_file, create_encoder(image), camera, path)
        self.run_background_task(f"Saving {path.name}", core.run_in_thread(write_file), persistent=True)
        if image.is_editable:
            gt_images.store_saved_file(image, SavedFile(path.stem, camera))


def _ask_for_view(context: Context, path: Path) -> None:
    """Open a menu of the GT views, each of which loads the file at `path`."""

    def draw_menu(menu: Menu, context: Context) -> None:
        menu.layout.operator_context = "INVOKE_DEFAULT"
        grid = menu.layout.column().grid_flow(row_major=True, columns=_MENU_COLUMN_COUNT, even_columns=True)
        for index, image in enumerate(gt_list.list_images(context.active_object)):
            cell = grid.column()
            cell.template_icon(image.preview_ensure().icon_id, scale=_MENU_ICON_SCALE)
            arguments = cell.operator(SPLATWARD_OT_load_gt_image.bl_idname, text=gt_list.format_label(index))
            arguments.index = index
            arguments.filepath = str(path)

    context.window_manager.popup_menu(draw_menu, title=f"Which GT view does {path.name} show?")


class SPLATWARD_OT_load_gt_image(_GtViewOperator, ImportHelper):
    """Load the edited image of a GT view. It may have another name, format, size or aspect ratio than the saved one"""

    bl_idname = "splatward.load_gt_image"
    bl_label = "Load as GT Image"

    filepath: props.StringProperty(subtype="FILE_PATH", options=ARGUMENT_OPTIONS)
    filter_glob: props.StringProperty(
        default=";".join(f"*{suffix}" for suffix in _IMAGE_EXTENSIONS), options={"HIDDEN"}
    )

    def invoke(self, context: Context, event: Event) -> set[str]:
        has_file = self.properties.is_property_set("filepath")  # It was dropped.
        return self.execute(context) if has_file else ImportHelper.invoke(self, context, event)

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        path = to_absolute_path(self.filepath)
        target = self.get_image(context) if self.has_index else gt_files.identify_view(asset_object, path)
        if target is None and not self.is_blocking and len(gt_list.list_images(asset_object)) > 1:
            _ask_for_view(context, path)
            return
        loading = gt_files.load_gt_file(asset_object, path, target or gt_list.get_image(asset_object))
        if not self.is_blocking:
            loading = _load_and_preview(loading, asset_object.session_uid)
        self.run_background_task(f"Reading {path.name}", loading)


def _load_and_preview(loading: core.Coroutine[None], asset_uid: int) -> core.Coroutine[None]:
    """Run `loading` as an undo step, and then start a preview, unless a job is running or there is a prompt."""
    yield from loading
    scheduler.push_undo_step(SPLATWARD_OT_load_gt_image.bl_label)
    context = bpy.context
    asset_object = context.view_layer.objects.active
    is_active = asset_object is not None and asset_object.session_uid == asset_uid and asset_object.mode == "OBJECT"
    if is_active and runtime_state.job_task is None and not context.scene.splatward.edit.prompt.strip():
        settings = properties.resolve_edit_settings(core.EditSettings, None, context)
        edit_jobs.preview_edit(context, asset_object, settings, blocking=False)


class SPLATWARD_FH_gt_image(bpy.types.FileHandler):
    """Loads an image that is dropped on the viewport or its sidebar, while an asset is active."""

    bl_label = "GT Image"
    bl_import_operator = SPLATWARD_OT_load_gt_image.bl_idname
    bl_file_extensions = ";".join(_IMAGE_EXTENSIONS)

    @classmethod
    def poll_drop(cls, context: Context) -> bool:
        return context.area is not None and context.area.type == "VIEW_3D" and is_asset(context.active_object)


CLASSES = (
    SPLATWARD_OT_set_gt_view,
    SPLATWARD_OT_render_gt_view,
    SPLATWARD_OT_clear_gt_view,
    SPLATWARD_OT_look_through_gt_view,
    SPLATWARD_OT_paint_gt_image,
    SPLATWARD_OT_save_gt_image,
    SPLATWARD_OT_load_gt_image,
    SPLATWARD_FH_gt_image,
)
