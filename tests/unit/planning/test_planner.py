"""Where the automatic cameras stand, in generated scenes whose layout is known."""

import numpy as np
import pytest
from plyfile import PlyData, PlyElement
from scipy.spatial.transform import Rotation

from helpers import layouts
from splatward.cli.demo import create_vase
from splatward.planning.planner import create_plan, measure_rig
from splatward.planning.proxy import SceneProxy
from splatward.planning.search_views import extend_cameras
from splatward.planning.visible_surface import find_visible_surface
from splatward.protection.camera_sampler import CameraSampler
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward_core import Camera, ProtectSettings, create_automatic_rig, read_splats
from splatward_core.formats.cameras.ply_camera import read_embedded_camera
from splatward_core.scene.camera_rig import MIN_COVERAGE, CameraRig
from splatward_core.scene.transforms import transform_splats

UP = np.array([0, 0, 1.0])
CORRIDOR_EXTENTS = np.array([20, 2, 2.6])
PHOTO_POSITION = np.array([1.0, 2.0, -3.0])


def get_positions(cameras):
    return np.array([camera.position for camera in cameras])


def is_inside(cameras, extents):
    positions = get_positions(cameras)
    return ((positions > 0) & (positions < extents)).all()


def compute_shown_mask(splats, cameras):
    """Return which Gaussians have a summed blend weight of over 0.03 px in `cameras` at 64 px."""
    gaussians = Gaussians.from_splats(splats)
    areas = np.zeros(len(splats))
    for camera in cameras:
        view = compute_blend_weights(gaussians, camera.with_resolution(64))
        areas[view.gaussian_ids.numpy()] += view.weight_sums[:, 0].numpy()
    return areas > 0.03


@pytest.fixture(scope="module")
def room():
    return layouts.create_subject_in_room()


@pytest.fixture(scope="module")
def room_plan(room):
    return create_plan(room)


def test_subject_in_a_room_is_seen_from_every_side(room, room_plan):
    rig = room_plan.rig
    assert is_inside(rig.training + rig.held_out, layouts.ROOM_EXTENTS)
    assert compute_shown_mask(room, rig.training)[: layouts.SUBJECT_COUNT].mean() > 0.9
    assert rig.coverage > 0.9


def test_planned_views_include_close_and_distant_ones(room_plan):
    distances = np.linalg.norm(get_positions(room_plan.rig.training) - layouts.SUBJECT_CENTER, axis=1)
    assert distances.min() < 0.8
    assert distances.max() > 2


def test_held_out_cameras_are_not_training_cameras(room_plan):
    offsets = get_positions(room_plan.rig.training)[:, None] - get_positions(room_plan.rig.held_out)
    assert offsets.shape[1] == 4
    assert np.linalg.norm(offsets, axis=2).min() > 0.01


def test_plan_follows_the_pose_and_ignores_colors(room, room_plan):
    matrix = np.eye(4)
    matrix[:3, :3] = 2.5 * Rotation.from_euler("xy", [90, 37], degrees=True).as_matrix()  # turns +Z into -Y
    matrix[:3, 3] = (3, -7, 11)
    moved_room = transform_splats(room.with_base_colors(np.zeros((len(room), 3))), matrix).with_up("-y")
    expected = get_positions([camera.with_transform(matrix) for camera in room_plan.rig.training])
    assert get_positions(create_plan(moved_room).rig.training) == pytest.approx(expected, abs=1e-3)


def test_cameras_outside_thin_walls_do_not_cover_the_inside(room, room_plan):
    orbit = create_automatic_rig(room, "object")
    assert compute_shown_mask(room, orbit.training)[layouts.SUBJECT_COUNT :].mean() > 0.9
    assert measure_rig(room, orbit, room_plan).coverage < MIN_COVERAGE / 2


def test_cameras_are_inside_a_corridor():
    rig = create_plan(layouts.create_box(CORRIDOR_EXTENTS, 7000, 0.12)).rig
    assert is_inside(rig.training + rig.held_out, CORRIDOR_EXTENTS)


def test_whole_mast_is_seen_from_above_the_ground():
    ground = layouts.create_block((-8, -8, 0), (8, 8, 0), 3600, 0.22)
    splats = layouts.create_block((-0.3, -0.3, 0), (0.3, 0.3, 60), 400, 0.22).concatenate(ground)
    top_mask = splats.positions[:, 2] > 50
    rig = create_plan(splats).rig
    assert not compute_shown_mask(splats, create_automatic_rig(splats).training)[top_mask].any()
    assert compute_shown_mask(splats, rig.training)[top_mask].mean() > 0.9
    assert get_positions(rig.training + rig.held_out)[:, 2].min() > 0


def test_no_camera_is_under_a_flat_plot():
    vegetation = layouts.create_block((-2.4, -2.4, 0), (2.4, 2.4, 0.8), 1500, 0.1)
    rig = create_plan(layouts.create_block((-3, -3, 0), (3, 3, 0), 1500, 0.1).concatenate(vegetation)).rig
    assert get_positions(rig.training + rig.held_out)[:, 2].min() > 0


def test_orbit_is_not_kept_if_it_passes_under_an_uncaptured_base():
    # As in a scan, the top has fine Gaussians, and those behind it are large.
    top = layouts.create_block((-2, -2, 0.1), (2, 2, 0.8), 2000, 0.04)
    splats = top.concatenate(layouts.create_block((-2, -2, 0), (2, 2, 0), 200, 0.25))
    assert get_positions(create_automatic_rig(splats).training)[:, 2].min() < -1
    rig = create_plan(splats).rig
    assert get_positions(rig.training + rig.held_out)[:, 2].min() > 0


def test_subject_under_a_distant_sky_is_seen_close_up():
    subject = layouts.create_sphere(np.array([0, 0, 0.5]), 0.5, 1500, 0.03)
    ground = layouts.create_block((-2, -2, 0), (2, 2, 0), 1000, 0.08)
    sky = layouts.create_sphere(np.zeros(3), 300, 400, 30)
    rig = create_plan(subject.concatenate(ground).concatenate(sky)).rig
    assert np.median(np.linalg.norm(get_positions(rig.training), axis=1)) < 4


def test_search_cameras_are_extended_until_they_show_the_room(room, room_plan):
    candidates = room_plan.rig.training
    first_cameras = candidates[-2:]
    cameras = extend_cameras(room, first_cameras, candidates, max_count=48)
    assert cameras[:2] == first_cameras
    assert compute_shown_mask(room, first_cameras).mean() < 0.5
    assert compute_shown_mask(room, cameras).mean() > 0.85
    assert len(cameras) < len(candidates)
    assert len(extend_cameras(room, first_cameras, candidates, max_count=4)) == 4


def test_six_search_cameras_are_enough_for_an_object():
    sphere = layouts.create_sphere(np.zeros(3), 1, 1000, 0.1)
    orbit = create_automatic_rig(sphere, "object").training
    assert extend_cameras(sphere, orbit[::4], orbit, max_count=48) == orbit[::4]


def test_hollow_object_keeps_its_orbit():
    vase = create_vase(3000)
    assert np.array_equal(
        get_positions(create_plan(vase).rig.training), get_positions(create_automatic_rig(vase).training)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("count", "extent", "size"), [(1, 1, 0.1), (50, 0, 0.1), (50, 1, 1e-18)])
def test_degenerate_asset_gets_cameras(count, extent, size):
    rig = create_plan(layouts.create_block(-extent, extent, count, size)).rig
    assert np.isfinite(get_positions(rig.training + rig.held_out)).all()


def write_relief(path, focal_length=500):
    """Write a wall with the camera that photographed it, in the PLY elements that Apple's SHARP uses."""
    relief = layouts.create_block(
        PHOTO_POSITION + np.array([-3, -2, 5]), PHOTO_POSITION + np.array([3, 2, 5]), 800, 0.12
    )
    world_to_camera = np.eye(4)
    world_to_camera[:3, 3] = -PHOTO_POSITION
    arrays = {
        "extrinsic": world_to_camera.astype("f4"),
        "intrinsic": np.array([focal_length, 0, 320, 0, focal_length, 240, 0, 0, 1], "f4"),
        "image_size": np.array([640, 480], "u4"),
    }
    elements = [PlyElement.describe(array.ravel().view([(name, array.dtype)]), name) for name, array in arrays.items()]
    PlyData([PlyElement.describe(relief.rows, "vertex"), *elements]).write(path)
    return path


def test_cameras_stay_near_the_embedded_camera(tmp_path):
    rig = create_plan(read_splats(write_relief(tmp_path / "photo.ply"))).rig
    assert rig.training[0].position == pytest.approx(PHOTO_POSITION)
    assert rig.training[0].fx / rig.training[0].width == pytest.approx(500 / 640)
    assert np.linalg.norm(get_positions(rig.training + rig.held_out) - PHOTO_POSITION, axis=1).max() < 1.5


@pytest.mark.parametrize("focal_length", [0, np.nan])
def test_invalid_embedded_camera_is_ignored(tmp_path, focal_length):
    assert read_embedded_camera(read_splats(write_relief(tmp_path / "photo.ply", focal_length))) is None


def test_proxy_of_a_large_asset_occludes_as_the_asset_does():
    wall = layouts.create_block((-1, -1, 0), (1, 1, 0), 160_000, 0.002)
    proxy = SceneProxy.from_splats(wall)
    camera = Camera.from_look_at(np.array([0, 0, 0.2]), np.zeros(3), np.array([0, 1.0, 0]), size=256)
    assert len(proxy) < len(wall) / 3
    assert proxy.multiplicities.sum() == pytest.approx(len(wall), rel=0.02)
    expected = float(render(Gaussians.from_splats(wall), camera)[1].mean())
    assert float(render(proxy.gaussians, camera)[1].mean()) == pytest.approx(expected, abs=0.08)


def test_sampler_stays_in_the_room_and_crops_only_visible_surfaces():
    hidden_block = layouts.create_block((25, -1, 0), (26, 3, 2), 4000, 0.05)
    splats = layouts.create_box(CORRIDOR_EXTENTS, 7000, 0.12).concatenate(hidden_block)
    proxy = SceneProxy.from_splats(splats)
    camera = Camera.from_look_at(np.array([1, 0.5, 1.3]), np.array([20, 1, 1.3]), UP, fov=60)
    surface = find_visible_surface(proxy, camera)
    sampler = CameraSampler([camera], splats.positions, 512, 8, np.random.default_rng(0))
    assert not is_inside([sampler.sample_camera() for _ in range(50)], CORRIDOR_EXTENTS)
    sampler.find_surface = lambda _: surface
    assert is_inside([sampler.sample_camera() for _ in range(50)], CORRIDOR_EXTENTS)
    assert np.mean(surface.points[:, 0] > 21) < 0.01


@pytest.mark.parametrize(
    ("settings", "camera_count", "required_view_count", "expected"),
    [
        ({}, 300, None, 200),
        ({}, 72, 72, 600),
        ({}, 300, 72, 600),
        ({}, 3, 72, 200),
        ({"draft": True}, 72, 72, 24),
        ({"steps": 50}, 72, 72, 50),
    ],
)
def test_default_step_count_follows_the_required_views(settings, camera_count, required_view_count, expected):
    rig = CameraRig([None] * camera_count, [], "given", required_view_count=required_view_count)
    assert ProtectSettings(**settings).compute_step_count(rig) == expected
