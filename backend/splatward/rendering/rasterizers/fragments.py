"""The layout of a fragment, which is a Gaussian projected into a region of the image."""

from .compilation import compile_inline

Region = tuple[int, int, int, int]  # left, right, top and bottom; the right and bottom bounds are exclusive

MAX_REGION_WIDTH = 64  # One 64-bit mask holds the active pixels of a row.
MAX_REGION_HEIGHT = 128  # Each side of a fragment's box takes one byte.

# The first float32 column of each field. The first three are as in `ProjectedGaussians.packed`, and the last two hold
# the bits of integers.
MEAN_COLUMN, CONIC_COLUMN, OPACITY_COLUMN, DEPTH_COLUMN, BOX_COLUMN, GAUSSIAN_ID_COLUMN = 0, 2, 5, 6, 7, 8
FRAGMENT_COLUMN_COUNT = 9


@compile_inline
def pack_box(left: int, right: int, top: int, bottom: int) -> int:
    """Pack the sides of a box, which are relative to its region, into one integer."""
    return left | (right << 8) | (top << 16) | (bottom << 24)


@compile_inline
def unpack_box(box: int) -> Region:
    return box & 255, (box >> 8) & 255, (box >> 16) & 255, (box >> 24) & 255
