"""The names, extensions and signatures by which a scene's format is recognized."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..errors import FileFormatError
from ..files import PathLike
from ..scene.activated_splats import LazySplats
from . import glb, gltf, ksplat, parallel_gzip, sog, splat, spz, streamed_sog

WRITABLE_FORMATS = ("compressed.ply", "ply", "sog", "spz", "splat", "glb")  # each is a file extension, without its dot
UNQUANTIZED_FORMATS = ("ply", "glb")
READABLE_FORMATS = (*WRITABLE_FORMATS, "ksplat")
SIGNATURE_SIZE = 8  # bytes: enough for each signature, and for a PLY's after a byte order mark

Decoder = Callable[[bytes], LazySplats]

_DECODERS_BY_SIGNATURE: dict[bytes, Decoder] = {
    b"PK\x03\x04": streamed_sog.decode_archive,
    parallel_gzip.SIGNATURE: spz.decode,
    spz.SIGNATURE: spz.decode,
    gltf.SIGNATURE: glb.decode,
}
_DECODERS_BY_EXTENSION: dict[str, Decoder] = {
    ".splat": splat.decode,
    ".ksplat": ksplat.decode,
    ".sog": sog.decode,
    ".spz": spz.decode,
    ".glb": glb.decode,
}


class _UnsupportedFormat(NamedTuple):
    extensions: tuple[str, ...]
    description: str
    remedy: str


_UNSUPPORTED_FORMATS = (
    _UnsupportedFormat((".gltf",), "a text glTF (.gltf)", "export it as one binary .glb"),
    _UnsupportedFormat(
        (".lcc", ".lcc2"), "an XGRIDS LCC scene", "convert it to a PLY, for example with splat-transform"
    ),
    _UnsupportedFormat((".usdz", ".usd", ".usda", ".usdc"), "a USD or USDZ scene", "export its Gaussians as a PLY"),
)
# A batch lists these files too, so that they fail by name.
UNSUPPORTED_EXTENSIONS = tuple(extension for entry in _UNSUPPORTED_FORMATS for extension in entry.extensions)


def has_ply_signature(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` is a PLY."""
    return prefix.removeprefix(codecs.BOM_UTF8).startswith((b"ply\n", b"ply\r"))


def has_packed_signature(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` may be a SOG, an SPZ or a GLB."""
    return prefix.startswith(tuple(_DECODERS_BY_SIGNATURE))


def check_extension_is_supported(path: Path) -> None:
    """Refuse a known splat format that Splatward does not read."""
    for extensions, description, remedy in _UNSUPPORTED_FORMATS:
        if path.suffix.lower() in extensions:
            raise FileFormatError(f"{path.name} is {description}, which Splatward does not read: {remedy}.")


def select_decoder(path: Path, prefix: bytes) -> Decoder | None:
    """Return the decoder of the packed file that starts with `prefix`, or None to leave it to the PLY reader."""
    if not prefix or has_ply_signature(prefix):
        return None
    if not prefix.startswith(gltf.SIGNATURE):  # a GLB may be misnamed .gltf
        check_extension_is_supported(path)
    if path.suffix != ".splat":  # a .splat has no header, so it may start with any signature
        for signature, decoder in _DECODERS_BY_SIGNATURE.items():
            if prefix.startswith(signature):
                return decoder
    return _DECODERS_BY_EXTENSION.get(path.suffix.lower())


def get_output_format(path: PathLike) -> str:
    """Return the member of `WRITABLE_FORMATS` that is the extension of `path`."""
    name = Path(path).name
    for format_name in WRITABLE_FORMATS:
        if name.lower().endswith(f".{format_name}"):
            return format_name
    raise FileFormatError(
        f"{name} names a format that Splatward does not write: use one of the extensions"
        f" .{', .'.join(WRITABLE_FORMATS)}."
    )
