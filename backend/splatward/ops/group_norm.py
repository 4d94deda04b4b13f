"""A frozen group normalization (Wu and He 2018) with a fast backward pass for channels-last tensors on a CPU.

On large feature maps, torch's own backward pass takes over twenty times as long in that layout as in the default one.
"""

import functools
from typing import Any

import torch
from torch import Tensor


class _ChannelsLastGroupNorm(torch.autograd.Function):
    """Differentiable in its input only, which is one image [1, C, H, W]."""

    @staticmethod
    def forward(context: Any, batch: Tensor, layer: torch.nn.GroupNorm) -> Tensor:
        _, channel_count, height, width = batch.shape
        weight = layer.weight.float()  # With float32 parameters, the statistics are float32 too.
        output, means, inverse_stds = torch.native_group_norm(
            batch, weight, layer.bias.float(), 1, channel_count, height * width, layer.num_groups, layer.eps
        )
        context.save_for_backward(batch, weight, means[0], inverse_stds[0])
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        batch, weight, group_means, group_inverse_stds = context.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        group_size = len(weight) // len(group_means)
        means = group_means.repeat_interleave(group_size)  # [C]
        inverse_stds = group_inverse_stds.repeat_interleave(group_size)
        # Batch normalization's kernel sums the gradient over each channel, with and without the normalized input.
        _, product_sums, gradient_sums = torch.ops.aten.native_batch_norm_backward(
            gradient, batch, weight, None, None, means, inverse_stds, True, 0.0, [False, True, True]
        )

        def compute_group_means(sums: Tensor) -> Tensor:
            return (weight * sums).view(-1, group_size).mean(1).repeat_interleave(group_size) / batch[0, 0].numel()

        input_scales = -compute_group_means(product_sums) * inverse_stds.square()
        offsets = -compute_group_means(gradient_sums) * inverse_stds - input_scales * means
        coefficients = torch.stack([weight * inverse_stds, input_scales, offsets]).to(batch.dtype)
        gradient_scales, input_scales, offsets = coefficients[..., None, None]  # [C, 1, 1] each
        return (batch * input_scales).add_(offsets).addcmul_(gradient, gradient_scales), None


def _normalize_groups(layer: torch.nn.GroupNorm, batch: Tensor) -> Tensor:
    is_single_image = batch.dim() == 4 and len(batch) == 1
    if batch.requires_grad and is_single_image and batch.is_contiguous(memory_format=torch.channels_last):
        return _ChannelsLastGroupNorm.apply(batch, layer)
    return torch.nn.GroupNorm.forward(layer, batch)


def optimize_group_norms(model: torch.nn.Module) -> None:
    """Give the group normalizations of the frozen `model`, which is on the CPU, the faster backward pass."""
    for module in model.modules():
        if type(module) is torch.nn.GroupNorm and module.affine:
            module.forward = functools.partial(_normalize_groups, module)  # type: ignore[method-assign]
