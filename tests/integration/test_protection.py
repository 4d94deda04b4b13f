"""Whole protect jobs. A property that must hold for any encoder is tested with a small random one, which is faster."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL

import splatward
from helpers.scenes import create_ball_columns, drop_columns, get_dataset_path, write_ply
from helpers.tiny_models import create_vae
from splatward.evaluation.metrics.latent_shift import LatentShiftEvaluator
from splatward.evaluation.metrics.round_trip import AssetLpips
from splatward.evaluation.reference_views import ReferenceViews
from splatward.protection.base import ProtectionContext
from splatward.protection.camera_sampler import CameraSampler
from splatward.protection.registry import METHOD_CLASSES, create_context, create_method
from splatward.rendering import Gaussians, render
from splatward_core import (
    SH_DC_COLUMNS,
    Camera,
    ProtectSettings,
    SplatwardError,
    create_automatic_rig,
    get_protection_state,
    read_splats,
    transform_splats,
)
from splatward_core.settings.protection_presets import VisibilityLimits

SH_C0 = 0.28209479
DOCUMENTED_PSNR = 36  # dB: what docs/protecting.md states for the default strength
PSNR_TOLERANCE = 0.75  # dB


@pytest.fixture(scope="module")
def fast_settings(tmp_path_factory):
    """Settings for a short protection against a VAE with random weights."""
    encoder_directory = tmp_path_factory.mktemp("vae")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        create_vae(3).save_pretrained(encoder_directory)
    return {"encoder": [str(encoder_directory)], "resolution": 32, "steps": 6}


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "protected.ply"


def sample_camera(rng):
    """Return a camera of any size and field of view, which may be inside the asset."""
    position = rng.normal(0, rng.choice([0.5, 3]), 3)
    size = int(rng.integers(9, 150))
    return Camera.from_look_at(position, rng.normal(0, 0.3, 3), np.eye(3)[0], fov=rng.uniform(10, 110), size=size)


def read_color_offsets(original_path, protected_path):
    """Return the change [N, 3] of the base colors, in levels of 255."""
    return 255 * (read_splats(protected_path).base_colors - read_splats(original_path).base_colors)


def measure_asset_psnr(original_path, protected_path, resolution):
    """Render both assets from the held-out cameras, and return the PSNR on the asset's pixels."""
    splats = read_splats(original_path)
    original = Gaussians.from_splats(splats)
    protected = Gaussians.from_splats(read_splats(protected_path))
    errors = []
    for camera in create_automatic_rig(splats).held_out:
        original_image, alpha = render(original, camera.with_resolution(resolution))
        protected_image, _ = render(protected, camera.with_resolution(resolution))
        error = protected_image.clamp(0, 1) - original_image.clamp(0, 1)  # [H, W, 3]
        errors.append(error[alpha[..., 0] >= 0.5])
    return -10 * float(torch.cat(errors).square().mean().log10())


def measure_sign_recovery(original, protected, budget):
    """Return the fraction of the 400 largest offsets whose sign an attacker recovers from the original's palette."""
    palette = np.unique(original)
    offsets = protected - original

    def compute_palette_distance(values):
        upper_indices = np.searchsorted(palette, values).clip(1, len(palette) - 1)
        return np.minimum(np.abs(palette[upper_indices] - values), np.abs(palette[upper_indices - 1] - values))

    is_positive = compute_palette_distance(protected - budget) < compute_palette_distance(protected + budget)
    guessed_signs = np.where(is_positive, 1, -1)
    is_midtone = np.abs(protected - 0.5) < 0.3
    largest_indices = np.argsort(np.where(is_midtone, np.abs(offsets), 0))[-400:]
    assert np.abs(offsets[largest_indices]).min() > 0.6 * budget
    return np.mean(guessed_signs[largest_indices] == np.sign(offsets[largest_indices]))


# The baked method


@pytest.fixture(scope="module", params=range(5))
def baked_ball(request, fast_settings, tmp_path_factory):
    """A ball with extra data and non-finite values, its protection, and the random budget of that protection."""
    seed = request.param
    directory = tmp_path_factory.mktemp("baked")
    columns = create_ball_columns(400, seed % 4, seed) | {"label": np.arange(400, dtype="i4")}
    columns["opacity"][:9] = np.inf
    columns["z"][9] = np.nan
    scene = write_ply(directory / "a.ply", columns, comments=["a user's comment"])
    budget = np.random.default_rng(seed).uniform(2, 40)
    splatward.protect(scene, directory / "b.ply", **fast_settings | {"steps": 14}, budget=budget, seed=seed)
    return read_splats(scene), read_splats(directory / "b.ply"), budget


def test_baked_changes_only_the_base_colors_of_valid_rows(baked_ball):
    original, protected, _ = baked_ball
    assert protected.column_names == original.column_names
    assert "a user's comment" in protected.comments
    changed_columns = {
        name for name in original.column_names if original.rows[name].tobytes() != protected.rows[name].tobytes()
    }
    assert changed_columns == set(SH_DC_COLUMNS)
    assert protected.rows[9].tobytes() == original.rows[9].tobytes()


def test_baked_keeps_every_pixel_of_any_view_within_the_budget(baked_ball):
    original, protected, budget = baked_ball
    rng = np.random.default_rng(round(budget))
    max_error = 0.0
    for _ in range(12):
        camera = sample_camera(rng)
        background = rng.uniform(size=3).tolist()
        original_image, _ = render(Gaussians.from_splats(original), camera, background)
        protected_image, _ = render(Gaussians.from_splats(protected), camera, background)
        max_error = max(max_error, 255 * float((protected_image - original_image).abs().max()))
    assert budget / 3 < max_error <= budget + 1e-3


@pytest.mark.dataset
@pytest.mark.network
def test_offsets_cannot_be_recovered_from_a_quantized_original(output_path):
    scene = get_dataset_path("playbot.ply")
    splatward.protect(scene, output_path, resolution=48, steps=40, seed=0)
    original = read_splats(scene).base_colors[:, 1]
    protected = read_splats(output_path).base_colors[:, 1]
    budget = np.float32(24 / 255)
    assert len(np.unique(original)) <= 256
    saturated = original + budget * np.sign(protected - original)
    assert measure_sign_recovery(original, saturated, budget) > 0.95  # the attack works on offsets of exactly ±budget
    assert measure_sign_recovery(original, protected, budget) < 0.62
    assert np.unique(protected, return_counts=True)[1].max() <= 4
    assert np.mean(np.isin(protected, original)) < 0.001


@pytest.mark.network
def test_baked_shifts_held_out_latents_more_than_its_shuffled_offsets(encoder, protected_vase):
    original_path, protected_path, summary = protected_vase
    splats = read_splats(original_path)
    original = Gaussians.from_splats(splats)
    protected = Gaussians.from_splats(read_splats(protected_path))
    cameras = [camera.with_resolution(64) for camera in create_automatic_rig(splats).held_out]
    evaluator = LatentShiftEvaluator(original, cameras, encoder)
    images = evaluator.render_images(protected)
    offsets = protected.base_colors - original.base_colors
    shuffled = original.with_color_offsets(offsets[np.random.default_rng(0).permutation(len(offsets))])

    strength = evaluator.measure_strength(images, shuffled)
    psnr = evaluator.compute_asset_psnr(images)
    shuffled_psnr = evaluator.compute_asset_psnr(evaluator.render_at_matched_psnr(shuffled, images))
    assert shuffled_psnr == pytest.approx(psnr, abs=0.05)
    assert strength.latent_shift > 2 * strength.noise_shift
    assert summary["held_out"]["latent_shift"] == pytest.approx(strength.latent_shift, rel=1e-3)
    assert f"{int(psnr)} dB" in " ".join(summary["report"])


@pytest.mark.network
def test_protection_has_the_documented_psnr(protected_vase):
    original_path, protected_path, summary = protected_vase
    actual = measure_asset_psnr(original_path, protected_path, 64)
    assert actual == pytest.approx(DOCUMENTED_PSNR, abs=PSNR_TOLERANCE)
    assert summary["held_out"]["asset_psnr"] == pytest.approx(actual, abs=0.05)


@pytest.mark.network
def test_short_run_reaches_the_documented_psnr(protected_vase, output_path):
    original_path = protected_vase[0]
    splatward.protect(original_path, output_path, resolution=48, steps=4, seed=0)
    assert measure_asset_psnr(original_path, output_path, 48) == pytest.approx(DOCUMENTED_PSNR, abs=PSNR_TOLERANCE)


@pytest.mark.network
def test_lpips_limit_holds_when_it_is_tighter_than_the_psnr_limit(scene, fast_settings):
    splats = read_splats(scene)
    original = Gaussians.from_splats(splats)
    rig = create_automatic_rig(splats)
    settings = ProtectSettings(**fast_settings | {"resolution": 64}, seed=0)
    context = create_context(original, splats, rig, settings)
    context = replace(context, limits=VisibilityLimits(min_psnr=20, max_lpips=0.005))
    protected = create_method(context, settings).run().apply_to(original)
    views = ReferenceViews(original, [camera.with_resolution(64) for camera in rig.held_out])
    lpips = AssetLpips(context.vgg, views.images, views.asset_mask).measure_distance(views.render_images(protected))
    # So faint a change has a higher exponent than the final rescaling assumes, which leaves it below the limit.
    assert 0.0015 < lpips < 0.006


def test_baked_offsets_are_gray(baked_ball):
    original, protected, budget = baked_ball
    offsets = 255 * (protected.base_colors - original.base_colors)[original.valid_mask]
    assert np.median(np.ptp(offsets, axis=1)) < 0.08 * budget
    assert np.median(np.abs(offsets)) > 0.08 * budget


def test_channels_of_an_offset_differ_by_enough_to_hide_a_quantized_original(scene, output_path, fast_settings):
    splatward.protect(scene, output_path, **fast_settings, seed=0)
    offsets = read_color_offsets(scene, output_path)
    # With equal channels, a search would find the one offset that puts all three on whole levels.
    assert np.std(offsets[:, 0] - offsets[:, 1]) > 0.5


def test_rgb_columns_get_the_protected_colors(fast_settings, tmp_path, output_path):
    columns = create_ball_columns()
    for name, sh_name in zip(["red", "green", "blue"], SH_DC_COLUMNS, strict=True):
        columns[name] = np.rint(255 * (0.5 + SH_C0 * columns[sh_name])).clip(0, 255).astype("u1")
    splatward.protect(write_ply(tmp_path / "a.ply", columns), output_path, **fast_settings)
    protected = read_splats(output_path)
    assert (protected.rows["red"] != columns["red"]).any()
    assert protected.rows["red"] == pytest.approx(255 * protected.base_colors[:, 0].clip(0, 1), abs=0.51)


# AdLift


@pytest.mark.network
@pytest.mark.parametrize("dropped_columns", [(), ("scale_2",)], ids=["3D", "2D"])
def test_adlift_adds_gaussians_and_keeps_the_original_rows(dropped_columns, tmp_path, output_path):
    scene = write_ply(tmp_path / "a.ply", drop_columns(create_ball_columns(), *dropped_columns))
    result = splatward.protect(scene, output_path, method="adlift", resolution=32, steps=20, seed=0)
    original_rows = read_splats(scene).rows
    protected_rows = read_splats(output_path).rows
    assert len(protected_rows) == 600
    assert protected_rows[:300].tobytes() == original_rows.tobytes()
    for name in ("x", "rot_1", "scale_0", "f_dc_2"):
        assert (protected_rows[name][300:] != original_rows[name]).any()
    assert result.summary["held_out"]["asset_psnr"] > 28
    assert result.summary["held_out"]["latent_shift"] > 0.05


# Every method


@pytest.mark.parametrize("method", METHOD_CLASSES)
@pytest.mark.parametrize("step_count", [1, 7])
def test_step_count_is_the_number_of_encoder_gradients(method, step_count, scene):
    splats = read_splats(scene)
    rng = np.random.default_rng(0)
    evaluated_images = []

    def compute_loss(image):
        evaluated_images.append(image)
        return image.sum()

    def create_loss_fn(original, alpha):
        return compute_loss

    cameras = create_automatic_rig(splats).training
    sampler = CameraSampler(cameras, splats.positions, resolution=32, vae_scale_factor=8, rng=rng)
    gaussians = Gaussians.from_splats(splats)
    context = ProtectionContext(gaussians, sampler, create_loss_fn, 8 / 255, step_count, rng, torch.device("cpu"))
    protection = METHOD_CLASSES[method](context)
    protection.run()
    assert len(evaluated_images) == step_count
    assert sum(phase.count_iterations(phase.step_count) for phase in protection.phases) == step_count


# The encoder


@pytest.mark.network
def test_encoder_matches_the_diffusers_vae(encoder):
    blocks = torch.rand(4, 6, 3, generator=torch.Generator().manual_seed(0))
    image = blocks.repeat_interleave(8, 0).repeat_interleave(8, 1)  # [32, 48, 3]
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    with torch.no_grad():
        expected = vae.encode(2 * image.permute(2, 0, 1)[None] - 1).latent_dist.mean[0]
    # The tolerance allows for bfloat16. The latents' variance is about 30.
    assert (encoder(image) - expected).square().mean() < 0.02


@pytest.mark.network
def test_inner_features_are_the_input_of_the_last_down_block(encoder):
    image = torch.rand(32, 48, 3)
    block_inputs = []
    last_block = encoder._vae.encoder.down_blocks[-1]
    with last_block.register_forward_pre_hook(lambda _, arguments: block_inputs.append(arguments[0][0])):
        latents = encoder(image)
    assert torch.equal(encoder.compute_inner_features(image), block_inputs[0].float())
    assert block_inputs[0].shape[1:] == latents.shape[1:]


# Seeds


def protect_to_bytes(scene, output_path, **settings):
    splatward.protect(scene, output_path, **settings)
    return output_path.read_bytes()


def test_runs_with_the_same_seed_are_identical(scene, output_path, fast_settings):
    expected = protect_to_bytes(scene, output_path, **fast_settings, seed=314159)
    assert protect_to_bytes(scene, output_path, **fast_settings, seed=314159) == expected


def test_runs_without_a_seed_differ(scene, output_path, fast_settings):
    first_content = protect_to_bytes(scene, output_path, **fast_settings)
    assert protect_to_bytes(scene, output_path, **fast_settings) != first_content


def test_seed_is_in_neither_the_result_nor_the_file_header(scene, output_path, fast_settings):
    result = splatward.protect(scene, output_path, **fast_settings, seed=314159)
    assert "314159" not in repr(result)
    assert "314159" not in str(read_splats(output_path).header)


# The marker


@pytest.fixture(scope="module")
def draft_result(fast_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("draft")
    return splatward.protect(write_ply(directory / "a.ply"), directory / "draft.ply", draft=True, **fast_settings)


def test_draft_is_labeled_in_its_report_and_its_marker(draft_result):
    assert draft_result.summary["report"][0].startswith("This is a draft")
    assert get_protection_state(read_splats(draft_result.files[0])) == "draft"


def test_marker_survives_scaling(draft_result):
    scaled = transform_splats(read_splats(draft_result.files[0]), np.diag([2.0, 2, 2, 1]))
    assert get_protection_state(scaled) == "draft"


def test_marker_detects_a_deleted_gaussian(draft_result):
    assert get_protection_state(read_splats(draft_result.files[0]).take(np.arange(299))) == "changed"


def test_second_protection_is_refused(draft_result, output_path, fast_settings):
    with pytest.raises(SplatwardError, match=r"draft\.ply is a protected draft"):
        splatward.protect(draft_result.files[0], output_path, **fast_settings)
    assert not output_path.exists()


@pytest.mark.network
def test_second_protection_with_again_gets_its_own_grade(draft_result, output_path):
    splatward.protect(draft_result.files[0], output_path, again=True, budget=1, resolution=32, steps=6)
    assert splatward.info(output_path)["protection"] == "failed"
