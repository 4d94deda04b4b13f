"""Conversion of a `segment-anything` checkpoint to transformers' SAM, since that package needs torchvision."""

import pickle
import re
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splatward_core.errors import ModelLoadError

from ...engine.memory import is_out_of_memory_error
from ..loading import WRONG_KIND_REASON, load_state_dict

_MLP_RATIO = 4
_HEAD_LAYER_PATTERN = r"(mlps\.\d+|prediction_head)\.layers\."
_FOURIER_MATRIX_KEY = "prompt_encoder.shared_embedding.positional_embedding"
_POSITION_EMBEDDING_KEY = "vision_encoder.pos_embed"
_RELATIVE_POSITION_KEY = "vision_encoder.layers.{}.attn.rel_pos_h"
# `torch.load` raises any of these for a damaged or foreign file, depending on the byte at which its parser fails.
_DESERIALIZATION_ERRORS = (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, ValueError, struct.error)
# Regular expressions and their replacements, which are applied in order.
_KEY_REPLACEMENTS = {
    r"^image_encoder": "vision_encoder",
    r"\.blocks\.": ".layers.",
    r"patch_embed\.proj": "patch_embed.projection",
    r"\.norm": ".layer_norm",
    r"(neck|mask_downscaling)\.0": r"\1.conv1",
    r"(neck|mask_downscaling)\.1": r"\1.layer_norm1",
    r"neck\.2": "neck.conv2",
    r"neck\.3": "neck.layer_norm2",
    r"mask_downscaling\.3": "mask_downscaling.conv2",
    r"mask_downscaling\.4": "mask_downscaling.layer_norm2",
    r"mask_downscaling\.6": "mask_downscaling.conv3",
    r"mask_downscaling": "mask_embed",
    r"point_embeddings": "point_embed",
    r".*positional_encoding_gaussian_matrix": _FOURIER_MATRIX_KEY,
    r"output_upscaling\.0": "upscale_conv1",
    r"output_upscaling\.1": "upscale_layer_norm",
    r"output_upscaling\.3": "upscale_conv2",
    _HEAD_LAYER_PATTERN + "0": r"\1.proj_in",
    _HEAD_LAYER_PATTERN + "1": r"\1.layers.0",
    _HEAD_LAYER_PATTERN + "2": r"\1.proj_out",
}


def convert_key(key: str) -> str:
    """Return transformers' name for a key of a `segment-anything` state dict."""
    for pattern, replacement in _KEY_REPLACEMENTS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the checkpoint's tensors under transformers' keys."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except _DESERIALIZATION_ERRORS as error:
        if is_out_of_memory_error(error):
            raise
        raise ModelLoadError("it is damaged, or is not a PyTorch checkpoint") from error
    if not isinstance(checkpoint, dict):
        raise ModelLoadError(WRONG_KIND_REASON)
    state_dict = {convert_key(str(key)): tensor for key, tensor in checkpoint.items()}
    if not {_FOURIER_MATRIX_KEY, _POSITION_EMBEDDING_KEY, _RELATIVE_POSITION_KEY.format(0)} <= state_dict.keys():
        raise ModelLoadError(WRONG_KIND_REASON)
    state_dict["shared_image_embedding.positional_embedding"] = state_dict[_FOURIER_MATRIX_KEY]
    return state_dict


def _infer_vision_config(state_dict: dict[str, Tensor]) -> dict[str, Any]:
    """Derive the image encoder's config from tensor shapes, which is all that distinguishes ViT-B, L and H."""
    _, grid_size, _, hidden_size = state_dict[_POSITION_EMBEDDING_KEY].shape
    tables: list[Tensor] = []  # [2 * window size - 1, head size] for each layer
    while _RELATIVE_POSITION_KEY.format(len(tables)) in state_dict:
        tables.append(state_dict[_RELATIVE_POSITION_KEY.format(len(tables))])
    return {
        "hidden_size": hidden_size,
        "mlp_dim": _MLP_RATIO * hidden_size,
        "num_hidden_layers": len(tables),
        "num_attention_heads": hidden_size // tables[0].shape[1],
        "global_attn_indexes": [index for index, table in enumerate(tables) if len(table) == 2 * grid_size - 1],
    }


def load_checkpoint(path: Path) -> Any:
    """Return the `segment-anything` checkpoint at `path` as a transformers `SamModel`."""
    from transformers import SamConfig, SamModel

    state_dict = _read_state_dict(path)
    model = SamModel(SamConfig(vision_config=_infer_vision_config(state_dict)))
    load_state_dict(model, state_dict)
    return model
