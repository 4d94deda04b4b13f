"""C³Editor's fine-tuning of a tiny editor, and its perceptual loss on pretrained weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ImageFilter

from helpers import tiny_editor
from helpers.edit_views import create_views, extract_pixel_features
from splatward.editing.c3editor import (
    FineTuner,
    open_fine_tuner,
)
from splatward.engine.phase import run_phases
from splatward.models.editors.instruct_pix2pix import InstructPix2PixEditor
from splatward.models.vgg import compute_feature_distance, load_vgg
from splatward_core import EditSettings

CPU = torch.device("cpu")
FAST_SETTINGS = EditSettings(
    prompt="paint it", method="paper", gt_iterations=2, view_iterations=1, denoising_steps=2, learning_rate=0.01
)


@pytest.fixture
def editor():
    return InstructPix2PixEditor(tiny_editor.create_pipeline(), CPU, torch.float32)


def fine_tune(editor, views, settings):
    with open_fine_tuner(editor, extract_pixel_features, views, settings) as tuner:
        run_phases(tuner.create_phases())
    return tuner.edited_images


@pytest.mark.parametrize("separate_loras", [True, False])
def test_each_adapter_is_trained_only_in_its_own_phase(separate_loras, editor):
    def compute_checksum(adapter_name):
        return sum(float(tensor.sum()) for key, tensor in editor.unet.state_dict().items() if adapter_name in key)

    settings = replace(FAST_SETTINGS, separate_loras=separate_loras)
    checksums = []
    with open_fine_tuner(editor, extract_pixel_features, create_views(3), settings) as tuner:
        phases = tuner.create_phases()
        for phase in phases:
            checksums += [[compute_checksum("lora_gt"), compute_checksum("lora_mv")] for _ in phase.iterate()]
    assert [phase.count_iterations(phase.step_count) for phase in phases] == [2, 4, 3]
    expected = [[True, False]] + [[not separate_loras, separate_loras]] * 4 + [[False, False]] * 3
    assert (np.diff(checksums, axis=0) != 0).tolist() == expected


@pytest.mark.parametrize("separate_loras", [True, False])
def test_fine_tuning_leaves_the_editor_unchanged(separate_loras, editor):
    expected = {key: tensor.clone() for key, tensor in editor.unet.state_dict().items()}
    fine_tune(editor, create_views(2), replace(FAST_SETTINGS, separate_loras=separate_loras))
    torch.testing.assert_close(dict(editor.unet.state_dict()), expected, atol=0, rtol=0)


def test_views_are_trained_in_order_of_distance_and_then_in_reverse(editor, monkeypatch):
    views = create_views(6)
    actual = []
    monkeypatch.setattr(FineTuner, "train_on_view", lambda self, index, loss_fn, optimizer: actual.append(index))
    fine_tune(editor, views, EditSettings(method="paper"))
    order = np.argsort([np.linalg.norm(camera.position - views.cameras[1].position) for camera in views.cameras])[1:]
    assert actual == [1] * 30 + np.repeat([*order, *order[::-1]], 3).tolist()


@pytest.mark.slow
def test_gt_prior_fitting_moves_the_edits_toward_the_gt_image():
    editor = InstructPix2PixEditor(tiny_editor.train_pipeline(vae_steps=200, unet_steps=200), CPU, torch.float32)
    views = create_views(6, tiny_editor.RESOLUTION)
    settings = EditSettings(prompt="paint it", text_guidance=1, learning_rate=0.01, method="paper", view_iterations=0)

    def compute_red_minus_green(color):
        gt_image = tiny_editor.apply_reference_edit(views.originals[1], color / 2, color)
        edited_images = fine_tune(editor, replace(views, gt_image=gt_image), settings)
        return torch.stack(edited_images).mean((1, 2)) @ torch.tensor([1.0, -1, 0])

    # Both runs use the same noise, so the difference comes from the fine-tuning alone.
    red_result = compute_red_minus_green(torch.tensor([0.9, 0.4, 0.6]))
    green_result = compute_red_minus_green(torch.tensor([0.4, 0.9, 0.6]))
    assert (red_result - green_result).mean() > 0.05


@pytest.mark.network
def test_pretrained_vgg_penalizes_a_blur_more_than_a_shift_of_larger_pixel_error(vase_view):
    vgg = load_vgg(EditSettings.perceptual)
    _, _, image = vase_view
    sharp = torch.from_numpy(np.array(image)) / 255
    blurred = torch.from_numpy(np.array(image.filter(ImageFilter.GaussianBlur(2)))) / 255
    shifted = sharp.roll(2, 1)
    assert (shifted - sharp).norm() > (blurred - sharp).norm()
    assert (
        0 < compute_feature_distance(vgg(sharp), vgg(shifted)) < compute_feature_distance(vgg(sharp), vgg(blurred)) < 1
    )
