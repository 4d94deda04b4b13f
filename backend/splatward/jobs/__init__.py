"""One module for each job, and the function that runs a job in this process.

Importing this package does not load torch, which takes seconds: the modules that need it are imported on first use.

To add a job, write its module here, and search for "delete" (with the quotes) to find the other edits: a case in
`load_job_handler`, a `JobSpec`, an API function, which `splatward/__init__.py` exports, and a command.
"""

import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splatward_core import ProgressCallback, Settings, SplatwardError, Status
from splatward_core.files import create_write_error

from ..engine.garbage_collection import pause_garbage_collection
from ..engine.progress import ProgressReporter

if TYPE_CHECKING:
    from torch import Tensor

    from .common.context import JobContext, Summary

logger = logging.getLogger(__name__)

JobHandler = Callable[[Any, "JobContext"], "Summary"]  # the first argument is an instance of `JobSpec.settings_class`


def load_job_handler(kind: str) -> JobHandler:
    """Import the module of the job `kind`, and no other job's, and return its handler."""
    handler: JobHandler
    match kind:
        case "protect":
            from .protect import run_protect_job as handler
        case "preview":
            from .preview import run_preview_job as handler
        case "evaluate":
            from .evaluate import run_evaluate_job as handler
        case "deliver":
            from .deliver import run_deliver_job as handler
        case "cameras":
            from .cameras import run_cameras_job as handler
        case "render":
            from .render import run_render_job as handler
        case "candidates":
            from .candidates import run_candidates_job as handler
        case "edit":
            from .edit import run_edit_job as handler
        case "select":
            from .select import run_select_job as handler
        case "recolour":
            from .recolour import run_recolour_job as handler
        case "delete":
            from .delete import run_delete_job as handler
        case _:
            raise ValueError(f"The job kind {kind!r} has no handler.")
    return handler


def _create_empty_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    try:
        directory.mkdir()
    except OSError as error:
        raise create_write_error(directory, error) from error


def _encode_preview(image: "Tensor") -> bytes:
    from .common.image_output import encode_png

    return encode_png(image)


def _log_request(kind: str, settings: Settings, inputs: Mapping[str, Path]) -> None:
    # Anyone who knows a protection's seed can undo part of it.
    loggable_settings = {name: value for name, value in settings.to_dict().items() if name != "seed"}
    input_names = {role: path.name for role, path in inputs.items()}
    logger.info("Starting job %s: inputs=%s, settings=%s.", kind, input_names, loggable_settings)


def _log_devices() -> None:
    """Log where the models and the renderer run in the current memory mode."""
    from ..engine.device import select_model_device, select_model_dtype
    from ..rendering.rasterizers import gsplat_backend, select_rasterizer, select_render_device, should_use_gsplat

    model_device = select_model_device()
    render_device = select_render_device()
    rasterizer = select_rasterizer(render_device)
    if should_use_gsplat(render_device):
        rasterizer = gsplat_backend
    logger.info(
        "Model device=%s, dtype=%s; render device=%s, renderer=%s.",
        model_device,
        select_model_dtype(model_device),
        render_device,
        rasterizer.__name__.rpartition(".")[2],
    )


def _run_attempt(
    kind: str,
    settings: Settings,
    inputs: Mapping[str, Path],
    output_directory: Path,
    progress: ProgressReporter,
    checkpoint_path: Path | None,
    plan_directory: Path | None,
) -> "Summary":
    """Call the job's handler and return its summary. If its checkpoint does not fit, the job restarts without it."""
    from ..engine.checkpoint import Checkpoint, CheckpointMismatchError
    from .common.context import JobContext

    if logger.isEnabledFor(logging.INFO):
        _log_devices()
    handler = load_job_handler(kind)
    checkpoint = Checkpoint(checkpoint_path, progress.add_notice)
    context = JobContext(inputs, output_directory, progress, checkpoint, plan_directory)
    try:
        _create_empty_directory(output_directory)
        summary = handler(settings, context)
        context.checkpoint.check_restored()
    except CheckpointMismatchError as error:
        logger.warning("Discarding checkpoint %s. %s", checkpoint_path, error)
    else:
        return summary
    progress.add_notice("The job's checkpoint does not fit the job, so the job restarts.")
    context.checkpoint.discard()
    _create_empty_directory(output_directory)
    return handler(settings, context)


def run_job(
    kind: str,
    settings: Settings,
    inputs: Mapping[str, Path],
    output_directory: Path,
    on_progress: ProgressCallback,
    checkpoint_path: Path | None = None,
    plan_directory: Path | None = None,
) -> Status:
    """Run a job in this process, and return its final status.

    `output_directory` is emptied first. The job resumes from `checkpoint_path` if that file exists. After an
    out-of-memory error, it is retried in the next memory mode. Camera plans are cached in `plan_directory`, by default
    in SPLATWARD_HOME.
    """
    _log_request(kind, settings, inputs)
    progress = ProgressReporter(on_progress, _encode_preview)
    progress.start_stage("Starting")
    with pause_garbage_collection():
        from ..engine import memory
        from ..engine.cuda_probe import describe_cpu_fallback

        load_job_handler(kind)

    fallback_notice = describe_cpu_fallback()
    if fallback_notice:
        progress.add_notice(fallback_notice)
    for memory_mode in memory.MemoryMode:
        try:
            with memory.use_memory_mode(memory_mode):
                summary = _run_attempt(
                    kind, settings, inputs, output_directory, progress, checkpoint_path, plan_directory
                )
        except (MemoryError, RuntimeError) as error:
            if not memory.is_out_of_memory_error(error):
                raise
            logger.info("Job %s ran out of memory in memory mode %s.", kind, memory_mode)
        else:
            logger.info("Job %s is done.", kind)
            file_sizes = {path.name: path.stat().st_size for path in sorted(output_directory.iterdir())}
            return Status("done", "Done", notices=progress.status.notices, summary=summary, files=file_sizes)
        progress.add_notice("Memory ran out, so the job continues in a low-memory mode, which is slower.")
    raise SplatwardError(
        "The job ran out of memory even in the low-memory modes: close other programs, or lower the resolution."
    )
