"""nerfstudio's dataparser_transforms.json: the similarity transform from a dataset to the scene of ns-export."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...files import open_for_reading
from ...scene.camera import Camera
from ..validation import DamagedDataError, JsonValue, explain_file_errors, is_directory, is_file, parse_json

_FILE_NAME = "dataparser_transforms.json"
_MAX_FILE_BYTES = 1 << 20
_MATRIX_SHAPES = ((3, 4), (4, 4), (12,), (16,))
# nerfstudio assumes this transform for a dataset that has this directory and no `applied_transform`.
_LEGACY_APPLIED_TRANSFORM = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]
_LEGACY_COLMAP_DIRECTORY = "colmap/sparse/0"


def find_file(directories: Iterable[Path]) -> Path | None:
    """Return the dataparser_transforms.json of the first directory that has one."""
    paths = (directory / _FILE_NAME for directory in directories)
    return next(filter(is_file, paths), None)


def _parse_affine_matrix(field: JsonValue) -> np.ndarray:
    """Return the matrix [4, 4] whose first three rows are in `field`."""
    matrix = np.eye(4)
    matrix[:3] = field.to_array(*_MATRIX_SHAPES).reshape(-1, 4)[:3]
    return matrix


def _invert_applied_transform(transforms: JsonValue, directory: Path) -> np.ndarray | None:
    """Return the inverse [4, 4] of the transform that ns-process-data applied to a transforms.json, if any."""
    if "applied_transform" not in transforms and not is_directory(directory / _LEGACY_COLMAP_DIRECTORY):
        return None
    field = transforms.get("applied_transform", _LEGACY_APPLIED_TRANSFORM)
    matrix = _parse_affine_matrix(field)
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError as error:
        raise field.create_error("an invertible matrix") from error


def _read_matrix(path: Path, transforms: JsonValue | None, directory: Path) -> np.ndarray:
    """Return the transform [4, 4] from the dataset's cameras to the exported scene."""
    with open_for_reading(path) as stream:
        document = parse_json(stream.read(_MAX_FILE_BYTES), _FILE_NAME)
    matrix = _parse_affine_matrix(document["transform"])
    scale = document["scale"].to_float()
    # The stored transform and scale include those that ns-process-data has already applied to a transforms.json.
    if transforms is not None:
        inverse_applied_transform = _invert_applied_transform(transforms, directory)
        if inverse_applied_transform is not None:
            matrix = matrix @ inverse_applied_transform
        applied_scale = transforms.get("applied_scale", 1).to_float()
        if not applied_scale:
            raise transforms["applied_scale"].create_error("a non-zero number")
        scale /= applied_scale
    matrix[:3] *= scale
    return matrix


def transform_cameras(cameras: list[Camera], path: Path, transforms: JsonValue | None, directory: Path) -> list[Camera]:
    """Move a dataset's cameras into the exported asset's axes, by the dataparser_transforms.json at `path`.

    `transforms` is the content of the transforms.json in `directory`, or None for a COLMAP model.
    """
    with explain_file_errors(str(path), "can't be used", "Copy it again from nerfstudio's outputs."):
        matrix = _read_matrix(path, transforms, directory)
        transformed_cameras = []
        for camera in cameras:
            transformed_camera = camera.with_transform(matrix) if np.isfinite(matrix).all() else None
            if transformed_camera is None:
                raise DamagedDataError(
                    f"Its 'transform' and 'scale' give {matrix[:3].round(3).tolist()}, which is not a rotation, a"
                    " translation and a positive scale."
                )
            transformed_cameras.append(transformed_camera)
    return transformed_cameras
