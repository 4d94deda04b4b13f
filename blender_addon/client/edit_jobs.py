"""The jobs on an asset's GT views: rendering them, previewing an edit, and making it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import bpy
import numpy as np
from bpy.types import Context, Image, Object

from .. import core
from ..data import asset, camera_list, edit_preview, gt_images, gt_list, mesh_storage, packed_images, selection
from ..data.edit_preview import EditPreview
from ..data.gt_images import GtView, SavedFile
from ..data.snapshot import Placement, Snapshot
from ..runtime.state import EditOutcome, runtime_state
from . import job_io, job_runner
from .job_runner import EncodableInput, JobInput, JobRequest

logger = logging.getLogger(__name__)


def _load_render(path: Path, asset_object: Object, view: GtView) -> Image:
    image = packed_images.load_packed_image(path, f"{asset_object.name} GT")
    gt_images.store_view(image, view)
    return image


def render_gt_view(
    context: Context,
    asset_object: Object,
    compute_camera: Callable[[Placement], core.Camera],
    replaced_image: Image | None,
    *,
    saved_file: SavedFile | None = None,
    blocking: bool,
) -> None:
    """Render the asset, and list the image instead of `replaced_image`, or at the end."""
    if replaced_image is None:
        gt_list.check_capacity(asset_object)
    asset_uid = asset_object.session_uid
    replaced_uid = replaced_image.session_uid if replaced_image else None
    view: GtView

    def derive_cameras(scene: Snapshot) -> dict[str, EncodableInput]:
        nonlocal view
        placement = Placement.from_snapshot(scene)
        view = GtView(compute_camera(placement), placement, "render", saved_file or SavedFile())
        return {"cameras": [view.camera]}

    def insert_render(output_directory: Path, status: core.Status) -> None:
        if owner := asset.find_object_by_uid(asset_uid):
            image = _load_render(output_directory / _list_png_names(status)[0], owner, view)
            gt_list.insert_image(owner, image, gt_list.find_image_by_uid(owner, replaced_uid))

    inputs = job_io.collect_scene_inputs(context, asset_object, cameras=[])
    request = JobRequest("render", core.RenderSettings(), inputs, asset_object.name, derive_inputs=derive_cameras)
    job_runner.run_job(request, insert_render, blocking=blocking)


def _list_png_names(status: core.Status) -> list[str]:
    """Return the images of a render job, in the order of their cameras."""
    return sorted(name for name in status.files if name.endswith(".png"))


class _EditInputs:
    """The inputs of an edit job. What is slow to compute is derived from them on another thread."""

    placement: Placement  # of the asset, once `derive_inputs` has run

    def __init__(self, context: Context, asset_object: Object, images: Sequence[Image]) -> None:
        self._label = asset_object.name
        self._inputs = job_io.collect_scene_inputs(context, asset_object, cameras=[])
        if context.scene.splatward.edit.only_selected:
            self._inputs["mask"] = selection.read_selection_mask(asset_object)
        self._listed_cameras = camera_list.read_cameras(context, asset_object)
        self._views = {gt_list.get_label(asset_object, image): gt_images.read_view(image) for image in images}
        self._encoders = [packed_images.create_encoder(image) for image in images]

    def derive_inputs(self, scene: Snapshot) -> dict[str, EncodableInput]:
        """Return the GT images and the cameras, of which the first ones are the GT views'."""
        self.placement = Placement.from_snapshot(scene)
        cameras = [view.compute_camera(self.placement, label) for label, view in self._views.items()]
        cameras += self._listed_cameras
        inputs: dict[str, EncodableInput] = {"cameras": cameras} if cameras else {}
        return inputs | {role: encode() for role, encode in zip(core.GT_IMAGE_ROLES, self._encoders, strict=False)}

    def create_request(self, settings: core.EditSettings, *, is_preview: bool = False) -> JobRequest:
        """Return the request of the job, in which each GT image has its own camera."""
        settings = replace(settings, gt_view=tuple(range(len(self._views))) or None)
        input_names = {"scene": self._label} | dict(zip(core.GT_IMAGE_ROLES, self._views, strict=False))
        return JobRequest("edit", settings, self._inputs, self._label, input_names, self.derive_inputs, is_preview)


def _store_outcome(
    object_uid: int, settings: core.EditSettings, output_directory: Path, status: core.Status, *, is_preview: bool
) -> None:
    alignment_path = output_directory / core.registry.ALIGNMENT_FILE_NAME
    runtime_state.edit_outcome = EditOutcome(
        object_uid=object_uid,
        is_preview=is_preview,
        is_automatic=settings.propagate == "auto" and not settings.prompt.strip(),
        propagation=status.summary.get("propagation") or "",
        alignment_png=alignment_path.read_bytes() if alignment_path.exists() else b"",
        notices=job_io.list_result_notices(status),
    )


def preview_edit(context: Context, asset_object: Object, settings: core.EditSettings, *, blocking: bool) -> None:
    """Run a draft of the edit without its prompt, and draw the result instead of the asset."""
    images = gt_list.list_edited_images(asset_object)
    if not images:
        raise core.SplatwardError(f"{asset_object.name} has no edited GT image to preview: paint on one, or load one.")
    settings = replace(settings, prompt="", draft=True)
    inputs = _EditInputs(context, asset_object, images)
    asset_uid = asset_object.session_uid
    origin = mesh_storage.read_origin(asset_object.data)
    input_key = edit_preview.compute_input_key(context, asset_object)

    def show_preview(output_directory: Path, status: core.Status) -> core.Coroutine[None]:
        path = output_directory / core.ASSET_FILE_NAME
        snapshot = yield from core.run_in_thread(partial(edit_preview.read_snapshot, path, origin))
        edit_preview.set_preview(EditPreview(snapshot, inputs.placement, input_key))
        _store_outcome(asset_uid, settings, output_directory, status, is_preview=True)

    request = inputs.create_request(settings, is_preview=True)
    job_runner.run_job(request, show_preview, blocking=blocking)


def _carry_views_over(
    views: Mapping[int, GtView], matrix: np.ndarray, result: Object, result_path: Path
) -> core.Coroutine[None]:
    """Give `result` its own renders of the views of its original, which the job saw at the placement `matrix`.

    `views` maps the session_uid of each of the original's GT images to its view.
    """
    moved_views = {
        uid: replace(view, camera=camera) for uid, view in views.items() if (camera := view.transform_camera(matrix))
    }
    if not moved_views:
        return
    result_uid = result.session_uid
    label = result.name
    origin = mesh_storage.read_origin(result.data)
    placement = yield from Placement.read(bpy.context, result)

    def insert_renders(output_directory: Path, status: core.Status) -> None:
        if owner := asset.find_object_by_uid(result_uid):
            images_by_uid = {image.session_uid: image for image in bpy.data.images}
            for (uid, view), file_name in zip(moved_views.items(), _list_png_names(status), strict=True):
                result_view = replace(view, placement=placement, source="render")
                image = _load_render(output_directory / file_name, owner, result_view)
                gt_list.insert_image(owner, image)
                gt_list.replace_in_image_editors(images_by_uid.get(uid), image)
            gt_list.activate_image(owner, None)  # A later prompt or selection then still chooses its own views.

    cameras = [view.camera.with_translation(origin) for view in moved_views.values()]
    request = JobRequest("render", core.RenderSettings(), {"scene": result_path, "cameras": cameras}, label)
    yield from job_runner.run_follow_up_job(request, insert_renders)


def edit_asset(
    context: Context,
    asset_object: Object,
    settings: core.EditSettings,
    editor_inputs: Mapping[str, JobInput],
    *,
    blocking: bool,
) -> None:
    """Add a copy of the asset that follows the prompt and the edited GT images."""
    images = gt_list.list_edited_images(asset_object)
    if not images and asset_object.splatward.gt_image:  # It gives a prompt the view to start from.
        images = [asset_object.splatward.gt_image]
    settings.check_inputs(has_gt_image=bool(images))
    inputs = _EditInputs(context, asset_object, images)
    views = {image.session_uid: gt_images.read_view(image) for image in gt_list.list_images(asset_object)}
    add_asset = job_io.create_asset_handler(asset_object.name, asset_object)

    def add_result(output_directory: Path, status: core.Status) -> core.Coroutine[None]:
        result = yield from add_asset(output_directory, status)
        # The report on a protected asset stays whole, since it warns that the protection is weakened.
        if not asset.has_protection_marker(result):
            result.splatward.headline = status.summary["report"][0]
        _store_outcome(result.session_uid, settings, output_directory, status, is_preview=False)
        try:
            yield from _carry_views_over(
                views, inputs.placement.matrix, result, output_directory / core.ASSET_FILE_NAME
            )
        except core.SplatwardError:  # The edit itself has succeeded.
            logger.info("The GT views were not carried over to the result.", exc_info=True)

    request = inputs.create_request(settings)
    job_runner.run_job(replace(request, inputs={**request.inputs, **editor_inputs}), add_result, blocking=blocking)
