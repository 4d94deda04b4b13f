"""What can be checked without a GPU: the CUDA kernels on a simulator, their self-test, and what MPS requires."""

import importlib.util
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.rendering import create_random_gaussians, create_random_view
from helpers.scenes import ROOT
from splatward.rendering import compute_blend_weights, render, select_render_device
from splatward.rendering.rasterizers import cuda_self_test, selection, torch_backend
from splatward_core import SplatwardError

CUDA = torch.device("cuda")


def run_helper(name, **variables):
    python_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": python_path}
    return subprocess.check_output([sys.executable, "-m", f"helpers.{name}"], env=environment, text=True)


@pytest.fixture
def mock_check(monkeypatch, tmp_path):
    """Report a GPU with numba-cuda, and return the mock of the kernels' test in this process."""
    check = Mock()
    monkeypatch.setenv("SPLATWARD_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU 1")
    monkeypatch.setattr(cuda_self_test, "_PACKAGE_NAME", "numba")
    monkeypatch.setattr(cuda_self_test, "_CHILD_CODE", "pass")
    monkeypatch.setattr(cuda_self_test, "check_kernels", check)
    cuda_self_test.get_kernels_unavailable_reason.cache_clear()
    yield check
    cuda_self_test.get_kernels_unavailable_reason.cache_clear()


class DtypeRecorder(TorchDispatchMode):
    """Records the dtype of every tensor that an operation returns, in the backward pass too."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.dtypes |= {leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        return result


def test_simulated_cuda_kernels_equal_the_torch_rasterizer():
    run_helper("simulate_cuda_kernels", NUMBA_ENABLE_CUDASIM="1", NUMBA_DISABLE_JIT="1")


@pytest.mark.skipif(importlib.util.find_spec("numba_cuda") is None, reason="needs numba-cuda")
def test_cuda_kernels_compile_and_project_without_float64():
    float64_counts = dict(line.split() for line in run_helper("compile_cuda_kernels").splitlines())
    assert set(float64_counts) == {"cull_candidates", "project_candidates", "blend_pixels", "shade_candidates"}
    assert float64_counts["cull_candidates"] == float64_counts["project_candidates"] == "0"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_kernels_pass_their_self_test():
    pytest.importorskip("numba_cuda")
    assert cuda_self_test.get_kernels_unavailable_reason() is None


def test_kernels_that_pass_both_tests_are_used(mock_check):
    assert selection.should_use_cuda_kernels(CUDA)
    mock_check.assert_called_once()


def test_kernels_that_fail_in_this_process_are_not_used(mock_check):
    mock_check.side_effect = ArithmeticError("the relative error is 0.5")
    assert not selection.should_use_cuda_kernels(CUDA)
    assert "relative error is 0.5" in cuda_self_test.get_kernels_unavailable_reason()


@pytest.mark.parametrize(
    ("child_code", "expected_text"), [("import os; os._exit(3)", "exit code 3"), ("raise OSError('no PTX')", "no PTX")]
)
def test_kernels_that_fail_in_the_child_never_run_in_this_process(child_code, expected_text, mock_check, monkeypatch):
    monkeypatch.setattr(cuda_self_test, "_CHILD_CODE", child_code)
    assert expected_text in cuda_self_test.get_kernels_unavailable_reason()
    mock_check.assert_not_called()


@pytest.mark.parametrize(("device_name", "is_used"), [("GPU 1", True), ("GPU 2", False)])
def test_child_process_runs_once_for_each_gpu(device_name, is_used, mock_check, monkeypatch):
    assert selection.should_use_cuda_kernels(CUDA)
    cuda_self_test.get_kernels_unavailable_reason.cache_clear()
    monkeypatch.setattr(cuda_self_test, "_CHILD_CODE", "raise SystemExit(1)")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: device_name)
    assert selection.should_use_cuda_kernels(CUDA) == is_used


def test_missing_package_is_named(mock_check, monkeypatch):
    monkeypatch.setattr(cuda_self_test, "_PACKAGE_NAME", "absent-package")
    assert cuda_self_test.get_kernels_unavailable_reason() == "absent-package is not installed"


def test_environment_variable_disables_the_kernels_without_testing_them(mock_check, monkeypatch):
    monkeypatch.setenv("SPLATWARD_RENDERER", "torch")
    assert not selection.should_use_cuda_kernels(CUDA)
    mock_check.assert_not_called()


def test_unknown_renderer_is_rejected(monkeypatch):
    monkeypatch.setenv("SPLATWARD_RENDERER", "metal")
    with pytest.raises(SplatwardError, match="SPLATWARD_RENDERER is 'metal'"):
        select_render_device()


@pytest.mark.parametrize(
    ("renderer", "needs_float64", "expected_type"),
    [("", False, "cpu"), ("torch", False, "mps"), ("torch", True, "cpu")],
)
def test_mac_renders_on_mps_only_on_request(renderer, needs_float64, expected_type, monkeypatch):
    monkeypatch.setenv("SPLATWARD_RENDERER", renderer)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert select_render_device(needs_float64=needs_float64).type == expected_type


@pytest.mark.parametrize("seed", [2, 4])
def test_torch_rasterizer_creates_no_float64_tensor(seed, monkeypatch):
    monkeypatch.setattr(selection, "numba_backend", torch_backend)
    monkeypatch.setattr(selection, "cell_backend", None)
    gaussians = create_random_gaussians(200, seed).map(torch.Tensor.requires_grad_)
    camera = create_random_view(seed, width=20, height=15)
    with DtypeRecorder() as recorder:
        render(gaussians, camera, (1, 0.5, 0))[0].sum().backward()
        compute_blend_weights(gaussians, camera, transmittance_cutoff=0.02).render_image()
    assert gaussians.means.grad.any()
    assert torch.float32 in recorder.dtypes
    assert torch.float64 not in recorder.dtypes


def test_float32_transmittances_stay_accurate_over_a_million_pairs():
    generator = torch.Generator().manual_seed(0)
    alphas = (0.5 * torch.rand(100_000, 10, generator=generator)).requires_grad_()
    output_grad = torch.randn(100_000, 10, generator=generator)
    actual = torch_backend._compute_transmittances(alphas.flatten(), torch.arange(1_000_000) // 10).view(-1, 10)
    expected = (1 - alphas).cumprod(1) / (1 - alphas)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, alphas, output_grad) for output in (actual, expected)))
