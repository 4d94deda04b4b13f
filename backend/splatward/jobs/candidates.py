"""The candidates job: independently edited views, from which the user chooses the GT image."""

from splatward_core import CandidatesSettings, embed_camera, serialize_camera, write_bytes

from ..models.editors import SamplingConfig
from ..rendering import render
from .common.context import JobContext, Summary
from .common.edit_inputs import load_edit_scene
from .common.editor_input import check_editor_request, load_job_editor
from .common.image_output import encode_png


def run_candidates_job(settings: CandidatesSettings, context: JobContext) -> Summary:
    """Write `settings.count` edited views with consecutive seeds, and return the summary."""
    check_editor_request(settings, context)
    scene = load_edit_scene(settings, context)
    view_count = settings.count if scene.gt_view is None else 1
    cameras = scene.sample_farthest_cameras(scene.select_gt_view(), view_count)
    editor = load_job_editor(settings, context)
    config = SamplingConfig.from_settings(settings, editor.spec)
    context.progress.start_stage("Making candidates", settings.count)
    records = []
    for index in range(settings.count):
        seed = settings.seed + index
        camera = cameras[index % len(cameras)]
        view_index = scene.cameras.index(camera)
        original = render(scene.gaussians, camera.with_resolution(settings.resolution))[0]
        image = editor.edit_image(original, settings.prompt, seed, config, on_step=context.progress.check_cancelled)
        file_name = f"view_{view_index:02}_seed_{seed}.png"
        file_camera = camera.with_translation(scene.splats.origin)
        write_bytes(context.output_directory / file_name, embed_camera(encode_png(image), file_camera))
        records.append({"file": file_name, "view": view_index, "seed": seed, "camera": serialize_camera(file_camera)})
        context.progress.advance()
        context.progress.announce_duration()
        context.progress.update_preview(image.detach)
    hint = "Give the one that you like to `edit` as its --gt-image, with the number in its name as --gt-view."
    return {"candidates": records, "report": [hint]}
