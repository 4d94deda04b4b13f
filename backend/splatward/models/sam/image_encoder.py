"""SAM's image encoder, run with gradients on a patch grid of any size."""

import functools
from typing import Any

import torch
from torch import Tensor


def _gather_relative_positions(table: Tensor, size: int) -> Tensor:
    """Return the embedding [size, size, C] of each query's offset from each key. Offset 0 is the middle of `table`."""
    positions = torch.arange(size, device=table.device)
    return table[positions[:, None] - positions + len(table) // 2]


def _compute_attention(attention: Any, hidden_states: Tensor) -> tuple[Tensor, None]:
    """Replace the `forward` of transformers' attention, which stretches the position tables to fit a smaller grid."""
    batch_size, height, width, _ = hidden_states.shape
    qkv = attention.qkv(hidden_states).view(batch_size, height, width, 3, attention.num_attention_heads, -1)
    queries, keys, values = qkv.permute(3, 0, 4, 1, 2, 5)  # [B, heads, H, W, C] each

    # With a gradient through the bias, torch replaces its fused attention with one that is several times slower.
    detached_queries = queries.detach()
    row_embeddings = _gather_relative_positions(attention.rel_pos_h, height)
    column_embeddings = _gather_relative_positions(attention.rel_pos_w, width)
    # Both terms are made contiguous, because otherwise `reshape` would copy their much larger sum.
    row_bias = torch.einsum("bnhwc,hkc->bnhwk", detached_queries, row_embeddings).contiguous()
    column_bias = torch.einsum("bnhwc,wkc->bnhwk", detached_queries, column_embeddings).contiguous()
    bias = (row_bias[..., None] + column_bias[..., None, :]).reshape(batch_size, -1, height * width, height * width)
    output = torch.nn.functional.scaled_dot_product_attention(
        queries.flatten(2, 3), keys.flatten(2, 3), values.flatten(2, 3), attn_mask=bias
    )
    return attention.proj(output.transpose(1, 2).reshape(batch_size, height, width, -1)), None


def patch_attention_layers(encoder: Any) -> None:
    """Make each attention layer of transformers' `encoder` accept a cropped patch grid."""
    for layer in encoder.layers:
        layer.attn.forward = functools.partial(_compute_attention, layer.attn)


def encode_patches(encoder: Any, pixel_values: Tensor, patch_rows: slice, patch_columns: slice) -> Tensor:
    """Return the features [1, C, h, w] of the given patches of `pixel_values` [1, 3, H, W], ignoring all others."""
    hidden_states = (encoder.patch_embed(pixel_values) + encoder.pos_embed)[:, patch_rows, patch_columns]
    for layer in encoder.layers:
        hidden_states = layer(hidden_states)
    return encoder.neck(hidden_states)
