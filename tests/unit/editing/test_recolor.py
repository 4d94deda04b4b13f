"""Recoloring keeps a part's shading and its highlights."""

import colorsys

import numpy as np
import pytest
import torch

from splatward.editing.recolor import recolor_part
from splatward.editing.state import EditState
from splatward.rendering import Gaussians
from splatward_core import Camera

COUNT = 1500
GOLD = (0.83, 0.63, 0.2)
RED = (0.8, 0.1, 0.1)
NEAR_BLACK = (0.04, 0.04, 0.04)
UP = np.array([0, -1.0, 0])
NORMALS = torch.nn.functional.normalize(torch.randn(COUNT, 3, generator=torch.Generator().manual_seed(0)), dim=1)
HIGHLIGHT_MASK = NORMALS[:, 2] < -0.95
SHADING = 0.45 - 0.1 * NORMALS[:, 1]


def create_sphere(luma, radius=1.0, sh_count=0):
    """Return an opaque gray sphere whose Gaussians have `luma` [COUNT]."""
    return Gaussians(
        means=radius * NORMALS,
        quats=torch.tensor([1.0, 0, 0, 0]).repeat(COUNT, 1),
        log_scales=torch.full((COUNT, 3), float(np.log(0.07 * radius))),
        opacity_logits=torch.full((COUNT,), 5.0),
        base_colors=luma[:, None].repeat(1, 3),
        sh_rest=torch.zeros(COUNT, sh_count, 3),
    )


def recolor(gaussians, color, mask=None):
    return recolor_part(EditState.from_gaussians(gaussians, mask), color).gaussians


@pytest.mark.parametrize("color", [GOLD, RED, NEAR_BLACK, (0, 0, 0), (1, 1, 1), (0, 0, 1)])
def test_uniform_part_gets_exactly_the_color(color):
    result = recolor(create_sphere(torch.full((COUNT,), 0.5), sh_count=8), color)
    torch.testing.assert_close(result.base_colors, torch.tensor(color).float().expand(COUNT, 3), atol=2e-3, rtol=0)
    assert result.sh_rest.abs().max() < 1e-3


@pytest.mark.parametrize("color", [GOLD, RED, NEAR_BLACK])
def test_baked_highlight_stays_white(color):
    result = recolor(create_sphere(torch.where(HIGHLIGHT_MASK, 1.0, SHADING)), color)
    assert result.base_colors[HIGHLIGHT_MASK].min() > 0.9
    assert result.base_colors[~HIGHLIGHT_MASK].mean(0) == pytest.approx(color, abs=0.06)


@pytest.mark.parametrize("color", [GOLD, RED, NEAR_BLACK])
def test_view_dependent_highlight_shows_only_from_its_direction(color):
    sphere = create_sphere(SHADING, sh_count=8)
    sphere.sh_rest[HIGHLIGHT_MASK, 1] = 1.0  # It is brightest along +Z.
    result = recolor(sphere, color)
    front, side = (
        result.evaluate_sh(Camera.from_look_at(np.array(position), np.zeros(3), UP))[HIGHLIGHT_MASK]
        for position in ([0, 0, -50.0], [50.0, 0, 0])
    )
    assert front.min() > 0.6
    assert side.mean(0) == pytest.approx(color, abs=0.15)


def test_highlight_above_white_does_not_get_the_complementary_hue():
    result = recolor(create_sphere(torch.where(HIGHLIGHT_MASK, 2.0, SHADING)), GOLD)
    red, _, blue = result.base_colors[HIGHLIGHT_MASK].T
    assert (blue - red).max() < 1e-5


def test_gold_keeps_its_hue_where_it_is_bright_and_the_order_of_the_shading():
    luma = 0.45 - 0.3 * NORMALS[:, 1]
    colors = recolor(create_sphere(luma), GOLD).base_colors[luma.argsort()].clamp(0, 1)
    assert colors.diff(dim=0).min() > -1e-5
    hues = [colorsys.rgb_to_hsv(*color)[0] for color in colors[COUNT * 2 // 3 :].tolist()]
    assert hues == pytest.approx([colorsys.rgb_to_hsv(*GOLD)[0]] * len(hues), abs=0.005)


def test_hidden_dark_gaussians_do_not_brighten_the_surface():
    sphere = create_sphere(torch.full((COUNT,), 0.6)).concatenate(create_sphere(torch.zeros(COUNT), radius=0.7))
    assert recolor(sphere, RED).base_colors[:COUNT].mean(0) == pytest.approx(RED, abs=0.02)


def test_single_gaussian_gets_the_color():
    assert recolor(create_sphere(SHADING), RED, torch.arange(COUNT) == 7).base_colors[7] == pytest.approx(RED, abs=1e-3)
