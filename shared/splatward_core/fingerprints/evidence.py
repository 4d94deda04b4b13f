"""The self-contained page of evidence. It is built as an element tree, so every name is text and never markup."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from ..logging_config import escape_unprintable
from ..version import __version__
from .cloud import Cloud
from .embedding import MAX_SPACING_FRACTION, SCALE_FRACTION
from .preview import View, encode_image, select_view
from .summary import describe_trace, format_probability, list_relevant_instances, summarize_instance
from .tracing import MAX_FALSE_MATCH_PROBABILITY, Instance, Trace

_MAX_SHOWN_INSTANCE_COUNT = 4
_MATCHED_TINT = np.array([0.35, 1.0, 0.55])
_MIN_BRIGHTNESS = 0.35
_UNMATCHED_BRIGHTNESS = 0.6
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70rem; margin: auto; padding: 1.5rem 1rem 4rem; }
h1, h2, p, td, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; }
h2 { border-top: 1px solid #8886; font-size: 1.15rem; margin-top: 2rem; padding-top: 1rem; }
th, td { border-bottom: 1px solid #8883; padding: .3rem 1.5rem .3rem 0; text-align: left; vertical-align: top; }
table { border-collapse: collapse; }
.figures { display: grid; gap: .75rem; grid-template-columns: repeat(auto-fit, minmax(min(100%, 14rem), 1fr)); }
figure { margin: 0 0 1rem; }
figcaption { font-size: .875rem; opacity: .75; }
img { border-radius: .3rem; display: block; width: 100%; }
"""
_METHOD_PARAGRAPHS = (
    "In each recipient's copy, every Gaussian was moved along each of its three axes by at most"
    f" {SCALE_FRACTION:.0%} of its size, and {MAX_SPACING_FRACTION:.0%} of the distance to its nearest neighbour."
    " The signs come from SHAKE-256 and a random 256-bit key that only the owner holds.",
    "The suspect file was aligned with the owner's asset, and their Gaussians were paired one to one. Each displacement"
    " gave a weight w to the sign along that axis. No key was read until then. A key with signs s scores"
    " z = Σ w s / ‖w‖.",
    "If a recipient's copy had no part in the file, their signs are independent of the weights. By Hoeffding's"
    " inequality, their score then reaches z with a probability of at most exp(−z² / 2), whatever was done to the file."
    " The stated probability is that bound times the number of scores, over all assets, alignments and recipients.",
    "A match shows which copy the file derives from, and not who passed it on. The owner holds the keys, and can make"
    " any recipient's copy, so this page relies on the owner's registry.",
)


def _add_text(parent: Element, tag: str, text: str) -> None:
    SubElement(parent, tag).text = escape_unprintable(text)


def _add_table(parent: Element, rows: Iterable[tuple[str, str]]) -> None:
    table = SubElement(parent, "table")
    for label, value in rows:
        row = SubElement(table, "tr")
        _add_text(row, "th", label)
        _add_text(row, "td", value)


def _add_figure(parent: Element, jpeg: bytes, caption: str) -> None:
    figure = SubElement(parent, "figure")
    SubElement(figure, "img", src=f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", alt=caption)
    _add_text(figure, "figcaption", caption)


def _add_figures(parent: Element, instance: Instance, suspect: Cloud) -> None:
    cloud = instance.reference.cloud
    alignment = instance.alignment
    is_matched = np.zeros(len(cloud), bool)
    is_matched[alignment.reference_indices[alignment.is_confirmed]] = True
    view = select_view(cloud, is_matched)
    reference_indices = view.render_indices(cloud)
    suspect_indices = View(view.matrix @ np.linalg.inv(alignment.matrix)).render_indices(suspect)
    brightness = _MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * cloud.rgba[:, :3].mean(axis=1, keepdims=True)
    region_colors = brightness * np.where(is_matched[:, None], _MATCHED_TINT, _UNMATCHED_BRIGHTNESS)
    figures = SubElement(parent, "div", {"class": "figures"})
    _add_figure(figures, encode_image(reference_indices, cloud.rgba[:, :3]), "The owner's asset")
    _add_figure(figures, encode_image(suspect_indices, suspect.rgba[:, :3]), "The suspect file, aligned with it")
    _add_figure(figures, encode_image(reference_indices, region_colors), "The matched region, in green")


def _list_instance_rows(trace: Trace, instance: Instance) -> list[tuple[str, str]]:
    rows = []
    for match in trace.matches:
        if match.instance is instance:
            delivery = match.delivery
            rows += [
                ("Recipient", delivery.recipient.name),
                ("Score", f"z = {match.z_score:.1f}"),
                ("Probability of a false match", f"under {format_probability(trace, match)}"),
                ("First delivered", f"{delivery.date}, as {delivery.file_name}"),
                ("SHA-256 of that file", delivery.digest),
            ]
    other_scores = instance.z_scores[instance.z_scores < trace.min_z_score]
    if len(other_scores):
        score_range = f"z = {other_scores.min():.1f} to {other_scores.max():.1f}"
        rows.append(("Recipients who do not match", f"{len(other_scores):,}, with {score_range}"))
    summary = summarize_instance(instance)
    mirroring = ", and mirrored" if summary["mirrored"] else ""
    rows.append(("Matched Gaussians", f"{summary['matched_count']:,} of {summary['count']:,}"))
    rows.append(("Transform", f"scaled by {summary['scale']:.4g}{mirroring}"))
    return rows


def render_evidence_page(trace: Trace, suspect: Cloud, suspect_name: str, suspect_digest: str) -> bytes:
    """Return the page of `trace`. It holds no key, and no name of a recipient who does not match."""
    title = f"Trace of {suspect_name}"
    page = Element("html", lang="en")
    head = SubElement(page, "head")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _CONTENT_SECURITY_POLICY})
    _add_text(head, "title", title)
    SubElement(head, "style").text = _STYLE
    body = SubElement(page, "body")
    _add_text(body, "h1", title)
    for sentence in describe_trace(trace, suspect_name):
        _add_text(body, "p", sentence)
    for instance in list_relevant_instances(trace)[:_MAX_SHOWN_INSTANCE_COUNT]:
        _add_text(body, "h2", instance.deliveries[0].asset_name)
        _add_figures(body, instance, suspect)
        _add_table(body, _list_instance_rows(trace, instance))

    _add_text(body, "h2", "Method")
    for paragraph in _METHOD_PARAGRAPHS:
        _add_text(body, "p", paragraph)
    rows = [
        ("SHA-256 of the suspect file", suspect_digest),
        ("Assets searched for", f"{trace.asset_count:,}"),
        ("Alignments found", f"{len(trace.instances):,}"),
    ]
    if trace.instances:
        threshold = f"z = {trace.min_z_score:.2f}, for a probability of {MAX_FALSE_MATCH_PROBABILITY:g}"
        rows += [("Scores computed", f"{trace.test_count:,}"), ("Lowest score that matches", threshold)]
    rows.append(("Traced", f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, with Splatward {__version__}"))
    _add_table(body, rows)
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n".encode()
