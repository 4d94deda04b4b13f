"""Cached facts about this machine that decide which torch build to install. The panels read them at every redraw."""

from functools import cache

from .. import core

detect_gpus = cache(core.torch_install.detect_gpus)


@cache
def find_install_error() -> str | None:
    """Return why the backend can't be installed with this Blender's Python, or None if it can."""
    reason = core.torch_install.get_unsupported_reason()
    return reason and f"{reason} Otherwise, set Own Backend or run on another machine."


@cache
def select_cuda_builds() -> list[str]:
    """Return the CUDA builds of torch that support this machine's GPUs, best first."""
    return core.torch_install.select_cuda_builds(detect_gpus())


def has_supported_gpu() -> bool:
    """Return whether this machine has an NVIDIA GPU that a torch build supports."""
    return bool(select_cuda_builds())


def clear_cache() -> None:
    """Make the next call of each function examine the machine again."""
    for cached_function in (find_install_error, detect_gpus, select_cuda_builds):
        cached_function.cache_clear()
