"""Selecting, recoloring and deleting a part of an asset."""

import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers import tiny_models
from helpers.scenes import create_ball_columns, write_ply
from splatward.cli import main
from splatward.models.owl_vit import load_detector
from splatward.models.sam.sam2 import Sam2Segmenter, load_any_segmenter
from splatward.models.sam.segmenter import SamPrompt, load_segmenter
from splatward.rendering import Gaussians, render
from splatward_core import Camera, SelectionSettings, Splats, SplatwardError, read_splats, write_cameras

UP = np.array([0, -1.0, 0])
IDENTITY_QUATERNION = [1, 0, 0, 0]
RIGHT_HALF_BOX = (0, -9, -9, 9, 9, 9)
SNOWMAN_RECTANGLE = (62, 22, 194, 230)
BLUE = (0, 0.4, 0.8)
HEAD_CENTER = (0, -1.4, 0)
HEAD_ROW_COUNT = 3000


class Snowman(NamedTuple):
    scene: Path
    cameras_path: Path
    camera: Camera
    head_pixel: tuple[float, float]


def create_sphere(center, radius, color, count):
    """Return a shaded sphere, with a tenth of its Gaussians hidden in its interior."""
    directions = np.random.default_rng(0).normal(size=(count, 3))
    normals = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    positions = normals * radius * np.where(np.arange(count) % 10, 1, 0.6)[:, None] + center
    colors = np.array(color) * (0.75 - 0.25 * normals[:, 1:2])
    log_scales = np.full((count, 3), np.log(2.6 * radius / count**0.5))
    quaternions = np.tile(IDENTITY_QUATERNION, (count, 1))
    return Splats.from_arrays(positions, quaternions, log_scales, np.full(count, 4), colors)


@pytest.fixture
def snowman(tmp_path):
    """A red head, whose rows come first, on a light body, and a camera in front of it."""
    head = create_sphere(HEAD_CENTER, 0.55, (0.9, 0.1, 0.1), HEAD_ROW_COUNT)
    body = create_sphere((0, 0, 0), 0.9, (0.9, 0.9, 1), 6000)
    splatward.write_splats(head.concatenate(body), tmp_path / "snowman.ply")
    camera = Camera.from_look_at(np.array([0, -1, -5.0]), np.array([0, -0.5, 0]), UP, size=256)
    write_cameras([camera], tmp_path / "camera.json")
    head_pixel = tuple(camera.project(np.array([HEAD_CENTER]))[0][0])
    return Snowman(tmp_path / "snowman.ply", tmp_path / "camera.json", camera, head_pixel)


@pytest.fixture
def _short_orbit(monkeypatch):
    monkeypatch.setattr("splatward.editing.part_tracking.ORBIT_ANGLES", ((65, 20), (-65, 20), (130, 20), (-140, 20)))


def select_on_snowman(snowman, **settings):
    """Return the selected fraction of the head and of the body."""
    mask_path = snowman.scene.with_name("part.npy")
    splatward.select(snowman.scene, mask_path, cameras=snowman.cameras_path, **settings)
    mask = np.load(mask_path)
    return mask[:HEAD_ROW_COUNT].mean(), mask[HEAD_ROW_COUNT:].mean()


@pytest.mark.slow
@pytest.mark.usefixtures("_short_orbit")
def test_click_with_pretrained_sam_selects_the_whole_part(snowman, tmp_path):
    splatward.select(snowman.scene, tmp_path / "head.npy", cameras=snowman.cameras_path, click=snowman.head_pixel)
    mask = np.load(tmp_path / "head.npy")
    assert mask[:HEAD_ROW_COUNT].mean() > 0.9
    assert mask[HEAD_ROW_COUNT:].mean() < 0.02
    splatward.delete(snowman.scene, tmp_path / "body.ply", mask=tmp_path / "head.npy")
    remaining = read_splats(tmp_path / "body.ply")
    assert remaining.rows.tobytes() == read_splats(snowman.scene).rows[~mask].tobytes()
    assert remaining.positions[:, 1].min() > -1.1


@pytest.mark.slow
@pytest.mark.usefixtures("_short_orbit")
def test_subtract_click_removes_its_part_without_encoding_a_view(snowman, monkeypatch):
    assert min(select_on_snowman(snowman, rectangle=SNOWMAN_RECTANGLE)) > 0.9
    monkeypatch.delattr(Sam2Segmenter, "embed_image")
    head, body = select_on_snowman(snowman, rectangle=SNOWMAN_RECTANGLE, subtract_click=snowman.head_pixel)
    assert head < 0.1
    assert body > 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("_short_orbit")
def test_subtract_click_alone_removes_its_part_from_a_box(snowman):
    head, body = select_on_snowman(snowman, box=RIGHT_HALF_BOX, subtract_click=snowman.head_pixel)
    assert head < 0.05
    assert body == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_each_click_in_the_terminal_adds_a_part(snowman, tmp_path):
    arguments = ["select", snowman.scene, "-o", tmp_path / "part.npy", "--cameras", snowman.cameras_path, "--no-track"]
    assert main([*map(str, arguments), "--click", "{},{}".format(*snowman.head_pixel), "--click", "128,160"]) == 0
    mask = np.load(tmp_path / "part.npy")
    is_front = read_splats(snowman.scene).positions[:, 2] < -0.3
    assert mask[:HEAD_ROW_COUNT][is_front[:HEAD_ROW_COUNT]].mean() > 0.9
    assert mask[HEAD_ROW_COUNT:][is_front[HEAD_ROW_COUNT:]].mean() > 0.9


@pytest.mark.slow
def test_sam_2_outlines_the_clicked_part_of_a_wide_image(snowman):
    camera = snowman.camera.with_crop(-128, 0, 448, 256)
    gaussians = Gaussians.from_splats(read_splats(snowman.scene))
    expected = render(gaussians.take(torch.arange(HEAD_ROW_COUNT)), camera)[1][..., 0] > 0.5
    segmenter = load_any_segmenter(SelectionSettings.sam)
    embedding = segmenter.embed_image(render(gaussians, camera, (0.5, 0.5, 0.5))[0])
    x, y = snowman.head_pixel
    masks = segmenter.predict_mask_logits(embedding, SamPrompt(((x + 128, y),))).logits.cpu() > 0
    assert ((masks & expected).sum((1, 2)) / (masks | expected).sum((1, 2))).max() > 0.85


def test_sam_setting_accepts_the_first_architecture(snowman, tmp_path):
    tiny_models.create_sam().save_pretrained(tmp_path / "sam")
    assert sum(select_on_snowman(snowman, rectangle=SNOWMAN_RECTANGLE, sam=tmp_path / "sam", track=False)) > 0


def test_pretrained_detector_locates_a_text_query(snowman):
    gaussians = Gaussians.from_splats(read_splats(snowman.scene))
    image = render(gaussians, snowman.camera.with_crop(0, 0, 200, 256), (0.5, 0.5, 0.5))[0]
    detector = load_detector("google/owlvit-base-patch32")
    _, (left, top, right, bottom) = detector.detect_box(detector.embed_image(image), detector.embed_query("a red ball"))
    assert ((left + right) / 2, (top + bottom) / 2) == pytest.approx(snowman.head_pixel, abs=8)


def test_segment_anything_checkpoint_gives_the_masks_of_that_package(tmp_path, monkeypatch):
    # segment_anything imports torchvision, which this test does not use.
    for suffix in ("", ".ops", ".ops.boxes", ".transforms", ".transforms.functional"):
        monkeypatch.setitem(sys.modules, f"torchvision{suffix}", MagicMock())
    from segment_anything.build_sam import _build_sam

    monkeypatch.undo()
    torch.manual_seed(0)
    reference_model = _build_sam(32, 2, 2, [1])
    for name, parameter in reference_model.named_parameters():
        if "pos" in name or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    torch.save(reference_model.state_dict(), tmp_path / "sam.pth")
    image = torch.rand(1024, 1024, 3)
    model_input = {
        "image": 255 * image.permute(2, 0, 1),
        "point_coords": torch.tensor([[[300.0, 500]]]),
        "point_labels": torch.ones(1, 1),
        "original_size": (1024, 1024),
    }
    expected = reference_model([model_input], multimask_output=True)[0]

    monkeypatch.setattr("splatward.models.sam.segmenter.select_model_dtype", lambda device: torch.float32)
    segmenter = load_segmenter(str(tmp_path / "sam.pth"))
    logits, scores = segmenter.predict_mask_logits(segmenter.embed_image(image), SamPrompt(((300, 500),)))
    torch.testing.assert_close(scores.cpu(), expected["iou_predictions"][0], atol=1e-3, rtol=0)
    assert ((logits.cpu() > 0) == expected["masks"][0]).float().mean() > 0.995


def test_mask_image_selects_the_visible_gaussians_under_it(snowman, tmp_path):
    pixels = np.zeros((512, 512), "u1")
    pixels[:, 256:] = 255
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    splatward.select(snowman.scene, tmp_path / "mask.npy", cameras=snowman.cameras_path, mask=tmp_path / "mask.png")
    x, _, z = read_splats(snowman.scene).positions[np.load(tmp_path / "mask.npy")].T
    assert len(x) > 1000
    assert x.min() > -0.12
    assert np.mean(z < 0.1) > 0.97


def test_mask_image_selects_a_single_layer_of_gaussians(tmp_path):
    positions = np.stack([*np.mgrid[-1:1:20j, -1:1:20j].reshape(2, -1), np.zeros(400)], axis=1)
    quaternions = np.tile(IDENTITY_QUATERNION, (400, 1))
    wall = Splats.from_arrays(positions, quaternions, np.full((400, 3), -2.9), np.full(400, 2), np.full((400, 3), 0.5))
    splatward.write_splats(wall, tmp_path / "wall.ply")
    cameras_path = tmp_path / "camera.json"
    write_cameras([Camera.from_look_at(np.array([0.3, 0, -4]), np.zeros(3), UP, size=64)], cameras_path)
    Image.new("L", (64, 64), 255).save(tmp_path / "mask.png")
    splatward.select(tmp_path / "wall.ply", tmp_path / "mask.npy", cameras=cameras_path, mask=tmp_path / "mask.png")
    assert np.load(tmp_path / "mask.npy").all()


@pytest.fixture
def recolored(scene, tmp_path):
    splatward.recolour(scene, tmp_path / "recolored.ply", box=RIGHT_HALF_BOX, colour=BLUE)
    return read_splats(tmp_path / "recolored.ply")


def test_recolor_changes_only_the_colors_inside_the_box(recolored, scene):
    original = read_splats(scene)
    is_outside = original.positions[:, 0] < 0
    assert recolored.rows[is_outside].tobytes() == original.rows[is_outside].tobytes()
    assert np.array_equal(recolored.positions, original.positions)
    assert np.array_equal(recolored.opacity_logits, original.opacity_logits)


def test_mask_file_indexes_invalid_rows_too(tmp_path):
    values = create_ball_columns()
    values["x"][0] = np.nan
    scene = write_ply(tmp_path / "scene.ply", values)
    np.save(tmp_path / "mask.npy", np.arange(300) == 5)
    splatward.delete(scene, tmp_path / "trimmed.ply", mask=tmp_path / "mask.npy")
    expected = np.delete(read_splats(scene).rows, 5)
    assert read_splats(tmp_path / "trimmed.ply").rows.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "No part is chosen"),
        ({"mask": np.zeros(300, bool)}, "mask is empty"),
        ({"mask": np.ones(7, bool)}, "mask of another scene"),
        ({"mask": np.array([None] * 300)}, "is not a mask"),
        ({"mask": np.ones(300, bool)}, "nothing would be left"),
        ({"click": (1, 1), "gt_view": 0}, "empty background"),
        ({"click": (600, 1), "gt_view": 0}, r"click=\(600, 1\) is outside view 0"),
        ({"subtract_click": [(9, 9), (1, 600)], "gt_view": 0}, r"subtract_click=\(1, 600\) is outside view 0"),
        ({"click": [(1, 2), (3,)]}, "click must be numbers X,Y"),
        ({"click": (256, 256)}, "needs the number of its view"),
        ({"rectangle": (0, 0, 300, 300), "gt_view": 0, "sam": "ball.ply"}, "does not hold a SAM"),
    ],
)
def test_invalid_selection_raises_and_writes_nothing(settings, message, scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "mask" in settings:
        np.save("mask.npy", settings["mask"])
        settings = {"mask": "mask.npy"}
    with pytest.raises(SplatwardError, match=message):
        splatward.delete(scene, "trimmed.ply", **settings)
    assert not (tmp_path / "trimmed.ply").exists()
