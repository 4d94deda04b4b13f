"""Reading a scene in any supported format."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import FileFormatError, SettingsError
from ..files import PathLike, open_for_reading
from ..lazy_rows import BLOCK_ROWS, LazyRows
from ..scene.activated_splats import LazySplats
from ..scene.columns import Columns
from ..scene.origin import get_sample_rows
from ..scene.protection_marker import get_protection_state, mark_after_unpacking, with_marker
from ..scene.splats import Splats
from . import sog, streamed_sog
from .delivery_records import find_recorded_marker
from .detection import SIGNATURE_SIZE, check_extension_is_supported, select_decoder
from .input_files import is_unbundled_sog
from .packed_origin import restore_origin
from .ply import read_ply
from .validation import explain_file_errors, is_directory, is_file

UP_AXES = ("-y", "+y", "+z", "-z", "+x", "-x")

logger = logging.getLogger(__name__)


def _decode_unbundled_sog(path: Path) -> LazySplats:
    """Decode the SOG or streamed SOG whose directory or index file is `path`."""
    streamed_directory = streamed_sog.find_directory(path)
    if streamed_directory:
        with explain_file_errors(streamed_sog.META_FILE_NAME):
            return streamed_sog.decode_directory(streamed_directory)
    meta_path = path / sog.META_FILE_NAME if is_directory(path) else path
    with open_for_reading(meta_path), explain_file_errors(meta_path.name):
        clouds = sog.decode_unbundled(meta_path)
    streamed_index_path = meta_path.absolute().parent.parent / streamed_sog.META_FILE_NAME
    if not is_file(streamed_index_path):
        return clouds
    notice = f"This is one chunk of a streamed SOG: open {streamed_index_path} for the whole scene."
    return clouds.map(lambda cloud: replace(cloud, reader_notices=(*cloud.reader_notices, notice)))


def _decode_scene(path: Path, *, memory_map: bool) -> Splats | LazySplats:
    """Return the `Splats` of a plain PLY, or the `LazySplats` of a packed format."""
    if is_unbundled_sog(path):
        return _decode_unbundled_sog(path)
    if is_directory(path):
        for lcc_index_path in path.glob("*.lcc*"):
            check_extension_is_supported(lcc_index_path)
    with open_for_reading(path) as stream:
        prefix = stream.read(SIGNATURE_SIZE)
        decoder = select_decoder(path, prefix)
        stream.seek(0)
        if decoder is None:
            return read_ply(stream, path.name, memory_map=memory_map)
        data = stream.read(os.fstat(stream.fileno()).st_size)  # without a size, Python copies it, holding the GIL
    return decoder(data)


def _unpack_scene(clouds: LazySplats, path: Path) -> Splats | LazyRows[Splats]:
    """Convert the `clouds` of the packed file at `path` to rows, and restore its origin and its marker."""
    clouds = clouds.map(restore_origin)
    sample = clouds.read(get_sample_rows(len(clouds)))
    double_positions = sample.needs_double_positions

    def read_rows(row_slice: slice) -> Splats:
        with explain_file_errors(path.name):
            return clouds.read(row_slice).to_splats(double_positions=double_positions)

    blocks = LazyRows(len(clouds), read_rows)
    recorded_marker = find_recorded_marker(path)
    if recorded_marker is None and get_protection_state(sample.take(slice(1)).to_splats()) == "unprotected":
        return blocks
    splats = mark_after_unpacking(Splats.from_blocks(blocks))  # a marker's digest needs every row
    return with_marker(splats, recorded_marker) if recorded_marker else splats


def open_scene(path: Path, up: str | None, *, memory_map: bool) -> Splats | LazyRows[Splats]:
    """Open the scene as `read_splats` does. A packed file may be decoded only as its blocks are read.

    With `memory_map`, the rows of a plain PLY may be left in the file.
    """
    if up not in (None, *UP_AXES):
        raise SettingsError(f"`up` must be one of {', '.join(UP_AXES)}, not {up!r}.")
    with explain_file_errors(path.name):
        decoded = _decode_scene(path, memory_map=memory_map)
        if not len(decoded):
            raise FileFormatError(f"{path.name} holds no Gaussians: its header counts 0, so export it again.")
        scene = decoded if isinstance(decoded, Splats) else _unpack_scene(decoded, path)
    logger.debug("Opened %s, which has %d Gaussians.", path, len(scene))
    if up is None:
        return scene
    return scene.with_up(up) if isinstance(scene, Splats) else scene.map(lambda block: block.with_up(up))


def read_splats(path: PathLike, up: str | None = None) -> Splats:
    """Read the scene at `path`.

    Args:
        path: A file in one of `READABLE_FORMATS`, or the directory or index file of a SOG.
        up: One of `UP_AXES`, which overrides the up axis that the file states.

    Raises:
        FileFormatError: The file is damaged, or its format is not supported.
    """
    scene = open_scene(Path(path), up, memory_map=False)
    return scene if isinstance(scene, Splats) else Splats.from_blocks(scene)


def _get_file_version(stream: BinaryIO) -> tuple[int, int]:
    """Return the size and the modification time of an open file."""
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _read_rows_from_file(splats: Splats, rows: np.memmap, path: Path) -> LazyRows[Splats]:
    """Return blocks that read the memory-mapped `rows` of `splats` from their file.

    Unlike the memory map, that adds nothing to the resident memory, and can't crash if the file is truncated meanwhile.
    """
    schema = splats.to_schema()
    row_count = len(rows)
    data_offset = rows.offset
    with open_for_reading(path) as stream:
        expected_version = _get_file_version(stream)

    def read_rows(row_slice: slice) -> Splats:
        start, stop, step = row_slice.indices(row_count)
        if step > 1:  # in parts, since the skipped rows are read too
            part_size = step * max(BLOCK_ROWS // step, 1)
            part_slices = [slice(first, min(first + part_size, stop)) for first in range(start, stop, part_size)]
            return replace(schema, rows=np.concatenate([read_rows(part).rows[::step].copy() for part in part_slices]))
        block_rows = np.empty(stop - start, schema.rows.dtype)
        with open_for_reading(path) as stream:
            stream.seek(data_offset + start * block_rows.itemsize)
            size = stream.readinto(block_rows.view(np.uint8))  # type: ignore[attr-defined]
            if size < block_rows.nbytes or _get_file_version(stream) != expected_version:
                raise FileFormatError(f"{path.name} changed while it was being read: open it again.")
        return replace(schema, rows=block_rows)

    return LazyRows(row_count, read_rows)


def read_blocks(path: PathLike, up: str | None = None) -> LazyRows[Splats]:
    """Open a scene as `read_splats` does, but read or decode its rows only when a block of them is requested."""
    scene = open_scene(Path(path), up, memory_map=True)
    if isinstance(scene, LazyRows):
        return scene
    if isinstance(scene.rows, np.memmap) and scene.rows.filename:
        return _read_rows_from_file(scene, scene.rows, Path(path).absolute())
    return scene.to_lazy_rows()


def read_columns(path: PathLike, up: str | None = None) -> Columns:
    """Read a scene as `read_splats` does, but into columns, without holding its rows in memory too."""
    return Columns.from_blocks(read_blocks(path, up))
