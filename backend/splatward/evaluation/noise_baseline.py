"""The baseline for a perturbation: noise of the same kind, which is not optimized against any editor."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import normalize

from ..rendering import Gaussians

_COLOR_NOISE_AMPLITUDE = 0.05  # arbitrary, since the rendered error is scaled to the perturbation's PSNR afterward


def create_noise_baseline(original: Gaussians, changed: Gaussians, *, same_rows: bool) -> Gaussians:
    """Return `original` plus the perturbation of `changed`, with a random sign for each Gaussian.

    Random signs leave the distribution of any random perturbation as it is, and destroy an optimized one. `same_rows`
    says that both assets have the same Gaussians in the same order. Otherwise the baseline is base color noise.
    """
    rng = np.random.default_rng(0)
    if not same_rows:
        noise = torch.from_numpy(rng.uniform(-1, 1, (len(original), 3))).float()
        return original.with_color_offsets(_COLOR_NOISE_AMPLITUDE * noise)

    signs = rng.choice(np.array([-1, 1], np.float32), len(original))
    weights = torch.from_numpy(signs).to(original.device)  # [N]
    changed_parameters = changed.parameters()
    noisy_parameters = {}
    for name, original_values in original.parameters().items():
        changed_values = changed_parameters[name]
        if original_values.shape != changed_values.shape or original_values.equal(changed_values):
            continue
        if name == "quats":  # Every nonzero multiple of a quaternion, even a negative one, is the same rotation.
            original_values = normalize(original_values, dim=1)
            changed_values = normalize(changed_values, dim=1)
            changed_values = changed_values * (original_values * changed_values).sum(1, keepdim=True).sign()
        weight_shape = (-1,) + (1,) * (original_values.ndim - 1)
        noisy_parameters[name] = original_values.lerp(changed_values, weights.view(weight_shape))
    return replace(original, **noisy_parameters)  # type: ignore[arg-type]
