"""FLUX.2 klein, FLUX.1 Kontext and Qwen-Image-Edit, in their real pipeline classes with small random weights."""

import json

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from . import tiny_editor, tiny_models

_HIDDEN_SIZE = 8
_LATENT_CHANNEL_COUNT = 2
_PATCH_CHANNEL_COUNT = 4 * _LATENT_CHANNEL_COUNT
_KLEIN_TEXT_LAYER_COUNT = 27  # The pipeline reads the outputs of layers 9, 18 and 27.
_QWEN_SPECIAL_TOKENS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_VOCABULARY = {token: index for index, token in enumerate(_QWEN_SPECIAL_TOKENS + sorted(ByteLevel.alphabet()))}
_LANGUAGE_MODEL_CONFIG = {
    "vocab_size": len(_QWEN_VOCABULARY),
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": _HIDDEN_SIZE,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_TRANSFORMER_CONFIG = {
    "in_channels": _PATCH_CHANNEL_COUNT,
    "num_layers": 1,
    "attention_head_dim": 16,
    "num_attention_heads": 1,
}


def _create_qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer(_QWEN_VOCABULARY, [], extra_special_tokens=_QWEN_SPECIAL_TOKENS)
    tokenizer.chat_template = "{{ messages[0].content }}"
    return tokenizer


def _create_scheduler():
    return diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)


def _save_flux2_klein(directory):
    text_config = transformers.Qwen3Config(
        num_hidden_layers=_KLEIN_TEXT_LAYER_COUNT, head_dim=_HIDDEN_SIZE, **_LANGUAGE_MODEL_CONFIG
    )
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(4,) * 4,
        layers_per_block=1,
        norm_num_groups=1,
        latent_channels=_LATENT_CHANNEL_COUNT,
        mid_block_add_attention=False,
    )
    transformer = diffusers.Flux2Transformer2DModel(
        num_single_layers=1,
        joint_attention_dim=3 * _HIDDEN_SIZE,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
        **_TRANSFORMER_CONFIG,
    )
    text_encoder = transformers.Qwen3ForCausalLM(text_config)
    diffusers.Flux2KleinPipeline(
        _create_scheduler(), vae, text_encoder, _create_qwen_tokenizer(), transformer, is_distilled=True
    ).save_pretrained(directory)


def _save_flux_kontext(directory):
    clip_pipeline = tiny_editor.create_pipeline()
    t5_tokens = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    t5_config = transformers.T5Config(
        vocab_size=len(t5_tokens), d_model=_HIDDEN_SIZE, d_kv=4, d_ff=4, num_layers=1, num_heads=1
    )
    vae_config = dict(tiny_models.create_vae(3).config) | {"block_out_channels": (2,) * 4}
    diffusers.FluxKontextPipeline(
        scheduler=_create_scheduler(),
        vae=diffusers.AutoencoderKL.from_config(
            {key: value for key, value in vae_config.items() if not key.startswith("_")},
            latent_channels=_LATENT_CHANNEL_COUNT,
            shift_factor=0.1,
        ),
        text_encoder=clip_pipeline.text_encoder,
        tokenizer=clip_pipeline.tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5_config),
        tokenizer_2=transformers.T5Tokenizer(vocab=[(token, -1.0) for token in t5_tokens], extra_ids=0),
        transformer=diffusers.FluxTransformer2DModel(
            num_single_layers=0,
            joint_attention_dim=_HIDDEN_SIZE,
            pooled_projection_dim=clip_pipeline.text_encoder.config.hidden_size,
            axes_dims_rope=(4, 6, 6),
            guidance_embeds=True,
            **_TRANSFORMER_CONFIG,
        ),
    ).save_pretrained(directory)


def _save_qwen_image_edit(directory):
    rope_parameters = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    text_encoder_config = transformers.Qwen2_5_VLConfig(
        text_config={"num_hidden_layers": 1, "rope_parameters": rope_parameters, **_LANGUAGE_MODEL_CONFIG},
        vision_config={
            "depth": 1,
            "hidden_size": _HIDDEN_SIZE,
            "intermediate_size": _HIDDEN_SIZE,
            "out_hidden_size": _HIDDEN_SIZE,
            "num_heads": 1,
        },
        **{f"{name}_token_id": index for index, name in enumerate(["vision_start", "vision_end", "image", "video"], 1)},
    )
    tokenizer = _create_qwen_tokenizer()
    diffusers.QwenImageEditPlusPipeline(
        scheduler=_create_scheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=2,
            z_dim=_LATENT_CHANNEL_COUNT,
            dim_mult=[1, 1, 1, 1],
            num_res_blocks=1,
            latents_mean=[0.0] * _LATENT_CHANNEL_COUNT,
            latents_std=[1.0] * _LATENT_CHANNEL_COUNT,
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(text_encoder_config),
        tokenizer=tokenizer,
        processor=None,
        transformer=diffusers.QwenImageTransformer2DModel(
            out_channels=_LATENT_CHANNEL_COUNT,
            joint_attention_dim=_HIDDEN_SIZE,
            axes_dims_rope=(4, 6, 6),
            **_TRANSFORMER_CONFIG,
        ),
    ).save_pretrained(directory)
    # The processor's class can't be constructed without torchvision, so its files are written as the hub has them.
    tokenizer.save_pretrained(directory / "processor")
    processor_config = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen2VLProcessor",
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }
    (directory / "processor/preprocessor_config.json").write_text(json.dumps(processor_config))
    index_path = directory / "model_index.json"
    index = json.loads(index_path.read_text()) | {"processor": ["transformers", "Qwen2VLProcessor"]}
    index_path.write_text(json.dumps(index))


_SAVE_FUNCTIONS = {
    "flux2-klein": _save_flux2_klein,
    "flux-kontext": _save_flux_kontext,
    "qwen-image-edit": _save_qwen_image_edit,
}


def save_pipeline(name, parent_directory):
    """Save the editor with the short name `name` in the hub's layout, and return its directory."""
    torch.manual_seed(0)
    directory = parent_directory / f"tiny-{name}"
    _SAVE_FUNCTIONS[name](directory)
    return directory
