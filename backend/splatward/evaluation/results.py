"""What a report section returns, and how it marks a metric that can't be measured."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from splatward_core import ModelLoadError

from ..models.loading import get_model_display_name

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]  # an object of report.json
_Value = TypeVar("_Value")

NOT_MEASURED = "not_measured"  # the key under which report.json gives the reason for a missing value


@dataclass(frozen=True)
class ReportImages:
    """Images [H, W, 3] for the report pages, by the keys that the templates use.

    An image is shareable only if it was made from the changed asset alone, with no attack on its protection.
    """

    private: dict[str, Tensor] = field(default_factory=dict)
    shareable: dict[str, Tensor] = field(default_factory=dict)

    def update(self, other: "ReportImages") -> None:
        """Add the images of `other`. Its private images stay private."""
        self.private.update(other.private)
        self.shareable.update(other.shareable)


@dataclass(frozen=True)
class SectionResult:
    """The output of a report section, or of one row of it."""

    metrics: Any  # its value in report.json
    images: ReportImages = field(default_factory=ReportImages)


class NotMeasurableError(Exception):
    """A metric can't be measured. The report shows the message instead of the value."""


def mark_not_measured(reason: str) -> Metrics:
    """Return the placeholder that report.json has for a missing value."""
    return {NOT_MEASURED: reason}


def is_measured(value: object) -> bool:
    """Return whether `value`, from report.json, is anything other than a placeholder."""
    return not (isinstance(value, dict) and NOT_MEASURED in value)


def try_measure(function: Callable[..., _Value], *arguments: Any) -> _Value | Metrics:
    """Return `function(*arguments)`, or a placeholder if that raises `NotMeasurableError`."""
    try:
        return function(*arguments)
    except NotMeasurableError as error:
        logger.info("Not measured: %s", error)
        return mark_not_measured(str(error))


def try_section(function: Callable[..., SectionResult], *arguments: Any) -> SectionResult:
    """Return `function(*arguments)`, or a placeholder with no images if that raises `NotMeasurableError`."""
    result = try_measure(function, *arguments)
    return result if isinstance(result, SectionResult) else SectionResult(result)


def load_optional_model(load: Callable[[str], _Value], name: str) -> _Value:
    """Return `load(name)`, or raise `NotMeasurableError`, so that the rest of the report is still measured."""
    try:
        return load(name)
    except ModelLoadError as error:
        logger.debug("Model %s can't be loaded", name, exc_info=True)
        # The reason appears on the shareable page, which must not reveal a local path.
        raise NotMeasurableError(str(error).replace(name, get_model_display_name(name))) from error
