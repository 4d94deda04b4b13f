"""Inputs that consist of several files: a SOG, a COLMAP model, or nerfstudio's cameras."""

from pathlib import Path

from ..files import PathLike, check_path
from . import sog, streamed_sog
from .cameras import dataparser
from .validation import is_directory, is_file


def is_unbundled_sog(path: PathLike) -> bool:
    """Return whether the scene at `path` is the directory, meta.json or lod-meta.json of a SOG in several files."""
    check_path(path)
    has_index = any(is_file(Path(path, name)) for name in (sog.META_FILE_NAME, streamed_sog.META_FILE_NAME))
    return has_index or Path(path).suffix.lower() == ".json"


def list_input_files(path: Path) -> list[Path]:
    """List the files that the input at `path` consists of."""
    check_path(path)
    streamed_directory = streamed_sog.find_directory(path)
    if streamed_directory:
        return streamed_sog.list_files(streamed_directory)
    if is_directory(path):
        return sorted(filter(is_file, path.iterdir()))
    if path.name == sog.META_FILE_NAME:
        return sorted(filter(is_file, path.parent.iterdir()))
    dataparser_path = dataparser.find_file([path.parent]) if path.suffix == ".json" else None
    return [path, dataparser_path] if dataparser_path else [path]
