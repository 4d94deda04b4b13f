"""Each model that an evaluation can use, in its real architecture with small random weights."""

import diffusers
import torch
import transformers

from . import tiny_editor

_EMBEDDING_SIZE = 32
_UNET_CONFIG = {
    "block_out_channels": (32, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
}
_TEXT_CONDITIONING_CONFIG = {"cross_attention_dim": _EMBEDDING_SIZE, "attention_head_dim": 1, "sample_size": 64}
_NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def create_vae(downsample_count):
    """Return a Stable Diffusion VAE whose scale factor is 2 ** `downsample_count`."""
    block_count = downsample_count + 1
    return diffusers.AutoencoderKL(
        block_out_channels=(8,) * block_count,
        norm_num_groups=1,
        mid_block_add_attention=False,
        down_block_types=("DownEncoderBlock2D",) * block_count,
        up_block_types=("UpDecoderBlock2D",) * block_count,
    )


def create_sam():
    """Return a SAM for 128 px images, with the same weights on every call."""
    torch.manual_seed(0)
    config = transformers.SamConfig(
        vision_config={
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "mlp_dim": 32,
            "image_size": 128,
            "window_size": 3,
            "global_attn_indexes": [1],
            "output_channels": 32,
            "num_pos_feats": 16,
            "initializer_range": 0.1,
        },
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32},
        initializer_range=0.1,
    )
    return transformers.SamModel(config)


def _create_conditional_unet(**overrides):
    return diffusers.UNet2DConditionModel(**_UNET_CONFIG | _TEXT_CONDITIONING_CONFIG | overrides)


def _create_instruct_pix2pix(text_encoder, tokenizer, scheduler):
    return diffusers.StableDiffusionInstructPix2PixPipeline(
        create_vae(3), text_encoder, tokenizer, _create_conditional_unet(in_channels=8), scheduler, **_NO_SAFETY_CHECKER
    )


def _create_sdxl_instruct_pix2pix(text_encoder, tokenizer):
    time_id_count = 6  # the original size, the crop offset and the target size
    time_embedding_size = 8
    return diffusers.StableDiffusionXLInstructPix2PixPipeline(
        vae=create_vae(3),
        text_encoder=text_encoder,
        text_encoder_2=transformers.CLIPTextModelWithProjection(text_encoder.config),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=_create_conditional_unet(
            in_channels=8,
            sample_size=8,
            cross_attention_dim=2 * _EMBEDDING_SIZE,
            addition_embed_type="text_time",
            addition_time_embed_dim=time_embedding_size,
            projection_class_embeddings_input_dim=time_id_count * time_embedding_size + _EMBEDDING_SIZE,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )


def _create_stable_diffusion(text_encoder, tokenizer):
    scheduler = diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True)
    return diffusers.StableDiffusionPipeline(
        create_vae(3), text_encoder, tokenizer, _create_conditional_unet(), scheduler, **_NO_SAFETY_CHECKER
    )


def _create_upscaler(text_encoder, tokenizer):
    return diffusers.StableDiffusionUpscalePipeline(
        vae=create_vae(2),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=_create_conditional_unet(
            in_channels=7, num_class_embeds=999, block_out_channels=(8, 8), mid_block_type=None
        ),
        low_res_scheduler=diffusers.DDPMScheduler(),
        scheduler=diffusers.DDIMScheduler(),
    )


def _create_ddpm():
    unet = diffusers.UNet2DModel(add_attention=False, **_UNET_CONFIG | {"block_out_channels": (8, 8)})
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def _create_clip(text_config):
    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    config = transformers.CLIPConfig(text_config=text_config.to_dict(), vision_config=vision_config, projection_dim=16)
    return transformers.CLIPModel(config)


def save_models(output_directory):
    """Save each model in the hub's layout, and return the evaluation settings that name their directories."""
    base_pipeline = tiny_editor.create_pipeline()
    text_encoder = base_pipeline.text_encoder
    text_encoder.config.projection_dim = _EMBEDDING_SIZE
    tokenizer = base_pipeline.tokenizer
    models = {
        "editor": _create_instruct_pix2pix(text_encoder, tokenizer, base_pipeline.scheduler),
        "sdxl": _create_sdxl_instruct_pix2pix(text_encoder, tokenizer),
        "sdedit": _create_stable_diffusion(text_encoder, tokenizer),
        "upscaler": _create_upscaler(text_encoder, tokenizer),
        "purifier": _create_ddpm(),
        "clip": _create_clip(text_encoder.config),
        "sam": create_sam(),
    }
    directories = {name: output_directory / name for name in models}
    for name, model in models.items():
        model.save_pretrained(directories[name])
    tokenizer.save_pretrained(directories["clip"])
    return directories | {"magicbrush": directories["editor"]}
