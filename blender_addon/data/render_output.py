"""Writes renders where the scene's output settings say, in their format. A file that is in the way is backed up."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import bpy
import numpy as np
from bpy.types import Scene

from .. import core
from . import render_scene

_MULTILAYER_FORMAT = "OPEN_EXR_MULTILAYER"
_WRITES_UNTAGGED_BT601 = bpy.app.version < (4, 4)
_PROBE_FRAME = 1
_PROBE_FRAME_DIGITS = "0001"


def is_transparent(scene: Scene) -> bool:
    """Return whether the scene's images get an alpha channel instead of a background."""
    render = scene.render
    return render.film_transparent and (render.is_movie_format or render.image_settings.color_mode == "RGBA")


def _select_image_format(scene_copy: Scene) -> None:
    """Replace a format that can't hold one flat image."""
    image_settings = scene_copy.render.image_settings
    if scene_copy.render.is_movie_format:
        render_scene.set_file_format(image_settings, "PNG")
        image_settings.color_mode = "RGBA"
        image_settings.color_depth = "8"
    elif image_settings.file_format == _MULTILAYER_FORMAT:
        render_scene.set_file_format(image_settings, "OPEN_EXR")


def _select_mp4_format(scene_copy: Scene) -> None:
    if not bpy.app.build_options.codec_ffmpeg:
        raise core.SplatwardError("This build of Blender has no FFmpeg: render an animation as images instead.")
    render = scene_copy.render
    render_scene.set_file_format(render.image_settings, "FFMPEG")
    render.ffmpeg.format = "MPEG4"
    render.ffmpeg.codec = "H264"
    render.ffmpeg.constant_rate_factor = "PERC_LOSSLESS"
    render.ffmpeg.use_lossless_output = False  # Browsers don't decode that profile.
    render.ffmpeg.audio_codec = "NONE"
    render.image_settings.color_mode = "RGB"
    render.image_settings.color_depth = "8"
    render.use_file_extension = True


def _get_frame_path(scene: Scene, frame: int) -> Path:
    output_path = scene.render.filepath
    if not output_path:
        raise core.SplatwardError("Output is empty: choose a directory in the Render panel.")
    if output_path.startswith("//") and not bpy.data.filepath:
        raise core.SplatwardError(f"Output is {output_path}, which is relative to the .blend file: save that first.")
    path = Path(scene.render.frame_path(frame=frame)).absolute()
    core.check_path(path)
    return path


def get_frame_paths(scene: Scene, frames: Sequence[int]) -> list[Path]:
    """Return the path that Blender gives the image of each of `frames`."""
    with render_scene.open_scene_copy(scene) as scene_copy:
        _select_image_format(scene_copy)
        return [_get_frame_path(scene_copy, frame) for frame in frames]


def get_still_path(scene: Scene) -> Path:
    """Return the path of a still. It has the frame's number only if the output path has no file name, or has a #."""
    output_name = bpy.path.basename(scene.render.filepath)
    path, probe_path = get_frame_paths(scene, [scene.frame_current, _PROBE_FRAME])
    if not output_name or "#" in output_name:
        return path
    stem, _, extension = probe_path.name.rpartition(_PROBE_FRAME_DIGITS)
    return path.with_name(stem if stem.lower().endswith(extension) else stem + extension)


def get_video_path(scene: Scene, *, as_mp4: bool) -> Path:
    """Return the path that Blender gives the scene's video, in its own format or else as an MP4."""
    with render_scene.open_scene_copy(scene) as scene_copy:
        if as_mp4:
            _select_mp4_format(scene_copy)
        return _get_frame_path(scene_copy, scene.frame_start)


def check_writable(path: Path) -> None:
    """Raise unless a file can be created at `path`, so that a long render does not fail at its end."""
    if path.is_dir():
        raise core.SplatwardError(f"{path} is a directory: change Output in the Render panel.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise core.create_write_error(path, error) from error


def write_png(pixels: np.ndarray, path: Path) -> None:
    """Write float sRGB `pixels` [H, W, 3 or 4], bottom row first, as an 8-bit PNG. Any thread may call this."""
    core.write_bytes(path, core.images.encode_png(core.images.quantize_image(pixels[::-1])))


def _to_linear_premultiplied(pixels: np.ndarray) -> np.ndarray:
    rgba = np.ones((*pixels.shape[:2], 4), np.float32)
    rgba[..., : pixels.shape[2]] = pixels.clip(0, 1)
    rgba[..., :3] = core.srgb_to_linear(rgba[..., :3]) * rgba[..., 3:]
    return rgba


def write_image(pixels: np.ndarray, path: Path) -> core.Coroutine[None]:
    """Write float sRGB `pixels` [H, W, 3 or 4], with straight alpha and the bottom row first, in the scene's format."""
    render = bpy.context.scene.render
    settings = render.image_settings
    is_plain_png = settings.file_format == "PNG" and settings.color_depth == "8" and settings.color_mode != "BW"
    if is_plain_png or render.is_movie_format:  # Blender's own encoders run only on the main thread.
        yield from core.run_in_thread(lambda: write_png(pixels, path))
        return
    rgba = yield from core.run_in_thread(lambda: _to_linear_premultiplied(pixels))
    image = bpy.data.images.new(path.name, rgba.shape[1], rgba.shape[0], alpha=True, float_buffer=True)
    try:
        image.pixels.foreach_set(rgba.ravel())
        with render_scene.open_scene_copy(bpy.context.scene) as scene_copy:
            _select_image_format(scene_copy)
            render_scene.reset_color_management(scene_copy)
            image.save_render(str(path), scene=scene_copy)
    except RuntimeError as error:
        raise core.SplatwardError(f"Blender could not write the image: {str(error).strip()}") from error
    finally:
        bpy.data.images.remove(image)


def encode_video(
    frame_paths: Sequence[Path], size: tuple[int, int], *, as_mp4: bool, blocking: bool
) -> core.Coroutine[Path]:
    """Encode the PNG files `frame_paths` of `size`, which share a directory, and return the video's path in it."""
    with render_scene.open_scene_copy(bpy.context.scene) as scene_copy:
        if as_mp4:
            _select_mp4_format(scene_copy)
        render_scene.reset_color_management(scene_copy)
        scene_copy.animation_data_clear()
        scene_copy.frame_start = 1
        scene_copy.frame_end = len(frame_paths)
        scene_copy.frame_step = 1
        render = scene_copy.render
        render.resolution_x, render.resolution_y = size
        render.resolution_percentage = 100
        render.use_sequencer = True
        render.ffmpeg.use_autosplit = False
        render.filepath = str(frame_paths[0].with_name("video"))
        video_path = Path(render.frame_path(frame=1))

        editor = scene_copy.sequence_editor_create()
        strips = editor.strips if hasattr(editor, "strips") else editor.sequences  # renamed in Blender 4.4
        strip = strips.new_image("Frames", str(frame_paths[0]), channel=1, frame_start=1)
        for path in frame_paths[1:]:
            strip.elements.append(path.name)
        completed_renders = []

        def record_completion(*_: object) -> None:
            completed_renders.append(True)

        bpy.app.handlers.render_complete.append(record_completion)
        try:
            yield from render_scene.run_blender_render(scene_copy, blocking=blocking, animation=True)
        finally:
            if record_completion in bpy.app.handlers.render_complete:  # Opening a file clears the list.
                bpy.app.handlers.render_complete.remove(record_completion)
    if not completed_renders or not video_path.is_file():
        raise core.SplatwardError("Blender did not finish the video: it was cancelled, or the Info editor says why.")
    if _WRITES_UNTAGGED_BT601 and video_path.suffix in (".mp4", ".mov"):
        core.tag_as_bt601(video_path)
    return video_path


def move_to_output(source: Path, target: Path) -> bool:
    """Move the finished file `source` to `target`, and return whether a file there had to be backed up first."""
    is_replacing = target.is_file()
    if is_replacing:
        core.backups.back_up_file(target)
    core.backups.move_file(source, target)
    return is_replacing
