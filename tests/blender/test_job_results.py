"""How a job's result is added to the scene, and which versions of an asset are drawn afterwards."""

import bpy
import pytest
from bpy_helpers import (
    activate,
    delete_first_points_in_edit_mode,
    import_columns,
    list_drawn_assets,
    select_first_points,
)

from helpers.scenes import create_ball_columns


def run_on_first_points(operator, asset):
    """Run `operator` with the first 100 points of `asset` selected, and return the active object afterwards."""
    activate(asset)
    select_first_points(asset, 100)
    operator()
    return bpy.context.active_object


def test_report_omits_time_estimates_by_code_and_not_by_text(ball, core, receive_result):
    notices = [core.Notice("An estimate.", core.NoticeCode.TIME_ESTIMATE), "The upload will take about a minute."]
    result = receive_result(ball, notices=notices)
    assert result.splatward.report == "The upload will take about a minute."
    assert result.splatward.warnings == "The upload will take about a minute."


@pytest.mark.parametrize("code", ["camera_rig", "low_coverage"])
def test_camera_notice_is_in_the_details_but_not_below_the_verdict(code, ball, core, receive_result):
    result = receive_result(ball, notices=[core.Notice("About the cameras.", core.NoticeCode(code))])
    assert result.splatward.report == "About the cameras."
    assert result.splatward.warnings == ""


def test_result_is_received_in_a_timer_that_has_no_screen(ball, addon, receive_result):
    columns = {name: values[100:] for name, values in create_ball_columns().items()}
    with bpy.context.temp_override(window=None):
        assert not hasattr(bpy.context, "visible_objects")
        result = receive_result(ball, columns)
    assert ball.hide_get()
    assert list_drawn_assets(addon) == [result]


@pytest.mark.parametrize("operator_name", ["delete_part", "delete_selected"])
@pytest.mark.parametrize("history", ["chain", "sibling", "intermediate removed"])
def test_no_other_version_is_drawn_where_gaussians_were_deleted(history, operator_name, ball, addon, receive_result):
    first = receive_result(ball)
    second = receive_result(ball if history == "sibling" else first)
    if history == "intermediate removed":
        bpy.data.objects.remove(first)
    result = run_on_first_points(getattr(bpy.ops.splatward, operator_name), second)
    assert list_drawn_assets(addon) == [result]


def test_delete_part_reports_the_versions_that_it_hides(ball, receive_result):
    result = run_on_first_points(bpy.ops.splatward.delete_part, receive_result(ball))
    assert "Hid ball, ball edited," in result.splatward.report


def test_version_that_was_moved_aside_stays_visible_after_delete(ball, addon, receive_result):
    edited = receive_result(ball)
    ball.location.x = 3
    result = run_on_first_points(bpy.ops.splatward.delete_part, edited)
    assert list_drawn_assets(addon) == [ball, result]


@pytest.mark.parametrize(("point_count", "deleted_count"), [(300, 1), (300, 100), (100_000, 95_000)])
def test_original_is_not_drawn_where_points_were_deleted_in_edit_mode(
    point_count, deleted_count, addon, receive_result, tmp_path
):
    columns = create_ball_columns(point_count, degree=0)
    result = receive_result(import_columns(tmp_path / "a.ply", columns), columns)
    delete_first_points_in_edit_mode(result, deleted_count)
    assert list_drawn_assets(addon) == []
    bpy.ops.object.mode_set(mode="OBJECT")
    assert list_drawn_assets(addon) == [result]


def test_original_is_drawn_again_when_a_trimmed_result_is_moved_aside(ball, addon, receive_result):
    result = receive_result(ball)
    delete_first_points_in_edit_mode(result, 100)
    bpy.ops.object.mode_set(mode="OBJECT")
    assert list_drawn_assets(addon) == [result]
    result.location.x = 3
    bpy.context.view_layer.update()
    assert list_drawn_assets(addon) == [ball, result]


def test_two_imports_of_one_file_are_both_drawn(ball, scene, addon):
    bpy.ops.splatward.import_splats(filepath=str(scene))
    assert list_drawn_assets(addon) == [ball, bpy.context.active_object]


@pytest.mark.parametrize("change", ["moved", "reordered"])
def test_result_with_the_same_count_but_other_geometry_is_drawn_alone(change, ball, addon, receive_result):
    """An edit may move Gaussians, or reorder them by splitting and pruning."""
    columns = create_ball_columns()
    if change == "moved":
        columns["x"][:20] *= 0.5
    else:
        columns = {name: values[::-1] for name, values in columns.items()}
    result = receive_result(ball, columns)
    assert list_drawn_assets(addon) == [result]


def test_recolour_does_not_hide_its_original(ball):
    run_on_first_points(bpy.ops.splatward.recolour_part, ball)
    assert not ball.hide_get()


def test_result_of_a_result_covers_both_ancestors_but_not_a_moved_duplicate(ball, addon, receive_result):
    bpy.ops.object.duplicate()
    duplicate = bpy.context.active_object
    ball.location.x = 9
    second = receive_result(receive_result(duplicate))
    assert list_drawn_assets(addon) == [ball, second]


def test_duplicate_is_the_original_of_its_own_result(ball, addon, receive_result):
    bpy.ops.object.duplicate()
    duplicate = bpy.context.active_object
    assert addon.data.asset.find_original(bpy.context, receive_result(duplicate)) == duplicate
