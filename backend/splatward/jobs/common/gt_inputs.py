"""The GT images of an edit job, each aligned with its view."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from splatward_core import (
    Camera,
    EditSettings,
    SettingsError,
    SplatwardError,
    open_for_reading,
    read_embedded_camera,
    write_bytes,
)
from splatward_core.formats.cameras.view_files import VIEWS_FILE_NAME, read_views_file
from splatward_core.settings.registry import ALIGNMENT_FILE_NAME, GT_IMAGE_ROLES, VIEWS_FILE_ROLES

from ...editing.gt_image import GtImage, analyze_gt_image
from ...editing.input_image import InputImage
from ...editing.view_matching import MIN_REGISTERED_SIZE, View, ViewMatch, ViewMatcher
from ...editing.view_selection import EditScene
from .alignment_report import create_alignment_row, describe_alignment, stack_rows
from .context import JobContext
from .image_input import read_image
from .image_output import encode_png


class _ViewCatalog:
    """The views that a job knows: its rig's, and those that `render` recorded. Each distinct view is one `View`."""

    def __init__(self, scene: EditScene, context: JobContext) -> None:
        self._scene = scene
        self._rig_views = [View(camera, index) for index, camera in enumerate(scene.cameras)]
        self._views = list(self._rig_views)
        self._numberings = [self._rig_views]
        for path in (context.inputs[role] for role in VIEWS_FILE_ROLES if role in context.inputs):
            try:
                self._numberings.append([self.add_camera(camera) for camera in read_views_file(path)])
            except SplatwardError as error:  # The user did not name this file, and the job may not need it.
                context.progress.add_notice(f"A cameras file near the GT image is ignored: {error}")

    def add_camera(self, file_camera: Camera) -> View:
        """Return the view of a camera in the asset's file coordinates."""
        camera = file_camera.with_translation(-np.array(self._scene.splats.origin))
        view = next((view for view in self._views if view.camera.has_same_view(camera)), None)
        if view is None:
            view = View(camera, index=None)
            self._views.append(view)
        return view

    def list_numbered_views(self, number: int) -> list[View]:
        """Return the view that has `number` in the rig, and those that had it when they were rendered."""
        return list(dict.fromkeys(views[number] for views in self._numberings if number < len(views)))

    def list_nonempty_views(self) -> list[View]:
        return [view for view in self._views if self._scene.is_visible_from(view.camera)]


def _list_paths(context: JobContext) -> list[Path]:
    return [context.inputs[role] for role in GT_IMAGE_ROLES if role in context.inputs]


def _read_camera(path: Path) -> Camera | None:
    with open_for_reading(path) as stream:
        return read_embedded_camera(stream.read(), path.name)


def has_embedded_cameras(context: JobContext) -> bool:
    """Return whether the job has GT images, and each has its camera in its metadata."""
    paths = _list_paths(context)
    return bool(paths) and all(map(_read_camera, paths))


def _create_mismatch_error(image: InputImage, *, has_expected_view: bool) -> SplatwardError:
    if has_expected_view:
        return SplatwardError(
            f"{image.name} does not show the asset from the GT view, or is changed too much to be aligned with it:"
            " start from that view's image, and keep its shapes and its viewpoint."
        )
    return SplatwardError(
        f"{image.name} does not show the asset from any known view. If it was rendered with other cameras, give that"
        f" directory's {VIEWS_FILE_NAME} as --cameras. If it is a layer with only the paint, give --gt-view."
    )


def _match_view(matcher: ViewMatcher, image: InputImage, expected_views: list[View], *, has_prompt: bool) -> ViewMatch:
    """Return the view that `image` shows, or raise a SplatwardError."""
    is_too_small = max(image.rgba.shape[:2]) < MIN_REGISTERED_SIZE
    match = None if is_too_small and expected_views else matcher.find_match(image, expected_views)
    if match is None and expected_views:
        # An editor that follows a prompt may change every shape, and its image is only a guide for the other views.
        match = matcher.match_full_frame(image, expected_views[0], is_trusted=has_prompt or is_too_small)
    if match is None:
        raise _create_mismatch_error(image, has_expected_view=bool(expected_views))
    return match


def load_gt_images(scene: EditScene, settings: EditSettings, context: JobContext) -> list[GtImage]:
    """Return each GT image of the job in the user's order, and write the output that shows their alignment.

    The job should put each image's `alignment_report` in its own report. If there is an image, `scene.gt_view` becomes
    the index in `scene.cameras` of the first one's view, which a click, a rectangle or a mask image then refers to. A
    camera that the rig does not have is appended for that.

    Raises:
        SplatwardError: An image can't be read, or can't be aligned with a view.
    """
    paths = _list_paths(context)
    view_count = len(settings.gt_views)
    if view_count not in (0, max(len(paths), 1)):
        raise SettingsError(
            f"gt_view has {view_count} values for {len(paths)} GT images: give one for each, in order, or none."
        )
    if not paths:
        return []
    context.progress.start_stage("Aligning the GT images", len(paths))
    for gt_view in settings.gt_views:
        scene.check_view(gt_view)
    catalog = _ViewCatalog(scene, context)
    matcher = ViewMatcher(scene.gaussians, catalog.list_nonempty_views(), context.progress.check_cancelled)
    gt_images = []
    matches = []
    rows = []
    for path, view_number in zip(paths, settings.gt_views or [None] * len(paths), strict=True):
        image = read_image(path)
        numbered_views = [] if view_number is None else catalog.list_numbered_views(view_number)
        embedded_views = [catalog.add_camera(camera) for camera in [_read_camera(path)] if camera]
        only_views = catalog.list_numbered_views(0)[:1] if len(scene.cameras) == 1 else []
        expected_views = list(dict.fromkeys([*numbered_views[:1], *embedded_views, *numbered_views, *only_views]))
        match = _match_view(matcher, image, expected_views, has_prompt=bool(settings.prompt.strip()))
        if numbered_views and match.view not in numbered_views and match.view.index is not None:
            raise SplatwardError(
                f"{image.name} shows view {match.view.index}, not view {view_number}: give that as the GT view."
            )
        gt = analyze_gt_image(image, scene.gaussians, match.view.camera, match.registration)
        report = describe_alignment(image, match, is_view_given=view_number is not None)
        gt_images.append(replace(gt, view_index=match.view.index, alignment_report=report))
        matches.append(match)
        rows.append(create_alignment_row(image, match, matcher.render_reference(match.view), gt))
        context.progress.advance()
    write_bytes(context.output_directory / ALIGNMENT_FILE_NAME, encode_png(stack_rows(rows)))
    scene.set_gt_camera(matches[0].view.camera)
    return gt_images
