"""Collects everything that a report did not measure, so that a page lists it once instead of in each section."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..evaluation.results import NOT_MEASURED, is_measured

# The display name of each key of report.json that can hold a placeholder. A row of a table has its own name.
_DISPLAY_NAMES = {
    "round_trip": "Round-trip damage",
    "survival": "Survival",
    "editors": "Editors",
    "edits": "Edit quality",
    "sam": "SAM",
    "lpips": "LPIPS",
    "effect": "An editor's grade",
    "clip_d": "CLIP_d",
    "clip_s": "CLIP_s",
    "image_text": "CLIP image-text",
    "image_image": "CLIP image-image",
    "fid": "FID",
    "f8": "F8",
    "f1_8": "F1/8",
    "pca": "The PCA plot",
}


def group_unmeasured_items(report: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of the sections, rows and metrics that `report` lacks, by the reason for each."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in _find_placeholders("", report):
        names = names_by_reason.setdefault(reason, [])
        if name not in names:
            names.append(name)
    return names_by_reason


def _find_placeholders(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield the display name and the reason of each placeholder in `value`, which report.json has under `key`."""
    if not is_measured(value):
        yield value.get("name", _DISPLAY_NAMES.get(key, key)), value[NOT_MEASURED]
    elif isinstance(value, Mapping):
        for child_key, child in value.items():
            yield from _find_placeholders(child_key, child)
    elif isinstance(value, list):
        for child in value:
            yield from _find_placeholders(key, child)
