"""The cameras job: the numbered views that the other jobs use, and what they miss."""

import numpy as np

from splatward_core import ProtectSettings, write_cameras, write_mask
from splatward_core.settings.common import SceneSettings
from splatward_core.settings.registry import CAMERAS_FILE_NAME, UNCOVERED_FILE_NAME

from ..planning.coverage import compute_uncovered_mask, format_coverage
from ..planning.proxy import SceneProxy
from ..planning.visibility import compute_views
from .common.context import JobContext, Summary
from .common.inputs import load_camera_plan, load_cameras, load_rig, load_scene


def run_cameras_job(settings: SceneSettings, context: JobContext) -> Summary:
    """Write the cameras and the mask of the uncovered Gaussians, and return the summary."""
    splats = load_scene(context.inputs["scene"], context.progress)
    plan = load_camera_plan(splats, context)
    rig = load_rig(splats, settings.rig, context, plan)
    assert rig.coverage is not None
    cameras = load_cameras(splats, settings.rig, context) if "cameras" in context.inputs else rig.training
    file_cameras = [camera.with_translation(np.array(splats.origin)) for camera in cameras]
    write_cameras(file_cameras, context.output_directory / CAMERAS_FILE_NAME)

    context.progress.start_stage("Finding what the cameras miss")
    proxy = SceneProxy.from_splats(splats)
    # The reference views are a sample. With the automatic views, they show nearly every surface.
    reference_views = compute_views(proxy, [*plan.reference, *plan.rig.training])
    uncovered_mask = compute_uncovered_mask(splats, proxy, compute_views(proxy, rig.training), reference_views)
    write_mask(uncovered_mask, context.output_directory / UNCOVERED_FILE_NAME)

    step_count = ProtectSettings().compute_step_count(rig)
    camera_text = "1 camera reaches" if len(cameras) == 1 else f"{len(cameras)} cameras reach"
    report = [
        f"Coverage: {camera_text} {format_coverage(rig.coverage)} of what independently planned views show.",
        f"A default protection takes {step_count} steps.",
    ]
    return {"coverage": rig.coverage, "camera_count": len(cameras), "step_count": step_count, "report": report}
