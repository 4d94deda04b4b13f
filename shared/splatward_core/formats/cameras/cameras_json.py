"""The Inria trainer's cameras.json, extended with the optional fields cx, cy, orthographic and near."""

import json
from collections.abc import Sequence
from typing import Any

from ...files import PathLike, write_bytes
from ...scene.camera import Camera
from ..validation import JsonValue
from .checks import check_camera

_INTRINSIC_FIELDS = ("width", "height", "fx", "fy", "cx", "cy", "orthographic", "near")


def _parse_name(field: JsonValue) -> str:
    if not isinstance(field.value, str | int | float):  # some exporters number their images
        raise field.create_error("a string")
    return str(field.value)


def parse_camera(entry: dict[str, Any], index: int = 0) -> Camera:
    """Validate and convert the `entry` at `index` of a cameras.json."""
    fields = JsonValue(entry, f"camera {index}")
    width = int(fields["width"].to_float())
    height = int(fields["height"].to_float())
    camera = Camera(
        name=_parse_name(fields.get("img_name", f"{index:04}")),
        width=width,
        height=height,
        fx=fields["fx"].to_float(),
        fy=fields["fy"].to_float(),
        cx=fields.get("cx", width / 2).to_float(),
        cy=fields.get("cy", height / 2).to_float(),
        rotation=fields["rotation"].to_array((3, 3), (9,)).reshape(3, 3),
        position=fields["position"].to_array((3,), (3, 1), (1, 3)).reshape(3),
        orthographic=fields.get("orthographic").value is True,
        near=fields.get("near", Camera.near).to_float(),
    )
    check_camera(camera, index)
    return camera


def serialize_camera(camera: Camera) -> dict[str, Any]:
    """Return the entry of `camera` in a cameras.json, without its id."""
    entry = {"img_name": camera.name, "position": camera.position.tolist(), "rotation": camera.rotation.tolist()}
    return entry | {name: getattr(camera, name) for name in _INTRINSIC_FIELDS}


def write_cameras(cameras: Sequence[Camera], path: PathLike) -> None:
    """Write `cameras` atomically as a cameras.json."""
    entries = [{"id": index} | serialize_camera(camera) for index, camera in enumerate(cameras)]
    write_bytes(path, json.dumps(entries).encode())
