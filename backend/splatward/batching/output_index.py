"""Matches the existing outputs of a directory to the items of a batch, by name, by content key or by geometry."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatward_core import WRITABLE_FORMATS, SplatwardError, get_output_format, read_splats

from .discovery import BatchItem, assign_targets
from .manifest import ManifestEntry, SourceKeys
from .output_directory import OutputDirectory

_FORMATS_BY_FIDELITY = ("ply", "glb", "compressed.ply", "sog", "spz", "splat")
_RADIUS_QUANTILES = np.linspace(0.05, 0.95, 19)
_RADIUS_RELATIVE_TOLERANCE = 0.005  # allows for the quantization of a packed format
_MEAN_COLOR_TOLERANCE = 0.05  # allows for a protection

logger = logging.getLogger(__name__)


class _Fingerprint(NamedTuple):
    """Statistics of an asset that do not depend on its row order, its orientation or its file format."""

    gaussian_count: int
    radii: np.ndarray  # [Q]: quantiles of the distance from the centroid
    mean_color: np.ndarray  # [3]

    def matches(self, other: "_Fingerprint") -> bool:
        return (
            self.gaussian_count == other.gaussian_count
            and np.allclose(self.radii, other.radii, rtol=_RADIUS_RELATIVE_TOLERANCE)
            and np.allclose(self.mean_color, other.mean_color, atol=_MEAN_COLOR_TOLERANCE)
        )


def _compute_fingerprint(path: Path) -> _Fingerprint | None:
    """Return the fingerprint of the asset at `path`, or None if it has no readable Gaussians."""
    try:
        splats = read_splats(path)
    except SplatwardError as error:
        logger.debug("%s has no fingerprint: %s", path, error)
        return None
    positions = splats.positions[splats.valid_mask].astype(np.float64)  # [N, 3]
    if not len(positions):
        return None
    radii = np.linalg.norm(positions - positions.mean(axis=0), axis=1)
    colors = splats.base_colors[splats.valid_mask].clip(0, 1)  # [N, 3]
    return _Fingerprint(len(positions), np.quantile(radii, _RADIUS_QUANTILES), colors.mean(axis=0, dtype=np.float64))


class OutputIndex:
    """Answers queries about outputs that are unchanged since a batch wrote them. Results are keyed by target.

    `source_keys` holds the keys of every item whose source can be read.
    """

    def __init__(
        self, output: OutputDirectory, items: Sequence[BatchItem], source_keys: Mapping[BatchItem, SourceKeys]
    ) -> None:
        self._output = output
        self._source_keys = source_keys
        self._get_fingerprint = functools.cache(_compute_fingerprint)
        self._items_by_target = {item.target: item for item in items}
        self._items_by_source = {item.source: item for item in items}
        # Version 1 stored no sources, so its outputs are matched by the target that each format would give an item.
        self._items_by_possible_target: dict[Path, BatchItem] = {}
        entries = output.manifest.list_output_entries()
        if any(entry.source is None for entry in entries):
            for output_format in WRITABLE_FORMATS:
                for candidate in assign_targets(output.source_directory, list(self._items_by_source), output_format):
                    self._items_by_possible_target[candidate.target] = self._items_by_source[candidate.source]

        self._targets_by_owner = defaultdict[BatchItem | None, set[Path]](set)
        self._targets_by_content_key = defaultdict[str | None, set[Path]](set)
        for entry in entries:
            if entry.target:
                self._targets_by_owner[self._find_owner(entry.target, entry)].add(entry.target)
                self._targets_by_content_key[entry.info.content_key].add(entry.target)

    def find_own_outputs(self, item: BatchItem) -> dict[Path, ManifestEntry]:
        """Return the outputs that have the item's name, in every format."""
        outputs = self._find_outputs({item.target, *self._targets_by_owner.get(item, ())})
        return {target: entry for target, entry in outputs.items() if self._find_owner(target, entry) == item}

    def find_reusable_entry(self, item: BatchItem) -> ManifestEntry | None:
        """Return the entry whose protection every item with this cache key must get.

        That is the most exact output with the cache key or, if none exists, the latest entry.
        """
        cache_key = self._source_keys[item].cache_key
        outputs = self._find_outputs_by_cache_key(cache_key)
        if outputs:
            return outputs[min(outputs, key=lambda target: _FORMATS_BY_FIDELITY.index(get_output_format(target)))]
        entries = self._output.manifest.list_entries(cache_key)
        return entries[-1] if entries else None

    def find_renamed_outputs(self, item: BatchItem, *, compare_geometry: bool) -> dict[Path, ManifestEntry]:
        """Return the outputs that hold the item's asset under a name that no longer belongs to that asset.

        `compare_geometry` also finds version 1 outputs of other settings, at the cost of decoding files.
        """
        keys = self._source_keys[item]
        candidates = self._find_outputs(self._targets_by_content_key.get(keys.content_key, ()))
        outputs = {target: entry for target, entry in candidates.items() if entry.info.content_key == keys.content_key}
        outputs |= self._find_outputs_by_cache_key(keys.cache_key)
        if compare_geometry:
            outputs |= self._find_similar_orphans(item)
        return {
            target: entry
            for target, entry in outputs.items()
            if self._get_content_key(self._find_owner(target, entry)) != keys.content_key
        }

    def _get_content_key(self, item: BatchItem | None) -> str | None:
        keys = self._source_keys.get(item) if item else None
        return keys.content_key if keys else None

    def _find_owner(self, target: Path, entry: ManifestEntry) -> BatchItem | None:
        """Return the item that replaces the output at `target` when its protection changes."""
        if target in self._items_by_target:
            return self._items_by_target[target]
        if entry.source is None:
            return self._items_by_possible_target.get(target)
        return self._items_by_source.get(entry.source)

    def _find_outputs(self, targets: Iterable[Path]) -> dict[Path, ManifestEntry]:
        entries = {target: self._output.manifest.find_entry(target) for target in sorted(targets)}
        return {target: entry for target, entry in entries.items() if entry}

    def _find_outputs_by_cache_key(self, cache_key: str) -> dict[Path, ManifestEntry]:
        targets = {entry.target for entry in self._output.manifest.list_entries(cache_key) if entry.target}
        outputs = self._find_outputs(targets)
        return {target: entry for target, entry in outputs.items() if entry.info.cache_key == cache_key}

    def _find_similar_orphans(self, item: BatchItem) -> dict[Path, ManifestEntry]:
        """Return the outputs with no owner and no content key whose fingerprint matches that of the item's source."""
        similar_outputs = {}
        orphans = self._find_outputs(self._targets_by_owner[None] & self._targets_by_content_key[None])
        for target, entry in orphans.items():
            source_fingerprint = self._get_fingerprint(self._output.source_directory / item.source)
            output_fingerprint = self._get_fingerprint(self._output.path / target)
            if source_fingerprint and output_fingerprint and source_fingerprint.matches(output_fingerprint):
                similar_outputs[target] = entry
        return similar_outputs
