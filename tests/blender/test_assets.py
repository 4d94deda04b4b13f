"""An asset's mesh stores its file without loss, and follows what the user does to the object."""

import bpy
import numpy as np
import pytest
from bpy_helpers import (
    activate,
    delete_first_points_in_edit_mode,
    import_asset,
    import_columns,
    save_and_reopen,
    set_transform,
)

from helpers.scenes import create_ball_columns, drop_columns, get_dataset_path


def join(target, other):
    other.select_set(True)
    target.select_set(True)
    activate(target)
    bpy.ops.object.join()


def assert_same_rotations(actual_quats, expected_quats, tolerance):
    """Compare quaternions [N, 4] up to their signs."""
    dot_products = np.abs((actual_quats * expected_quats).sum(axis=1))
    assert dot_products == pytest.approx((expected_quats**2).sum(axis=1), rel=tolerance)


@pytest.mark.dataset
@pytest.mark.parametrize("name", ["playbot.ply", "statue_angel.ply", "formats/yashica.ply"])
def test_export_reproduces_a_real_file(name, tmp_path):
    import_asset(get_dataset_path(name))
    bpy.ops.splatward.export_splats(filepath=str(tmp_path / "b.ply"))
    assert (tmp_path / "b.ply").read_bytes() == get_dataset_path(name).read_bytes()


def test_saved_blend_reproduces_a_file_with_extra_columns_and_non_finite_values(tmp_path):
    columns = create_ball_columns(degree=3) | {"position": np.arange(300, dtype="u1"), "time": np.linspace(0, 1, 300)}
    columns["x"][0] = np.nan
    columns["opacity"][1] = np.inf
    import_columns(tmp_path / "a.ply", columns, comments=["Vertical Axis: z"])
    save_and_reopen(tmp_path / "a.blend")
    bpy.ops.splatward.export_splats(filepath=str(tmp_path / "b.ply"))
    assert (tmp_path / "b.ply").read_bytes() == (tmp_path / "a.ply").read_bytes()


@pytest.fixture
def single_gaussian(tmp_path):
    values = {"x": 1, "y": -2, "z": 3, "f_dc_0": 9, "f_dc_1": 0, "f_dc_2": -9}
    columns = create_ball_columns(1, degree=0) | {name: np.float32([value]) for name, value in values.items()}
    return import_columns(tmp_path / "a.ply", columns)


def test_import_is_upright(single_gaussian):
    world_position = single_gaussian.matrix_world @ single_gaussian.data.vertices[0].co
    assert tuple(world_position) == pytest.approx((1, 3, 2), abs=1e-6)


def test_import_stores_linear_vertex_colors(single_gaussian):
    color = single_gaussian.data.color_attributes.active_color.data[0].color
    assert color[:3] == pytest.approx((1, 0.214, 0), abs=1e-3)


def test_object_scale_is_applied_to_the_gaussians(ball, export_active):
    set_transform(ball)
    assert export_active().log_scales[:, 0] == pytest.approx(create_ball_columns()["scale_0"] + np.log(2), abs=1e-5)


def test_apply_transform_does_not_change_the_export(ball, export_active):
    set_transform(ball)
    expected = export_active()
    bpy.ops.object.transform_apply()
    actual = export_active()
    for name in ("positions", "log_scales", "sh_rest"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-4), name
    assert_same_rotations(actual.quats, expected.quats, 1e-4)


def test_deleting_points_in_edit_mode_leaves_the_others_bit_identical(ball, export_active):
    original = export_active()
    delete_first_points_in_edit_mode(ball, 100)
    assert export_active().rows.tobytes() == original.rows[100:].tobytes()


@pytest.mark.parametrize("degrees", [(1, 3), (3, 1), (0, 2), (2, 2)])
def test_joined_assets_keep_their_positions_rotations_and_sh(degrees, export_active, tmp_path):
    assets = []
    parts = []
    for seed, degree in enumerate(degrees):
        asset = import_columns(tmp_path / "a.ply", create_ball_columns(degree=degree, seed=seed))
        asset.location.x = seed
        asset.rotation_euler.z = 1 + seed
        asset.scale.x = 1 - 2 * seed
        assets.append(asset)
        parts.append(export_active())
    join(*assets)
    joined = export_active()
    for part, rows in zip(parts, (slice(300), slice(300, None)), strict=True):
        basis_count = part.sh_rest.shape[1]
        assert joined.positions[rows] == pytest.approx(part.positions, abs=1e-5)
        assert joined.sh_rest[rows, :basis_count] == pytest.approx(part.sh_rest, abs=1e-4)
        assert np.abs(joined.sh_rest[rows, basis_count:]).max(initial=0) < 1e-5
        assert_same_rotations(joined.quats[rows], part.quats, 1e-3)


def join_2d_gaussians(asset, directory):
    join(asset, import_columns(directory / "b.ply", drop_columns(create_ball_columns(), "scale_2")))


def join_cube(asset, directory):
    bpy.ops.mesh.primitive_cube_add()
    join(asset, bpy.context.active_object)


def join_plain_vertices(asset, directory):
    bpy.ops.mesh.primitive_cube_add()
    bpy.context.active_object.data.clear_geometry()
    bpy.context.active_object.data.vertices.add(3)
    join(asset, bpy.context.active_object)


def add_modifier(asset, directory):
    asset.modifiers.new("Mirror", "MIRROR")


def add_shape_key(asset, directory):
    asset.shape_key_add()


def flatten(asset, directory):
    asset.scale.z = 0


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (join_2d_gaussians, "different kinds"),
        (join_plain_vertices, "not Gaussians"),
        (join_cube, "has edges"),
        (add_modifier, "the modifier Mirror"),
        (add_shape_key, "shape keys"),
        (flatten, "scaled to zero"),
    ],
)
def test_export_rejects_what_no_file_can_hold(change, expected_message, ball, export_active, tmp_path):
    change(ball, tmp_path)
    with pytest.raises(RuntimeError, match=expected_message):
        export_active()


def test_duplicate_exports_at_its_own_position(ball, export_active):
    original = export_active()
    bpy.ops.object.duplicate()
    bpy.context.active_object.location.x = 2
    assert export_active().positions == pytest.approx(np.add(original.positions, (2, 0, 0)), abs=1e-6)


@pytest.fixture
def linked_rows(ball, export_active, tmp_path):
    """Link a moved ball from another .blend file as the active object, and return the rows that it exported there."""
    ball.location.x = 2
    rows = export_active().rows
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "library.blend"))
    bpy.ops.wm.read_homefile(use_empty=True)
    bpy.ops.wm.link(directory=str(tmp_path / "library.blend/Object"), filename="ball", instance_object_data=False)
    activate(bpy.data.objects["ball"])
    return rows


def test_linked_asset_exports_as_it_does_in_its_library(linked_rows, export_active):
    assert export_active().rows.tobytes() == linked_rows.tobytes()


def test_linked_asset_is_not_cleaned_up(linked_rows):
    with pytest.raises(RuntimeError, match="linked from another file"):
        bpy.ops.splatward.level()


@pytest.mark.network
def test_job_on_a_linked_asset_gives_a_local_result(linked_rows, export_active):
    bpy.ops.splatward.protect_asset(resolution=32, steps=1)
    assert bpy.context.active_object.library is None
    assert len(export_active()) == 300
