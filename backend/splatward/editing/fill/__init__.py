"""Filling of the holes that a deletion leaves, with Gaussians that are copied from the surrounding surface."""

from .pipeline import MAX_RIM_COUNT, FillResult, fill_holes

__all__ = ["MAX_RIM_COUNT", "FillResult", "fill_holes"]
