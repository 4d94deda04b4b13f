"""Protect Asset, and with it everything that jobs share: buttons, undo, cancellation, crashes and remote backends."""

import os
import subprocess

import bpy
import numpy as np
import pytest
from bpy_helpers import QUICK_SETTINGS, activate, list_label_texts, save_uncompressed, select_first_points

from helpers.scenes import EFFECTIVE_PROTECTION_SETTINGS

pytestmark = pytest.mark.network

MAX_BUDGET_LEVELS = 24.001


@pytest.fixture
def get_protection_state(addon):
    return lambda asset: addon.data.snapshot_cache.get_protection_state(bpy.context, asset)


@pytest.fixture
def run_until_stage(run_timers, runtime_state):
    return lambda stage: run_timers(until=lambda: runtime_state.job_task.status.stage == stage)


@pytest.fixture
def defer_snapshots(addon, monkeypatch):
    """Treat every asset as large, so that a job reads it in the background from a copy of its mesh."""
    monkeypatch.setattr(addon.data.snapshot, "MAX_IMMEDIATE_GAUSSIANS", 10)


def test_protection_changes_only_the_colors_of_a_copy(ball, core, export_active, get_protection_state):
    ball.location = (1, 2, 3)
    original = export_active()
    assert bpy.ops.splatward.protect_asset(**EFFECTIVE_PROTECTION_SETTINGS) == {"FINISHED"}
    result = bpy.context.active_object
    protected = export_active()

    assert result.name == "ball protected"
    assert get_protection_state(result) == "protected"
    assert core.get_protection_state(protected) == "protected"
    assert "Strength at 32 px" in result.splatward.report
    assert 4 < 255 * np.abs(protected.base_colors - original.base_colors).max() <= MAX_BUDGET_LEVELS
    changed_names = [name for name in original.column_names if (protected.rows[name] != original.rows[name]).any()]
    assert changed_names == ["f_dc_0", "f_dc_1", "f_dc_2"]

    activate(ball)
    assert export_active().rows.tobytes() == original.rows.tobytes()
    assert get_protection_state(ball) == "unprotected"


def test_editor_buttons_set_the_encoder_and_keep_other_models():
    settings = bpy.context.scene.splatward.protect
    assert settings.editors == {"sd1"}
    settings.encoder += "; my/vae"
    settings.editors = {"sdxl", "flux2"}
    assert settings.encoder == "sdxl; flux2; my/vae"
    assert settings.editors == {"sdxl", "flux2"}


def test_last_editor_cannot_be_turned_off():
    settings = bpy.context.scene.splatward.protect
    settings.editors = set()
    assert settings.editors == {"sd1"}


def test_panel_shows_the_preview_of_the_chosen_strength(ball, draw_ui, runtime_state):
    bpy.ops.splatward.preview_strengths(steps=1)
    bpy.context.scene.splatward.protect.strength = "strong"
    texts = list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_protect))
    assert texts[-2:] == ["Original", "Strong"]
    assert len(set(runtime_state.strength_preview.images.values())) == 4
    assert bpy.data.objects.keys() == ["ball"]


def test_blend_does_not_hold_the_seed(ball, tmp_path):
    seed = EFFECTIVE_PROTECTION_SETTINGS["seed"]
    bpy.ops.splatward.protect_asset(seed=seed, **QUICK_SETTINGS)
    assert seed.to_bytes(4, "little") not in save_uncompressed(tmp_path / "a.blend")


@pytest.fixture
def draft(ball):
    bpy.ops.splatward.protect_asset(draft=True, **QUICK_SETTINGS)
    return bpy.context.active_object


def test_protected_asset_is_not_protected_twice(draft):
    with pytest.raises(RuntimeError, match="is a protected draft"):
        bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)


def test_panel_shows_only_the_headline_until_the_asset_changes(draft, draw_ui):
    headline = draft.splatward.headline.splitlines()
    texts = list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_versions))
    details = " ".join(list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_details)))
    assert len(headline) == 2
    assert set(headline) <= set(texts)
    assert draft.splatward.warnings == ""
    assert "Strength at 32 px" in details
    assert "Strength at 32 px" not in " ".join(texts)

    draft.data.attributes["f_dc_0"].data[0].value += 1
    bpy.context.view_layer.update()
    assert headline[0] not in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_versions))


def test_protection_state_survives_a_rotation_but_not_a_color_change(draft, get_protection_state):
    draft.rotation_euler.z = 1
    bpy.ops.object.transform_apply()
    assert draft.name == "ball draft"
    assert get_protection_state(draft) == "draft"
    draft.data.attributes["f_dc_0"].data[0].value += 1
    assert get_protection_state(draft) == "changed"


def test_button_runs_the_job_in_the_background_with_the_panels_settings(ball, press_button, runtime_state, run_timers):
    for name, value in QUICK_SETTINGS.items():
        setattr(bpy.context.scene.splatward.protect, name, value)
    assert press_button("protect_asset") == {"FINISHED"}
    assert runtime_state.job_task.title == "Protect ball"
    assert bpy.data.objects.keys() == ["ball"]
    run_timers()
    assert runtime_state.error_message == ""
    assert "Strength at 32 px" in bpy.data.objects["ball failed"].splatward.report


def test_arrival_of_a_result_is_an_undo_step(ball, press_button, run_timers, get_protection_state):
    bpy.ops.ed.undo_push(message="Import")
    press_button("protect_asset", **QUICK_SETTINGS)
    ball.name = "renamed"
    bpy.ops.ed.undo_push(message="Rename")
    run_timers()
    assert bpy.data.objects.keys() == ["ball failed", "renamed"]
    bpy.ops.ed.undo()
    assert bpy.data.objects.keys() == ["renamed"]
    bpy.ops.ed.redo()
    assert get_protection_state(bpy.data.objects["ball failed"]) == "failed"


@pytest.fixture
def endless_job(ball, press_button, runtime_state, run_timers):
    """Start a job that would run for hours, and yield its task once it has a preview."""
    press_button("protect_asset", resolution=32, steps=900_000)
    run_timers(until=lambda: runtime_state.job_task.status.preview)
    yield runtime_state.job_task
    bpy.ops.splatward.cancel_job()
    run_timers()


def test_preview_icon_holds_the_jobs_image(endless_job, addon, tmp_path):
    png = endless_job.status.preview
    (tmp_path / "preview.png").write_bytes(png)
    expected_image = bpy.data.images.load(str(tmp_path / "preview.png"))
    preview = addon.ui.preview_icons.load_preview(png)
    assert tuple(preview.image_size) == tuple(expected_image.size)
    error_levels = 255 * np.abs(np.array(preview.image_pixels_float) - np.array(expected_image.pixels))
    assert error_levels.round().max() <= 1  # Blender's previews differ by up to one 8-bit level


def test_panel_shows_the_duration_from_the_first_step(ball, press_button, runtime_state, run_timers, draw_ui):
    press_button("protect_asset", resolution=32, steps=900_000)
    initial_texts = list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_main))
    task = runtime_state.job_task
    run_timers(until=lambda: task.status.stage == "Protecting" and task.status.done)
    texts = list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_main))
    bpy.ops.splatward.cancel_job()
    run_timers()
    assert "Estimating the duration" in initial_texts
    assert any(text.startswith("About") and text.endswith("left") for text in texts)


def test_cancel_leaves_the_scene_unchanged(endless_job, runtime_state, run_timers):
    bpy.ops.splatward.cancel_job()
    run_timers()
    assert runtime_state.job_task is None
    assert runtime_state.error_message == ""
    assert bpy.data.objects.keys() == ["ball"]
    assert bpy.ops.splatward.protect_asset(**QUICK_SETTINGS) == {"FINISHED"}


def test_result_can_be_fetched_after_another_file_is_opened(ball, press_button, run_until_stage):
    press_button("protect_asset", resolution=32, steps=30, budget=1)
    run_until_stage("Protecting")
    bpy.ops.wm.read_homefile(use_empty=True)
    bpy.ops.splatward.fetch_result()
    assert bpy.context.active_object.name == "ball failed"


@pytest.mark.parametrize("action", ["delete", "rename", "undo"])
def test_result_arrives_whatever_happens_to_its_original(
    action, ball, core, export_active, press_button, runtime_state, run_timers, run_until_stage
):
    bpy.ops.ed.undo_push(message="Import")
    ball.location.x = 5
    bpy.ops.ed.undo_push(message="Move")
    press_button("protect_asset", **QUICK_SETTINGS)
    run_until_stage("Sending the asset")
    if action == "delete":
        bpy.data.objects.remove(ball)
    elif action == "rename":
        ball.name = "other"
    else:
        bpy.ops.ed.undo()
    run_timers()
    assert runtime_state.error_message == ""
    assert bpy.context.active_object.name == "ball failed"
    result = export_active()
    assert core.get_protection_state(result) == "failed"
    assert result.positions[:, 0].mean() > 4


def test_large_asset_is_sent_as_it_was_when_the_button_was_pressed(
    ball, defer_snapshots, export_active, press_button, runtime_state, run_timers
):
    original = export_active()
    press_button("protect_asset", **QUICK_SETTINGS)
    ball.data.attributes["opacity"].data.foreach_set("value", np.zeros(300, "f4"))
    run_timers()
    assert runtime_state.error_message == ""
    assert np.array_equal(export_active().opacity_logits, original.opacity_logits)
    assert len(bpy.data.meshes) == 2


def test_job_with_a_bad_input_leaves_no_copy_of_a_large_mesh(ball, defer_snapshots):
    with pytest.raises(RuntimeError, match="mask is empty"):
        bpy.ops.splatward.recolour_part()
    assert bpy.data.meshes.keys() == ["ball"]


def test_job_that_is_rejected_while_another_runs_leaves_no_copy_of_a_large_mesh(
    ball, defer_snapshots, press_button, run_timers
):
    select_first_points(ball, 100)
    press_button("recolour_part")
    with pytest.raises(RuntimeError, match="Recolour ball is still running"):
        press_button("delete_part")
    run_timers()
    assert [mesh.users for mesh in bpy.data.meshes] == [1, 1]


def test_failure_to_read_one_input_leaves_no_copy_of_another(ball, defer_snapshots, scene):
    ball.data.attributes.remove(ball.data.attributes["opacity"])
    bpy.ops.splatward.import_splats(filepath=str(scene))
    with pytest.raises(RuntimeError, match="lost its attribute opacity"):
        bpy.ops.splatward.check_protection(original=ball.name)
    assert len(bpy.data.meshes) == 2


def test_cameras_that_see_nothing_are_reported(ball):
    bpy.ops.object.camera_add(location=(0, 0, -9))
    activate(ball)
    bpy.ops.splatward.use_selected_cameras()
    with pytest.raises(RuntimeError, match="None of the cameras sees"):
        bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)
    assert len(bpy.data.meshes) == 1


def test_missing_backend_is_reported(ball, isolated_home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="backend was not found"):
        bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)


def test_missing_own_backend_is_reported(ball, isolated_home, preferences, tmp_path):
    preferences.backend = str(tmp_path / "missing")
    with pytest.raises(RuntimeError, match="missing, can't be started"):
        bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)


def test_backend_that_crashes_during_a_job_is_restarted(
    ball, core, isolated_home, press_button, runtime_state, run_timers, run_until_stage
):
    with subprocess.Popen(["splatward", "serve"], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
        try:
            assert b"Listening" in server.stderr.readline()
            press_button("protect_asset", **QUICK_SETTINGS)
            run_until_stage("Starting")
        finally:
            server.kill()
    run_timers()
    core.run_blocking(core.local_server.stop_server())
    assert runtime_state.error_message == ""
    assert bpy.context.active_object.name == "ball failed"


@pytest.fixture
def remote_home(isolated_home, tmp_path):
    """Start a server with its own home directory, pair with it, and yield that directory."""
    home_directory = tmp_path / "remote"
    environment = os.environ | {"SPLATWARD_HOME": str(home_directory)}
    with subprocess.Popen(["splatward", "serve"], stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            pairing_code = next(line for line in server.stdout if line.startswith("SW1"))
            bpy.context.preferences.system.use_online_access = True
            bpy.ops.splatward.pair(code=pairing_code)
            yield home_directory
        finally:
            server.terminate()


def test_paired_backend_runs_jobs_and_deletes_their_data_on_request(ball, core, remote_home):
    bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)
    assert bpy.context.active_object.name == "ball failed"
    assert not core.local_server.get_server_info_path().exists()
    assert sorted(path.suffix for path in remote_home.glob("assets/*/*")) == ["", ".plan"]  # the asset and its cameras
    bpy.ops.splatward.forget_everything()
    assert list(remote_home.glob("assets/*/*")) == []
    assert list(remote_home.glob("jobs/*")) == []


def test_paired_backend_needs_online_access(ball, remote_home):
    bpy.context.preferences.system.use_online_access = False
    with pytest.raises(RuntimeError, match="needs Online Access"):
        bpy.ops.splatward.protect_asset(**QUICK_SETTINGS)


def test_unpair_selects_the_local_backend(addon, core, remote_home):
    bpy.ops.splatward.unpair()
    assert addon.client.connection.get_server_name() == "local"
    assert not core.pairing.list_server_names()
