"""The decorators with which numba compiles the kernels."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from numba import njit

from splatward_core.scene import spherical_harmonics

from .. import projection

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "arcp", "nsz", "afn", "reassoc"}}

# Without `_nrt=False`, each call would change the reference count of each array argument, atomically.
compile_inline = njit(forceinline=True, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, **_OPTIONS)


@functools.cache
def _hash_inlined_sources() -> str:
    """Return a digest of the files from which kernels in other files take functions and constants."""
    names = ("block_kernels.py", "compilation.py", "fragments.py", "intrinsics.py", "kernel_math.py")
    paths = [Path(__file__).with_name(name) for name in names]
    paths += [Path(projection.__file__), Path(spherical_harmonics.__file__)]
    return xxhash.xxh32_hexdigest(b"".join(path.read_bytes() for path in paths))


def version_function_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """Append a digest to the name under which numba stores a kernel. numba itself checks only the kernel's file."""
    function.__qualname__ += f"_{_hash_inlined_sources()}"
    return function


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, to run without the GIL, and store the machine code on disk."""
    return njit(version_function_name(function), cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
