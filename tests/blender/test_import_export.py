"""Import Splats and Export Splats, for every format and for bad input."""

import math

import bpy
import pytest
from bpy_helpers import activate, import_asset, set_transform

from helpers.scenes import BAD_FILES, get_dataset_path

DROPPED_FILE_NAMES = [
    "yashica.compressed.ply",
    "yashica.glb",
    "yashica.ksplat",
    "yashica.splat",
    "yashica_v3.sog",
    "yashica_v4.spz",
]


def list_heights(asset):
    return sorted((asset.matrix_world @ vertex.co).z for vertex in asset.data.vertices)


@pytest.mark.dataset
def test_dropped_files_of_every_format_are_imported_as_the_core_reads_them(core, export_active):
    directory = get_dataset_path("formats")
    bpy.ops.splatward.import_splats(directory=str(directory), files=[{"name": name} for name in DROPPED_FILE_NAMES])
    assets = sorted(bpy.data.objects, key=lambda obj: obj.session_uid)
    for name, asset in zip(DROPPED_FILE_NAMES, assets, strict=True):
        activate(asset)
        assert export_active().rows.tobytes() == core.read_splats(directory / name).rows.tobytes(), name
    assert "upside down" in assets[-1].splatward.report


@pytest.mark.parametrize("extension", ["compressed.ply", "sog", "spz", "splat", "glb"])
def test_export_writes_the_format_of_the_extension(extension, ball, tmp_path):
    ball.location.z = 2
    bpy.ops.splatward.export_splats(filepath=str(tmp_path / f"b.{extension}"))
    reimported = import_asset(tmp_path / f"b.{extension}")
    assert list_heights(reimported) == pytest.approx(list_heights(ball), abs=2e-3)


@pytest.fixture
def one_block_per_step(addon, monkeypatch):
    """Make `create_mesh` write 64 rows at each step."""
    monkeypatch.setattr(addon.splatward_core.lazy_rows, "BLOCK_ROWS", 64)
    monkeypatch.setattr(addon.data.mesh_storage, "_STEP_SECONDS", -1)


@pytest.mark.parametrize("has_views", [True, False])
def test_import_in_several_steps_stores_every_row(
    has_views, one_block_per_step, addon, core, scene, export_active, monkeypatch
):
    if not has_views:
        monkeypatch.setattr(addon.data.mesh_storage, "view_attribute", lambda attribute, row_dtype: None)
    expected = core.read_splats(scene)
    mesh = import_asset(scene).data
    assert [list(vertex.co) for vertex in mesh.vertices] == expected.positions.tolist()
    assert export_active().rows.tobytes() == expected.rows.tobytes()
    expected_color = [
        *core.srgb_to_linear(expected.base_colors[-1].clip(0, 1)),
        1 / (1 + math.exp(-expected.opacity_logits[-1])),
    ]
    assert list(mesh.color_attributes.active_color.data[-1].color) == pytest.approx(expected_color, abs=2e-3)


def run_until_first_block(coroutine):
    """Step the `create_mesh` of "scan" until it has written some rows."""
    for _ in coroutine:
        attribute = bpy.data.meshes["scan"].attributes.get("opacity")
        if attribute and attribute.data[0].value:
            return


def test_blocks_are_written_in_place_and_not_to_a_copy_of_the_mesh(one_block_per_step, addon, core, scene):
    coroutine = addon.data.mesh_storage.create_mesh(core.read_blocks(scene), "scan")
    run_until_first_block(coroutine)
    mesh_copy = bpy.data.meshes["scan"].copy()  # it shares its arrays, as an undo step does
    mesh = core.run_blocking(coroutine)
    expected = core.read_splats(scene).opacity_logits.tolist()
    assert [item.value for item in mesh.attributes["opacity"].data] == expected
    assert [item.value for item in mesh_copy.attributes["opacity"].data] == expected[:64] + [0] * (len(expected) - 64)


def test_undo_to_a_partly_written_mesh_fails_the_import(one_block_per_step, addon, core, scene):
    coroutine = addon.data.mesh_storage.create_mesh(core.read_blocks(scene), "scan")
    next(coroutine)
    bpy.ops.ed.undo_push(message="before the first block")
    run_until_first_block(coroutine)
    bpy.ops.ed.undo_push(message="after the first block")
    bpy.ops.ed.undo()
    with pytest.raises(core.SplatwardError, match="Undo interrupted"):
        core.run_blocking(coroutine)
    assert not bpy.data.meshes


def test_export_does_not_overwrite_the_imported_file(ball, scene):
    expected_content = scene.read_bytes()
    set_transform(ball)
    with pytest.raises(RuntimeError, match="is the original"):
        bpy.ops.splatward.export_splats(filepath=str(scene))
    assert scene.read_bytes() == expected_content


@pytest.mark.parametrize("case", [*BAD_FILES, "missing"])
def test_bad_file_is_reported_and_adds_no_mesh(case, tmp_path):
    content, expected_message = BAD_FILES.get(case, (None, "does not exist"))
    if content is not None:
        (tmp_path / "a.ply").write_bytes(content)
    with pytest.raises(RuntimeError, match=expected_message) as error_info:
        import_asset(tmp_path / "a.ply")
    assert "Traceback" not in str(error_info.value)
    assert not bpy.data.meshes


@pytest.mark.parametrize("operator_name", ["import_splats", "export_splats", "import_cameras"])
@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [("n" * 253 + ".ply", "too long"), ("loop.ply", "loop of symbolic links")],
    ids=["long name", "symlink loop"],
)
def test_unusable_path_is_reported(operator_name, file_name, expected_message, ball, tmp_path):
    (tmp_path / "loop.ply").symlink_to("loop.ply")
    with pytest.raises(RuntimeError, match=expected_message) as error_info:
        getattr(bpy.ops.splatward, operator_name)(filepath=str(tmp_path / file_name))
    assert "Traceback" not in str(error_info.value)
