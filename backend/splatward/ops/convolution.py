"""Frozen 3×3 convolutions by Winograd's algorithm (Lavin and Gray 2016), for a CPU that computes in float32.

Torch includes NNPACK's F(6×6, 3×3), which needs a fifth of the multiplications of a direct convolution, but selects it
only for batches of 16 or more, and never for the backward pass. Its Windows builds have no NNPACK.
"""

import functools
from typing import Any, TypeGuard

import torch
from torch import Tensor

# NNPACK transforms the weights in every call. Below these sizes, that costs more than it saves.
_MIN_PIXEL_COUNT = 24 * 24
_MIN_CHANNEL_COUNT = 32
_PADDING = (1, 1)


def is_winograd_supported(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `convolve_3x3` uses Winograd's algorithm for large inputs of `dtype` on `device`."""
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.nnpack.is_available()


class _WinogradConvolution(torch.autograd.Function):
    """Differentiable in its input only."""

    @staticmethod
    def forward(context: Any, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return torch.ops.aten._nnpack_spatial_convolution(batch, weight, bias, _PADDING)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        adjoint_weight = weight.transpose(0, 1).flip(2, 3).contiguous()  # [C_in, C_out, 3, 3]
        input_gradient = torch.ops.aten._nnpack_spatial_convolution(
            gradient.contiguous(), adjoint_weight, None, _PADDING
        )
        return input_gradient, None, None


def convolve_3x3(batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `batch` [B, C_in, H, W], padded by one zero, with the constant `weight` [C_out, C_in, 3, 3]."""
    if is_winograd_supported(batch.device, batch.dtype):
        batch = batch.contiguous()  # NNPACK's layout. Later layers keep it, which saves a copy in each of them.
        if batch.shape[2] * batch.shape[3] >= _MIN_PIXEL_COUNT and min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT:
            return _WinogradConvolution.apply(batch, weight, bias)
    return torch.nn.functional.conv2d(batch, weight, bias, padding=_PADDING)


def _is_plain_3x3(module: torch.nn.Module) -> TypeGuard[torch.nn.Conv2d]:
    if type(module) is not torch.nn.Conv2d:
        return False
    geometry = (module.kernel_size, module.stride, module.padding, module.dilation, module.groups, module.padding_mode)
    return geometry == ((3, 3), (1, 1), _PADDING, (1, 1), 1, "zeros")


def optimize_convolutions(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Give the 2D convolutions of the frozen `model` the fastest algorithm and memory layout for `device`."""
    if not is_winograd_supported(device, dtype):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return
    for module in filter(_is_plain_3x3, model.modules()):
        forward = functools.partial(convolve_3x3, weight=module.weight, bias=module.bias)
        module.forward = forward  # type: ignore[method-assign]
