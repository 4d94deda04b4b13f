"""The generic adapter, on a pipeline without a UNet."""

import diffusers
import torch

from helpers import tiny_models
from splatward.models.editors.diffusers_adapter import (
    DiffusersAdapter,
    PipelineSpec,
    crop_output,
    get_denoiser,
    pad_input,
)


def test_adapter_loads_a_pipeline_whose_denoiser_is_a_transformer(tmp_path):
    transformer = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=4, num_layers=1)
    diffusers.DiTPipeline(transformer, tiny_models.create_vae(1), diffusers.DDIMScheduler()).save_pretrained(tmp_path)
    spec = PipelineSpec("DiTPipeline", "a DiT", lambda config: config.num_layers == 1)
    adapter = DiffusersAdapter(spec, str(tmp_path))
    assert isinstance(get_denoiser(adapter.pipeline), diffusers.DiTTransformer2DModel)


def test_crop_output_inverts_pad_input():
    image = torch.rand(64, 70, 3)
    batch = pad_input(image)
    assert batch.shape == (1, 3, 64, 128)
    assert crop_output(batch, image).equal(image)
