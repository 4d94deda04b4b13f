"""Moving a job's outputs from the staging directory to their destinations, without losing a user's file."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from splatward_core import (
    Camera,
    SplatwardError,
    get_output_format,
    list_dropped_attributes,
    read_cameras,
    read_splats,
    write_splats,
)
from splatward_core.formats.backups import back_up_file, find_unused_path, move_file
from splatward_core.formats.cameras.view_files import VIEWS_FILE_NAME
from splatward_core.settings.registry import ASSET_FILE_NAME

from ..jobs.common.provenance import is_unmodified_output

logger = logging.getLogger(__name__)


class OutputMove(NamedTuple):
    """The move of one output, and the notices about it."""

    source: Path
    target: Path
    notices: list[str]


def _have_same_views(first_path: Path, second_path: Path) -> bool:
    try:
        first, second = read_cameras(first_path), read_cameras(second_path)
    except SplatwardError:
        return False
    return len(first) == len(second) and all(map(Camera.has_same_view, first, second))


def _convert_asset(source: Path, target: Path) -> OutputMove:
    """Convert the PLY `source` to the format of `target`. If that fails, the PLY is kept, so that no work is lost."""
    splats = read_splats(source)
    converted_path = source.with_name(target.name)
    try:
        write_splats(splats, converted_path)
    except SplatwardError as error:
        ply_target = target.with_name(f"{target.stem}.ply")
        if ply_target.exists():
            ply_target = find_unused_path(target.parent, target.stem, ".ply")
        return OutputMove(source, ply_target, [f"{error} A plain PLY is written instead."])
    return OutputMove(converted_path, target, list_dropped_attributes(splats, get_output_format(target)))


def move_outputs(
    output_directory: Path,
    targets: Mapping[str, Path],
    before_move: Callable[[Path, Path], None],
    *,
    back_up_modified: bool,
) -> Iterator[OutputMove]:
    """Move each file that `targets` names out of `output_directory`, and yield each completed move.

    `before_move` receives the source and the target, and may raise to prevent the move. With `back_up_modified`, an
    existing target is backed up unless it is an unmodified output of an earlier job.
    """
    for name, target in targets.items():
        move = OutputMove(output_directory / name, target, [])
        if name == ASSET_FILE_NAME and get_output_format(target) != "ply":
            move = _convert_asset(move.source, target)
        if name == VIEWS_FILE_NAME:
            if move.target.is_file() and not _have_same_views(move.source, move.target):
                back_up_file(move.target)  # An image of one of those views may still be in an editor.
        elif back_up_modified and move.target.is_file() and not is_unmodified_output(move.target):
            backup_path = back_up_file(move.target)
            move.notices.append(f"{move.target.name} had been changed, so it was moved to {backup_path}.")
        before_move(move.source, move.target)
        move_file(move.source, move.target)
        logger.debug("Moved output %s to %s.", name, move.target)
        yield move
