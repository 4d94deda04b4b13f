"""Upgrades an output directory of manifest version 1, without protecting any asset again.

Version 1 batches did not strip their outputs, wrote SPZ files in a PLY's axes, moved originals to `kept`
subdirectories, and stored metrics but no grade.
"""

import contextlib
import logging
import math
import re
from pathlib import Path

from splatward_core import Marker, ProtectSettings, Splats, get_output_format, read_splats, write_splats
from splatward_core.formats.delivery_records import has_markerless_format, record_digest
from splatward_core.scene.delivery import prepare_for_delivery
from splatward_core.scene.protection_marker import (
    COMMENT_PREFIX,
    contains_original_gaussians,
    get_protection_state,
    with_marker,
)

from .manifest import FORMAT_VERSION, MANIFEST_NAME, ManifestEntry, ProtectionInfo
from .output_directory import OutputDirectory

# The threshold of the grade "weak". It is repeated here, because the module that computes grades imports torch.
MIN_TIMES_NOISE = 1.5
_MIN_VISIBLE_PIXEL_ERROR = 0.5  # levels of 255: a smaller error rounds to the original image
_BACKUP_DIRECTORY_NAME = "kept"
_BACKUP_FILE_PATTERN = re.compile(r".*-\d+\.\w+")

logger = logging.getLogger(__name__)


def is_ungraded_failure(info: ProtectionInfo, settings: ProtectSettings) -> bool:
    """Return whether the metrics of a version 1 protection, made with `settings`, prove that it failed."""
    if info.grade is not None or settings.draft:
        return False
    # The metrics cover the first encoder only, and another encoder or SAM may have earned a higher grade.
    are_metrics_complete = len(settings.encoder) == 1 and settings.objective != "segmentation"
    is_like_noise = info.metrics.get("times_noise", math.inf) < MIN_TIMES_NOISE
    return renders_as_original(info) or (are_metrics_complete and is_like_noise)


def renders_as_original(info: ProtectionInfo) -> bool:
    """Return whether the protection changed no pixel of the held-out views."""
    return info.metrics.get("worst_pixel", math.inf) < _MIN_VISIBLE_PIXEL_ERROR


def migrate_outputs(output: OutputDirectory, staging_directory: Path, *, anyway: bool) -> list[str]:
    """Upgrade everything that version 1 batches left in `output`, and return a notice for each change."""
    notices = _quarantine_backups(output)
    entries = output.manifest.list_output_entries()
    for entry in entries:
        if entry.version < FORMAT_VERSION and entry.target and output.manifest.find_entry(entry.target) == entry:
            notices += _migrate_output(output, entry.target, entry, staging_directory, anyway=anyway)
    return notices


def _quarantine_backups(output: OutputDirectory) -> list[str]:
    """Quarantine the files in `kept` subdirectories, which may be originals."""
    if not (output.path / MANIFEST_NAME).exists():
        return []
    notices = []
    for target in output.list_splat_files():
        has_backup_name = target.parent.name == _BACKUP_DIRECTORY_NAME and _BACKUP_FILE_PATTERN.fullmatch(target.name)
        if has_backup_name and not output.manifest.find_entry(target):
            notices.append(output.quarantine_file(target))
            with contextlib.suppress(OSError):  # it is not empty yet
                (output.path / target.parent).rmdir()
    return notices


def _get_user_comments(splats: Splats) -> set[str]:
    return {comment for comment in splats.comments if not comment.startswith(COMMENT_PREFIX)}


def _migrate_output(
    output: OutputDirectory, target: Path, entry: ManifestEntry, staging_directory: Path, *, anyway: bool
) -> list[str]:
    """Rewrite the output at `target` as this release would write it, with the same protection."""
    logger.info("Migrating %s from manifest version %d.", target, entry.version)
    path = output.path / target
    splats = read_splats(path)
    is_markerless = has_markerless_format(path)
    # A packed format reorders the Gaussians, so its marker says "changed" if the asset contains its original.
    is_marked_changed = not is_markerless and get_protection_state(splats) == "changed"
    if (is_marked_changed or contains_original_gaussians(splats)) and not anyway:
        return [f"An earlier output contains all of its original's Gaussians. {output.quarantine_file(target)}"]
    if is_markerless and get_protection_state(splats) == "unprotected":
        # Only a batch with the same settings can tell whether it is a draft, and that batch updates the record.
        marker = Marker("changed")
        record_digest(entry.digest, marker)
        splats = with_marker(splats, marker)

    stripped = prepare_for_delivery(splats, target.name, anyway=True)
    output_format = get_output_format(target)
    if output_format == "spz":
        notice = f"{target} was converted to the axes of the SPZ specification, with the same protection."
    elif output_format == "ply" or (not is_markerless and _get_user_comments(stripped) != _get_user_comments(splats)):
        notice = f"{target} now holds the protected Gaussians alone: any further columns and comments were removed."
    else:
        output.manifest.add_entry(entry.info, None, target, path)  # encoding it again would only add quantization error
        return []
    staged_path = staging_directory / "migration" / target.name
    write_splats(stripped, staged_path)
    output.commit_output(staged_path, target, None, entry.info)
    return [notice]
