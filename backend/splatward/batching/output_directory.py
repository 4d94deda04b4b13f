"""Keeps originals and private data out of a batch's output directory, without losing any file."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from splatward_core import Registry, SplatwardError
from splatward_core.files import create_write_error
from splatward_core.formats.backups import move_file
from splatward_core.formats.output_guard import is_unprotected_scan

from ..execution.staging import remove_if_unlocked
from .discovery import find_format
from .manifest import MANIFEST_NAME, BatchManifest, ProtectionInfo

_STAGING_DIRECTORY_PATTERN = re.compile(r"\.splatward-[0-9a-f]{16}")
_PARTIAL_FILE_PATTERN = re.compile(r"\.splatward-[0-9a-f]{12}\.partial")

logger = logging.getLogger(__name__)


class OutputDirectory:
    """The directory that a batch writes, with its manifest. Every `target` is relative to `path`."""

    def __init__(self, path: Path, source_directory: Path) -> None:
        self.path = path
        self.source_directory = source_directory
        self.manifest = BatchManifest(path)

    def commit_output(
        self,
        staged_path: Path,
        target: Path,
        source: Path | None,
        info: ProtectionInfo,
        *,
        is_fingerprinted: bool = False,
    ) -> None:
        """Move the file at `staged_path` to `target`. It is recorded first, so a kill leaves no unknown output."""
        self.manifest.add_entry(info, source, target, staged_path, is_fingerprinted=is_fingerprinted)
        move_file(staged_path, self.path / target)

    def check_recipient(self, recipient_name: str | None) -> None:
        """Raise unless every existing output is for `recipient_name`, or has no fingerprint if that is None.

        The manifest ships with the outputs, so only the private registry says whose fingerprint a file has.
        """
        own_digests = set()
        if recipient_name is not None:
            own_digests = {delivery.digest for delivery in Registry().list_deliveries_to(recipient_name)}
        for entry in self.manifest.list_output_entries():
            is_expected = not entry.is_fingerprinted if recipient_name is None else entry.digest in own_digests
            if is_expected or entry.target is None or self.manifest.find_entry(entry.target) != entry:
                continue
            if not entry.is_fingerprinted:
                problem = "has no fingerprint"
            elif recipient_name is None:
                problem = "has a recipient's fingerprint, and no `recipient` (--recipient) is given"
            else:
                problem = "has a fingerprint that this machine's registry does not list for this recipient"
            raise SplatwardError(
                f"{entry.target} in the output directory {problem}: use one output directory for each recipient."
            )

    def quarantine_file(self, target: Path) -> str:
        """Move a file to the quarantine directory, and return a notice that contains no absolute path."""
        quarantine_directory = self._get_quarantine_directory()
        numbered_names = (target.with_stem(f"{target.stem}-{number}") for number in itertools.count(1))
        candidate_names = itertools.chain([target], numbered_names)
        name = next(name for name in candidate_names if not os.path.lexists(quarantine_directory / name))
        try:
            quarantine_directory.mkdir(mode=0o700, exist_ok=True)
            (quarantine_directory / name).parent.mkdir(parents=True, exist_ok=True)
            # There is no fallback to a copy: a directory beside a mounted volume may vanish with its container.
            (self.path / target).rename(quarantine_directory / name)
        except OSError as error:
            raise SplatwardError(
                f"{target} must not be sold, and can't be moved to {quarantine_directory.name} ({error.strerror}):"
                " move it out of the output directory."
            ) from error
        logger.info("Moved %s to %s.", self.path / target, quarantine_directory / name)
        return f"{target} was moved out of the output directory, to {quarantine_directory.name / name}."

    def quarantine_unknown_file(self, target: Path) -> list[str]:
        """Quarantine the file at `target` unless a batch wrote it, and return any notice."""
        if (self.path / target).is_file() and not self.manifest.find_entry(target):
            return [f"Another file had the output's name. {self.quarantine_file(target)}"]
        return []

    def remove_temporary_files(self) -> None:
        """Delete the staging directories and partial files that killed jobs left."""
        for path in list(self._walk_paths()):
            try:
                if _STAGING_DIRECTORY_PATTERN.fullmatch(path.name):
                    remove_if_unlocked(path)
                elif _PARTIAL_FILE_PATTERN.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise create_write_error(path, error) from error

    def list_splat_files(self) -> list[Path]:
        """Return the relative path of each file in a readable format."""
        paths = [path for path in self._walk_paths() if find_format(path) and path.is_file()]
        return sorted(path.relative_to(self.path) for path in paths)

    def list_unprotected_scans(self) -> list[Path]:
        """Return the unprotected scans that the user has put here, including any that replaced an output."""
        known_targets = {entry.target for entry in self.manifest.list_output_entries()}
        scans = []
        for target in self.list_splat_files():
            is_output = target in known_targets and self.manifest.find_entry(target)
            if not is_output and is_unprotected_scan(self.path / target):
                scans.append(target)
        return scans

    def _get_quarantine_directory(self) -> Path:
        """Return a sibling of this directory, or of the outermost output directory that contains it."""
        resolved_path = self.path.resolve()
        enclosing_outputs = (parent for parent in resolved_path.parents if os.path.lexists(parent / MANIFEST_NAME))
        outermost = [resolved_path, *enclosing_outputs][-1]
        # Discovery skips hidden names, so quarantined files among the sources do not become assets.
        prefix = "." if outermost.is_relative_to(self.source_directory.resolve()) else ""
        return outermost.with_name(f"{prefix}{outermost.name}-kept")

    def _walk_paths(self) -> Iterator[Path]:
        for directory, directory_names, file_names in os.walk(self.path):
            for name in (*directory_names, *file_names):
                yield Path(directory, name)
