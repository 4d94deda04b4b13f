"""The result of each item of a batch, and the CSV report that lists them."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from splatward_core import Marker, write_bytes

from .discovery import BatchItem

REPORT_NAME = "batch.csv"
METRIC_NAMES = ("asset_psnr", "flip", "worst_pixel", "latent_shift", "times_noise", "seconds")

_METRIC_DECIMALS = 4
_FORMULA_PREFIXES = "=+-@＝＋－＠"
_CONTROL_PREFIXES = "\t\r\n"
_NUMERIC_CHARACTERS = "0123456789.,:/-eE% "
_ENCODING = "utf-8-sig"  # Excel needs the byte order mark


class ItemStatus(StrEnum):
    """The values of the report's `status` column."""

    PROTECTED = "protected"
    PENDING = "to do"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class ItemResult:
    """One row of the report."""

    item: BatchItem
    status: ItemStatus
    notices: Sequence[str] = ()  # printed, and written to the report
    details: Sequence[str] = ()  # only written to the report
    metrics: Mapping[str, float] = field(default_factory=dict)
    marker: Marker | None = None


def _escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would parse it as a formula, a number or a date."""
    if not text:
        return text
    is_formula = text.lstrip()[:1] in _FORMULA_PREFIXES or text[0] in _CONTROL_PREFIXES
    is_numeric = not text.strip(_NUMERIC_CHARACTERS)
    return f"'{text}" if is_formula or is_numeric else text


def _format_row(result: ItemResult) -> list[str | float]:
    target = "" if result.status is ItemStatus.FAILED else result.item.target.as_posix()
    row: list[str | float] = [_escape_cell(result.item.source.as_posix()), _escape_cell(target), result.status.value]
    for name in METRIC_NAMES:
        row.append(round(result.metrics[name], _METRIC_DECIMALS) if name in result.metrics else "")
    row.append(_escape_cell(" ".join([*result.details, *result.notices])))
    if result.marker is None:
        return [*row, "", ""]
    return [*row, result.marker.protection, result.marker.grade or "unknown"]


def write_csv_report(results: Iterable[ItemResult], path: Path) -> None:
    """Write a header, and one row for each of `results`."""
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["file", "output", "status", *METRIC_NAMES, "message", "protection", "grade"])
    writer.writerows(map(_format_row, results))
    write_bytes(path, stream.getvalue().encode(_ENCODING, "backslashreplace"))
