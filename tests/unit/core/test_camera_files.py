"""COLMAP models and transforms.json, compared with the observations that the files themselves hold."""

import json
import struct

import numpy as np
import pytest

from helpers.producers import DATAPARSER_TRANSFORMS, DATASET_POSE, write_dataparser_transforms, write_transforms_json
from helpers.scenes import get_dataset_path
from splatward.execution.dispatch import pack_input
from splatward_core import FileFormatError, SplatwardError, read_cameras

CAMERAS_TEXT = "# a comment\r\n7 SIMPLE_RADIAL 200 100 50 90 40 0.1\r\n\r\n8 OPENCV 64 48 30 31 32 24 0 0 0 0\r\n"
IMAGES_TEXT = "# a comment\n2 1 0 0 0 1 2 3 7 my photo b.jpg\n\n1 0 0 1 0 0 0 5 8 a.jpg\n1.5 2 -1 3 4 -1 5 6 7 8 9 10\n"
SWAPPED_AXES = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])


def write_text_files(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text)


def read_colmap_points(path):
    """Return the position of each point in a points3D.bin, by id."""
    layout = struct.Struct("<Q3d11xQ")
    data = path.read_bytes()
    positions = {}
    offset = 8
    while offset < len(data):
        point_id, *position, track_length = layout.unpack_from(data, offset)
        positions[point_id] = position
        offset += layout.size + 8 * track_length
    return positions


def read_first_colmap_image(path):
    """Return the name and the observations of the first image in an images.bin."""
    data = path.read_bytes()
    name_start = 72
    name_end = data.index(b"\0", name_start)
    (count,) = struct.unpack_from("<Q", data, name_end + 1)
    observations = np.frombuffer(data, [("pixel", "<f8", 2), ("point_id", "<i8")], count, name_end + 9)
    return data[name_start:name_end].decode(), observations


@pytest.mark.dataset
def test_binary_model_projects_points_to_colmaps_observations():
    directory = get_dataset_path("cameras/colmap_bin_vesta")
    positions = read_colmap_points(directory / "points3D.bin")
    image_name, observations = read_first_colmap_image(directory / "images.bin")
    observations = observations[np.isin(observations["point_id"], list(positions))]
    cameras = read_cameras(directory)
    camera = next(camera for camera in cameras if image_name.startswith(camera.name))
    actual, _ = camera.project(np.array([positions[point_id] for point_id in observations["point_id"]]))
    assert len(cameras) == 4
    assert len(observations) > 100
    assert np.median(np.abs(actual - observations["pixel"])) < 1


@pytest.mark.dataset
def test_text_model_is_sorted_by_image_name():
    cameras = read_cameras(get_dataset_path("cameras/colmap_text_unsorted/images.txt"))
    actual = [(camera.name, camera.width, camera.fy) for camera in cameras]
    assert actual == [("aaa", 1024, 600), ("bbb", 4056, 2332.47), ("ccc", 800, 500)]


@pytest.mark.parametrize("images_text", [IMAGES_TEXT, IMAGES_TEXT.replace("\n\n", "\n")])
def test_text_model_is_found_under_its_project_directory(images_text, tmp_path):
    (tmp_path / "sparse/0").mkdir(parents=True)
    (tmp_path / "sparse/0/cameras.txt").write_bytes(CAMERAS_TEXT.encode("utf-8-sig"))
    (tmp_path / "sparse/0/images.txt").write_text(images_text)
    first, second = read_cameras(tmp_path)
    assert first.fy == 31
    assert first.position.tolist() == [0, 0, 5]
    assert second.name == "my photo b"
    assert second.project(np.array([[0.0, -2, -1]]))[0].tolist() == [[115, 40]]


@pytest.mark.dataset
def test_nerf_synthetic_camera_faces_the_origin_with_z_up():
    (camera,) = read_cameras(get_dataset_path("cameras/nerf_lego"))
    origin_pixel, upper_pixel = camera.project(np.array([[0, 0, 0], [0, 0, 0.5]]))[0]
    assert origin_pixel == pytest.approx([400, 400], abs=0.1)
    assert upper_pixel[1] < 390
    assert camera.fx == pytest.approx(1111.11, abs=0.01)


def test_frame_intrinsics_override_the_top_level_ones(tmp_path):
    frame = {"file_path": "images\\a.png", "transform_matrix": np.eye(4).tolist()}
    frames = [frame, frame | {"fl_x": 10, "fl_y": 20, "w": 40}]
    transforms = {"fl_x": 100, "w": 80.0, "h": 60, "cx": 30, "cy": 20, "frames": frames}
    (tmp_path / "t.json").write_text(json.dumps(transforms))
    first, second = read_cameras(tmp_path / "t.json")
    assert first.name == "a"
    assert first.project(np.array([[1.0, 1, -10]]))[0].tolist() == [[40, 10]]
    assert (second.width, second.fx, second.fy) == (40, 10, 20)


def test_intrinsics_may_be_written_as_strings(tmp_path):
    (camera,) = read_cameras(write_transforms_json(tmp_path, w="64", fl_x="60.5"))
    assert (camera.width, camera.fx) == (64, 60.5)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no cameras"),
        ({"cameras.txt": CAMERAS_TEXT.replace("OPENCV", "SPHERE"), "images.txt": IMAGES_TEXT}, "SPHERE, is not known"),
        ({"cameras.txt": "", "images.txt": IMAGES_TEXT}, r"uses camera 8, which cameras\.txt does not list"),
        ({"cameras.txt": CAMERAS_TEXT, "images.txt": ""}, r"images\.txt lists no images"),
        ({"cameras.txt": "8 PINHOLE wide 48", "images.txt": ""}, "width of COLMAP camera 8 .* not 'wide'"),
        ({"cameras.txt": "8 PINHOLE 64 48 30", "images.txt": IMAGES_TEXT}, "has 1 parameters, and PINHOLE has 4"),
        ({"cameras.bin": "\x7f" * 20, "images.bin": ""}, "ends inside camera 0"),
        ({"transforms.json": '{"frames": [{"transform_matrix": [[1]]}]}'}, "needs 'fl_x'"),
        ({"transforms.json": '{"fl_x": [], "frames": [{}]}'}, r"'fl_x' of frame 0 must be a number, not \[\]"),
        ({"transforms.json": '{"camera_angle_x": 50, "frames": [{}]}'}, "'camera_angle_x' .* radians, not 50"),
    ],
)
def test_invalid_cameras_are_refused_with_the_cause(files, message, tmp_path):
    write_text_files(tmp_path, files)
    with pytest.raises(FileFormatError, match=message):
        read_cameras(tmp_path)


def test_missing_file_of_a_colmap_model_is_named(tmp_path):
    (tmp_path / "cameras.txt").write_text(CAMERAS_TEXT)
    with pytest.raises(SplatwardError, match=r"images\.txt does not exist"):
        read_cameras(tmp_path)


@pytest.mark.parametrize("suffix", ["txt", "bin"])
@pytest.mark.parametrize(
    ("model_id", "model_name", "parameters", "expected_fy"),
    [
        (12, "SIMPLE_DIVISION", (50, 30, 20, -0.1), 50),
        (13, "DIVISION", (50, 60, 30, 20, -0.1), 60),
        (14, "SIMPLE_FISHEYE", (50, 30, 20), 50),
        (15, "FISHEYE", (50, 60, 30, 20), 60),
        (16, "EUCM", (50, 60, 30, 20, 0.5, 1), 60),
        (18, "SKEWED_PINHOLE", (50, 60, 30, 20, 0.1), 60),
    ],
)
def test_camera_models_of_colmap_4_are_read(model_id, model_name, parameters, expected_fy, suffix, tmp_path):
    # An unused panorama follows the camera, and a wrong parameter count would misread it.
    text_record = f"1 {model_name} 64 48 {' '.join(map(str, parameters))}\n"
    binary_record = struct.pack(f"<IiQQ{len(parameters)}d", 1, model_id, 64, 48, *parameters)
    files = {
        "cameras.txt": f"{text_record}2 EQUIRECTANGULAR 64 32 64 32".encode(),
        "images.txt": b"1 1 0 0 0 0 0 3 1 a.jpg\n",
        "cameras.bin": struct.pack("<Q", 2) + binary_record + struct.pack("<IiQQ2d", 2, 17, 64, 32, 64, 32),
        "images.bin": struct.pack("<QI7dI6sQ", 1, 1, 1, 0, 0, 0, 0, 0, 3, 1, b"a.jpg", 0),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (camera,) = read_cameras(tmp_path / f"cameras.{suffix}")
    assert (camera.fx, camera.fy, camera.cx, camera.cy) == (50, expected_fy, 30, 20)


@pytest.mark.parametrize(
    "files",
    [
        {"cameras.txt": "1 EQUIRECTANGULAR 64 32 64 32", "images.txt": "1 1 0 0 0 0 0 3 1 a.jpg"},
        {"transforms.json": '{"camera_model": "EQUIRECTANGULAR", "frames": [{}]}'},
    ],
)
def test_panorama_is_refused_as_a_panorama(files, tmp_path):
    write_text_files(tmp_path, files)
    with pytest.raises(SplatwardError, match="is a panorama"):
        read_cameras(tmp_path)


def assert_camera_is_in_exported_axes(camera):
    assert camera.position == pytest.approx([0.1, -3.8, 0.3])
    assert camera.rotation[:, 2] == pytest.approx([0, 1, 0])


@pytest.mark.parametrize("directory_name", ["data", "exports"])
def test_dataparser_transform_is_found_beside_the_cameras_or_the_scene(directory_name, tmp_path):
    path = write_transforms_json(tmp_path / "data")
    (tmp_path / "exports").mkdir()
    write_dataparser_transforms(tmp_path / directory_name)
    assert_camera_is_in_exported_axes(*read_cameras(path, tmp_path / "exports/splat.ply"))


def test_transform_that_ns_process_data_applied_is_not_applied_twice(tmp_path):
    path = write_transforms_json(tmp_path, SWAPPED_AXES @ DATASET_POSE, applied_transform=SWAPPED_AXES[:3].tolist())
    write_dataparser_transforms(tmp_path)
    assert_camera_is_in_exported_axes(*read_cameras(path))


def test_legacy_dataset_is_assumed_to_have_swapped_axes(tmp_path):
    path = write_transforms_json(tmp_path, SWAPPED_AXES @ DATASET_POSE)
    (tmp_path / "colmap/sparse/0").mkdir(parents=True)
    write_dataparser_transforms(tmp_path)
    assert_camera_is_in_exported_axes(*read_cameras(path))


def test_dataparser_transform_applies_to_a_colmap_model(tmp_path):
    (tmp_path / "cameras.txt").write_text("1 SIMPLE_PINHOLE 64 48 60 32 24")
    (tmp_path / "images.txt").write_text("1 0 1 0 0 0 0 40 1 a.jpg")
    write_dataparser_transforms(tmp_path)
    assert_camera_is_in_exported_axes(*read_cameras(tmp_path))


def test_dataparser_transform_does_not_apply_to_a_trainers_cameras_json(tmp_path):
    entry = {"width": 64, "height": 48, "fx": 60, "fy": 60, "position": [1, 2, 3], "rotation": np.eye(3).tolist()}
    (tmp_path / "cameras.json").write_text(json.dumps([entry]))
    write_dataparser_transforms(tmp_path)
    assert read_cameras(tmp_path)[0].position.tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", ["", "{}", json.dumps(DATAPARSER_TRANSFORMS | {"scale": -1})])
def test_damaged_dataparser_transform_is_named(text, tmp_path):
    (tmp_path / "dataparser_transforms.json").write_text(text)
    with pytest.raises(FileFormatError, match=r"dataparser_transforms\.json can't be used"):
        read_cameras(write_transforms_json(tmp_path))


def test_cameras_are_packed_for_a_server_in_the_exported_axes(scene, tmp_path):
    write_dataparser_transforms(scene.parent)
    packed_path = pack_input("cameras", write_transforms_json(tmp_path / "data"), tmp_path / "packed", scene, print)
    assert_camera_is_in_exported_axes(*read_cameras(packed_path))
