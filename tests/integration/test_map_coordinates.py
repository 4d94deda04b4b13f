"""Assets at map coordinates, where float32 has steps of half a unit."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

import splatward
from helpers.producers import make_spz, make_spz_glb, write_sog_chunk
from helpers.scenes import MAP_OFFSET, create_ball_columns, get_positions, move_to_map, write_ply
from splatward.engine.checkpoint import Checkpoint
from splatward.engine.progress import ProgressReporter
from splatward.jobs.common.context import JobContext
from splatward.jobs.common.original import OriginalAsset
from splatward.jobs.deliver import read_in_original_frame
from splatward_core import Camera, read_splats, write_cameras, write_splats

LOCAL_POSITIONS = get_positions(create_ball_columns())
OFFSET_TEXT = "(500000, -100, 5000000)"


@pytest.fixture
def map_scene(tmp_path):
    return write_ply(tmp_path / "map.ply", move_to_map(create_ball_columns()))


def measure_distance(positions, expected):
    """Return the largest distance from a point of `expected` to its nearest neighbor in `positions`."""
    return KDTree(positions).query(expected)[0].max()


def render_first_view(scene, directory, **options):
    return np.asarray(Image.open(splatward.render(scene, directory, resolution=48, **options).files[0]), int)


def test_automatic_rig_gives_the_image_of_the_asset_at_the_origin(scene, map_scene, tmp_path):
    expected = render_first_view(scene, tmp_path / "a")
    actual = render_first_view(map_scene, tmp_path / "b")
    assert np.abs(actual - expected).max() <= 1


def test_cameras_are_in_the_files_own_coordinates(scene, map_scene, tmp_path):
    up = np.array([0.0, -1, 0])
    position = np.array([0.3, -1.1, 3.2])
    write_cameras([Camera.from_look_at(position, np.zeros(3), up)], tmp_path / "local.json")
    write_cameras([Camera.from_look_at(position + MAP_OFFSET, MAP_OFFSET, up)], tmp_path / "map.json")
    expected = render_first_view(scene, tmp_path / "a", cameras=tmp_path / "local.json")
    actual = render_first_view(map_scene, tmp_path / "b", cameras=tmp_path / "map.json")
    assert np.abs(actual - expected).max() <= 1


def test_box_is_in_the_files_own_coordinates(map_scene, tmp_path):
    box = (MAP_OFFSET + np.array([[-2, -2, 0.1], [2, 2, 2]])).ravel().tolist()
    splatward.delete(map_scene, tmp_path / "b.ply", box=box, gt_view=0)
    expected_rows = read_splats(map_scene).rows[LOCAL_POSITIONS[:, 2] < 0.1]
    assert read_splats(tmp_path / "b.ply").rows.tobytes() == expected_rows.tobytes()


def test_rows_that_a_job_rewrites_keep_their_offset(map_scene, tmp_path):
    box = (MAP_OFFSET + np.array([[-2, -2, 0], [2, 2, 2]])).ravel().tolist()
    splatward.recolour(map_scene, tmp_path / "b.ply", box=box, colour=(1, 0, 0), gt_view=0)
    assert get_positions(read_splats(tmp_path / "b.ply").rows) - MAP_OFFSET == pytest.approx(LOCAL_POSITIONS, abs=1e-6)


@pytest.mark.parametrize("extension", ["compressed.ply", "sog", "spz", "splat", "glb"])
def test_packed_format_is_recentered_with_a_notice(extension, map_scene, tmp_path):
    result = splatward.convert(map_scene, tmp_path / f"b.{extension}")
    restored_offset = MAP_OFFSET if extension in ("compressed.ply", "sog", "glb") else 0
    assert measure_distance(get_positions(read_splats(result.files[0]).rows) - restored_offset, LOCAL_POSITIONS) < 2e-3
    assert OFFSET_TEXT in result.notices[-1]


def test_asset_near_the_origin_is_not_recentered(tmp_path):
    scene = write_ply(tmp_path / "a.ply", move_to_map(create_ball_columns(), (100, 0, 0)))
    splatward.convert(scene, tmp_path / "b.spz")
    assert read_splats(tmp_path / "b.spz").positions - (100, 0, 0) == pytest.approx(LOCAL_POSITIONS, abs=1e-4)


def test_padding_rows_do_not_decide_the_origin(tmp_path):
    padded = {name: np.pad(column, (0, 1000)) for name, column in move_to_map(create_ball_columns()).items()}
    assert read_splats(write_ply(tmp_path / "a.ply", padded)).with_local_origin().origin == tuple(MAP_OFFSET)


@pytest.mark.parametrize("extension", ["ply", "sog", "splat"])
def test_copy_is_aligned_with_the_original(extension, map_scene, tmp_path):
    progress = ProgressReporter(lambda status: None, lambda image: b"")
    context = JobContext({"scene": map_scene}, tmp_path, progress, Checkpoint(None, progress.add_notice))
    original, _ = OriginalAsset.load("scene", "object", context)
    (copy_path,) = splatward.convert(map_scene, tmp_path / f"b.{extension}").files
    gaussians = original.load_changed_copy(copy_path, progress).gaussians
    assert measure_distance(gaussians.means.cpu().numpy(), LOCAL_POSITIONS) < 2e-3


def test_sog_with_bounds_at_map_coordinates_is_read_in_doubles(tmp_path):
    write_sog_chunk(tmp_path / "scan", LOCAL_POSITIONS + MAP_OFFSET)
    assert get_positions(read_splats(tmp_path / "scan").rows) - MAP_OFFSET == pytest.approx(LOCAL_POSITIONS, abs=1e-4)


def test_glb_node_at_map_coordinates_is_applied_in_doubles(tmp_path):
    extensions = {"KHR_spz_gaussian_splats_compression": {"bufferView": 0}}
    (tmp_path / "a.glb").write_bytes(
        make_spz_glb(make_spz(LOCAL_POSITIONS), extensions, {"translation": [*MAP_OFFSET]})
    )
    positions = get_positions(read_splats(tmp_path / "a.glb").rows) * (-1, -1, 1)
    assert positions - MAP_OFFSET == pytest.approx(LOCAL_POSITIONS, abs=2e-4)


def test_info_gives_the_bounds_in_doubles(map_scene):
    expected = [LOCAL_POSITIONS.min(0), LOCAL_POSITIONS.max(0)]
    assert splatward.info(map_scene)["bounds"] - MAP_OFFSET == pytest.approx(np.array(expected), abs=1e-6)


@pytest.mark.network
@pytest.mark.usefixtures("in_process_worker")
def test_batch_gives_the_offset_that_it_subtracts(tmp_path):
    (tmp_path / "scans").mkdir()
    write_ply(tmp_path / "scans/a.ply", move_to_map(create_ball_columns()))
    result = splatward.batch(tmp_path / "scans", tmp_path / "sold", format="spz", resolution=32, steps=1, anyway=True)
    assert OFFSET_TEXT in result.notices[-1]


@pytest.mark.network
def test_protection_and_delivery_keep_each_position_bit_for_bit(map_scene, tmp_path):
    splatward.protect(map_scene, tmp_path / "b.ply", resolution=32, steps=1)
    splatward.deliver(tmp_path / "b.ply", tmp_path / "c.ply", anyway=True)
    assert np.array_equal(get_positions(read_splats(tmp_path / "c.ply").rows), LOCAL_POSITIONS + MAP_OFFSET)


@pytest.mark.parametrize("extension", ["sog", "spz", "splat"])
def test_delivery_is_read_in_the_originals_frame(extension, map_scene, tmp_path):
    splats = read_splats(map_scene, "+z").with_local_origin()
    write_splats(splats, tmp_path / f"b.{extension}")
    gaussians = read_in_original_frame(tmp_path / f"b.{extension}", splats, np.eye(4))
    assert measure_distance(gaussians.means.cpu().numpy(), LOCAL_POSITIONS) < 2e-3
