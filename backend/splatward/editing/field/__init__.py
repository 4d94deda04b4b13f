"""The edit field: a function from a Gaussian's color and position to its new color, fitted to edited views."""

from .edit_field import EditField, fit_edit_field
from .observation import Observation, TrainingView, compute_support, observe_view

__all__ = ["EditField", "Observation", "TrainingView", "compute_support", "fit_edit_field", "observe_view"]
