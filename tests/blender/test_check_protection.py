"""Check Protection, and its report."""

import json

import bpy
import pytest
from bpy_helpers import import_columns, save_uncompressed


@pytest.fixture(scope="module")
def check_directory(addon, tmp_path_factory):
    """Protect a ball against a target, move the result, and check it. Return the directory of the .blend and report."""
    directory = tmp_path_factory.mktemp("check")
    bpy.ops.wm.read_homefile(use_empty=True)
    import_columns(directory / "ball.ply").name = "a/../<ball>"
    settings = bpy.context.scene.splatward.protect
    settings.objective = "targeted"
    settings.method = "fit2d"
    settings.target = bpy.data.images.new("logo", 16, 16)
    bpy.ops.splatward.protect_asset(resolution=32, steps=4, draft=True)
    bpy.context.active_object.location.x += 3
    bpy.ops.splatward.check_protection(resolution=64, directory=str(directory / "report"))
    bpy.ops.splatward.save_shareable_report(filepath=str(directory / "for buyers.html"))
    save_uncompressed(directory / "checked.blend")
    return directory


@pytest.fixture
def report(check_directory):
    return json.loads((check_directory / "report/report.json").read_bytes())


@pytest.mark.network
def test_moved_result_is_compared_with_its_original(report):
    assert report["marker"] == "draft"
    assert 25 < report["visibility"]["held_out"]["asset_psnr"] < 70
    assert "ball" in report["original"]
    assert "draft" in report["changed"]


@pytest.mark.network
def test_panel_shows_the_grade_of_the_report(check_directory, report, addon):
    bpy.ops.wm.open_mainfile(filepath=str(check_directory / "checked.blend"))
    assert f"(grade: {report['grade']})" in addon.ui.versions_panel.describe_protection(bpy.context.active_object).text


@pytest.mark.network
def test_save_shareable_report_copies_the_shareable_form(check_directory):
    expected_content = (check_directory / "report/report-to-share.html").read_bytes()
    assert (check_directory / "for buyers.html").read_bytes() == expected_content


@pytest.mark.network
def test_report_can_be_fetched_again(check_directory, report, runtime_state):
    bpy.ops.splatward.fetch_result()
    assert runtime_state.report.headline[0] == f"Verdict: {report['verdict']}."
    expected_content = (check_directory / "report/report.json").read_bytes()
    assert (runtime_state.report.directory / "report.json").read_bytes() == expected_content


@pytest.mark.network
def test_blend_does_not_hold_the_directory_of_the_report(check_directory):
    assert bytes(check_directory / "report") not in (check_directory / "checked.blend").read_bytes()


def test_asset_without_an_original_is_reported(ball):
    with pytest.raises(RuntimeError, match="no original to compare ball with"):
        bpy.ops.splatward.check_protection()
