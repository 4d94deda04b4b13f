"""The sampler, the LoRA adapters, C³Editor's loss and view order, and the anchors."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import EulerAncestralDiscreteScheduler

from helpers import tiny_editor
from helpers.edit_views import RED_TINT, create_views, extract_pixel_features
from splatward.cli.demo import create_vase
from splatward.editing.c3editor import (
    EditViews,
    WeightedImage,
    create_loss,
    create_view_sequence,
)
from splatward.editing.pipeline import apply_edit_mask, create_anchor_phase
from splatward.editing.state import EditState
from splatward.engine.phase import run_phases
from splatward.models.editors import SamplingConfig, load_editor
from splatward.models.editors.instruct_pix2pix import InstructPix2PixEditor
from splatward.rendering import Gaussians, render
from splatward_core import SplatwardError, create_automatic_rig

CPU = torch.device("cpu")
BLUE_TINT = RED_TINT.flip(0)
CENTER = (slice(28, 44), slice(26, 38))  # pixels on the vase in a 64 px view
GT_VIEW, NEARBY_VIEW, OPPOSITE_VIEW = range(3)


def sample_edit(editor, image, config, prompt="paint it", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return editor.sample(
        editor.encode_image(image), editor.encode_prompt(prompt, config), image.shape, config, generator
    )


def compute_flat_gradient(loss, parameters):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])


@pytest.fixture
def editor():
    return InstructPix2PixEditor(tiny_editor.create_pipeline(), CPU, torch.float32)


@pytest.mark.parametrize(("guidance_scale", "image_guidance_scale"), [(7.5, 1.5), (1, 1.5), (3, 0.5)])
def test_sampler_equals_the_diffusers_pipeline(guidance_scale, image_guidance_scale):
    pipeline = tiny_editor.create_pipeline()
    pipeline.scheduler = EulerAncestralDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    image = torch.rand(24, 32, 3)
    editor = InstructPix2PixEditor(pipeline, CPU, torch.float32)
    output = pipeline(
        "make it bronze",
        image.permute(2, 0, 1)[None],
        num_inference_steps=5,
        guidance_scale=guidance_scale,
        image_guidance_scale=image_guidance_scale,
        generator=torch.Generator().manual_seed(3),
        output_type="pt",
    )
    expected = output.images[0].permute(1, 2, 0)
    config = SamplingConfig(5, guidance_scale, image_guidance_scale)
    actual = sample_edit(editor, image, config, "make it bronze", seed=3)
    assert expected.std() > 0.02
    torch.testing.assert_close(actual.clamp(0, 1), expected, atol=1e-4, rtol=0)


def test_unsupported_pipeline_class_is_named_in_the_error(editor_directory, tmp_path):
    directory = shutil.copytree(editor_directory, tmp_path / "editor")
    index_path = directory / "model_index.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"_class_name": "SanaPipeline"}))
    with pytest.raises(SplatwardError, match="pipeline class is SanaPipeline"):
        load_editor(str(directory))


def test_gradient_checkpointing_preserves_the_gradients(editor, monkeypatch):
    image = torch.rand(15, 21, 3)
    gradients = []
    with editor.attach_lora_adapters(["only"], 4, 0) as adapters:
        parameters = [parameter.requires_grad_() for parameter in adapters["only"]]
        for pixel_count in (10**9, 0):
            monkeypatch.setattr(
                "splatward.models.editors.instruct_pix2pix._GRADIENT_CHECKPOINTING_PIXEL_COUNT", pixel_count
            )
            edited_image = sample_edit(editor, image, SamplingConfig(5, 7.5, 1.5))
            gradients.append(compute_flat_gradient(edited_image.sum(), parameters))
    expected, actual = gradients
    assert edited_image.shape == image.shape
    assert editor.unet.is_gradient_checkpointing
    assert expected.abs().max() > 0
    torch.testing.assert_close(actual, expected)


def test_cuda_graphs_match_eager_calls_while_the_adapters_change(monkeypatch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device.type == "cpu":  # A CPU has no graphs, so everything except the capture is tested.
        monkeypatch.setattr("splatward.models.cuda_graphs._capture_graph", lambda function, pool: function)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", tuple)
    editor = InstructPix2PixEditor(tiny_editor.create_pipeline(), device, torch.float32)

    def compute_edit_and_gradient(image, parameters, *, use_graphs):
        monkeypatch.setattr(editor, "_has_memory_for_cuda_graphs", lambda pixel_count: use_graphs)
        edited_image = sample_edit(editor, image, SamplingConfig(3, 7.5, 1.5))
        return edited_image, compute_flat_gradient(edited_image.square().sum(), parameters)

    with editor.attach_lora_adapters(["first", "second"], 4, 0) as adapters:
        for name, width in [("first", 16), ("first", 16), ("second", 16), ("second", 24), ("second", 16)]:
            editor.unet.requires_grad_(False)
            for parameter in adapters[name]:
                parameter.add_(0.05 * torch.randn_like(parameter)).requires_grad_()
            image = torch.rand(16, width, 3)
            graph_results = compute_edit_and_gradient(image, adapters[name], use_graphs=True)
            eager_results = compute_edit_and_gradient(image, adapters[name], use_graphs=False)
            for actual, expected in zip(graph_results, eager_results, strict=True):
                assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_random_view_order_is_a_permutation_of_the_other_views():
    views = create_views(6)
    actual = create_view_sequence(views, "random", seed=0)
    assert sorted(actual) == [0, 2, 3, 4, 5]
    assert actual != create_view_sequence(views, "distance", seed=0)


def test_inter_view_loss_is_equation_2():
    target, neighbor, gt_image, edited_image = torch.rand(4, 16, 16, 3)
    expected = 2 * ((edited_image - target).abs().mean() + (edited_image - target).square().mean())
    expected += 3 * (edited_image - neighbor).square().mean() + 5 * (edited_image - gt_image).square().mean()
    references = [WeightedImage(3, neighbor), WeightedImage(5, gt_image)]
    actual = create_loss(extract_pixel_features, WeightedImage(2, target), references)(edited_image)
    torch.testing.assert_close(actual, expected)


@pytest.fixture
def red_propagation():
    """An anchor propagator whose GT image is tinted red, and the original views."""
    splats = create_vase(8000)
    gaussians = Gaussians.from_splats(splats)
    front_camera = create_automatic_rig(splats).held_out[0].with_resolution(64)
    cameras = [front_camera.with_orbit(np.zeros(3), degrees) for degrees in (0, 20, 180, 90, 270)]
    originals = [render(gaussians, camera)[0] for camera in cameras]
    views = EditViews(cameras, originals, GT_VIEW, originals[GT_VIEW] * RED_TINT)
    phase = create_anchor_phase(EditState.from_gaussians(gaussians), views)
    run_phases([phase])
    return phase.propagator, originals


def test_gt_image_anchors_only_the_surfaces_that_its_view_sees(red_propagation):
    propagator, originals = red_propagation
    anchor = propagator.render_anchor(NEARBY_VIEW)
    assert anchor.confidence[CENTER].min() > 0.9
    assert (anchor.image - originals[NEARBY_VIEW] * RED_TINT)[CENTER].abs().mean() < 0.02
    assert propagator.render_anchor(OPPOSITE_VIEW).confidence[CENTER].max() == 0


def test_accumulated_edit_anchors_only_the_surfaces_that_the_gt_view_misses(red_propagation):
    propagator, originals = red_propagation
    expected = originals[OPPOSITE_VIEW] * BLUE_TINT
    propagator.accumulate_edit(OPPOSITE_VIEW, expected)
    anchor = propagator.render_anchor(OPPOSITE_VIEW)
    assert (anchor.image - expected)[CENTER].abs().mean() < 0.03
    assert anchor.confidence[CENTER].min() > 0.9
    assert anchor.gt_confidence[CENTER].max() == 0
    assert (propagator.render_anchor(GT_VIEW).image - originals[GT_VIEW] * RED_TINT)[CENTER].abs().mean() < 0.03


def test_background_tint_is_removed_from_an_edit():
    gaussians = Gaussians.from_splats(create_vase(2000))
    views = create_views(2, resolution=32)
    tinted_image = render(gaussians, views.cameras[0], (0.4, 0.3, 0.1))[0]
    actual = apply_edit_mask(EditState.from_gaussians(gaussians), views.cameras[0], views.originals[0], tinted_image)
    torch.testing.assert_close(actual, views.originals[0], atol=0.01, rtol=0)
