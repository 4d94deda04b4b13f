"""Adding a recipient's fingerprint to a delivery. It runs in the caller's process, so no backend learns of it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from splatward_core import (
    DeliverSettings,
    ProgressCallback,
    Status,
    describe_fingerprint,
    parse_recipient_name,
    prepare_for_delivery,
    read_splats,
    write_fingerprinted_copy,
)
from splatward_core.files import PathLike
from splatward_core.settings.registry import DELIVERY_FILE_PREFIX

from .dispatch import Postprocessor, parse_settings


def create_fingerprint_postprocessor(
    scene: PathLike, out: PathLike, recipient: str, setting_values: Mapping[str, Any]
) -> Postprocessor:
    """Return a function that replaces the deliver job's output with the copy for `recipient`."""
    recipient_name = parse_recipient_name(recipient)
    settings = cast(DeliverSettings, parse_settings("deliver", setting_values))

    def add_fingerprint(output_directory: Path, status: Status, on_progress: ProgressCallback) -> Status:
        # The job's own output may be quantized, so the fingerprint is added to the source.
        asset_name = Path(scene).absolute().name
        splats = prepare_for_delivery(read_splats(scene), asset_name, credit=settings.credit, anyway=settings.anyway)
        notices = write_fingerprinted_copy(
            splats,
            output_directory / f"{DELIVERY_FILE_PREFIX}{settings.format}",
            recipient_name=recipient_name,
            asset_name=asset_name,
            file_name=Path(out).name,
            on_progress=lambda stage_status: on_progress(replace(stage_status, notices=status.notices)),
        )
        summary = status.summary | {"report": [*status.summary["report"], describe_fingerprint()]}
        final_status = replace(status, summary=summary, notices=status.notices + notices)
        on_progress(final_status)
        return final_status

    return add_fingerprint
