"""Converting a file to another format, without holding the asset's rows in memory where the two formats allow it."""

import logging
from pathlib import Path

from ..files import PathLike, check_output_is_not_input, open_atomic
from ..lazy_rows import LazyRows
from ..scene.notice_collector import NoticeCollector
from ..scene.splats import Splats
from .detection import get_output_format
from .ply import write_ply_blocks
from .reading import open_scene
from .writing import list_dropped_attributes, write_splats

logger = logging.getLogger(__name__)


def _stream_to_ply(blocks: LazyRows[Splats], path: PathLike) -> list[str]:
    """Write each block as soon as it is decoded, and return the notices about the asset."""
    logger.debug("Streaming %d Gaussians to %s.", len(blocks), path)
    collector = NoticeCollector(blocks)
    with open_atomic(path) as stream:
        write_ply_blocks(blocks.read_first(), len(blocks), (block.rows for block in collector.blocks), stream)
    return collector.list_notices()


def convert_file(input_path: PathLike, output_path: PathLike, up: str | None = None) -> list[str]:
    """Do what `read_splats` and `write_splats` would, and return the notices about the asset and the format."""
    format_name = get_output_format(output_path)
    check_output_is_not_input(output_path, [input_path])
    scene = open_scene(Path(input_path), up, memory_map=True)
    if isinstance(scene, LazyRows):
        if format_name == "ply":
            return _stream_to_ply(scene, output_path)
        scene = Splats.from_blocks(scene)
    write_splats(scene, output_path)
    return scene.list_notices() + list_dropped_attributes(scene, format_name)
