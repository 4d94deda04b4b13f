"""The evaluate job: a report on what a protection or an edit has done to an asset."""

import json
from dataclasses import asdict

from splatward_core import (
    EvaluateSettings,
    Marker,
    Splats,
    SplatwardError,
    __version__,
    get_marker,
    get_protection_state,
    write_bytes,
)
from splatward_core.formats.prompts import read_prompts
from splatward_core.settings.registry import PRIVATE_REPORT_FILE_NAME, REPORT_JSON_FILE_NAME, SHAREABLE_REPORT_FILE_NAME

from ..engine.device import trim_heap
from ..evaluation.context import QUICK_CROP_SIZE, EvaluationContext
from ..evaluation.pipeline import Evaluation, evaluate_change
from ..evaluation.results import Metrics
from ..models.loading import get_model_display_name
from ..models.vae_encoder import load_encoder
from ..report.html import render_private_page, render_shareable_page
from ..report.summary import (
    describe_scope,
    describe_unmeasured_editors,
    format_evaluation_summary,
    format_headline,
    format_weaknesses,
)
from .common.context import JobContext, Summary
from .common.editor_input import load_workflow
from .common.original import OriginalAsset
from .common.provenance import REPORT_FORMAT

REPORT_VERSION = 1


def _load_inputs(settings: EvaluateSettings, context: JobContext) -> tuple[EvaluationContext, Splats | None, Marker]:
    """Return the arguments of `evaluate_change`. Each file's rows are released as soon as they are not needed."""
    inputs = context.inputs
    progress = context.progress
    if "changed" not in inputs:
        raise SplatwardError("The input 'changed' is missing: give a protected or edited copy of the original.")
    prompts = read_prompts(inputs["prompts"]) if "prompts" in inputs else []
    workflow = load_workflow(settings, context)
    original, original_splats = OriginalAsset.load("scene", settings.rig, context)
    original_state = get_protection_state(original_splats)
    editor_splats = original_splats if prompts else None
    del original_splats
    trim_heap()
    changed_splats, changed = original.load_changed_copy(inputs["changed"], progress)
    marker = get_marker(changed_splats)
    del changed_splats
    if original_state != "unprotected" and marker.protection == "unprotected":
        raise SplatwardError(
            f"{inputs['scene'].name} has a protection marker and {inputs['changed'].name} has none:"
            " give the original first."
        )
    second_copy = None
    if "second_copy" in inputs:
        second_copy = original.load_changed_copy(inputs["second_copy"], progress)[1]
    evaluation_context = EvaluationContext(
        original=original.gaussians,
        changed=changed,
        second_copy=second_copy,
        rig=original.rig,
        surface_points=original.surface_points,
        prompts=prompts,
        settings=settings,
        progress=progress,
        workflow=workflow,
    )
    return evaluation_context, editor_splats, marker


def run_evaluate_job(settings: EvaluateSettings, context: JobContext) -> Summary:
    """Compare the input "changed" with the input "scene", and write report.json and both HTML pages."""
    inputs = context.inputs
    progress = context.progress
    evaluation_context, editor_splats, marker = _load_inputs(settings, context)
    trim_heap()
    progress.start_stage("Loading the encoder, which is downloaded on first use")
    load_encoder(settings.encoder[0])  # The verdict needs it, so it is the only model whose absence fails the job.
    evaluation = evaluate_change(evaluation_context, editor_splats, marker)

    progress.start_stage("Writing the report")
    report = _create_report(evaluation_context, evaluation, marker, inputs["scene"].name, inputs["changed"].name)
    output_directory = context.output_directory
    write_bytes(output_directory / REPORT_JSON_FILE_NAME, json.dumps(report, indent=1).encode())
    write_bytes(output_directory / PRIVATE_REPORT_FILE_NAME, render_private_page(report, evaluation.images))
    write_bytes(output_directory / SHAREABLE_REPORT_FILE_NAME, render_shareable_page(report, evaluation.images))
    return {
        "verdict": report["verdict"],
        "grade": report["grade"],
        "headline": report["headline"],
        "report": [report["headline"][0], report["scope"], *report["summary"], *report["weaknesses"]],
    }


def _create_report(
    context: EvaluationContext, evaluation: Evaluation, marker: Marker, original_name: str, changed_name: str
) -> Metrics:
    """Return the contents of report.json. `marker` is that of the changed asset."""
    settings = context.settings
    return {
        "format": REPORT_FORMAT,  # It comes first, because `is_unmodified_output` reads only the first bytes.
        "version": REPORT_VERSION,
        "splatward": __version__,
        "original": original_name,
        "changed": changed_name,
        "marker": marker.protection,
        "grade": marker.grade,
        "verdict": evaluation.verdict.grade,
        "coverage": context.rig.coverage,
        "headline": format_headline(evaluation.verdict),
        "scope": describe_scope(evaluation.assessment, evaluation.verdict),
        "summary": format_evaluation_summary(evaluation, context.rig.coverage, marker),
        "weaknesses": [
            *format_weaknesses(evaluation.sections["survival"]),
            *describe_unmeasured_editors(evaluation),
        ],
        "method": {
            "full": settings.full,
            "resolution": settings.resolution,
            "verdict_resolution": evaluation.assessment.resolution,
            "window": None if settings.full else QUICK_CROP_SIZE,
            "views": {split: len(cameras) for split, cameras in context.cameras.items()},
            "encoder": get_model_display_name(settings.encoder[0]),
        },
        "prompts": [asdict(prompt) for prompt in context.prompts],
        **evaluation.sections,
    }
