"""Camera files: the Inria trainer's cameras.json, NeRF's transforms.json, and COLMAP models."""

from .reading import read_cameras

__all__ = ["read_cameras"]
