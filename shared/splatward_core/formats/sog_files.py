"""Access to the files of a SOG, in a zip archive or in a directory."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ..files import open_for_reading
from .validation import DamagedDataError, catch_library_errors, is_file

FileReader = Callable[[str], bytes]  # returns the content of a SOG's file, given its relative path

_MAX_INDEX_BYTES = 16 << 20
_MAX_COMPRESSION_RATIO = 4  # the images are compressed already
_ENCRYPTED_FLAG = 0x1
# zipfile raises the last three for a bad offset or name, and for a feature that it lacks.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, OverflowError, NotImplementedError)


class Archive:
    """A zip archive in memory, whose members can't decompress to much more than its own size."""

    def __init__(self, data: bytes) -> None:
        with catch_library_errors("the zip archive", *_ZIP_ERRORS):
            self._zip_file = zipfile.ZipFile(io.BytesIO(data))
        self._members = {member.filename: member for member in self._zip_file.infolist()}
        self._max_member_bytes = _MAX_INDEX_BYTES + _MAX_COMPRESSION_RATIO * len(data)

    def find_members(self, name: str) -> list[PurePosixPath]:
        """Return the paths of the members called `name`, in any directory."""
        return [path for path in map(PurePosixPath, self._zip_file.namelist()) if path.name == name]

    def read_member(self, path: PurePosixPath) -> bytes:
        """Return the decompressed content of the member at `path`."""
        member = self._members.get(str(path))
        description = f"member {str(path)!r:.200}"
        if member is None:
            raise DamagedDataError(f"The zip archive has no {description}.")
        if member.file_size > self._max_member_bytes:
            raise DamagedDataError(
                f"The {description} claims {member.file_size:,} bytes, and the limit is {self._max_member_bytes:,}."
            )
        # zipfile stops at the declared size only for these two methods, and only if it is asked for that size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DamagedDataError(
                f"The compression method of the {description} must be stored or deflate, not {member.compress_type}."
            )
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise DamagedDataError(f"The {description} is encrypted.")
        with catch_library_errors(f"the {description}", *_ZIP_ERRORS), self._zip_file.open(member) as stream:
            return stream.read(member.file_size)


def read_listed_file(directory: Path, name: str) -> bytes:
    """Read the file `name` that an index in `directory` lists, which must be under that directory."""
    if ".." in Path(name).parts or Path(name).anchor or not is_file(directory / name):
        raise DamagedDataError(f"The SOG needs the file {name!r:.200} in its directory.")
    with open_for_reading(directory / name) as stream:
        return stream.read()
