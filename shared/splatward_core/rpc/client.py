"""The operations that a client requests from a server."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from ..coroutines import Coroutine, run_in_thread
from ..errors import Cancelled, InternalError, ProtocolError, SplatwardError
from ..files import create_write_error, open_for_reading
from ..settings.base import Settings
from ..settings.editor_costs import Hardware
from .connection import Connection
from .protocol import CHUNK_BYTES, Message, ProgressCallback, Status, get_typed_field

_POLL_INTERVAL_SECONDS = 0.1
_HARDWARE_POLL_INTERVAL_SECONDS = 0.5
_MEGABYTE = 1 << 20
_JOB_TAG_LENGTH = 24
_JOB_FIELD_TYPES = {"job": str, "kind": str, "label": str, "submitted": float, "state": str}

logger = logging.getLogger(__name__)


def compute_asset_id(path: Path) -> Coroutine[str]:
    """Compute the SHA-256 that identifies a file in a server's asset store."""
    hasher = hashlib.sha256()
    with open_for_reading(path) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            hasher.update(chunk)
            yield 0
    return hasher.hexdigest()


class Client:
    """A client whose methods are non-blocking coroutines. `on_progress` receives the status of transfers and jobs."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.on_progress: ProgressCallback = lambda status: None
        self._last_status = Status()
        connection.on_reconnect = lambda: self._report_transfer("The connection is down: reconnecting")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def get_server_info(self) -> Coroutine[Message]:
        """Return the server's version, its retention period, and this client's count of unfinished jobs."""
        return (yield from self._request("hello"))

    def count_unfinished_jobs(self) -> Coroutine[int]:
        """Count this client's queued and running jobs, on a server of any version."""
        reply = yield from self._request("hello", any_release=True)
        return get_typed_field(reply, "unfinished", int)

    def get_hardware(self) -> Coroutine[Hardware]:
        """Return the server's hardware. The first call waits until the server is idle, and has measured it."""
        while "hardware" not in (reply := (yield from self._request("hardware"))):
            yield _HARDWARE_POLL_INTERVAL_SECONDS
        message = get_typed_field(reply, "hardware", dict)
        amounts = {
            entry.name: get_typed_field(message, entry.name, float) for entry in fields(Hardware) if entry.type is float
        }
        if not all(amounts.values()):
            raise ProtocolError(f"The field 'hardware' must hold positive numbers, not {amounts}.")
        return Hardware(has_gpu=get_typed_field(message, "has_gpu", bool), **amounts)

    def stop_server(self) -> Coroutine[None]:
        """Ask a server of any version to exit."""
        yield from self._request("stop", any_release=True)

    def upload_asset(self, path: Path) -> Coroutine[str]:
        """Upload a file to this client's store, resuming a partial upload, and return its asset id."""
        asset_id = yield from compute_asset_id(path)
        chunk = b""
        offset = 0
        with open_for_reading(path) as stream:
            size = os.fstat(stream.fileno()).st_size
            while True:
                reply = yield from self._request("upload", raw=chunk, asset=asset_id, offset=offset, size=size)
                if get_typed_field(reply, "have", bool):
                    return asset_id
                offset = stream.seek(get_typed_field(reply, "received", int))
                chunk = stream.read(self.connection.chunk_bytes)
                if not chunk and offset != size:
                    raise SplatwardError(f"{path.name} changed during its upload: try again.")
                self._report_transfer("Sending the asset", offset, size)

    def submit_job(
        self,
        kind: str,
        settings: Settings,
        inputs: Mapping[str, Path],
        label: str,
        display_names: Mapping[str, str] | None = None,
    ) -> Coroutine[str]:
        """Upload `inputs`, queue a job and return its id, or the id of an identical job that is not yet collected.

        `label` is the user's name for the asset. `display_names` replaces the file stems of inputs in messages.
        """
        job_fields = {"kind": kind, "settings": settings.to_dict(), "label": label}
        yield from self._request("check", **job_fields)
        assets = {}
        for role, path in inputs.items():
            name = path.name
            if display_names and role in display_names:
                name = display_names[role] + path.suffix
            asset_id = yield from self.upload_asset(path)
            assets[role] = {"asset": asset_id, "name": name}
        reply = yield from self._request("submit", inputs=assets, **job_fields)
        job_id = get_typed_field(reply, "job", str)
        logger.info("Submitted %s job %s to %s.", kind, job_id, self.connection.endpoint.address)
        return job_id

    def get_status(self, job_id: str) -> Coroutine[Status]:
        """Return a job's status. The server sends the preview only if it has changed."""
        preview_count = self._last_status.previews
        reply, preview = yield from self.connection.send_request("status", job=job_id, previews=preview_count)
        status_message = get_typed_field(reply, "status", dict)
        self._last_status = Status.from_message(status_message, preview or self._last_status.preview)
        return self._last_status

    def wait_for_job(self, job_id: str) -> Coroutine[Status]:
        """Report a job's status to `on_progress` until it finishes, and return the last one, or raise its error."""
        self._last_status = Status()
        while True:
            status = yield from self.get_status(job_id)
            try:
                self.on_progress(status)
            except Cancelled:
                yield from self.cancel_job(job_id)
                raise
            if status.finished:
                break
            yield _POLL_INTERVAL_SECONDS
        if status.state == "cancelled":
            raise Cancelled
        if status.state == "failed":
            error_class = InternalError if status.is_internal_error else SplatwardError
            raise error_class(status.error)
        return status

    def cancel_job(self, job_id: str) -> Coroutine[None]:
        """Cancel a job, without waiting for a connection that is down."""
        yield from self._request("cancel", retry=False, job=job_id)

    def download_outputs(self, job_id: str, status: Status, output_directory: Path) -> Coroutine[None]:
        """Download a finished job's outputs, resuming any partial downloads in `output_directory`."""
        job_tag = hashlib.sha256(job_id.encode(errors="replace")).hexdigest()[:_JOB_TAG_LENGTH]
        partial_paths = {
            name: output_directory / f".{job_tag}-{index}.partial" for index, name in enumerate(status.files)
        }
        try:
            for name, partial_path in partial_paths.items():
                yield from self._download_file(job_id, name, status.files[name], partial_path)
            for name, partial_path in partial_paths.items():
                partial_path.replace(output_directory / name)
        except (OSError, UnicodeError) as error:
            raise create_write_error(name, error) from error

    def mark_collected(self, job_id: str) -> Coroutine[None]:
        """Tell the server that a job's outputs have arrived, so that an identical request starts a new job."""
        try:
            yield from self._request("collected", retry=False, job=job_id)
        except SplatwardError as error:  # the outputs are already here, so the job has succeeded
            logger.info("Job %s was not marked as collected: %s", job_id, error)

    def delete_data(self, *, job_id: str | None = None, asset_id: str | None = None) -> Coroutine[int]:
        """Delete a job and its inputs, an asset and its jobs, or by default everything. Return the number deleted."""
        if job_id is not None:
            reply = yield from self._request("forget", job=job_id)
        elif asset_id is not None:
            reply = yield from self._request("forget", asset=asset_id)
        else:
            reply = yield from self._request("forget", everything=True)
        return get_typed_field(reply, "forgotten", int)

    def list_jobs(self) -> Coroutine[list[Message]]:
        """Return the id, kind, label, submission time and state of each of this client's jobs, newest first."""
        reply = yield from self._request("jobs")
        return [
            {name: get_typed_field(job, name, field_type) for name, field_type in _JOB_FIELD_TYPES.items()}
            for job in get_typed_field(reply, "jobs", list)
        ]

    def _request(self, op: str, **options: Any) -> Coroutine[Message]:
        """Send a request whose reply has no raw frame."""
        reply, _ = yield from self.connection.send_request(op, **options)
        return reply

    def _report_transfer(self, stage: str, done_bytes: int = 0, total_bytes: int = 0) -> None:
        status = replace(
            self._last_status,
            state="running",
            stage=stage,
            done=done_bytes // _MEGABYTE,
            total=total_bytes // _MEGABYTE,
            seconds_left=None,
        )
        self.on_progress(status)

    def _download_file(self, job_id: str, name: str, size: int, partial_path: Path) -> Coroutine[None]:
        with partial_path.open("ab") as stream:
            while (offset := stream.tell()) < size:
                self._report_transfer("Receiving the result", offset, size)
                _, chunk = yield from self.connection.send_request(
                    "download", job=job_id, file=name, offset=offset, most=self.connection.chunk_bytes
                )
                if not chunk:
                    raise SplatwardError(
                        f"The backend's copy of {name} ends after {offset:,} of {size:,} bytes: run the job again."
                    )
                stream.write(chunk)
                stream.flush()
            yield from run_in_thread(lambda: os.fsync(stream.fileno()))  # On a slow disk, this takes seconds.


def connect_client(connection: Connection) -> Coroutine[Client]:
    """Return a client on `connection` once the server has answered. Close the connection if it does not."""
    client = Client(connection)
    try:
        yield from client.get_server_info()
    except BaseException:
        connection.close()
        raise
    return client
