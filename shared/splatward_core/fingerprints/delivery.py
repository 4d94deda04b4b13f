"""Writing a recipient's copy of an asset. No message or log line here holds the recipient's name."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from ..errors import SplatwardError
from ..formats import UNQUANTIZED_FORMATS, get_output_format, read_splats, write_splats
from ..rpc.protocol import ProgressCallback, Status
from ..scene.splats import Splats
from .cloud import Cloud
from .embedding import Reference, compute_reference_id, embed_fingerprint
from .registry import Recipient, Registry
from .tracing import Match, score_key, trace_cloud

_MIN_Z_SCORE = 10  # of a delivered file; a trace with a million tests names a recipient from 7.4
_MIN_ROBUST_Z_SCORE = 25  # a tenth of the Gaussians then still scores 7.9
_MIN_OWN_FRACTION = 0.9
_STAGE = "Adding the fingerprint"

logger = logging.getLogger(__name__)


class _FingerprintedCopy(NamedTuple):
    splats: Splats
    reference: Reference
    recipient: Recipient


def _is_own_copy(splats: Splats, match: Match, recipient_name: str) -> bool:
    """Return whether `match` is of the same recipient, and covers nearly all of `splats`."""
    is_same_recipient = match.delivery.recipient.has_name(recipient_name)
    return is_same_recipient and len(match.instance.alignment.suspect_indices) >= _MIN_OWN_FRACTION * len(splats)


def _create_copy(
    splats: Splats, asset_name: str, recipient_name: str, registry: Registry, on_progress: ProgressCallback
) -> _FingerprintedCopy:
    """Add the recipient's fingerprint to `splats`, unless they already carry it. Raise if they carry another's."""
    reference = registry.load_reference(compute_reference_id(splats))
    if reference is None:
        matches = trace_cloud(Cloud.from_splats(splats), registry, on_progress, thorough=False).matches
        if len(matches) == 1 and _is_own_copy(splats, matches[0], recipient_name):
            return _FingerprintedCopy(splats, matches[0].instance.reference, matches[0].delivery.recipient)
        if matches:
            raise SplatwardError(
                f"{asset_name} already carries a fingerprint, so a leak of the new copy would also point to the earlier"
                " recipient: deliver the protected asset that it was made from."
            )
        on_progress(Status("running", _STAGE))
        reference = Reference.from_splats(splats)
    recipient = registry.ensure_recipient(recipient_name)
    return _FingerprintedCopy(embed_fingerprint(splats, reference, recipient.key), reference, recipient)


def _create_erased_error(asset_name: str, format_name: str, z_score: float) -> SplatwardError:
    if format_name in UNQUANTIZED_FORMATS:
        cause = "it has too few distinct Gaussians, or lies too far from the origin for its coordinates' precision"
    else:
        cause = f"it has too few distinct Gaussians, or a .{format_name} rounds their positions too coarsely"
    remedy = "deliver it without a recipient" if format_name in UNQUANTIZED_FORMATS else "deliver a .ply"
    return SplatwardError(
        f"{asset_name} can't hold a fingerprint (z = {z_score:.1f}, and {_MIN_Z_SCORE} is needed), because {cause}:"
        f" {remedy}."
    )


def write_fingerprinted_copy(
    splats: Splats,
    staged_path: Path,
    *,
    recipient_name: str,
    asset_name: str,
    file_name: str,
    on_progress: ProgressCallback = lambda status: None,
) -> list[str]:
    """Write a recipient's copy, check that its fingerprint can be read back, and record it in the registry.

    Args:
        splats: The result of `prepare_for_delivery`.
        staged_path: A private path, whose extension sets the format. The caller then moves the file to `file_name`,
            so no copy exists under that name without its entry.
        recipient_name: The name under which a trace reports the copy.
        asset_name: What messages and the registry call the asset.
        file_name: What the registry calls the delivered file.
        on_progress: Receives each stage, and may raise `Cancelled`.

    Returns:
        Warnings for the user.

    Raises:
        SplatwardError: The asset carries another recipient's fingerprint, the file does not keep the fingerprint, or
            the registry can't be written.
    """
    on_progress(Status("running", _STAGE))
    if not len(splats):
        raise SplatwardError(f"{asset_name} has no Gaussian with finite values, so it can't hold a fingerprint.")
    registry = Registry()
    copy = _create_copy(splats, asset_name, recipient_name, registry, on_progress)
    write_splats(copy.splats, staged_path)
    on_progress(Status("running", "Checking the fingerprint"))
    written_cloud = Cloud.from_splats(read_splats(staged_path))
    z_score = score_key(written_cloud, copy.reference, copy.recipient.key, _MIN_ROBUST_Z_SCORE)
    logger.debug("The written file's fingerprint has z=%.1f.", z_score)
    if z_score < _MIN_Z_SCORE:
        raise _create_erased_error(asset_name, get_output_format(staged_path), z_score)
    on_progress(Status("running", "Recording the delivery"))
    with staged_path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    registry.add_delivery(copy.recipient, copy.reference, asset_name, file_name, digest)

    notices = list(registry.notices)
    if z_score < _MIN_ROBUST_Z_SCORE:
        notices.append(f"The fingerprint is weak (z = {z_score:.0f}), so a crop or an edit may remove it.")
    return notices


def describe_fingerprint() -> str:
    """Return the sentence that tells the owner what tracing a delivered file needs."""
    return f"The fingerprint can be traced only with the registry in {Registry().directory}: keep a backup of it."
