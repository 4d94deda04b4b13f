"""Rewrites a message of the core or the backend so that it names Blender's controls, not keywords, flags or commands.

Messages refer to a setting as `name`, `name` (--flag), name=value or "The setting name". Those forms get the label of
the setting's property. A remedy that is a button in Blender is in `PHRASES`.
"""

import functools
import re
from typing import NamedTuple

import bpy

from .. import core

PHRASES = {
    core.TRACEBACK_HINT: "For the traceback, set Log Level to Debug in the add-on's preferences.",
    "turn on `again` (--again)": "press Protect Again Anyway, under Protect > Advanced",
    "To send it as it is, turn on `anyway` (--anyway).": "To write it as it is, use Export.",
    "Give the one that you like to `edit` as its --gt-image, with the number in its name as --gt-view.": (
        "Press Use below the one that you like."
    ),
    "make a draft (--draft)": "press Quick Draft",
    "The setting `encoder` adds them": "Add them under Protect > Editors",
    "set `up` to -y": "import it again with Up set to -Y",
    "give a file in API format (--workflow)": "set Workflow to a file in API format",
    "give its number (--gt-view)": "press Load on its GT view",
    "needs the number of its view (--gt-view)": "needs a view: press Set GT View, then Load",
    "give --gt-view": "press Load on its GT view",
    "as --cameras": "to Import Cameras",
    "`splatward doctor` has the remedy": "Press Repair in the add-on's preferences",
    "start one with `splatward serve`, and check": "start it on that machine, and check",
    "start one with `splatward serve`.": "press Look for Results to start one.",
    "pair with `splatward pair CODE`": "choose Run On > Pair with Another Machine",
    "`splatward pair` lists the names": "the Run On menu lists the names",
    "give it to `splatward pair`, which prints the name to use here": "give it to Run On > Pair with Another Machine",
    "`splatward jobs` lists the ids": "Earlier Results lists those that it has",
    "`splatward forget`": "Earlier Results > Delete All from Backend",
}

_PHRASE_PATTERN = re.compile("|".join(map(re.escape, sorted(PHRASES, key=len, reverse=True))))
_NAME = r"[a-z][a-z_]*"
_FLAG = r"(?: \(--[a-z-]+[^()]*\))?"  # The same setting in the terminal, which a message may add.
_VALUE = r"\w[\w-]*(?![\w/-]|\.\w)"
# The boundaries leave a name alone if it is part of a user's file name or URL.
_REFERENCE_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"[Tt]he setting `?(?P<name>{_NAME})\b`?",
        rf"`(?P<name>{_NAME})`{_FLAG}(?P<link> to )(?P<value>{_VALUE})",
        rf"`(?P<name>{_NAME})`{_FLAG}",
        rf"(?<![^\s(])(?P<name>{_NAME})(?P<link>=)(?P<value>{_VALUE}){_FLAG}",
    )
)
_SHOWN_OPERATORS = ("import_splats", "export_delivery")  # Their file browsers show their properties.


class _Control(NamedTuple):
    label: str
    item_labels: dict[str, str]  # by identifier, of every menu with this name


@functools.cache
def _get_controls() -> dict[str, _Control]:
    """Return the control of each setting that has one, by the setting's name."""
    groups = bpy.types.Scene.bl_rna.properties["splatward"].fixed_type.properties
    structs = [group.fixed_type for group in groups if group.is_runtime and group.type == "POINTER"]
    structs += [getattr(bpy.ops.splatward, name).get_rna_type() for name in _SHOWN_OPERATORS]
    controls: dict[str, _Control] = {}
    for rna_property in (rna_property for struct in structs for rna_property in struct.properties):
        if rna_property.is_runtime and not rna_property.is_hidden:
            name = rna_property.identifier.removesuffix("_menu")  # A text setting may be chosen from a menu.
            control = controls.setdefault(name, _Control(rna_property.name, {}))
            control.item_labels.update((item.identifier, item.name) for item in getattr(rna_property, "enum_items", ()))
    return controls


def _format_reference(match: re.Match[str]) -> str:
    control = _get_controls().get(match["name"])
    if control is None:
        return match[0]
    value = match.groupdict().get("value")
    if value is None:
        return control.label
    value_label = control.item_labels.get(value, value)
    return f'{control.label} "{value_label}"' if match["link"] == "=" else f"{control.label} to {value_label}"


@functools.lru_cache(maxsize=256)  # The panels call this at every redraw.
def format_for_ui(message: str) -> str:
    """Return `message` with the label of a control instead of each keyword, flag and command that has one."""
    message = _PHRASE_PATTERN.sub(lambda match: PHRASES[match[0]], message)
    for pattern in _REFERENCE_PATTERNS:
        message = pattern.sub(_format_reference, message)
    return message
