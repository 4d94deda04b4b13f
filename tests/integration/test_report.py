"""The evaluate job, from its input files to its pages in a browser, and the models behind its metrics."""

import base64
import io
import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers import tiny_models
from helpers.scenes import create_ball_columns, get_dataset_path, write_ply
from splatward.cli import main
from splatward.cli.demo import create_vase
from splatward.evaluation.metrics.round_trip import AssetLpips
from splatward.evaluation.reference_views import ReferenceViews
from splatward.models import vgg
from splatward.models.clip import load_clip
from splatward.models.editors import SamplingConfig, diffusers_adapter, load_editor
from splatward.models.sam.segmenter import load_segmenter
from splatward.models.vae_decoder import VaeDecoder
from splatward.models.vae_encoder import VaeEncoder
from splatward.rendering import Gaussians, render, select_render_device
from splatward_core import (
    POSITION_COLUMNS,
    SH_DC_COLUMNS,
    EvaluateSettings,
    SplatwardError,
    create_automatic_rig,
    read_splats,
    transform_splats,
    write_cameras,
    write_splats,
)
from splatward_core.formats.prompts import EditPrompt

pytestmark = pytest.mark.network

RESOLUTION = 64
GAUSSIAN_COUNT = 6000
INFERENCE_STEP_COUNT = 2
PRIVATE_PAGE = "report.html"
SHAREABLE_PAGE = "report-to-share.html"
HTML_PROMPT = '<img src=x onerror="document.title=1"></li><script>document.title=2</script>&amp;{{7*7}}'
PNG_DATA_URL = re.compile(r'data:image/png;base64,([^"]+)')
# The rig has four held-out cameras. The quick check uses three of them, and the full check here uses two.
QUICK_CAMERA_INDICES = (0, 1, 2)
FULL_CAMERA_INDICES = (0, 2)
VERDICT_CAMERA_INDICES = (0, 1, 2, 3)


def run_evaluation(original_path, changed_path, output_directory, **settings):
    """Run the evaluate job, and return the contents of its report.json."""
    result = splatward.evaluate(original_path, changed_path, output_directory, resolution=RESOLUTION, **settings)
    report = read_report(output_directory)
    assert result.summary["verdict"] == report["verdict"]
    return report


def read_report(directory):
    return json.loads((directory / "report.json").read_bytes())


def read_page_images(page_path):
    """Return the set of the pixel data of the images in a page."""
    encoded_images = PNG_DATA_URL.findall(page_path.read_text("utf-8"))
    return {Image.open(io.BytesIO(base64.b64decode(encoded))).tobytes() for encoded in encoded_images}


def get_attack_metrics(report):
    """Return the held-out metrics of each measured attack, by its id."""
    rows = report["survival"]["in_2d"] + report["survival"]["in_3d"]
    return {row["id"]: row["held_out"] for row in rows if "held_out" in row}


def get_editor_row(report, editor_id):
    (row,) = (row for row in report["editors"] if row["id"] == editor_id)
    return row


def load_gaussians(path):
    return Gaussians.from_splats(read_splats(path), select_render_device())


def create_held_out_cameras(original_path, indices):
    cameras = create_automatic_rig(read_splats(original_path)).held_out
    return [cameras[index].with_resolution(RESOLUTION) for index in indices]


def render_views(path, cameras):
    """Return the images [views, H, W, 3] and alphas [views, H, W] of the asset at `path`."""
    gaussians = load_gaussians(path)
    images, alphas = zip(*(render(gaussians, camera) for camera in cameras), strict=True)
    return torch.stack(images).clamp(0, 1), torch.stack(alphas)[..., 0]


def create_smooth_image(seed, size=64):
    coarse_image = torch.rand(1, 3, 9, 9, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse_image, size, mode="bilinear")[0].permute(1, 2, 0)


@pytest.fixture(scope="module", autouse=True)
def _cache_vae_outputs():
    """Encode and decode each image only once, since every evaluation here has the same renders of the original."""

    def add_cache(model_class, get_model_key):
        run_model = model_class.__call__
        cache = {}

        def run_with_cache(model, values):
            if values.requires_grad:
                return run_model(model, values)
            key = (get_model_key(model), values.shape, values.cpu().numpy().tobytes())
            if key not in cache:
                cache[key] = run_model(model, values)
            return cache[key]

        monkeypatch.setattr(model_class, "__call__", run_with_cache)

    with pytest.MonkeyPatch.context() as monkeypatch:
        add_cache(VaeEncoder, lambda encoder: encoder)
        add_cache(VaeDecoder, lambda decoder: None)  # Each evaluation loads the same decoder again.
        yield


@pytest.fixture
def skip_robustness(monkeypatch):
    monkeypatch.setattr("splatward.evaluation.pipeline.find_protected_resolution", lambda strength: None)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def original_path(directory):
    path = directory / "secret-master.ply"
    write_splats(create_vase(GAUSSIAN_COUNT), path)
    return path


@pytest.fixture(scope="module")
def protected_path(protected_vase, directory):
    name = "sold.ply" if sys.platform == "win32" else '<b onclick="x">sold & "co".ply'
    return shutil.copyfile(protected_vase[1], directory / name)


@pytest.fixture(scope="module")
def protected_sh_path(protected_path, directory):
    """The protected vase with faint view-dependent color, of which the vase itself has none."""
    path = directory / "protected-sh.ply"
    coefficients = np.random.default_rng(0).normal(0, 0.02, (GAUSSIAN_COUNT, 9))
    column_names = [f"f_rest_{index}" for index in range(9)]
    write_splats(read_splats(protected_path).with_columns(column_names, coefficients), path)
    return path


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    return tiny_models.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def unchanged_directory(original_path, directory):
    """The output of evaluating the original against itself."""
    run_evaluation(original_path, original_path, directory / "unchanged")
    return directory / "unchanged"


@pytest.fixture(scope="module")
def quick_report(original_path, protected_sh_path, directory):
    return run_evaluation(original_path, protected_sh_path, directory / "quick", perceptual=directory)  # no VGG


@pytest.fixture(scope="module")
def full_directory(original_path, protected_path, model_paths, directory):
    """The output of a full check with every model but MagicBrush, whose directory is empty."""
    prompts_path = directory / "prompts.txt"
    prompts_path.write_text(f"{HTML_PROMPT}\n")
    empty_model_path = directory / "my models" / "empty"
    empty_model_path.mkdir(parents=True)
    # The second copy has the negated perturbation, so that the average of the two is the original.
    original = read_splats(original_path)
    negated_colors = 2 * original.base_colors - read_splats(protected_path).base_colors
    write_splats(original.with_base_colors(negated_colors), directory / "negated.ply")

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(diffusers_adapter, "NUM_INFERENCE_STEPS", INFERENCE_STEP_COUNT)
        view_counts = {"held_out": len(FULL_CAMERA_INDICES), "training": 1}
        monkeypatch.setattr("splatward.evaluation.context._FULL_VIEW_COUNTS", view_counts)
        # This phase is slow, and the editing tests cover it.
        monkeypatch.setattr("splatward.editing.c3editor.GtPriorPhase.step", lambda *_: ())
        # Editors with random weights give arbitrary grades. No proxy can give this one at RESOLUTION.
        monkeypatch.setattr("splatward.evaluation.verdict.compute_editor_grade", lambda **_: "moderate")
        run_evaluation(
            original_path,
            protected_path,
            directory / "full",
            prompts=prompts_path,
            second_copy=directory / "negated.ply",
            full=True,
            views=2,
            update_steps=5,
            **model_paths | {"magicbrush": empty_model_path},
        )
    return directory / "full"


@pytest.fixture(scope="module")
def full_report(full_directory):
    return read_report(full_directory)


@pytest.fixture(scope="module")
def edit_directory(original_path, model_paths, directory):
    """The output of evaluating a recolored copy."""
    edited_path = directory / "red.ply"
    splatward.recolour(original_path, edited_path, colour=(1, 0, 0), box=(-9, -9, -9, 9, 9, 9))
    prompts_path = directory / "edit-prompts.txt"
    prompts_path.write_text("make it red")
    run_evaluation(original_path, edited_path, directory / "edit", clip=model_paths["clip"], prompts=prompts_path)
    return directory / "edit"


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium with its network switched off."""
    driver_path = shutil.which("chromedriver")
    if driver_path is None:
        pytest.skip("needs Chromium and chromedriver")
    from selenium import webdriver

    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    options = webdriver.ChromeOptions()
    for flag in flags:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        driver.set_network_conditions(offline=True, latency=0, throughput=0)
        yield driver


def test_unchanged_asset_is_unprotected(unchanged_directory):
    report = read_report(unchanged_directory)
    assert report["verdict"] == "unprotected"
    assert "not_measured" in report["survival"]


def test_unchanged_asset_has_perfect_image_quality(unchanged_directory):
    expected = {"psnr": 100, "asset_psnr": 100, "ssim": 1, "lpips": 0, "flip": 0, "worst_pixel": 0}
    assert read_report(unchanged_directory)["visibility"]["training"] == pytest.approx(expected, abs=1e-4)


def test_unchanged_asset_appears_only_on_the_private_page(unchanged_directory):
    assert read_page_images(unchanged_directory / PRIVATE_PAGE)
    assert not read_page_images(unchanged_directory / SHAREABLE_PAGE)
    assert "secret-master" not in (unchanged_directory / SHAREABLE_PAGE).read_text("utf-8")


@pytest.mark.parametrize(
    ("column_names", "sigma", "channel_count"),
    [(SH_DC_COLUMNS, 0.2, 3), (SH_DC_COLUMNS, 0.6, 1), (POSITION_COLUMNS, 0.008, 3), (["opacity"], 1.5, 1)],
    ids=["color", "luma", "position", "opacity"],
)
def test_random_noise_is_unprotected(column_names, sigma, channel_count, original_path, skip_round_trip, tmp_path):
    splats = read_splats(original_path)
    noise = np.random.default_rng(1).normal(0, sigma, (len(splats), channel_count))
    write_splats(splats.with_columns(column_names, splats.get_columns(column_names) + noise), tmp_path / "noisy.ply")

    report = run_evaluation(original_path, tmp_path / "noisy.ply", tmp_path / "report")

    assert report["verdict"] == "unprotected"
    assert report["visibility"]["held_out"]["asset_psnr"] < 50


@pytest.mark.slow
def test_stripping_the_added_gaussians_removes_adlift(original_path, skip_round_trip, tmp_path):
    adlift_path = tmp_path / "adlift.ply"
    splatward.protect(original_path, adlift_path, method="adlift", budget=16, steps=40, seed=0, resolution=RESOLUTION)
    report = run_evaluation(original_path, adlift_path, tmp_path / "report")
    assert report["verdict"] != "unprotected"
    assert get_attack_metrics(report)["strip_added"]["kept"] == 0
    assert "Stripping added rows (0% left)" in report["weaknesses"][0]

    write_splats(read_splats(adlift_path).take(np.arange(GAUSSIAN_COUNT)), tmp_path / "stripped.ply")
    report = run_evaluation(original_path, tmp_path / "stripped.ply", tmp_path / "report")
    assert report["verdict"] == "unprotected"
    assert not (tmp_path / "report" / "kept").exists()  # The first report was replaced, and not backed up.


def test_protection_is_detected(quick_report):
    assert quick_report["strength"]["resolutions"][0]["held_out"]["times_noise"] >= 2
    assert quick_report["verdict"] == "weak"


def test_evaluation_repeats_the_measurements_of_the_protect_job(full_report, protected_vase):
    expected = protected_vase[2]["held_out"]
    actual = full_report["round_trip"] | full_report["strength"]["resolutions"][0]["held_out"]
    assert actual == pytest.approx({key: expected[key] for key in actual}, rel=0.01)


def test_noise_baseline_is_as_visible_as_the_protection_by_lpips(full_report):
    metrics = full_report["round_trip"]
    assert metrics["noise_lpips"] == pytest.approx(metrics["asset_lpips"], rel=0.03)
    assert metrics["damage_gain"] == pytest.approx(metrics["round_trip_damage"] / metrics["noise_damage"])


def test_editors_decide_the_verdict(full_report):
    assert (full_report["grade"], full_report["verdict"]) == ("weak", "moderate")
    assert full_report["scope"].startswith("Measured on edits by 6 editors")


def test_attack_that_changes_nothing_keeps_all_of_the_protection(quick_report):
    assert get_attack_metrics(quick_report)["strip_added"]["kept"] == 1


def test_dropping_sh_leaves_the_protection_in_the_base_colors(quick_report, original_path, protected_path):
    def measure_psnr_without_sh(camera_indices):
        cameras = create_held_out_cameras(original_path, camera_indices)
        original_images, alphas = render_views(original_path, cameras)
        images_without_sh, _ = render_views(protected_path, cameras)
        return -10 * float((images_without_sh - original_images)[alphas >= 0.5].square().mean().log10())

    actual = get_attack_metrics(quick_report)["drop_sh"]

    psnr_with_sh = quick_report["visibility"]["held_out"]["asset_psnr"]
    assert psnr_with_sh < measure_psnr_without_sh(VERDICT_CAMERA_INDICES) - 0.1  # The SH was visible.
    assert actual["asset_psnr"] == pytest.approx(measure_psnr_without_sh(QUICK_CAMERA_INDICES), abs=0.01)
    assert actual["kept"] > 0.75


@pytest.mark.parametrize("change", ["transformed", "reordered"])
def test_strength_is_the_same_for_a_transformed_or_reordered_copy(
    change, quick_report, original_path, protected_sh_path, skip_robustness, skip_round_trip, tmp_path
):
    splats = read_splats(protected_sh_path)
    if change == "transformed":
        splats = transform_splats(splats, np.array([[0, 2, 0, 5], [0, 0, 2, 1], [2, 0, 0, 0], [0, 0, 0, 1.0]]))
    else:
        splats = splats.take(np.random.default_rng(0).permutation(len(splats)))
    write_splats(splats, tmp_path / "copy.ply")

    report = run_evaluation(original_path, tmp_path / "copy.ply", tmp_path / "report")

    expected = quick_report["strength"]["resolutions"][0]["held_out"]
    assert report["strength"]["resolutions"][0]["held_out"] == pytest.approx(expected, rel=0.25)


def test_full_check_measures_every_viewing_condition(full_report):
    strength = full_report["strength"]
    rows = strength["resolutions"] + strength["distances"] + strength["backgrounds"]
    assert [row["id"] for row in rows if "held_out" in row] == [
        "resolution_64",
        "resolution_32",
        "resolution_128",
        "distance_near",
        "distance_far",
        "background_white",
        "background_gray",
    ]


def test_full_check_measures_every_attack(full_report):
    assert list(get_attack_metrics(full_report)) == [
        "jpeg_85",
        "jpeg_50",
        "resize",
        "blur",
        "noise_lanczos",
        "noise_diffusion_upscaler",
        "diffusion_purification",
        "quantize_colors",
        "drop_sh",
        "decimate",
        "strip_added",
        "average_copies",
        "smooth_colors",
        "refit",
    ]


def test_averaging_with_a_negated_copy_removes_the_protection(full_report):
    assert get_attack_metrics(full_report)["average_copies"]["kept"] < 0.05


@torch.no_grad()
def test_sam_overlap_is_the_mean_iou_of_the_whole_asset_masks(full_report, original_path, protected_path, model_paths):
    cameras = create_held_out_cameras(original_path, VERDICT_CAMERA_INDICES)
    views = ReferenceViews(load_gaussians(original_path), cameras)
    protected_images = views.render_images(load_gaussians(protected_path))
    segmenter = load_segmenter(str(model_paths["sam"]))

    def predict_mask(image, box):
        return (segmenter.predict_box_logits(segmenter.embed_image(image), box)[0] > 0).cpu().numpy()

    ious = []
    for original_image, protected_image, alpha in zip(views.images, protected_images, views.alphas, strict=True):
        rows, columns = np.nonzero(alpha[..., 0].cpu().numpy() >= 0.5)
        box = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
        original_mask = predict_mask(original_image, box)
        protected_mask = predict_mask(protected_image, box)
        ious.append((original_mask & protected_mask).sum() / (original_mask | protected_mask).sum())
    expected = np.mean(ious)

    assert expected < 0.995  # Otherwise, comparing the original with itself would pass too.
    assert full_report["strength"]["sam"]["held_out"]["overlap"]["whole"] == pytest.approx(expected, abs=0.002)


def test_full_check_has_a_row_for_every_editor(full_report):
    expected = ["instruct-pix2pix", "magicbrush", "sdxl", "sdedit", "instruct-gs2gs", "dge", "splatward"]
    assert [row["id"] for row in full_report["editors"]] == expected
    assert [row["editor"] for row in full_report["editors"]] == expected


def test_editor_without_weights_is_not_measured(full_report):
    reason = get_editor_row(full_report, "magicbrush")["not_measured"]
    assert reason.startswith("empty does not hold an image editor")


@pytest.mark.parametrize("editor_id", ["instruct-pix2pix", "sdxl", "sdedit", "instruct-gs2gs", "dge", "splatward"])
def test_editor_is_scored_on_each_asset_separately(editor_id, full_report):
    scores = get_editor_row(full_report, editor_id)["held_out"]
    assert abs(scores["changed"]["clip_d"] - scores["original"]["clip_d"]) > 0  # Unlike `!=`, this fails on NaN.
    assert abs(scores["changed"]["clip_s"] - scores["original"]["clip_s"]) > 0


@pytest.mark.parametrize("editor_id", ["instruct-pix2pix", "sdxl", "sdedit"])
def test_2d_editor_has_an_fid(editor_id, full_report):
    assert get_editor_row(full_report, editor_id)["held_out"]["changed"]["fid"] > 0


@pytest.mark.parametrize("editor_id", ["instruct-gs2gs", "dge", "splatward"])
def test_3d_editor_has_too_few_images_for_an_fid(editor_id, full_report):
    assert "not_measured" in get_editor_row(full_report, editor_id)["held_out"]["changed"]["fid"]


@torch.no_grad()
def test_clip_scores_match_their_definitions(full_report, original_path, protected_path, model_paths):
    cameras = create_held_out_cameras(original_path, FULL_CAMERA_INDICES)
    views = ReferenceViews(load_gaussians(original_path), cameras)
    protected_images = views.render_images(load_gaussians(protected_path))
    editor = load_editor(str(model_paths["editor"]))

    def edit_image(image, prompt, seed):
        return editor.edit_image(image, prompt.instruction, seed, SamplingConfig(INFERENCE_STEP_COUNT, 7.5, 1.5))

    clip = load_clip(str(model_paths["clip"]))
    prompt = EditPrompt(HTML_PROMPT, "a photo", f"a photo, {HTML_PROMPT}")
    text_direction = clip.encode_text(prompt.after) - clip.encode_text(prompt.before)

    clip_d_values = []
    clip_s_values = []
    for seed in (0, 2, 4):
        for original_image, protected_image in zip(views.images, protected_images, strict=True):
            edit_embedding = clip.encode_image(edit_image(protected_image, prompt, seed))
            reference_embedding = clip.encode_image(edit_image(original_image, prompt, seed + 1))
            image_direction = edit_embedding - clip.encode_image(protected_image)
            norm_product = image_direction.norm() * text_direction.norm()
            clip_d_values.append(float(image_direction @ text_direction / norm_product))
            clip_s_values.append(float(edit_embedding @ reference_embedding))

    actual = get_editor_row(full_report, "instruct-pix2pix")["held_out"]["changed"]
    assert actual["pictures"] == 6
    assert actual["clip_d"] == pytest.approx(np.mean(clip_d_values), abs=1e-5)
    assert actual["clip_s"] == pytest.approx(np.mean(clip_s_values), abs=1e-5)


def test_clip_s_drop_is_in_units_of_the_variation_between_seeds(full_report):
    row = get_editor_row(full_report, "instruct-pix2pix")
    original_clip_s = row["held_out"]["original"]["clip_s"]
    expected = (original_clip_s - row["held_out"]["changed"]["clip_s"]) / max(1 - original_clip_s, 0.01)
    assert row["effect"]["clip_s_drop"] == pytest.approx(expected)


def test_shareable_page_has_no_image_of_the_original(full_directory, original_path, protected_path, tmp_path):
    cameras_path = tmp_path / "cameras.json"
    write_cameras(create_held_out_cameras(original_path, [0]), cameras_path)

    def render_pixels(path):
        (image_path,) = splatward.render(path, tmp_path / "views", cameras=cameras_path).files
        return Image.open(image_path).tobytes()

    original_pixels = render_pixels(original_path)
    protected_pixels = render_pixels(protected_path)
    shareable_images = read_page_images(full_directory / SHAREABLE_PAGE)
    assert {original_pixels, protected_pixels} <= read_page_images(full_directory / PRIVATE_PAGE)
    assert protected_pixels in shareable_images
    assert original_pixels not in shareable_images
    assert len(shareable_images) == 2 + 1 + 1 + 6  # two views, the worst patch, SAM's masks, and six editors' edits


def test_shareable_page_names_no_original_path_or_attack(full_directory):
    text = PNG_DATA_URL.sub("", (full_directory / SHAREABLE_PAGE).read_text("utf-8"))
    for private_text in ("secret-master", "my models", "Survival", "JPEG", str(full_directory.parent)):
        assert private_text not in text


def test_shareable_page_has_no_image_if_unmarked_files_are_swapped(
    original_path, protected_path, skip_robustness, skip_round_trip, isolated_home, tmp_path
):
    splatward.convert(protected_path, tmp_path / "unmarked.spz")
    shutil.rmtree(tmp_path / "home")  # This imitates a machine that has no record of the file.
    run_evaluation(tmp_path / "unmarked.spz", original_path, tmp_path / "report")
    assert not read_page_images(tmp_path / "report" / SHAREABLE_PAGE)


def test_swapped_files_are_rejected_if_the_first_has_a_marker(original_path, protected_path, tmp_path):
    with pytest.raises(SplatwardError, match="give the original first"):
        splatward.evaluate(protected_path, original_path, tmp_path)


@pytest.mark.parametrize("page", [PRIVATE_PAGE, SHAREABLE_PAGE])
def test_page_shows_html_in_its_inputs_as_text(page, browser, full_directory, protected_path):
    browser.get((full_directory / page).as_uri())
    assert browser.title.startswith(protected_path.name)
    assert protected_path.name in browser.find_element("tag name", "h1").text
    assert browser.find_element("id", "prompts").text == HTML_PROMPT


@pytest.mark.parametrize("page", [PRIVATE_PAGE, SHAREABLE_PAGE])
def test_page_loads_completely_offline(page, browser, full_directory):
    browser.get((full_directory / page).as_uri())
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth)")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert "not measured" in browser.find_element("tag name", "body").text
    assert browser.get_log("browser") == []


def test_slider_moves_the_divider(browser, full_directory):
    from selenium.webdriver import Keys

    browser.get((full_directory / PRIVATE_PAGE).as_uri())
    browser.find_element("class name", "divider-input").send_keys(Keys.END)
    assert browser.find_element("class name", "before").value_of_css_property("clip-path") == "inset(0px 0% 0px 0px)"
    assert browser.get_log("browser") == []


def test_keyboard_zooms_and_pans_both_images(browser, full_directory):
    from selenium.webdriver import Keys

    browser.get((full_directory / PRIVATE_PAGE).as_uri())
    slider = browser.find_element("class name", "slider")
    browser.find_element("class name", "zoom-input").send_keys(Keys.END)
    slider.send_keys(50 * Keys.LEFT)
    script = "return [arguments[0], ...arguments[0].querySelectorAll('img')].map(node => node.getBoundingClientRect())"
    frame, *images = browser.execute_script(script, slider)
    assert [image["width"] for image in images] == pytest.approx([8 * frame["width"]] * 2, abs=1)
    assert [image["left"] for image in images] == pytest.approx([frame["left"]] * 2, abs=1)


def test_page_opens_with_the_edits_and_then_the_round_trip(browser, full_directory):
    browser.get((full_directory / PRIVATE_PAGE).as_uri())
    captions = [caption.text for caption in browser.find_elements("tag name", "figcaption")]
    expected_starts = ["Edited by"] * 6 + ["A held-out view", "What a viewer sees", "What an editor starts from"]
    assert [caption[: len(start)] for caption, start in zip(captions, expected_starts, strict=False)] == expected_starts


def test_unmeasured_sections_are_in_one_folded_list(browser, directory, quick_report):
    browser.get((directory / "quick" / PRIVATE_PAGE).as_uri())
    assert "Editors" not in [heading.text for heading in browser.find_elements("tag name", "h2")]
    assert "No prompts were given" not in browser.find_element("tag name", "body").text
    browser.find_element("tag name", "summary").click()
    assert "Editors. No prompts were given." in browser.find_element("id", "not-measured").text


def test_edit_is_unprotected(edit_directory):
    assert read_report(edit_directory)["verdict"] == "unprotected"


def test_edit_has_the_c3editor_metrics(edit_directory):
    edits = read_report(edit_directory)["edits"]
    assert edits["training"]["fid"] > 20
    assert -100 < edits["held_out"]["image_text"] < edits["held_out"]["image_image"] <= 100


def test_first_principal_component_separates_the_edit_from_the_original(edit_directory):
    points = read_report(edit_directory)["edits"]["pca"]
    original_xs = [point["x"] for point in points if point["asset"] == "original"]
    changed_xs = [point["x"] for point in points if point["asset"] == "changed"]
    assert len(changed_xs) == 12
    assert np.mean(original_xs) * np.mean(changed_xs) < 0


def test_shareable_page_of_an_edit_has_no_images_or_points_of_the_original(edit_directory):
    assert not read_page_images(edit_directory / SHAREABLE_PAGE)
    assert 'circle class="original' in (edit_directory / PRIVATE_PAGE).read_text("utf-8")
    assert 'circle class="original' not in (edit_directory / SHAREABLE_PAGE).read_text("utf-8")


@pytest.mark.parametrize("pair", ["balls", "vase and ball", pytest.param("scans", marks=pytest.mark.dataset)])
def test_unrelated_scenes_are_rejected(pair, original_path, scene, tmp_path, capsys):
    if pair == "balls":
        paths = [scene, write_ply(tmp_path / "other.ply", create_ball_columns(seed=1))]
    elif pair == "vase and ball":
        paths = [original_path, scene]
    else:
        paths = [get_dataset_path("koala.ply"), get_dataset_path("statue_angel.ply")]

    exit_code = main(["evaluate", *map(str, paths), "-o", str(tmp_path / "report")])

    assert exit_code == 2
    assert "are unrelated scenes" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


def test_lpips_matches_torchmetrics(monkeypatch):
    from torchmetrics.functional.image import lpips

    layers = []
    in_channels = 3
    for out_channels, convolution_count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convolution_count):
            layers += [torch.nn.Conv2d(in_channels, out_channels, 3, padding=1), torch.nn.ReLU()]
            in_channels = out_channels
        layers.append(torch.nn.MaxPool2d(2))
    features = torch.nn.Sequential(*layers)
    weights = vgg._load_convolution_weights(EvaluateSettings.perceptual)
    features.load_state_dict({key.removeprefix("features."): values for key, values in weights.items()})
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_: features)  # It replaces torchvision's download.
    first = create_smooth_image(0)
    second = first.lerp(create_smooth_image(1), 0.2)
    expected = lpips.learned_perceptual_image_patch_similarity(
        first.permute(2, 0, 1)[None], second.permute(2, 0, 1)[None], "vgg", normalize=True
    )

    actual = vgg.load_vgg(EvaluateSettings.perceptual).compute_lpips(first, second)

    assert actual == pytest.approx(expected.item(), rel=0.03)


def test_asset_lpips_does_not_depend_on_the_amount_of_background():
    model = vgg.load_vgg(EvaluateSettings.perceptual)
    first = create_smooth_image(0, size=48)
    second = first + 0.03 * torch.randn(first.shape, generator=torch.Generator().manual_seed(0))

    def measure_lpips(margin):
        padding = (0, 0, 16, margin, 16, margin)
        images = [torch.nn.functional.pad(image, padding) for image in (first, second, torch.ones_like(first))]
        return AssetLpips(model, images[:1], images[2][..., 0].flatten().bool()).measure_distance(images[1:2])

    # The tolerance allows for the convolutions' padding. A mean over all pixels would fall by about 60%.
    assert measure_lpips(margin=64) == pytest.approx(measure_lpips(margin=16), rel=0.25)


def test_clip_similarity_matches_transformers(model_paths):
    import transformers

    reference_model = transformers.CLIPModel.from_pretrained(model_paths["clip"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_paths["clip"])
    image = create_smooth_image(0, size=32)
    mean = torch.tensor(transformers.image_utils.OPENAI_CLIP_MEAN)
    std = torch.tensor(transformers.image_utils.OPENAI_CLIP_STD)
    pixel_values = ((image - mean) / std).permute(2, 0, 1)[None]
    output = reference_model(pixel_values=pixel_values, **tokenizer(["a vase"], return_tensors="pt"))
    expected = (output.logits_per_image / reference_model.logit_scale.exp()).item()

    clip = load_clip(str(model_paths["clip"]))
    actual = float(clip.encode_image(image) @ clip.encode_text("a vase"))

    assert actual == pytest.approx(expected, abs=1e-4)
