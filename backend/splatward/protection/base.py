"""The inputs and the output that all protection methods share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from splatward_core.settings.protection_presets import STRENGTH_PRESETS, VisibilityLimits

from ..engine.phase import Phase, StateDict, run_phases
from ..models.vgg import Vgg
from ..ops.knn import KnnSmoother
from ..rendering import Gaussians
from .camera_sampler import CameraSampler
from .objectives import Objective, RoundRobinObjective

_MAX_SMOOTHED_GAUSSIAN_COUNT = 1_000_000


@dataclass(frozen=True)
class ProtectionContext:
    """The asset to protect, the adversarial objective and the limits of the optimization."""

    gaussians: Gaussians
    camera_sampler: CameraSampler
    objective: Objective
    budget: float  # the L∞ bound ε on the perturbation, for colors in [0, 1]
    step_count: int  # the number of encoder gradients
    # numpy's generator takes a 128-bit seed. Torch's takes 32 bits on a CPU, few enough for a brute-force search.
    rng: np.random.Generator
    device: torch.device  # the encoder's device
    # The paper's methods are limited by the budget alone, and ignore these two.
    limits: VisibilityLimits = STRENGTH_PRESETS["balanced"].limits
    vgg: Vgg | None = None  # None leaves LPIPS unlimited
    is_v1: bool = False  # whether the run continues a checkpoint of `BakedV1Method`

    @cached_property
    def smoother(self) -> KnnSmoother | None:
        """The mean over each Gaussian's neighbors, or None for an asset that is too dense for it to matter."""
        if len(self.gaussians) > _MAX_SMOOTHED_GAUSSIAN_COUNT:
            return None
        return KnnSmoother(self.gaussians.means, self.device)

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Return a CPU tensor of `shape`, drawn uniformly from [low, high)."""
        return low + (high - low) * torch.from_numpy(self.rng.random(shape, np.float32))

    def state_dict(self) -> StateDict:
        state: StateDict = {
            "random": self.rng.bit_generator.state,
            "round": self.camera_sampler.remaining_camera_indices,
        }
        if isinstance(self.objective, RoundRobinObjective):
            state["turns"] = self.objective.order
        return state

    def load_state_dict(self, state: StateDict) -> None:
        self.rng.bit_generator.state = state["random"]
        self.camera_sampler.set_remaining_camera_indices(state["round"])
        if isinstance(self.objective, RoundRobinObjective):
            self.objective.set_order(state["turns"])


@dataclass(frozen=True)
class Perturbation:
    """The change that a method makes to an asset."""

    color_offsets: Tensor | None = None  # [N, 3] added to the base colors
    added_gaussians: Gaussians | None = None

    def apply_to(self, gaussians: Gaussians) -> Gaussians:
        """Return the perturbed copy of `gaussians`."""
        if self.color_offsets is not None:
            gaussians = gaussians.with_color_offsets(self.color_offsets)
        if self.added_gaussians is not None:
            gaussians = gaussians.concatenate(self.added_gaussians)
        return gaussians


class ProtectionMethod(ABC):
    """One optimization of a perturbation. Run its `phases`, and then call `finalize`.

    The phases count one iteration for each encoder gradient, `context.step_count` in total.
    """

    perturbation: Perturbation  # shares storage with the trained tensors, so it is current after every iteration

    @property
    @abstractmethod
    def phases(self) -> list[Phase]:
        """The phases to run, in order."""

    def finalize(self) -> Perturbation:
        """Return the finished perturbation."""
        return self.perturbation

    def run(self) -> Perturbation:
        """Run every phase without progress reports or checkpoints, and return the finished perturbation."""
        run_phases(self.phases)
        return self.finalize()
