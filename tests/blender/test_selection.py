"""A click's outline shows first, and its refinement never overwrites a newer click or the artist's own change."""

from types import SimpleNamespace

import bpy
import numpy as np
import pytest
from bpy_helpers import select_first_points

POINT_INDICES = np.arange(300)


def create_mask(*ranges):
    return np.isin(POINT_INDICES, [index for item in ranges for index in item])


def get_selection(asset):
    return np.array([vertex.select for vertex in asset.data.vertices])


@pytest.fixture
def backend(addon, core, ball, monkeypatch, tmp_path):
    """Replace the select job. A click at x outlines 10 points from index x, and is refined to 20.

    A job finishes once `backend.finish_job` is called. A click at x = 0 fails.
    """
    backend = SimpleNamespace(settings=None, is_released=False, cancelled_count=0)

    def run_side_job(request, values, task, handle_result):
        backend.settings = settings = request.settings
        try:
            while not backend.is_released:
                task.update_status(core.Status("running"))
                yield 0.001
        except core.Cancelled:
            backend.cancelled_count += 1
            raise
        finally:
            backend.settings = None
        backend.is_released = False
        if any(x == 0 for x, _ in settings.clicks):
            raise core.SplatwardError("The click is on the empty background.")
        added, subtracted = (
            create_mask(*(range(int(x), int(x) + (20 if settings.track else 10)) for x, _ in clicks))
            for clicks in (settings.clicks, settings.subtract_clicks)
        )
        core.write_mask(values.get("mask", added) & ~subtracted, tmp_path / core.MASK_FILE_NAME)
        handle_result(tmp_path, core.Status("done"))

    monkeypatch.setattr(addon.client.job_runner, "run_side_job", run_side_job)
    return backend


@pytest.fixture
def finish_job(backend, run_timers):
    """Return a function that lets the next job finish, and returns its settings."""

    def finish():
        run_timers(until=lambda: backend.settings)
        settings = backend.settings
        backend.is_released = True
        run_timers(until=lambda: not backend.is_released)
        return settings

    return finish


@pytest.fixture
def click(addon, core, backend):
    """Return a function that clicks at `x` in a viewport at `distance` from the asset."""

    def click_at(x, mode="SET", distance=4.0):
        camera = core.Camera.from_look_at(np.array([0, 0, distance]), np.zeros(3), np.array([0, 1.0, 0]))
        addon.operators.selection.select_at_pixels(bpy.context, camera, np.array([[x, 5]] * 2), mode)

    return click_at


def test_outline_shows_before_the_refinement_and_locks_no_panel(ball, click, finish_job, runtime_state, draw_ui):
    click(100)
    assert not finish_job().track
    assert np.array_equal(get_selection(ball), create_mask(range(100, 110)))
    assert draw_ui(bpy.types.SPLATWARD_PT_part).column.return_value.enabled
    assert finish_job().track
    assert np.array_equal(get_selection(ball), create_mask(range(100, 120)))
    assert runtime_state.selection_task is None


def test_newer_click_cancels_the_refinement_that_it_replaces(ball, click, finish_job, backend, run_timers):
    click(100)
    finish_job()
    run_timers(until=lambda: backend.settings)
    click(200)
    run_timers(until=lambda: backend.cancelled_count)
    finish_job()
    finish_job()
    run_timers()
    assert np.array_equal(get_selection(ball), create_mask(range(200, 220)))


def test_refinement_that_finishes_after_a_newer_click_keeps_that_click(ball, click, finish_job, backend, run_timers):
    click(100)
    finish_job()
    run_timers(until=lambda: backend.settings)
    click(105, "SUBTRACT", distance=5.0)
    for _ in range(3):
        finish_job()
    assert np.array_equal(get_selection(ball), create_mask(range(100, 105)))


def test_clicks_in_one_view_become_one_job(ball, click, finish_job):
    for x, mode in ((100, "SET"), (200, "ADD"), (110, "SUBTRACT")):
        click(x, mode)
        finish_job()
        settings = finish_job()
    assert (settings.clicks, settings.subtract_clicks) == (((100, 5), (200, 5)), ((110, 5),))
    assert np.array_equal(get_selection(ball), create_mask(range(100, 110), range(200, 220)))


def test_added_click_keeps_the_artists_selection(ball, click, finish_job):
    select_first_points(ball, 7)
    click(100, "ADD")
    finish_job()
    finish_job()
    assert np.array_equal(get_selection(ball), create_mask(range(7), range(100, 120)))


@pytest.mark.parametrize("is_job_finishing", [False, True])
def test_refinement_does_not_overwrite_the_artists_change(
    is_job_finishing, ball, click, finish_job, backend, run_timers, runtime_state
):
    click(100)
    finish_job()
    run_timers(until=lambda: backend.settings)
    select_first_points(ball, 7)
    backend.is_released = is_job_finishing
    run_timers()
    assert np.array_equal(get_selection(ball), create_mask(range(7)))
    assert runtime_state.selection_task is None


def test_refinement_waits_for_edit_mode_and_keeps_its_change(ball, click, finish_job, run_timers):
    click(100)
    finish_job()
    bpy.ops.object.mode_set(mode="EDIT")
    finish_job()
    assert ball.mode == "EDIT"
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.object.mode_set(mode="OBJECT")
    run_timers()
    assert get_selection(ball).all()


def test_select_nothing_discards_a_pending_outline(ball, click, backend, run_timers):
    click(100)
    bpy.ops.splatward.select_nothing()
    backend.is_released = True
    run_timers()
    assert not get_selection(ball).any()


def test_failed_click_is_reported_and_the_earlier_one_is_refined(ball, click, finish_job, runtime_state):
    click(100)
    click(0, "ADD")
    for _ in range(3):
        finish_job()
    assert "empty background" in runtime_state.error_message
    assert np.array_equal(get_selection(ball), create_mask(range(100, 120)))


def test_recolour_waits_for_the_refined_selection(click, finish_job, press_button, addon, monkeypatch):
    requests = []
    monkeypatch.setattr(addon.client.job_runner, "run_job", lambda request, *_, **__: requests.append(request))
    click(100)
    finish_job()
    with pytest.raises(RuntimeError, match="is being refined"):
        bpy.ops.splatward.recolour_part()
    press_button("recolour_part")
    assert not requests
    finish_job()
    assert np.array_equal(requests[0].inputs["mask"], create_mask(range(100, 120)))
