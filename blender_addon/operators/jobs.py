"""The operators that apply to a job of any kind."""

from bpy import props
from bpy.types import Context

from .. import core
from ..client import connection, job_io, job_runner
from ..properties import ARGUMENT_OPTIONS
from ..runtime.state import runtime_state
from .base import NO_UNDO, JobOperator, Operator


class SPLATWARD_OT_cancel_job(Operator):
    """Cancel the running job, and leave the scene unchanged"""

    bl_idname = "splatward.cancel_job"
    bl_label = "Cancel"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        if runtime_state.job_task:
            runtime_state.job_task.is_cancelled = True


class SPLATWARD_OT_fetch_result(JobOperator):
    """Download the asset or the report of an earlier job. By default the backend keeps results for a week"""

    bl_idname = "splatward.fetch_result"
    bl_label = "Fetch Result"

    job: props.StringProperty(
        description="The id of the job whose result to fetch. By default it is the latest job", options=ARGUMENT_OPTIONS
    )

    def start_job(self, context: Context, *, blocking: bool) -> None:
        if blocking:  # no panel has polled the backend
            core.run_blocking(connection.refresh_backend_status(start=True))
        job = next((job for job in job_runner.list_fetchable_jobs() if self.job in ("", job["job"])), None)
        if job is None:
            description = f"result for job={self.job!r}" if self.job else "results"
            raise core.SplatwardError(f"The backend holds no {description}.")
        if core.JOB_SPECS[job["kind"]].writes_report:
            handle_result = job_io.create_report_handler(job["label"], open_in_browser=not blocking)
        else:
            handle_result = job_io.create_asset_handler(job["label"])
        job_runner.fetch_job(job, handle_result, blocking=blocking)


CLASSES = (SPLATWARD_OT_cancel_job, SPLATWARD_OT_fetch_result)
