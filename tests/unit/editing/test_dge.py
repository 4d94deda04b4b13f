"""DGE's epipolar correspondence, its attention and its sampler."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import Attention

from helpers import tiny_editor
from helpers.edit_views import create_views
from splatward.cli.demo import create_vase
from splatward.editing.dge import DgePhase, MultiViewSampler, method, unify_image_sizes
from splatward.editing.dge.attention import KeyViewAttention, attach_key_view_attention, find_key_neighbors
from splatward.editing.dge.epipolar import compute_epipolar_mask, compute_fundamental_matrix
from splatward.editing.dge.sampler import group_by_azimuth
from splatward.editing.state import EditState
from splatward.engine.phase import run_phases
from splatward.models.editors import SamplingConfig
from splatward.models.editors.instruct_pix2pix import InstructPix2PixEditor
from splatward.rendering import Gaussians
from splatward_core import Camera, EditSettings, SettingsError
from splatward_core.settings.editors import EDITOR_SPECS

CPU = torch.device("cpu")
UP = np.array([0.0, 0.0, 1.0])
CONFIG = SamplingConfig(num_inference_steps=4, guidance_scale=3, image_guidance_scale=1.5)


def create_camera(position, size=64):
    return Camera.from_look_at(np.array(position, float), np.zeros(3), UP, size=size)


def shift_right(camera, distance):
    return replace(camera, position=camera.position + distance * camera.rotation[:, 0])


@pytest.fixture(scope="module")
def editor():
    return InstructPix2PixEditor(tiny_editor.create_pipeline(), CPU, torch.float32)


@pytest.mark.parametrize("seed", range(4))
def test_projections_of_a_point_lie_on_each_others_epipolar_lines(seed):
    rng = np.random.default_rng(seed)
    cameras = [create_camera(4 * rng.normal(size=3) + 6).with_crop(3, 10, 64, 48) for _ in range(2)]
    source, target = (replace(camera, orthographic=bool(seed >> bit & 1)) for bit, camera in enumerate(cameras))
    points = rng.uniform(-1, 1, (20, 3))
    source_cells, target_cells = (np.c_[camera.project(points)[0] / 8, np.ones(20)] for camera in (source, target))
    lines = source_cells @ compute_fundamental_matrix(source, target, (6, 8)).T
    distances = (lines * target_cells).sum(1) / np.linalg.norm(lines[:, :2], axis=1)
    np.testing.assert_allclose(distances, 0, atol=1e-6)


def test_epipolar_band_of_a_rectified_pair_is_a_range_of_rows():
    source = create_camera([3, 1, 2]).with_crop(0, 0, 64, 48)
    target = shift_right(replace(source, cy=source.cy + 4), 0.5)  # Its image is half a cell lower.
    rows = torch.arange(6).repeat_interleave(8)
    expected = (rows[None] == rows[:, None]) | (rows[None] == rows[:, None] + 1)
    assert torch.equal(compute_epipolar_mask(source, target, (6, 8), CPU), expected)


def test_cell_without_an_epipolar_line_in_the_image_matches_every_cell():
    camera = create_camera([3, 1, 2])
    assert compute_epipolar_mask(camera, camera, (4, 4), CPU).all()
    assert compute_epipolar_mask(camera, shift_right(replace(camera, cy=500), 0.5), (4, 4), CPU).all()


def test_two_nearest_keys_are_weighted_by_a_sigmoid_of_their_distances():
    camera = create_camera([3, 1, 2])
    first, second = find_key_neighbors(camera, [shift_right(camera, distance) for distance in (3, 9, -1)])
    assert (first.key_index, second.key_index) == (2, 0)
    assert (first.weight, second.weight) == pytest.approx((0.679179, 0.320821), abs=1e-6)  # sigmoid(3 / 4)


def test_views_are_grouped_by_azimuth():
    angles = np.radians([10, 130, 50, 90, 170, 30, 70])
    cameras = [create_camera([np.cos(angle), np.sin(angle), 0.3]) for angle in angles]
    assert group_by_azimuth(cameras, UP) == [[0, 5, 2, 6, 3], [1, 4]]


@torch.no_grad()
def test_keys_attend_to_each_other_within_their_guidance_branch():
    torch.manual_seed(0)
    layer = Attention(query_dim=8, heads=2, dim_head=4)
    tokens = torch.randn(3, 2, 16, 8)  # branches, keys, tokens, channels
    attention = KeyViewAttention((4, 4))
    attention.start_key_pass([create_camera([3, 1, 2]), create_camera([1, 3, 2])])
    actual = attention.attend(layer.processor, layer, tokens.flatten(0, 1))
    torch.testing.assert_close(actual.reshape(3, 32, 8), layer(tokens.flatten(1, 2)))


@torch.no_grad()
def test_token_copies_its_best_match_on_the_epipolar_line():
    torch.manual_seed(0)
    layer = Attention(query_dim=128, heads=2, dim_head=4)
    camera = create_camera([3, 1, 2])
    key_tokens = torch.randn(1, 8, 8, 128)
    attention = KeyViewAttention((8, 8))
    attention.start_key_pass([shift_right(camera, 0.5)])
    key_outputs = attention.attend(layer.processor, layer, key_tokens.flatten(1, 2)).unflatten(1, (8, 8))
    # The best match overall is four rows away, and the best one on the line is two columns away.
    tokens = key_tokens.roll(4, dims=1) + 0.9 * key_tokens.roll(2, dims=2)
    attention.start_view_pass(camera)
    actual = attention.attend(layer.processor, layer, tokens.flatten(1, 2))
    torch.testing.assert_close(actual, key_outputs.roll(2, dims=2).flatten(1, 2))


def test_attention_is_restored_after_an_error(editor):
    expected = editor.unet.attn_processors
    with pytest.raises(RuntimeError), attach_key_view_attention(editor.unet, (4, 4)):
        raise RuntimeError
    assert editor.unet.attn_processors == expected


def test_single_view_is_edited_as_by_the_diffusers_pipeline(editor):
    """A view that is its own key copies each token from itself, so only the DDIM loop and the guidance remain."""
    views = create_views(2)
    image = views.originals[0]
    sampler = MultiViewSampler(editor, views.cameras[:1], [image], UP, tiny_editor.PROMPT, CONFIG)
    iteration_count = len(list(sampler.sample([image], 999, np.random.default_rng(0))))

    pipeline = tiny_editor.create_pipeline()
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(
        pipeline.scheduler.config, clip_sample=False, set_alpha_to_one=False
    )
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 4, 8, 8), np.float32))
    latents = pipeline.scheduler.add_noise(editor.encode_scaled_latents(image), noise, torch.tensor(999))
    options = {"num_inference_steps": 4, "guidance_scale": 3, "image_guidance_scale": 1.5, "output_type": "pt"}
    expected = pipeline(tiny_editor.PROMPT, image.permute(2, 0, 1)[None], latents=latents, **options).images[0]
    torch.testing.assert_close(sampler.edited_images[0], expected.permute(1, 2, 0), atol=1e-4, rtol=0)
    assert iteration_count == sampler.count_iterations(999) == 4


def test_resumed_phase_ends_like_an_uninterrupted_one(editor, monkeypatch):
    monkeypatch.setattr("splatward.editing.gaussian_fitting.DENSIFICATION_INTERVAL", 2)
    monkeypatch.setattr(method, "_STEPS_PER_ROUND", 2)
    views = create_views(2)
    state = EditState.from_gaussians(Gaussians.from_splats(create_vase(300)))

    def create_phase():
        sampler = MultiViewSampler(editor, views.cameras, views.originals, UP, tiny_editor.PROMPT, CONFIG)
        return DgePhase(sampler, state, views.cameras, lambda _, image: image, None, EditSettings(update_steps=6))

    expected, interrupted, resumed = (create_phase() for _ in range(3))
    run_phases([expected])
    iterations = list(interrupted.step(0))
    resumed.load_state_dict(interrupted.state_dict())
    iterations += [*resumed.step(1), *resumed.step(2)]
    assert torch.equal(resumed.state.gaussians.base_colors, expected.state.gaussians.base_colors)
    assert len(iterations) == resumed.count_iterations(3) == 6 + 2 * (4 + 1)


def test_views_of_other_sizes_keep_their_image_centers():
    first, second = unify_image_sizes([create_camera([3, 1, 2], size=32), create_camera([1, 3, 2], size=48)])
    assert (second.width, second.height, second.cx, second.cy) == (first.width, first.height, 16, 16)


def test_dge_refuses_another_editor():
    with pytest.raises(SettingsError, match="method=dge changes InstructPix2Pix"):
        EditSettings(prompt="a", editor="flux2-klein", method="dge")


def test_dge_refuses_a_gt_image():
    with pytest.raises(SettingsError, match="give no GT image"):
        EditSettings(prompt="a", method="dge").check_gt_image_count(EDITOR_SPECS["instruct-pix2pix"], 1)
