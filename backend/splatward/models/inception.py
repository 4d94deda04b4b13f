"""Inception v3 (Szegedy et al. 2016) without its classifiers. FID compares its pooled features.

The attribute names are the keys of timm's checkpoint.
"""

from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from ..engine import memory
from ..engine.device import select_model_device
from ..ops.image import resize_image
from .loading import get_timm_weights_path, load_pretrained, load_state_dict, log_model_load

_INPUT_SIZE = 299
_BATCH_NORM_EPSILON = 1e-3
_CLASSIFIER_KEY_PREFIXES = ("fc.", "AuxLogits.")


class _ConvUnit(nn.Module):
    """A convolution, a batch normalization and a ReLU. With `padded`, the output has the input's size."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: tuple[int, int], *, stride: int = 1, padded: bool = True
    ) -> None:
        super().__init__()
        padding = (kernel_size[0] // 2, kernel_size[1] // 2) if padded else 0
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.bn = nn.BatchNorm2d(out_channels, eps=_BATCH_NORM_EPSILON)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.bn(self.conv(hidden)).relu()


def _create_downsampling_unit(in_channels: int, out_channels: int) -> _ConvUnit:
    return _ConvUnit(in_channels, out_channels, (3, 3), stride=2, padded=False)


def _apply_layers(hidden: Tensor, *layers: nn.Module) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


def _apply_average_pool(hidden: Tensor) -> Tensor:
    return functional.avg_pool2d(hidden, kernel_size=3, stride=1, padding=1)


def _apply_max_pool(hidden: Tensor) -> Tensor:
    return functional.max_pool2d(hidden, kernel_size=3, stride=2)


class _Block35(nn.Module):
    """The block on the 35×35 grid, with 224 + `pool_channels` output channels."""

    def __init__(self, in_channels: int, pool_channels: int) -> None:
        super().__init__()
        self.branch1x1 = _ConvUnit(in_channels, 64, (1, 1))
        self.branch5x5_1 = _ConvUnit(in_channels, 48, (1, 1))
        self.branch5x5_2 = _ConvUnit(48, 64, (5, 5))
        self.branch3x3dbl_1 = _ConvUnit(in_channels, 64, (1, 1))
        self.branch3x3dbl_2 = _ConvUnit(64, 96, (3, 3))
        self.branch3x3dbl_3 = _ConvUnit(96, 96, (3, 3))
        self.branch_pool = _ConvUnit(in_channels, pool_channels, (1, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        branches = [
            self.branch1x1(hidden),
            _apply_layers(hidden, self.branch5x5_1, self.branch5x5_2),
            _apply_layers(hidden, self.branch3x3dbl_1, self.branch3x3dbl_2, self.branch3x3dbl_3),
            self.branch_pool(_apply_average_pool(hidden)),
        ]
        return torch.cat(branches, dim=1)


class _Reduction35(nn.Module):
    """The reduction from 288 channels at 35×35 to 768 at 17×17."""

    def __init__(self) -> None:
        super().__init__()
        self.branch3x3 = _create_downsampling_unit(288, 384)
        self.branch3x3dbl_1 = _ConvUnit(288, 64, (1, 1))
        self.branch3x3dbl_2 = _ConvUnit(64, 96, (3, 3))
        self.branch3x3dbl_3 = _create_downsampling_unit(96, 96)

    def forward(self, hidden: Tensor) -> Tensor:
        branches = [
            self.branch3x3(hidden),
            _apply_layers(hidden, self.branch3x3dbl_1, self.branch3x3dbl_2, self.branch3x3dbl_3),
            _apply_max_pool(hidden),
        ]
        return torch.cat(branches, dim=1)


class _Block17(nn.Module):
    """The block of 768 channels on the 17×17 grid, with factorized 7×7 convolutions of `inner_channels`."""

    def __init__(self, inner_channels: int) -> None:
        super().__init__()
        self.branch1x1 = _ConvUnit(768, 192, (1, 1))
        self.branch7x7_1 = _ConvUnit(768, inner_channels, (1, 1))
        self.branch7x7_2 = _ConvUnit(inner_channels, inner_channels, (1, 7))
        self.branch7x7_3 = _ConvUnit(inner_channels, 192, (7, 1))
        self.branch7x7dbl_1 = _ConvUnit(768, inner_channels, (1, 1))
        self.branch7x7dbl_2 = _ConvUnit(inner_channels, inner_channels, (7, 1))
        self.branch7x7dbl_3 = _ConvUnit(inner_channels, inner_channels, (1, 7))
        self.branch7x7dbl_4 = _ConvUnit(inner_channels, inner_channels, (7, 1))
        self.branch7x7dbl_5 = _ConvUnit(inner_channels, 192, (1, 7))
        self.branch_pool = _ConvUnit(768, 192, (1, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        first_7x7 = _apply_layers(hidden, self.branch7x7dbl_1, self.branch7x7dbl_2, self.branch7x7dbl_3)
        branches = [
            self.branch1x1(hidden),
            _apply_layers(hidden, self.branch7x7_1, self.branch7x7_2, self.branch7x7_3),
            _apply_layers(first_7x7, self.branch7x7dbl_4, self.branch7x7dbl_5),
            self.branch_pool(_apply_average_pool(hidden)),
        ]
        return torch.cat(branches, dim=1)


class _Reduction17(nn.Module):
    """The reduction from 768 channels at 17×17 to 1280 at 8×8."""

    def __init__(self) -> None:
        super().__init__()
        self.branch3x3_1 = _ConvUnit(768, 192, (1, 1))
        self.branch3x3_2 = _create_downsampling_unit(192, 320)
        self.branch7x7x3_1 = _ConvUnit(768, 192, (1, 1))
        self.branch7x7x3_2 = _ConvUnit(192, 192, (1, 7))
        self.branch7x7x3_3 = _ConvUnit(192, 192, (7, 1))
        self.branch7x7x3_4 = _create_downsampling_unit(192, 192)

    def forward(self, hidden: Tensor) -> Tensor:
        branches = [
            _apply_layers(hidden, self.branch3x3_1, self.branch3x3_2),
            _apply_layers(hidden, self.branch7x7x3_1, self.branch7x7x3_2, self.branch7x7x3_3, self.branch7x7x3_4),
            _apply_max_pool(hidden),
        ]
        return torch.cat(branches, dim=1)


class _Block8(nn.Module):
    """The block on the 8×8 grid, whose 1×3 and 3×1 convolutions run in parallel. It has 2048 output channels."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.branch1x1 = _ConvUnit(in_channels, 320, (1, 1))
        self.branch3x3_1 = _ConvUnit(in_channels, 384, (1, 1))
        self.branch3x3_2a = _ConvUnit(384, 384, (1, 3))
        self.branch3x3_2b = _ConvUnit(384, 384, (3, 1))
        self.branch3x3dbl_1 = _ConvUnit(in_channels, 448, (1, 1))
        self.branch3x3dbl_2 = _ConvUnit(448, 384, (3, 3))
        self.branch3x3dbl_3a = _ConvUnit(384, 384, (1, 3))
        self.branch3x3dbl_3b = _ConvUnit(384, 384, (3, 1))
        self.branch_pool = _ConvUnit(in_channels, 192, (1, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        shallow_hidden = self.branch3x3_1(hidden)
        deep_hidden = _apply_layers(hidden, self.branch3x3dbl_1, self.branch3x3dbl_2)
        branches = [
            self.branch1x1(hidden),
            self.branch3x3_2a(shallow_hidden),
            self.branch3x3_2b(shallow_hidden),
            self.branch3x3dbl_3a(deep_hidden),
            self.branch3x3dbl_3b(deep_hidden),
            self.branch_pool(_apply_average_pool(hidden)),
        ]
        return torch.cat(branches, dim=1)


class Inception(nn.Module):
    """The feature extractor of Inception v3."""

    def __init__(self) -> None:
        super().__init__()
        self.Conv2d_1a_3x3 = _create_downsampling_unit(3, 32)
        self.Conv2d_2a_3x3 = _ConvUnit(32, 32, (3, 3), padded=False)
        self.Conv2d_2b_3x3 = _ConvUnit(32, 64, (3, 3))
        self.Conv2d_3b_1x1 = _ConvUnit(64, 80, (1, 1))
        self.Conv2d_4a_3x3 = _ConvUnit(80, 192, (3, 3), padded=False)
        self.Mixed_5b = _Block35(192, pool_channels=32)
        self.Mixed_5c = _Block35(256, pool_channels=64)
        self.Mixed_5d = _Block35(288, pool_channels=64)
        self.Mixed_6a = _Reduction35()
        self.Mixed_6b = _Block17(inner_channels=128)
        self.Mixed_6c = _Block17(inner_channels=160)
        self.Mixed_6d = _Block17(inner_channels=160)
        self.Mixed_6e = _Block17(inner_channels=192)
        self.Mixed_7a = _Reduction17()
        self.Mixed_7b = _Block8(1280)
        self.Mixed_7c = _Block8(2048)

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        """Return the pooled features [2048] of `image` [H, W, 3], on the CPU."""
        pixels = 2 * resize_image(image.clamp(0, 1), _INPUT_SIZE, _INPUT_SIZE) - 1
        hidden = pixels.permute(2, 0, 1)[None].to(self.Conv2d_1a_3x3.conv.weight.device)
        hidden = _apply_max_pool(_apply_layers(hidden, self.Conv2d_1a_3x3, self.Conv2d_2a_3x3, self.Conv2d_2b_3x3))
        hidden = _apply_max_pool(_apply_layers(hidden, self.Conv2d_3b_1x1, self.Conv2d_4a_3x3))
        hidden = _apply_layers(hidden, self.Mixed_5b, self.Mixed_5c, self.Mixed_5d, self.Mixed_6a)
        hidden = _apply_layers(hidden, self.Mixed_6b, self.Mixed_6c, self.Mixed_6d, self.Mixed_6e, self.Mixed_7a)
        hidden = _apply_layers(hidden, self.Mixed_7b, self.Mixed_7c)
        return hidden.mean((0, 2, 3)).cpu()


def _load_network(name: str, **options: Any) -> Inception:
    checkpoint = load_file(get_timm_weights_path(name, **options))
    state_dict = {key: tensor for key, tensor in checkpoint.items() if not key.startswith(_CLASSIFIER_KEY_PREFIXES)}
    with torch.device("meta"):  # This skips the random initialization.
        network = Inception()
    load_state_dict(network, state_dict, assign=True)
    return network


@memory.cache_model(1)
def load_inception(name: str) -> Inception:
    """Load the timm Inception v3 in the Hugging Face repository or the directory `name`."""
    device = select_model_device()
    log_model_load("Inception v3", name, device, torch.float32)
    network = load_pretrained(_load_network, name, "an Inception v3", libraries=[])
    return network.requires_grad_(False).eval().to(device, torch.float32)
