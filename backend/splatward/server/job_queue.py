"""The server's jobs: those that are queued, the one that is running, and finished ones that remain on disk."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from splatward_core import Cancelled, InternalError, SplatwardError, Status
from splatward_core.errors import format_internal_error

from ..execution.worker_process import WorkerProcess
from .asset_store import AssetStore
from .job_record import JOB_ID_LENGTH, JobRecord, JobRequest, run_stored_job

# Both limits apply to each client, so that a refusal reveals nothing about the others.
MAX_UNFINISHED_JOBS = 1000
MAX_STORED_JOBS = 5000
SERVER_TRACEBACK_HINT = "The traceback is in the backend's log."

_CANCELLED_STATUS = Status("cancelled", "Cancelled")

logger = logging.getLogger(__name__)


def _create_failed_status(job: JobRecord, error: SplatwardError) -> Status:
    message = str(error).replace(f"{job.directory}{os.sep}", "")  # a client must not learn the server's paths
    return Status("failed", "Failed", error=message, is_internal_error=isinstance(error, InternalError))


class JobQueue:
    """Runs jobs one at a time in a worker process, and schedules the clients in round-robin order."""

    def __init__(self, directory: Path, store: AssetStore) -> None:
        self._directory = directory
        self._store = store
        self._worker = WorkerProcess(on_exit=store.delete_partial_checkpoints)
        loaded_jobs = map(JobRecord.load, directory.glob("[0-9a-f]" * JOB_ID_LENGTH))
        jobs = sorted(filter(None, loaded_jobs), key=lambda job: job.submission_time)
        self._jobs = {job.id: job for job in jobs}
        self._queued_jobs = [job for job in jobs if not job.status.finished]
        self._running_job: JobRecord | None = None
        self._running_future: Future[Status] = Future()
        self._last_start_times: dict[str, float] = {}  # by client id
        store.delete_partial_checkpoints()
        for job in jobs:
            if job.status.finished:
                job.delete_working_files()

    @property
    def has_unfinished_jobs(self) -> bool:
        return self._running_job is not None or bool(self._queued_jobs)

    def list_jobs(self, client_id: str) -> list[JobRecord]:
        """Return a client's jobs, newest first."""
        return [job for job in reversed(self._jobs.values()) if job.client_id == client_id]

    def list_unfinished_jobs(self, client_id: str) -> list[JobRecord]:
        """Return a client's queued and running jobs, newest first."""
        return [job for job in self.list_jobs(client_id) if not job.status.finished]

    def list_client_ids(self) -> set[str]:
        """Return the ids of the clients that have jobs."""
        return {job.client_id for job in self._jobs.values()}

    def list_ids_in_use(self, client_id: str) -> set[str]:
        """Return the ids of the assets and checkpoints in the store that a client's unfinished jobs need."""
        jobs = self.list_unfinished_jobs(client_id)
        return {file_id for job in jobs for file_id in (*job.asset_ids, job.request_digest)}

    def get_job(self, client_id: str, job_id: str) -> JobRecord:
        """Return a client's job. Another client's job raises the same error as a missing one."""
        job = self._jobs.get(job_id)
        if job is None or job.client_id != client_id:
            raise SplatwardError("The backend has no such job: `splatward jobs` lists the ids.")
        return job

    def ensure_capacity(self, client_id: str) -> None:
        """Raise unless the client may add a job, after evicting a collected job if necessary."""
        if len(self.list_unfinished_jobs(client_id)) >= MAX_UNFINISHED_JOBS:
            raise SplatwardError(
                f"You already have {MAX_UNFINISHED_JOBS:,} jobs waiting on the backend: try again later."
            )
        if len(self.list_jobs(client_id)) >= MAX_STORED_JOBS and not self.evict_oldest_collected_job(client_id):
            raise SplatwardError(
                f"The backend already stores {MAX_STORED_JOBS:,} of your jobs: use `splatward forget`."
            )

    def submit_job(self, client_id: str, request: JobRequest) -> JobRecord:
        """Queue a job. A repeated request returns the earlier job, if that is unfinished or not yet collected."""
        request_digest = request.compute_digest()
        for job in self.list_jobs(client_id):
            is_cancelling = job is self._running_job and self._worker.is_cancelling
            is_abandoned = is_cancelling or job.status.state in ("failed", "cancelled")
            if job.request_digest == request_digest and not is_abandoned:
                return job
        self.ensure_capacity(client_id)
        job = JobRecord.create(self._directory, client_id, request)
        self._jobs[job.id] = job
        self._queued_jobs.append(job)
        return job

    def cancel_job(self, job: JobRecord) -> None:
        """Cancel `job` unless it has finished."""
        if job is self._running_job:
            self._worker.cancel_task()
            replace(job, status=_CANCELLED_STATUS).save()  # otherwise a restart would resume it
        elif not job.status.finished:
            self._finish_job(job, _CANCELLED_STATUS)

    def delete_jobs(self, predicate: Callable[[JobRecord], bool]) -> int:
        """Stop and delete the jobs that satisfy `predicate`, and return their number."""
        jobs = list(filter(predicate, self._jobs.values()))
        for job in jobs:
            if job is self._running_job:
                self._worker.close()
            self._unschedule_job(job)
            self._delete_checkpoint(job)
            del self._jobs[job.id]
            job.delete()
        return len(jobs)

    def evict_oldest_collected_job(self, client_id: str) -> bool:
        """Delete the client's oldest finished job that has no outputs to collect, and return whether there was one."""
        for job in reversed(self.list_jobs(client_id)):
            has_uncollected_outputs = job.request_digest and job.status.files
            if job.status.finished and not has_uncollected_outputs:
                break
        else:
            return False
        self.delete_jobs(lambda other: other is job)
        return True

    def delete_expired_jobs(self, max_age_seconds: float) -> None:
        """Delete the finished jobs whose directory is missing, or was last changed over `max_age_seconds` ago."""

        def is_expired(job: JobRecord) -> bool:
            return not job.directory.exists() or time.time() - job.directory.stat().st_mtime > max_age_seconds

        self.delete_jobs(lambda job: job.status.finished and is_expired(job))

    def poll_jobs(self) -> None:
        """Start the next job if the worker is idle, and poll the worker. After an OSError, call this again later."""
        try:
            if self._running_job is None and self._queued_jobs:
                self._start_next_job()
            if self._running_job:
                self._poll_worker(self._running_job)
        except OSError:
            raise
        except Exception as error:
            if self._running_job is None:
                raise
            # The job fails, because its client would otherwise wait forever.
            logger.exception("Internal error while supervising job %s.", self._running_job.id)
            self._worker.close()
            internal_error = InternalError(format_internal_error(error, SERVER_TRACEBACK_HINT))
            self._finish_job(self._running_job, _create_failed_status(self._running_job, internal_error))

    def close(self) -> None:
        """Kill the worker. The running job resumes when the server next starts."""
        self._worker.close()

    def _start_next_job(self) -> None:
        job = min(self._queued_jobs, key=lambda job: self._last_start_times.get(job.client_id, 0))
        self._unschedule_job(job)
        self._running_job = job
        self._last_start_times[job.client_id] = time.monotonic()
        job.status = Status("running", "Starting")
        logger.info("Starting %s job %s.", job.kind, job.id)

        def update_status(status: Status) -> None:
            job.status = status

        task = partial(run_stored_job, job.kind, job.directory, self._get_checkpoint_path(job))
        self._running_future = self._worker.submit_task(task, f"job {job.id}", update_status)

    def _poll_worker(self, job: JobRecord) -> None:
        self._worker.poll()
        if not self._running_future.done():
            return
        try:
            status = self._running_future.result()
        except Cancelled:
            status = _CANCELLED_STATUS
        except SplatwardError as error:
            status = _create_failed_status(job, error)
        self._finish_job(job, status)

    def _finish_job(self, job: JobRecord, status: Status) -> None:
        self._unschedule_job(job)
        job.status = status
        logger.info("Finished %s job %s: state=%s, error=%r.", job.kind, job.id, status.state, status.error)
        try:
            job.save()
        except SplatwardError as error:  # it stays unfinished on disk, and runs again after a restart
            logger.warning("The record of job %s was not saved: %s", job.id, error)
            return
        job.delete_working_files()
        if status.state != "failed":
            self._delete_checkpoint(job)

    def _unschedule_job(self, job: JobRecord) -> None:
        if job is self._running_job:
            self._running_job = None
        self._queued_jobs = [other for other in self._queued_jobs if other is not job]

    def _get_checkpoint_path(self, job: JobRecord) -> Path:
        # It is named by the request, so that a job that failed on a full disk resumes when it is submitted again.
        return self._store.get_path(job.client_id, job.request_digest, ".checkpoint")

    def _delete_checkpoint(self, job: JobRecord) -> None:
        """Delete the checkpoint of an unscheduled job, unless a scheduled job shares it."""
        is_shared = any(
            other.client_id == job.client_id and other.request_digest == job.request_digest
            for other in filter(None, [self._running_job, *self._queued_jobs])
        )
        if job.request_digest and not is_shared:
            self._get_checkpoint_path(job).unlink(missing_ok=True)
