"""The panels, the tooltips, the preferences and the registration of the add-on."""

import logging
import os

import bpy
import pytest
from bpy_helpers import import_asset, list_label_texts, select_first_points

# Blender's file browser owns these properties.
BUILT_IN_PROPERTY_NAMES = {"rna_type", "name", "filter_glob", "filepath", "check_existing"}
MIN_TOOLTIP_WORD_COUNT = 4


def list_operator_types():
    return [getattr(bpy.ops.splatward, name).get_rna_type() for name in dir(bpy.ops.splatward)]


def iterate_properties(struct):
    """Yield the RNA properties of `struct`, and those of the add-on's property groups that it holds."""
    for rna_property in struct.properties:
        if rna_property.identifier not in BUILT_IN_PROPERTY_NAMES:
            yield rna_property
            child = getattr(rna_property, "fixed_type", None)
            if child and child.identifier.startswith("Splatward"):
                yield from iterate_properties(child)


def test_every_operator_and_property_has_a_tooltip(preferences):
    structs = [bpy.types.Scene.bl_rna.properties["splatward"].fixed_type, preferences.bl_rna]
    structs += [bpy.types.Object.bl_rna.properties["splatward"].fixed_type, *list_operator_types()]
    properties = [item for struct in structs for item in iterate_properties(struct) if item.identifier != "bl_idname"]
    described = [*list_operator_types(), *properties]
    assert len(described) > 100
    assert [item.identifier for item in described if len(item.description.split()) < MIN_TOOLTIP_WORD_COUNT] == []


def test_panels_refer_only_to_operators_and_properties_that_exist(ball, addon, draw_ui):
    select_first_points(ball, 10)
    bpy.ops.splatward.add_view()
    bpy.ops.splatward.add_crop_box()
    ball.splatward.gt_image = bpy.data.images.new("GT", 8, 8)
    ball.splatward.candidates.add().image = ball.splatward.gt_image
    ui_classes = [cls for cls in addon.ui.CLASSES if issubclass(cls, bpy.types.Panel | bpy.types.Menu)]
    calls = [call for ui_class in ui_classes for call in draw_ui(ui_class).mock_calls]

    operator_ids = {arguments[0] for name, arguments, _ in calls if name.endswith("operator")}
    assert len(operator_ids) > 25
    assert operator_ids - {f"splatward.{name}" for name in dir(bpy.ops.splatward)} == set()
    for owner, property_name in (arguments for name, arguments, _ in calls if name.endswith("prop")):
        assert property_name in owner.bl_rna.properties


@pytest.mark.parametrize(
    ("is_draft", "grade", "has_padlock"),
    [(False, "weak", True), (False, "not covered", False), (False, "unprotected", False), (True, "not covered", False)],
)
def test_only_a_successful_protection_has_a_padlock(
    is_draft, grade, has_padlock, addon, core, scene, tmp_path, draw_ui
):
    markers = addon.splatward_core.scene.protection_marker
    splats = markers.with_marker(core.read_splats(scene), markers.create_marker(draft=is_draft, grade=grade))
    core.write_splats(splats, tmp_path / "marked.ply")
    label = addon.ui.versions_panel.describe_protection(import_asset(tmp_path / "marked.ply"))
    assert f"(grade: {grade})" in label.text
    assert (label.icon == "LOCKED") == has_padlock
    remedy = " ".join(list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_protect)))
    assert ("cameras that see all of it" in remedy) == (grade == "not covered")
    if grade == "not covered":
        with pytest.raises(RuntimeError, match="is not covered"):
            bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "delivery.ply"))


def test_button_of_an_earlier_delete_job_says_that_it_fetches(addon, runtime_state, draw_ui, monkeypatch):
    job = {"job": "0", "kind": "delete", "label": "koala", "state": "done", "submitted": 0}
    monkeypatch.setattr(runtime_state, "connection_state", addon.runtime.state.ConnectionState.CONNECTED)
    monkeypatch.setattr(runtime_state, "backend_jobs", [job])
    button = draw_ui(bpy.types.SPLATWARD_PT_results).operator.call_args_list[0]
    assert button.kwargs["text"].startswith("Fetch koala (")


def test_backend_error_that_reads_like_a_state_is_not_taken_for_it(addon, runtime_state, draw_ui, monkeypatch):
    monkeypatch.setattr(runtime_state, "connection_state", addon.runtime.state.ConnectionState.FAILED)
    monkeypatch.setattr(runtime_state, "connection_error", "Running")
    assert "Backend: Running" in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_main))
    assert draw_ui(bpy.types.SPLATWARD_PT_results).operator.call_args.args == ("splatward.start_backend",)


@pytest.mark.parametrize(("is_on_path", "expected_state"), [(True, "STOPPED"), (False, "NOT_INSTALLED")])
def test_poll_tells_a_stopped_backend_from_a_missing_one(
    is_on_path, expected_state, addon, core, runtime_state, isolated_home, monkeypatch, tmp_path
):
    if not is_on_path:
        monkeypatch.setenv("PATH", str(tmp_path))
    core.run_blocking(addon.client.connection.refresh_backend_status())
    assert runtime_state.connection_state.name == expected_state


@pytest.mark.parametrize(("log_level", "has_traceback"), [("DEFAULT", False), ("DEBUG", True)])
def test_debug_log_level_prints_the_traceback_of_an_error(log_level, has_traceback, preferences, tmp_path, capsys):
    preferences.log_level = log_level
    with pytest.raises(RuntimeError, match="does not exist"):
        bpy.ops.splatward.import_splats(filepath=str(tmp_path / "missing.ply"))
    assert ("Traceback" in capsys.readouterr().err) == has_traceback


def test_log_level_changes_neither_the_root_logger_nor_the_environment(preferences):
    expected = (logging.getLogger().level, dict(os.environ))
    preferences.log_level = "DEBUG"
    assert (logging.getLogger().level, dict(os.environ)) == expected


def test_log_level_reaches_a_backend_that_the_addon_starts(addon, core, preferences, isolated_home):
    preferences.log_level = "DEBUG"
    with core.run_blocking(addon.client.connection.connect()) as client:
        with pytest.raises(core.SplatwardError):  # the server logs a refused request at DEBUG
            core.run_blocking(client.get_status("0" * 32))
        core.run_blocking(client.stop_server())
    assert " DEBUG splatward" in core.local_server.get_log_path().read_text()


def test_addon_can_be_unregistered_and_registered_again(addon):
    expected_handler_count = len(bpy.app.handlers.load_pre)
    addon.unregister()
    try:
        assert not hasattr(bpy.types.Object, "splatward")
        assert dir(bpy.ops.splatward) == []
    finally:
        addon.register()
    assert len(bpy.app.handlers.load_pre) == expected_handler_count
