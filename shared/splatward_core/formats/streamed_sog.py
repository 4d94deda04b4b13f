"""PlayCanvas's streamed SOG: a lod-meta.json whose tree lists SOG chunks at several levels of detail."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..scene.activated_splats import LazySplats, concatenate_splats
from . import sog
from .sog_files import Archive, FileReader, read_listed_file
from .validation import DamagedDataError, JsonValue, UnsupportedDataError, check_gaussian_count, is_file, parse_json

META_FILE_NAME = "lod-meta.json"

_READABLE_VERSION = 1
_FINEST_LEVEL = "0"
_MAX_META_MEGABYTES = 64
_MIN_CHUNK_COST = 500  # in Gaussians: decoding a chunk takes time however few it holds

logger = logging.getLogger(__name__)


def _read_meta(read_file: FileReader) -> JsonValue:
    data = read_file(META_FILE_NAME)
    if len(data) > _MAX_META_MEGABYTES << 20:
        raise UnsupportedDataError(f"The index has {len(data):,} bytes, and the limit is {_MAX_META_MEGABYTES} MB.")
    meta = parse_json(data, META_FILE_NAME)
    version = meta.get("version", _READABLE_VERSION).to_int()
    if version != _READABLE_VERSION:
        raise UnsupportedDataError(f"The streamed SOG has version {version}, and Splatward reads version 1.")
    return meta


def _count_chunk_rows(tree: JsonValue) -> Counter[int]:
    """Return how many rows the finest level has in each chunk, by the chunk's index in `filenames`."""
    row_counts: Counter[int] = Counter()
    pending_nodes = [tree]
    while pending_nodes:
        node = pending_nodes.pop()
        pending_nodes += node.get("children", []).iterate_items()
        reference = node.get("lods", {}).get(_FINEST_LEVEL)
        if reference.value:
            row_counts[reference["file"].to_int()] += reference["count"].to_int()
    if not row_counts:
        raise DamagedDataError(f"The field 'tree' of {META_FILE_NAME} lists no chunk at level {_FINEST_LEVEL}.")
    return row_counts


def _create_outside_error(name: str) -> UnsupportedDataError:
    return UnsupportedDataError(f"The streamed SOG lists {name!r:.200}, which is outside its directory.")


def _parse_chunk_path(name: str) -> PurePosixPath:
    windows_path = PureWindowsPath(name)  # it splits at both kinds of separator, and recognizes drives
    if windows_path.anchor or ".." in windows_path.parts:
        raise _create_outside_error(name)
    return PurePosixPath(*windows_path.parts)


def _decode_chunk(read_file: FileReader, path: PurePosixPath, total_size: int) -> LazySplats:
    """Decode the chunk at `path`, which is a bundled SOG or the index of an unbundled one."""
    if path.suffix == ".sog":
        return sog.decode(read_file(str(path)))
    return sog.decode_files(
        lambda name: read_file(str(path if name == sog.META_FILE_NAME else path.parent / name)), total_size
    )


def _decode_finest_level(read_file: FileReader, total_size: int) -> LazySplats:
    """Decode and concatenate the chunks of the finest level. The files take `total_size` bytes on disk."""
    meta = _read_meta(read_file)
    row_counts = _count_chunk_rows(meta["tree"])
    check_gaussian_count(sum(max(row_count, _MIN_CHUNK_COST) for row_count in row_counts.values()), total_size)
    logger.debug("The finest level of the streamed SOG has %d chunks.", len(row_counts))
    clouds = []
    for index, row_count in sorted(row_counts.items()):
        path = _parse_chunk_path(meta["filenames"].get_item(index).to_str())
        cloud = _decode_chunk(read_file, path, total_size).read_all()
        if len(cloud) != row_count:
            raise DamagedDataError(
                f"The chunk {str(path)!r} has {len(cloud):,} Gaussians, and the tree lists {row_count:,}."
            )
        clouds.append(cloud)
    scene = concatenate_splats(clouds)
    notices = list(scene.reader_notices)
    if meta.get("environment").value:
        environment = meta["environment"].to_str()
        notices.append(f"The streamed SOG's environment, {environment!r}, is a separate scene and is left out.")
    antialiased = meta["model"].value == "antialiased" if "model" in meta else scene.antialiased
    comments = sog.parse_comments(meta)
    return replace(scene, antialiased=antialiased, comments=comments, reader_notices=tuple(notices)).to_lazy_rows()


def find_directory(path: Path) -> Path | None:
    """Return the directory of a streamed SOG, if `path` is that directory or its lod-meta.json."""
    directory = path.parent if path.name == META_FILE_NAME else path
    return directory if is_file(directory / META_FILE_NAME) else None


def list_files(directory: Path) -> list[Path]:
    """List the files under a streamed SOG's directory, at any depth."""
    return sorted(filter(is_file, directory.rglob("*")))


def decode_directory(directory: Path) -> LazySplats:
    """Decode the finest level of the streamed SOG in `directory`."""
    resolved_directory = directory.resolve()

    def read_file(name: str) -> bytes:
        path = directory / name
        # `resolve` raises for an invalid path, so a missing file is left to `read_listed_file`.
        if is_file(path) and not path.parent.resolve().is_relative_to(resolved_directory):
            raise _create_outside_error(name)
        return read_listed_file(directory, name)

    total_size = sum(path.stat().st_size for path in list_files(directory))
    return _decode_finest_level(read_file, total_size)


def decode_archive(data: bytes) -> LazySplats:
    """Decode a zip archive that holds a streamed SOG, or else a plain SOG."""
    archive = Archive(data)
    meta_paths = archive.find_members(META_FILE_NAME)
    if len(meta_paths) != 1:
        return sog.decode(data)
    return _decode_finest_level(lambda name: archive.read_member(meta_paths[0].parent / name), len(data))
