"""The choice between a VAE's inner layer and its latents."""

import diffusers
import torch

from helpers import tiny_models
from splatward.models.vae_encoder import VaeEncoder

CPU = torch.device("cpu")


def test_subclass_of_the_stable_diffusion_encoder_uses_its_inner_layer(caplog):
    vae = tiny_models.create_vae(3)
    vae.encoder.__class__ = type("CustomEncoder", (type(vae.encoder),), {"__module__": __name__})
    features = VaeEncoder(vae, CPU, torch.float32).compute_inner_features(torch.rand(16, 16, 3))
    assert features.shape == (vae.config.block_out_channels[-2], 2, 2)
    assert not caplog.messages


def test_other_architecture_falls_back_to_its_latents_with_one_warning(caplog):
    vae = diffusers.AutoencoderTiny(encoder_block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4)
    encoder = VaeEncoder(vae, CPU, torch.float32)
    for image in torch.rand(2, 16, 16, 3):
        assert encoder.compute_inner_features(image).equal(encoder(image))
    assert caplog.messages == ["AutoencoderTiny has no supported inner layer, so the loss uses its latents."]
