"""Protect Gaussian-splat assets against AI editing, and edit your own. Importing this does not load torch."""

from splatward_core import Cancelled, SplatwardError, Status, __version__, read_splats, write_splats

from .api import (
    cameras,
    candidates,
    clean,
    convert,
    delete,
    deliver,
    edit,
    evaluate,
    info,
    preview,
    protect,
    recipients,
    recolour,
    render,
    select,
    trace,
)
from .batching import batch
from .execution.dispatch import Result, collect

__all__ = [
    "Cancelled",
    "Result",
    "SplatwardError",
    "Status",
    "__version__",
    "batch",
    "cameras",
    "candidates",
    "clean",
    "collect",
    "convert",
    "delete",
    "deliver",
    "edit",
    "evaluate",
    "info",
    "preview",
    "protect",
    "read_splats",
    "recipients",
    "recolour",
    "render",
    "select",
    "trace",
    "write_splats",
]
