"""The `reference` method: an edit field makes any image editor consistent between views, without fine-tuning it."""

from .alignment import align_gt_output
from .method import ReferenceEditingPhase, edit_with_reference

__all__ = ["ReferenceEditingPhase", "align_gt_output", "edit_with_reference"]
