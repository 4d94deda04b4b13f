"""The Earlier Results panel."""

import time

from bpy.types import Context

from ..client import job_runner
from ..runtime.state import ConnectionState, JobListing, runtime_state
from .widgets import SidebarPanel

_MAX_LISTED_JOBS = 10


def _describe_job(job: JobListing) -> str:
    detail = time.strftime("%a %H:%M", time.localtime(job["submitted"])) if job["state"] == "done" else "working"
    return f"Fetch {job['label']} ({job['kind']} job, {detail})"


class SPLATWARD_PT_results(SidebarPanel):
    bl_label = "Earlier Results"
    bl_order = 3
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        layout = self.layout
        if runtime_state.connection_state is not ConnectionState.CONNECTED:
            layout.operator("splatward.start_backend", text="Look for Results", icon="FILE_REFRESH")
            return
        jobs = job_runner.list_fetchable_jobs()
        for job in jobs[:_MAX_LISTED_JOBS]:
            button = layout.operator("splatward.fetch_result", text=_describe_job(job), translate=False, icon="IMPORT")
            button.job = job["job"]
        if not jobs:
            layout.label(text="The backend holds no results")
        layout.operator("splatward.forget_everything", icon="TRASH")


CLASSES = (SPLATWARD_PT_results,)
