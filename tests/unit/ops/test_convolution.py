"""Winograd convolutions against torch's direct convolution in float64."""

import copy

import numpy as np
import pytest
import torch

from splatward.ops.convolution import convolve_3x3, is_winograd_supported, optimize_convolutions

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(not is_winograd_supported(CPU, torch.float32), reason="torch has no NNPACK here")


def compute_output_and_gradient(function, batch, output_gradient):
    batch = batch.detach().requires_grad_()
    output = function(batch)
    return output.detach(), torch.autograd.grad(output, batch, output_gradient.to(output.dtype))[0]


@pytest.mark.parametrize("seed", range(6))
def test_output_and_gradient_equal_the_direct_convolution(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    input_channels, output_channels, height, width = rng.integers(32, 50, 4).tolist()
    batch_size = 1 + seed % 2
    batch = torch.randn(batch_size, height, width, input_channels).permute(0, 3, 1, 2)
    weight = torch.randn(output_channels, input_channels, 3, 3) / 20
    bias = torch.randn(output_channels) if seed % 3 else None
    output_gradient = torch.randn(batch_size, output_channels, height, width)

    def convolve_directly(batch):
        return torch.nn.functional.conv2d(batch, weight.double(), None if bias is None else bias.double(), padding=1)

    expected = compute_output_and_gradient(convolve_directly, batch.double(), output_gradient)
    actual = compute_output_and_gradient(lambda batch: convolve_3x3(batch, weight, bias), batch, output_gradient)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4, check_dtype=False)


def test_only_plain_3x3_layers_of_a_model_use_winograd():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(32, 32, 3, padding=1),
        torch.nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"),
        torch.nn.Conv2d(32, 32, 3, padding=1, groups=2),
        torch.nn.Conv2d(32, 32, 3, padding=1, stride=2),
        torch.nn.Conv2d(32, 32, 3),
    ).requires_grad_(False)
    batch = torch.randn(1, 32, 64, 64)
    expected = copy.deepcopy(model).double()(batch.double())

    optimize_convolutions(model, CPU, torch.float32)
    with torch.profiler.profile() as profile:
        output = model(batch)

    torch.testing.assert_close(output, expected, rtol=0, atol=1e-5, check_dtype=False)
    assert [event.name for event in profile.events()].count("aten::_nnpack_spatial_convolution") == 1
