"""Reading cameras from whichever supported file the user has."""

import logging
from pathlib import Path
from typing import NamedTuple

from ...errors import FileFormatError
from ...files import PathLike, check_path, open_for_reading
from ...scene.camera import Camera
from ..validation import JsonValue, explain_file_errors, is_directory, is_file, parse_json
from . import colmap, dataparser, transforms_json
from .cameras_json import parse_camera

_MAX_FILE_MEGABYTES = 64
_JSON_FILE_NAMES = ("cameras.json", "transforms.json", "transforms_train.json")
_REMEDY = "give a cameras.json, a transforms.json or a COLMAP directory"

logger = logging.getLogger(__name__)


class _CameraFile(NamedTuple):
    cameras: list[Camera]
    is_dataset: bool  # a trainer's cameras.json is in the asset's axes already, and a dataset's cameras may not be
    transforms: JsonValue | None = None  # the content of a transforms.json


def _find_json_file(path: Path) -> Path:
    if not is_directory(path):
        return path
    for name in _JSON_FILE_NAMES:
        if is_file(path / name):
            return path / name
    raise FileFormatError(f"{path} holds no cameras: {_REMEDY}.")


def _read_json_file(path: Path) -> _CameraFile:
    """Read a cameras.json or a transforms.json. JSON of any other structure gives no cameras."""
    max_size = _MAX_FILE_MEGABYTES << 20
    with open_for_reading(path) as stream:
        data = stream.read(max_size + 1)
    if len(data) > max_size:
        raise FileFormatError(f"{path.name} is over {_MAX_FILE_MEGABYTES} MB, too large for a file of cameras.")
    document = parse_json(data, path.name)
    if isinstance(document.value, dict) and "frames" in document:
        return _CameraFile(transforms_json.parse_cameras(document, path.parent), is_dataset=True, transforms=document)
    entries = document.value if isinstance(document.value, list) else []
    return _CameraFile([parse_camera(entry, index) for index, entry in enumerate(entries)], is_dataset=False)


def _read_camera_file(path: Path) -> _CameraFile:
    model = colmap.find_model(path)
    if model:
        return _CameraFile(colmap.read_cameras(model), is_dataset=True)
    return _read_json_file(_find_json_file(path))


def read_cameras(path: PathLike, scene: PathLike | None = None) -> list[Camera]:
    """Read the cameras at `path`.

    Args:
        path: A cameras.json, a transforms.json, a file of a COLMAP model, or a directory that holds one of them.
        scene: The asset's path. A dataset's cameras are moved by the dataparser_transforms.json that is beside them,
            or else beside `scene`.

    Raises:
        FileFormatError: A file is damaged, or holds no valid cameras.
    """
    check_path(path)
    path = Path(path)
    with explain_file_errors(path.name, "can't be used as cameras", f"Export them again, or {_REMEDY}."):
        cameras, is_dataset, transforms = _read_camera_file(path)
    if not cameras:
        raise FileFormatError(f"{path.name} is not a list of cameras: {_REMEDY}.")
    logger.debug("Read %d cameras from %s.", len(cameras), path)
    directory = path if is_directory(path) else path.parent
    search_directories = [directory] if scene is None else [directory, Path(scene).parent]
    dataparser_path = dataparser.find_file(search_directories) if is_dataset else None
    if dataparser_path is None:
        return cameras
    logger.info("Applying %s to the cameras.", dataparser_path)
    return dataparser.transform_cameras(cameras, dataparser_path, transforms, directory)
