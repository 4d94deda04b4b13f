"""Export for Delivery, and what the panel says about a protection."""

from importlib import import_module
from unittest.mock import MagicMock

import bpy
import numpy as np
import pytest
from bpy_helpers import activate, import_asset

from helpers.scenes import EFFECTIVE_PROTECTION_SETTINGS


@pytest.fixture
def import_marked(core, scene, tmp_path):
    """Return a function that imports the ball with a protection marker."""

    def import_file(state, grade, file_name="protected.ply"):
        marker_module = import_module(core.Marker.__module__)
        splats = marker_module.with_marker(core.read_splats(scene), core.Marker(state, grade))
        core.write_splats(splats, tmp_path / file_name)
        return import_asset(tmp_path / file_name)

    return import_file


@pytest.mark.parametrize(
    ("state", "grade", "file_name", "expected_label"),
    [
        ("protected", "strong", "a.ply", ("Protected (grade: strong)", "LOCKED")),
        ("protected", None, "a.ply", ("Protected (grade: unknown)", "LOCKED")),
        ("failed", "unprotected", "a.sog", ("Protection failed (grade: unprotected)", "ERROR")),
        ("protected", "weak", "a.spz", ("Protected (grade: weak)", "LOCKED")),
    ],
)
def test_panel_shows_the_grade(state, grade, file_name, expected_label, import_marked, addon, isolated_home):
    assert addon.ui.versions_panel.describe_protection(import_marked(state, grade, file_name)) == expected_label


def test_failed_protection_is_not_delivered(import_marked, tmp_path):
    import_marked("failed", "unprotected")
    with pytest.raises(RuntimeError, match="measured as unprotected"):
        bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "sold.ply"))


def test_disabled_button_says_that_the_asset_is_a_draft(import_marked):
    import_marked("draft", "weak")
    operator_class = MagicMock()
    bpy.types.SPLATWARD_OT_export_delivery.poll.__func__(operator_class, bpy.context)
    get_message, *arguments = operator_class.poll_message_set.call_args.args
    assert "has only a draft protection" in get_message(*arguments)


def test_unprotected_scan_is_not_overwritten(import_marked, scene):
    import_marked("protected", "strong")
    expected_content = scene.read_bytes()
    with pytest.raises(RuntimeError, match="would be lost"):
        bpy.ops.splatward.export_delivery(filepath=str(scene))
    assert scene.read_bytes() == expected_content


def test_delivered_spz_is_recognized_on_import(import_marked, addon, tmp_path):
    import_marked("protected", "moderate")
    bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "sold.spz"))
    label = addon.ui.versions_panel.describe_protection(import_asset(tmp_path / "sold.spz"))
    assert label.text == "Protected (grade: moderate)"


def test_delivering_the_original_suggests_its_result(ball, import_marked, tmp_path):
    import_marked("protected", "strong").splatward.made_from = ball.splatward.identity
    activate(ball)
    with pytest.raises(RuntimeError, match=r"did you mean protected\?"):
        bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "sold.ply"))
    assert not (tmp_path / "sold.ply").exists()


@pytest.mark.network
def test_moved_result_is_delivered_with_its_credit(ball, core, runtime_state, tmp_path):
    bpy.ops.splatward.protect_asset(**EFFECTIVE_PROTECTION_SETTINGS)
    bpy.context.active_object.location.x = 3
    bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "sold.ply"), credit="Ann")
    delivered = core.read_splats(tmp_path / "sold.ply")
    assert core.get_protection_state(delivered) == "protected"
    assert "nx" not in delivered.column_names
    assert "Credit: Ann" in delivered.comments
    assert np.median(delivered.positions[:, 0]) == pytest.approx(3, abs=0.2)
    assert "keeps all" in runtime_state.info_message
