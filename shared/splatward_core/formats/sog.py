"""PlayCanvas's SOG: a meta.json and lossless images with one Gaussian in each pixel, in a directory or a zip."""

import io
import json
import math
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..lazy_rows import LazyRows, map_in_threads, run_on_row_slices
from ..scene.activated_splats import ActivatedSplats, LazySplats
from ..scene.spherical_harmonics import SH_C0
from .codebook import SCALAR_CODEBOOK_SIZE, create_scalar_codebook, create_vector_codebook
from .quantization import MAX_UINT16, decode_smallest_three, dequantize, encode_smallest_three, quantize
from .sog_files import Archive, FileReader, read_listed_file
from .validation import (
    PILLOW_ERRORS,
    DamagedDataError,
    JsonValue,
    UnsupportedDataError,
    catch_library_errors,
    check_gaussian_count,
    check_indices,
    parse_json,
)

META_FILE_NAME = "meta.json"

_READABLE_VERSIONS = (1, 2, 3)
_WRITTEN_VERSION = 2  # more viewers read it than version 3
# The images that each attribute lists in `files`, under the names that the encoder gives them.
_IMAGE_NAMES = {
    "means": ("means_l", "means_u"),
    "quats": ("quats",),
    "scales": ("scales",),
    "sh0": ("sh0",),
    "shN": ("shN_centroids", "shN_labels"),
}
_MAX_PIXELS_PER_GAUSSIAN = 4
_MAX_EXTRA_PIXEL_COUNT = 1 << 21  # enough for the largest SH palette
_IMAGE_WIDTH_MULTIPLE = 4

_PALETTE_ENTRIES_PER_ROW = 64
_MAX_PALETTE_SIZE = 65536
_PALETTE_WIDTHS = tuple(_PALETTE_ENTRIES_PER_ROW * coefficient_count for coefficient_count in (3, 8, 15, 24))

_QUAT_INDEX_BASE = 252  # a quaternion's alpha is this plus the index of its largest component
_QUAT_INDEX_MASK = 0b11
_ROTATION_VECTOR_ZERO_LEVEL = 128  # in version 3
_ROTATION_VECTOR_RANGE = 127
_OPAQUE_LEVEL = 204  # in version 3, which stores the square root of the opacity
_MIN_LOG_SCALE = -20
_MIN_BOUNDS_EXTENT = 1e-30  # avoids a division by zero


def _decode_image(name: str, data: bytes, max_pixel_count: int) -> np.ndarray:
    """Return the RGBA pixels [H, W, 4] of a WebP or PNG image."""
    from PIL import Image

    description = f"image {name!r:.200}"
    with catch_library_errors(f"the {description}", *PILLOW_ERRORS, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(data), formats=["WEBP", "PNG"])
    if image.width * image.height > max_pixel_count:
        raise DamagedDataError(f"The {description} is {image.width}×{image.height} px, far larger than the SOG needs.")
    with catch_library_errors(f"the {description}", *PILLOW_ERRORS):
        image.load()
        rgba_image = image if image.mode == "RGBA" else image.convert("RGBA")
    return np.asarray(rgba_image)


def _read_images(meta: JsonValue, read_file: FileReader, count: int, file_size: float) -> dict[str, np.ndarray]:
    """Return the images [H, W, 4] of a SOG with `count` Gaussians, by their names in `_IMAGE_NAMES`."""
    file_names = {
        image_name: meta[attribute]["files"].get_item(index).to_str()
        for attribute, image_names in _IMAGE_NAMES.items()
        if attribute != "shN" or attribute in meta
        for index, image_name in enumerate(image_names)
    }
    contents = [read_file(file_name) for file_name in file_names.values()]
    check_gaussian_count(count, int(min(sum(map(len, contents)), file_size)))
    max_pixel_count = _MAX_PIXELS_PER_GAUSSIAN * count + _MAX_EXTRA_PIXEL_COUNT
    files = zip(file_names.values(), contents, strict=True)
    images = map_in_threads(lambda file: _decode_image(*file, max_pixel_count), files)
    return dict(zip(file_names, images, strict=True))


def _get_gaussian_pixels(images: dict[str, np.ndarray], name: str, count: int) -> np.ndarray:
    """Return the first `count` pixels [count, 4] of the image `name`."""
    pixels = images[name].reshape(-1, 4)
    if len(pixels) < count:
        raise DamagedDataError(f"The {name} image has {len(pixels):,} pixels, too few for {count:,} Gaussians.")
    return pixels[:count]


def _decode_levels(attribute: JsonValue, levels: np.ndarray) -> np.ndarray:
    """Look `levels` [..., C] up in the attribute's codebook, or in version 1, interpolate between its bounds."""
    if "codebook" in attribute:
        codebook = attribute["codebook"].to_array(dtype=np.float32)
        if len(codebook) < SCALAR_CODEBOOK_SIZE:
            check_indices(levels, len(codebook), "codebook indices")
        return codebook.take(levels)
    shapes = [levels.shape[-1:], (1,), ()]
    minimum = attribute["mins"].to_array(*shapes, dtype=np.float32)
    maximum = attribute["maxs"].to_array(*shapes, dtype=np.float32)
    return minimum + dequantize(levels) * (maximum - minimum)


def _decode_positions(means: JsonValue, low_bytes: np.ndarray, high_bytes: np.ndarray) -> np.ndarray:
    """Return float64 positions [N, 3]. They are stored as sign(x) log(1 + |x|), in 16 bits between bounds."""
    minimum = means["mins"].to_array((3,))[:, None]
    maximum = means["maxs"].to_array((3,))[:, None]
    levels = low_bytes.T[:3] + 256.0 * high_bytes.T[:3]
    log_positions = minimum + levels / MAX_UINT16 * (maximum - minimum)
    return np.copysign(np.expm1(np.abs(log_positions)), log_positions).T


def _decode_quats(pixels: np.ndarray, version: int) -> np.ndarray:
    """Return the quaternions [N, 4] of `pixels` [N, 4]."""
    if version < 3:
        return decode_smallest_three(pixels[:, 3] & _QUAT_INDEX_MASK, 2 * dequantize(pixels[:, :3]) - 1)
    # A rotation vector lies along the axis, and its norm is the angle divided by π.
    rotation_vectors = (pixels[:, :3].astype(np.float32) - _ROTATION_VECTOR_ZERO_LEVEL) / _ROTATION_VECTOR_RANGE
    norms = np.linalg.norm(rotation_vectors, axis=1, keepdims=True)
    return np.hstack([np.cos(np.pi / 2 * norms), np.pi / 2 * np.sinc(norms / 2) * rotation_vectors])


def _decode_sh_dc_and_opacities(sh0: JsonValue, pixels: np.ndarray, version: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the SH DC coefficients [N, 3] and the opacities [N] of `pixels` [N, 4]."""
    if version == 1:
        values = _decode_levels(sh0, pixels)
        opacity_logits = values[:, 3]
        return values[:, :3], 0.5 + 0.5 * np.tanh(opacity_logits / 2)
    sh_dc = _decode_levels(sh0, pixels[:, :3])
    if version == 2:
        return sh_dc, dequantize(pixels[:, 3])
    return sh_dc, np.square(dequantize(pixels[:, 3], _OPAQUE_LEVEL))


def _decode_sh_palette(meta: JsonValue, images: dict[str, np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the SH palette [P, 3, K], in a PLY's channel-major order, and each Gaussian's label [count]."""
    if "shN" not in meta:
        return np.empty((1, 3, 0), np.float32), np.zeros(count, np.uint16)
    palette_image = images["shN_centroids"]
    width = palette_image.shape[1]
    if width not in _PALETTE_WIDTHS:
        raise DamagedDataError(f"The width of the SH palette must be one of {list(_PALETTE_WIDTHS)}, not {width}.")
    levels = palette_image.reshape(-1, width // _PALETTE_ENTRIES_PER_ROW, 4)[..., :3]  # [P, K, 3]
    palette = np.empty((len(levels), 3, levels.shape[1]), np.float32)

    def decode_entries(row_slice: slice) -> None:
        palette[row_slice] = _decode_levels(meta["shN"], levels[row_slice]).transpose(0, 2, 1)

    run_on_row_slices(decode_entries, len(levels))
    labels = _get_gaussian_pixels(images, "shN_labels", count).view("<u2")[:, 0]  # red and green
    check_indices(labels, len(palette), "SH palette labels")
    return palette, labels


def parse_comments(meta: JsonValue) -> list[str]:
    """Return the comments of a meta.json or a lod-meta.json."""
    return [comment.to_str() for comment in meta.get("comments", []).iterate_items()]


def decode_files(read_file: FileReader, file_size: float = math.inf) -> LazySplats:
    """Decode the SOG whose files `read_file` reads, and which takes at most `file_size` bytes on disk."""
    meta = parse_json(read_file(META_FILE_NAME), META_FILE_NAME)
    if not isinstance(meta.value, dict) or "means" not in meta:
        raise UnsupportedDataError(
            "The JSON has no 'means' field, so it is not a SOG's meta.json, nor a streamed SOG's lod-meta.json."
        )
    version = meta.get("version", 1).to_int()
    if version not in _READABLE_VERSIONS:
        raise UnsupportedDataError(f"The SOG has version {version}, and Splatward reads versions 1 to 3.")
    count_field = meta["count"] if version > 1 else meta["means"]["shape"].get_item(0)
    count = count_field.to_int()
    images = _read_images(meta, read_file, count, file_size)
    pixels = {name: _get_gaussian_pixels(images, name, count) for name in images if name not in _IMAGE_NAMES["shN"]}
    palette, labels = _decode_sh_palette(meta, images, count)
    comments = parse_comments(meta)

    def decode_rows(row_slice: slice) -> ActivatedSplats:
        # With each channel contiguous, numpy vectorizes the operations on it.
        block = {name: np.asfortranarray(values[row_slice]) for name, values in pixels.items()}
        sh_dc, opacities = _decode_sh_dc_and_opacities(meta["sh0"], block["sh0"], version)
        return ActivatedSplats(
            positions=_decode_positions(meta["means"], block["means_l"], block["means_u"]),
            quats=_decode_quats(block["quats"], version),
            log_scales=_decode_levels(meta["scales"], block["scales"][:, :3]),
            opacities=opacities,
            base_colors=0.5 + SH_C0 * sh_dc,
            sh_rest=palette.take(labels[row_slice], axis=0).transpose(0, 2, 1),
            antialiased=meta.get("model").value == "antialiased" or meta.get("antialias").value is True,
            comments=comments,
            reader_notices=("The SOG's own further columns are left out.",) if meta.get("blind").value else (),
        )

    return LazyRows(count, decode_rows)


def decode(data: bytes) -> LazySplats:
    """Decode a bundled SOG, whose files may be in any one directory of the zip."""
    archive = Archive(data)
    meta_paths = archive.find_members(META_FILE_NAME)
    if len(meta_paths) != 1:
        raise UnsupportedDataError(
            f"The zip archive has {len(meta_paths)} files named {META_FILE_NAME}, and a SOG has one."
        )
    return decode_files(lambda name: archive.read_member(meta_paths[0].parent / name), len(data))


def decode_unbundled(meta_path: Path) -> LazySplats:
    """Decode the SOG whose index is at `meta_path`, which need not be named meta.json."""
    return decode_files(
        lambda name: read_listed_file(meta_path.parent, meta_path.name if name == META_FILE_NAME else name)
    )


class _EncodedAttribute(NamedTuple):
    fields: dict[str, Any]  # its object in meta.json, without `files`
    images: list[np.ndarray]  # the uint8 pixels [N, 3] or [N, 4] of each image, in the order of `_IMAGE_NAMES`


def _encode_positions(positions: np.ndarray) -> _EncodedAttribute:
    log_positions = np.sign(positions) * np.log1p(np.abs(positions.astype(float)))
    minimum = log_positions.min(0)
    maximum = log_positions.max(0)
    levels = quantize((log_positions - minimum) / (maximum - minimum).clip(_MIN_BOUNDS_EXTENT), MAX_UINT16)
    low_bytes = (levels & 0xFF).astype(np.uint8)
    high_bytes = (levels >> 8).astype(np.uint8)
    return _EncodedAttribute({"mins": minimum.tolist(), "maxs": maximum.tolist()}, [low_bytes, high_bytes])


def _encode_quats(quats: np.ndarray) -> _EncodedAttribute:
    largest_indices, components = encode_smallest_three(quats)
    alphas = (_QUAT_INDEX_BASE + largest_indices).astype(np.uint8)
    return _EncodedAttribute({}, [np.column_stack([quantize((components + 1) / 2), alphas])])


def _encode_log_scales(log_scales: np.ndarray) -> _EncodedAttribute:
    codebook = create_scalar_codebook(log_scales.clip(_MIN_LOG_SCALE))
    return _EncodedAttribute({"codebook": codebook.entries.tolist()}, [codebook.indices])


def _encode_colors_and_opacities(cloud: ActivatedSplats) -> _EncodedAttribute:
    codebook = create_scalar_codebook((cloud.base_colors - 0.5) / SH_C0)
    pixels = np.column_stack([codebook.indices, quantize(cloud.opacities)])
    return _EncodedAttribute({"codebook": codebook.entries.tolist()}, [pixels])


def _encode_sh_rest(cloud: ActivatedSplats) -> _EncodedAttribute:
    palette, labels = create_vector_codebook(cloud.sh_rest.reshape(len(cloud), -1), min(len(cloud), _MAX_PALETTE_SIZE))
    codebook = create_scalar_codebook(palette)
    label_pixels = np.column_stack([labels & 0xFF, labels >> 8, np.zeros_like(labels)]).astype(np.uint8)
    fields = {"count": len(palette), "bands": cloud.sh_degree, "codebook": codebook.entries.tolist()}
    return _EncodedAttribute(fields, [codebook.indices.reshape(-1, 3), label_pixels])


def _encode_webp(pixels: np.ndarray, width: int) -> bytes:
    """Encode the row-major `pixels` [N, 3] or [N, 4] as a lossless WebP image."""
    from PIL import Image

    padded_pixels = np.pad(pixels, ((0, -len(pixels) % width), (0, 0)))
    image = Image.fromarray(padded_pixels.reshape(-1, width, pixels.shape[1]))
    stream = io.BytesIO()
    # Without `exact`, the color of a pixel whose alpha is zero is discarded.
    image.save(stream, "WEBP", lossless=True, exact=True, method=1, quality=20)
    return stream.getvalue()


def _create_meta(cloud: ActivatedSplats, attributes: dict[str, _EncodedAttribute]) -> dict[str, Any]:
    entries = {
        attribute: encoded.fields | {"files": [f"{name}.webp" for name in _IMAGE_NAMES[attribute]]}
        for attribute, encoded in attributes.items()
    }
    # The order of the keys is fixed, so that an asset gives the same bytes in every release.
    meta: dict[str, Any] = {"version": _WRITTEN_VERSION, "asset": {"generator": "Splatward"}, "count": len(cloud)}
    meta["quats"] = entries.pop("quats")
    if cloud.antialiased:
        meta |= {"antialias": True, "model": "antialiased"}
    meta["means"] = entries.pop("means")
    meta["comments"] = cloud.comments
    return meta | entries


def encode(clouds: LazySplats) -> Iterable[bytes]:
    """Return the one part of a bundled SOG. In spatial order, its images compress well."""
    cloud = clouds.read_all()
    attributes = {
        "means": _encode_positions(cloud.positions),
        "quats": _encode_quats(cloud.quats),
        "scales": _encode_log_scales(cloud.log_scales),
        "sh0": _encode_colors_and_opacities(cloud),
    }
    if cloud.sh_degree:
        attributes["shN"] = _encode_sh_rest(cloud)
    image_width = _IMAGE_WIDTH_MULTIPLE * math.ceil(len(cloud) ** 0.5 / _IMAGE_WIDTH_MULTIPLE)
    palette_width = _PALETTE_ENTRIES_PER_ROW * cloud.sh_rest.shape[1]
    stream = io.BytesIO()
    with ThreadPoolExecutor() as pool, zipfile.ZipFile(stream, "w") as archive:
        futures = {
            name: pool.submit(_encode_webp, pixels, palette_width if name == "shN_centroids" else image_width)
            for attribute, encoded in attributes.items()
            for name, pixels in zip(_IMAGE_NAMES[attribute], encoded.images, strict=True)
        }
        for name, future in futures.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.webp"), future.result())
        archive.writestr(zipfile.ZipInfo(META_FILE_NAME), json.dumps(_create_meta(cloud, attributes)))
    return [stream.getvalue()]
