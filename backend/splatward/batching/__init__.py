"""Batch protection: every asset under a source directory is protected and delivered to an output directory."""

from .runner import batch

__all__ = ["batch"]
