"""The recolour job: a copy of the asset in which the selected part has a new color."""

from splatward_core import RecolorSettings

from ..editing.recolor import recolor_part
from ..editing.state import EditState
from .common.context import JobContext, Summary
from .common.edit_inputs import load_edit_scene, load_required_selection_mask
from .common.outputs import write_asset


def run_recolour_job(settings: RecolorSettings, context: JobContext) -> Summary:
    """Write the asset with the selected part in `settings.colour`, and return the summary."""
    scene = load_edit_scene(settings, context)
    selection_mask = load_required_selection_mask(scene, settings, context)
    state = recolor_part(EditState.from_gaussians(scene.gaussians, selection_mask), settings.colour or ())
    result = state.to_splats(scene.splats, scene.gaussians)
    write_asset(result, scene.gaussians, scene.select_part_camera(), context.output_directory)
    selected_count = int(selection_mask.sum())
    return {"label": "recoloured", "report": [f"Recoloured {selected_count:,} of {len(scene.splats):,} Gaussians."]}
