"""The cameras of a COLMAP model, in text or binary. Distortion is ignored, because trainers undistort the photos."""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...files import open_for_reading
from ...scene.camera import Camera, check_not_panoramic
from ...scene.transforms import quats_to_matrices
from ..validation import DamagedDataError, is_directory, is_file, parse_floats, parse_integer
from .checks import check_camera


class _CameraModel(NamedTuple):
    name: str
    parameter_count: int
    has_single_focal_length: bool


# In the order of COLMAP's model ids.
_CAMERA_MODELS = (
    _CameraModel("SIMPLE_PINHOLE", 3, True),
    _CameraModel("PINHOLE", 4, False),
    _CameraModel("SIMPLE_RADIAL", 4, True),
    _CameraModel("RADIAL", 5, True),
    _CameraModel("OPENCV", 8, False),
    _CameraModel("OPENCV_FISHEYE", 8, False),
    _CameraModel("FULL_OPENCV", 12, False),
    _CameraModel("FOV", 5, False),
    _CameraModel("SIMPLE_RADIAL_FISHEYE", 4, True),
    _CameraModel("RADIAL_FISHEYE", 5, True),
    _CameraModel("THIN_PRISM_FISHEYE", 12, False),
    _CameraModel("RAD_TAN_THIN_PRISM_FISHEYE", 16, False),
    _CameraModel("SIMPLE_DIVISION", 4, True),
    _CameraModel("DIVISION", 5, False),
    _CameraModel("SIMPLE_FISHEYE", 3, True),
    _CameraModel("FISHEYE", 4, False),
    _CameraModel("EUCM", 6, False),
    _CameraModel("EQUIRECTANGULAR", 2, False),
    _CameraModel("SKEWED_PINHOLE", 5, False),
)
_CAMERA_MODELS_BY_KEY = {key: model for index, model in enumerate(_CAMERA_MODELS) for key in (index, model.name)}
_MODEL_DIRECTORIES = (".", "0", "sparse", "sparse/0")
_MODEL_FILE_STEMS = ("cameras", "images", "points3D")
_MODEL_FILE_SUFFIXES = (".bin", ".txt")
_POINT_2D_SIZE = 24  # bytes: x, y and a 3D point's id
_IMAGE_FIELD_COUNT = 10  # an id, a quaternion, a translation, a camera's id and a name


class ModelPaths(NamedTuple):
    cameras: Path
    images: Path


class _Intrinsics(NamedTuple):
    """A record of cameras.txt or cameras.bin."""

    camera_id: int
    model: _CameraModel
    width: int
    height: int
    parameters: Sequence[float]


class _ImageRecord(NamedTuple):
    """A record of images.txt or images.bin."""

    pose: Sequence[float]  # from world to camera: a wxyz quaternion and a translation
    camera_id: int
    name: str


def find_model(path: Path) -> ModelPaths | None:
    """Return a model's files, if `path` is one of them or a directory at or above them."""
    if is_directory(path):
        candidates = (
            path / directory / f"cameras{suffix}" for directory in _MODEL_DIRECTORIES for suffix in _MODEL_FILE_SUFFIXES
        )
        cameras_path = next(filter(is_file, candidates), None)
        return ModelPaths(cameras_path, cameras_path.with_stem("images")) if cameras_path else None
    if path.stem in _MODEL_FILE_STEMS and path.suffix in _MODEL_FILE_SUFFIXES:
        return ModelPaths(path.with_stem("cameras"), path.with_stem("images"))
    return None


def _get_camera_model(id_or_name: int | str, camera_id: int) -> _CameraModel:
    if id_or_name not in _CAMERA_MODELS_BY_KEY:
        raise DamagedDataError(f"The model of COLMAP camera {camera_id}, {id_or_name!s:.80}, is not known.")
    return _CAMERA_MODELS_BY_KEY[id_or_name]


def _read_fields(stream: BinaryIO, layout: str, description: str) -> tuple[Any, ...]:
    size = struct.calcsize(layout)
    data = stream.read(size)
    if len(data) < size:
        raise DamagedDataError(f"The binary model ends inside {description}.")
    return struct.unpack(layout, data)


def _iterate_binary_intrinsics(stream: BinaryIO) -> Iterator[_Intrinsics]:
    (camera_count,) = _read_fields(stream, "<Q", "its camera count")
    for index in range(camera_count):
        description = f"camera {index} of {camera_count:,}"
        camera_id, model_id, width, height = _read_fields(stream, "<IiQQ", description)
        model = _get_camera_model(model_id, camera_id)
        parameters = _read_fields(stream, f"<{model.parameter_count}d", description)
        yield _Intrinsics(camera_id, model, width, height, parameters)


def _read_null_terminated_string(stream: BinaryIO, description: str) -> str:
    data = bytearray()
    while (character := _read_fields(stream, "c", description)[0]) != b"\0":
        data += character
    return data.decode(errors="replace")


def _iterate_binary_images(stream: BinaryIO) -> Iterator[_ImageRecord]:
    file_size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    (image_count,) = _read_fields(stream, "<Q", "its image count")
    for index in range(image_count):
        description = f"image {index} of {image_count:,}"
        *pose, camera_id = _read_fields(stream, "<4x7dI", description)
        name = _read_null_terminated_string(stream, description)
        (point_count,) = _read_fields(stream, "<Q", description)
        stream.seek(min(_POINT_2D_SIZE * point_count, file_size), io.SEEK_CUR)  # a larger offset could overflow
        yield _ImageRecord(pose, camera_id, name)


def _iterate_data_lines(stream: BinaryIO) -> Iterator[str]:
    """Return an iterator over the lines that are neither blank nor comments."""
    lines = map(str.strip, io.TextIOWrapper(stream, "utf-8-sig", "replace"))
    return (line for line in lines if line and not line.startswith("#"))


def _iterate_text_intrinsics(stream: BinaryIO) -> Iterator[_Intrinsics]:
    for line in _iterate_data_lines(stream):
        fields = line.split()
        if len(fields) < 4:
            raise DamagedDataError(f"The line {line!r:.80} of cameras.txt needs an id, a model, a width and a height.")
        camera_id = parse_integer(fields[0], "camera id in cameras.txt")
        yield _Intrinsics(
            camera_id=camera_id,
            model=_get_camera_model(fields[1], camera_id),
            width=parse_integer(fields[2], f"width of COLMAP camera {camera_id}"),
            height=parse_integer(fields[3], f"height of COLMAP camera {camera_id}"),
            parameters=parse_floats(fields[4:], f"parameters of COLMAP camera {camera_id}"),
        )


def _is_points_line(line: str) -> bool:
    """Return whether a line of several fields consists of triples, and ends in a 3D point's id."""
    last_field = line.rsplit(maxsplit=1)[1]
    return last_field.lstrip("-").isdigit() and len(line.split()) % 3 == 0


def _iterate_text_images(stream: BinaryIO) -> Iterator[_ImageRecord]:
    # A line of 2D points follows each image. It may be empty, and text editors then drop it, so lines can't be paired.
    for line in _iterate_data_lines(stream):
        fields = line.split(maxsplit=_IMAGE_FIELD_COUNT - 1)
        if len(fields) < _IMAGE_FIELD_COUNT or _is_points_line(line):
            continue
        _, *pose_fields, camera_id_field, name = fields
        pose = parse_floats(pose_fields, f"pose values of the image {name!r:.80}")
        yield _ImageRecord(pose, parse_integer(camera_id_field, f"camera id of the image {name!r:.80}"), name)


def _create_camera(image: _ImageRecord, intrinsics: _Intrinsics) -> Camera:
    check_not_panoramic(intrinsics.model.name, image.name)  # a panorama that no image uses is harmless
    parameters = list(intrinsics.parameters)
    if intrinsics.model.has_single_focal_length:
        parameters = parameters[:1] + parameters
    if len(parameters) < 4:
        raise DamagedDataError(
            f"COLMAP camera {intrinsics.camera_id} has {len(intrinsics.parameters)} parameters, and"
            f" {intrinsics.model.name} has {intrinsics.model.parameter_count}."
        )
    fx, fy, cx, cy = parameters[:4]
    rotation = quats_to_matrices(np.array([image.pose[:4]]))[0].T
    position = -rotation @ image.pose[4:]
    return Camera(Path(image.name).stem, intrinsics.width, intrinsics.height, fx, fy, cx, cy, rotation, position)


def read_cameras(paths: ModelPaths) -> list[Camera]:
    """Return a camera for each image of the model, in the order of the images' names."""
    is_binary = paths.cameras.suffix == ".bin"
    iterate_intrinsics = _iterate_binary_intrinsics if is_binary else _iterate_text_intrinsics
    iterate_images = _iterate_binary_images if is_binary else _iterate_text_images
    with open_for_reading(paths.cameras) as stream:
        intrinsics_by_id = {intrinsics.camera_id: intrinsics for intrinsics in iterate_intrinsics(stream)}
    with open_for_reading(paths.images) as stream:
        images = sorted(iterate_images(stream), key=lambda image: image.name)
    if not images:
        raise DamagedDataError(f"{paths.images.name} lists no images.")
    cameras = []
    for index, image in enumerate(images):
        if image.camera_id not in intrinsics_by_id:
            raise DamagedDataError(
                f"The image {image.name!r:.80} uses camera {image.camera_id}, which {paths.cameras.name} does not list."
            )
        camera = _create_camera(image, intrinsics_by_id[image.camera_id])
        check_camera(camera, index)
        cameras.append(camera)
    return cameras
