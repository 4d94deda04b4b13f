"""Each objective with each protection method, and protection against several encoders."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers import tiny_models
from splatward.cli.demo import create_vase
from splatward.models.sam.mask_proposals import compute_bounding_box, compute_iou, sample_clicks
from splatward.models.sam.segmenter import load_segmenter
from splatward.models.vae_encoder import load_encoder
from splatward.protection import objectives
from splatward.protection.base import ProtectionContext
from splatward.protection.camera_sampler import CameraSampler
from splatward.protection.registry import METHOD_CLASSES
from splatward.protection.segmentation_objective import create_segmentation_objective
from splatward.rendering import Gaussians, render
from splatward_core import ProtectSettings, SplatwardError, create_automatic_rig, read_splats
from splatward_core.settings.protection_methods import METHOD_SPECS

CPU = torch.device("cpu")
VAE_FACTORIES = {
    "FLUX.2": lambda: diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=2, layers_per_block=1),
    "Qwen-Image": lambda: diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1),
    "Sana": lambda: diffusers.AutoencoderDC(
        encoder_block_out_channels=(8,) * 5,
        decoder_block_out_channels=(8,) * 5,
        latent_channels=4,
        encoder_layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    ),
}


@pytest.fixture(scope="module")
def tiny_sam_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sam")
    tiny_models.create_sam().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def vase_render():
    splats = create_vase(4000)
    return render(
        Gaussians.from_splats(splats), create_automatic_rig(splats).held_out[0].with_resolution(96).with_zoom(0.4)
    )


@pytest.fixture
def target_path(tmp_path):
    path = tmp_path / "target.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)).save(path)
    return path


@pytest.mark.parametrize("method", METHOD_CLASSES)
@pytest.mark.parametrize("objective", ["targeted", "segmentation"])
@pytest.mark.network
def test_each_method_runs_with_each_objective(method, objective, scene, tiny_sam_directory, tmp_path):
    output_path = tmp_path / "protected.ply"
    settings = {"method": method, "objective": objective, "sam": tiny_sam_directory, "resolution": 32, "steps": 4}
    metrics = splatward.protect(scene, output_path, **settings).summary["held_out"]
    expected_count = 300 if method == "baked" else 600
    assert len(read_splats(output_path)) == expected_count
    assert METHOD_SPECS[method].adds_gaussians == (expected_count > 300)
    assert metrics["worst_pixel"] > 0.5
    assert ("mask_overlap" in metrics) == (objective == "segmentation")


@pytest.mark.parametrize("method", METHOD_CLASSES)
def test_each_method_decreases_its_loss_within_the_budget(method):
    splats = create_vase(2000)
    rng = np.random.default_rng(0)
    rig = create_automatic_rig(splats)
    original = Gaussians.from_splats(splats)
    camera_sampler = CameraSampler(rig.training, splats.positions, 32, 8, rng)
    context = ProtectionContext(original, camera_sampler, lambda image, alpha: torch.sum, 8 / 255, 48, rng, CPU)
    protected = METHOD_CLASSES[method](context).run().apply_to(original)
    camera = rig.held_out[0].with_resolution(32)
    original_image, alpha = render(original, camera)
    change = render(protected, camera)[0] - original_image
    assert -8 < 255 * change[alpha[..., 0] > 0.9].mean() < -0.5


@pytest.mark.network
def test_targeted_objective_moves_held_out_latents_toward_the_target(encoder, target_path, tmp_path):
    original_path = tmp_path / "original.ply"
    protected_path = tmp_path / "protected.ply"
    splats = create_vase(4000)
    splatward.write_splats(splats, original_path)
    settings = {"objective": "targeted", "resolution": 48, "steps": 30, "seed": 0}
    splatward.protect(original_path, protected_path, target=target_path, **settings)
    camera = create_automatic_rig(splats).held_out[1].with_resolution(48)
    original_image, alpha = render(Gaussians.from_splats(read_splats(original_path)), camera)
    protected_image, _ = render(Gaussians.from_splats(read_splats(protected_path)), camera)
    target_image = torch.from_numpy(np.array(Image.open(target_path))) / 255
    loss_fn = objectives.create_targeted_objective(encoder, target_image)(original_image, alpha)
    assert loss_fn(protected_image) < 0.95 * loss_fn(original_image)


@pytest.mark.network
def test_target_image_requires_the_targeted_objective(scene, target_path, tmp_path):
    with pytest.raises(SplatwardError, match="for the targeted objective"):
        splatward.protect(scene, tmp_path / "protected.ply", target=target_path)


@pytest.mark.slow
@pytest.mark.network
def test_gradient_steps_on_the_asset_shrink_the_pretrained_sam_mask(vase_render):
    sam = load_segmenter(ProtectSettings.sam)
    original, alpha = vase_render
    asset_mask = alpha[..., 0] > 0.5
    box = compute_bounding_box(asset_mask)
    loss_fn = create_segmentation_objective(sam, np.random.default_rng(0))(original, alpha)

    def predict_mask(image):
        return sam.predict_box_logits(sam.embed_image(image, box), box[None])[0] > 0

    original_mask = predict_mask(original)
    assert original_mask[asset_mask].float().mean() > 0.9
    image = original
    # The mask collapses suddenly, at a step that depends on the CPU's rounding.
    for step in range(1, 25):
        image = image - 4 / 255 * alpha * objectives.compute_gradient(loss_fn, image).sign()
        if step % 6 == 0 and predict_mask(image).sum() < 0.5 * original_mask.sum():
            break
    assert predict_mask(image).sum() < 0.5 * original_mask.sum()


@pytest.mark.slow
@pytest.mark.network
def test_click_loss_changes_the_masks_of_other_clicks_more_than_noise_does(vase_render):
    sam = load_segmenter(ProtectSettings.sam)
    original, alpha = vase_render
    asset_mask = alpha[..., 0] > 0.5
    clicks = sample_clicks(asset_mask, 8, np.random.default_rng(1))
    loss_fn = create_segmentation_objective(sam, np.random.default_rng(0), includes_clicks=True)(original, alpha)

    def predict_masks(image):
        embedding = sam.embed_image(image + 0.5 * (1 - alpha), compute_bounding_box(asset_mask))
        return (sam.predict_click_logits(embedding, clicks).logits > 0) & asset_mask

    image = original
    for _ in range(3):
        image = image - 4 / 255 * alpha * objectives.compute_gradient(loss_fn, image).sign()
    signs = torch.randn(image.shape, generator=torch.Generator().manual_seed(0)).sign()
    original_masks = predict_masks(original)
    noise_iou = compute_iou(predict_masks(original + signs * (image - original)), original_masks).mean()
    assert compute_iou(predict_masks(image), original_masks).mean() < noise_iou - 0.2


@pytest.mark.parametrize(("family", "vae_scale_factor"), [("FLUX.2", 8), ("Qwen-Image", 8), ("Sana", 16)])
@pytest.mark.network
def test_second_encoder_alternates_with_the_default(family, vae_scale_factor, scene, tmp_path, monkeypatch):
    VAE_FACTORIES[family]().save_pretrained(tmp_path / family / "vae")
    used_encoders = []
    create_objective = objectives.create_untargeted_objective

    def create_recording_objective(encoder, loss_layer):
        def create_loss(original, alpha):
            used_encoders.append(encoder)
            return create_objective(encoder, loss_layer)(original, alpha)

        return create_loss

    monkeypatch.setattr(objectives, "create_untargeted_objective", create_recording_objective)
    names = [ProtectSettings.encoder[0], str(tmp_path / family)]
    result = splatward.protect(scene, tmp_path / "protected.ply", encoder=names, resolution=48, steps=4)
    assert used_encoders == [load_encoder(name) for name in names] * 2
    assert used_encoders[1].vae_scale_factor == vae_scale_factor
    assert f"against {family}:" in " ".join(result.summary["report"])
    assert str(tmp_path) not in repr(result.summary)
