"""The edit field: a layer for every Gaussian, and a color map for every layer."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera_rig import compute_z_up_rotation

from ...ops.sh_sampling import create_sh_sample_basis
from ...rendering import Gaussians
from .assignment import assign_layers
from .atlas import Atlas
from .color_map import ColorMap, ColorRegression
from .filters import dilate_mask, fill_from_nearest, smoothstep
from .layers import Layer, decompose_atlas
from .observation import Observation, compute_support

logger = logging.getLogger(__name__)

_BLOCK_SIZE = 1 << 13
_CHANGE_RAMP = (1 / 255, 2 / 255)  # A smaller change is the fit's noise, and leaves a Gaussian bit-identical.
_BLACK_RAMP = (0.03, 0)  # A color that stays this dark keeps the negative part that the renderer clamps.
_MIN_ATLAS_AREA = 16  # pixels
_MAX_ASSIGNMENT_ERROR = 0.35  # Parts that no classifier predicts better than this are the blotches of a texture.


def _map_view_dependent_colors(color_map: ColorMap, base_colors: Tensor, sh_rest: Tensor) -> tuple[Tensor, Tensor]:
    """Map the colors that the Gaussians show in all directions, and project the result onto the SH again."""
    coefficients = torch.cat([base_colors[:, None], sh_rest], dim=1)  # [M, K + 1, 3]
    basis = create_sh_sample_basis(sh_rest.shape[1])  # [S, K + 1] at S directions
    colors = basis @ coefficients  # [M, S, 3]
    repeated_base_colors = base_colors.repeat_interleave(len(basis), dim=0)
    mapped = color_map.map_colors(repeated_base_colors, colors.flatten(0, 1)).view_as(colors)
    changes = mapped + smoothstep(mapped, *_BLACK_RAMP) * colors.clamp_max(0) - colors
    visible_changes = (mapped.clamp_min(0) - colors.clamp_min(0)).abs().mean(1).amax(1)
    changes *= smoothstep(visible_changes, *_CHANGE_RAMP)[:, None, None]
    coefficients += torch.linalg.pinv(basis) @ changes
    return coefficients[:, 0], coefficients[:, 1:]


@dataclass(frozen=True, eq=False)
class EditField:
    """The new look of N Gaussians. Its tensors are on the CPU."""

    layers: list[Layer]
    layer_ids: Tensor  # [N] indices into `layers`, or -1 for a Gaussian that is not editable
    layer_maps: list[Tensor]  # [h, w] the layer of each pixel, for each observation
    support: Tensor  # [N] in 0..1: how well the best training view sees each Gaussian

    @property
    def is_identity(self) -> bool:
        """Whether the views show no restyle, though they may show local paint."""
        return all(layer.is_unchanged for layer in self.layers)

    def get_changed_mask(self) -> Tensor:
        """Return whether each Gaussian [N] is in a restyled layer."""
        return torch.tensor([*(not layer.is_unchanged for layer in self.layers), False])[self.layer_ids]

    def get_texture_mask(self) -> Tensor:
        """Return whether each Gaussian [N] is in a layer with a texture."""
        return torch.tensor([*(layer.has_texture for layer in self.layers), False])[self.layer_ids]

    def take(self, gaussian_ids: Tensor) -> Self:
        """Return the field of the Gaussians at `gaussian_ids` [M], such as the parents of split Gaussians."""
        return replace(self, layer_ids=self.layer_ids[gaussian_ids], support=self.support[gaussian_ids])

    @torch.no_grad()
    def apply(self, gaussians: Gaussians) -> Gaussians:
        """Return the N `gaussians` that the field was fitted to, with the layers' colors. Texture is not included."""
        base_colors = gaussians.base_colors.to("cpu", copy=True)
        sh_rest = gaussians.sh_rest.to("cpu", copy=True)
        for layer_id, layer in enumerate(self.layers):
            member_ids = (self.layer_ids == layer_id).nonzero()[:, 0]
            if layer.color_map is not None and len(member_ids):
                for ids in member_ids.split(_BLOCK_SIZE):
                    base_colors[ids], sh_rest[ids] = _map_view_dependent_colors(
                        layer.color_map, base_colors[ids], sh_rest[ids]
                    )
        return replace(gaussians, base_colors=base_colors.to(gaussians.device), sh_rest=sh_rest.to(gaussians.device))


def _unpack_views(atlas: Atlas, image: Tensor) -> list[Tensor]:
    return [atlas.unpack(image, index) for index in range(len(atlas.observations))]


@torch.no_grad()
def fit_edit_field(
    gaussians: Gaussians,
    observations: Sequence[Observation],
    editable_mask: Tensor,
    up: np.ndarray,
    *,
    is_restyle: bool = False,
    is_whole_asset: bool = False,
    check_cancelled: Callable[[], None] = lambda: None,
) -> EditField:
    """Fit a field to the unedited `gaussians`, so that they look as the `observations` do.

    Args:
        gaussians: The N Gaussians that the observations were made of.
        observations: One or more results of `observe_view`, which can be reused when more views are added.
        editable_mask: Whether each Gaussian may change [N].
        up: The scene's up axis [3].
        is_restyle: Fits the look of all changed pixels to the whole asset, even if they look like local paint.
        is_whole_asset: Fits a color map to the whole asset, even if few pixels differ from the observed Gaussians.
        check_cancelled: Is called between the steps, and may raise.
    """
    gaussians = gaussians.to("cpu")
    editable_mask = editable_mask.cpu()
    support = compute_support(observations, len(gaussians))
    atlas = Atlas(observations)
    z_up_rotation = torch.from_numpy(compute_z_up_rotation(up)).float()
    if atlas.area < _MIN_ATLAS_AREA:
        layer_maps = [torch.zeros(item.weights.shape, dtype=torch.long) for item in observations]
        return EditField([Layer(None)], torch.where(editable_mask, 0, -1), layer_maps, support)

    regression = ColorRegression(atlas, gaussians, editable_mask)
    for allow_parts in (True, False):
        check_cancelled()
        decomposition = decompose_atlas(
            atlas,
            regression,
            allow_parts=allow_parts,
            is_restyle=is_restyle,
            is_whole_asset=is_whole_asset,
            check_cancelled=check_cancelled,
        )
        pixel_layer_ids = fill_from_nearest(decomposition.layer_ids, atlas.mask)
        layer_ids, error = torch.zeros(len(gaussians), dtype=torch.long), 0.0
        if len(decomposition.layers) > 1:
            known_maps = _unpack_views(atlas, torch.where(dilate_mask(atlas.mask, 1), pixel_layer_ids, -1))
            layer_ids, error = assign_layers(gaussians, observations, known_maps, support, z_up_rotation)
        if error <= _MAX_ASSIGNMENT_ERROR:
            break
    layers = decomposition.layers
    logger.info("The layers (color map, texture): %s.", [(bool(item.color_map), item.has_texture) for item in layers])
    return EditField(layers, torch.where(editable_mask, layer_ids, -1), _unpack_views(atlas, pixel_layer_ids), support)
