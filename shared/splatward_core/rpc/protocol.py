"""The messages between a client and the server. A message is one JSON frame, followed by at most one raw frame."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, TypeVar, get_args

from ..errors import ProtocolError
from ..notices import Notice, NoticeCode, get_notice_code
from ..version import __version__

PROTOCOL_VERSION = 2
CHUNK_BYTES = 4 << 20
MAX_FRAME_BYTES = 2 * CHUNK_BYTES
MAX_REQUEST_BYTES = 256 << 10  # applies to a request's JSON frame
# Every release answers these operations, so that a server of another version can be identified and stopped.
VERSIONLESS_OPERATIONS = ("hello", "stop")

_NUMBER_LIMIT = 2**53  # a float64 holds every integer below this exactly
_PATH_CHARACTERS = frozenset("/\\:\0")
_MAX_DURATION_IN_SECONDS = 90
_MAX_DURATION_IN_MINUTES = 90
_DURATION_STEP_SECONDS = 5

Message = dict[str, Any]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
FieldValue = TypeVar("FieldValue")


def get_typed_field(message: Any, name: str, field_type: type[FieldValue]) -> FieldValue:
    """Return a field of an untrusted message, after checking its type and, for a number, its range."""
    value = message.get(name) if isinstance(message, dict) else None
    if type(value) is not field_type:
        raise ProtocolError(f"The field {name!r:.80} must be {field_type.__name__}, not {type(value).__name__}.")
    if isinstance(value, int | float) and not 0 <= value < _NUMBER_LIMIT:
        raise ProtocolError(f"The field {name!r:.80} must be at least 0 and below 2**53.")
    return value


def _parse_notices(message: Message) -> list[str]:
    notices = list(get_typed_field(message, "notices", list))
    if not all(isinstance(text, str) for text in notices):
        raise ProtocolError("The field 'notices' must be a list of str.")
    if "notice_codes" not in message:  # older job records have none
        return notices
    codes = get_typed_field(message, "notice_codes", list)
    for index, code in enumerate(codes[: len(notices)]):
        if code != NoticeCode.GENERAL and code in list(NoticeCode):
            notices[index] = Notice(notices[index], NoticeCode(code))
    return notices


def _parse_file_sizes(message: Message) -> dict[str, int]:
    file_sizes = get_typed_field(message, "files", dict)
    for name in file_sizes:
        get_typed_field(file_sizes, name, int)
        # The client uses these as file names on its own disk.
        if not name or name.startswith(".") or _PATH_CHARACTERS.intersection(name):
            raise ProtocolError(f"The output name {name!r:.80} is not a plain file name.")
    return file_sizes


@dataclass
class Status:
    """The progress or the outcome of a job. The field names are public, and are stored and sent."""

    state: JobState = "queued"
    stage: str = "Waiting for the backend"
    done: int = 0  # completed steps of the stage
    total: int = 0  # 0 if the stage has no step count
    seconds_left: float | None = None  # for the whole job
    notices: list[str] = field(default_factory=list)
    previews: int = 0  # number of previews so far
    error: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)  # size in bytes of each output, by name
    preview: bytes = field(default=b"", repr=False)  # the latest PNG, which is sent as a raw frame
    is_internal_error: bool = False  # whether `error` describes a bug

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")

    def to_message(self) -> Message:
        """Return the JSON fields, which exclude `preview`."""
        message = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name != "preview"}
        message["notice_codes"] = [get_notice_code(notice) for notice in self.notices]
        return message

    @classmethod
    def from_message(cls, message: Message, preview: bytes = b"") -> Self:
        """Validate and parse the output of `to_message`."""
        state: Any = get_typed_field(message, "state", str)
        if state not in get_args(JobState):
            raise ProtocolError(f"The field 'state' must be one of {get_args(JobState)}, not {state!r:.80}.")
        seconds_left = message.get("seconds_left")
        if not (isinstance(seconds_left, float) and math.isfinite(seconds_left)):
            seconds_left = None
        return cls(
            state=state,
            stage=get_typed_field(message, "stage", str),
            done=get_typed_field(message, "done", int),
            total=get_typed_field(message, "total", int),
            seconds_left=seconds_left,
            notices=_parse_notices(message),
            previews=get_typed_field(message, "previews", int),
            error=get_typed_field(message, "error", str),
            summary=get_typed_field(message, "summary", dict),
            files=_parse_file_sizes(message),
            preview=preview,
            is_internal_error=message.get("is_internal_error") is True,
        )


ProgressCallback = Callable[[Status], None]  # it may raise `Cancelled` to cancel the job


def encode_message(message: Message, raw: bytes = b"") -> list[bytes]:
    """Return the frames of `message`, with the versions of the protocol and of this release added."""
    json_frame = json.dumps({"protocol": PROTOCOL_VERSION, "version": __version__, **message}).encode()
    return [json_frame, raw] if raw else [json_frame]


def decode_message(frames: Sequence[bytes], max_bytes: int = MAX_FRAME_BYTES) -> tuple[Message, bytes]:
    """Return the JSON object and the raw bytes in `frames`. `max_bytes` limits the JSON frame."""
    if len(frames) not in (1, 2):
        raise ProtocolError(f"A message must have 1 or 2 frames, not {len(frames)}.")
    if len(frames[0]) > max_bytes:
        raise ProtocolError(f"A message of {len(frames[0]):,} bytes is over the limit of {max_bytes >> 10} KB.")
    try:
        message = json.loads(frames[0])
    except (ValueError, RecursionError) as error:
        raise ProtocolError("A message's first frame is not valid JSON.") from error
    if not isinstance(message, dict):
        raise ProtocolError(f"A message's first frame must be a JSON object, not {type(message).__name__}.")
    return message, b"".join(frames[1:])


def is_same_release(message: Message) -> bool:
    """Return whether the sender of `message` has this protocol version and this release."""
    return message.get("protocol") == PROTOCOL_VERSION and message.get("version") == __version__


def create_version_mismatch_error(server_version: object, client_version: object) -> ProtocolError:
    """Return the error for a server and a client of different releases."""
    return ProtocolError(
        f"The backend is Splatward version {server_version!s:.40} but this is version {client_version!s:.40}: install"
        " the same version on both sides, then stop the running backend with `splatward serve --stop`."
    )


def format_duration(seconds: float) -> str:
    """Format a duration as rounded seconds, minutes or hours."""
    if seconds < _MAX_DURATION_IN_SECONDS:
        step_count = max(1, round(seconds / _DURATION_STEP_SECONDS))
        return f"{step_count * _DURATION_STEP_SECONDS} seconds"
    minutes = seconds / 60
    if minutes < _MAX_DURATION_IN_MINUTES:
        return f"{minutes:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
