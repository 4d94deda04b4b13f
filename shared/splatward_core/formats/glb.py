"""Binary glTF with KHR_gaussian_splatting. It is read as plain attributes or as SPZ, and written as plain attributes.

The specification is https://github.com/KhronosGroup/glTF/tree/main/extensions/2.0/Khronos/KHR_gaussian_splatting.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..lazy_rows import LazyRows
from ..scene.activated_splats import (
    ActivatedSplats,
    LazySplats,
    concatenate_splats,
    to_single_line,
)
from ..scene.camera_rig import compute_negative_y_up_matrix
from ..scene.color_space import srgb_to_linear
from ..scene.delivery import CREDIT_COMMENT
from ..scene.spherical_harmonics import SH_C0, count_sh_rest_coefficients
from ..scene.splats import parse_up
from ..scene.transforms import transform_splats
from . import spz
from .gltf import GlbFile, encode_primitive
from .quantization import compute_log_scales, quantize
from .validation import DamagedDataError, JsonValue, UnsupportedDataError, check_gaussian_count, check_indices

_SPLAT_EXTENSION = "KHR_gaussian_splatting"
_FIRST_DRAFT_EXTENSION = "KHR_spz_gaussian_splats_compression"  # Cesium's, which is on the primitive itself
_SPZ_EXTENSIONS = (
    f"{_SPLAT_EXTENSION}_compression_spz_2",
    f"{_SPLAT_EXTENSION}_compression_spz",
    _FIRST_DRAFT_EXTENSION,
)
_SRGB_COLOR_SPACE = "srgb_rec709_display"
_SH_DC_NAME = "SH_DEGREE_0_COEF_0"
_SH_DEGREES = (1, 2, 3, 4)
_LOG_SCALE_NEGATIVE_FRACTION = 0.1  # scales are logarithms if more than this fraction of them is negative
_MIN_PRIMITIVE_COST = 500  # in Gaussians: a few bytes can instance a mesh again, and each instance takes time
_GLTF_TO_PLY = np.diag([-1.0, -1, 1, 1])  # glTF's axes point left, up and forward
_PLY_TO_GLTF_AXIS = 2  # the two systems differ by 180° about Z
_POINTS_MODE = 0
_EXTRAS_KEY = "splatward"
_EXTRAS_VERSION = 1
_MAX_BINARY_SIZE = 2**32 - 2**24  # a GLB's size is a uint32, and this leaves 16 MiB for the JSON
_BASE_ROW_SIZE = 60  # bytes, without the SH above degree 0
_SH_COEFFICIENT_SIZE = 12  # bytes


class _AttributeReader:
    """Reads the attributes of one primitive, by their names without the extension's prefix."""

    def __init__(self, file: GlbFile, primitive: JsonValue) -> None:
        self._file = file
        attributes = primitive["attributes"]
        # Early drafts use the names _SCALE and _ROTATION.
        self._references = {
            name.removeprefix(f"{_SPLAT_EXTENSION}:").removeprefix("_"): attributes[name]
            for name in attributes.to_dict()
        }
        self._indices = file.read_accessor(primitive["indices"])[:, 0] if "indices" in primitive else None
        self._row_count: int | None = None  # that of the first attribute that was read

    def __contains__(self, name: str) -> bool:
        return name in self._references

    def read_attribute(self, name: str, *component_counts: int) -> np.ndarray:
        """Return the attribute `name` as float32 [N, C], where C must be one of `component_counts`."""
        if name not in self:
            raise DamagedDataError(f"A Gaussian primitive has no attribute {name!r}.")
        values = self._file.read_accessor(self._references[name])
        if values.shape[1] not in component_counts:
            raise DamagedDataError(
                f"The attribute {name!r} must have {component_counts[0]} components, not {values.shape[1]}."
            )
        if self._indices is not None:
            check_indices(self._indices, len(values), f"primitive's indices into {name!r}")
            values = values[self._indices]
        if self._row_count not in (None, len(values)):
            raise DamagedDataError(f"The attribute {name!r} must have {self._row_count:,} rows, not {len(values):,}.")
        self._row_count = len(values)
        return np.asarray(values, np.float32)


def _read_opacities(reader: _AttributeReader) -> np.ndarray:
    if "OPACITY" in reader:
        return reader.read_attribute("OPACITY", 1)[:, 0]
    return reader.read_attribute("COLOR_0", 4)[:, 3]  # early drafts keep the opacity here


def _has_logarithmic_scales(scales: np.ndarray) -> bool:
    """Return whether `scales` [N, 3] are logarithms, as in a draft of the specification, instead of lengths."""
    return bool(np.count_nonzero(scales < 0) > _LOG_SCALE_NEGATIVE_FRACTION * scales.size)


def _list_sh_rest_names(max_degree: int) -> list[str]:
    """Return the names of the SH attributes above degree 0, in the order of `sh_rest`."""
    return [
        f"SH_DEGREE_{degree}_COEF_{index}" for degree in range(1, max_degree + 1) for index in range(2 * degree + 1)
    ]


def _decode_attributes(reader: _AttributeReader) -> LazySplats:
    positions = reader.read_attribute("POSITION", 3)
    quats_xyzw = reader.read_attribute("ROTATION", 4)
    scales = reader.read_attribute("SCALE", 3)
    has_log_scales = _has_logarithmic_scales(scales)
    opacities = _read_opacities(reader)
    has_sh_dc = _SH_DC_NAME in reader  # early drafts keep the color in COLOR_0
    colors = reader.read_attribute(_SH_DC_NAME, 3) if has_sh_dc else reader.read_attribute("COLOR_0", 3, 4)[:, :3]
    max_degree = max((degree for degree in _SH_DEGREES if f"SH_DEGREE_{degree}_COEF_0" in reader), default=0)
    sh_coefficients = [reader.read_attribute(name, 3) for name in _list_sh_rest_names(max_degree)]

    def decode_rows(row_slice: slice) -> ActivatedSplats:
        sh_rest = np.empty((len(sh_coefficients), *positions[row_slice].shape), np.float32)  # [K, N, 3]
        for index, coefficients in enumerate(sh_coefficients):
            sh_rest[index] = coefficients[row_slice]
        return ActivatedSplats(
            positions=positions[row_slice],
            quats=np.roll(quats_xyzw[row_slice], 1, axis=1),
            log_scales=scales[row_slice] if has_log_scales else compute_log_scales(scales[row_slice]),
            opacities=opacities[row_slice],
            base_colors=0.5 + SH_C0 * colors[row_slice] if has_sh_dc else colors[row_slice],
            sh_rest=sh_rest.transpose(1, 0, 2),
        )

    return LazyRows(len(positions), decode_rows)


def _find_spz_extension(primitive: JsonValue) -> JsonValue | None:
    """Return the SPZ compression extension, which is inside the splat extension or on the primitive itself."""
    extensions = primitive["extensions"]
    nested_extensions = extensions.get(_SPLAT_EXTENSION, {}).get("extensions", {})
    for name in _SPZ_EXTENSIONS:
        for parent in (nested_extensions, extensions):
            if parent.get(name).value:
                return parent[name]
    return None


def _decode_primitive(file: GlbFile, primitive: JsonValue) -> LazySplats:
    color_space = primitive["extensions"].get(_SPLAT_EXTENSION, {}).get("colorSpace", _SRGB_COLOR_SPACE).to_str()
    if color_space != _SRGB_COLOR_SPACE:
        raise UnsupportedDataError(
            f"The Gaussians have colorSpace={color_space!r:.80}, and Splatward blends only in {_SRGB_COLOR_SPACE!r}:"
            " export them in sRGB."
        )
    spz_extension = _find_spz_extension(primitive)
    if spz_extension is not None:
        return spz.decode_as_stored(bytes(file.get_buffer_view(spz_extension["bufferView"]))).clouds
    return _decode_attributes(_AttributeReader(file, primitive))


def _transform_cloud(cloud: ActivatedSplats, matrix: np.ndarray) -> ActivatedSplats:
    """Apply `matrix` [4, 4]. The translation is added in float64, since it may be to Earth-centered coordinates."""
    if np.array_equal(matrix, _GLTF_TO_PLY):
        return cloud.rotate_180_degrees(_PLY_TO_GLTF_AXIS)
    linear_part = matrix.copy()
    linear_part[:3, 3] = 0
    splats = cloud.to_splats()
    cloud = ActivatedSplats.from_valid_splats(transform_splats(splats, linear_part))
    return replace(cloud, positions=cloud.positions + matrix[:3, 3], reader_notices=splats.reader_notices)


def _has_gaussians(primitive: JsonValue) -> bool:
    extensions = primitive.get("extensions", {}).to_dict()
    return _SPLAT_EXTENSION in extensions or _FIRST_DRAFT_EXTENSION in extensions


def _read_comments(file: GlbFile) -> list[str]:
    """Return the PLY comments that `encode` stored, or none for a file from another program."""
    extras = file.get_asset_extras()
    if not isinstance(extras.value, dict) or _EXTRAS_KEY not in extras:
        return []
    return [comment.to_str() for comment in extras[_EXTRAS_KEY].get("comments", []).iterate_items()]


def decode(data: bytes) -> LazySplats:
    """Decode and concatenate every instance of a Gaussian primitive in a GLB, with its node's transform.

    The result has -Y up, unless a stored comment states the up axis that the asset had before it was encoded.
    """
    file = GlbFile(data)
    comments = _read_comments(file)
    gltf_to_asset = compute_negative_y_up_matrix(parse_up(comments)).T @ _GLTF_TO_PLY
    instances = []
    has_other_primitives = False
    cost = 0  # in Gaussians
    for mesh, world_matrix in file.iterate_mesh_instances():
        for primitive in mesh["primitives"].iterate_items():
            if _has_gaussians(primitive):
                transform_cloud = partial(_transform_cloud, matrix=gltf_to_asset @ world_matrix)
                instances.append(_decode_primitive(file, primitive).map(transform_cloud))
                cost += max(len(instances[-1]), _MIN_PRIMITIVE_COST)
            else:
                has_other_primitives = True
                cost += 1
            check_gaussian_count(cost, len(data))
    if not instances:
        raise UnsupportedDataError("The glTF has no Gaussians in it: open meshes with a glTF importer.")
    clouds = instances[0]
    if len(instances) > 1:
        clouds = concatenate_splats([instance.read_all() for instance in instances]).to_lazy_rows()
    notices = ("The file's meshes are left out.",) if has_other_primitives else ()
    return clouds.map(lambda cloud: replace(cloud, comments=comments, reader_notices=cloud.reader_notices + notices))


def _check_size(gaussian_count: int, sh_degree: int) -> None:
    row_size = _BASE_ROW_SIZE + _SH_COEFFICIENT_SIZE * count_sh_rest_coefficients(sh_degree)
    max_count = _MAX_BINARY_SIZE // row_size
    if gaussian_count > max_count:
        raise UnsupportedDataError(
            f"It has {gaussian_count:,} Gaussians, and a GLB's 4 GiB hold {max_count:,} with SH of degree {sh_degree}:"
            " write a .ply or a .sog."
        )


def _encode_attributes(cloud: ActivatedSplats) -> dict[str, np.ndarray]:
    """Return the vertex attributes [N, C] of `cloud`, which has -Y up, in glTF's axes."""
    cloud = cloud.rotate_180_degrees(_PLY_TO_GLTF_AXIS)
    splat_attributes = {
        "ROTATION": np.roll(cloud.quats, -1, axis=1),  # to xyzw
        "SCALE": np.exp(cloud.log_scales),
        "OPACITY": cloud.opacities[:, None],
        _SH_DC_NAME: (cloud.base_colors - 0.5) / np.float32(SH_C0),
        **dict(zip(_list_sh_rest_names(cloud.sh_degree), cloud.sh_rest.transpose(1, 0, 2), strict=True)),
    }
    # A viewer without the extension draws points in COLOR_0, which is linear.
    point_colors = np.column_stack([srgb_to_linear(cloud.base_colors.clip(0, 1)), cloud.opacities])
    attributes = {
        "POSITION": cloud.positions,
        "COLOR_0": quantize(point_colors),
        **{f"{_SPLAT_EXTENSION}:{name}": values for name, values in splat_attributes.items()},
    }
    return {name: np.ascontiguousarray(values) for name, values in attributes.items()}


def _describe_asset(comments: list[str]) -> dict[str, Any]:
    """Return the fields of the glTF's `asset`. A credit is also its copyright, which other programs show."""
    comments = [to_single_line(comment) for comment in dict.fromkeys(comments)]
    asset: dict[str, Any] = {"generator": "Splatward"}
    credit = next((comment for comment in comments if comment.startswith(CREDIT_COMMENT)), None)
    if credit:
        asset["copyright"] = credit.removeprefix(CREDIT_COMMENT)
    if comments:
        asset["extras"] = {_EXTRAS_KEY: {"version": _EXTRAS_VERSION, "comments": comments}}
    return asset


def encode(clouds: LazySplats) -> Iterable[bytes | memoryview]:
    """Return the consecutive parts of a GLB. `clouds` have been rotated to -Y up from the axis in their comments."""
    first_cloud = clouds.read_first()
    _check_size(len(clouds), first_cloud.sh_degree)
    extension = {"kernel": "ellipse", "colorSpace": _SRGB_COLOR_SPACE}
    primitive = {"mode": _POINTS_MODE, "extensions": {_SPLAT_EXTENSION: extension}}
    asset = _describe_asset(first_cloud.list_header_comments())
    return encode_primitive(list(clouds.map(_encode_attributes)), primitive, asset)
