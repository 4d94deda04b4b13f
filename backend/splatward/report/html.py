"""Renders the contents of report.json and the report's images as self-contained HTML pages."""

import base64
import hashlib
import io
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from torch import Tensor

from splatward_core.scene.protection_marker import FAILING_GRADES

from ..evaluation.grades import MIN_EDITOR_DROPS, MIN_TIMES_NOISE, WEAK
from ..evaluation.results import ReportImages, is_measured
from ..evaluation.verdict import MIN_KEPT_FRACTION, compute_row_grade
from ..ops.image import to_pil_image
from .summary import round_down
from .unmeasured import group_unmeasured_items

# "survival" and "weaknesses" are left out, because they would tell an attacker which attacks work.
_SHAREABLE_KEYS = (
    "format",
    "splatward",
    "changed",
    "verdict",
    "scope",
    "summary",
    "method",
    "prompts",
    "visibility",
    "round_trip",
    "strength",
    "editors",
    "edits",
)
_SHAREABLE_PROTECTION_STATES = ("protected", "draft")


def render_private_page(report: Mapping[str, Any], images: ReportImages) -> bytes:
    """Render the page for the asset's owner, with every metric and image."""
    return _render_page(report, images.private | images.shareable, is_private=True)


def render_shareable_page(report: Mapping[str, Any], images: ReportImages) -> bytes:
    """Render the page for others. The template never receives data that this page must not show."""
    shareable_report = {key: report[key] for key in _SHAREABLE_KEYS}
    if report["changed"] == report["original"]:
        shareable_report["changed"] = "An asset"
    edits = report["edits"]
    if is_measured(edits) and is_measured(edits["pca"]):
        changed_points = [point for point in edits["pca"] if point["asset"] == "changed"]
        shareable_report["edits"] = edits | {"pca": changed_points}

    # Without a marker, the changed asset may be an edit, or the original with the two files swapped.
    is_protected = report["verdict"] not in FAILING_GRADES and report["marker"] in _SHAREABLE_PROTECTION_STATES
    return _render_page(shareable_report, images.shareable if is_protected else {}, is_private=False)


def _render_page(report: Mapping[str, Any], images: Mapping[str, Tensor], *, is_private: bool) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["round_down"] = round_down
    environment.filters["grade"] = compute_row_grade
    environment.tests["measured"] = is_measured
    # These are globals, because an imported macro can't read the template's variables.
    environment.globals["images"] = {key: _encode_data_url(image) for key, image in images.items()}
    environment.globals["splits"] = {"held_out": "Held-out views", "training": "Training views"}

    script = files(__package__).joinpath("templates", "slider.js").read_text("utf-8")
    script_digest = hashlib.sha256(script.encode()).digest()  # The Content-Security-Policy allows only this script.
    page = environment.get_template("page.html").render(
        report,
        is_private=is_private,
        is_failing=report["verdict"] in FAILING_GRADES,
        unmeasured_items=group_unmeasured_items(report),
        min_editor_drop=MIN_EDITOR_DROPS[WEAK],
        min_times_noise=MIN_TIMES_NOISE[WEAK],
        min_kept_fraction=MIN_KEPT_FRACTION,
        script=script,
        script_digest=base64.b64encode(script_digest).decode(),
    )
    return page.encode(errors="replace")  # A file name may contain bytes that are not valid Unicode.


def _encode_data_url(image: Tensor) -> str:
    stream = io.BytesIO()
    to_pil_image(image).save(stream, "PNG")  # JPEG would hide the perturbation that the reader has to assess.
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
