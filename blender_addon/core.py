"""Re-exports splatward_core, which the extension's zip holds as a subpackage."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from splatward_core import *  # noqa: F403
    from splatward_core import logging_config as logging_config
    from splatward_core.errors import TRACEBACK_HINT as TRACEBACK_HINT
    from splatward_core.formats import backups as backups
    from splatward_core.formats import comfyui_workflow as comfyui_workflow
    from splatward_core.formats import images as images
    from splatward_core.scene.camera_rig import CameraRig as CameraRig
    from splatward_core.settings import editor_costs as editor_costs
    from splatward_core.settings import editors as editors
    from splatward_core.settings import registry as registry
    from splatward_core.settings.common import EditorChoiceSettings as EditorChoiceSettings
    from splatward_core.settings.common import SceneSettings as SceneSettings
    from splatward_core.settings.editor_costs import Hardware as Hardware
    from splatward_core.settings.evaluate import EDITOR_DISPLAY_NAMES as EDITOR_DISPLAY_NAMES
else:
    from .splatward_core import *  # noqa: F403
    from .splatward_core import logging_config as logging_config
    from .splatward_core.errors import TRACEBACK_HINT as TRACEBACK_HINT
    from .splatward_core.formats import backups as backups
    from .splatward_core.formats import comfyui_workflow as comfyui_workflow
    from .splatward_core.formats import images as images
    from .splatward_core.scene.camera_rig import CameraRig as CameraRig
    from .splatward_core.settings import editor_costs as editor_costs
    from .splatward_core.settings import editors as editors
    from .splatward_core.settings import registry as registry
    from .splatward_core.settings.common import EditorChoiceSettings as EditorChoiceSettings
    from .splatward_core.settings.common import SceneSettings as SceneSettings
    from .splatward_core.settings.editor_costs import Hardware as Hardware
    from .splatward_core.settings.evaluate import EDITOR_DISPLAY_NAMES as EDITOR_DISPLAY_NAMES
