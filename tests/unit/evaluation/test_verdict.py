"""Grades, the verdict, and the sentences that explain them. The expected grades are from the table in the docs."""

from dataclasses import asdict

import pytest

from splatward.evaluation.assessment import Assessment
from splatward.evaluation.grades import compute_editor_grade, compute_grade, compute_mask_grade
from splatward.evaluation.metrics.image_quality import ImageQualityMetrics
from splatward.evaluation.metrics.latent_shift import StrengthMetrics
from splatward.evaluation.metrics.mask_iou import MaskComparison, MaskIouMetrics
from splatward.evaluation.metrics.round_trip import DamageMetrics, RoundTrip
from splatward.evaluation.verdict import compute_verdict, get_editor_grades
from splatward.report.summary import (
    describe_other_conditions,
    describe_scope,
    describe_strength,
    describe_visibility,
    format_headline,
    format_protection_report,
)
from splatward.report.unmeasured import group_unmeasured_items
from splatward_core import ProtectSettings
from splatward_core.scene.protection_marker import create_marker

NOT_MEASURED = {"not_measured": "A reason."}


def create_metrics(times_noise, beyond_chance=True):
    return StrengthMetrics(latent_shift=3, noise_shift=1.5, times_noise=times_noise, beyond_chance=beyond_chance)


def create_assessment(times_noise=1.0, gain=1.0, resolution=512, other_encoder=None, sam_iou=None, click_iou=0.8):
    """Return an assessment with the given `times_noise` for each encoder. A `gain` of None was not measured."""
    strengths = {"SD": create_metrics(times_noise)}
    if other_encoder is not None:
        strengths["SDXL"] = create_metrics(other_encoder)
    round_trip = None
    if gain is not None:
        round_trip = RoundTrip(DamageMetrics(0.1, 0.1 * gain, 0.1, 0.1, gain), [], [], [], [])
    masks = None
    if sam_iou is not None:
        masks = MaskComparison(MaskIouMetrics(None, sam_iou, click_iou), MaskIouMetrics(None, 0.9, 0.8), None, None)
    return Assessment(resolution, 4, None, ImageQualityMetrics(45, 40, 0.05, 9), strengths, round_trip, masks, {})


@pytest.mark.parametrize(
    ("times_noise", "expected"),
    [(0, "unprotected"), (1.49, "unprotected"), (1.5, "weak"), (2, "moderate"), (2.99, "moderate"), (3, "strong")],
)
def test_grade_follows_times_noise(times_noise, expected):
    assert compute_grade(create_metrics(times_noise)) == expected


def test_shift_that_is_not_significant_is_unprotected():
    assert compute_grade(create_metrics(10, beyond_chance=False)) == "unprotected"


@pytest.mark.parametrize(
    ("iou", "expected"), [(1, "unprotected"), (0.7, "unprotected"), (0.6, "weak"), (0.3, "moderate"), (0.1, "strong")]
)
def test_mask_grade_follows_the_drop_below_the_noise_iou(iou, expected):
    assert compute_mask_grade(iou, noise_iou=0.9) == expected


@pytest.mark.parametrize(
    ("clip_d_drop", "clip_s_drop", "expected"),
    [(0.4, 0.4, "unprotected"), (-1, 0.5, "weak"), (5, 0, "weak"), (1, 5, "moderate"), (2, 2, "strong")],
)
def test_editor_grade_needs_both_drops_to_exceed_weak(clip_d_drop, clip_s_drop, expected):
    assert compute_editor_grade(clip_d_drop, clip_s_drop) == expected


@pytest.mark.parametrize(
    ("measurements", "findings", "expected_grade", "expected_text"),
    [
        ({"gain": 3}, {}, "unprotected", "does not clearly tell it from noise"),
        ({"times_noise": 3.5, "gain": 1.499}, {}, "weak", "Damage gain: 1.49."),
        ({"times_noise": 3.5, "gain": 1.5}, {}, "strong", "damages the image that an editor starts from"),
        ({"times_noise": 2.5, "gain": 4}, {}, "moderate", "It is moderate"),
        ({"times_noise": 3.5, "gain": None}, {}, "weak", "which was not measured"),
        ({"times_noise": 3.5, "gain": 4, "resolution": 128}, {}, "weak", "editors work at 512 px"),
        ({"other_encoder": 3.5, "gain": 4}, {}, "weak", "against another encoder"),
        ({"sam_iou": 0.3}, {}, "moderate", "mask of the whole asset keeps 30%"),
        ({"sam_iou": 0.9, "click_iou": 0.5}, {}, "weak", "masks from clicks keep 50%"),
        ({"times_noise": 3.5, "sam_iou": 0.9}, {}, "weak", "needs a damage gain of 1.5"),
        ({}, {"approaches_target": True}, "weak", "toward its target"),
        ({}, {"editor_grades": {"A": "strong", "B": "moderate"}}, "moderate", "(A: strong; B: moderate)"),
        ({"times_noise": 3.5, "gain": 4}, {"editor_grades": {"A": "unprotected"}}, "unprotected", "(A: unprotected)"),
        ({"times_noise": 3.5, "gain": 4}, {"is_covered": False}, "not covered", "cameras that see all of it"),
        ({}, {"is_covered": False, "editor_grades": {"A": "strong"}}, "not covered", "missed much of the asset"),
    ],
)
def test_verdict_combines_the_findings_and_gives_its_reason(measurements, findings, expected_grade, expected_text):
    assessment = create_assessment(**measurements)

    verdict = compute_verdict(assessment, **{"is_covered": True} | findings)

    marker = create_marker(draft=False, grade=verdict.grade)
    assert verdict.grade == expected_grade
    report_lines = format_protection_report(assessment, [], verdict, None, ProtectSettings(), marker)
    assert expected_text in " ".join(report_lines)


@pytest.mark.parametrize(
    ("editor_grades", "expected", "expected_scope"),
    [
        (
            {},
            ["Verdict: weak.", "No real editor was run."],
            "what an editor starts from, at 512 px, but not on real edits",
        ),
        (
            {"SDEdit": "strong"},
            ["Verdict: strong.", "Tested on 1 real editor."],
            "edits by SDEdit; no other editor was tested",
        ),
    ],
)
def test_headline_says_whether_an_editor_was_run(editor_grades, expected, expected_scope):
    assessment = create_assessment(times_noise=3.5)
    verdict = compute_verdict(assessment, is_covered=True, editor_grades=editor_grades)
    assert format_headline(verdict) == expected
    assert describe_scope(assessment, verdict) == f"Measured on {expected_scope}."


def test_editor_that_clip_did_not_score_has_no_grade():
    rows = [
        {"name": "A"} | NOT_MEASURED,
        {"name": "B", "effect": NOT_MEASURED},
        {"name": "C", "effect": {"clip_d_drop": 1.2, "clip_s_drop": 3}},
    ]
    assert get_editor_grades(rows) == {"C": "moderate"}


@pytest.mark.parametrize(
    ("times_noise", "expected_text"),
    [(3.5, "does not clearly beat noise on white."), (1, "beats noise only at 32 px,")],
)
def test_conditions_that_differ_from_the_assessment_are_named(times_noise, expected_text):
    strength = {
        "resolutions": [{"name": "At 32 px", "held_out": asdict(create_metrics(3))}],
        "distances": [],
        "backgrounds": [{"name": "On white", "held_out": asdict(create_metrics(1))}],
        "encoders": [{"name": "Against FLUX"} | NOT_MEASURED],
    }
    (sentence,) = describe_other_conditions(strength, create_assessment(times_noise))
    assert expected_text in sentence


@pytest.mark.parametrize(("times_noise", "expected_number"), [(1.487, "1.4"), (2, "2.0"), (2.3, "2.3")])
def test_times_noise_is_not_rounded_up_to_the_next_grade(times_noise, expected_number):
    assert f" {expected_number} times" in describe_strength("at 64 px", create_metrics(times_noise))


def test_ratio_that_may_be_chance_is_not_quoted():
    sentence = describe_strength("at 64 px", create_metrics(3.5, beyond_chance=False))
    assert "chance" in sentence
    assert "3.5" not in sentence


def test_psnr_is_not_rounded_up_to_the_next_visibility_level():
    assert "visible close up (37 dB" in describe_visibility(37.7, 20)


def test_unmeasured_items_are_listed_once_under_their_reason():
    report = {
        "visibility": {"held_out": {"lpips": NOT_MEASURED}, "training": {"lpips": NOT_MEASURED, "psnr": 40}},
        "editors": [{"name": "SDEdit"} | NOT_MEASURED],
        "survival": {"not_measured": "Another reason."},
    }
    assert group_unmeasured_items(report) == {"A reason.": ["LPIPS", "SDEdit"], "Another reason.": ["Survival"]}
