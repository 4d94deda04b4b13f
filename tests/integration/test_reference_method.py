"""The `reference` method, with editors whose right answer on every surface is known."""

import itertools
from dataclasses import replace

import pytest
import torch

import splatward
from splatward.cli.demo import create_vase
from splatward.editing.reference import align_gt_output
from splatward.editing.reference.alignment import align_output
from splatward.editing.reference.coverage import SurfaceCoverage, ViewSupport
from splatward.editing.reference.drift import ViewComparison, estimate_drift
from splatward.ops.image import to_pil_image
from splatward.rendering import Gaussians, render
from splatward_core import SettingsError, SplatwardError, create_automatic_rig, read_splats, write_cameras
from splatward_core.settings.editors import EDITOR_SPECS
from stored_format_adapters import save_checkpoint_at_every_step

RESOLUTION = 64
TINT = torch.tensor([0.9, 0.35, 0.2])
LEVEL = 1 / 255


def tint(image):
    return image.mean(-1, keepdim=True) * TINT


class FunctionEditor:
    """An `ImageEditor` that returns `edit(image, seed)`, and records its arguments."""

    spec = EDITOR_SPECS["flux2-klein"]

    def __init__(self, edit, *, uses_reference=True):
        self.uses_reference = uses_reference
        self.calls = []
        self._edit = edit

    def edit_image(self, image, prompt, seed, config, *, reference=None, on_step=None):
        on_step()
        self.calls.append({"image": image, "prompt": prompt, "reference": reference})
        return self._edit(image, seed).clamp(0, 1)


class Workspace:
    """A vase with 8 cameras, and a tinted GT image of the first."""

    def __init__(self, directory):
        self.directory = directory
        self.splats = create_vase(3000)
        self.gaussians = Gaussians.from_splats(self.splats)
        rig = create_automatic_rig(self.splats, views=8)
        self.cameras = [camera.with_resolution(RESOLUTION) for camera in rig.training]
        self.far_view = max(range(8), key=lambda index: -self.cameras[index].position @ self.cameras[0].position)
        splatward.write_splats(self.splats, directory / "vase.ply")
        write_cameras(self.cameras, directory / "cameras.json")

    def render_view(self, index, gaussians=None):
        return render(gaussians or self.gaussians, self.cameras[index])[0].clamp(0, 1)

    def run_edit(self, editor, gt_views=(0,), **settings):
        """Return the edited scene and the report."""
        gt_paths = [self.directory / f"gt_{index}.png" for index in gt_views]
        for index, path in zip(gt_views, gt_paths, strict=True):
            if not path.exists():  # A checkpoint's name depends on the modification times.
                to_pil_image(tint(self.render_view(index))).save(path)
        output_path = self.directory / "edited.ply"
        output_path.unlink(missing_ok=True)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("splatward.jobs.edit.load_job_editor", lambda *_: editor)
            result = splatward.edit(
                self.directory / "vase.ply",
                output_path,
                cameras=self.directory / "cameras.json",
                gt_image=gt_paths or None,
                gt_view=tuple(gt_views) or 0,
                **{"prompt": "tint it", "editor": "flux2-klein", "resolution": RESOLUTION} | settings,
            )
        return read_splats(output_path), " ".join(result.summary["report"])

    def measure_far_error(self, splats):
        """Return the mean distance from the true edit, on the asset's side that is opposite the GT view."""
        actual, alpha = render(Gaussians.from_splats(splats), self.cameras[self.far_view])
        return float((actual - tint(self.render_view(self.far_view)))[alpha[..., 0] > 0.9].abs().mean())


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("reference"))


def drift_colors(image, seed):
    return tint(image) * torch.tensor([0.9, 1.2, 1.1]) + 0.04 * (image.sum(-1, keepdim=True) > 0.02)


def test_color_drift_of_the_editor_does_not_reach_the_asset(workspace):
    editor = FunctionEditor(drift_colors)
    edited, report = workspace.run_edit(editor)
    assert workspace.measure_far_error(edited) < 3 * LEVEL
    assert f"Views edited: {len(editor.calls)}. Retries: 0. Views rejected: 0." in report
    call = editor.calls[0]
    assert (call["reference"] - tint(call["image"])).abs().mean() < 2 * LEVEL
    assert call["prompt"].startswith("tint it. ")


def test_detail_reaches_the_hidden_side_and_leaves_the_gt_view_alone(workspace):
    def draw_spot(image, seed):
        image = drift_colors(image, seed)
        image[28:36, 29:35] = torch.tensor([0.0, 0.2, 1.0])
        return image

    editor = FunctionEditor(draw_spot)
    edited = Gaussians.from_splats(workspace.run_edit(editor, views=2)[0])
    (call,) = editor.calls
    view = next(index for index in range(8) if torch.allclose(workspace.render_view(index), call["image"], atol=0.01))
    assert workspace.render_view(view, edited)[30:34, 31:33, 2].mean() > 0.7
    assert (workspace.render_view(0, edited) - tint(workspace.render_view(0))).abs().max() < 0.15


def test_contradicting_image_is_retried_with_another_seed(workspace):
    editor = FunctionEditor(lambda image, seed: tint(image) if seed else tint(image).flip(-1))
    edited, report = workspace.run_edit(editor, views=3)
    assert "Views edited: 2. Retries: 1. Views rejected: 0." in report
    assert workspace.measure_far_error(edited) < 3 * LEVEL


def test_editor_that_never_agrees_is_abandoned(workspace):
    editor = FunctionEditor(lambda image, seed: tint(image).flip(-1))
    edited, report = workspace.run_edit(editor)
    assert len(editor.calls) == 9
    assert "Views edited: 0. Retries: 6. Views rejected: 3." in report
    assert "kept contradicting" in report
    assert workspace.measure_far_error(edited) < 3 * LEVEL


def test_editor_without_a_reference_input_retries_on_the_render_of_the_edit(workspace):
    editor = FunctionEditor(lambda image, seed: image, uses_reference=False)
    report = workspace.run_edit(editor, views=2)[1]
    first, second = editor.calls
    assert (first["reference"], second["reference"], first["prompt"]) == (None, None, "tint it")
    assert (second["image"] - tint(first["image"])).abs().mean() < 2 * LEVEL
    assert "Views edited: 1. Retries: 1." in report


def test_view_of_a_second_gt_image_is_not_edited(workspace):
    editor = FunctionEditor(drift_colors)
    workspace.run_edit(editor, gt_views=(0, workspace.far_view))
    far_image = workspace.render_view(workspace.far_view)
    assert editor.calls
    assert not any(torch.allclose(call["image"], far_image, atol=0.01) for call in editor.calls)


def test_other_methods_refuse_several_gt_images(workspace):
    with pytest.raises(SettingsError, match="use method=reference"):
        workspace.run_edit(None, gt_views=(0, 1), method="independent")


def test_interrupted_edit_resumes_without_repeating_a_view(workspace, monkeypatch):
    def draw_stripes(image, seed):
        return tint(image) * (1 + 0.3 * (torch.arange(RESOLUTION) % 16 < 3)[:, None, None])

    call_numbers = itertools.count(1)

    def fail_at_the_third_call(image, seed):
        if next(call_numbers) == 3:
            raise SplatwardError("The editor has failed.")
        return draw_stripes(image, seed)

    save_checkpoint_at_every_step(monkeypatch)
    with pytest.raises(SplatwardError, match="has failed"):
        workspace.run_edit(FunctionEditor(fail_at_the_third_call), views=4)
    resumed_editor = FunctionEditor(draw_stripes)
    actual, actual_report = workspace.run_edit(resumed_editor, views=4)
    expected, expected_report = workspace.run_edit(FunctionEditor(draw_stripes), views=4)
    assert len(resumed_editor.calls) == 1
    assert actual.rows.tobytes() == expected.rows.tobytes()
    assert actual_report == expected_report


def test_shifted_output_is_aligned_with_the_view(workspace):
    camera = workspace.cameras[0].with_resolution(128)
    shifted_camera = replace(camera, cx=camera.cx + 5, cy=camera.cy - 3)
    aligned = align_output(tint(render(workspace.gaussians, shifted_camera)[0]), workspace.gaussians, camera)
    expected = tint(render(workspace.gaussians, aligned.camera)[0].clamp(0, 1))
    assert (aligned.image - expected)[aligned.confidence > 0.9].abs().mean() < 2 * LEVEL


def test_unrelated_output_is_rejected_unless_it_is_the_gt_image(workspace):
    camera = workspace.cameras[0].with_resolution(128)
    noise = torch.rand(128, 128, 3, generator=torch.Generator().manual_seed(0))
    assert align_output(noise, workspace.gaussians, camera) is None
    assert align_gt_output(noise, workspace.gaussians, camera).paint_mask.any()


@pytest.mark.parametrize("seed", range(3))
def test_affine_drift_is_recovered_despite_an_outlier_patch(seed):
    generator = torch.Generator().manual_seed(seed)
    original = torch.rand(24, 24, 3, generator=generator)
    expected = original @ (0.1 * torch.randn(3, 3, generator=generator)) + torch.linspace(0, 0.1, 24)[:, None]
    edited = tint(original) + expected
    edited[4:12, 4:12] = 1
    comparison = ViewComparison(edited, tint(original), original, torch.ones(24, 24), torch.zeros(24, 24))
    torch.testing.assert_close(estimate_drift(comparison), expected, atol=2 * LEVEL, rtol=0)


def test_views_are_selected_by_their_unsupported_area():
    def create_view(ids):
        return ViewSupport(torch.tensor(ids), torch.ones(len(ids)), torch.ones(len(ids)))

    coverage = SurfaceCoverage([create_view([0, 1, 2, 3]), create_view([3, 4]), create_view([2, 3, 4, 5])], 7)
    support = torch.tensor([1.0, 1, 1, 0, 0, 0, 0])
    assert coverage.compute_coverage(support) == pytest.approx(3 / 6)  # No view sees the last Gaussian.
    assert coverage.select_view(support, excluded_indices=[]) == 2
    assert coverage.select_view(support, excluded_indices=[2]) == 1
    assert coverage.count_required_views(support) == 1
