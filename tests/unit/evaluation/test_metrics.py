"""The report's metrics, compared with closed forms and with the plain renderer."""

import flip_evaluator
import numpy as np
import pytest
import scipy.linalg
import torch

from splatward.evaluation.metrics.distribution import compute_frechet_distance, compute_prd_scores
from splatward.evaluation.metrics.image_quality import compute_flip_map
from splatward.evaluation.reference_views import ReferenceViews
from splatward.ops.metrics import compute_psnr
from splatward.rendering import Gaussians, render
from splatward_core import create_automatic_rig, read_splats

FOUR_MODES = torch.eye(4).repeat(25, 1)
TWO_MODES = FOUR_MODES[FOUR_MODES[:, :2].any(1)]


def compute_f_score(precision, recall, beta):
    return (1 + beta**2) * precision * recall / (beta**2 * precision + recall)


@pytest.mark.parametrize(("error", "expected"), [(0.1, 20), (0.01, 40), (0.0, 100)])
def test_psnr_matches_its_definition_up_to_100_db(error, expected):
    assert compute_psnr(torch.full((4, 3), error).square()) == pytest.approx(expected)


@pytest.mark.parametrize("sample_count", [5, 60])
def test_frechet_distance_matches_the_covariance_formula(sample_count):
    rng = np.random.default_rng(sample_count)
    first = rng.normal(size=(sample_count, 12))
    second = rng.normal(0.5, 2, (sample_count + 3, 12))
    first_covariance = np.cov(first.T)
    second_covariance = np.cov(second.T)
    eigenvalues = scipy.linalg.eigvals(first_covariance @ second_covariance).real.clip(0)
    mean_term = np.square(first.mean(0) - second.mean(0)).sum()
    expected = mean_term + np.trace(first_covariance + second_covariance) - 2 * np.sqrt(eigenvalues).sum()

    actual = compute_frechet_distance(torch.tensor(first), torch.tensor(second))

    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("reference", "generated", "precision", "recall"),
    [(FOUR_MODES, FOUR_MODES, 1, 1), (FOUR_MODES, TWO_MODES, 1, 0.5), (TWO_MODES, FOUR_MODES, 0.5, 1)],
    ids=["same modes", "missing modes", "extra modes"],
)
def test_prd_scores_match_the_known_precision_and_recall(reference, generated, precision, recall):
    actual = compute_prd_scores(reference, generated)
    assert actual.f8 == pytest.approx(compute_f_score(precision, recall, 8), abs=0.01)
    assert actual.f1_8 == pytest.approx(compute_f_score(precision, recall, 1 / 8), abs=0.01)


@pytest.mark.parametrize("change", ["colors", "geometry"])
def test_reference_views_with_cached_blend_weights_match_the_renderer(change, scene):
    splats = read_splats(scene)
    original = Gaussians.from_splats(splats)
    camera = create_automatic_rig(splats).held_out[0].with_resolution(40)
    background = (0.2, 0.5, 0.7)
    if change == "colors":
        offsets = torch.randn(len(original), 3, generator=torch.Generator().manual_seed(0))
        changed = original.with_color_offsets(offsets)
    else:
        changed = original.map(lambda values: 0.9 * values)
    expected = render(changed, camera, background)[0].clamp(0, 1)

    (actual,) = ReferenceViews(original, [camera], background).render_images(changed)

    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("top", "left"), [(0, 0), (40, 55), (90, 120)])
def test_flip_map_of_a_local_change_equals_that_of_the_whole_image(top, left):
    original = torch.rand(100, 130, 3, generator=torch.Generator().manual_seed(0))
    changed = original.clone()
    changed[top : top + 10, left : left + 10] /= 2
    expected = flip_evaluator.evaluate(original.numpy(), changed.numpy(), "LDR", applyMagma=False)[0]

    np.testing.assert_allclose(compute_flip_map(original, changed), expected.reshape(100, 130), atol=1e-6)
