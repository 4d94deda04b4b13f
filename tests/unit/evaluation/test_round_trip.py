"""The windows, the decoder and the noise matching behind the round-trip damage."""

from types import SimpleNamespace

import diffusers
import pytest
import torch

from helpers import tiny_models
from splatward.evaluation.metrics.round_trip import match_lpips
from splatward.evaluation.windows import find_filled_window
from splatward.models.vae_decoder import VaeDecoder


def test_window_lies_on_the_asset_and_not_at_its_empty_center():
    alpha = torch.zeros(384, 512, 1)
    alpha[40:168, 24:152] = 1
    alpha[250:350, 400:500] = 1
    assert find_filled_window(torch.zeros(384, 512, 3), alpha, 128) == (24, 40, 128, 128)


def test_window_prefers_a_textured_part_to_a_larger_plain_one():
    image = torch.full((256, 512, 3), 0.5)
    image[:100, :100] = torch.rand(100, 100, 3, generator=torch.Generator().manual_seed(0))
    alpha = torch.zeros(256, 512, 1)
    alpha[:100, :100] = 1
    alpha[:, 256:] = 1
    assert find_filled_window(image, alpha, 128) == (0, 0, 128, 128)


def test_window_of_a_filled_view_is_central():
    assert find_filled_window(torch.ones(96, 512, 3), torch.ones(96, 512, 1), 128) == (192, 0, 128, 96)


@pytest.mark.parametrize(("exponent", "expected_gain"), [(2, 0.25), (0.7, 3)])
def test_noise_is_scaled_to_the_target_distance(exponent, expected_gain):
    reference = torch.full((4, 4, 3), 0.5)
    metric = SimpleNamespace(measure_distance=lambda images: float((images[0] - reference).mean()) ** exponent)
    (image,), _ = match_lpips(metric, [reference], [reference + 0.1], (0.1 * expected_gain) ** exponent)
    assert float((image - reference).mean()) == pytest.approx(0.1 * expected_gain, rel=0.03)


@torch.no_grad()
@pytest.mark.parametrize("family", ["Stable Diffusion", "Qwen-Image"])
def test_decoder_matches_the_diffusers_vae(family):
    latents = torch.randn(4, 2, 3)
    if family == "Qwen-Image":
        vae = diffusers.AutoencoderKLQwenImage(base_dim=4, z_dim=4, num_res_blocks=1).eval()
        pixels = vae.decode(latents[None, :, None]).sample[0, :, 0]
    else:
        vae = tiny_models.create_vae(3)
        pixels = vae.decode(latents[None]).sample[0]
    expected = (pixels / 2 + 0.5).clamp(0, 1).permute(1, 2, 0)

    actual = VaeDecoder(vae, torch.device("cpu"), torch.float32)(latents)

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
