"""The Recipient of Export for Delivery, and the Trace panel."""

import json

import bpy
import pytest
from bpy_helpers import list_label_texts

NAME = "Wilhelmina Quarrington"


@pytest.fixture
def sold_path(ball, tmp_path):
    """Deliver a transformed ball to `NAME`, and return the file's path."""
    ball.location.x = 3
    ball.rotation_euler.z = 1
    bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "sold.sog"), recipient=NAME, anyway=True)
    return tmp_path / "sold.sog"


def test_delivered_file_is_traced_and_no_name_is_printed(sold_path, tmp_path, draw_ui, capfd):
    bpy.ops.splatward.trace_file(filepath=str(sold_path), output_directory=str(tmp_path / "trace"))
    assert json.loads((tmp_path / "trace/trace.json").read_text())["matches"][0]["recipient"] == NAME
    assert NAME in (tmp_path / "trace/evidence.html").read_text("utf-8")
    assert NAME not in "".join(capfd.readouterr())
    bpy.ops.splatward.list_recipients()
    panel_text = " ".join(list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_trace)))
    assert f"Match: {NAME}" in panel_text
    assert f"{NAME} received ball as sold.sog" in panel_text


def test_next_export_does_not_inherit_the_recipient(sold_path, core, tmp_path):
    bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "plain.ply"), anyway=True)
    assert core.trace_file(tmp_path / "plain.ply")["matches"] == []


def test_delivery_equals_that_of_the_imported_file(ball, scene, core, tmp_path):
    bpy.ops.splatward.export_delivery(filepath=str(tmp_path / "sold.ply"), recipient=NAME, anyway=True)
    splats = core.prepare_for_delivery(core.read_splats(scene), "ball", anyway=True)
    core.write_fingerprinted_copy(splats, tmp_path / "direct.ply", recipient_name=NAME, asset_name="", file_name="")
    assert (tmp_path / "sold.ply").read_bytes() == (tmp_path / "direct.ply").read_bytes()
