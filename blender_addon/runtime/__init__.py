"""The add-on's identity, its state outside the .blend file, and the scheduler of its background tasks."""

from .scheduler import register, unregister

__all__ = ["register", "unregister"]
