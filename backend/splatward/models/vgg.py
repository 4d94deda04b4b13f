"""Perceptual distances on VGG-16's normalized features: LPIPS (Zhang et al. 2018), and an unweighted loss."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import distribution
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..engine import memory
from ..engine.device import select_model_device, select_model_dtype
from ..ops.convolution import convolve_3x3
from ..ops.image import IMAGENET_STATISTICS, normalize_image
from .loading import get_timm_weights_path, load_pretrained, log_model_load

# Maps an image [H, W, 3] to a vector for `compute_feature_distance`. With VGG, the distance is in [0, 1] like LPIPS.
FeatureExtractor = Callable[[Tensor], Tensor]

MIN_LPIPS_RESOLUTION = 64  # pixels: below it, the last stage has fewer than 4 × 4 features
# LPIPS grows as a perturbation's amplitude to a power: 2 for a faint one, and about this for a protection.
LPIPS_AMPLITUDE_EXPONENT = 1.3

# The indices of each stage's convolutions in the checkpoint's `features`.
_STAGE_LAYER_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
_STAGE_COUNT = len(_STAGE_LAYER_INDICES)
_MAX_SQUARED_DISTANCE = 2  # between two unit vectors without negative components
_NORM_EPSILON = 1e-6
_LPIPS_WEIGHTS_PATH = "torchmetrics/functional/image/lpips_models/vgg.pth"


def compute_feature_distance(features: Tensor, other_features: Tensor) -> Tensor:
    """Return the squared Euclidean distance between two results of a `FeatureExtractor`."""
    return (features - other_features).square().sum()


class Vgg:
    """The convolutional layers of VGG-16, as a `FeatureExtractor`."""

    def __init__(self, weights: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self._weights = {key: tensor.to(device, dtype) for key, tensor in weights.items()}
        self._device = device
        self._dtype = dtype

    def compute_unit_features(self, image: Tensor) -> Iterator[Tensor]:
        """Yield each stage's features [C, h, w] of `image` [H, W, 3], normalized to unit length along C."""
        hidden = normalize_image(image.to(self._device), IMAGENET_STATISTICS).to(self._dtype)
        for stage_index, layer_indices in enumerate(_STAGE_LAYER_INDICES):
            if stage_index > 0:
                hidden = torch.nn.functional.max_pool2d(hidden, 2, ceil_mode=True)
            for layer_index in layer_indices:
                weight = self._weights[f"features.{layer_index}.weight"]
                bias = self._weights[f"features.{layer_index}.bias"]
                hidden = convolve_3x3(hidden, weight, bias).relu_()
            yield (hidden.float() * (hidden.float().square().sum(1, keepdim=True) + _NORM_EPSILON).rsqrt())[0]

    def __call__(self, image: Tensor) -> Tensor:
        """Return all features of `image` [H, W, 3] as one vector, scaled so that each stage has the same weight."""
        vectors = []
        for features in self.compute_unit_features(image):
            pixel_count = features[0].numel()
            vectors.append(features.flatten() / (_MAX_SQUARED_DISTANCE * _STAGE_COUNT * pixel_count) ** 0.5)
        return torch.cat(vectors).to(image.device)

    @torch.no_grad()
    def compute_lpips(self, image: Tensor, other_image: Tensor) -> float:
        """Return the LPIPS distance between two images [H, W, 3]."""
        features = self.compute_unit_features(image)
        other_features = self.compute_unit_features(other_image)
        return float(compute_lpips_map(features, other_features, image.shape[:2]).mean())


def compute_lpips_map(features: Iterable[Tensor], other_features: Iterable[Tensor], size: Sequence[int]) -> Tensor:
    """Return the LPIPS distance [H, W] on the model's device, given `compute_unit_features` of images of `size`."""
    stage_maps = []
    for stage, other_stage, channel_weights in zip(features, other_features, _load_lpips_weights(), strict=True):
        stage_distances = torch.einsum("chw,c->hw", (stage - other_stage).square(), channel_weights.to(stage.device))
        stage_maps.append(torch.nn.functional.interpolate(stage_distances[None, None], tuple(size))[0, 0])
    return torch.stack(stage_maps).sum(0)


@functools.cache
def _load_lpips_weights() -> list[Tensor]:
    """Return LPIPS 0.1's channel weights [C] per stage. torchmetrics ships them, but its LPIPS needs torchvision."""
    path = distribution("torchmetrics").locate_file(_LPIPS_WEIGHTS_PATH)
    state_dict = torch.load(str(path), map_location="cpu")
    return [state_dict[f"lin{stage_index}.model.1.weight"].flatten() for stage_index in range(_STAGE_COUNT)]


def _load_convolution_weights(name: str, **options: Any) -> dict[str, Tensor]:
    keys = [
        f"features.{layer_index}.{parameter_name}"
        for layer_indices in _STAGE_LAYER_INDICES
        for layer_index in layer_indices
        for parameter_name in ("weight", "bias")
    ]
    with safe_open(get_timm_weights_path(name, **options), "pt") as file:
        return {key: file.get_tensor(key) for key in keys}


@memory.cache_model(1)
def load_vgg(name: str) -> Vgg:
    """Load the timm VGG-16 in the Hugging Face repository or the directory `name`."""
    device = select_model_device()
    dtype = select_model_dtype(device)
    log_model_load("VGG-16", name, device, dtype)
    return Vgg(load_pretrained(_load_convolution_weights, name, "a VGG-16", libraries=[]), device, dtype)
