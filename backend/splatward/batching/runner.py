"""The `batch` function, which checks every item, runs the pending ones on workers, and writes the report."""

import contextlib
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from splatward_core import (
    FileFormatError,
    ProgressCallback,
    ProtectSettings,
    ServerUnreachableError,
    SettingsError,
    SplatwardError,
    Status,
    describe_fingerprint,
    get_home_directory,
    parse_recipient_name,
    read_cameras,
    read_splats,
)
from splatward_core.errors import format_internal_error
from splatward_core.files import PathLike, create_write_error, explain_path_errors

from ..execution.dispatch import Result, parse_settings
from ..execution.staging import open_staging_directory
from .csv_report import REPORT_NAME, ItemResult, ItemStatus, write_csv_report
from .delivery import AssetDeliverer, BatchConfig
from .discovery import BatchItem, plan_batch
from .executors import Worker, map_on_workers, open_local_workers, open_server_workers
from .manifest import SourceKeys
from .migration import migrate_outputs
from .output_directory import OutputDirectory
from .ray_executor import open_ray_workers

_READ_STAGE = "Reading the sources"
_CHECK_STAGE = "Checking the existing outputs"
_PROTECT_STAGE = "Protecting assets"
_SUMMARY_LABELS = {
    ItemStatus.PROTECTED: "protected",
    ItemStatus.PENDING: "to do",
    ItemStatus.SKIPPED: "already done",
    ItemStatus.FAILED: "failed",
}
_SUMMARY_KEYS = {
    ItemStatus.PROTECTED: "protected",
    ItemStatus.PENDING: "to_do",
    ItemStatus.SKIPPED: "skipped",
    ItemStatus.FAILED: "failed",
}

Executor = contextlib.AbstractContextManager[list[Worker]]

logger = logging.getLogger(__name__)


def _format_result(result: ItemResult) -> str:
    heading = f"{result.status.capitalize()}: {result.item.source}"
    if result.status is ItemStatus.FAILED:
        return " ".join([f"{heading}:", *result.notices])
    if result.marker is None:
        return f"{heading} -> {result.item.target}"
    return " ".join([f"{heading} -> {result.item.target}: {result.marker.describe()}.", *result.notices])


def _check_not_inside(private_directory: Path, output_directory: Path) -> None:
    if Path(os.path.realpath(private_directory)).is_relative_to(output_directory.resolve()):
        raise SplatwardError(
            f"{output_directory} holds {private_directory}, where Splatward keeps private files: choose another output"
            " directory."
        )


class _BatchRunner:
    """The state of one run of a batch."""

    def __init__(
        self, config: BatchConfig, items: Sequence[BatchItem], output_directory: Path, on_progress: ProgressCallback
    ) -> None:
        self._config = config
        self._items = items
        self._output_directory = output_directory
        self._on_progress = on_progress
        self._results = {item: ItemResult(item, ItemStatus.PENDING) for item in items}
        self._file_notices: list[str] = []  # about files that were moved, changed or found

    def run_dry(self) -> Result:
        """Report what `run` would do, and write nothing."""
        output = OutputDirectory(self._output_directory, self._config.source_directory)
        output.check_recipient(self._config.recipient_name)
        self._check_items(output, staging_directory=None)
        self._on_progress(Status("running", _CHECK_STAGE, notices=list(map(_format_result, self._results.values()))))
        return self._create_batch_result([])

    def run(self, executor: Executor) -> Result:
        """Bring the output directory up to date. `executor` is entered only if an item is pending."""
        try:
            self._output_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise create_write_error(self._output_directory, error) from error
        report_path = self._output_directory / REPORT_NAME
        with open_staging_directory(self._output_directory, self._output_directory) as staging_directory:
            _check_not_inside(staging_directory, self._output_directory)
            # The manifest is read under the lock, so that no other batch can add to it afterward.
            output = OutputDirectory(self._output_directory, self._config.source_directory)
            output.check_recipient(self._config.recipient_name)
            output.remove_temporary_files()
            self._file_notices += migrate_outputs(output, staging_directory, anyway=self._config.anyway)
            deliverer = self._check_items(output, staging_directory)
            for target in output.list_unprotected_scans():
                self._file_notices.append(f"{target} is in the output directory, and is not protected: do not sell it.")
            try:
                self._deliver_pending_items(deliverer, executor, staging_directory)
            finally:
                write_csv_report(self._results.values(), report_path)
        return self._create_batch_result([report_path])

    def _check_items(self, output: OutputDirectory, staging_directory: Path | None) -> AssetDeliverer:
        """Find which items need work. Existing outputs are modified only if `staging_directory` is given."""
        source_keys: dict[BatchItem, SourceKeys] = {}
        for item in self._iterate_with_progress(self._items, _READ_STAGE):
            with self._record_failure(item):
                self._check_format_is_supported(item)
                source_keys[item] = self._config.compute_keys(item)
        deliverer = AssetDeliverer(self._config, output, self._items, source_keys)
        for item in self._iterate_with_progress(list(source_keys), _CHECK_STAGE):
            with self._record_failure(item):
                self._results[item] = deliverer.check_item(item)
                if staging_directory:
                    self._file_notices += deliverer.reconcile_outputs(self._results[item], staging_directory)
        return deliverer

    def _check_format_is_supported(self, item: BatchItem) -> None:
        if not item.is_supported:
            read_splats(self._config.get_source_path(item))  # its error names the format and how to convert it
            raise FileFormatError(f"{item.source.name} has the extension of another format: rename it.")

    def _iterate_with_progress(self, items: Sequence[BatchItem], stage: str) -> Iterator[BatchItem]:
        for index, item in enumerate(items):
            self._on_progress(Status("running", stage, done=index, total=len(items), notices=list(self._file_notices)))
            yield item

    @contextlib.contextmanager
    def _record_failure(self, item: BatchItem) -> Iterator[None]:
        try:
            yield
        except (SplatwardError, OSError) as error:
            self._results[item] = self._create_failure(item, error)

    def _deliver_pending_items(self, deliverer: AssetDeliverer, executor: Executor, staging_directory: Path) -> None:
        start_time = time.monotonic()
        pending_items = [item for item, result in self._results.items() if result.status is ItemStatus.PENDING]
        item_notices = [_format_result(result) for result in self._results.values() if result.notices]
        status = Status("running", _PROTECT_STAGE, total=len(pending_items), notices=self._file_notices + item_notices)

        def report_status() -> None:
            self._on_progress(status)

        report_status()
        if not pending_items:
            return
        deliver_item = partial(self._deliver_item, deliverer, staging_directory)
        with (
            executor as workers,
            contextlib.closing(map_on_workers(deliver_item, pending_items, workers, report_status)) as results,
        ):
            for done_count, result in enumerate(results, 1):
                self._results[result.item] = result
                seconds_per_item = (time.monotonic() - start_time) / done_count
                status = replace(
                    status,
                    done=done_count,
                    seconds_left=seconds_per_item * (len(pending_items) - done_count),
                    notices=[*status.notices, _format_result(result)],
                )
        report_status()

    def _deliver_item(
        self,
        deliverer: AssetDeliverer,
        staging_directory: Path,
        item: BatchItem,
        worker: Worker,
        on_progress: ProgressCallback,
    ) -> ItemResult:
        """Deliver one item. Only an unreachable server stops the batch; any other error fails this item alone."""
        try:
            result = deliverer.deliver_item(item, worker, staging_directory, on_progress)
            return replace(result, notices=list(map(self._redact_directories, result.notices)))
        except ServerUnreachableError:
            raise
        except Exception as error:
            return self._create_failure(item, error)

    def _create_failure(self, item: BatchItem, error: Exception) -> ItemResult:
        if isinstance(error, SplatwardError | OSError):
            logger.debug("%s failed.", item.source, exc_info=error)
            message = str(error)
        else:
            logger.error("Internal error while processing %s.", item.source, exc_info=error)
            message = format_internal_error(error, "The traceback is on stderr.")
        return ItemResult(item, ItemStatus.FAILED, [self._redact_directories(message)])

    def _redact_directories(self, message: str) -> str:
        """Make the paths in an exception's `message` relative, because the report may be shipped with the outputs."""
        replacements = [
            (self._output_directory, ""),
            (self._config.source_directory, ""),
            (get_home_directory(), "SPLATWARD_HOME/"),
        ]
        for directory, replacement in replacements:
            for prefix in (directory.absolute(), directory):
                # The lookbehind keeps the directory "a" from matching within "data/".
                message = re.sub(rf"(?<![^\s'\"(]){re.escape(f'{prefix}{os.sep}')}", replacement, message)
        return message

    def _create_batch_result(self, report_paths: list[Path]) -> Result:
        results = self._results.values()
        counts = Counter(result.status for result in results)
        phrases = [f"{counts[status]} {label}" for status, label in _SUMMARY_LABELS.items() if counts[status]]
        summary: dict[str, Any] = {key: counts[status] for status, key in _SUMMARY_KEYS.items()}
        summary["report"] = [f"Of {len(results)} assets: {', '.join(phrases)}."]
        if self._config.recipient_name is not None and counts[ItemStatus.PROTECTED]:
            summary["report"].append(describe_fingerprint())
        output_paths = [
            self._output_directory / result.item.target for result in results if result.status is ItemStatus.PROTECTED
        ]
        return Result(report_paths + output_paths, summary, [*self._file_notices, *map(_format_result, results)])


def _select_executor(server: str | None, ray_address: str | None) -> Executor:
    if server and ray_address:
        raise SettingsError(f"A batch runs on a backend or on Ray: give server={server!r} or ray={ray_address!r}.")
    if ray_address:
        return open_ray_workers(ray_address)
    if server:
        return open_server_workers(server)
    return open_local_workers()


@explain_path_errors()
def batch(
    folder: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    recipient: str | None = None,
    dry_run: bool = False,
    anyway: bool = False,
    cameras: PathLike | None = None,
    target: PathLike | None = None,
    server: str | None = None,
    ray: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Protect and deliver each asset under a directory, into the same tree under another.

    Args:
        folder: The directory of originals, which is searched recursively.
        out: The output directory. Assets whose outputs there are up to date are skipped.
        format: The format of the outputs. By default each asset keeps its own, or becomes a PLY if that is read-only.
        recipient: The name of who gets the outputs, which then carry their fingerprint. Each needs a directory.
        dry_run: Report what would be done, and write nothing.
        anyway: Also write protections that measured as unprotected, or that contain the original.
        cameras: The cameras to use for every asset.
        target: The target image of the targeted objective.
        server: The name of the backend to run on.
        ray: The address of the Ray cluster to run on.
        progress: A callback that receives the batch's status.
        **settings: The settings of `protect`.

    Returns:
        The paths of `batch.csv` and the new outputs, and a summary that counts the assets by status. An asset that
        fails or is refused is counted as `failed`, and does not stop the batch.

    Raises:
        SplatwardError: An argument is invalid, the output directory can't be used, or the server is unreachable.
    """
    executor = _select_executor(server, ray)
    if cameras is not None:
        read_cameras(cameras)  # an invalid file fails once here, instead of once for each asset
    optional_inputs = {"cameras": cameras, "target": target}
    config = BatchConfig(
        source_directory=Path(folder),
        settings=cast(ProtectSettings, parse_settings("protect", settings)),
        shared_inputs={role: Path(path) for role, path in optional_inputs.items() if path is not None},
        anyway=anyway,
        recipient_name=None if recipient is None else parse_recipient_name(recipient),
    )
    output_directory = Path(out)
    items = plan_batch(config.source_directory, output_directory, format)
    _check_not_inside(get_home_directory(), output_directory)
    runner = _BatchRunner(config, items, output_directory, progress or (lambda status: None))
    return runner.run_dry() if dry_run else runner.run(executor)
