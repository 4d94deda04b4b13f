"""The render job: one PNG for each camera and a file with the cameras, or one video."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from splatward_core import Camera, RenderSettings, Splats, SplatwardError, embed_camera, write_bytes, write_cameras
from splatward_core.formats.cameras.view_files import VIEWS_FILE_NAME
from splatward_core.formats.images import quantize_image, unpremultiply_alpha
from splatward_core.scene.camera_rig import ASSET_NOT_VISIBLE_MESSAGE
from splatward_core.scene.turntable import Turntable, plan_turntable
from splatward_core.settings.registry import VIDEO_FILE_NAME
from splatward_core.settings.render import TURNTABLE_RESOLUTION

from .. import rendering
from ..engine.progress import ProgressReporter
from .common.context import JobContext, Summary
from .common.image_output import encode_png
from .common.inputs import load_cameras, load_scene

_MIN_INDEX_DIGIT_COUNT = 4
_MAX_NAME_LENGTH = 48


def _create_file_name(index: int, camera_count: int, camera_name: str) -> str:
    """Return a name that sorts in camera order, and that has no path separator even if `camera_name` does."""
    stem = re.sub(r"\.(png|jpe?g)$", "", camera_name, flags=re.IGNORECASE)
    safe_stem = re.sub(r"[^\w-]+", "_", stem)[:_MAX_NAME_LENGTH].strip("_")
    digit_count = max(_MIN_INDEX_DIGIT_COUNT, len(str(camera_count)))
    return f"{index:0{digit_count}}_{safe_stem}.png"


def _select_cameras(splats: Splats, settings: RenderSettings, context: JobContext) -> list[Camera]:
    if settings.turntable is None:
        return load_cameras(splats, settings.rig, context)
    if "cameras" in context.inputs:
        turntable = Turntable.from_camera(splats, load_cameras(splats, settings.rig, context)[0])
    else:
        turntable = plan_turntable(splats, (TURNTABLE_RESOLUTION, TURNTABLE_RESOLUTION), settings.rig)
    return turntable.create_loop(settings.turntable)


def _render_images(
    splats: Splats, cameras: Sequence[Camera], settings: RenderSettings, progress: ProgressReporter
) -> Iterator[np.ndarray]:
    """Yield each camera's uint8 image: [H, W, 4] with straight alpha if `settings.transparent`, or else [H, W, 3]."""
    gaussians = rendering.Gaussians.from_splats(splats, rendering.select_render_device())
    progress.start_stage("Rendering", len(cameras))
    empty_view_count = 0
    for camera in cameras:
        if settings.transparent:
            image, alpha = rendering.render(gaussians, camera)
            pixels = unpremultiply_alpha(torch.cat([image, alpha], dim=2).cpu().numpy())
        else:
            image, alpha = rendering.render(gaussians, camera, settings.background)
            pixels = image.cpu().numpy()
        if not alpha.any():
            empty_view_count += 1
        yield quantize_image(pixels)
        progress.advance()
    if empty_view_count == len(cameras):
        raise SplatwardError(ASSET_NOT_VISIBLE_MESSAGE)
    if empty_view_count:
        progress.add_notice(f"{empty_view_count} of the {len(cameras)} cameras do not see the asset.")


def _write_video(splats: Splats, cameras: Sequence[Camera], settings: RenderSettings, context: JobContext) -> None:
    from .common.video_output import open_video  # FFmpeg is loaded only for a video.

    first = cameras[0]
    for camera in cameras:
        if (camera.width, camera.height) != (first.width, first.height):
            raise SplatwardError(
                f"A video has one size, but camera {first.name} is {first.width}×{first.height} and {camera.name} is"
                f" {camera.width}×{camera.height}: give cameras of one size, or write images in a directory."
            )
    width = first.width + first.width % 2  # Chroma subsampling needs even sides.
    height = first.height + first.height % 2
    even_cameras = [camera.with_crop(0, 0, width, height) for camera in cameras]
    with open_video(context.output_directory / VIDEO_FILE_NAME, width, height, settings.frame_rate) as write_frame:
        for pixels in _render_images(splats, even_cameras, settings, context.progress):
            write_frame(pixels)


@torch.no_grad()
def run_render_job(settings: RenderSettings, context: JobContext) -> Summary:
    """Write the image of each camera, or a video of them, and return an empty summary."""
    splats = load_scene(context.inputs["scene"], context.progress)
    cameras = _select_cameras(splats, settings, context)
    resized_cameras = [
        camera.with_resolution(settings.resolution) if settings.resolution else camera for camera in cameras
    ]
    if settings.video:
        _write_video(splats, resized_cameras, settings, context)
        return {}
    for index, pixels in enumerate(_render_images(splats, resized_cameras, settings, context.progress)):
        camera = resized_cameras[index]
        png = embed_camera(encode_png(Image.fromarray(pixels)), camera.with_translation(splats.origin))
        write_bytes(context.output_directory / _create_file_name(index, len(cameras), camera.name), png)
    file_cameras = [camera.with_translation(splats.origin) for camera in cameras]
    write_cameras(file_cameras, context.output_directory / VIEWS_FILE_NAME)
    return {}
