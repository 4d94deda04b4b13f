"""Selection of the device and the precision in which the networks run."""

import ctypes
import platform

import torch

from .cuda_probe import is_cuda_usable

_BFLOAT16_CPU_CAPABILITIES = ("avx512_bf16", "amx_bf16")
# The parameter numbers of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 2**31 - 1
_MMAP_THRESHOLD_BYTES = 512 << 20


def select_model_device() -> torch.device:
    """Return the first usable device of CUDA, MPS and the CPU."""
    if is_cuda_usable():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in _BFLOAT16_CPU_CAPABILITIES)
    return False


def select_model_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` has it in hardware, and otherwise float32.

    Emulated bfloat16 is slower than float32, and VAEs overflow in float16.
    """
    return torch.bfloat16 if _has_native_bfloat16(device) else torch.float32


def configure_malloc() -> None:
    """Stop glibc from returning each large activation to the system, which causes page faults in the next step."""
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def trim_heap() -> None:
    """Return glibc's free pages to the system, which `configure_malloc` prevents it from doing by itself."""
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
