"""The channels-last group normalization against torch's in float64."""

import copy

import pytest
import torch

from splatward.ops.group_norm import optimize_group_norms


@pytest.mark.parametrize(("dtype", "max_relative_error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("seed", range(3))
def test_output_and_gradient_equal_those_of_torch(seed, dtype, max_relative_error):
    torch.manual_seed(seed)
    layer = torch.nn.GroupNorm(4, 8 * (seed + 1)).requires_grad_(False)
    layer.weight.normal_()
    layer.bias.normal_()
    layer.to(dtype)
    reference = copy.deepcopy(layer).double()
    batch = (2 * torch.randn(1, 9, 13, layer.num_channels) + 3).to(dtype).permute(0, 3, 1, 2).requires_grad_()
    output_gradient = (torch.randn(batch.shape) + batch.detach() / 4).to(dtype)
    reference_batch = batch.detach().double().contiguous().requires_grad_()

    optimize_group_norms(layer)
    output = layer(batch)
    output.backward(output_gradient)
    expected = reference(reference_batch)
    expected.backward(output_gradient.double())

    assert "ChannelsLast" in output.grad_fn.name()
    assert (output - expected).norm() < max_relative_error * expected.norm()
    assert (batch.grad - reference_batch.grad).norm() < max_relative_error * reference_batch.grad.norm()
