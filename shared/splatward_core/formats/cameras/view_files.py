"""The cameras file that `render` writes beside its images, for editors that strip a camera from an image's metadata.

It is a cameras.json in the asset's file coordinates, so it is valid as any job's `cameras` too.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ...errors import FileFormatError
from ...files import open_for_reading
from ...scene.camera import Camera
from .reading import read_cameras

VIEWS_FILE_NAME = "views.cameras.json"
BACKUP_DIRECTORY_NAME = "kept"  # in an output directory: it has the files that a later job would have replaced

_VIEWS_FILE_PATTERN = "views.cameras*.json"  # A backup's name has a number.


def read_views_file(path: Path) -> list[Camera]:
    """Read a cameras.json. Other camera formats are refused: they name further files, and this may run on a server."""
    with open_for_reading(path) as stream:
        if stream.read(1) != b"[":
            raise FileFormatError(f"{path.name} is not a list of cameras from `render`.")
    return read_cameras(path)


def _list_newest_first(directory: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(filter(Path.is_file, directory.glob(pattern)), key=lambda path: -path.stat().st_mtime_ns)
    return []


def find_views_files(image_paths: Iterable[Path], scene_path: Path) -> list[Path]:
    """Return the cameras files that may have the views of `image_paths`, the most likely one first.

    They are beside an image, one directory above it, and in the directories beside the asset at `scene_path`.
    """
    image_directories = [path.absolute().parent for path in image_paths]
    scene_directory = scene_path.absolute().parent
    paths = []
    for directory in [*image_directories, *(directory.parent for directory in image_directories), scene_directory]:
        paths += _list_newest_first(directory, _VIEWS_FILE_PATTERN)
    paths += _list_newest_first(scene_directory, f"*/{VIEWS_FILE_NAME}")
    for path in list(paths):
        paths += _list_newest_first(path.parent / BACKUP_DIRECTORY_NAME, _VIEWS_FILE_PATTERN)
    return list({path.resolve(): path for path in paths}.values())
