"""Paint on a translucent surface, and faint grades in a lossy image."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splatward.editing.depth import compute_shell_depths
from splatward.editing.gt_image import analyze_gt_image
from splatward.editing.input_image import InputImage
from splatward.editing.paint_over import PaintOverPhase
from splatward.editing.state import EditState
from splatward.engine.phase import run_phases
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward_core import Camera

DISTANCE = 4
FRONT = Camera.from_look_at(np.array([0.0, 0, DISTANCE]), np.zeros(3), np.array([0.0, 1, 0]), size=512).with_crop(
    224, 224, 64, 64
)
RED = torch.tensor([0.9, 0.1, 0.1])


def create_sheet(height, opacity_logit, roughness=0.0):
    """Return a gray square at z = `height`. `roughness` scatters its Gaussians in z."""
    positions = torch.cartesian_prod(*[torch.linspace(-0.3, 0.3, 24)] * 2)
    count = len(positions)
    heights = height + roughness * torch.randn(count, 1, generator=torch.Generator().manual_seed(0))
    return Gaussians(
        means=torch.cat([positions, heights], dim=1),
        quats=torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        log_scales=torch.tensor([0.02, 0.02, 0.002]).log().repeat(count, 1),
        opacity_logits=torch.full((count,), float(opacity_logit)),
        base_colors=torch.full((count, 3), 0.6),
        sh_rest=torch.zeros(count, 0, 3),
    )


@pytest.mark.parametrize(
    ("front_roughness", "back_roughness", "expected_height"), [(0, 0.1, 0), (0.1, 0, -0.5)], ids=["gloss", "haze"]
)
def test_surface_is_the_smoother_of_two_layers(front_roughness, back_roughness, expected_height):
    gaussians = create_sheet(0, -2.5, front_roughness).concatenate(create_sheet(-0.5, 3, back_roughness))
    depths = compute_shell_depths(compute_blend_weights(gaussians, FRONT))
    assert depths.numpy() == pytest.approx(DISTANCE - expected_height, abs=0.01)


def test_paint_on_gloss_lies_on_the_shell_and_spares_the_reflection():
    original = create_sheet(-0.5, 3, roughness=0.1).concatenate(create_sheet(0, -2.5))
    paint_mask = torch.zeros(64, 64, dtype=torch.bool)
    paint_mask[26:38, 26:38] = True
    image = render(original, FRONT)[0].where(~paint_mask[..., None], RED)
    phase = PaintOverPhase(EditState.from_gaussians(original), FRONT, image, paint_mask, draft=True)
    run_phases([phase])
    painted = phase.state.gaussians
    is_red = painted.base_colors[:, 0] - painted.base_colors[:, 1] > 0.1
    assert is_red.sum() > 100
    assert painted.means[is_red, 2].min() > -0.1


def test_faint_grade_in_a_lossy_image_keeps_its_strength():
    sheet = create_sheet(0, 0.5)
    sheet = replace(sheet, opacity_logits=torch.randn(len(sheet), generator=torch.Generator().manual_seed(0)))
    image, alpha = render(sheet, FRONT)
    rgba = torch.nn.functional.pad(image * 1.02, (0, 1), value=1)
    gt = analyze_gt_image(InputImage("gt.jpg", rgba, {"quality": 100}), sheet, FRONT)
    is_solid = alpha[..., 0] > 0.8
    assert float(gt.image[is_solid].mean() / image[is_solid].mean()) == pytest.approx(1.02, abs=0.003)
