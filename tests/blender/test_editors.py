"""The choice of an image editor, and an edit through ComfyUI."""

import re

import bpy
import numpy as np
import pytest
from bpy_helpers import list_label_texts

from helpers.comfyui import create_node, create_workflow, write_workflow


def read_prompt_panel(draw_ui):
    return " ".join(list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_prompt)))


def test_edit_goes_through_comfyui_and_back(ball, comfyui_url, export_active, tmp_path):
    original = export_active()
    settings = bpy.context.scene.splatward.edit
    bpy.context.scene.splatward.protect.rig = "object"
    settings.editor_menu = "comfyui"
    settings.comfyui_url = comfyui_url
    settings.workflow = str(write_workflow(create_workflow(create_node("ImageInvert")), tmp_path / "mine.json"))
    bpy.ops.splatward.edit_asset(prompt="invert it", resolution=32, views=3, update_steps=20)

    color_changes = export_active().base_colors[: len(original)] - original.base_colors
    assert bpy.context.active_object != ball
    assert comfyui_url in bpy.context.active_object.splatward.report
    assert np.corrcoef(color_changes.ravel(), original.base_colors.ravel())[0, 1] < -0.1  # Inversion gives -1.


def test_panel_states_the_requirements_of_the_chosen_editor(ball, draw_ui):
    settings = bpy.context.scene.splatward.edit
    assert settings.editor_menu == "instruct-pix2pix"
    settings.editor_menu = "flux-kontext"
    assert settings.editor == "flux-kontext"
    assert all(phrase in read_prompt_panel(draw_ui) for phrase in ("34 GB", "38 GB of memory", "Non-Commercial"))


def test_panel_states_the_time_on_the_backend_before_any_job(
    ball, addon, draw_ui, run_timers, runtime_state, monkeypatch
):
    monkeypatch.setattr(addon.client.hardware, "_queries", {})
    assert "measuring" in read_prompt_panel(draw_ui)
    run_timers()
    assert re.search(r"On the [CG]PU: roughly .+ a view, and .+ for Edit Asset", read_prompt_panel(draw_ui))
    assert runtime_state.job_task is None


@pytest.mark.parametrize(
    ("memory_gb", "denoising_steps", "expected_text"),
    [
        # A step of 165 TFLOP takes 60 s at 70% of this throughput, and the method edits 10 views.
        (64, 0, "roughly 28 minutes a view, and 4.7 hours for Edit Asset"),
        (64, 5, "roughly 5 minutes a view, and 50 minutes for Edit Asset"),
        (16, 0, 'this machine has 16 GB: choose a smaller editor, run quantised weights with Editor "ComfyUI"'),
    ],
)
def test_estimate_follows_the_hardware_and_the_settings(
    memory_gb, denoising_steps, expected_text, ball, addon, core, draw_ui, monkeypatch
):
    hardware = core.Hardware(has_gpu=True, memory_gb=memory_gb, teraflops=1, pipeline_teraflops=165 / 60 / 0.7)
    monkeypatch.setattr(addon.client.hardware, "request_hardware", lambda: hardware)
    settings = bpy.context.scene.splatward.edit
    settings.editor_menu = "flux-kontext"
    settings.denoising_steps = denoising_steps
    settings.prompt = "make it bronze"
    assert expected_text in read_prompt_panel(draw_ui)
    assert "FLUX.1 Kontext: 34 GB, roughly" in " ".join(list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_edit)))


def test_panel_says_where_comfyui_gets_the_renders(ball, draw_ui):
    settings = bpy.context.scene.splatward.edit
    settings.editor_menu = "comfyui"
    settings.comfyui_url = "studio.example:8000"
    assert "go to ComfyUI at http://studio.example:8000, over the network" in read_prompt_panel(draw_ui)
    settings.comfyui_url = "ftp://studio.example"
    assert "must be an http or https URL" in read_prompt_panel(draw_ui)


def test_menus_follow_their_text_properties(addon):
    settings = bpy.context.scene.splatward.check
    settings.editor = "someone/fine-tune"
    settings.workflow_menu = "invert"
    assert (settings.editor_menu, settings.workflow) == ("OTHER", "invert")
    settings.editor_menu = "OTHER"
    settings.workflow_menu = "FILE"
    assert (settings.editor, settings.workflow) == ("someone/fine-tune", "")


def test_workflow_in_the_ui_format_is_refused_by_its_name(ball, mock_comfyui, tmp_path):
    path = write_workflow({"nodes": [], "links": []}, tmp_path / "saved.json")
    with pytest.raises(RuntimeError, match=r"saved\.json is in ComfyUI's UI format"):
        bpy.ops.splatward.make_candidates(
            prompt="a", editor="comfyui", workflow=str(path), comfyui_url=mock_comfyui.url
        )
