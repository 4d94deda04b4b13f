"""The notices about an asset that is never in memory as a whole."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..lazy_rows import LazyRows
from .origin import get_sample_rows
from .splats import Splats, list_value_notices


class _BlockSummary(NamedTuple):
    valid_mask: np.ndarray  # [N]
    opacity_logits: np.ndarray  # [N]
    sample: Splats  # its rows that are in the asset's sample


class NoticeCollector:
    """Its `blocks` are those of `source`, and summarize each block of consecutive rows as it is read."""

    def __init__(self, source: LazyRows[Splats]) -> None:
        self.blocks = LazyRows(len(source), self._read_block)
        self._source = source
        self._summaries: dict[int, _BlockSummary] = {}  # by the index of the block's first row

    def _read_block(self, row_slice: slice) -> Splats:
        block = self._source.read(row_slice)
        if row_slice.start is not None:
            stride = get_sample_rows(len(self._source)).step
            sample = block.take(slice(-row_slice.start % stride, None, stride)).copy()
            self._summaries[row_slice.start] = _BlockSummary(block.valid_mask, block.opacity_logits, sample)
        return block

    def list_notices(self) -> list[str]:
        """Return what `Splats.list_notices` would for the whole asset, once each block has been read."""
        summaries = [self._summaries[start] for start in sorted(self._summaries)]
        valid_masks, opacity_logits, samples = zip(*summaries, strict=True)
        reader_notices = tuple(dict.fromkeys(notice for sample in samples for notice in sample.reader_notices))
        sample_rows = np.concatenate([sample.rows.view(np.uint8) for sample in samples]).view(samples[0].rows.dtype)
        sample = replace(samples[0], rows=sample_rows, reader_notices=reader_notices)
        return list_value_notices(np.concatenate(valid_masks), np.concatenate(opacity_logits), sample)
