"""The file formats. A scene's input format is detected from its content, and its output format from its extension."""

from .conversion import convert_file
from .detection import READABLE_FORMATS, UNQUANTIZED_FORMATS, WRITABLE_FORMATS, get_output_format
from .input_files import is_unbundled_sog, list_input_files
from .packed_origin import get_lost_origin, get_origin_notices
from .reading import UP_AXES, read_blocks, read_columns, read_splats
from .writing import list_dropped_attributes, write_splats

__all__ = [
    "READABLE_FORMATS",
    "UNQUANTIZED_FORMATS",
    "UP_AXES",
    "WRITABLE_FORMATS",
    "convert_file",
    "get_lost_origin",
    "get_origin_notices",
    "get_output_format",
    "is_unbundled_sog",
    "list_dropped_attributes",
    "list_input_files",
    "read_blocks",
    "read_columns",
    "read_splats",
    "write_splats",
]
