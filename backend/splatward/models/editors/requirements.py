"""What an editor needs of this machine, estimated before its weights are downloaded."""

import functools
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from splatward_core import ModelLoadError, format_duration
from splatward_core.settings.edit import EditorSettings
from splatward_core.settings.editor_costs import Hardware, describe_memory_shortage, estimate_edit_seconds
from splatward_core.settings.editors import EditorSpec

from ...engine.device import select_model_device, select_model_dtype
from .pipeline_editors import PIPELINE_DTYPE

_BYTES_PER_GB = 1e9
_MATRIX_SIZES = {"cpu": 512, "mps": 2048, "cuda": 4096}  # large enough to reach the device's throughput
_PROBE_SECONDS = 0.05


def with_directory_size(spec: EditorSpec, directory: Path) -> EditorSpec:
    """Return `spec` with the size of the weights in `directory`, and a memory need in proportion to it."""
    # A name with two suffixes, such as model.fp16.safetensors, is a variant that is not loaded.
    paths = [path for path in directory.glob("*/*.safetensors") if len(path.suffixes) == 1 and path.is_file()]
    weights_gb = sum(path.stat().st_size for path in paths) / _BYTES_PER_GB or spec.weights_gb
    return replace(spec, weights_gb=weights_gb, memory_gb=spec.memory_gb * weights_gb / spec.weights_gb)


def get_memory_gb(device: torch.device) -> float:
    """Return the memory that can hold weights: the system's, plus that of a CUDA device."""
    device_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return (psutil.virtual_memory().total + device_bytes) / _BYTES_PER_GB


def check_model_fits(spec: EditorSpec, device: torch.device) -> None:
    """Raise a ModelLoadError if this machine can't hold the model `spec`, so that it is not downloaded."""
    if shortage := describe_memory_shortage(spec, get_memory_gb(device)):
        raise ModelLoadError(shortage)


@functools.cache
def measure_teraflops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the throughput of matrix products on `device`, in TFLOP/s."""
    size = _MATRIX_SIZES[device.type]
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    durations: list[float] = []
    while sum(durations[1:]) < _PROBE_SECONDS:  # The first product also loads the kernel.
        start_time = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()  # Reading a value waits for the device.
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations) / 1e12


def measure_hardware() -> Hardware:
    """Return the memory and the throughput of the device that runs the editors."""
    device = select_model_device()
    return Hardware(
        has_gpu=device.type != "cpu",
        memory_gb=get_memory_gb(device),
        teraflops=measure_teraflops(device, select_model_dtype(device)),
        pipeline_teraflops=measure_teraflops(device, PIPELINE_DTYPE),
    )


def describe_duration(spec: EditorSpec, settings: EditorSettings, edit_count: int) -> str:
    """Return a sentence with the expected time of one edit, and of `edit_count` of them."""
    hardware = measure_hardware()
    seconds = estimate_edit_seconds(spec, settings, hardware)
    device_name = "GPU" if hardware.has_gpu else "CPU"
    text = f"On this machine's {device_name}, it should take roughly {format_duration(seconds)} for one view"
    if edit_count > 1:
        text += f", and {format_duration(seconds * edit_count)} for its part of this job"
    return f"{text}."
