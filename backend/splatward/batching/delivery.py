"""Delivers the items of a batch, so that every output of one asset holds the same protection."""

import logging
import secrets
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from splatward_core import (
    Cancelled,
    Marker,
    ProgressCallback,
    ProtectSettings,
    Splats,
    SplatwardError,
    Status,
    get_output_format,
    hash_path,
    list_dropped_attributes,
    read_splats,
    write_fingerprinted_copy,
    write_splats,
)
from splatward_core.formats import get_origin_notices
from splatward_core.formats.delivery_records import discard_new_records, has_markerless_format, record_digest
from splatward_core.scene.delivery import get_refusal, prepare_for_delivery
from splatward_core.scene.protection_marker import get_marker, with_marker

from ..jobs.common.marker import create_protection_marker
from .csv_report import METRIC_NAMES, ItemResult, ItemStatus
from .discovery import BatchItem
from .executors import ProtectTask, Worker
from .manifest import ProtectionInfo, SourceKeys, compute_source_keys
from .migration import is_ungraded_failure, renders_as_original
from .output_directory import OutputDirectory
from .output_index import OutputIndex
from .protection_store import load_protection, save_protection

_IDENTIFIER_BYTES = 16
_UNGRADED_FAILURE_NOTICE = (
    "An earlier release wrote it, and its stored metrics show that the protection failed: do not sell it. Run the batch"
    " with more steps, a higher resolution or a higher strength."
)
_EARLIER_STRONG_NOTICE = (
    "An earlier release protected it, when the strength `strong` had another meaning. It is kept, since a"
    " second protection could be averaged with it."
)
_NOT_STORED_NOTICE = (
    "The protection could not be stored in SPLATWARD_HOME, so a batch into another directory would make a second one."
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchConfig:
    """What every item of a batch shares."""

    source_directory: Path
    settings: ProtectSettings
    shared_inputs: Mapping[str, Path]  # by role
    anyway: bool
    recipient_name: str | None = field(default=None, repr=False)

    def get_source_path(self, item: BatchItem) -> Path:
        return self.source_directory / item.source

    def get_inputs(self, item: BatchItem) -> dict[str, Path]:
        return {"scene": self.get_source_path(item), **self.shared_inputs}

    def compute_keys(self, item: BatchItem) -> SourceKeys:
        return compute_source_keys(self.settings, self.get_inputs(item))


@dataclass(frozen=True)
class _Protection:
    info: ProtectionInfo
    splats: Splats
    notices: Sequence[str] = ()
    details: Sequence[str] = ()  # the protect job's report


class AssetDeliverer:
    """Decides what each item needs, and writes its outputs. Several threads may call `deliver_item` at once.

    `source_keys` holds the keys of every item whose source can be read, and only those may be passed to a method.
    """

    def __init__(
        self,
        config: BatchConfig,
        output: OutputDirectory,
        items: Sequence[BatchItem],
        source_keys: Mapping[BatchItem, SourceKeys],
    ) -> None:
        self._config = config
        self._output = output
        self._source_keys = source_keys
        self._index = OutputIndex(output, items, source_keys)
        # These locks give two copies of one file the same protection.
        self._cache_key_locks = {keys.cache_key: threading.Lock() for keys in source_keys.values()}

    def check_item(self, item: BatchItem) -> ItemResult:
        """Return the item's final result if it needs no work, and otherwise a pending one. Nothing is written."""
        entry = self._index.find_reusable_entry(item)
        if entry is None:
            refusal = self._get_refusal(item, None)
            return ItemResult(item, ItemStatus.FAILED, [refusal]) if refusal else ItemResult(item, ItemStatus.PENDING)

        outputs = self._index.find_own_outputs(item)
        identifiers = {output.info.identifier for output in outputs.values()}
        is_up_to_date = item.target in outputs and identifiers == {entry.info.identifier}
        refusal = self._get_refusal(item, entry.info)
        if refusal and is_up_to_date and self._is_tolerated_failure(entry.info):
            return self._create_result(item, ItemStatus.SKIPPED, entry.info, [_UNGRADED_FAILURE_NOTICE])
        if refusal:
            return self._create_result(item, ItemStatus.FAILED, entry.info, [refusal])
        if is_up_to_date:
            is_earlier_strong = entry.info.grade is None and self._config.settings.strength == "strong"
            notices = [_EARLIER_STRONG_NOTICE] if is_earlier_strong else []
            return self._create_result(item, ItemStatus.SKIPPED, entry.info, notices)
        return ItemResult(item, ItemStatus.PENDING)

    def reconcile_outputs(self, result: ItemResult, staging_directory: Path) -> list[str]:
        """Make the existing files agree with the `result` of `check_item`, and return a notice for each one moved."""
        item = result.item
        source_path = self._config.get_source_path(item)
        target_path = self._output.path / item.target
        if source_path.resolve() == target_path.parent.resolve() / target_path.name:
            raise SplatwardError(f"{item.source} is a link into the output directory: move the original out of it.")
        notices = self._output.quarantine_unknown_file(item.target)
        with discard_new_records([source_path]):
            self._update_markers(item, staging_directory)
        if result.status is ItemStatus.FAILED:
            notices += self._quarantine_refused_outputs(item)
        else:
            notices += self._quarantine_renamed_outputs(item, compare_geometry=result.status is ItemStatus.PENDING)
        return notices

    def deliver_item(
        self, item: BatchItem, worker: Worker, staging_directory: Path, on_progress: ProgressCallback
    ) -> ItemResult:
        """Write the item's outputs. `worker` protects it only if no protection with its cache key is found."""
        item_directory = self._get_item_directory(item, staging_directory)
        keys = self._source_keys[item]
        try:
            with self._cache_key_locks[keys.cache_key], discard_new_records([self._config.get_source_path(item)]):
                protection = self._reuse_protection(item)
                if protection is None:
                    protection = self._create_protection(item, worker, item_directory, on_progress)
                info = replace(protection.info, content_key=keys.content_key)
                refusal = self._get_refusal(item, info)
                if refusal:
                    self._output.manifest.add_entry(info, item.source)
                    return self._create_result(item, ItemStatus.FAILED, info, [refusal])
                notices = self._write_outputs(item, info, protection.splats, item_directory, on_progress)
        finally:
            shutil.rmtree(item_directory, ignore_errors=True)
        result = self._create_result(item, ItemStatus.PROTECTED, info, [*protection.notices, *notices])
        return replace(result, details=protection.details)

    def _get_item_directory(self, item: BatchItem, staging_directory: Path) -> Path:
        """Return a path that is the same in every run, because the protect job finds its checkpoint by it."""
        return staging_directory / hash_path(self._output.path / item.target)

    def _create_marker(self, info: ProtectionInfo) -> Marker:
        settings = self._config.settings
        grade = "unprotected" if is_ungraded_failure(info, settings) else info.grade
        return create_protection_marker(settings, grade)

    def _create_result(
        self, item: BatchItem, status: ItemStatus, info: ProtectionInfo, notices: Sequence[str] = ()
    ) -> ItemResult:
        return ItemResult(item, status, notices, metrics=info.metrics, marker=self._create_marker(info))

    def _get_refusal(self, item: BatchItem, info: ProtectionInfo | None) -> str | None:
        """Return why the protection must not be delivered, or None. Without `info`, only the method is checked."""
        if self._config.anyway:
            return None
        marker = self._create_marker(info) if info else Marker("protected")
        return get_refusal(
            marker.protection,
            f"The protected copy of {item.source.name}",
            grade=marker.grade,
            holds_original=self._config.settings.method_spec.adds_gaussians,
            allow_draft=True,
        )

    def _is_tolerated_failure(self, info: ProtectionInfo) -> bool:
        """Return whether a failed output stays, with a warning, because an earlier release has already delivered it."""
        settings = self._config.settings
        shows_original = renders_as_original(info) or settings.method_spec.adds_gaussians
        return is_ungraded_failure(info, settings) and not shows_original

    def _quarantine_refused_outputs(self, item: BatchItem) -> list[str]:
        outputs = self._index.find_own_outputs(item) | self._index.find_renamed_outputs(item, compare_geometry=False)
        cache_key = self._source_keys[item].cache_key
        targets = [target for target, entry in outputs.items() if entry.info.cache_key == cache_key]
        return [self._output.quarantine_file(target) for target in targets]

    def _quarantine_renamed_outputs(self, item: BatchItem, *, compare_geometry: bool) -> list[str]:
        """Quarantine each output that has an earlier name of the item, and an independent protection of it."""
        reusable_entry = self._index.find_reusable_entry(item)
        notices = []
        for target, entry in self._index.find_renamed_outputs(item, compare_geometry=compare_geometry).items():
            if reusable_entry is None or entry.info.identifier != reusable_entry.info.identifier:
                notices.append(
                    f"{target} is another protection of {item.source}, and the two could be averaged."
                    f" {self._output.quarantine_file(target)}"
                )
        return notices

    def _update_markers(self, item: BatchItem, staging_directory: Path) -> None:
        """Correct the markers of existing outputs, which another machine or an earlier release may have written."""
        settings = self._config.settings
        if settings.method_spec.adds_gaussians:
            return  # a packed format marks such an output as changed, whatever its grade
        cache_key = self._source_keys[item].cache_key
        for entry in self._output.manifest.list_entries(cache_key):
            if entry.target and has_markerless_format(entry.target):
                record_digest(entry.digest, self._create_marker(entry.info))
        for target, entry in self._index.find_own_outputs(item).items():
            if entry.info.cache_key != cache_key or not is_ungraded_failure(entry.info, settings):
                continue
            splats = read_splats(self._output.path / target)
            marker = self._create_marker(entry.info)
            if not has_markerless_format(target) and get_marker(splats) != marker:
                staged_path = self._get_item_directory(item, staging_directory) / target.name
                write_splats(with_marker(splats, marker), staged_path)
                self._output.commit_output(staged_path, target, item.source, entry.info)

    def _check_source_is_unchanged(self, item: BatchItem) -> None:
        if self._config.compute_keys(item) != self._source_keys[item]:
            raise SplatwardError(f"{item.source} changed while the batch was running: run the batch again.")

    def _reuse_protection(self, item: BatchItem) -> _Protection | None:
        """Return the item's existing protection, from the store or else from the most exact output."""
        source_path = self._config.get_source_path(item)
        entry = self._index.find_reusable_entry(item)
        identifier = entry.info.identifier if entry else None
        stored = load_protection(self._source_keys[item].cache_key, identifier, source_path)
        if stored:
            self._check_source_is_unchanged(item)
            logger.info("Reusing the stored protection of %s.", item.source)
            return _Protection(stored.info, stored.splats, ["It has the protection that an earlier batch made."])
        if entry is None or entry.target is None or self._output.manifest.find_entry(entry.target) != entry:
            return None
        logger.info("Converting %s for %s.", entry.target, item.source)
        notices = [f"It was converted from {entry.target}."]
        output_format = get_output_format(entry.target)
        if output_format != "ply":
            stripped_original = prepare_for_delivery(read_splats(source_path), source_path.name, anyway=True)
            notices.append(f"It has the quantization error of a .{output_format}.")
            notices += list_dropped_attributes(stripped_original, output_format)
        return _Protection(entry.info, read_splats(self._output.path / entry.target), notices)

    def _create_protection(
        self, item: BatchItem, worker: Worker, item_directory: Path, on_progress: ProgressCallback
    ) -> _Protection:
        """Protect the item on `worker`, and store the protection."""
        logger.info("Protecting %s.", item.source)
        start_time = time.monotonic()
        config = self._config
        task = ProtectTask(config.settings.to_dict(), config.get_inputs(item), item_directory / "protected.ply")
        job_result = worker(task, on_progress)
        measurements = job_result.summary["held_out"] | {"seconds": time.monotonic() - start_time}
        info = ProtectionInfo(
            cache_key=self._source_keys[item].cache_key,
            identifier=secrets.token_hex(_IDENTIFIER_BYTES),
            grade=job_result.summary["grade"],
            metrics={name: measurements[name] for name in METRIC_NAMES},
        )
        splats = read_splats(job_result.files[0])
        job_result.files[0].unlink()
        self._check_source_is_unchanged(item)
        is_stored = save_protection(info, splats, config.get_source_path(item))
        return _Protection(info, splats, [] if is_stored else [_NOT_STORED_NOTICE], job_result.summary["report"])

    def _encode_output(
        self, item: BatchItem, splats: Splats, staged_path: Path, on_progress: ProgressCallback
    ) -> list[str]:
        """Write `splats` to `staged_path`, with the recipient's fingerprint if there is one, and return notices."""
        if self._config.recipient_name is None:
            write_splats(splats, staged_path)
            return []
        return write_fingerprinted_copy(
            splats,
            staged_path,
            recipient_name=self._config.recipient_name,
            asset_name=item.source.as_posix(),
            file_name=staged_path.name,
            on_progress=on_progress,
        )

    def _write_outputs(
        self, item: BatchItem, info: ProtectionInfo, splats: Splats, item_directory: Path, on_progress: ProgressCallback
    ) -> list[str]:
        """Write the item's target, replace its outputs that hold another protection, and return notices."""
        marked = with_marker(splats, self._create_marker(info))
        stripped = prepare_for_delivery(marked, item.source.name, anyway=self._config.anyway, allow_draft=True)
        outputs = self._index.find_own_outputs(item)
        targets = [target for target, entry in outputs.items() if entry.info.identifier != info.identifier]
        if item.target not in outputs:
            targets.append(item.target)

        # Everything is encoded before anything is moved, so that two protections coexist only briefly.
        staged_paths = {}
        notices = get_origin_notices(stripped, get_output_format(item.target))
        for target in targets:
            staged_path = item_directory / hash_path(target) / target.name
            try:
                notices += self._encode_output(item, stripped, staged_path, on_progress)
                staged_paths[target] = staged_path
            except SplatwardError as error:
                if target == item.target or isinstance(error, Cancelled):
                    raise
                logger.info("%s can't be written again: %s", target, error)
        on_progress(Status("running", "Writing the outputs"))  # raises if the batch was cancelled during encoding

        is_fingerprinted = self._config.recipient_name is not None
        for target in targets:
            if target not in staged_paths:
                notices.append(f"{target} can't hold the new protection. {self._output.quarantine_file(target)}")
        for target, staged_path in staged_paths.items():
            notices += self._output.quarantine_unknown_file(target)
            self._output.commit_output(staged_path, target, item.source, info, is_fingerprinted=is_fingerprinted)
            if target != item.target:
                notices.append(f"{target} was written again, so that both hold the same protection.")
        return notices
