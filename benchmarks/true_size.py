"""InstructPix2Pix at its true size, with random weights. It costs as much to run as the real model."""

import torch
from diffusers import (
    AutoencoderKL,
    EulerAncestralDiscreteScheduler,
    StableDiffusionInstructPix2PixPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from splatward_core import ProtectSettings

TOKEN_COUNT = 77
EMBEDDING_SIZE = 768


def create_random_pipeline(device: torch.device, dtype: torch.dtype) -> StableDiffusionInstructPix2PixPipeline:
    """Return a pipeline with the real VAE, and with a randomly initialized UNet of `dtype` on `device`."""
    vae = AutoencoderKL.from_pretrained(ProtectSettings.encoder[0])
    tokenizer = CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=TOKEN_COUNT)
    # The text encoder runs once per job, so only its width matches the real one's.
    text_config = CLIPTextConfig(
        vocab_size=2, hidden_size=EMBEDDING_SIZE, num_hidden_layers=1, bos_token_id=0, eos_token_id=1
    )
    torch.set_default_dtype(dtype)
    with device:
        # The defaults of the other parameters are those of the real model.
        unet = UNet2DConditionModel(sample_size=64, in_channels=8, cross_attention_dim=EMBEDDING_SIZE)
    torch.set_default_dtype(torch.float32)
    scheduler = EulerAncestralDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    return StableDiffusionInstructPix2PixPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
