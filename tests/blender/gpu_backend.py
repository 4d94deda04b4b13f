"""Selects the GPU backend of the bpy wheel, which has no `--gpu-backend` option and ignores the preference."""

import ctypes
import importlib.metadata
import subprocess

# These are the values of GPUBackendType in Blender's GPU_platform_backend_enum.h.
BACKEND_TYPES = {"OPENGL": 1 << 0, "VULKAN": 1 << 3}

_EXPORTED_SYMBOL = "PyInit_bpy"
_SETTER_NAMES = ("GPU_backend_type_selection_set", "GPU_backend_type_selection_set_override")


def select_gpu_backend(backend_name):
    """Call Blender's backend setters. This works on Linux only, and must precede the first draw."""
    importlib.import_module("bpy")
    (library_path,) = importlib.metadata.distribution("bpy").locate_file("bpy").glob("__init__*.so")
    symbol_table = subprocess.check_output(["nm", "--no-sort", "--defined-only", library_path], text=True)
    symbols = (line.split() for line in symbol_table.splitlines() if "GPU_backend" in line or _EXPORTED_SYMBOL in line)
    offsets = {name: int(offset, 16) for offset, _, name in symbols if "." not in name}

    # The setters are local symbols, so their addresses are computed from that of an exported one.
    exported_address = ctypes.cast(ctypes.CDLL(library_path)[_EXPORTED_SYMBOL], ctypes.c_void_p).value
    base_address = exported_address - offsets[_EXPORTED_SYMBOL]
    for setter_name in _SETTER_NAMES:
        (offset,) = (offset for name, offset in offsets.items() if f"{len(setter_name)}{setter_name}" in name)
        ctypes.CFUNCTYPE(None, ctypes.c_int)(base_address + offset)(BACKEND_TYPES[backend_name])
