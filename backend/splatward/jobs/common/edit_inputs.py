"""The inputs that the editing jobs share: the scene with its views, and the selection mask."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatward_core import SelectionSettings, SettingsError, SplatwardError, read_mask
from splatward_core.settings.edit import ViewSettings

from ...editing import selection
from ...editing.part_tracking import PartPrompts, PartTrackingPhase
from ...editing.selection_views import SelectionViews
from ...editing.view_selection import EditScene
from ...engine.loop import TrainingLoop
from ...engine.progress import ProgressReporter
from ...models.owl_vit import load_detector
from ...models.sam.sam2 import load_any_segmenter
from ...planning.cache import has_plan
from ...rendering import Gaussians, select_render_device
from .context import JobContext
from .image_input import read_image
from .inputs import load_cameras, load_scene


def load_edit_scene(settings: ViewSettings, context: JobContext, *, needs_rig: bool = True) -> EditScene:
    """Read the asset and its cameras, and validate `settings.gt_view`.

    Without `needs_rig`, the scene has no cameras if they would have to be planned first.
    """
    splats = load_scene(context.inputs["scene"], context.progress)
    is_planned = settings.rig == "auto" and "cameras" not in context.inputs
    skips_rig = not needs_rig and is_planned and not has_plan(splats, context.plan_directory)
    cameras = [] if skips_rig else load_cameras(splats, settings.rig, context)
    gaussians = Gaussians.from_splats(splats, select_render_device(needs_float64=True))
    gt_view = next(iter(settings.gt_views), None)
    scene = EditScene(splats, gaussians, cameras, settings.rig, gt_view, context.plan_directory)
    if gt_view is not None:
        scene.check_view(gt_view)
    return scene


def open_selection_views(scene: EditScene, context: JobContext) -> SelectionViews:
    """Return the scene's cached views. Each of a server's clients has its own plan directory, and so its own cache."""
    return SelectionViews(scene.gaussians, owner=context.plan_directory)


def _select_parts(
    scene: EditScene,
    views: SelectionViews,
    prompts: PartPrompts,
    mask: Tensor,
    settings: SelectionSettings,
    progress: ProgressReporter,
) -> Tensor:
    selection.check_clicks_hit_asset(views, prompts)
    progress.start_stage("Loading SAM, which is fetched on first use")
    segmenter = load_any_segmenter(settings.sam)
    phase = PartTrackingPhase(views, segmenter, settings.sam, prompts, mask, scene.splats.up, track=settings.track)
    title = "Following the part around the asset" if settings.track else "Outlining the part"
    TrainingLoop(progress).run_stage(title, [phase])
    return phase.selection_mask


def _restrict_with_sam(scene: EditScene, mask: Tensor, settings: SelectionSettings, context: JobContext) -> Tensor:
    """Return what the words, the clicks and the rectangle in `settings` keep of `mask` [N]."""
    progress = context.progress
    views = open_selection_views(scene, context)
    words = settings.words.strip()
    if words and (settings.click or settings.rectangle):
        raise SettingsError("Select the part with `words`, or with `click` or `rectangle`, but not both.")
    has_pointer = settings.click or settings.subtract_click or settings.rectangle
    pointer_prompts = selection.create_pointer_prompts(scene, settings) if has_pointer else None
    if words:
        progress.start_stage("Loading the detector, which is fetched on first use")
        search = selection.TextSearchPhase(scene, views, load_detector(settings.detector), settings)
        TrainingLoop(progress).run_stage("Looking for the words", [search])
        scene.detection_camera = search.result.camera
        mask = _select_parts(scene, views, search.result, mask, settings, progress)
    if pointer_prompts:
        mask = _select_parts(scene, views, pointer_prompts, mask, settings, progress)
    return mask


def _read_mask_file(scene: EditScene, path: Path) -> Tensor:
    if path.suffix.lower() == ".npy":
        return torch.from_numpy(read_mask(path, len(scene.splats))[scene.splats.valid_mask])
    camera = scene.get_required_gt_camera("A mask image")
    return selection.select_from_mask_image(scene.gaussians, camera, read_image(path))


@torch.no_grad()
def load_selection_mask(scene: EditScene, settings: SelectionSettings, context: JobContext) -> Tensor | None:
    """Return the intersection [N] of every selection that the user gave, or None if there is none."""
    masks = []
    if "mask" in context.inputs:
        masks.append(_read_mask_file(scene, context.inputs["mask"]))
    if settings.box:
        masks.append(selection.select_in_box(scene, settings.box))
    if not masks and not settings.uses_sam:
        return None
    selection_mask = torch.stack(masks).all(0) if masks else torch.ones(len(scene.gaussians), dtype=torch.bool)
    if settings.uses_sam and selection_mask.any():
        selection_mask = _restrict_with_sam(scene, selection_mask, settings, context)
    if not selection_mask.any():
        raise SplatwardError("The mask is empty: it holds no Gaussian of the asset, so choose the part again.")
    return selection_mask


def load_required_selection_mask(scene: EditScene, settings: SelectionSettings, context: JobContext) -> Tensor:
    """Return the result of `load_selection_mask`, or raise a SplatwardError if the user gave no selection."""
    selection_mask = load_selection_mask(scene, settings, context)
    if selection_mask is None:
        raise SplatwardError("No part is chosen: give a mask, a box, a click, a rectangle or words.")
    return selection_mask


def to_file_row_mask(scene: EditScene, selection_mask: Tensor) -> np.ndarray:
    """Expand `selection_mask` from the valid Gaussians to all rows of the file."""
    row_mask = np.zeros(len(scene.splats), bool)
    row_mask[scene.splats.valid_mask] = selection_mask.cpu().numpy()
    return row_mask
