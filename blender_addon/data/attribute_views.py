"""numpy views of the memory of a mesh's attributes.

`foreach_set` takes a whole attribute, on the main thread. Through a view, several threads write blocks of rows, and no
second copy of the asset exists. A view dangles once Blender changes, copies or frees the mesh, which an undo step does.
So it must be dropped before control returns to Blender, and the main thread must wait for the threads that use it.
"""

import ctypes

import numpy as np
from bpy.types import Attribute


def view_attribute(attribute: Attribute, row_dtype: np.dtype) -> np.ndarray | None:
    """Return a writable view of `attribute`, or None unless Blender stores it as an array of `row_dtype`."""
    items = attribute.data  # this gives the mesh its own copy of an array that it shares
    row_count = len(items)
    if row_count < 2:  # the stride can't be checked
        return None
    address = items[0].as_pointer()
    if items[row_count - 1].as_pointer() - address != (row_count - 1) * row_dtype.itemsize:
        return None
    memory = (ctypes.c_char * (row_count * row_dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), row_dtype)
