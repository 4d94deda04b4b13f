"""Prompt edits, and the fitting of Gaussians to edited views."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers.scenes import create_ball_columns, write_ply
from splatward.editing.densification import split_gaussians
from splatward.editing.gaussian_fitting import GaussianFittingPhase
from splatward.editing.state import EditState
from splatward.engine.phase import run_phases
from splatward.rendering import Gaussians, render
from splatward_core import SplatwardError, create_automatic_rig, read_splats

EDITOR_SETTINGS = {"prompt": "paint it", "resolution": 24}
FAST_SETTINGS = EDITOR_SETTINGS | {"views": 3, "gt_iterations": 1, "view_iterations": 1, "update_steps": 4}
RIGHT_HALF_BOX = (0, -9, -9, 9, 9, 9)


def fit_gaussians(state, cameras, targets, perceptual, iteration_count, *, anchored=True):
    rng = np.random.default_rng(0)
    phase = GaussianFittingPhase(state, cameras, targets, perceptual, iteration_count, rng, anchored=anchored)
    run_phases([phase])
    return phase.state


def compute_l1_error(gaussians, cameras, targets):
    pairs = zip(cameras, targets, strict=True)
    return sum((render(gaussians, camera)[0] - target).abs().mean() for camera, target in pairs)


def test_anchor_loss_holds_gaussians_closer_to_their_initial_values(tmp_path):
    splats = read_splats(write_ply(tmp_path / "scene.ply", create_ball_columns(300)))
    initial = Gaussians.from_splats(splats)
    cameras = [camera.with_resolution(16) for camera in create_automatic_rig(splats, views=3).training]
    targets = [render(initial.with_color_offsets(torch.tensor(0.3)), camera)[0] for camera in cameras]
    state = EditState.from_gaussians(initial)
    anchored = fit_gaussians(state, cameras, targets, None, 60).gaussians
    unanchored = fit_gaussians(state, cameras, targets, None, 60, anchored=False).gaussians
    assert (
        0
        < (anchored.opacity_logits - initial.opacity_logits).norm()
        < 0.95 * (unanchored.opacity_logits - initial.opacity_logits).norm()
    )
    assert (
        0
        < (anchored.base_colors - initial.base_colors).norm()
        < 0.95 * (unanchored.base_colors - initial.base_colors).norm()
    )
    unanchored_scale_change = (unanchored.log_scales - initial.log_scales).norm()
    assert 0 < (anchored.log_scales - initial.log_scales).norm() < 0.95 * unanchored_scale_change


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """One fit, long enough to densify once, of the right half of a scene that has an invalid row."""
    values = create_ball_columns(600) | {"label": np.arange(600, dtype="i4")}
    values["opacity"][:20] = np.inf
    values["y"][20] = np.nan
    splats = read_splats(write_ply(tmp_path_factory.mktemp("fit") / "scene.ply", values))
    gaussians = Gaussians.from_splats(splats)
    row_mask = values["x"] > 0
    editable_mask = torch.from_numpy(row_mask[splats.valid_mask])
    cameras = [camera.with_resolution(24) for camera in create_automatic_rig(splats, views=6).training]
    recolored = gaussians.with_color_offsets(editable_mask[:, None] * torch.tensor([0.3, -0.2, 0]))
    targets = [render(recolored, camera)[0] for camera in cameras]
    state = EditState.from_gaussians(gaussians, editable_mask)
    state = fit_gaussians(state, cameras, targets, lambda image: image.flatten() / 40, 210)
    result = state.to_splats(splats, gaussians)
    return SimpleNamespace(original=splats, result=result, row_mask=row_mask, cameras=cameras, targets=targets)


def test_masked_fit_decreases_the_image_error(fit):
    initial_error = compute_l1_error(Gaussians.from_splats(fit.original), fit.cameras, fit.targets)
    final_error = compute_l1_error(Gaussians.from_splats(fit.result), fit.cameras, fit.targets)
    assert final_error < 0.35 * initial_error


def test_masked_fit_keeps_the_other_rows_bit_identical(fit):
    assert fit.result.rows[:600][~fit.row_mask].tobytes() == fit.original.rows[~fit.row_mask].tobytes()


def test_masked_fit_splits_one_percent_of_the_editable_gaussians(fit):
    editable_count = fit.row_mask[fit.original.valid_mask].sum()
    assert len(fit.result) == 600 + 2 * (editable_count // 100)
    assert fit.row_mask[fit.result.rows["label"][600:]].all()


def test_split_approximately_preserves_alpha(tmp_path):
    splats = read_splats(write_ply(tmp_path / "scene.ply", create_ball_columns(1, 0, size=0.3)))
    parent = Gaussians.from_splats(splats)
    state = split_gaussians(EditState.from_gaussians(parent), torch.tensor([0]), parent.log_scales.argmax(1))
    camera = create_automatic_rig(splats).held_out[0].with_resolution(32)
    expected = render(parent, camera)[1]
    actual = render(state.gaussians, camera)[1]
    assert len(state.gaussians) == 3
    assert state.gaussians.log_scales.sum(1).max() < parent.log_scales.sum()
    assert (actual - expected).abs().max() < 0.2 < actual.max()


@pytest.mark.parametrize("method", ["anchored", "paper", "independent", "reference", "dge"])
def test_prompt_edit_changes_only_the_box(method, scene, editor_directory, tmp_path):
    output_path = tmp_path / "edited.ply"
    splatward.edit(scene, output_path, editor=str(editor_directory), method=method, box=RIGHT_HALF_BOX, **FAST_SETTINGS)
    original = read_splats(scene)
    edited = read_splats(output_path)
    box_mask = original.positions[:, 0] >= 0
    assert edited.rows[:300][~box_mask].tobytes() == original.rows[~box_mask].tobytes()
    assert (edited.base_colors[:300] != original.base_colors)[box_mask].any(1).mean() > 0.8
    assert edited.valid_mask.all()


@pytest.fixture(scope="module")
def candidates(vase_view, editor_directory, tmp_path_factory):
    """The summary records of three candidates, each with the path of its image."""
    directory = tmp_path_factory.mktemp("candidates") / "images"
    result = splatward.candidates(vase_view[0], directory, count=3, editor=editor_directory, **EDITOR_SETTINGS)
    return [record | {"path": directory / record["file"]} for record in result.summary["candidates"]]


def test_candidates_show_different_views(candidates):
    assert len({record["view"] for record in candidates}) == 3


def test_candidate_is_determined_by_its_view_and_seed(candidates, vase_view, editor_directory, tmp_path):
    settings = EDITOR_SETTINGS | {"editor": editor_directory, "gt_view": candidates[1]["view"], "seed": 1}
    same_seed_path, next_seed_path = splatward.candidates(vase_view[0], tmp_path / "images", count=2, **settings).files
    expected = candidates[1]["path"].read_bytes()
    assert same_seed_path.read_bytes() == expected
    assert next_seed_path.read_bytes() != expected


def test_edit_follows_a_candidate_as_its_gt_image(candidates, vase_view, editor_directory, tmp_path):
    scene = vase_view[0]
    gt_path = candidates[1]["path"]
    gt_view = candidates[1]["view"]
    output_path = tmp_path / "edited.ply"
    splatward.edit(scene, output_path, gt_image=gt_path, gt_view=gt_view, editor=editor_directory, **FAST_SETTINGS)
    camera = create_automatic_rig(read_splats(scene)).training[gt_view].with_resolution(24)
    actual, alpha = render(Gaussians.from_splats(read_splats(output_path)), camera)
    expected = torch.from_numpy(np.array(Image.open(gt_path))) / 255
    assert (actual - expected)[alpha[..., 0] > 0.97].abs().mean() < 0.04


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give a prompt, a GT image"),
        ({"prompt": "  "}, "give a prompt, a GT image"),
        ({"prompt": "x", "box": (5, 5, 5, 6, 6, 6)}, "mask is empty"),
        ({"prompt": "x", "gt_view": 24}, "numbered 0 to 23"),
        ({"prompt": "x", "editor": "."}, "does not hold an image editor"),
    ],
)
def test_invalid_edit_raises_and_writes_nothing(settings, message, scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SplatwardError, match=message):
        splatward.edit(scene, "edited.ply", **settings)
    assert list(tmp_path.iterdir()) == [scene]
