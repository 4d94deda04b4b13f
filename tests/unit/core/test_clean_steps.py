"""Haze detection, attribute filters, color grading, decimation and leveling, in the core and in the clean command."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatward
from helpers.scenes import create_ball_columns, write_ply
from splatward.cli.main import main
from splatward.rendering import Gaussians, render
from splatward_core import (
    Camera,
    FilterAttributes,
    Splats,
    SplatwardError,
    compute_color_matrix,
    compute_leveling,
    decimate_splats,
    find_floaters,
    get_protection_state,
    grade_colors,
    read_splats,
    transform_splats,
    write_splats,
)
from splatward_core.scene.protection_marker import mark_protected

Z_AXIS = np.array([0.0, 0, 1])


def create_gaussians(positions, scales, opacities=0.9, colors=0.5):
    """Return axis-aligned Gaussians. The other arguments are broadcast to the rows of `positions`."""
    count = len(positions)
    opacities = np.broadcast_to(opacities, count)
    return Splats.from_arrays(
        np.asarray(positions, float),
        quats=np.tile([1, 0, 0, 0], (count, 1)),
        log_scales=np.log(np.broadcast_to(scales, (count, 3))),
        opacity_logits=np.log(opacities / (1 - opacities)),
        base_colors=np.broadcast_to(colors, (count, 3)),
    )


def create_directions(count, seed=0):
    directions = np.random.default_rng(seed).normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def create_sphere(count=8000, radius=1.0):
    """Return an opaque sphere that is red above its equator and blue below."""
    directions = create_directions(count)
    colors = np.where(directions[:, 2:] > 0, (0.9, 0.1, 0.1), (0.1, 0.1, 0.9))
    return create_gaussians(radius * directions, radius * 2.2 / np.sqrt(count), colors=colors)


@torch.no_grad()
def render_from(splats, position):
    camera = Camera.from_look_at(np.array(position, float), np.zeros(3), Z_AXIS, size=48)
    return [tensor.numpy() for tensor in render(Gaussians.from_splats(splats), camera)]


@pytest.fixture
def ball(tmp_path):
    """600 random Gaussians with SH of degree 3 and a further column. Row 0 is invalid."""
    columns = create_ball_columns(600, degree=3) | {"label": np.arange(600, dtype="u4")}
    columns["x"][0] = np.nan
    return read_splats(write_ply(tmp_path / "ball.ply", columns))


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_haze_that_touches_the_subject_is_found_and_the_subject_is_not(scale):
    sphere = create_sphere(radius=scale)
    haze = create_gaussians(1.25 * scale * create_directions(60, seed=1), 0.15 * scale, opacities=0.15)
    mask = find_floaters(sphere.concatenate(haze))
    assert not mask[: len(sphere)].any()
    assert mask[len(sphere) :].mean() > 0.9
    assert not find_floaters(sphere.concatenate(haze), haze_level=0).any()


def test_diffuse_sky_around_the_subject_is_not_haze():
    sky = create_gaussians(2 * create_directions(1500, seed=1), 0.2, opacities=0.3)
    assert find_floaters(create_sphere(2000).concatenate(sky), gap_fraction=0.25).mean() < 0.002


def test_fog_inside_an_opaque_subject_is_not_haze():
    fog = create_gaussians(0.3 * create_directions(20, seed=1), 0.15, opacities=0.15)
    assert not find_floaters(create_sphere().concatenate(fog), gap_fraction=0.25).any()


def test_blobs_that_back_a_gap_in_a_floor_are_not_haze():
    points = np.random.default_rng(0).uniform(-1, 1, (12_000, 3)) * (1, 1, 0)
    floor = create_gaussians(points[np.linalg.norm(points, axis=1) > 0.15], (0.02, 0.02, 0.002))
    blobs = create_gaussians([(0, 0, -0.3), (1.5, 0, 0)], 0.1, opacities=0.7)
    assert find_floaters(floor.concatenate(blobs), max_component_fraction=0)[-2:].tolist() == [False, True]


def test_detailed_object_near_the_scan_is_not_a_floater():
    lamp = create_gaussians(0.03 * create_directions(600) + (0, 0, 1.2), 0.003)
    splats = create_sphere(20_000).concatenate(lamp)
    assert not find_floaters(splats, max_component_fraction=0.05).any()


@pytest.mark.parametrize(
    ("criteria", "expected_indices"),
    [
        ({"size_above": 4}, [0, 1]),
        ({"size_below": 0.2}, [2]),
        ({"opacity_below": 0.2}, [0, 3]),
        ({"opacity_above": 0.95}, [2]),
        ({"elongation_above": 5}, [1]),
        ({"colour": (0, 1, 0), "colour_tolerance": 0.15}, [3]),
        ({"size_above": 4, "opacity_below": 0.2}, [0]),
    ],
)
def test_filter_matches_the_gaussians_that_meet_every_criterion(criteria, expected_indices):
    scales = [(0.1, 0.1, 0.001), (0.01, 0.1, 0.01), (0.002, 0.002, 0.002), (0.02, 0.02, 0.02)]  # a disc, a needle
    colors = [(0.5, 0.5, 0.5), (0.3, 1, 0), (1, 1, 1), (0.1, 1.4, -0.5)]
    splats = create_gaussians(np.zeros((4, 3)), scales, [0.1, 0.5, 0.99, 0.1], colors).concatenate(create_sphere())
    assert np.flatnonzero(FilterAttributes.from_splats(splats).compute_mask(**criteria)).tolist() == expected_indices


def test_one_stop_of_exposure_doubles_linear_light():
    color = np.array([0.2, 0.4, 0.6])
    assert (compute_color_matrix(exposure=1) @ color) ** 2.2 == pytest.approx(2 * color**2.2)


def test_white_balance_shifts_gray_and_keeps_its_luminance():
    warm, magenta = (compute_color_matrix(**{name: 0.5}) @ np.ones(3) for name in ("temperature", "tint"))
    assert warm[0] > warm[1] > warm[2]
    assert magenta[1] < magenta[0] == magenta[2]
    assert warm**2.2 @ (0.2126, 0.7152, 0.0722) == pytest.approx(1)


@pytest.mark.parametrize("position", [(4, 0, 0), (-2, 3, 1), (0, -1, -4)])
def test_graded_asset_renders_as_the_graded_render(ball, position):
    ball = ball.with_base_colors(1 + ball.base_colors.clip(0, 1))  # so that no view-dependent color is clamped at 0
    matrix = compute_color_matrix(exposure=-1, temperature=0.4, tint=-0.2, saturation=0.5)
    expected_image = render_from(ball, position)[0] @ matrix.T
    assert render_from(grade_colors(ball, matrix), position)[0] == pytest.approx(expected_image, abs=1e-4)


def test_grading_changes_only_the_colors_of_valid_rows(ball):
    graded = grade_colors(ball, compute_color_matrix(saturation=0))
    changed_names = {name for name in ball.column_names if graded.rows[name].tobytes() != ball.rows[name].tobytes()}
    assert changed_names == {name for name in ball.column_names if name.startswith("f_")}
    assert graded.rows[:1].tobytes() == ball.rows[:1].tobytes()


@pytest.mark.parametrize("count", [1, 2, 77, 598, 599])
def test_decimation_gives_exactly_the_count_of_valid_gaussians(ball, count):
    result, source_rows = decimate_splats(ball, count)
    assert result.valid_mask.tolist() == [True] * count
    assert result.rows["label"].tolist() == source_rows.tolist() == sorted(set(source_rows))


def test_decimation_keeps_every_bit_of_the_rows_that_it_does_not_merge(ball):
    result, source_rows = decimate_splats(ball, 589)
    assert (
        sum(row.tobytes() != ball.rows[index].tobytes() for row, index in zip(result.rows, source_rows, strict=True))
        <= 10
    )


def test_decimation_to_a_tenth_opens_no_holes_and_keeps_the_colors():
    sphere = create_sphere()
    expected_image, _ = render_from(sphere, (4, 0, 0))
    image, alpha = render_from(decimate_splats(sphere, 800).splats, (4, 0, 0))
    interior = np.s_[14:34, 14:34]
    assert alpha[interior].min() > 0.85
    assert np.abs(image - expected_image)[interior].mean() < 0.03


def test_decimation_of_coincident_gaussians_reaches_the_count():
    result = decimate_splats(create_gaussians(np.ones((3000, 3)), 0.1), 5).splats
    assert result.positions == pytest.approx(np.ones((5, 3)))


def test_decimation_keeps_2dgs_discs_in_their_plane(tmp_path):
    columns = create_ball_columns(400)
    del columns["scale_2"]
    columns |= {name: np.zeros(400, "<f4") for name in ("z", "rot_1", "rot_2")}
    result = decimate_splats(read_splats(write_ply(tmp_path / "a.ply", columns)), 50).splats
    normals = Rotation.from_quat(result.quats, scalar_first=True).apply(Z_AXIS)
    assert np.abs(normals[:, 2]) == pytest.approx(np.ones(50), abs=1e-4)


def create_statue_on_pedestal():
    """Return a detailed round statue on a pedestal of a few large Gaussians, whose bottom is at z = -3."""
    rng = np.random.default_rng(0)
    statue = create_gaussians(create_directions(9000) * (0.5, 0.5, 1) + (0, 0, 1), 0.01)
    for axis, offset in [(0, -0.7), (0, 0.7), (1, -0.7), (1, 0.7), (2, 0)]:
        points = rng.uniform((-0.7, -0.7, -3), (0.7, 0.7, 0), (60, 3))
        points[:, axis] = offset
        statue = statue.concatenate(create_gaussians(points, np.where(np.arange(3) == axis, 0.005, 0.15)))
    return statue, -3


def create_statue_on_feet():
    """Return an off-center round body above three feet, which end at z = -1.5."""
    rng = np.random.default_rng(0)
    feet = np.repeat([(0.8, 0, -1.5), (-0.4, 0.7, -1.5), (-0.4, -0.7, -1.5)], 200, axis=0)
    feet += rng.uniform((-0.08, -0.08, 0), (0.08, 0.08, 0.01), feet.shape)
    return create_gaussians(np.concatenate([create_directions(5000) + np.array([0.1, 0, 0]), feet]), 0.01), -1.5


@pytest.mark.parametrize("create_statue", [create_statue_on_pedestal, create_statue_on_feet])
@pytest.mark.parametrize("rotation_degrees", [(25, 10, 70), (-8, -33, 0)])
def test_tilted_statue_is_stood_on_its_base(create_statue, rotation_degrees):
    statue, base_height = create_statue()
    tilt = np.eye(4)
    tilt[:3, :3] = Rotation.from_euler("xyz", rotation_degrees, degrees=True).as_matrix()
    tilted = transform_splats(statue, tilt)
    leveled = transform_splats(tilted, compute_leveling(tilted, Z_AXIS).matrix)
    assert leveled.positions[:, 2] == pytest.approx(statue.positions[:, 2] - base_height, abs=0.25)
    assert np.ptp(leveled.positions[:, 2] - statue.positions[:, 2]) < 0.03


@pytest.mark.parametrize("points", [create_directions(5000), np.random.default_rng(0).normal(size=(5000, 3))])
def test_scan_without_a_base_is_not_leveled(points):
    with pytest.raises(SplatwardError, match="No ground was found"):
        compute_leveling(create_gaussians(points, 0.01), Z_AXIS)


def test_clean_command_deletes_what_it_is_told_to_and_keeps_every_other_bit(ball, tmp_path):
    arguments = ["--crop", "2,2,2,-2,-2,0", "--opacity-below", "0.5"]
    assert main(["clean", str(tmp_path / "ball.ply"), "-o", str(tmp_path / "out.ply"), *arguments]) == 0
    is_kept = (ball.rows["z"] >= 0) & (ball.rows["opacity"] >= 0) & ball.valid_mask
    assert read_splats(tmp_path / "out.ply").rows.tobytes() == ball.rows[is_kept].tobytes()


@pytest.mark.parametrize(
    ("settings", "expected_state"),
    [
        ({"exposure": 1}, "changed"),
        ({"count": 99}, "changed"),
        ({"crop": (0, 0, 0, 9, 9, 9)}, "changed"),
        ({"level": True}, "protected"),
    ],
)
def test_clean_keeps_a_protection_only_under_a_rigid_transform(settings, expected_state, tmp_path):
    write_splats(
        mark_protected(create_statue_on_feet()[0].with_up("+z"), draft=False, grade="weak"), tmp_path / "a.ply"
    )
    result = splatward.clean(tmp_path / "a.ply", tmp_path / "b.ply", **settings)
    cleaned = read_splats(tmp_path / "b.ply")
    assert get_protection_state(cleaned) == expected_state
    assert any("weak" in comment for comment in cleaned.comments) == (expected_state == "protected")
    assert any("no longer counts as protected" in text for text in result.notices) == (expected_state == "changed")


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({}, "nothing to do"),
        ({"haze": 2}, "no effect without `floaters`"),
        ({"exposur": 1}, "no setting 'exposur'"),
        ({"count": 0}, "count must be"),
        ({"crop": (5, 5, 5, 6, 6, 6)}, "nothing would be left"),
    ],
)
def test_clean_refuses_bad_settings_and_writes_nothing(ball, settings, expected_message, tmp_path):
    with pytest.raises(SplatwardError, match=expected_message):
        splatward.clean(tmp_path / "ball.ply", tmp_path / "out.ply", **settings)
    assert not (tmp_path / "out.ply").exists()
