"""Fitting of the Gaussians to edited views, with GaussianEditor's anchor loss and hierarchical densification."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..engine.device import trim_heap
from ..engine.phase import Iterations, Phase, StateDict
from ..engine.state_loading import check_keys, check_shape
from ..models.vgg import FeatureExtractor, compute_feature_distance
from ..rendering import Gaussians
from ..rendering.gaussians import PARAMETERS
from ..rendering.rasterizers.cell_index import release_cell_indices
from .densification import split_gaussians
from .sparse_training import ActiveSet, Adam, compute_sparse_gradient
from .state import EditState, overwrite_rows

DENSIFICATION_INTERVAL = 100  # iterations
_DENSIFICATION_FRACTION = 0.01  # of the editable Gaussians, those with the largest position gradients
_ANCHOR_WEIGHT_GROWTH = 1.3  # each densification multiplies the older Gaussians' anchor weights by this
_IMAGE_LOSS_WEIGHT = 10  # of the L1 loss and of the perceptual loss
_FINAL_MEANS_LR_FACTOR = 0.1  # the learning rate of the means decays exponentially to this fraction
_ADAM_BETAS = (0.9, 0.999)
_ADAM_EPSILON = 1e-15  # as in 3DGS


class _ParameterConfig(NamedTuple):
    learning_rate: float
    anchor_loss_weight: float  # of the mean squared distance from the anchor


# The keys are those of `_get_parameters`.
_PARAMETER_CONFIGS = {
    "means": _ParameterConfig(1.6e-4, 50),  # both are in units of the scene scale
    "rotations": _ParameterConfig(0.001, 50),
    "log_scales": _ParameterConfig(0.005, 50),
    "logits": _ParameterConfig(0.05, 50),
    "colours": _ParameterConfig(0.0035, 5),  # this learning rate is 0.0125 in the units of f_dc
    "rest": _ParameterConfig(0.0006, 5),
}


def _get_parameters(gaussians: Gaussians) -> dict[str, Tensor]:
    """Return the tensors of `gaussians` under the keys that checkpoints store."""
    return {
        "means": gaussians.means,
        "rotations": gaussians.quats,
        "log_scales": gaussians.log_scales,
        "logits": gaussians.opacity_logits,
        "colours": gaussians.base_colors,
        "rest": gaussians.sh_rest,
    }


def _load_gaussians(state: StateDict, template: Gaussians, count: int) -> Gaussians:
    """Return `count` Gaussians from saved parameters, with the SH degree and the device of `template`."""
    expected = _get_parameters(template)
    check_keys(state, expected)
    for key, tensor in expected.items():
        check_shape(state[key], (count, *tensor.shape[1:]))
    gaussians = replace(
        template,
        means=state["means"],
        quats=state["rotations"],
        log_scales=state["log_scales"],
        opacity_logits=state["logits"],
        base_colors=state["colours"],
        sh_rest=state["rest"],
    )
    return gaussians.to(template.device)


class _DensificationRound:
    """Optimizes the editable Gaussians between two densifications, in its own copy `gaussians`."""

    def __init__(self, state: EditState, anchors: Gaussians, anchor_weights: Tensor, scene_scale: float) -> None:
        release_cell_indices()  # A geometry that changes in each step is rendered without an index.
        trim_heap()
        self.gaussians = state.gaussians.map(Tensor.clone)
        self.indices = state.editable_mask.nonzero()[:, 0]  # [R]
        self.position_grad_accum = torch.zeros_like(anchor_weights)  # [M] the sum of the gradient norms
        self._editable_mask = state.editable_mask
        self._anchors = _get_parameters(anchors)
        self._anchor_weights = anchor_weights
        self._scene_scale = scene_scale
        # The anchor loss moves a Gaussian that has left its anchor, even if no view shows it.
        self._active_set = ActiveSet(state.editable_mask & state.compute_changed_mask(anchors, PARAMETERS))
        self._optimizers = {
            key: Adam(parameter, len(self.indices), _ADAM_BETAS, _ADAM_EPSILON)
            for key, parameter in _get_parameters(self.gaussians).items()
            if parameter.numel()
        }

    def step(
        self, camera: Camera, target: Tensor, perceptual: FeatureExtractor | None, elapsed_fraction: float
    ) -> Tensor:
        """Take one optimizer step toward `target` [H, W, 3], and return the render from before the step."""

        def compute_loss(image: Tensor) -> Tensor:
            loss = (image - target).abs().mean()
            if perceptual is not None:
                loss = loss + compute_feature_distance(perceptual(image), perceptual(target.detach()))
            return _IMAGE_LOSS_WEIGHT * loss

        image, visible_ids, image_gradients = compute_sparse_gradient(
            self.gaussians, self._editable_mask, camera, compute_loss
        )
        slots = self._active_set.add(visible_ids)
        active_ids = self._active_set.gaussian_ids
        parameters = _get_parameters(self.gaussians)
        gradients = _get_parameters(image_gradients)
        for key, optimizer in self._optimizers.items():
            values = parameters[key].index_select(0, active_ids)
            gradient = self._compute_anchor_gradient(key, values)
            gradient.index_add_(0, slots, gradients[key])
            learning_rate = _PARAMETER_CONFIGS[key].learning_rate
            if key == "means":
                learning_rate *= self._scene_scale * _FINAL_MEANS_LR_FACTOR**elapsed_fraction
                self.position_grad_accum.index_add_(0, active_ids, gradient.norm(dim=1))
            optimizer.step(values, gradient, learning_rate)
            parameters[key].index_copy_(0, active_ids, values)
        return image

    def _compute_anchor_gradient(self, key: str, values: Tensor) -> Tensor:
        """Return the anchor loss's gradient [A, ...] at the active Gaussians' `values`, in closed form."""
        active_ids = self._active_set.gaussian_ids
        scale = 2 * _PARAMETER_CONFIGS[key].anchor_loss_weight / (len(self.indices) * math.prod(values.shape[1:]))
        if key == "means":
            scale /= self._scene_scale**2
        weights = self._anchor_weights[active_ids].view(-1, *[1] * (values.dim() - 1))
        return self._anchors[key].index_select(0, active_ids).sub_(values).mul_(-scale * weights)


class GaussianFittingPhase(Phase):
    """Fits `state` so that `cameras` see `targets` [H, W, 3], which are on black. Each step is one densification round.

    If `anchored`, a loss holds each Gaussian near its initial parameters.
    """

    name = "updating the Gaussians"

    def __init__(
        self,
        state: EditState,
        cameras: Sequence[Camera],
        targets: Sequence[Tensor],
        perceptual: FeatureExtractor | None,
        iteration_count: int,
        rng: np.random.Generator,
        *,
        anchored: bool = True,
    ) -> None:
        self.state = state
        self._cameras = cameras
        self._targets = targets
        self._perceptual = perceptual
        self._iteration_count = iteration_count
        self._anchored = anchored
        self._anchors = state.gaussians
        self._anchor_weights = torch.ones_like(state.gaussians.opacity_logits)  # [M]
        camera_positions = np.array([camera.position for camera in cameras])
        center = state.gaussians.means.median(0).values.cpu().numpy()
        self._scene_scale = float(np.linalg.norm(camera_positions - center, axis=1).mean())
        epoch_count = iteration_count // len(cameras) + 1
        self._view_indices = np.concatenate([rng.permutation(len(cameras)) for _ in range(epoch_count)])
        self.step_count = math.ceil(iteration_count / DENSIFICATION_INTERVAL)

    def count_iterations(self, step_count: int) -> int:
        return min(step_count * DENSIFICATION_INTERVAL, self._iteration_count)

    def step(self, index: int) -> Iterations:
        anchor_weights = self._anchor_weights if self._anchored else torch.zeros_like(self._anchor_weights)
        current_round = _DensificationRound(self.state, self._anchors, anchor_weights, self._scene_scale)
        end_iteration = self.count_iterations(index + 1)
        for iteration in range(self.count_iterations(index), end_iteration):
            view_index = self._view_indices[iteration]
            elapsed_fraction = iteration / self._iteration_count
            yield current_round.step(
                self._cameras[view_index], self._targets[view_index], self._perceptual, elapsed_fraction
            )
        self.state = replace(self.state, gaussians=current_round.gaussians)
        indices = current_round.indices
        priorities = current_round.position_grad_accum[indices]
        del current_round  # This releases the optimizer's state before the densification copies the Gaussians.
        if end_iteration + DENSIFICATION_INTERVAL <= self._iteration_count:  # Children need a full round to converge.
            split_count = max(1, int(_DENSIFICATION_FRACTION * len(indices)))
            self._densify(indices[priorities.topk(split_count).indices])

    def state_dict(self) -> StateDict:
        fitting_state = {
            "now": _get_parameters(self.state.gaussians),
            "start": _get_parameters(self._anchors),
            "rows": [self.state.parent_indices, self.state.editable_mask, self._anchor_weights],
        }
        return {"fit": fitting_state}

    def load_state_dict(self, state: StateDict) -> None:
        fitting_state = state["fit"]
        check_keys(fitting_state, self.state_dict()["fit"])
        count = len(fitting_state["rows"][0])
        for tensor in fitting_state["rows"]:
            check_shape(tensor, (count,))
        template = self._anchors
        parent_indices, editable_mask, anchor_weights = (tensor.to(template.device) for tensor in fitting_state["rows"])
        self.state = EditState(_load_gaussians(fitting_state["now"], template, count), parent_indices, editable_mask)
        self._anchors = _load_gaussians(fitting_state["start"], template, count)
        self._anchor_weights = anchor_weights

    def _densify(self, indices: Tensor) -> None:
        """Split the Gaussians at `indices` along their longest axes. Each child is anchored weakly where it starts."""
        longest_axes = self.state.gaussians.log_scales[indices].argmax(1)
        self.state = split_gaussians(self.state, indices, longest_axes)
        gaussians = self.state.gaussians
        side_children = gaussians.take(torch.arange(len(self._anchors), len(gaussians), device=indices.device))
        self._anchors = self._anchors.concatenate(side_children)
        overwrite_rows(self._anchors, indices, gaussians.take(indices))
        child_weights = self._anchor_weights.new_ones(len(side_children))
        self._anchor_weights = torch.cat([self._anchor_weights * _ANCHOR_WEIGHT_GROWTH, child_weights])
        self._anchor_weights[indices] = 1
