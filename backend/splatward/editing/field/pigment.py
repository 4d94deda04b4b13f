"""A texture as a pigment's coverage plus a remainder, so that it keeps its color on a lighter or darker surface."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

CHANNEL_COUNT = 4  # the coverage, and the remainder's RGB
_PRIOR_WEIGHT = 0.01
_PRIOR_EXPONENT = 4  # The prior is the color of the strongest marks.
_MIN_CONTRAST = 0.08  # between the pigment and the surface, below which the coverage can't be measured
_COVERAGE_SCALE = 0.5  # gives the coverage about the same range as a change of color
_MIN_WEIGHT = 1e-12


@dataclass(frozen=True, eq=False)
class Pigment:
    """The color toward which a texture moves the surface: green for a patina, or black for shading."""

    color: Tensor  # [3]

    @classmethod
    def from_changes(cls, colors: Tensor, changes: Tensor) -> Self:
        """Find the point nearest to all lines that start at `colors` [M, 3] and run along `changes` [M, 3]."""
        energies = changes.square().sum(1, keepdim=True) + _MIN_WEIGHT
        prior_weights = (energies / energies.max()) ** (_PRIOR_EXPONENT / 2)
        prior = (prior_weights * (colors + changes)).sum(0) / prior_weights.sum()
        total = energies.sum()
        matrix = (1 + _PRIOR_WEIGHT) * torch.eye(3) - changes.T @ changes / total
        projections = energies * colors - changes * (changes * colors).sum(1, keepdim=True)
        return cls(torch.linalg.solve(matrix, projections.sum(0) / total + _PRIOR_WEIGHT * prior).clamp(0, 1))

    def encode(self, colors: Tensor, changes: Tensor) -> Tensor:
        """Return the texture [..., 4] that makes `changes` [..., 3] to `colors` [..., 3]."""
        directions = self.color - colors
        squared_lengths = directions.square().sum(-1, keepdim=True).clamp_min(_MIN_CONTRAST**2)
        coverage = ((changes * directions).sum(-1, keepdim=True) / squared_lengths).clamp(-1, 1)
        return torch.cat([_COVERAGE_SCALE * coverage, changes - coverage * directions], dim=-1)

    def decode(self, colors: Tensor, texture: Tensor) -> Tensor:
        """Return the changes [..., 3] that `texture` [..., 4] makes to `colors` [..., 3]."""
        coverage = (texture[..., :1] / _COVERAGE_SCALE).clamp(-1, 1)
        return coverage * (self.color - colors) + texture[..., 1:]
