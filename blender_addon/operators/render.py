"""Render Image, Render Animation and Add Turntable. They run in Blender, and need no backend."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import bpy
import numpy as np
from bpy import props
from bpy.types import Context

from .. import core
from ..client import job_runner
from ..data import asset, cameras, render_output, render_scene, snapshot, turntable, versions
from ..properties import ARGUMENT_OPTIONS
from ..runtime import scheduler
from ..runtime.state import Task, runtime_state
from ..viewport import areas
from ..viewport.frame_renderer import FrameRenderer
from .base import NO_UNDO, JobOperator, Operator

_IMAGE_NAME = "Splatward Render"
_RENDERING_STAGE = "Rendering"
_DISPLAY_SIZES_PER_EXTENT = 10
_EXTENT_QUANTILES = (0.05, 0.95)


def _create_renderer(context: Context, *, is_transparent: bool, blocking: bool) -> FrameRenderer:
    """Return a renderer for the scene, or raise if the scene has nothing to render."""
    if bpy.app.is_job_running("RENDER"):
        raise core.SplatwardError("Blender is rendering: wait for it, or press Esc.")
    if context.active_object:
        asset.exit_edit_mode(context.active_object)
    context.view_layer.update()
    if not render_scene.list_rendered_assets(context):
        raise core.SplatwardError("No asset is both visible and enabled in renders: import one, or show it.")
    background = None if is_transparent else tuple(context.scene.splatward.render.background)
    return FrameRenderer(background, blocking=blocking)


def _report_output(path: Path, renderer: FrameRenderer, backup_count: int) -> None:
    runtime_state.render_path = path
    runtime_state.info_message = f"Saved the render in {path}."
    if backup_count:
        files = (
            "The file that it replaces is" if backup_count == 1 else f"The {backup_count} files that it replaces are"
        )
        runtime_state.info_message += f" {files} in the directory {core.backups.BACKUP_DIRECTORY_NAME}."
    if not renderer.has_drawn_asset:
        runtime_state.warning_message = "The render shows no asset: it is outside the camera's view, or behind a mesh."


def _save_frame(pixels: np.ndarray, path: Path) -> core.Coroutine[bool]:
    """Write `pixels` to `path`, and return whether a file there was backed up."""
    with tempfile.TemporaryDirectory(prefix="splatward-", ignore_cleanup_errors=True) as directory:
        staged_path = Path(directory, path.name)
        yield from render_output.write_image(pixels, staged_path)
        return (yield from core.run_in_thread(lambda: render_output.move_to_output(staged_path, path)))


def _show_image_file(path: Path) -> None:
    image = bpy.data.images.get(_IMAGE_NAME)
    if image is None or image.source != "FILE" or image.is_dirty:
        image = bpy.data.images.load(str(path))
        image.name = _IMAGE_NAME
    image.filepath = str(path)
    image.reload()
    window = bpy.context.window_manager.windows[0]
    with bpy.context.temp_override(window=window, screen=window.screen):
        areas.show_image(bpy.context, image).mode = "VIEW"


@contextmanager
def _open_viewport_camera(context: Context, *, use_viewport: bool) -> Iterator[int | None]:
    """Yield the session_uid of a camera object with the viewport's view, or None for the scene's camera."""
    if not use_viewport:
        yield None
        return
    space = areas.find_viewport_space(context)
    if view_camera := areas.get_view_camera(space):
        yield view_camera.session_uid
        return
    camera_object = cameras.create_viewport_camera_object(space, "Viewport")
    context.scene.collection.objects.link(camera_object)
    context.view_layer.update()
    camera_uid = camera_object.session_uid
    try:
        yield camera_uid
    finally:
        if current_object := asset.find_object_by_uid(camera_uid):
            bpy.data.cameras.remove(current_object.data)


class SPLATWARD_OT_render_image(JobOperator):
    """Render the assets and the meshes at the scene's output size, and save the image at its output path"""

    bl_idname = "splatward.render_image"
    bl_label = "Render Image"

    use_viewport: props.BoolProperty(
        description="Render the view of the 3D viewport instead of the scene's camera", options=ARGUMENT_OPTIONS
    )

    def start_job(self, context: Context, *, blocking: bool) -> None:
        use_viewport = self.use_viewport
        is_transparent = render_output.is_transparent(context.scene)
        renderer = _create_renderer(context, is_transparent=is_transparent, blocking=blocking)
        if not use_viewport:
            render_scene.compute_render_view(context, context.scene.camera)  # This raises for an unusable camera.
        path = render_output.get_still_path(context.scene)
        render_output.check_writable(path)

        def render(task: Task) -> core.Coroutine[None]:
            status = core.Status(stage=_RENDERING_STAGE)
            task.update_status(status)
            with _open_viewport_camera(bpy.context, use_viewport=use_viewport) as camera_uid:
                pixels = yield from renderer.render_frame(bpy.context.scene.frame_current, camera_uid)
            task.update_status(status)
            is_replacing = yield from _save_frame(pixels, path)
            _report_output(path, renderer, is_replacing)
            if not blocking and not bpy.app.background:
                _show_image_file(path)

        job_runner.run_task(self.bl_label, render, blocking=blocking)


def _render_frames(
    task: Task,
    renderer: FrameRenderer,
    frames: list[int],
    save_frame: Callable[[np.ndarray, int], core.Coroutine[None]],
) -> core.Coroutine[None]:
    """Render each of `frames`, and pass its pixels and its index to `save_frame`. The current frame is restored."""
    scene_uid = bpy.context.scene.session_uid
    original_frame = bpy.context.scene.frame_current
    task.update_status(core.Status(stage=_RENDERING_STAGE, total=len(frames)))
    start_time = time.monotonic()
    try:
        for index, frame in enumerate(frames):
            if bpy.context.scene.session_uid != scene_uid:
                raise core.SplatwardError(f"The render stopped at frame {frame}, because another scene was opened.")
            pixels = yield from renderer.render_frame(frame)
            yield from save_frame(pixels, index)
            done = index + 1
            seconds_left = (time.monotonic() - start_time) / done * (len(frames) - done)
            task.update_status(
                core.Status(stage=_RENDERING_STAGE, done=done, total=len(frames), seconds_left=seconds_left)
            )
    finally:
        if scene := render_scene.find_scene_by_uid(scene_uid):
            scene.frame_set(original_frame)


def _pad_to_even_size(pixels: np.ndarray) -> np.ndarray:
    """Repeat the bottom row and the right column where necessary, since chroma subsampling needs even sides."""
    height, width = pixels.shape[:2]
    return np.pad(pixels, ((height % 2, 0), (0, width % 2), (0, 0)), "edge")


class SPLATWARD_OT_render_animation(JobOperator):
    """Render the scene's frame range, and save it at the scene's output path"""

    bl_idname = "splatward.render_animation"
    bl_label = "Render Animation"

    as_mp4: props.BoolProperty(
        description="Write an H.264 video in an .mp4 file, whatever the scene's file format", options=ARGUMENT_OPTIONS
    )

    def start_job(self, context: Context, *, blocking: bool) -> None:
        scene = context.scene
        frames = list(range(scene.frame_start, scene.frame_end + 1, scene.frame_step))
        render_scene.compute_render_view(context, scene.camera)  # This raises for an unusable camera.
        if context.screen and context.screen.is_animation_playing:
            bpy.ops.screen.animation_cancel(restore_frame=False)
        if self.as_mp4 or scene.render.is_movie_format:
            self._start_video(context, frames, blocking=blocking)
        else:
            self._start_sequence(context, frames, blocking=blocking)

    def _start_sequence(self, context: Context, frames: list[int], *, blocking: bool) -> None:
        scene = context.scene
        renderer = _create_renderer(context, is_transparent=render_output.is_transparent(scene), blocking=blocking)
        paths = dict(zip(frames, render_output.get_frame_paths(scene, frames), strict=True))
        if not scene.render.use_overwrite:
            frames = [frame for frame in frames if not paths[frame].exists()]
        if not frames:
            raise core.SplatwardError("Every frame exists, and Overwrite is off: turn it on, or change Output.")
        render_output.check_writable(paths[frames[0]])
        replacements = []

        def save_frame(pixels: np.ndarray, index: int) -> core.Coroutine[None]:
            replacements.append((yield from _save_frame(pixels, paths[frames[index]])))

        def render(task: Task) -> core.Coroutine[None]:
            yield from _render_frames(task, renderer, frames, save_frame)
            _report_output(paths[frames[0]].parent, renderer, sum(replacements))

        job_runner.run_task(self.bl_label, render, blocking=blocking)

    def _start_video(self, context: Context, frames: list[int], *, blocking: bool) -> None:
        scene = context.scene
        as_mp4 = self.as_mp4
        has_alpha = not as_mp4 and scene.render.image_settings.color_mode == "RGBA"
        renderer = _create_renderer(
            context, is_transparent=has_alpha and scene.render.film_transparent, blocking=blocking
        )
        path = render_output.get_video_path(scene, as_mp4=as_mp4)
        render_output.check_writable(path)
        width, height = render_scene.get_output_size(scene)
        even_size = (width + width % 2, height + height % 2)

        def render(task: Task) -> core.Coroutine[None]:
            with tempfile.TemporaryDirectory(prefix="splatward-", ignore_cleanup_errors=True) as directory:
                frame_paths = [Path(directory, f"{index}.png") for index in range(len(frames))]

                def save_frame(pixels: np.ndarray, index: int) -> core.Coroutine[None]:
                    return core.run_in_thread(
                        lambda: render_output.write_png(_pad_to_even_size(pixels), frame_paths[index])
                    )

                yield from _render_frames(task, renderer, frames, save_frame)
                status = core.Status(stage="Encoding the video")
                task.update_status(status)
                video_path = yield from render_output.encode_video(
                    frame_paths, even_size, as_mp4=as_mp4, blocking=blocking
                )
                task.update_status(status)
                is_replacing = yield from core.run_in_thread(lambda: render_output.move_to_output(video_path, path))
            _report_output(path, renderer, is_replacing)

        job_runner.run_task(self.bl_label, render, blocking=blocking)


class SPLATWARD_OT_open_render(Operator):
    """Open the latest render in the system's viewer"""

    bl_idname = "splatward.open_render"
    bl_label = "Open Render"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        path = runtime_state.render_path
        if path is None or not path.exists():
            raise core.SplatwardError("The latest render is missing: render again.")
        bpy.ops.wm.path_open(filepath=str(path))


def _get_viewport_pivot(context: Context, file_to_world: np.ndarray) -> np.ndarray | None:
    """Return the point [3] that the viewport orbits, in the axes of a file, or None if it looks through a camera."""
    space = areas.find_viewport_space(context)
    return None if areas.get_view_camera(space) else np.array(space.region_3d.view_location) @ file_to_world[:3, :3]


class SPLATWARD_OT_add_turntable(Operator):
    """Add a camera that turns once over the frame range: around an object, or in place inside a room"""

    bl_idname = "splatward.add_turntable"
    bl_label = "Add Turntable"

    frames: props.IntProperty(
        description="Set the scene's frame range to this many frames. With 0, the range stays",
        min=0,
        options=ARGUMENT_OPTIONS,
    )
    use_viewport: props.BoolProperty(
        description="Start at the view of the 3D viewport instead of framing the asset", options=ARGUMENT_OPTIONS
    )

    @classmethod
    def poll(cls, context: Context) -> bool:
        cls.poll_message_set("Select an object that Splatward imported")
        return versions.find_subject(context) is not None

    def run(self, context: Context) -> None:
        subject = versions.find_subject(context)
        assert subject is not None
        asset.exit_edit_mode(subject)
        splats = snapshot.read_subsample(context, subject)
        stride = max(len(subject.data.vertices) // len(splats), 1)
        file_to_world = asset.get_file_to_world(subject)
        start_camera = None
        viewport_pivot = _get_viewport_pivot(context, file_to_world) if self.use_viewport else None
        with _open_viewport_camera(context, use_viewport=self.use_viewport) as camera_uid:
            if camera_object := asset.find_object_by_uid(camera_uid):
                start_camera = cameras.from_camera_object(context, camera_object, file_to_world)
        render = context.scene.render
        size = (round(render.resolution_x * render.pixel_aspect_x), round(render.resolution_y * render.pixel_aspect_y))
        frame_count = self.frames
        is_blocking = self.is_blocking

        def plan() -> tuple[core.Turntable, float]:
            extent = float(np.ptp(np.nanquantile(splats.positions, _EXTENT_QUANTILES, axis=0), axis=0).max())
            if start_camera and viewport_pivot is not None:
                return core.Turntable(start_camera, viewport_pivot, splats.up), extent
            if start_camera:
                return core.Turntable.from_camera(splats, start_camera), extent
            return core.plan_turntable(splats, size, stride=stride), extent

        def add() -> core.Coroutine[None]:
            planned, extent = yield from core.run_in_thread(plan)
            scene = bpy.context.scene
            if frame_count:
                scene.frame_end = scene.frame_start + frame_count - 1
            turntable.add_turntable(bpy.context, planned, file_to_world, extent / _DISPLAY_SIZES_PER_EXTENT)
            if not is_blocking:
                areas.look_through_scene_camera()
                scheduler.push_undo_step(SPLATWARD_OT_add_turntable.bl_label)

        self.run_background_task("Framing the turntable", add())


TASK_TITLES = (SPLATWARD_OT_render_image.bl_label, SPLATWARD_OT_render_animation.bl_label)
CLASSES = (
    SPLATWARD_OT_render_image,
    SPLATWARD_OT_render_animation,
    SPLATWARD_OT_open_render,
    SPLATWARD_OT_add_turntable,
)
