"""Splatward for Blender.

The layers are ui, operators, viewport, client, properties, data, runtime and core. Each imports only those after it.
"""

from . import data, operators, properties, runtime, ui, viewport
from .runtime.log_level import apply_log_level

_REGISTRATION_ORDER = (runtime, data, properties, viewport, operators, ui)


def register() -> None:
    for module in _REGISTRATION_ORDER:
        module.register()
    apply_log_level()  # this reads a preference, so it follows the registration of `ui`


def unregister() -> None:
    for module in reversed(_REGISTRATION_ORDER):
        module.unregister()
