"""The multi-view consistency of each editing method, with the tiny editor of tests/helpers/tiny_editor.py.

That editor's task has a known answer on every surface, so surfaces that are hidden from the GT view can be measured
too. A view's edit is back-projected to each Gaussian as its mean change of color. All errors are RMS, in 8-bit levels.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from diffusers import StableDiffusionInstructPix2PixPipeline
from tests.helpers import tiny_editor
from torch import Tensor

from splatward.editing.c3editor import EditViews, open_fine_tuner
from splatward.editing.dge import DgePhase, MultiViewSampler
from splatward.editing.pipeline import apply_edit_mask, create_anchor_phase, create_fitting_targets
from splatward.editing.reference import align_gt_output, edit_with_reference
from splatward.editing.state import EditState
from splatward.engine.loop import TrainingLoop
from splatward.engine.phase import Phase, run_phases
from splatward.models.editors import SamplingConfig
from splatward.models.editors.instruct_pix2pix import InstructPix2PixEditor
from splatward.models.vgg import Vgg, load_vgg
from splatward.ops.image import to_pil_image
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward_core import Camera, EditSettings, Splats, create_automatic_rig, read_splats
from splatward_core.settings.edit import DGE_DENOISING_STEPS

from .tables import print_header, print_row

# These are the best of 3e-3, 1e-2 and 3e-2 on the demo scene. At the paper's 1e-4, so small a network hardly changes.
LEARNING_RATES = {"paper": 1e-2, "anchored": 1e-2}
METHOD_SETTINGS = {
    "independent": {"method": "independent"},
    "one LoRA": {"method": "paper", "separate_loras": False},
    "random order": {"method": "paper", "view_order": "random"},
    "the paper": {"method": "paper"},
    "anchored": {"method": "anchored"},
    # Each run ends one step after the last round of editing, whose images are measured.
    "DGE, first round": {"method": "dge", "denoising_steps": DGE_DENOISING_STEPS, "update_steps": 1},
    "DGE": {"method": "dge", "denoising_steps": DGE_DENOISING_STEPS, "update_steps": 1001},
    "reference": {"method": "reference"},
}
ORACLE_ITERATION_COUNT = 50
MIN_VISIBLE_WEIGHT = 0.25  # of a Gaussian in the GT view, relative to the view in which it has the most weight


class ConsistencyMetrics(NamedTuple):
    """Errors on the surfaces that are visible in the GT view, and on those that are hidden from it."""

    visible_disagreement: float  # between the views
    hidden_disagreement: float
    visible_error: float  # from the reference edit
    hidden_error: float


# The views [H, W, 3] of each of a method's rows, by the suffix of the row's label. The row without a suffix has the
# images that the Gaussians are fitted to, or the result's renders if the method has no such fit.
RowImages = dict[str, list[Tensor]]
EDITOR_ROW = ", the editor's images alone"


class Trial(NamedTuple):
    """One palette and one GT view, which are drawn from `settings.seed`."""

    editor: InstructPix2PixEditor
    vgg: Vgg
    splats: Splats
    state: EditState
    views: EditViews
    settings: EditSettings


class ConsistencyEvaluator:
    """Compares edits of `views` with each other and with `reference_edits`, on the Gaussians."""

    def __init__(self, gaussians: Gaussians, views: EditViews, reference_edits: Sequence[Tensor]) -> None:
        self._originals = views.originals
        self._blend_weights = [compute_blend_weights(gaussians, camera) for camera in views.cameras]
        self._weight_sums = torch.zeros(len(views.cameras), len(gaussians))  # [V, N]
        for index, view in enumerate(self._blend_weights):
            self._weight_sums[index, view.gaussian_ids] = view.weight_sums[:, 0]
        self._visible_mask = self._weight_sums[views.gt_view] > MIN_VISIBLE_WEIGHT * self._weight_sums.amax(0)
        self._reference_changes = self._backproject_changes(reference_edits)

    def _backproject_changes(self, edited_images: Sequence[Tensor]) -> Tensor:
        """Return each view's mean change of color [V, N, 3] for each Gaussian."""
        changes = torch.zeros(*self._weight_sums.shape, 3)
        for index, (view, image) in enumerate(zip(self._blend_weights, edited_images, strict=True)):
            changes[index, view.gaussian_ids] = view.compute_weighted_mean(image - self._originals[index])
        return changes

    def _compute_rms(self, differences: Tensor, gaussian_mask: Tensor) -> float:
        """Return the weighted RMS of `differences` [V, N, 3] over `gaussian_mask` [N], in 8-bit levels."""
        weighted_squares = differences.square().mean(2) * self._weight_sums
        mean_square = weighted_squares[:, gaussian_mask].sum() / self._weight_sums[:, gaussian_mask].sum()
        return 255 * float(mean_square.sqrt())

    def measure_consistency(self, edited_images: Sequence[Tensor]) -> ConsistencyMetrics:
        # Subtracting the reference makes a perfect edit score zero, regardless of parallax.
        errors = self._backproject_changes(edited_images) - self._reference_changes
        total_weights = self._weight_sums.sum(0).clamp_min(1e-12)[:, None]
        mean_errors = (errors * self._weight_sums[..., None]).sum(0) / total_weights
        disagreements = errors - mean_errors
        return ConsistencyMetrics(
            visible_disagreement=self._compute_rms(disagreements, self._visible_mask),
            hidden_disagreement=self._compute_rms(disagreements, ~self._visible_mask),
            visible_error=self._compute_rms(errors, self._visible_mask),
            hidden_error=self._compute_rms(errors, ~self._visible_mask),
        )


class SilentLoop(TrainingLoop):
    """Runs phases without progress reports or checkpoints."""

    def __init__(self) -> None:
        pass

    def run_stage(self, title: str, phases: Sequence[Phase], **_: object) -> None:
        run_phases(phases)

    def check_cancelled(self) -> None:
        pass


@torch.no_grad()
def render_views(gaussians: Gaussians, cameras: Sequence[Camera]) -> list[Tensor]:
    return [render(gaussians, camera)[0].clamp(0, 1) for camera in cameras]


def run_fine_tuning(trial: Trial) -> RowImages:
    editor, vgg, _, state, views, settings = trial
    propagator = None
    if settings.method == "anchored":
        anchor_phase = create_anchor_phase(state, views)
        run_phases([anchor_phase])
        propagator = anchor_phase.propagator
    with open_fine_tuner(editor, vgg, views, settings, propagator) as tuner:
        run_phases(tuner.create_phases())
    editor_rows = {EDITOR_ROW: tuner.edited_images} if propagator else {}
    return editor_rows | {"": create_fitting_targets(state, views, tuner.edited_images, propagator)}


def run_dge(trial: Trial) -> RowImages:
    """Run DGE up to its last round of editing. It does not see the GT image."""
    editor, vgg, splats, state, views, settings = trial

    def create_target(index: int, image: Tensor) -> Tensor:
        return apply_edit_mask(state, views.cameras[index], views.originals[index], image).clamp(0, 1)

    config = SamplingConfig.from_settings(settings, editor.spec)
    sampler = MultiViewSampler(editor, views.cameras, views.originals, splats.up, settings.prompt, config)
    run_phases([DgePhase(sampler, state, views.cameras, create_target, vgg, settings)])
    return {"": [create_target(index, image) for index, image in enumerate(sampler.edited_images)]}


def run_reference(trial: Trial) -> RowImages:
    editor, _, splats, state, views, settings = trial
    gt = align_gt_output(views.gt_image, state.gaussians, views.cameras[views.gt_view])
    cameras = [camera for index, camera in enumerate(views.cameras) if index != views.gt_view]
    field_only = edit_with_reference(editor, splats, state, [gt], [], settings, SilentLoop())
    editing = edit_with_reference(editor, splats, state, [gt], cameras, settings, SilentLoop())
    print(f"Seed {settings.seed}. {editing.describe_outcome()}", file=sys.stderr)
    return {
        ", the field alone": render_views(field_only.state.gaussians, views.cameras),
        "": render_views(editing.state.gaussians, views.cameras),
    }


@torch.no_grad()
def fit_oracle(trial: Trial, reference_edits: Sequence[Tensor]) -> list[Tensor]:
    """Return the renders of the base colors that fit every view's true edit best. They show each metric's floor."""
    gaussians = trial.state.gaussians
    views = [compute_blend_weights(gaussians, camera) for camera in trial.views.cameras]
    offsets = torch.zeros_like(gaussians.base_colors)
    weight_sums = torch.full_like(offsets, 1e-12)
    for view in views:
        weight_sums[view.gaussian_ids] += view.weight_sums
    for _ in range(ORACLE_ITERATION_COUNT):
        residual_sums = torch.zeros_like(offsets)
        for view, target in zip(views, reference_edits, strict=True):
            residual_sums[view.gaussian_ids] += view.backproject(target - view.render_image(offsets[view.gaussian_ids]))
        offsets += residual_sums / weight_sums
    return render_views(gaussians.with_color_offsets(offsets), trial.views.cameras)


def run_trial(
    editor: InstructPix2PixEditor, vgg: Vgg, splats: Splats, cameras: list[Camera], settings: EditSettings
) -> dict[str, tuple[ConsistencyMetrics, Tensor]]:
    """Return each row's metrics, and its strip [H, (V + 1) × W, 3] of the GT image and the views."""
    torch.manual_seed(settings.seed)
    palette = tiny_editor.sample_palette()
    gt_view = int(torch.randint(len(cameras), ()))
    gaussians = Gaussians.from_splats(splats)
    originals = render_views(gaussians, cameras)
    reference_edits = [tiny_editor.apply_reference_edit(image, *palette) for image in originals]
    views = EditViews(cameras, originals, gt_view, reference_edits[gt_view])
    run_method = {"dge": run_dge, "reference": run_reference}.get(settings.method, run_fine_tuning)
    trial = Trial(editor, vgg, splats, EditState.from_gaussians(gaussians), views, settings)
    rows = run_method(trial)
    if settings.method == "reference":
        rows[", an oracle"] = fit_oracle(trial, reference_edits)
    evaluator = ConsistencyEvaluator(gaussians, views, reference_edits)
    return {
        suffix: (evaluator.measure_consistency(images), torch.cat([views.gt_image, *images], dim=1))
        for suffix, images in rows.items()
    }


def load_tiny_editor(directory: Path) -> InstructPix2PixEditor:
    """Load the tiny editor from `directory`, after training it if it is not there."""
    if not directory.exists():
        tiny_editor.train_pipeline().save_pretrained(directory)
    pipeline = StableDiffusionInstructPix2PixPipeline.from_pretrained(directory)
    return InstructPix2PixEditor(pipeline, torch.device("cpu"), torch.float32)


def print_metrics(label: str, trial_metrics: Sequence[ConsistencyMetrics], pass_count: float, seconds: float) -> None:
    """Print the mean and the standard deviation of each metric over the trials."""
    cells = [f"{np.mean(values):.1f} ± {np.std(values):.1f}" for values in zip(*trial_metrics, strict=True)]
    print_row(label, *cells, f"{pass_count:.0f}", f"{seconds:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the editor and the images")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--methods", nargs="+", default=list(METHOD_SETTINGS), choices=METHOD_SETTINGS)
    parser.add_argument("--rate", type=float, help="the learning rate of every method, instead of the tuned ones")
    arguments = parser.parse_args()
    editor = load_tiny_editor(arguments.output / "editor")
    vgg = load_vgg(EditSettings.perceptual)
    splats = read_splats(arguments.scene)
    cameras = [camera.with_resolution(tiny_editor.RESOLUTION) for camera in create_automatic_rig(splats).training]
    batch_sizes: list[int] = []  # of each forward pass of the UNet
    editor.unet.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    print_header("method", "disagreement, seen", "hidden", "from GT, seen", "hidden", "UNet passes", "CPU seconds")
    for name in arguments.methods:
        settings = EditSettings(prompt=tiny_editor.PROMPT, text_guidance=1, **METHOD_SETTINGS[name])
        settings = replace(settings, learning_rate=arguments.rate or LEARNING_RATES.get(settings.method, 0))
        batch_sizes.clear()
        start_time = time.process_time()
        trials = [run_trial(editor, vgg, splats, cameras, replace(settings, seed=seed)) for seed in arguments.seeds]
        trial_seconds = (time.process_time() - start_time) / len(trials)
        for suffix in trials[0]:
            trial_metrics, strips = zip(*(trial[suffix] for trial in trials), strict=True)
            to_pil_image(torch.cat(strips)).save(arguments.output / f"{name}{suffix}.png")
            print_metrics(name + suffix, trial_metrics, sum(batch_sizes) / len(trials), trial_seconds)


if __name__ == "__main__":
    main()
