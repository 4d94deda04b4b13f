"""The valid Gaussians of a scene as tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera
from splatward_core.scene.spherical_harmonics import count_sh_rest_coefficients, evaluate_sh_rest_basis
from splatward_core.scene.splats import (
    POSITION_COLUMNS,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
    SH_DC_COLUMNS,
    Splats,
    list_sh_rest_columns,
)

GEOMETRY_PARAMETERS = ("means", "quats", "log_scales", "opacity_logits")
COLOR_PARAMETERS = ("base_colors", "sh_rest")
PARAMETERS = (*GEOMETRY_PARAMETERS, *COLOR_PARAMETERS)
_BLOCK_SIZE = 1 << 16  # This many Gaussians stay in the CPU's cache.
_MAX_OPACITY_LOGIT = 30.0  # Its sigmoid is 1 in float32, and unlike infinity it stays finite in an optimizer.
MIN_SQUARED_NORM = 1e-24
_FILTER_3D_COLUMN = "filter_3D"  # The radius of Mip-Splatting's 3D smoothing filter.
GEOMETRY_COLUMNS = (*POSITION_COLUMNS, *ROTATION_COLUMNS, *SCALE_COLUMNS, "opacity", _FILTER_3D_COLUMN)


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The parameters of N 3D Gaussians, before their activations."""

    means: Tensor  # [N, 3]
    quats: Tensor  # [N, 4] wxyz, not normalized
    log_scales: Tensor  # [N, 3]
    opacity_logits: Tensor  # [N]
    base_colors: Tensor  # [N, 3] the RGB color that SH degree 0 gives
    sh_rest: Tensor  # [N, K, 3] the SH coefficients above degree 0
    antialiased: bool = False

    @classmethod
    def from_splats(cls, splats: Splats, device: torch.device | str = "cpu") -> Self:
        """Convert the rows of `splats.valid_mask`, in their order."""
        if not splats.valid_mask.all():
            splats = splats.take(splats.valid_mask)
        count = len(splats)
        means = torch.empty(count, 3)
        quats = torch.empty(count, 4)
        log_scales = torch.empty(count, 3)
        opacity_logits = torch.empty(count)
        base_colors = torch.empty(count, 3)
        sh_rest = torch.empty(count, count_sh_rest_coefficients(splats.sh_degree), 3)
        # Without SH columns, all rows together determine whether red, green and blue range up to 1 or to 255.
        blocks = splats.iterate_blocks() if splats.has_columns(SH_DC_COLUMNS) else [(slice(None), splats)]
        for row_slice, block in blocks:
            block_log_scales, block_logits = block.compute_filtered_scales_and_logits()
            means[row_slice] = torch.from_numpy(block.positions)
            quats[row_slice] = torch.from_numpy(block.quats)
            log_scales[row_slice] = torch.from_numpy(block_log_scales)
            opacity_logits[row_slice] = torch.from_numpy(block_logits)
            base_colors[row_slice] = torch.from_numpy(block.base_colors)
            sh_rest[row_slice] = torch.from_numpy(block.sh_rest)
        opacity_logits.clamp_(-_MAX_OPACITY_LOGIT, _MAX_OPACITY_LOGIT)
        return cls(means, quats, log_scales, opacity_logits, base_colors, sh_rest, splats.antialiased).to(device)

    def to_splats(self, parents: Splats) -> Splats:
        """Convert the Gaussians to rows of a file. Each takes its other columns from the same row of `parents`."""
        means, quats, log_scales, opacity_logits, base_colors, sh_rest = (
            tensor.detach().cpu().numpy() for tensor in self.parameters().values()
        )
        if any(parents.origin):
            means = means + np.array(parents.origin)
        scale_columns = [name for name in SCALE_COLUMNS if name in parents.column_names]
        coefficient_count = sh_rest.shape[1]
        names = [*POSITION_COLUMNS, *ROTATION_COLUMNS, *scale_columns, "opacity"]
        names += list_sh_rest_columns(coefficient_count)
        channel_major_sh = sh_rest.transpose(0, 2, 1).reshape(len(self), 3 * coefficient_count)
        columns = [means, quats, log_scales[:, : len(scale_columns)], opacity_logits[:, None], channel_major_sh]
        if parents.has_columns([_FILTER_3D_COLUMN]):  # `from_splats` has applied the filter, so it is reset.
            names.append(_FILTER_3D_COLUMN)
            columns.append(np.zeros((len(self), 1)))
        values = np.concatenate(columns, axis=1, dtype=np.float64)
        return parents.with_columns(names, values).with_base_colors(base_colors)

    def __len__(self) -> int:
        return len(self.means)

    @property
    def device(self) -> torch.device:
        return self.means.device

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records the operations on any parameter."""
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.parameters().values())

    @property
    def geometry(self) -> list[Tensor]:
        """The tensors of `GEOMETRY_PARAMETERS`."""
        return [getattr(self, name) for name in GEOMETRY_PARAMETERS]

    def parameters(self) -> dict[str, Tensor]:
        """Return each parameter tensor by its name."""
        return {name: getattr(self, name) for name in PARAMETERS}

    def _with_parameters(self, parameters: dict[str, Any]) -> Self:
        return replace(self, **parameters)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return the Gaussians with `function` applied to each parameter tensor."""
        return self._with_parameters({name: function(tensor) for name, tensor in self.parameters().items()})

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))

    def take(self, gaussian_ids: Tensor) -> Self:
        """Return the Gaussians at the indices `gaussian_ids` [V]."""
        return self.map(lambda tensor: tensor.index_select(0, gaussian_ids))

    def concatenate(self, other: Self) -> Self:
        """Return these Gaussians followed by those of `other`."""
        return self._with_parameters(
            {name: torch.cat([getattr(self, name), getattr(other, name)]) for name in PARAMETERS}
        )

    def has_same_geometry(self, other: Self) -> bool:
        """Return whether `other` differs at most in color."""
        if self.antialiased != other.antialiased:
            return False
        tensor_pairs = zip(self.geometry, other.geometry, strict=True)
        return all(first is second or first.equal(second) for first, second in tensor_pairs)

    def with_color_offsets(self, offsets: Tensor) -> Self:
        """Return the Gaussians with `offsets` [N, 3] added to their base colors."""
        return replace(self, base_colors=self.base_colors + offsets.to(self.device))

    def compute_scaled_axes(self) -> Tensor:
        """Return the matrices M = R S [3, 3, N], whose columns are the scaled axes. The covariance is M Mᵀ."""
        w, x, y, z = _normalize_columns(self.quats.T.contiguous())
        # fmt: off
        half_rotations = torch.stack([
            0.5 - y * y - z * z, x * y - w * z, x * z + w * y,
            x * y + w * z, 0.5 - x * x - z * z, y * z - w * x,
            x * z - w * y, y * z + w * x, 0.5 - x * x - y * y,
        ])
        # fmt: on
        return half_rotations.view(3, 3, -1) * (2 * self.log_scales.T.contiguous().exp())

    def map_blocks(
        self, gaussian_ids: Tensor, function: Callable[[Self], Tensor], unused_parameters: Sequence[str] = ()
    ) -> Tensor:
        """Apply `function` to the Gaussians at `gaussian_ids` [V] in cache-sized blocks, and concatenate the results.

        The `unused_parameters` reach `function` as empty tensors, which saves gathering them.
        """
        source = self._with_parameters(
            {name: getattr(self, name).new_empty(len(self), 0) for name in unused_parameters}
        )
        is_one_block = self.requires_grad or self.device.type != "cpu"
        blocks = [gaussian_ids] if is_one_block else gaussian_ids.split(_BLOCK_SIZE)
        return torch.cat([function(source.take(block_ids)) for block_ids in blocks])

    def evaluate_sh(self, camera: Camera, gaussian_ids: Tensor | None = None) -> Tensor:
        """Return the colors [V, 3] that `camera` sees at `gaussian_ids` [V], or of all Gaussians, without clamping."""
        if gaussian_ids is not None:
            unused_parameters = ("quats", "log_scales", "opacity_logits")
            return self.map_blocks(gaussian_ids, lambda block: block.evaluate_sh(camera), unused_parameters)
        coefficient_count = self.sh_rest.shape[1]
        if coefficient_count == 0:
            return self.base_colors
        x, y, z = self._compute_view_directions(camera)
        basis = torch.stack(evaluate_sh_rest_basis(x, y, z, coefficient_count), dim=1)  # [N, K]
        return self.base_colors + (basis[:, None] @ self.sh_rest)[:, 0]

    def _compute_view_directions(self, camera: Camera) -> Tensor:
        """Return the unit vectors [3, N] along which `camera` sees each Gaussian."""
        if camera.orthographic:
            return self.means.new_tensor(camera.rotation[:, 2, None].tolist()).expand(3, len(self))
        return _normalize_columns(self.means.T.contiguous() - self.means.new_tensor(camera.position[:, None].tolist()))


def _normalize_columns(vectors: Tensor) -> Tensor:
    """Scale each column of `vectors` [D, N] to unit length. A zero column stays zero."""
    return vectors * vectors.square().sum(0).clamp_min(MIN_SQUARED_NORM).rsqrt()
