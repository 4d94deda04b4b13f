"""Registration of an edited image with the render that it was made from. It uses NumPy and OpenCV, on the CPU."""

from .refinement import REFERENCE_RESOLUTION, Registration, refine_warp
from .search import search_warps
from .warp import Warp, resize_array

__all__ = ["REFERENCE_RESOLUTION", "Registration", "Warp", "refine_warp", "resize_array", "search_warps"]
