"""The delete job: a copy of the asset without the selected part, and optionally with its holes filled."""

from splatward_core import DeleteSettings, SplatwardError

from ..editing.fill import MAX_RIM_COUNT, FillResult, fill_holes
from .common.context import JobContext, Summary
from .common.edit_inputs import load_edit_scene, load_required_selection_mask, to_file_row_mask
from .common.outputs import write_asset


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _describe_fill(fill: FillResult) -> list[str]:
    """Return the report's sentences on what was filled, and what was not."""
    if fill.filled_count:
        holes = _format_count(fill.filled_count, "hole")
        report = [f"Filled {holes} with {_format_count(len(fill.clones.gaussians), 'new Gaussian')}."]
    else:
        report = ["Nothing was filled: no hole with a surface around it was found."]
    if fill.residue_count:
        residue = _format_count(fill.residue_count, "unselected Gaussian")
        report.append(f"Covered {residue} that would show in the fill. If a trace remains, enlarge the selection.")
    if fill.filled_count and fill.closed_count:
        contacts = _format_count(fill.closed_count, "other contact")
        report.append(f"Added nothing at {contacts} with the asset, where no hole with a surface around it was found.")
    if fill.skipped_count:
        skipped = _format_count(fill.skipped_count, "smaller contact")
        report.append(
            f"Examined only the {MAX_RIM_COUNT} largest contacts with the asset, and left {skipped} unfilled: delete"
            " fewer parts at a time."
        )
    return report


def run_delete_job(settings: DeleteSettings, context: JobContext) -> Summary:
    """Write the asset without the selected part, and return the summary."""
    scene = load_edit_scene(settings, context)
    selection_mask = load_required_selection_mask(scene, settings, context)
    if selection_mask.all():
        raise SplatwardError("The mask holds the whole asset, so nothing would be left: choose a part of it.")
    result = scene.splats.take(~to_file_row_mask(scene, selection_mask))
    deleted_count = int(selection_mask.sum())
    report = [f"Deleted {deleted_count:,} of {len(scene.splats):,} Gaussians."]
    if settings.fill:
        fill = fill_holes(scene.gaussians, selection_mask.cpu().numpy(), scene.cameras, context.progress)
        if fill.filled_count:
            parent_rows = scene.splats.valid_mask.nonzero()[0][fill.clones.parent_ids]
            result = result.concatenate(fill.clones.gaussians.to_splats(scene.splats.take(parent_rows)))
        report += _describe_fill(fill)
    write_asset(result, scene.gaussians, scene.cameras[scene.select_gt_view()], context.output_directory)
    return {"label": "trimmed", "report": report}
