"""DGE's replacement of a UNet's self-attention: the key views attend to each other, and every view copies from them."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from .epipolar import GridShape, compute_epipolar_mask

_NEIGHBOR_COUNT = 2
_MIN_DISTANCE_SUM = 1e-12


class KeyNeighbor(NamedTuple):
    key_index: int
    weight: float


def find_key_neighbors(camera: Camera, key_cameras: Sequence[Camera]) -> list[KeyNeighbor]:
    """Return the two keys that are nearest to `camera`. The nearer one has the weight sigmoid(d₂ / (d₁ + d₂))."""
    distances = np.array([np.linalg.norm(key.position - camera.position) for key in key_cameras])
    indices = distances.argsort(kind="stable")[:_NEIGHBOR_COUNT].tolist()
    if len(indices) == 1:
        return [KeyNeighbor(indices[0], 1.0)]
    weight = float(1 / (1 + np.exp(-distances[indices[1]] / max(distances[indices].sum(), _MIN_DISTANCE_SUM))))
    return [KeyNeighbor(indices[0], weight), KeyNeighbor(indices[1], 1 - weight)]


class KeyViewAttention:
    """The state of one denoising step, which all self-attention layers share.

    After `start_key_pass`, the UNet takes a batch [B × K] of B guidance branches and K key views. After
    `start_view_pass`, it takes the batch [B] of one view. After `reset`, its attention is ordinary.
    """

    def __init__(self, latent_shape: GridShape) -> None:
        rows, columns = latent_shape
        self._grid_shapes = {1: (1, 1)}  # by token count
        while rows * columns > 1:  # Each of the UNet's levels halves the sides, and rounds up.
            self._grid_shapes[rows * columns] = (rows, columns)
            rows, columns = (rows + 1) // 2, (columns + 1) // 2
        self.reset()

    def reset(self) -> None:
        """Release the keys, and leave the attention unchanged."""
        self._key_cameras: Sequence[Camera] = ()
        self._camera: Camera | None = None
        self._key_tokens: dict[Any, Tensor] = {}  # [K, T, C] by layer, normalized
        self._key_outputs: dict[Any, Tensor] = {}  # [B, K, T, C] by layer

    def start_key_pass(self, key_cameras: Sequence[Camera]) -> None:
        """Make each key view attend to all of them, and record the tokens and the outputs."""
        self.reset()
        self._key_cameras = key_cameras

    def start_view_pass(self, camera: Camera) -> None:
        """Make each token of the view of `camera` take the output of its best match in the nearest keys."""
        self._camera = camera
        self._compute_mask = functools.cache(functools.partial(compute_epipolar_mask, camera))

    def attend(self, processor: Any, layer: Any, tokens: Tensor) -> Tensor:
        """Return the output [N, T, C] of the self-attention `layer`, whose own `processor` is given."""
        if not self._key_cameras:
            return processor(layer, tokens)
        if self._camera is None:
            return self._attend_to_keys(processor, layer, tokens)
        return self._copy_from_keys(self._camera, layer, tokens)

    def _attend_to_keys(self, processor: Any, layer: Any, tokens: Tensor) -> Tensor:
        tokens = tokens.unflatten(0, (-1, len(self._key_cameras)))  # [B, K, T, C]
        context = tokens.flatten(1, 2)
        # One key at a time, because some devices store the whole attention matrix.
        outputs = torch.stack([processor(layer, key, encoder_hidden_states=context) for key in tokens.unbind(1)], dim=1)
        self._key_tokens[layer] = _compute_matching_features(tokens)
        self._key_outputs[layer] = outputs
        return outputs.flatten(0, 1)

    def _copy_from_keys(self, camera: Camera, layer: Any, tokens: Tensor) -> Tensor:
        features = _compute_matching_features(tokens)  # [T, C]
        grid_shape = self._grid_shapes[len(features)]
        output = torch.zeros_like(tokens)
        for key_index, weight in find_key_neighbors(camera, self._key_cameras):
            similarities = features @ self._key_tokens[layer][key_index].T  # [T, T]
            mask = self._compute_mask(self._key_cameras[key_index], grid_shape, tokens.device)
            match_indices = similarities.masked_fill_(~mask, -torch.inf).argmax(1)
            output += weight * self._key_outputs[layer][:, key_index, match_indices]
        return output


def _compute_matching_features(tokens: Tensor) -> Tensor:
    """Return unit vectors [..., C] from the middle branch of `tokens` [B, ..., C].

    With guidance, that branch has the source image and no prompt. Its matches are used for all branches.
    """
    return torch.nn.functional.normalize(tokens[len(tokens) // 2].float(), dim=-1)


class _AttentionProcessor:
    """A diffusers attention processor that defers to a `KeyViewAttention`."""

    def __init__(self, attention: KeyViewAttention, original_processor: Any) -> None:
        self._attention = attention
        self._original_processor = original_processor

    def __call__(self, layer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        return self._attention.attend(self._original_processor, layer, hidden_states)


@contextmanager
def attach_key_view_attention(unet: torch.nn.Module, latent_shape: GridShape) -> Iterator[KeyViewAttention]:
    """Route the self-attention of `unet` through a new `KeyViewAttention` for the duration of the context."""
    attention = KeyViewAttention(latent_shape)
    layers: list[Any] = [module for name, module in unet.named_modules() if name.endswith(".attn1")]
    original_processors = [layer.processor for layer in layers]
    try:
        for layer, processor in zip(layers, original_processors, strict=True):
            layer.set_processor(_AttentionProcessor(attention, processor))
        yield attention
    finally:
        for layer, processor in zip(layers, original_processors, strict=True):
            layer.set_processor(processor)
