"""The grade that the protect job measures and stores, and that the evaluate job must repeat."""

import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers import tiny_models
from helpers.scenes import EFFECTIVE_PROTECTION_SETTINGS
from splatward.cli.demo import create_vase
from splatward.evaluation.metrics.mask_iou import MaskIouEvaluator, MaskIouMetrics
from splatward.evaluation.results import SectionResult, mark_not_measured
from splatward_core import Camera, Splats, SplatwardError, write_cameras

pytestmark = pytest.mark.network

INEFFECTIVE_SETTINGS = {"resolution": 32, "steps": 1, "budget": 1}


def read_marker(path):
    info = splatward.info(path)
    return info["protection"], info["grade"]


def create_room(points_per_side=18):
    """Return the six opaque walls of a cube of side 2, around a ball that holds most of the Gaussians."""
    rng = np.random.default_rng(0)
    coordinates = np.linspace(-1, 1, points_per_side)
    grid = np.stack(np.meshgrid(coordinates, coordinates), axis=-1).reshape(-1, 2)
    walls = np.concatenate([np.insert(grid, axis, side, axis=1) for axis in range(3) for side in (-1, 1)])
    directions = rng.normal(size=(3 * len(walls), 3))
    ball = 0.3 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    positions = np.concatenate([walls, ball])
    count = len(positions)
    log_scales = np.log(np.repeat([0.12, 0.015], [len(walls), len(ball)]))[:, None].repeat(3, axis=1)
    quats = np.tile([1.0, 0, 0, 0], (count, 1))
    return Splats.from_arrays(positions, quats, log_scales, np.full(count, 6.0), rng.uniform(0.2, 0.8, (count, 3)))


@pytest.fixture(scope="module")
def tiny_encoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vae")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tiny_models.create_vae(3).save_pretrained(directory)
    return [str(directory)]


@pytest.fixture
def evaluate_verdict(tmp_path, monkeypatch):
    """Return a function that runs the evaluate job without the sections that have no part in the verdict."""
    skipped_section = SectionResult(mark_not_measured("Skipped."))
    strength = {"resolutions": [], "distances": [], "backgrounds": [], "encoders": []}
    monkeypatch.setattr("splatward.evaluation.pipeline.evaluate_visibility", lambda *_: skipped_section)
    monkeypatch.setattr("splatward.evaluation.pipeline.evaluate_strength", lambda *_: SectionResult(strength))
    monkeypatch.setattr("splatward.jobs.evaluate.render_private_page", lambda *_: b"")
    monkeypatch.setattr("splatward.jobs.evaluate.render_shareable_page", lambda *_: b"")

    def evaluate(original_path, changed_path, **settings):
        splatward.evaluate(original_path, changed_path, tmp_path / "report", **settings)
        return json.loads((tmp_path / "report" / "report.json").read_bytes())

    return evaluate


@pytest.fixture(scope="module")
def uncovered_room(tiny_encoder, tmp_path_factory):
    """Return a directory with a room and its protection from outside its walls, and that job's settings and summary."""
    directory = tmp_path_factory.mktemp("room")
    splatward.write_splats(create_room(), directory / "room.ply")
    positions = [(4, -1, 1), (-4, -1, -1), (1, -1, 4), (-1, -1, -4)]
    up = np.array([0.0, -1, 0])
    cameras = [Camera.from_look_at(np.array(position, float), np.zeros(3), up, fov=50) for position in positions]
    write_cameras(cameras, directory / "outside.json")
    settings = {"cameras": directory / "outside.json", "encoder": tiny_encoder, "resolution": 32, "steps": 2}
    summary = splatward.protect(directory / "room.ply", directory / "protected.ply", **settings).summary
    return directory, settings, summary


def test_room_protected_from_outside_is_not_covered(uncovered_room):
    directory, _, summary = uncovered_room
    assert summary["coverage"] < 0.5
    assert summary["headline"][0] == "Verdict: not covered."
    assert read_marker(directory / "protected.ply") == ("failed", "not covered")


def test_evaluation_from_other_cameras_keeps_not_covered(uncovered_room, tiny_encoder, evaluate_verdict):
    directory = uncovered_room[0]
    report = evaluate_verdict(directory / "room.ply", directory / "protected.ply", encoder=tiny_encoder)
    assert report["verdict"] == "not covered"


def test_uncovered_protection_is_delivered_only_with_anyway(uncovered_room, tmp_path):
    protected_path = uncovered_room[0] / "protected.ply"
    with pytest.raises(SplatwardError, match=r"is not covered.*automatic cameras.*--anyway"):
        splatward.deliver(protected_path, tmp_path / "sold.ply")
    assert not (tmp_path / "sold.ply").exists()
    splatward.deliver(protected_path, tmp_path / "sold.ply", anyway=True)
    assert read_marker(tmp_path / "sold.ply") == ("failed", "not covered")


@pytest.mark.parametrize("objective", ["untargeted", "targeted"])
def test_ineffective_protection_is_marked_as_failed(objective, scene, tmp_path):
    result = splatward.protect(scene, tmp_path / "b.ply", objective=objective, **INEFFECTIVE_SETTINGS)
    assert read_marker(tmp_path / "b.ply") == ("failed", "unprotected")
    assert any(line.startswith("Grade: unprotected") for line in result.summary["report"])


def test_protection_at_a_low_resolution_is_at_most_weak_in_both_jobs(scene, tmp_path, evaluate_verdict):
    summary = splatward.protect(scene, tmp_path / "b.ply", **EFFECTIVE_PROTECTION_SETTINGS).summary
    assert summary["held_out"]["times_noise"] >= 1.5
    assert read_marker(tmp_path / "b.ply") == ("protected", "weak")
    assert evaluate_verdict(scene, tmp_path / "b.ply")["headline"] == summary["headline"]


def test_baked_protection_without_its_perceptual_model_is_refused(scene, tiny_encoder, tmp_path):
    with pytest.raises(SplatwardError, match="does not hold a VGG-16"):
        splatward.protect(scene, tmp_path / "b.ply", draft=True, encoder=tiny_encoder, perceptual=tmp_path)
    assert not (tmp_path / "b.ply").exists()


def test_strong_protection_is_targeted_and_names_the_uncovered_editors(scene, tmp_path):
    summary = splatward.protect(scene, tmp_path / "b.ply", strength="strong", **EFFECTIVE_PROTECTION_SETTINGS).summary
    assert summary["objective"] == "targeted"
    assert summary["held_out"]["target_shift"]["latent_shift"] > 0.2
    assert summary["held_out"]["asset_psnr"] == pytest.approx(31, abs=1.5)
    assert summary["uncovered_editors"] == ["SDXL", "FLUX.1", "FLUX.2", "Qwen-Image"]


def test_draft_is_graded_at_the_resolution_of_editors(scene, tiny_encoder, tmp_path, evaluate_verdict):
    models = {"encoder": tiny_encoder, "perceptual": tmp_path}  # This directory holds no VGG.
    result = splatward.protect(scene, tmp_path / "b.ply", draft=True, method="adlift", steps=2, **models)
    report = evaluate_verdict(scene, tmp_path / "b.ply", **models)
    assert result.summary["held_out"]["resolution"] == 512
    assert report["headline"] == result.summary["headline"]
    assert set(report["summary"]) <= set(result.summary["report"])  # The sentences hold the measurements.
    assert any("damage will not be measured" in notice for notice in result.notices)


@pytest.mark.slow
def test_targeted_protection_is_graded_by_its_shift_toward_the_target(tmp_path, evaluate_verdict, skip_round_trip):
    splatward.write_splats(create_vase(6000), tmp_path / "a.ply")
    Image.new("RGB", (64, 64), "gray").save(tmp_path / "target.png")
    settings = {"objective": "targeted", "resolution": 64, "steps": 40, "seed": 0}
    result = splatward.protect(tmp_path / "a.ply", tmp_path / "b.ply", target=tmp_path / "target.png", **settings)
    assert result.summary["held_out"]["times_noise"] < 1  # By the untargeted measure, it has failed.
    assert read_marker(tmp_path / "b.ply") == ("protected", "weak")
    assert evaluate_verdict(tmp_path / "a.ply", tmp_path / "b.ply")["verdict"] == "weak"


def test_segmentation_protection_is_graded_by_its_mask_overlap(scene, tmp_path, monkeypatch, evaluate_verdict):
    tiny_models.create_sam().save_pretrained(tmp_path / "sam")
    protected_then_noise = itertools.cycle(
        [MaskIouMetrics(parts=None, whole=0.1, clicks=0.9), MaskIouMetrics(parts=None, whole=0.95, clicks=0.9)]
    )
    monkeypatch.setattr(MaskIouEvaluator, "measure_iou", lambda self, masks: next(protected_then_noise))
    result = splatward.protect(
        scene, tmp_path / "b.ply", objective="segmentation", sam=tmp_path / "sam", **INEFFECTIVE_SETTINGS
    )
    assert result.summary["held_out"]["times_noise"] < 1
    assert read_marker(tmp_path / "b.ply") == ("protected", "strong")
    assert evaluate_verdict(scene, tmp_path / "b.ply", sam=tmp_path / "sam")["verdict"] == "strong"
