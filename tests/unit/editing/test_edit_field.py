"""The edit field and the restyle built on it, against edits of a generated figure whose far side is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from splatward.cli.demo import create_vase
from splatward.editing.field import TrainingView, compute_support, observe_view
from splatward.editing.field.pigment import Pigment
from splatward.editing.gt_image import GtImage
from splatward.editing.paint_lifting import PaintLiftingPhase
from splatward.editing.restyle import RestylePhase
from splatward.editing.state import EditState
from splatward.engine.phase import run_phases
from splatward.rendering import Gaussians, render
from splatward_core import Camera
from splatward_core.scene.camera_rig import create_fibonacci_directions

SIZE = 128
SPLATS = create_vase(100)  # gives the up axis
UP = np.array(SPLATS.up)
FORWARD = np.roll(UP, 1)
LUMA = torch.tensor([0.299, 0.587, 0.114])
BRONZE = torch.tensor([0.9, 0.55, 0.2])
RED = torch.tensor([0.9, 0.05, 0.1])
HEAD_HEIGHT = 0.55
PARAGRAPH = "Here stands a stone ball, carved by hand and given to the town"


def create_figure():
    """Return a mottled gray ball with a smaller one on top, and some orange spots all round."""
    directions = torch.from_numpy(create_fibonacci_directions(4000, (-90, 90))).float()
    generator = torch.Generator().manual_seed(0)
    head = directions[torch.randperm(4000, generator=generator)[:1500]]
    up = torch.from_numpy(UP).float()
    means = torch.cat([0.8 * directions - 0.3 * up, 0.4 * head + 0.9 * up])
    waves = (means @ (9 * torch.randn(3, 8, generator=generator))).sin()
    colors = (0.55 + 0.09 * waves[:, :6].sum(1, keepdim=True)).clamp(0.1, 0.95).repeat(1, 3)
    colors[waves[:, 6:].sum(1) > 1.3] *= torch.tensor([1, 0.55, 0.1])
    count = len(means)
    quats = torch.tensor([1.0, 0, 0, 0]).repeat(count, 1)
    log_scales = torch.full((count, 3), 0.028).log()
    return Gaussians(means, quats, log_scales, torch.full((count,), 4.0), colors, torch.zeros(count, 0, 3))


def create_camera(degrees):
    return Camera.from_look_at(4 * FORWARD, np.zeros(3), UP, size=SIZE).with_orbit(np.zeros(3), degrees)


FIGURE = create_figure()
FRONT = create_camera(0)
BACK = create_camera(180)
HEIGHTS = FIGURE.means @ torch.from_numpy(UP).float()
IS_FAR = FIGURE.means @ torch.from_numpy(FORWARD).float() < -0.2


def with_colors(colors):
    return replace(FIGURE, base_colors=colors)


def gild(colors):
    return (colors @ LUMA).clamp_min(0).pow(1.5)[..., None] * BRONZE


def add_patina(bare):
    waves = (
        FIGURE.means @ (11 * torch.randn(3, 32, generator=torch.Generator().manual_seed(1))) + torch.arange(32)
    ).sin()
    coverage = (waves.sum(1, keepdim=True) / 4).clamp(0, 0.8)
    return with_colors(bare.base_colors.lerp(torch.tensor([0.2, 0.6, 0.5]), coverage))


def create_gt_image(image, camera=FRONT, original=FIGURE):
    unedited, alpha = render(original, camera)
    is_covered = alpha[..., 0] > 0.3
    paint_mask = ((image - unedited).abs().amax(2) > 0.01) & is_covered
    return GtImage(
        name="gt.png",
        view_index=0,
        camera=camera,
        image=image.clamp(0, 1),
        confidence=alpha[..., 0] * is_covered,
        paint_mask=paint_mask,
        painted_fraction=float(paint_mask[is_covered].float().mean()),
        background_pixel_count=0,
    )


def run_restyle(gt_images, original=FIGURE, editable_mask=None, *, is_restyle=False, draft=True):
    state = EditState.from_gaussians(original, editable_mask)
    phase = RestylePhase(state, gt_images, SPLATS, is_restyle=is_restyle, draft=draft, check_cancelled=lambda: None)
    run_phases([phase])
    return phase


def restyle_like(expected, original=FIGURE, editable_mask=None):
    """Return the Gaussians that result from one view of `expected`."""
    gt = create_gt_image(render(expected, FRONT)[0], original=original)
    return run_restyle([gt], original, editable_mask).state.gaussians


def compute_error(actual, expected, camera=BACK):
    """Return the difference [P, 3] between two assets' renders, over the asset's pixels."""
    image, alpha = render(expected, camera)
    return (render(actual, camera)[0] - image)[alpha[..., 0] > 0.5]


def compute_far_psnr(actual, expected):
    return -10 * float(compute_error(actual, expected).square().mean().log10())


def paint_rectangle(gaussians, rows, columns):
    image, alpha = render(gaussians, FRONT)
    image[rows, columns] = RED * alpha[rows, columns]
    return image


def test_gradient_map_reaches_the_far_side():
    expected = with_colors(gild(FIGURE.base_colors))
    assert compute_far_psnr(restyle_like(expected), expected) > 40


def test_hue_change_of_the_saturated_spots_leaves_gray_bit_identical():
    expected = with_colors(FIGURE.base_colors.roll(1, dims=1))
    actual = restyle_like(expected)
    is_gray = FIGURE.base_colors.std(1) == 0
    assert compute_far_psnr(actual, expected) > 38
    assert (actual.base_colors == FIGURE.base_colors).all(1)[is_gray].float().mean() > 0.9


def test_subtle_grade_reaches_the_far_side():
    expected = with_colors(FIGURE.base_colors * torch.tensor([1.04, 1, 0.95]))
    assert compute_far_psnr(restyle_like(expected), expected) > compute_far_psnr(FIGURE, expected) + 12


def test_recolored_part_continues_round_that_part_only():
    is_head = HEIGHTS > HEAD_HEIGHT
    expected = with_colors(torch.where(is_head[:, None], gild(FIGURE.base_colors), FIGURE.base_colors))
    actual = restyle_like(expected)
    assert compute_far_psnr(actual, expected) > 32
    assert actual.base_colors[HEIGHTS < 0.3].equal(FIGURE.base_colors[HEIGHTS < 0.3])


def test_part_at_the_side_ends_at_its_neck():
    rotation = torch.from_numpy(np.outer(FORWARD, FORWARD) + np.cross(np.eye(3), FORWARD)).float()  # a quarter turn
    original = replace(FIGURE, means=FIGURE.means @ rotation)
    colors = torch.where(HEIGHTS[:, None] > HEAD_HEIGHT, gild(FIGURE.base_colors), FIGURE.base_colors)
    actual = restyle_like(replace(original, base_colors=colors), original)
    is_changed = (actual.base_colors != FIGURE.base_colors).any(1)
    assert is_changed[HEIGHTS > 0.8].all()
    assert not is_changed[HEIGHTS < 0.3].any()


def test_restyle_stays_within_the_mask():
    is_editable = HEIGHTS < -0.2
    gilded = gild(FIGURE.base_colors)
    actual = restyle_like(with_colors(gilded), editable_mask=is_editable)
    assert compute_far_psnr(actual, with_colors(gilded.where(is_editable[:, None], FIGURE.base_colors))) > 36
    assert actual.base_colors[~is_editable].equal(FIGURE.base_colors[~is_editable])


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(slice(70, 80), slice(55, 75)), (slice(55, 100), slice(40, 90)), (slice(70, 85), slice(None))],
    ids=["logo", "large patch", "stripe"],
)
def test_flat_paint_is_not_a_restyle(rows, columns):
    phase = run_restyle([create_gt_image(paint_rectangle(FIGURE, rows, columns))])
    assert phase.field is None
    assert phase.state.gaussians is FIGURE


def test_propagate_all_spreads_flat_paint():
    gt = create_gt_image(paint_rectangle(FIGURE, slice(55, 100), slice(40, 90)))
    far_colors = run_restyle([gt], is_restyle=True).state.gaussians.base_colors[IS_FAR]
    assert (far_colors - RED).abs().mean() < 0.05


def test_logo_on_a_restyle_is_separated_from_it():
    expected = with_colors(gild(FIGURE.base_colors))
    gt = create_gt_image(paint_rectangle(expected, slice(70, 80), slice(55, 75)))
    phase = run_restyle([gt])
    assert compute_far_psnr(phase.state.gaussians, expected) > 38
    assert phase.paint_masks[0][70:80, 55:75].all()
    assert phase.paint_masks[0].sum() < 1.2 * 200


def test_view_dependent_color_follows_the_look():
    sh_rest = torch.tensor([0.2, -0.15, 0.1])[None, :, None].expand(len(FIGURE), 3, 3).clone()
    original = replace(FIGURE, sh_rest=sh_rest)
    expected = replace(original, base_colors=original.base_colors * BRONZE, sh_rest=sh_rest * BRONZE)
    assert (restyle_like(expected, original).sh_rest - expected.sh_rest).abs().mean() < 0.01


def test_color_that_the_view_never_shows_is_mapped_plausibly():
    colors = torch.where(IS_FAR[:, None] & (HEIGHTS < 0)[:, None], torch.tensor([0.1, 0.8, 0.9]), FIGURE.base_colors)
    actual = restyle_like(with_colors(colors * 0.5), with_colors(colors))
    assert (actual.base_colors - colors * 0.5).abs().max() < 0.25


def test_texture_continues_at_the_same_density_and_scale():
    bare = with_colors(gild(FIGURE.base_colors))
    expected = add_patina(bare)
    statistics = []
    for gaussians in (restyle_like(expected), expected):
        blue = compute_error(gaussians, bare)[:, 2]
        statistics.append(torch.stack([blue.mean(), blue.std(), blue.diff().std()]))
    assert (statistics[0] / statistics[1]).tolist() == pytest.approx([1, 1, 1], abs=0.3)


@pytest.mark.parametrize("propagate", ["auto", "visible"])
def test_views_that_disagree_blend_without_a_seam(propagate):
    expected = with_colors(gild(FIGURE.base_colors))
    cameras = [create_camera(degrees) for degrees in (0, 120, 240)]
    gt_images = [
        create_gt_image(gain * render(expected, camera)[0], camera)
        for gain, camera in zip((1, 1.08, 0.92), cameras, strict=True)
    ]
    if propagate == "auto":
        actual = run_restyle(gt_images).state.gaussians
    else:
        masks = [gt.paint_mask for gt in gt_images]
        phase = PaintLiftingPhase(
            EditState.from_gaussians(FIGURE), gt_images, masks, None, is_restyled=False, draft=False
        )
        run_phases([phase])
        actual = phase.state.gaussians
    assert len(actual) < 1.3 * len(FIGURE)
    assert compute_error(actual, expected).abs().amax(1).quantile(0.98) < 0.08


def test_support_is_high_in_front_and_zero_behind():
    image, alpha = render(FIGURE, FRONT)
    is_editable = torch.ones(len(FIGURE), dtype=torch.bool)
    support = compute_support(
        [observe_view(FIGURE, TrainingView(FRONT, image, alpha[..., 0]), is_editable)], len(FIGURE)
    )
    depths = FIGURE.means @ torch.from_numpy(FORWARD).float()
    assert support[depths > 0.75].median() > 0.8
    assert not support[depths < -0.5].any()


@pytest.mark.parametrize("seed", range(3))
def test_pigment_is_recovered_from_its_blends(seed):
    generator = torch.Generator().manual_seed(seed)
    colors = torch.rand(500, 3, generator=generator)
    expected = torch.rand(3, generator=generator)
    changes = torch.rand(500, 1, generator=generator) * (expected - colors)
    pigment = Pigment.from_changes(colors, changes)
    assert pigment.color.tolist() == pytest.approx(expected.tolist(), abs=0.02)
    assert torch.allclose(pigment.decode(colors, pigment.encode(colors, changes)), changes, atol=1e-5)


def test_recolored_rows_keep_their_geometry_bit_for_bit():
    splats = SPLATS.with_columns(["opacity"], np.full((len(SPLATS), 1), np.inf))
    original = Gaussians.from_splats(splats)
    state = EditState.from_gaussians(original.with_color_offsets(torch.full_like(original.base_colors, 0.1)))
    actual = state.to_splats(splats, original)
    assert actual.base_colors == pytest.approx(splats.base_colors + 0.1, abs=1e-5)
    for name in ("x", "rot_0", "scale_0", "opacity"):
        assert actual.rows[name].tobytes() == splats.rows[name].tobytes()


def test_flat_paint_that_fills_a_part_is_not_a_restyle():
    image = render(with_colors(torch.where(HEIGHTS[:, None] > HEAD_HEIGHT, RED, FIGURE.base_colors)), FRONT)[0]
    assert run_restyle([create_gt_image(image)]).field is None


def test_lighting_from_one_side_reaches_the_far_side():
    sideways = torch.from_numpy(FRONT.rotation[:, 0]).float()
    expected = with_colors(FIGURE.base_colors * (0.7 - 0.35 * FIGURE.means @ sideways)[:, None])
    assert compute_far_psnr(restyle_like(expected), expected) > 33


def test_paragraph_of_text_on_a_restyle_is_not_a_texture():
    expected = with_colors(gild(FIGURE.base_colors))
    camera = FRONT.with_resolution(256)
    image, alpha = render(expected, camera)
    text = Image.new("L", (256, 256))
    ImageDraw.Draw(text).multiline_text(
        (40, 20), "\n".join(PARAGRAPH[start:] for start in range(15)), 255, font_size=12
    )
    image = image.lerp(torch.tensor([0.0, 0, 0.6]) * alpha, torch.from_numpy(np.array(text))[..., None] / 255)
    assert compute_far_psnr(run_restyle([create_gt_image(image, camera)]).state.gaussians, expected) > 30


def test_draft_places_the_texture_where_the_full_edit_does():
    bare = with_colors(gild(FIGURE.base_colors))
    camera = FRONT.with_resolution(384)  # makes the Gaussians coarse enough to be split
    gt = create_gt_image(render(add_patina(bare), camera)[0], camera)
    draft, full = (run_restyle([gt], draft=draft).state.gaussians for draft in (True, False))
    assert len(full) > len(draft)
    assert torch.stack([compute_error(item, bare)[:, 2] for item in (draft, full)]).corrcoef()[0, 1] > 0.9
