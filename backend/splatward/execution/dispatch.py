"""Running a job in this process or on a server, from the caller's input paths to the caller's output paths."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from splatward_core import (
    Client,
    ProgressCallback,
    Settings,
    SplatwardError,
    Status,
    check_output_is_not_input,
    check_output_is_not_scan,
    get_output_format,
    local_server,
    pairing,
    read_cameras,
    read_splats,
    record_delivery,
    run_blocking,
    write_cameras,
    write_splats,
)
from splatward_core.files import PathLike, check_path, explain_path_errors
from splatward_core.formats import is_unbundled_sog
from splatward_core.formats.cameras.view_files import VIEWS_FILE_NAME
from splatward_core.formats.delivery_records import discard_new_records, find_recorded_marker, has_markerless_format
from splatward_core.settings.editors import EDITOR_SPECS
from splatward_core.settings.registry import (
    ASSET_FILE_NAME,
    ASSET_ROLES,
    DELIVERY_FILE_PREFIX,
    JOB_SPECS,
    MASK_FILE_NAME,
)

from ..jobs import run_job
from .outputs import move_outputs
from .staging import get_lock_directory, open_staging_directory, reserve_checkpoint_path

logger = logging.getLogger(__name__)

# The target path of each output name, the main one first; or one directory for all outputs.
Destination = Mapping[str, Path] | Path
# It may rewrite a finished job's outputs in their staging directory, in this process, and returns the new status.
Postprocessor = Callable[[Path, Status, ProgressCallback], Status]

_OUTPUT_DIRECTORY_NAME = "results"  # in the staging directory
_MAX_STEM_LENGTH = 60  # characters, which with a suffix fit in 255 bytes of UTF-8
# These jobs refuse to replace an unprotected scan. The other jobs' earlier outputs are indistinguishable from scans.
_SCAN_GUARDED_KINDS = ("protect", "deliver")


@dataclass(frozen=True)
class Result:
    """The result of a job.

    Attributes:
        files: The files that the job wrote.
        summary: The job's measurements. "report", if present, is a list of sentences that describe them.
        notices: Warnings and assumptions that the user should read.
    """

    files: list[Path]
    summary: dict[str, Any]
    notices: list[str]


def _resolve_model_paths(value: Any) -> Any:
    """Make each existing path in a model setting absolute, because a server has another working directory."""
    if isinstance(value, list | tuple):
        return [_resolve_model_paths(item) for item in value]
    if not isinstance(value, str | Path) or not value:
        return value
    if value in EDITOR_SPECS:  # A short name outranks a directory, such as a ComfyUI checkout on macOS.
        return value
    check_path(value)
    return str(Path(value).absolute()) if Path(value).exists() else value


def parse_settings(kind: str, values: Mapping[str, Any]) -> Settings:
    """Return the settings of the job `kind`, from a caller's keyword arguments."""
    settings_class = JOB_SPECS[kind].settings_class
    resolved_values = dict(values)
    for spec in settings_class.list_specs():
        if spec.is_model and spec.name in values:
            resolved_values[spec.name] = _resolve_model_paths(values[spec.name])
    return settings_class.from_dict(resolved_values)


def parse_inputs(inputs: Mapping[str, PathLike | None]) -> dict[str, Path]:
    """Return the path of each input that is given."""
    paths = {}
    for role, path in inputs.items():
        if path is None:
            continue
        if not isinstance(path, str | os.PathLike):
            raise SplatwardError(f"`{role}` must be the path of one file, not {path!r}.")
        check_path(path)
        paths[role] = Path(path)
    return paths


def _parse_destination(outputs: Mapping[str, PathLike | None] | Path) -> Destination:
    if isinstance(outputs, Path):
        check_path(outputs)
        return outputs
    targets = {name: Path(path) for name, path in outputs.items() if path is not None}
    for target in targets.values():
        check_path(target)
    return targets


def _convert_to_ply(path: Path, ply_path: Path, add_notice: Callable[[str], None]) -> Path:
    """Convert an asset to `ply_path`, and report its reader's notices, which a PLY does not store."""
    splats = read_splats(path)
    write_splats(splats, ply_path)
    for notice in splats.reader_notices:
        add_notice(notice)
    return ply_path


def pack_input(
    role: str,
    path: Path,
    temporary_directory: Path,
    scene_path: Path,
    add_notice: Callable[[str], None],
) -> Path:
    """Return one self-contained file for the input at `path`, converted in `temporary_directory` if necessary.

    Another machine receives one file for each input, but cameras and unbundled SOGs can consist of several.
    `scene_path` is the asset that the cameras belong to.
    """
    if role == "cameras":
        cameras_path = temporary_directory / "cameras.json"
        write_cameras(read_cameras(path, scene_path), cameras_path)
        return cameras_path
    if role not in ASSET_ROLES:
        return path
    if is_unbundled_sog(path):
        return _convert_to_ply(path, temporary_directory / role / f"{path.stem[:_MAX_STEM_LENGTH]}.ply", add_notice)
    if has_markerless_format(path) and find_recorded_marker(path):
        # The other machine lacks the delivery record, so it gets a PLY with the marker, under the name for messages.
        ply_path = _convert_to_ply(path, temporary_directory / role / "marked.ply", add_notice)
        return ply_path.rename(ply_path.with_name(path.name))
    return path


def connect_to_server(server: str, on_progress: ProgressCallback | None = None) -> Client:
    """Return a client of the paired server named `server`, or of "local", which is started if necessary."""
    launch_config = local_server.LaunchConfig([sys.executable, "-m", "splatward"])
    client = run_blocking(pairing.connect_to_server(server, launch_config))
    if on_progress is not None:
        client.on_progress = on_progress
    return client


@contextlib.contextmanager
def _download_outputs(client: Client, job_id: str, output_directory: Path) -> Iterator[Status]:
    """Wait for a job, download its outputs and yield its status. It is marked as collected if the body succeeds."""
    status = run_blocking(client.wait_for_job(job_id))
    output_directory.mkdir(exist_ok=True)
    run_blocking(client.download_outputs(job_id, status, output_directory))
    yield status
    run_blocking(client.mark_collected(job_id))


@contextlib.contextmanager
def _run_on_server(
    server: str,
    kind: str,
    settings: Settings,
    inputs: Mapping[str, Path],
    output_directory: Path,
    on_progress: ProgressCallback,
) -> Iterator[Status]:
    """Run a job on `server`, download its outputs and yield its status. Ctrl-C cancels the job."""
    packing_notices: list[str] = []

    def with_packing_notices(status: Status) -> Status:
        return replace(status, notices=list(dict.fromkeys([*packing_notices, *status.notices])))

    with connect_to_server(server, lambda status: on_progress(with_packing_notices(status))) as client:
        # These files are not written beside the outputs, where a killed job would leave a copy of the original.
        with tempfile.TemporaryDirectory() as temporary_directory:
            scene_path = inputs.get("original", inputs["scene"])
            packed_inputs = {
                role: pack_input(role, path, Path(temporary_directory), scene_path, packing_notices.append)
                for role, path in inputs.items()
            }
            job_id = run_blocking(client.submit_job(kind, settings, packed_inputs, inputs["scene"].stem))
        try:
            with _download_outputs(client, job_id, output_directory) as status:
                yield with_packing_notices(status)
        except KeyboardInterrupt:
            with contextlib.suppress(SplatwardError):
                run_blocking(client.cancel_job(job_id))
            raise


def _get_main_target(destination: Destination) -> tuple[Path, Path]:
    """Return the main output path of `destination`, and the directory that receives it."""
    if isinstance(destination, Path):
        return destination, destination
    target = next(iter(destination.values()))
    return target, target.parent


def _open_staging_directory(
    destination: Destination, inputs: Mapping[str, Path]
) -> contextlib.AbstractContextManager[Path]:
    """Validate `destination`, and return the context manager of its staging directory."""
    targets = [] if isinstance(destination, Path) else list(destination.values())
    for target in targets:
        check_output_is_not_input(target, inputs.values())
        if target.is_dir():
            raise SplatwardError(f"{target} is a directory: give the name of a file to write.")
    if len({target.resolve() for target in targets}) < len(targets):
        raise SplatwardError(f"Two outputs have the same name, {targets[-1]}: give each its own.")
    return open_staging_directory(*_get_main_target(destination))


def _move_to_destination(
    status: Status,
    output_directory: Path,
    destination: Destination,
    inputs: Mapping[str, Path],
    on_progress: ProgressCallback,
    *,
    guard_scans: bool,
) -> Result:
    """Move the outputs of a finished job to `destination`, and return its result."""

    def prepare_move(source: Path, target: Path) -> None:
        if guard_scans:
            check_output_is_not_scan(target)
        if source.name.startswith(DELIVERY_FILE_PREFIX):
            record_delivery(source, target, status.summary)

    targets = (
        {name: destination / name for name in status.files} if isinstance(destination, Path) else dict(destination)
    )
    if VIEWS_FILE_NAME in targets and targets[VIEWS_FILE_NAME].resolve() in map(Path.resolve, inputs.values()):
        del targets[VIEWS_FILE_NAME]  # These views were rendered from that file.
    for target in targets.values():
        check_output_is_not_input(target, inputs.values())
    files = []
    for move in move_outputs(output_directory, targets, prepare_move, back_up_modified=isinstance(destination, Path)):
        files.append(move.target)
        if move.notices:
            status = replace(status, notices=status.notices + move.notices)
            on_progress(status)
    return Result(files, status.summary, status.notices)


@explain_path_errors()
def dispatch_job(
    kind: str,
    setting_values: Mapping[str, Any],
    inputs: Mapping[str, PathLike | None],
    outputs: Mapping[str, PathLike | None] | Path,
    server: str | None,
    on_progress: ProgressCallback | None,
    postprocess: Postprocessor | None = None,
) -> Result:
    """Run the job `kind` on `server`, or in this process if that is None, and move its outputs to `outputs`.

    `inputs` maps roles to paths. `outputs` is a `Destination`. In both, an entry that is None is ignored.
    """
    settings = parse_settings(kind, setting_values)
    input_paths = parse_inputs(inputs)
    destination = _parse_destination(outputs)
    on_progress = on_progress or (lambda status: None)
    guard_scans = kind in _SCAN_GUARDED_KINDS
    logger.debug("Dispatching job %s: server=%s, destination=%s.", kind, server, destination)
    with contextlib.ExitStack() as stack:
        staging_directory = stack.enter_context(_open_staging_directory(destination, input_paths))
        output_directory = staging_directory / _OUTPUT_DIRECTORY_NAME
        if guard_scans and not isinstance(destination, Path):
            for target in destination.values():
                check_output_is_not_scan(target)
            stack.enter_context(discard_new_records(input_paths.values()))
        # The checkpoint, or the server's job, is released only after the outputs have been moved.
        if server is None:
            # Stored checkpoints are named by this path.
            checkpoint_target = get_lock_directory(*_get_main_target(destination)) / _OUTPUT_DIRECTORY_NAME
            checkpoint_path = stack.enter_context(
                reserve_checkpoint_path(kind, settings, input_paths, checkpoint_target)
            )
            status = run_job(kind, settings, input_paths, output_directory, on_progress, checkpoint_path)
        else:
            status = stack.enter_context(
                _run_on_server(server, kind, settings, input_paths, output_directory, on_progress)
            )
        if postprocess is not None:
            status = postprocess(output_directory, status, on_progress)
        return _move_to_destination(
            status, output_directory, destination, input_paths, on_progress, guard_scans=guard_scans
        )


def _select_destination(output_names: Sequence[str], path: Path) -> Destination:
    """Return `path` as the target of a job's asset or mask if it is a file name, and otherwise as a directory."""
    if path.is_dir() or not path.suffix:
        return path
    for name in output_names:
        if name == ASSET_FILE_NAME:
            get_output_format(path)  # This raises unless the asset can be converted to that format.
            return {name: path}
        if name == MASK_FILE_NAME or name.startswith(DELIVERY_FILE_PREFIX):
            extension = name.partition(".")[2]
            if not path.name.lower().endswith(f".{extension}"):
                raise SplatwardError(f"The job's result is a .{extension}: give {path.name} that extension.")
            return {name: path}
    return path


@explain_path_errors()
def collect(job: str, out: PathLike, *, server: str = "local", progress: ProgressCallback | None = None) -> Result:
    """Wait for a job that was left on a backend, and download its result.

    Args:
        job: The job's id, from `splatward jobs`.
        out: A new file for the job's asset or mask, or a directory for all of its outputs.
        server: The name of the backend that holds the job.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.

    Returns:
        The result that the job's own function would have returned.

    Raises:
        SplatwardError: `out` is an existing file, the backend has no such job, or the job failed.
    """
    check_path(out)
    if Path(out).is_file():  # It could be the job's input, whose path only the job's own command knew.
        raise SplatwardError(f"{out} exists, and would be lost: choose another name.")
    with connect_to_server(server, progress) as client:
        output_names = list(run_blocking(client.wait_for_job(job)).files)
        destination = _select_destination(output_names, Path(out))
        with _open_staging_directory(destination, {}) as staging_directory:
            output_directory = staging_directory / _OUTPUT_DIRECTORY_NAME
            with _download_outputs(client, job, output_directory) as status:
                return _move_to_destination(
                    status, output_directory, destination, {}, client.on_progress, guard_scans=True
                )
