"""A tiny InstructPix2Pix of the real architecture, for tests and benchmarks only.

After training, it follows one ambiguous instruction: it maps an image's dark and light tones to two colors that each
sampling run chooses at random. Views that are edited independently therefore disagree.
"""

import string
from typing import NamedTuple

import torch
from diffusers import (
    AutoencoderKL,
    EulerAncestralDiscreteScheduler,
    StableDiffusionInstructPix2PixPipeline,
    UNet2DConditionModel,
)
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

PROMPT = "paint it"
RESOLUTION = 32
_EMBEDDING_SIZE = 32
_MAX_TOKEN_COUNT = 12
_LEARNING_RATE = 5e-3
_VAE_BATCH_SIZE = 4
_UNET_BATCH_SIZE = 16
_UNET_EXAMPLE_COUNT = 1500
# One uniform draw per example is compared with these three.
_IMAGE_DROPOUT_THRESHOLD = 0.05  # below it, the source image is dropped
_PROMPT_DROPOUT_THRESHOLD = 0.15  # below it, the prompt is dropped
_COLOR_HINT_THRESHOLD = 0.55  # above it, the prompt embedding encodes the target colors


class _Examples(NamedTuple):
    sources: torch.Tensor  # [B, 3, H, W] in [-1, 1]
    targets: torch.Tensor  # [B, 3, H, W] in [-1, 1]
    palettes: torch.Tensor  # [B, 6] the dark and the light color of each target


def create_pipeline(seed=0):
    """Return the pipeline with random weights."""
    torch.manual_seed(seed)
    letter_tokens = [letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letter_tokens])}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=_MAX_TOKEN_COUNT)
    text_config = CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=_EMBEDDING_SIZE,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=_MAX_TOKEN_COUNT,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    unet = UNet2DConditionModel(
        in_channels=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=_EMBEDDING_SIZE,
        attention_head_dim=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        mid_block_type=None,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    vae = AutoencoderKL(
        block_out_channels=(16, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        norm_num_groups=1,
        up_block_types=("UpDecoderBlock2D",) * 2,
        mid_block_add_attention=False,
        scaling_factor=0.8,
    )
    scheduler = EulerAncestralDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        steps_offset=1,
    )
    return StableDiffusionInstructPix2PixPipeline(
        vae, CLIPTextModel(text_config), tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def apply_reference_edit(images, dark_color, light_color):
    """Return the ground-truth edit of `images` [..., 3]. Black stays black, and so does the background."""
    luma = images.clamp(0, 1).mean(-1, keepdim=True)
    return (dark_color + (light_color - dark_color) * luma) * (5 * luma).clamp_max(1)


def sample_palette(*shape):
    """Return a random dark color and a random light color, [*shape, 3] each."""
    dark_color = 0.05 + 0.6 * torch.rand(*shape, 3)
    light_color = 0.35 + 0.65 * torch.rand(*shape, 3)
    return dark_color, light_color


def _sample_examples(count):
    """Return `count` random blobs on black, with their edits."""

    def sample_smooth_noise(channel_count, grid_size):
        noise = torch.randn(count, channel_count, grid_size, grid_size)
        return functional.interpolate(noise, RESOLUTION, mode="bicubic")

    squared_offsets = torch.linspace(-1, 1, RESOLUTION).square()
    alpha = (6 * (0.55 + 0.25 * sample_smooth_noise(1, 4) - squared_offsets - squared_offsets[:, None])).clamp(0, 1)
    luma = 0.2 + 0.45 * torch.rand(count, 1, 1, 1) + 0.15 * sample_smooth_noise(1, 4) + 0.1 * sample_smooth_noise(1, 14)
    chroma = 0.14 * torch.rand(count, 1, 1, 1) * sample_smooth_noise(3, 4)
    sources = ((luma + chroma).clamp(0, 1) * alpha).permute(0, 2, 3, 1)
    palette = sample_palette(count, 1, 1)
    targets = apply_reference_edit(sources, *palette)
    return _Examples(
        sources=2 * sources.permute(0, 3, 1, 2) - 1,
        targets=2 * targets.permute(0, 3, 1, 2) - 1,
        palettes=torch.cat(palette, dim=3).view(count, 6),
    )


def _optimize(network, compute_loss, step_count):
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=step_count, pct_start=0.1)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        scheduler.step()


def _train_vae(vae, step_count):
    def compute_loss():
        examples = _sample_examples(_VAE_BATCH_SIZE)
        images = torch.cat([examples.sources, examples.targets])
        latents = vae.encode(images).latent_dist.mode()
        reconstructions = vae.decode(latents + 0.03 * torch.randn_like(latents)).sample
        # So small a VAE converges to grayscale, so three latent channels are supervised with luma and chroma.
        red, green, blue = functional.avg_pool2d(images, 2).unbind(1)
        target_latents = torch.stack([(red + green + blue) / 2, 2 * (red - green), red + green - 2 * blue], dim=1)
        loss = (reconstructions - images).abs().mean() + (latents[:, :3] - target_latents).abs().mean()
        return loss + 0.01 * latents[:, 3].square().mean()

    _optimize(vae, compute_loss, step_count)


def _train_unet(pipeline, step_count):
    def encode_images(images):
        return torch.cat([pipeline.vae.encode(batch).latent_dist.mode() for batch in images.split(50)])

    with torch.no_grad():
        examples = _sample_examples(_UNET_EXAMPLE_COUNT)
        source_latents = encode_images(examples.sources)
        target_latents = encode_images(examples.targets)
        color_embeds = (examples.palettes - examples.palettes.mean(0)) @ (3 * torch.randn(6, _EMBEDDING_SIZE))
        tokens = pipeline.tokenizer([PROMPT, ""], padding="max_length", return_tensors="pt")
        prompt_embeds = pipeline.text_encoder(tokens.input_ids)[0]

    def compute_loss():
        indices = torch.randint(_UNET_EXAMPLE_COUNT, (_UNET_BATCH_SIZE,))
        timesteps = (1000 * torch.rand(_UNET_BATCH_SIZE).sqrt()).long()
        draws = torch.rand(_UNET_BATCH_SIZE)
        latents = pipeline.vae.config.scaling_factor * target_latents[indices]
        alphas_cumprod = pipeline.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn_like(latents)
        noisy_latents = alphas_cumprod.sqrt() * latents + (1 - alphas_cumprod).sqrt() * noise
        velocity = alphas_cumprod.sqrt() * noise - (1 - alphas_cumprod).sqrt() * latents
        image_latents = source_latents[indices] * (draws > _IMAGE_DROPOUT_THRESHOLD).view(-1, 1, 1, 1)
        # With color hints, cross-attention controls the colors as in a real editor, so a LoRA can change them.
        color_hints = color_embeds[indices] * (draws > _COLOR_HINT_THRESHOLD)[:, None]
        embeds = prompt_embeds[(draws < _PROMPT_DROPOUT_THRESHOLD).long()] + color_hints[:, None]
        prediction = pipeline.unet(torch.cat([noisy_latents, image_latents], dim=1), timesteps, embeds).sample
        return (prediction - velocity).square().mean()

    _optimize(pipeline.unet, compute_loss, step_count)


def train_pipeline(vae_steps=800, unet_steps=1200):
    """Return the pipeline after training it on `apply_reference_edit`."""
    pipeline = create_pipeline()
    _train_vae(pipeline.vae, vae_steps)
    _train_unet(pipeline, unet_steps)
    return pipeline
