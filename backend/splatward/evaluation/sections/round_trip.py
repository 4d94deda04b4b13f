"""The report's opening section: the first window before and after the VAE round trip, and the damage in all of them."""

from dataclasses import asdict

from ..assessment import Assessment
from ..results import ReportImages, SectionResult, mark_not_measured


def report_round_trip(assessment: Assessment) -> SectionResult:
    """Return the damage metrics and the images. Each image is private, since a round trip can weaken the protection."""
    round_trip = assessment.round_trip
    if round_trip is None:
        return SectionResult(mark_not_measured(assessment.missing_reasons["round_trip"]))
    images = {
        "window/original": round_trip.original_images[0],
        "window/changed": round_trip.changed_images[0],
        "round_trip/original": round_trip.original_round_trips[0],
        "round_trip/changed": round_trip.changed_round_trips[0],
    }
    return SectionResult(asdict(round_trip.metrics), ReportImages(private=images))
