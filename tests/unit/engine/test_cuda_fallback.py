"""A GPU that torch reports as available, but has no kernel for, is replaced by the CPU."""

import sys
from unittest.mock import Mock

import pytest
import torch

import splatward
from splatward.batching import executors
from splatward.cli import doctor
from splatward.engine import cuda_probe
from splatward.engine.device import select_model_device
from splatward.rendering import select_render_device
from splatward_core import torch_install

NO_KERNEL_MESSAGE = "CUDA error: no kernel image is available for execution on the device"

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA")


@pytest.fixture
def mock_operation(monkeypatch):
    """Report a CUDA device, and return the mock of the operation that tests it."""
    operation = Mock(return_value=cuda_probe._run_test_operation(torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda_probe, "_run_test_operation", operation)
    cuda_probe.find_cuda_error.cache_clear()
    yield operation
    cuda_probe.find_cuda_error.cache_clear()


@pytest.fixture
def gpu_without_kernel(mock_operation):
    mock_operation.side_effect = RuntimeError(f"{NO_KERNEL_MESSAGE}\nFor debugging consider passing a variable.")


def test_a_working_gpu_is_used_by_models_and_renderer(mock_operation):
    assert (select_model_device().type, select_render_device().type) == ("cuda", "cuda")


def test_a_gpu_without_a_kernel_is_used_by_neither(gpu_without_kernel):
    assert (select_model_device().type, select_render_device().type) == ("cpu", "cpu")


def test_a_gpu_that_gives_a_wrong_result_is_not_used(mock_operation):
    mock_operation.return_value = 0.0
    assert select_model_device().type == "cpu"


def test_a_gpu_that_is_only_out_of_memory_is_still_used(mock_operation):
    mock_operation.side_effect = torch.OutOfMemoryError("CUDA out of memory.")
    assert select_model_device().type == "cuda"


def test_a_job_finishes_on_the_cpu_with_a_notice(gpu_without_kernel, scene, tmp_path):
    result = splatward.render(scene, tmp_path / "views", resolution=32)
    assert result.files
    assert any(f"runs on the CPU, because the GPU failed ({NO_KERNEL_MESSAGE})" in text for text in result.notices)


def test_doctor_names_the_error_and_the_build_to_install(gpu_without_kernel, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch_install, "detect_gpus", lambda: [torch_install.Gpu("RTX 3060", (550, 54), (8, 6))])
    finding = dict(doctor.collect_diagnostics())["Models"]
    assert finding.startswith("the CPU")
    assert f"failed ({NO_KERNEL_MESSAGE}): install torch's cu126 build" in finding


def test_doctor_names_the_cpu_renderer(gpu_without_kernel):
    assert "CPU rasteriser" in dict(doctor.collect_diagnostics())["Renderer"]


def test_only_devices_that_pass_the_operation_are_listed(mock_operation, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    mock_operation.side_effect = [RuntimeError(NO_KERNEL_MESSAGE), mock_operation.return_value]
    assert cuda_probe.list_usable_devices() == [1]


def test_a_batch_maps_usable_devices_to_their_visible_names(monkeypatch):
    monkeypatch.setattr(executors, "_LIST_DEVICES_CODE", "print([1])")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert executors.list_gpus() == ["5"]
