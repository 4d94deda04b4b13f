"""Messages in Blender name its controls, and not keywords, flags or commands."""

import ast
import re

import bpy
import pytest
from bpy_helpers import list_label_texts

from helpers.scenes import ROOT

SOURCE_DIRECTORIES = ("shared/splatward_core", "backend/splatward", "blender_addon")
# Only the terminal or Python shows what these say.
TERMINAL_PATHS = (
    "backend/splatward/api.py",
    "backend/splatward/batching",
    "backend/splatward/cli",
    "backend/splatward/execution/cleaning.py",
    "backend/splatward/execution/dispatch.py",
    "backend/splatward/server/client_registry.py",
    "backend/splatward/server/main.py",
    "blender_addon/runtime/messages.py",
)
REFERENCE = re.compile(r"(?<![\w-])--[a-z][a-z-]+|`splatward [^`]+`|`\w+`|(?<![^\s(])[a-z_]+=|[Tt]he setting [a-z_]+")
# These have no control. Any other reference needs a property, or an entry in `messages.PHRASES`.
REFERENCES_WITHOUT_CONTROL = {
    # Whoever runs a backend in a terminal uses these.
    *("--comfyui-url", "--host", "--invite", "--model", "--stop", "--store-gb", "--workflow"),
    *("`splatward serve`", "`splatward serve --host 0.0.0.0`", "`splatward serve --stop`"),
    # Only a script passes these.
    *("click=", "filepath=", "force=", "gt_view=", "index=", "job=", "version=", "`click`", "`rectangle`", "`words`"),
    # These describe a file or an internal state, and not a setting.
    *("indices=", "offset=", "order=", "`local`", "`render`", "`select`", "`splatward`"),
}
OWNER_PHRASE = "started with"  # It precedes a flag that is meant for the backend's owner.
SHARED_FLAGS = ("--comfyui-url", "--workflow")  # Both a job and a backend take these.
PLACEHOLDER = "1"


def iterate_messages(node):
    """Yield the string literals below `node` that may reach a user, with a placeholder for each formatted value."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    # Declarations of settings hold their help, which `test_tooltips_name_no_flag` covers.
    if is_docstring or callee.startswith(("logger.", "re.", "declare_", "ValueError")):
        return
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else PLACEHOLDER for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from iterate_messages(child)


@pytest.fixture(scope="module")
def source_messages():
    """Return the path and the text of each sentence in the code that Blender can reach."""
    paths = [path.relative_to(ROOT) for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*.py")]
    return [
        (path.as_posix(), text)
        for path in paths
        if not path.as_posix().startswith(TERMINAL_PATHS)
        for text in iterate_messages(ast.parse((ROOT / path).read_text("utf-8")))
        if len(text.split()) > 3 and not re.search(r"</?\w+[ >]|\r\n|import \w+[;,]", text)  # not HTML, HTTP or Python
    ]


@pytest.fixture
def format_for_ui(addon):
    return addon.runtime.messages.format_for_ui


def test_no_message_names_a_flag_a_command_or_a_keyword_that_has_a_control(source_messages, format_for_ui):
    assert len(source_messages) > 500
    violations = []
    for path, text in source_messages:
        shown_text = format_for_ui(text)
        for reference in REFERENCE.findall(shown_text):
            is_job_flag = reference in SHARED_FLAGS and OWNER_PHRASE not in shown_text
            if is_job_flag or reference not in REFERENCES_WITHOUT_CONTROL:
                violations.append(f"{path}: {reference} in {shown_text}")
    assert not violations, "\n".join(violations)


def test_each_phrase_is_in_a_message(addon, source_messages):
    sources = "\n".join(text for _, text in source_messages)
    assert [phrase for phrase in addon.runtime.messages.PHRASES if phrase not in sources] == []


def test_tooltips_name_no_flag(core):
    help_texts = [spec.help for job in core.JOB_SPECS.values() for spec in job.settings_class.list_specs()]
    assert [text for text in help_texts if re.search(r"(?<![\w-])--[a-z]|`splatward ", text)] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("If it is a room, set `rig` to room.", "If it is a room, set Rig to Room."),
        ("method=dge follows only the prompt.", 'Method "DGE" follows only the prompt.'),
        ("It needs editor=comfyui (--editor comfyui).", 'It needs Editor "ComfyUI".'),
        ("The setting comfyui_url must be a URL.", "ComfyUI URL must be a URL."),
        ("Set `colour` (--colour R,G,B).", "Set Colour."),
    ],
)
def test_setting_gets_the_label_of_its_control(message, expected, format_for_ui):
    assert format_for_ui(message) == expected


@pytest.mark.parametrize("name", ["scan--draft.ply", "method=dge.ply", "a/rig=room", "rig=room/a.ply", "my_seed=b"])
def test_file_name_is_not_rewritten(name, format_for_ui):
    assert format_for_ui(f"{name} does not exist.") == f"{name} does not exist."


def test_button_gets_the_label_and_a_script_the_keyword(ball, addon, monkeypatch):
    with pytest.raises(RuntimeError, match="method=dge changes"):
        bpy.ops.splatward.edit_asset(prompt="a", method="dge", editor="flux-kontext")
    monkeypatch.setattr(addon.operators.base.Operator, "is_blocking", False)
    with pytest.raises(RuntimeError, match='Method "DGE" changes'):
        bpy.ops.splatward.edit_asset(prompt="a", method="dge", editor="flux-kontext")


def test_panel_rewrites_the_error_of_a_job_but_not_the_prompt(ball, runtime_state, draw_ui):
    runtime_state.error_message = "Change `seed`."
    bpy.context.scene.splatward.edit.prompt = "Change `seed`."
    assert "Change Seed." in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_main))
    assert "Prompt: Change `seed`." in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_edit))
