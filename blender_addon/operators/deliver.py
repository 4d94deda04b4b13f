"""Export for Delivery."""

import logging
from dataclasses import replace
from pathlib import Path

from bpy import props
from bpy.types import Context, Event, Object

from .. import core, properties
from ..client import job_io, job_runner
from ..client.job_runner import JobInput, JobRequest
from ..data import asset, snapshot_cache
from ..data.mesh_storage import is_asset
from ..data.snapshot import Snapshot
from ..runtime.state import runtime_state
from .base import ExportOperator

logger = logging.getLogger(__name__)

_ALTERNATIVE = "To write it as it is, use Export."


def _get_disabled_reason(asset_object: Object) -> str | None:
    state = snapshot_cache.request_protection_state(asset_object)
    if state is None or isinstance(state, core.SplatwardError):
        return None
    return core.get_refusal(state, asset_object.name, _ALTERNATIVE, grade=snapshot_cache.request_grade(asset_object))


def _check_deliverable(context: Context, asset_object: Object) -> None:
    state = snapshot_cache.get_protection_state(context, asset_object)
    results = asset.find_results(context, asset_object)
    if state == "unprotected" and results:
        raise core.SplatwardError(f"{asset_object.name} is the unprotected original: did you mean {results[-1].name}?")
    core.check_deliverable(state, asset_object.name, _ALTERNATIVE, grade=snapshot_cache.get_grade(asset_object))


def _create_request(context: Context, asset_object: Object, settings: core.DeliverSettings) -> JobRequest:
    """For a lossy format, the request includes the original, to measure how much protection the file keeps."""
    inputs: dict[str, JobInput] = job_io.collect_scene_inputs(context, asset_object)
    input_names = {"scene": asset_object.name}
    original = asset.find_original(context, asset_object)
    if original and settings.format != "ply":
        try:
            original_inputs = job_io.collect_scene_inputs(context, original)
        except core.SplatwardError as error:
            logger.info("Delivering %s without measuring it against its original: %s", asset_object.name, error)
        else:
            inputs = original_inputs | {"original": original_inputs["scene"], "scene": inputs["scene"]}
            input_names["original"] = original.name
    return JobRequest("deliver", settings, inputs, asset_object.name, input_names)


def _add_fingerprint(
    snapshot: Snapshot,
    settings: core.DeliverSettings,
    result_path: Path,
    *,
    recipient_name: str,
    asset_name: str,
    file_name: str,
) -> list[str]:
    """Replace the job's result with the recipient's copy, and return warnings. The backend never learns of it."""
    file_splats = snapshot.to_file_splats()
    splats = core.prepare_for_delivery(file_splats, asset_name, credit=settings.credit, anyway=settings.anyway)
    return core.write_fingerprinted_copy(
        splats, result_path, recipient_name=recipient_name, asset_name=asset_name, file_name=file_name
    )


def _write_delivery(result_path: Path, output_path: Path, status: core.Status) -> None:
    core.check_output_is_not_scan(output_path)
    core.record_delivery(result_path, output_path, status.summary)
    core.write_bytes(output_path, result_path.read_bytes())


@properties.add_setting_properties(core.DeliverSettings, exclude=["format", "rig", "encoder"])
class SPLATWARD_OT_export_delivery(ExportOperator):
    """Export the protected asset for a buyer, with no data of the original, and report how much protection it keeps"""

    bl_idname = "splatward.export_delivery"
    bl_label = "Export for Delivery"

    # With SKIP_SAVE, the next export does not get this one's recipient by accident.
    recipient: props.StringProperty(
        name="Recipient",
        description="Add this recipient's fingerprint, which Trace a File finds in a leaked copy. The name stays on"
        " this computer. If it is empty, the file has no fingerprint",
        options={"SKIP_SAVE"},
    )

    @classmethod
    def poll(cls, context: Context) -> bool:
        if not is_asset(context.active_object):
            return super().poll(context)
        # The panel disables the button, and its tooltip shows this message. A script may still pass `anyway`.
        cls.poll_message_set(_get_disabled_reason, context.active_object)
        return True

    def _check_asset(self, context: Context) -> None:
        if not self.anyway:
            _check_deliverable(context, context.active_object)

    def invoke(self, context: Context, event: Event) -> set[str]:
        status = self.call_and_report(lambda: self._check_asset(context))
        return status if "CANCELLED" in status else super().invoke(context, event)

    def draw(self, context: Context) -> None:
        self.layout.prop(self, "format")
        self.layout.prop(self, "recipient")
        self.layout.prop(self, "credit")

    def run(self, context: Context) -> None:
        self._check_asset(context)
        path = self.get_output_path(context)
        core.check_output_is_not_scan(path)
        format_name = core.get_output_format(path)
        arguments = {"format": format_name, "credit": self.credit, "anyway": self.anyway}
        settings = core.DeliverSettings.from_dict(properties.get_measurement_settings(context) | arguments)
        recipient_name = core.parse_recipient_name(self.recipient) if self.recipient else None
        asset_name = context.active_object.name
        snapshots: list[Snapshot] = []

        def keep_snapshot(snapshot: Snapshot) -> dict[str, bytes]:
            snapshots.append(snapshot)  # The job's result may be quantized, so the fingerprint is added to this.
            return {}

        def save_delivery(output_directory: Path, status: core.Status) -> core.Coroutine[None]:
            result_path = output_directory / f"{core.registry.DELIVERY_FILE_PREFIX}{format_name}"
            lines = [f"Wrote {path.name}.", *status.summary["report"]]
            if recipient_name is not None:
                names = {"recipient_name": recipient_name, "asset_name": asset_name, "file_name": path.name}
                notices = yield from core.run_in_thread(
                    lambda: _add_fingerprint(snapshots.pop(), settings, result_path, **names)
                )
                lines += [core.describe_fingerprint(), *notices]
                runtime_state.delivery_lines = None  # the list is out of date
            yield from core.run_in_thread(lambda: _write_delivery(result_path, path, status))
            runtime_state.info_message = "\n".join(lines)

        request = _create_request(context, context.active_object, settings)
        if recipient_name is not None:
            request = replace(request, derive_inputs=keep_snapshot)
        job_runner.run_job(request, save_delivery, blocking=self.is_blocking)
        if self.is_blocking:
            self.report_message("INFO", runtime_state.info_message)


CLASSES = (SPLATWARD_OT_export_delivery,)
