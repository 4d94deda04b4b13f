"""Finds the assets under a source directory, and assigns each one a unique output path."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from splatward_core import READABLE_FORMATS, WRITABLE_FORMATS, SettingsError, SplatwardError, check_path
from splatward_core.formats import sog, streamed_sog
from splatward_core.formats.detection import UNSUPPORTED_EXTENSIONS

from .manifest import MANIFEST_NAME

logger = logging.getLogger(__name__)

_FALLBACK_FORMAT = "ply"  # for an asset whose own format can't be written


@dataclass(frozen=True)
class BatchItem:
    """One asset of a batch."""

    source: Path  # relative to the source directory
    target: Path  # relative to the output directory

    @property
    def is_supported(self) -> bool:
        return self.target.suffix.lower() not in UNSUPPORTED_EXTENSIONS


def find_format(path: Path) -> str | None:
    """Return the readable format that the extension of `path` names, or None."""
    return next((name for name in READABLE_FORMATS if path.name.lower().endswith(f".{name}")), None)


def _is_sog_directory(directory: Path) -> bool:
    if (directory / streamed_sog.META_FILE_NAME).is_file():
        return True
    return (directory / sog.META_FILE_NAME).is_file() and any(directory.glob("means_[lu].*"))


def _walk_assets(directory: Path, excluded_directories: frozenset[Path]) -> Iterator[Path]:
    """Yield the assets under `directory`, following symbolic links except those to an ancestor.

    A directory that can't be listed is yielded too, so that it fails by name.
    """
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError as error:
        logger.info("Directory %s can't be listed: %s", directory, error)
        yield directory
        return
    excluded_directories |= {directory.resolve()}
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises if permission is denied)
            if find_format(path) or path.suffix.lower() in UNSUPPORTED_EXTENSIONS:
                yield path
        elif os.access(path, os.X_OK) and _is_sog_directory(path):
            yield path
        elif path.resolve() not in excluded_directories:
            yield from _walk_assets(path, excluded_directories)


def _check_directories(source_directory: Path, output_directory: Path) -> None:
    check_path(source_directory)
    check_path(output_directory)
    if not source_directory.is_dir():
        raise SplatwardError(f"{source_directory} is not a directory: for one file, use `splatward protect`.")
    if source_directory.resolve().is_relative_to(output_directory.resolve()):
        raise SplatwardError(
            f"{output_directory} holds the originals, which could be lost or sold: choose another output directory."
        )
    if not output_directory.exists():
        return
    if not output_directory.is_dir():
        raise SplatwardError(f"{output_directory} is a file: give a directory for the output.")
    is_among_sources = output_directory.resolve().is_relative_to(source_directory.resolve())
    if is_among_sources and not (output_directory / MANIFEST_NAME).exists():
        excluded_asset = next(_walk_assets(output_directory, frozenset()), None)
        if excluded_asset:
            raise SplatwardError(
                f"{excluded_asset} is among the originals, and would not be protected: choose another output directory."
            )


def _get_default_target(source_directory: Path, source: Path, output_format: str | None) -> Path:
    """Return the output path that `source` gets unless another source has the same one."""
    if os.path.isdir(source_directory / source):  # noqa: PTH112
        return source.with_name(f"{source.name}.{output_format or 'sog'}")
    if source.suffix.lower() in UNSUPPORTED_EXTENSIONS:
        return source  # it is never written, and must not take the name of an asset that is
    source_format = find_format(source) or ""
    target_format = output_format or source_format
    if target_format not in WRITABLE_FORMATS:
        target_format = _FALLBACK_FORMAT
    if target_format == source_format:
        return source
    stem = source.name[: -len(f".{source_format}")]
    return source.with_name(f"{stem}.{target_format}")


def _fold_case(path: Path) -> str:
    """Return a key for comparing names, since a recipient's file system may be case-insensitive."""
    return str(path).casefold()


def assign_targets(source_directory: Path, sources: Sequence[Path], output_format: str | None) -> list[BatchItem]:
    """Return an item for each of `sources`, with a target that no other item has."""
    default_targets = [_get_default_target(source_directory, source, output_format) for source in sources]
    default_target_counts = Counter(map(_fold_case, default_targets))
    assigned_targets: set[str] = set()
    items = []
    for source, target in zip(sources, default_targets, strict=True):
        # For example, scan.spz and scan.sog would both become scan.ply.
        if default_target_counts[_fold_case(target)] > 1 and target != source:
            target = source.with_name(f"{source.name.replace('.', '_')}.{find_format(target)}")
            while _fold_case(target) in default_target_counts:
                target = target.with_name(f"_{target.name}")
        while _fold_case(target) in assigned_targets:
            target = target.with_name(f"_{target.name}")
        assigned_targets.add(_fold_case(target))
        items.append(BatchItem(source, target))
    return items


def plan_batch(source_directory: Path, output_directory: Path, output_format: str | None) -> list[BatchItem]:
    """Return an item for each asset. With `output_format` None, each keeps its own format if that can be written."""
    if output_format not in (None, *WRITABLE_FORMATS):
        raise SettingsError(f"`format` must be one of {', '.join(WRITABLE_FORMATS)}, not {output_format!r}.")
    _check_directories(source_directory, output_directory)
    paths = list(_walk_assets(source_directory, frozenset({output_directory.resolve()})))
    if not paths or paths == [source_directory]:
        raise SplatwardError(
            f"{source_directory} holds no splat files that can be read: they end in .{', .'.join(READABLE_FORMATS)}."
        )
    sources = [path.relative_to(source_directory) for path in paths]
    return assign_targets(source_directory, sources, output_format)
