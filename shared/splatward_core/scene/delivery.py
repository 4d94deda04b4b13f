"""Checking that an asset is protected, and stripping everything but its Gaussians, before it goes to a recipient."""

from ..errors import SplatwardError
from .activated_splats import to_single_line
from .protection_marker import NOT_COVERED, ProtectionState, contains_original_gaussians, get_marker, with_marker
from .splats import ANTIALIASED_COMMENT, Splats, create_record_array, format_up

_REFUSAL_REASONS = {
    # With no marker, a file may still be a protected copy: an SPZ or .splat from another machine, for example.
    "unprotected": "is not protected, as far as a marker or this machine's records show: protect the original, and"
    " deliver the result",
    "draft": "has only a draft protection: protect the original in full, and deliver the result",
    "failed": "measured as unprotected, no better than noise: protect the original with more steps, a higher"
    " resolution or a higher strength",
    "changed": "has changed since it was protected, and parts of it may be unprotected: make the change to the"
    " original, and protect the result",
}
COVERAGE_REMEDY = (
    "protect the original with automatic cameras; if those were used, give cameras that see all of it, or protect it"
    " in parts"
)
_NOT_COVERED_REASON = f"is not covered, because its training cameras missed much of it: {COVERAGE_REMEDY}"
_CONTAINS_ORIGINAL_REASON = (
    "holds the original whole, beside added Gaussians that a recipient can delete: protect the original with the"
    " baked method"
)
_OVERRIDE_HINT = "To send it as it is, turn on `anyway` (--anyway)."
CREDIT_COMMENT = "Credit: "


def get_refusal(
    state: ProtectionState,
    name: str,
    override_hint: str = _OVERRIDE_HINT,
    *,
    grade: str | None = None,
    holds_original: bool = False,
    allow_draft: bool = False,
) -> str | None:
    """Return why the asset called `name` should not be delivered, followed by `override_hint`, or None if it may be."""
    if grade == NOT_COVERED:
        return f"{name} {_NOT_COVERED_REASON}. {override_hint}"
    if state == "draft" and allow_draft:
        state = "protected"
    if holds_original and state in ("protected", "failed"):
        return f"{name} {_CONTAINS_ORIGINAL_REASON}. {override_hint}"
    if state == "protected":
        return None
    return f"{name} {_REFUSAL_REASONS[state]}. {override_hint}"


def check_deliverable(
    state: ProtectionState, name: str, override_hint: str = _OVERRIDE_HINT, *, grade: str | None = None
) -> None:
    """Raise unless `state` is that of a full, intact protection."""
    refusal = get_refusal(state, name, override_hint, grade=grade)
    if refusal:
        raise SplatwardError(refusal)


def prepare_for_delivery(
    splats: Splats, name: str, *, credit: str = "", anyway: bool = False, allow_draft: bool = False
) -> Splats:
    """Return only the rendered columns of the valid rows, after checking the protection unless `anyway` is set.

    Other columns, elements and comments are dropped, since they may hold the original colors or a path.
    """
    marker = get_marker(splats)
    if not anyway:
        holds_original = contains_original_gaussians(splats)
        refusal = get_refusal(
            marker.protection, name, grade=marker.grade, holds_original=holds_original, allow_draft=allow_draft
        )
        if refusal:
            raise SplatwardError(refusal)
    valid_rows = splats.take(splats.valid_mask).rows
    stripped = Splats(create_record_array({column: valid_rows[column] for column in splats.rendered_column_names}))
    if splats.up.tolist() != stripped.up.tolist():
        stripped = stripped.with_up(format_up(splats.up))
    if splats.antialiased:
        stripped = stripped.with_comment(ANTIALIASED_COMMENT, "")
    credit = to_single_line(credit).strip()
    if credit:
        stripped = stripped.with_comment(CREDIT_COMMENT, credit)
    return with_marker(stripped, marker)
