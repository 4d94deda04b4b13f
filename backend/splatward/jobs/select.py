"""The select job: a mask file that other jobs can reuse."""

from PIL import Image
from torch import Tensor

from splatward_core import Camera, SelectionSettings, write_bytes, write_mask
from splatward_core.settings.edit import VIEW_SIZE
from splatward_core.settings.registry import COMPARISON_FILE_NAME, MASK_FILE_NAME

from ..editing.selection_views import SelectionViews
from ..ops.image import resize_image
from .common.context import JobContext, Summary
from .common.edit_inputs import load_edit_scene, load_required_selection_mask, open_selection_views, to_file_row_mask
from .common.image_output import create_comparison_image, encode_png

_HIGHLIGHT_COLOR = (1.0, 0.1, 0.8)
_HIGHLIGHT_OPACITY = 0.7


def _create_highlight_image(views: SelectionViews, camera: Camera, selection_mask: Tensor) -> Image.Image:
    """Return the comparison of a view without and with a tint on the selection. After a click, nothing is rendered."""
    image = views.load_image(camera)
    coverage = views.load_voting_view(camera).render_labels(selection_mask[:, None])
    opacity = _HIGHLIGHT_OPACITY * resize_image(coverage, camera.height, camera.width)
    return create_comparison_image(image, image.lerp(image.new_tensor(_HIGHLIGHT_COLOR), opacity))


def run_select_job(settings: SelectionSettings, context: JobContext) -> Summary:
    """Write the selection mask and an image that highlights it, and return the summary."""
    scene = load_edit_scene(settings, context)
    selection_mask = load_required_selection_mask(scene, settings, context)
    write_mask(to_file_row_mask(scene, selection_mask), context.output_directory / MASK_FILE_NAME)
    camera = scene.select_part_camera().with_resolution(VIEW_SIZE)
    image = _create_highlight_image(open_selection_views(scene, context), camera, selection_mask)
    write_bytes(context.output_directory / COMPARISON_FILE_NAME, encode_png(image))
    selected_count = int(selection_mask.sum())
    return {"selected": selected_count, "report": [f"Selected {selected_count:,} of {len(scene.splats):,} Gaussians."]}
