"""Protection of one small window of a view, which shows a setting's effect in a fraction of a whole job's time."""

from dataclasses import replace

import torch

from splatward_core import Camera

from ...evaluation.windows import Window
from ...planning.visible_surface import VisibleSurface
from ...protection.base import ProtectionContext
from ...rendering import compute_blend_weights

WINDOW_SIZE = 128  # pixels
_POINT_COUNT = 500
_CENTER_FRACTION = 0.5  # of the window's side: each training crop is around a surface within this central part


def restrict_to_window(context: ProtectionContext, camera: Camera, window: Window) -> ProtectionContext:
    """Return a context whose steps each train on one crop around `window`, from a direction near `camera`'s.

    The window must show some of the asset.
    """
    view = compute_blend_weights(context.gaussians, window.crop_camera(camera))
    margin_x = round(window.width * (1 - _CENTER_FRACTION) / 2)
    margin_y = round(window.height * (1 - _CENTER_FRACTION) / 2)
    center_mask = torch.zeros_like(view.alpha)
    center_mask[margin_y:-margin_y, margin_x:-margin_x] = 1
    weights = view.backproject(center_mask)[:, 0]  # [V]
    if not weights.any():  # The asset is hollow there, as a ring is.
        weights = view.weight_sums[:, 0]
    probabilities = weights.cpu().double().numpy()
    indices = context.rng.choice(len(probabilities), _POINT_COUNT, p=probabilities / probabilities.sum())
    points = context.gaussians.means[view.gaussian_ids].cpu().numpy()[indices]  # [P, 3]

    surface = VisibleSurface(points, context.camera_sampler.get_surface(camera).clearance)
    camera_sampler = replace(
        context.camera_sampler,
        cameras=[camera],
        find_surface=lambda _: surface,
        max_crop_size=max(window.width, window.height),
        grid_size=1,
        remaining_camera_indices=[],
    )
    return replace(context, camera_sampler=camera_sampler)
