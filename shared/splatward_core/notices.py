"""Messages for the user that carry a machine-readable code."""

from enum import StrEnum
from typing import Self


class NoticeCode(StrEnum):
    """The kinds of notice that programs need to recognize. The values are stored and sent."""

    GENERAL = "general"
    CAMERA_RIG = "camera_rig"
    LOW_COVERAGE = "low_coverage"
    TIME_ESTIMATE = "time_estimate"
    UNKNOWN_UP_AXIS = "unknown_up_axis"


class Notice(str):
    """The text of a notice, with a machine-readable `code`."""

    code: NoticeCode

    def __new__(cls, text: str, code: NoticeCode = NoticeCode.GENERAL) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice


def get_notice_code(notice: str) -> NoticeCode:
    """Return the code of `notice`, which is GENERAL for a plain string."""
    return notice.code if isinstance(notice, Notice) else NoticeCode.GENERAL
