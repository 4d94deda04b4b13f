"""The transforms.json of NeRF, Instant-NGP and nerfstudio, whose cameras look along -z with y up."""

import math
from pathlib import Path, PureWindowsPath

import numpy as np

from ...scene.camera import Camera, check_not_panoramic
from ..validation import PILLOW_ERRORS, DamagedDataError, JsonValue, catch_library_errors, is_file
from .checks import check_camera

_NERF_SYNTHETIC_SIZE = (800, 800)  # NeRF's own scenes give only an angle
_OPENGL_TO_OPENCV_SIGNS = (1, -1, -1)
_MIN_FIELD_OF_VIEW = 1e-9  # radians


def _read_image_size(frame: JsonValue, directory: Path) -> tuple[int, int]:
    """Return the width and height that `frame` states, or else its photo's, or else twice its principal point."""
    from PIL import Image

    if "w" in frame and "h" in frame:
        return int(frame["w"].to_float()), int(frame["h"].to_float())
    name = frame.get("file_path", "").to_str().replace("\\", "/")
    for path in filter(is_file, (directory / name, directory / f"{name}.png")):
        errors = (*PILLOW_ERRORS, Image.DecompressionBombError)
        with catch_library_errors(f"the image {path.name!r}", *errors), Image.open(path) as image:
            return image.size
    if "cx" in frame:
        return round(2 * frame["cx"].to_float()), round(2 * frame["cy"].to_float())
    return _NERF_SYNTHETIC_SIZE


def _parse_focal_length(frame: JsonValue, axis: str, pixel_count: int) -> float:
    """Return the focal length along `axis`, on which the image has `pixel_count` pixels, or 0 if it is not given."""
    focal_length = frame.get(f"fl_{axis}", 0).to_float()
    if focal_length:
        return focal_length
    angle_field = frame.get(f"camera_angle_{axis}", 0)
    angle = angle_field.to_float()
    if not angle:
        return 0
    if not _MIN_FIELD_OF_VIEW < angle < math.pi:
        raise angle_field.create_error("an angle between 0 and π radians")
    return pixel_count / 2 / math.tan(angle / 2)


def _parse_frame(frame: JsonValue, index: int, directory: Path) -> Camera:
    check_not_panoramic(frame.get("camera_model").value, frame.get("file_path", f"frame {index}").to_str())
    width, height = _read_image_size(frame, directory)
    fx = _parse_focal_length(frame, "x", width)
    fy = _parse_focal_length(frame, "y", height)
    if not (fx or fy):
        raise DamagedDataError(f"Frame {index} has no focal length: it needs 'fl_x' or 'camera_angle_x'.")
    camera_to_world = frame["transform_matrix"].to_array((4, 4), (3, 4))
    axes = camera_to_world[:3, :3] * _OPENGL_TO_OPENCV_SIGNS
    camera = Camera(
        name=PureWindowsPath(frame.get("file_path", "view").to_str()).stem,
        width=width,
        height=height,
        fx=fx or fy,
        fy=fy or fx,
        cx=frame.get("cx", width / 2).to_float(),
        cy=frame.get("cy", height / 2).to_float(),
        rotation=axes / np.linalg.norm(axes, axis=0),
        position=camera_to_world[:3, 3].copy(),
    )
    check_camera(camera, index)
    return camera


def parse_cameras(transforms: JsonValue, directory: Path) -> list[Camera]:
    """Return the cameras of the transforms.json in `directory`. Its top-level fields are each frame's defaults."""
    return [
        _parse_frame(JsonValue(transforms.to_dict() | frame.to_dict(), f"frame {index}"), index, directory)
        for index, frame in enumerate(transforms["frames"].iterate_items())
    ]
