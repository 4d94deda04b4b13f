"""The state of an asset during an edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.splats import SH_DC_COLUMNS, Splats

from ..engine.device import trim_heap
from ..rendering import Gaussians
from ..rendering.gaussians import GEOMETRY_COLUMNS, GEOMETRY_PARAMETERS, PARAMETERS

_BLOCK_SIZE = 8192  # Gaussians; this bounds the temporary arrays


def overwrite_rows(gaussians: Gaussians, indices: Tensor, replacements: Gaussians) -> None:
    """Replace the Gaussians at `indices` in place. Nothing else may refer to the tensors of `gaussians`."""
    for tensor, values in zip(gaussians.parameters().values(), replacements.parameters().values(), strict=True):
        tensor.index_copy_(0, indices, values.detach())


@dataclass(frozen=True, eq=False)
class EditState:
    """The edited Gaussians. The N original ones keep their indices, and added children follow them."""

    gaussians: Gaussians
    parent_indices: Tensor  # [M] the original Gaussian that each one descends from
    editable_mask: Tensor  # [M] whether each one is selected, and so may change

    @classmethod
    def from_gaussians(cls, original: Gaussians, editable_mask: Tensor | None = None) -> Self:
        """Start an edit of `original`. Without an `editable_mask` [N], every Gaussian may change."""
        indices = torch.arange(len(original), device=original.device)
        if editable_mask is None:
            editable_mask = torch.ones_like(indices, dtype=torch.bool)
        return cls(original, indices, editable_mask.to(original.device))

    def with_rows(self, indices: Tensor, replacements: Gaussians) -> Self:
        """Return a copy in which `replacements` replace the Gaussians at `indices`."""
        trim_heap()
        new_values = replacements.parameters()
        # An unchanged tensor is shared, which also keeps the rasterizer's index of the geometry.
        parameters = {
            name: tensor.index_copy(0, indices, new_values[name].detach())
            for name, tensor in self.gaussians.parameters().items()
            if not tensor[indices].equal(new_values[name])
        }
        return replace(self, gaussians=replace(self.gaussians, **parameters))  # type: ignore[arg-type]

    def with_children(self, source_indices: Tensor, children: Gaussians) -> Self:
        """Return a copy with `children` appended. Each inherits from the Gaussian at its entry of `source_indices`."""
        trim_heap()  # The new tensors are larger than any that were freed, so they can't reuse that memory.
        return replace(
            self,
            gaussians=self.gaussians.concatenate(children.map(Tensor.detach)),
            parent_indices=torch.cat([self.parent_indices, self.parent_indices[source_indices]]),
            editable_mask=torch.cat([self.editable_mask, self.editable_mask[source_indices]]),
        )

    def to_splats(self, splats: Splats, original: Gaussians) -> Splats:
        """Apply the edit to the `splats` that `original` came from. Unchanged rows stay bit-identical.

        So does the geometry of a recolored row. If nothing has changed, `splats` itself is returned.
        """
        changed_indices = self.compute_changed_mask(original, PARAMETERS).nonzero()[:, 0]
        if not len(changed_indices):
            return splats
        is_recolored = ~self.compute_changed_mask(original, GEOMETRY_PARAMETERS)[changed_indices].cpu().numpy()
        source_rows = np.flatnonzero(splats.valid_mask)[self.parent_indices[changed_indices].cpu().numpy()]
        added_count = len(self.gaussians) - len(original)
        replaced_count = len(changed_indices) - added_count
        target_rows = np.concatenate([source_rows[:replaced_count], len(splats) + np.arange(added_count)])
        trim_heap()
        rows = np.empty(len(splats) + added_count, splats.rows.dtype)
        raw_dtype = f"V{rows.itemsize}"  # numpy copies untyped bytes several times faster than fields.
        rows.view(raw_dtype)[: len(splats)] = splats.rows.view(raw_dtype)
        # Without SH columns, all rows together determine whether red, green and blue range up to 1 or to 255.
        block_size = _BLOCK_SIZE if splats.has_columns(SH_DC_COLUMNS) else len(changed_indices)
        for start in range(0, len(changed_indices), block_size):
            block = slice(start, start + block_size)
            parents = splats.take(source_rows[block])
            changed = self.gaussians.take(changed_indices[block]).to_splats(parents)
            for name in set(GEOMETRY_COLUMNS) & set(splats.column_names):
                np.copyto(changed.rows[name], parents.rows[name], where=is_recolored[block])
            rows.view(raw_dtype)[target_rows[block]] = changed.rows.view(raw_dtype)
        return replace(splats, rows=rows)

    def compute_changed_mask(self, original: Gaussians, names: Sequence[str]) -> Tensor:
        """Return [M] whether each Gaussian is a child, or differs from its original in the parameters `names`."""
        original_count = len(original)
        changed_mask = torch.ones_like(self.editable_mask)
        changed_mask[:original_count] = False
        for name in names:
            values = getattr(self.gaussians, name)
            if values is not getattr(original, name):
                differs = values[:original_count] != getattr(original, name)
                changed_mask[:original_count] |= differs.reshape(original_count, -1).any(1)
        return changed_mask
