"""Embedding a fingerprint, and tracing it in a copy that has been changed."""

import hashlib
import math
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from helpers.fingerprints import create_asset, create_similarity, deliver_copy, list_recipients, seed_keys, trace_splats
from helpers.scenes import MAP_OFFSET
from splatward_core import (
    POSITION_COLUMNS,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
    Registry,
    SplatwardError,
    read_splats,
    trace_file,
    transform_splats,
    write_splats,
)
from splatward_core.fingerprints.cloud import Cloud
from splatward_core.fingerprints.descriptors import ALL_DESCRIPTORS
from splatward_core.fingerprints.embedding import Reference, embed_fingerprint
from splatward_core.fingerprints.registration import SuspectIndex
from splatward_core.fingerprints.scoring import compute_weights, compute_z_scores

KEY = bytes(range(32))
ASSET = create_asset()
NAMES = ("Ann", "Bob", "Cy")


@pytest.fixture(autouse=True)
def _seed_keys(monkeypatch):
    seed_keys(monkeypatch, start=len(NAMES))


@pytest.fixture(scope="module")
def sale_directory(tmp_path_factory):
    """Return a directory with three recipients' copies, and the SPLATWARD_HOME that delivered them."""
    directory = tmp_path_factory.mktemp("sale")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLATWARD_HOME", str(directory / "home"))
        seed_keys(patch)
        for name in NAMES:
            deliver_copy(ASSET, name, directory / f"{name}.ply")
    return directory


@pytest.fixture
def copies(sale_directory, isolated_home, tmp_path):
    shutil.copytree(sale_directory, tmp_path, dirs_exist_ok=True)
    return {name: read_splats(tmp_path / f"{name}.ply") for name in NAMES}


@pytest.fixture
def trace(tmp_path):
    return lambda splats, extension="ply": trace_splats(splats, tmp_path / f"suspect.{extension}")


def crop_to_tenth(splats):
    return splats.take(np.argsort(splats.positions[:, 0])[: len(splats) // 10])


def recolor(splats):
    return splats.with_base_colors(np.random.default_rng(1).uniform(size=(len(splats), 3)))


def add_noise(splats, names, deviation):
    noise = np.random.default_rng(2).normal(0, deviation, (len(splats), len(names)))
    return splats.with_columns(names, splats.get_columns(names) + noise)


def test_offsets_have_the_documented_bounds_and_signs():
    reference = Reference.from_splats(ASSET)
    copy = embed_fingerprint(ASSET, reference, KEY)
    rotations = Rotation.from_quat(ASSET.quats, scalar_first=True)
    local_offsets = rotations.inv().apply(copy.file_positions - ASSET.file_positions)
    spacings = KDTree(ASSET.positions).query(ASSET.positions, [2])[0]
    max_amplitudes = np.minimum(0.03 * np.exp(ASSET.log_scales), 0.1 * spacings)
    stream = hashlib.shake_256(b"splatward fingerprint 1" + KEY + bytes.fromhex(reference.identifier)).digest(600)
    signs = [1 if stream[index // 8] & (128 >> index % 8) else -1 for index in range(max_amplitudes.size)]
    gains = local_offsets * np.reshape(signs, (-1, 3)) / max_amplitudes
    assert (gains.min(), gains.max()) == pytest.approx((0.1, 1), abs=0.005)


def test_gaussian_that_differs_from_its_neighbors_moves_less():
    gray_asset = ASSET.with_base_colors(np.full((len(ASSET), 3), 0.5))
    index = np.argmax(ASSET.opacity_logits * (ASSET.log_scales.max(axis=1) < np.log(0.03)))
    spotted_asset = gray_asset.with_base_colors(np.ones((1, 3)), [index])
    gray, spotted = (Reference.from_splats(asset).amplitudes[index] for asset in (gray_asset, spotted_asset))
    np.testing.assert_allclose(spotted, 0.1 * gray, rtol=1e-4)


def test_only_the_positions_change(copies):
    other_names = [name for name in ASSET.column_names if name not in POSITION_COLUMNS]
    assert copies["Ann"].get_columns(other_names).tobytes() == ASSET.get_columns(other_names).tobytes()


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog", "spz", "splat"])
def test_recipient_is_named_after_a_similarity_a_crop_a_recoloring_and_packing(extension, copies, trace):
    mirror = extension in ("ply", "sog")
    matrix = create_similarity(len(extension), mirror=mirror)
    summary = trace(transform_splats(recolor(crop_to_tenth(copies["Bob"])), matrix), extension)
    assert list_recipients(summary) == ["Bob"]
    np.testing.assert_allclose(summary["assets"][0]["matrix"], matrix, atol=0.02)
    assert summary["assets"][0]["mirrored"] == mirror
    assert summary["assets"][0]["matched_count"] == 150


def test_probability_is_hoeffdings_bound_times_the_number_of_tests(copies, trace):
    (match,) = trace(crop_to_tenth(copies["Ann"]))["matches"]
    assert match["z_score"] == pytest.approx(math.sqrt(3 * 150), rel=0.05)
    assert math.log(match["false_match_probability"]) == pytest.approx(math.log(3) - match["z_score"] ** 2 / 2)


def test_copy_is_found_in_a_larger_scene(copies, trace):
    scene = create_asset(15_000, seed=1).concatenate(transform_splats(copies["Cy"], create_similarity(0)))
    assert list_recipients(trace(scene.take(np.random.default_rng(0).permutation(len(scene))))) == ["Cy"]


def test_two_copies_in_one_scene_name_both_recipients(copies, trace):
    moved_copy = transform_splats(crop_to_tenth(copies["Ann"]), create_similarity(0))
    summary = trace(copies["Bob"].concatenate(moved_copy))
    assert list_recipients(summary) == ["Bob", "Ann"]
    assert summary["test_count"] == 6


def test_average_of_two_copies_names_both_recipients(copies, trace):
    positions = (copies["Ann"].positions + copies["Cy"].positions) / 2
    assert sorted(list_recipients(trace(ASSET.with_columns(POSITION_COLUMNS, positions)))) == ["Ann", "Cy"]


def test_copy_is_found_if_only_its_centers_were_transformed(copies, trace):
    positions = transform_splats(copies["Ann"], create_similarity(3)).positions
    suspect = add_noise(recolor(copies["Ann"]), ["opacity"], 2).with_columns(POSITION_COLUMNS, positions)
    assert list_recipients(trace(suspect)) == ["Ann"]


def test_copy_is_found_with_noise_in_every_attribute(copies, trace):
    suspect = add_noise(recolor(copies["Ann"]), [*SCALE_COLUMNS, *ROTATION_COLUMNS, "opacity"], 0.1)
    suspect = add_noise(suspect, POSITION_COLUMNS, 0.0005)
    assert list_recipients(trace(transform_splats(suspect, create_similarity(4)))) == ["Ann"]


def test_asset_of_identical_spheres_is_traced(isolated_home, trace, tmp_path):
    asset = ASSET.with_columns([*SCALE_COLUMNS, "opacity"], np.full((len(ASSET), 4), -3.5))
    copy = deliver_copy(asset, "Ann", tmp_path / "copy.ply")
    assert list_recipients(trace(transform_splats(recolor(copy), create_similarity(5)))) == ["Ann"]


def test_asset_at_map_coordinates_is_traced_in_a_recentered_format(isolated_home, tmp_path):
    deliver_copy(ASSET.with_file_positions(ASSET.file_positions + MAP_OFFSET), "Ann", tmp_path / "copy.spz")
    assert list_recipients(trace_file(tmp_path / "copy.spz")) == ["Ann"]


@pytest.mark.parametrize("extension", ["ply", "sog"])
def test_unmarked_asset_is_found_and_names_nobody(extension, copies, trace):
    summary = trace(ASSET, extension)
    assert (summary["matches"], summary["assets"][0]["asset"]) == ([], "ball")
    assert "does not clear the file" in " ".join(summary["report"])


@pytest.mark.parametrize("count", [1, 12, 1500])
def test_unrelated_asset_is_not_found(count, copies, trace):
    summary = trace(create_asset(count, seed=1))
    assert (summary["matches"], summary["assets"]) == ([], [])
    assert "does not clear the file" in " ".join(summary["report"])


def test_suspect_of_coincident_gaussians_is_not_found(copies, trace):
    assert trace(ASSET.take(np.zeros(500, int)))["assets"] == []


def test_wrong_keys_score_as_a_standard_normal_even_with_repeated_gaussians():
    reference = Reference.from_splats(ASSET)
    suspect = Cloud.from_splats(embed_fingerprint(ASSET, reference, KEY).take(np.repeat(np.arange(200), 9)))
    alignment = SuspectIndex(suspect).find_alignments(reference, ALL_DESCRIPTORS)[0]
    keys = [KEY, *(index.to_bytes(32, "big") for index in range(10_000))]
    z_score, *wrong_scores = compute_z_scores(compute_weights(reference, suspect, alignment), reference, keys)
    assert z_score == pytest.approx(math.sqrt(3 * 200), rel=0.05)
    assert stats.kstest(wrong_scores, "norm").pvalue > 0.001
    assert max(wrong_scores) < 5


def test_each_version_of_an_asset_is_traced_to_its_own_recipient(copies, trace, tmp_path):
    moved_asset = transform_splats(ASSET, create_similarity(6))
    moved_copy = deliver_copy(moved_asset, "Di", tmp_path / "moved.ply", asset_name="moved ball")
    assert [(match["recipient"], match["asset"]) for match in trace(moved_copy)["matches"]] == [("Di", "moved ball")]
    assert [(match["recipient"], match["asset"]) for match in trace(copies["Ann"])["matches"]] == [("Ann", "ball")]


def test_fingerprinted_copy_is_refused_for_another_recipient(copies, tmp_path):
    with pytest.raises(SplatwardError, match="already carries a fingerprint") as error:
        deliver_copy(transform_splats(copies["Ann"], create_similarity(7)), "Bob", tmp_path / "again.ply")
    assert "Ann" not in str(error.value)
    assert len(Registry().list_deliveries()) == 3


def test_fingerprinted_copy_is_unchanged_for_its_own_recipient(copies, tmp_path):
    deliver_copy(copies["Ann"], "Ann", tmp_path / "again.ply")
    assert (tmp_path / "again.ply").read_bytes() == (tmp_path / "Ann.ply").read_bytes()


def test_format_that_erases_the_fingerprint_is_refused(isolated_home, tmp_path):
    tiny_gaussians = create_asset(size=1e-5)
    with pytest.raises(SplatwardError, match=r"compressed\.ply rounds their positions too coarsely: deliver a \.ply"):
        deliver_copy(tiny_gaussians, "Ann", tmp_path / "copy.compressed.ply")
    assert Registry().list_deliveries() == []


class PageParser(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_page_is_self_contained_and_shows_only_the_matching_name_as_text(copies, tmp_path):
    name = '<script src="x">&amp;</script>'
    write_splats(deliver_copy(ASSET, name, tmp_path / "copy.ply", asset_name="<i>"), tmp_path / "leak.ply")
    trace_file(tmp_path / "leak.ply", tmp_path / "page.html")
    page = PageParser((tmp_path / "page.html").read_text("utf-8"))
    assert name in page.text
    assert hashlib.sha256((tmp_path / "leak.ply").read_bytes()).hexdigest() in page.text
    assert "Bob" not in page.text
    assert not any(recipient.key.hex() in page.text for recipient in Registry().list_recipients())
    assert {tag for tag, _ in page.tags}.isdisjoint({"script", "i", "link"})
    assert [attributes["src"][:11] for _, attributes in page.tags if "src" in attributes] == ["data:image/"] * 3


def test_page_never_replaces_a_splat_file(copies, tmp_path):
    with pytest.raises(SplatwardError, match=r"ends in \.html"):
        trace_file(tmp_path / "Ann.ply", tmp_path / "Bob.ply")
