"""Low-memory execution modes, used to retry a job after an out-of-memory error."""

import contextlib
import enum
import functools
import gc
import logging
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

logger = logging.getLogger(__name__)

Model = TypeVar("Model")


class MemoryMode(enum.IntEnum):
    """How much speed a job trades for memory. Each mode includes the savings of the one before it."""

    NORMAL = 0
    # Networks checkpoint their activations, an editor runs its guidance batch in parts, and Gaussians stay on the CPU.
    LOW_MEMORY = 1
    # The tensors that are saved for a backward pass are moved to the CPU.
    CPU_OFFLOAD = 2


# On a CPU, on MPS and in cuDNN or cuBLAS, torch raises a plain RuntimeError, which only its message identifies.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")

_current_mode = ContextVar("memory_mode", default=MemoryMode.NORMAL)
_cache_clear_functions: list[Callable[[], None]] = []


def cache_model(max_count: int) -> Callable[[Callable[[str], Model]], Callable[[str], Model]]:
    """Decorate a loader to keep its last `max_count` models for later jobs, until a low-memory mode starts."""

    def decorate(load_model: Callable[[str], Model]) -> Callable[[str], Model]:
        cached_loader = functools.lru_cache(max_count)(load_model)
        _cache_clear_functions.append(cached_loader.cache_clear)
        return cached_loader

    return decorate


def is_low_memory_mode() -> bool:
    """Return whether the current mode is any other than `MemoryMode.NORMAL`."""
    return _current_mode.get() >= MemoryMode.LOW_MEMORY


def call_with_activation_checkpointing(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `function`. In a low-memory mode, its activations are recomputed in the backward pass instead of stored."""
    if is_low_memory_mode() and torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False, **options)
    return function(*arguments, **options)


def is_out_of_memory_error(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation (OOM) on any device."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def _release_unused_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def unload_cached_model(load_model: Any) -> None:
    """Release the models that the loader `load_model`, which `cache_model` decorates, has kept."""
    if load_model.cache_info().currsize:
        load_model.cache_clear()
        _release_unused_memory()


def _unload_cached_models() -> None:
    for clear_cache in _cache_clear_functions:
        clear_cache()
    _release_unused_memory()


@contextlib.contextmanager
def use_memory_mode(mode: MemoryMode) -> Iterator[None]:
    """Run the context in `mode`. A low-memory mode first unloads every cached model."""
    if mode >= MemoryMode.LOW_MEMORY:
        logger.info("Unloading the cached models, and entering memory mode %s.", MemoryMode(mode).name)
        _unload_cached_models()
    token = _current_mode.set(mode)
    try:
        with torch.autograd.graph.save_on_cpu() if mode >= MemoryMode.CPU_OFFLOAD else contextlib.nullcontext():
            yield
    finally:
        _current_mode.reset(token)
