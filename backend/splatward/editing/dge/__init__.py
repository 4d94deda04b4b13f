"""DGE (Chen, Laina and Vedaldi, 2024), written from a description: InstructPix2Pix edits all views together."""

from .method import DgePhase, unify_image_sizes
from .sampler import MultiViewSampler

__all__ = ["DgePhase", "MultiViewSampler", "unify_image_sizes"]
