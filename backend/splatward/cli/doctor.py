"""The `doctor` command, which reports the device, renderer and backend that jobs will use, and why."""

import platform
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from splatward_core import (
    ProtectSettings,
    ServerUnreachableError,
    SplatwardError,
    __version__,
    get_home_directory,
    local_server,
    run_blocking,
    torch_install,
)

from ..engine.cuda_probe import find_cuda_error, is_cuda_usable
from ..engine.device import select_model_device, select_model_dtype
from ..rendering.rasterizers import select_render_device, selection
from ..rendering.rasterizers.cuda_self_test import get_kernels_unavailable_reason
from ..rendering.rasterizers.gsplat_backend import get_gsplat_unavailable_reason

_VAE_WEIGHTS_FILE_NAME = "diffusion_pytorch_model.safetensors"


def _explain_cpu_fallback() -> str:
    """Return why no GPU is used, with the remedy, as a clause."""
    gpus = torch_install.detect_gpus()
    cuda_error = find_cuda_error() if torch.cuda.is_available() else None
    if not gpus:
        return f"CUDA failed ({cuda_error})" if cuda_error else "no GPU was found"
    builds = torch_install.select_cuda_builds(gpus)
    if not builds:
        return torch_install.explain_unsupported_gpu(gpus[0])
    if not torch.version.cuda:
        cause = "this torch was built without CUDA"
    elif cuda_error:
        cause = f"CUDA {torch.version.cuda} failed ({cuda_error})"
    else:
        cause = f"CUDA {torch.version.cuda} found no usable device"
    installed_build = f"cu{torch.version.cuda}".replace(".", "")
    if installed_build in builds:
        return f"{cause}: check the driver and CUDA_VISIBLE_DEVICES"
    return f"{cause}: install torch's {builds[0]} build, with Repair in Blender or with `python run.py setup`"


def verify_device() -> str:
    """Run one real operation on the device that jobs will use, and describe that device in a sentence."""
    torch.ones(1, device=select_model_device()).add(1).item()
    selection.should_use_cuda_kernels(select_model_device())  # This compiles and tests them ahead of the first job.
    return f"Jobs run on {_describe_model_device()}."


def _describe_model_device() -> str:
    device = select_model_device()
    precision = str(select_model_dtype(device)).removeprefix("torch.")
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, in {precision}"
    if device.type == "mps":
        return f"the Apple GPU, in {precision}"
    return f"the CPU, on {torch.get_num_threads()} threads in {precision}, because {_explain_cpu_fallback()}"


def _describe_renderer() -> str:
    if select_render_device().type != "cpu" and selection.is_torch_renderer_requested():
        return f"the built-in GPU rasteriser in plain torch, because {selection.RENDERER_VARIABLE} selects it"
    gsplat_reason = get_gsplat_unavailable_reason()
    if not is_cuda_usable():
        return f"the built-in CPU rasteriser, because {gsplat_reason}"
    renderer = f"the built-in GPU rasteriser, because {gsplat_reason}" if gsplat_reason else "gsplat on CUDA"
    kernels_reason = get_kernels_unavailable_reason()
    kernels = f"plain torch, because {kernels_reason}" if kernels_reason else "the CUDA kernels"
    return f"{renderer}; blend weights come from {kernels}"


def _describe_encoder(name: str) -> str:
    if Path(name).is_dir() or isinstance(try_to_load_from_cache(name, _VAE_WEIGHTS_FILE_NAME), str):
        return f"{name} is on this disk"
    return f"{name} will be fetched from Hugging Face on first use"


def _describe_server() -> str:
    try:
        with run_blocking(local_server.connect_to_server()) as client:
            return f"running at {client.connection.endpoint.address}"
    except ServerUnreachableError:
        return "not running; Blender and `--server local` start it when they need it"
    except SplatwardError as error:
        return str(error)


def collect_diagnostics() -> Iterator[tuple[str, str]]:
    """Yield the label and the description of each diagnostic."""
    yield "Version", f"Splatward {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    yield "Models", _describe_model_device()
    yield "Renderer", _describe_renderer()
    yield "Encoder", _describe_encoder(ProtectSettings.encoder[0])
    yield "Backend", _describe_server()
    yield "Files", str(get_home_directory())
