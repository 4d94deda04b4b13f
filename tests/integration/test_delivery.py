"""What a delivered file contains, which assets are refused, and the measurement of what a format keeps."""

import numpy as np
import pytest

import splatward
from helpers.scenes import create_ball_columns, write_ply
from splatward.cli.demo import create_vase
from splatward_core import (
    SH_DC_COLUMNS,
    SplatwardError,
    get_protection_state,
    read_splats,
    transform_splats,
    write_splats,
)
from splatward_core.scene.protection_marker import mark_protected

FAST_SETTINGS = {"resolution": 32, "steps": 2}


@pytest.mark.network
def test_delivery_holds_only_the_protected_gaussians(tmp_path):
    columns = create_ball_columns()
    columns["old_red"] = columns["f_dc_0"]
    columns["x"][0] = np.nan  # An invalid row is never protected.
    comments = ["from C:/Users/ann/scan", "Vertical Axis: z", "postshot.anti_aliasing=1"]
    original_path = write_ply(tmp_path / "original.ply", columns, comments=comments)
    protected_path = tmp_path / "protected.ply"
    delivery_path = tmp_path / "delivery.ply"
    splatward.protect(original_path, protected_path, seed=314159, **FAST_SETTINGS)
    # Two steps measure as unprotected. The job's other comments stay, since the seed must be in none of them.
    write_splats(mark_protected(read_splats(protected_path), draft=False, grade="weak"), protected_path)

    splatward.deliver(protected_path, delivery_path, credit="Ann,\nCC BY")

    contents = delivery_path.read_bytes()
    for secret in (b"Users", b"314159", b"old_red"):
        assert secret not in contents
    assert not any(value.tobytes() in contents for name in SH_DC_COLUMNS for value in columns[name])
    delivery = read_splats(delivery_path)
    assert np.array_equal(delivery.base_colors, read_splats(protected_path).base_colors[1:])
    assert get_protection_state(delivery) == "protected"
    assert delivery.up[2] == 1
    assert delivery.antialiased
    assert "Credit: Ann, CC BY" in delivery.comments


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "is not protected"),
        pytest.param({"draft": True}, "only a draft", marks=pytest.mark.network),
        pytest.param({"method": "adlift"}, "holds the original whole", marks=pytest.mark.network),
    ],
)
def test_asset_that_reveals_the_original_is_delivered_only_with_anyway(settings, message, scene, tmp_path):
    source_path = scene
    if settings:
        (source_path,) = splatward.protect(scene, tmp_path / "b.ply", **FAST_SETTINGS, **settings).files
    with pytest.raises(SplatwardError, match=message):
        splatward.deliver(source_path, tmp_path / "c.spz")
    assert not (tmp_path / "c.spz").exists()
    assert splatward.deliver(source_path, tmp_path / "c.spz", anyway=True).files[0].exists()


@pytest.mark.network
def test_adlift_is_refused_after_a_format_has_reordered_its_rows(scene, tmp_path):
    splatward.protect(scene, tmp_path / "b.sog", method="adlift", **FAST_SETTINGS)
    with pytest.raises(SplatwardError, match="anyway"):
        splatward.deliver(tmp_path / "b.sog", tmp_path / "c.ply")


def test_unrelated_original_prevents_only_the_measurement(scene, tmp_path):
    write_splats(mark_protected(read_splats(scene), draft=False), tmp_path / "b.ply")
    unrelated_path = write_ply(tmp_path / "unrelated.ply", create_ball_columns(seed=1))
    result = splatward.deliver(tmp_path / "b.ply", tmp_path / "c.spz", original=unrelated_path)
    assert len(read_splats(tmp_path / "c.spz")) == 300
    assert result.summary["kept"] is None
    assert "unrelated scenes" in result.summary["report"][0]


def test_protected_asset_that_was_joined_with_its_original_is_refused(scene, tmp_path):
    original = read_splats(scene)
    write_splats(mark_protected(original, draft=False).concatenate(original), tmp_path / "b.ply")
    with pytest.raises(SplatwardError, match="has changed since it was protected"):
        splatward.deliver(tmp_path / "b.ply", tmp_path / "c.ply")


@pytest.mark.slow
@pytest.mark.network
def test_kept_fraction_is_measured_for_a_rotated_copy(tmp_path, monkeypatch, skip_round_trip):
    monkeypatch.setattr("splatward.jobs.deliver.list_resolutions", lambda _, graded_resolution: [graded_resolution])
    write_splats(create_vase(6000).with_up("+z"), tmp_path / "a.ply")
    splatward.protect(tmp_path / "a.ply", tmp_path / "b.ply", resolution=64, steps=60, seed=0)
    axis_permutation = np.eye(4)[[1, 2, 0, 3]]
    write_splats(transform_splats(read_splats(tmp_path / "b.ply"), axis_permutation), tmp_path / "rotated.ply")
    summary = splatward.deliver(tmp_path / "rotated.ply", tmp_path / "c.spz", original=tmp_path / "a.ply").summary
    assert 0.5 < summary["kept"] <= 1
    assert "of the protection at 64 px" in summary["report"][0]
