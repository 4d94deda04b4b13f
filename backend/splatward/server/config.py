"""The server's configuration. It is saved, because a server that Blender starts is given no flags."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from splatward_core import get_home_directory
from splatward_core.files import write_private_json
from splatward_core.formats.comfyui_workflow import Workflow

RECORD_VERSION = 1
_SAVED_FIELDS = ("port", "store_gb", "keep_days")

logger = logging.getLogger(__name__)


def _get_config_path() -> Path:
    return get_home_directory() / "terms.json"


def _read_saved_fields() -> dict[str, Any]:
    path = _get_config_path()
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError):
        record = None
    if isinstance(record, dict) and all(isinstance(record.get(name), int | float) for name in _SAVED_FIELDS):
        return {name: record[name] for name in _SAVED_FIELDS}
    logger.warning("%s is unreadable or damaged, so the defaults apply.", path)
    return {}


@dataclass(frozen=True)
class ServerConfig:
    """The port, the limits and the models that a server offers. The field names are stored."""

    port: int = 0  # the port that paired clients expect; 0 for any
    store_gb: float = 100.0  # quota for each client
    keep_days: float = 7.0  # retention after the last use
    models: Sequence[str] = ()  # models that paired clients may name, besides the defaults
    comfyui_urls: Sequence[str] = ()  # the normalized URLs that paired clients may name
    workflows: Sequence[Workflow] = ()  # the workflows that paired clients may run there, besides the examples

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Load the saved config, and apply each override that is not None."""
        values = _read_saved_fields()
        values.update((name, value) for name, value in overrides.items() if value is not None)
        return cls(**values)

    def save(self) -> None:
        """Save every field except those that offer models and ComfyUI."""
        record = {name: getattr(self, name) for name in _SAVED_FIELDS}
        write_private_json(_get_config_path(), {"version": RECORD_VERSION, **record})
