"""The add-on's id, directories and preferences. They depend on the repository that it was installed into."""

from pathlib import Path

import bpy
from bpy.types import AddonPreferences

ADDON_ID = __name__.removesuffix(".runtime.addon_info")  # such as bl_ext.user_default.splatward
ADDON_DIRECTORY = Path(__file__).parents[1]


def get_preferences() -> AddonPreferences:
    """Return the add-on's preferences."""
    return bpy.context.preferences.addons[ADDON_ID].preferences


def get_user_directory(subdirectory: str = "", *, create: bool = False) -> Path:
    """Return the extension's writable directory, which survives an update, or a `subdirectory` of it."""
    return Path(bpy.utils.extension_path_user(ADDON_ID, path=subdirectory, create=create))
