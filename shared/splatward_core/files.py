"""Path validation, atomic writes, and file errors that state their cause."""

import errno
import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .errors import SplatwardError

PathLike = str | os.PathLike[str]

_PRIVATE_FILE_MODE = 0o600
_DEFAULT_FILE_MODE = 0o666  # before the umask
_TEMPORARY_NAME_BYTES = 6
_PATH_HASH_LENGTH = 32  # hexadecimal digits
_PATH_REMEDIES = {
    errno.ENAMETOOLONG: "its name is too long for the file system, so use a shorter one",
    errno.ELOOP: "it leads through a loop of symbolic links, so repair or remove the link",
}


def _get_stat_errno(path: Path) -> int | None:
    """Return the errno with which `path.stat()` fails, or None if it succeeds."""
    try:
        path.stat()
    except OSError as error:
        return error.errno
    return None


def _has_overlong_component(missing_path: Path) -> bool:
    """Return whether a component of the absolute `missing_path` is too long for the file system."""
    # A lookup stops at the first missing directory, so the names below it are tried in one that exists.
    ancestor = next((parent for parent in missing_path.parents if _get_stat_errno(parent) is None), missing_path)
    missing_names = missing_path.relative_to(ancestor).parts
    return any(_get_stat_errno(ancestor / name) == errno.ENAMETOOLONG for name in missing_names)


def check_path(path: PathLike) -> None:
    """Reject a path that is too long or is a symlink loop, on which pathlib's predicates raise. It need not exist."""
    absolute_path = Path(path).absolute()
    if "\0" in str(absolute_path):
        raise SplatwardError(f"{str(path)!r} can't be used: its name contains a null character.")
    error_number = _get_stat_errno(absolute_path)
    if error_number == errno.ENOENT and _has_overlong_component(absolute_path):
        error_number = errno.ENAMETOOLONG
    if error_number in _PATH_REMEDIES:
        raise SplatwardError(f"{path} can't be used: {_PATH_REMEDIES[error_number]}.")


@contextmanager
def explain_path_errors() -> Iterator[None]:
    """Convert the errors that `check_path` detects to a `SplatwardError`, for paths that are derived later."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # Before Python 3.13, `Path.resolve` raises a RuntimeError while it handles the OSError of a loop.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.errno not in _PATH_REMEDIES:
            raise
        raise SplatwardError(f"{cause.filename} can't be used: {_PATH_REMEDIES[cause.errno]}.") from error


@contextmanager
def open_for_reading(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that the user named, and convert an OSError from opening or reading it to a `SplatwardError`."""
    check_path(path)
    try:
        with Path(path).open("rb") as stream:
            yield stream
    except FileNotFoundError:
        raise SplatwardError(f"{path} does not exist: check the file name and the directory.") from None
    except OSError as error:
        raise SplatwardError(f"{path} can't be read: {error.strerror}.") from error


def create_write_error(path: PathLike, error: OSError | UnicodeError) -> SplatwardError:
    """Return the error that tells the user why writing `path` failed with `error`."""
    if not isinstance(error, OSError):
        return SplatwardError(f"{path} can't be written: its name is not valid Unicode, so choose another name.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SplatwardError(f"{path} can't be written: the disk is full ({error.strerror}), so free some space.")
    return SplatwardError(f"{path} can't be written: {error.strerror}.")


@contextmanager
def open_atomic(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block succeeds, and is deleted otherwise.

    Missing directories are created. If `private` is set, only this user can access the file.
    """
    check_path(path)
    target = Path(path)
    temporary_path = target.with_name(f".splatward-{secrets.token_hex(_TEMPORARY_NAME_BYTES)}.partial")
    mode = _PRIVATE_FILE_MODE if private else _DEFAULT_FILE_MODE
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise create_write_error(path, error) from error


def write_bytes(path: PathLike, data: bytes, *, private: bool = False) -> None:
    """Write `data` to `path` atomically."""
    with open_atomic(path, private=private) as stream:
        stream.write(data)


def write_private_json(path: PathLike, record: Mapping[str, Any]) -> None:
    """Write `record` atomically, to a JSON file that only this user can access."""
    write_bytes(path, json.dumps(record).encode(), private=True)


def check_output_is_not_input(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `output` is the same file as one of `inputs`, under any name or link."""
    check_path(output)
    for input_path in inputs:
        check_path(input_path)
        if Path(output).exists() and Path(input_path).exists() and Path(output).samefile(input_path):
            raise SplatwardError(f"{output} is also the input, and would be lost: choose another name for the output.")


def hash_path(path: PathLike) -> str:
    """Return a hash that identifies the resolved `path` without revealing it."""
    canonical_path = os.path.normcase(Path(path).resolve())
    return hashlib.sha256(os.fsencode(canonical_path)).hexdigest()[:_PATH_HASH_LENGTH]
