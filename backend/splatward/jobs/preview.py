"""The preview job: the look of each strength, from a short protection of the most detailed window of one view."""

from torch import Tensor

from splatward_core import PreviewSettings, ProtectSettings, write_bytes
from splatward_core.settings.protect import FULL_RESOLUTION
from splatward_core.settings.protection_presets import STRENGTH_PRESETS
from splatward_core.settings.registry import PREVIEW_FILE_NAME, PREVIEW_WINDOW_FILE_NAMES

from ..engine.loop import TrainingLoop
from ..evaluation.reference_views import ReferenceViews
from ..evaluation.windows import find_filled_window
from ..protection.registry import create_context, create_method
from ..rendering import Gaussians, select_render_device
from .common.context import JobContext, Summary
from .common.image_output import create_labeled_row, encode_png
from .common.inputs import load_rig, load_scene
from .common.original import check_asset_is_visible
from .common.window_training import WINDOW_SIZE, restrict_to_window

_MAGNIFICATION = 2
_REPORT = (
    f"This is a {WINDOW_SIZE} px window of a {FULL_RESOLUTION} px view, magnified {_MAGNIFICATION} times. A whole"
    " protection has another random pattern, and spreads the same mean change over the whole asset."
)


def _magnify_image(image: Tensor) -> Tensor:
    """Repeat each pixel of `image` [H, W, 3], since interpolation would hide the grain."""
    return image.repeat_interleave(_MAGNIFICATION, dim=0).repeat_interleave(_MAGNIFICATION, dim=1)


def run_preview_job(settings: PreviewSettings, context: JobContext) -> Summary:
    """Write the window of the original and of each strength, separately and in one row, and return the summary."""
    splats = load_scene(context.inputs["scene"], context.progress)
    rig = load_rig(splats, settings.rig, context)
    gaussians = Gaussians.from_splats(splats, select_render_device())
    views = ReferenceViews(gaussians, [camera.with_resolution(FULL_RESOLUTION) for camera in rig.held_out])
    check_asset_is_visible(views, context.inputs)
    view_index = next(index for index, alpha in enumerate(views.alphas) if alpha.any())
    camera = views.cameras[view_index]
    window = find_filled_window(views.images[view_index], views.alphas[view_index], WINDOW_SIZE)
    window_view = ReferenceViews(gaussians, [window.crop_camera(camera)])

    images = {"original": window_view.images[0]}
    loop = TrainingLoop(context.progress)
    context.progress.start_stage("Loading the models, which are fetched on first use")
    for strength in STRENGTH_PRESETS:
        protect_settings = ProtectSettings(**settings.to_dict(), strength=strength, resolution=FULL_RESOLUTION)
        protection_context = create_context(gaussians, splats, rig, protect_settings)
        method = create_method(restrict_to_window(protection_context, camera, window), protect_settings)
        loop.run_stage(f"Previewing {strength}", method.phases)
        images[strength] = window_view.render_images(method.finalize().apply_to(gaussians))[0]

    magnified_images = [_magnify_image(image) for image in images.values()]
    for name, image in zip(images, magnified_images, strict=True):
        write_bytes(context.output_directory / PREVIEW_WINDOW_FILE_NAMES[name], encode_png(image))
    row = create_labeled_row(magnified_images, list(images))
    write_bytes(context.output_directory / PREVIEW_FILE_NAME, encode_png(row))
    psnrs = {strength: window_view.compute_asset_psnr([images[strength]]) for strength in STRENGTH_PRESETS}
    psnr_text = ", ".join(f"{strength} {psnr:.0f} dB" for strength, psnr in psnrs.items())
    return {"asset_psnr": psnrs, "report": [f"PSNR in the window: {psnr_text}.", _REPORT]}
