"""A client of ComfyUI's HTTP API.

It uses `http.client`, which follows no redirect and reads no proxy variable, so a request reaches only the given URL.
"""

import contextlib
import http.client
import json
import logging
import time
import uuid
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from splatward_core import SplatwardError

from .base import StepCallback

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 300  # ComfyUI may not answer while it loads a model.
_CANCEL_TIMEOUT_SECONDS = 1.5  # A worker process is killed two seconds after its job is cancelled.
_POLL_INTERVAL_SECONDS = 0.2
_MAX_RESPONSE_BYTES = 100_000_000
_MAX_DETAIL_LENGTH = 200
_MAX_REPORTED_ERROR_COUNT = 4


class ComfyUiError(SplatwardError):
    """ComfyUI can't be reached, has rejected a workflow, or has failed to run it."""


class _Response(NamedTuple):
    status: int
    body: bytes

    def parse_object(self) -> dict[str, Any] | None:
        """Return the body if it is a JSON object, and otherwise None."""
        try:
            value = json.loads(self.body)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


def _get_field(value: Any, key: str, field_type: type) -> Any:
    """Return `value[key]` from a response, or an empty `field_type` if it is missing or has another type."""
    field = value.get(key) if isinstance(value, dict) else None
    return field if isinstance(field, field_type) else field_type()


def _format_details(record: Any, *keys: str) -> str:
    """Join the text fields `keys` of a response's `record` into one line of limited length."""
    texts = (" ".join(_get_field(record, key, str).split()).rstrip(".") for key in keys)
    return ": ".join(text[:_MAX_DETAIL_LENGTH] for text in texts if text)


def _describe_rejection(response: Mapping[str, Any]) -> str:
    reasons = [
        f"node {node_id:.40} ({_format_details(node, 'class_type')}): {_format_details(error, 'message', 'details')}"
        for node_id, node in _get_field(response, "node_errors", dict).items()
        for error in _get_field(node, "errors", list)
    ]
    description = "; ".join(reasons[:_MAX_REPORTED_ERROR_COUNT])
    return description or _format_details(response.get("error"), "message", "details") or "it gave no reason"


def _describe_failure(status: Mapping[str, Any]) -> str:
    for message in _get_field(status, "messages", list):
        match message:
            case ["execution_interrupted", _]:
                return "it was interrupted in ComfyUI"
            case ["execution_error", details]:
                node = f"node {_format_details(details, 'node_id')} ({_format_details(details, 'node_type')})"
                return f"{node} raised {_format_details(details, 'exception_type', 'exception_message')}"
    return "it gave no reason"


class ComfyUiClient:
    """Sends requests to the ComfyUI at the normalized `url`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._url_parts = urlsplit(url)

    def is_api_node(self, class_type: str) -> bool:
        """Return whether nodes of `class_type` call an online service."""
        response = self._send_request("GET", f"/object_info/{quote(class_type, safe='', errors='replace')}")
        return _get_field(_get_field(response.parse_object(), class_type, dict), "api_node", bool)

    def upload_image(self, png: bytes) -> str:
        """Upload `png` to the directory that ComfyUI empties at each start, and return its name for a Load Image."""
        boundary = uuid.uuid4().hex
        header = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="type"\r\n\r\ntemp\r\n'
            f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="splatward-{boundary}.png"\r\n'
            "Content-Type: image/png\r\n\r\n"
        )
        body = header.encode() + png + f"\r\n--{boundary}--\r\n".encode()
        record = self._request_object("POST", "/upload/image", body, f"multipart/form-data; boundary={boundary}")
        path = "/".join(filter(None, (_get_field(record, key, str) for key in ("subfolder", "name"))))
        return f"{path} [temp]" if record.get("type") == "temp" else path

    def run_prompt(self, nodes: Mapping[str, Any], output_id: str, on_poll: StepCallback | None) -> bytes:
        """Run the workflow `nodes`, and return the first image file of its node `output_id`.

        Any exception, including one from `on_poll`, cancels this job in ComfyUI, and no other job.
        """
        job_id = str(uuid.uuid4())  # The client chooses it, so that it can cancel a submission that is interrupted.
        try:
            # Other output nodes are not run. They could save the renders permanently.
            request = {"prompt": nodes, "prompt_id": job_id, "partial_execution_targets": [output_id]}
            response = self._send_request("POST", "/prompt", json.dumps(request).encode())
            record = response.parse_object() or {}
            job_id = _get_field(record, "prompt_id", str) or job_id  # An older ComfyUI chooses its own.
            if response.status == HTTPStatus.BAD_REQUEST or record.get("node_errors"):
                raise ComfyUiError(f"ComfyUI at {self.url} rejected the workflow: {_describe_rejection(record)}.")
            self._check_status(response, "/prompt")
            history = self._wait_for_history(job_id, on_poll)
        except BaseException:
            self._cancel_job(job_id)
            raise
        return self._download_output(history, output_id)

    def _wait_for_history(self, job_id: str, on_poll: StepCallback | None) -> dict[str, Any]:
        is_queued = True
        while True:
            history = self._request_object("GET", f"/history/{quote(job_id, safe='')}")
            if job_id in history:
                return _get_field(history, job_id, dict)
            # A job moves from the queue to the history atomically, so one that is in neither, in that order, is lost.
            if not is_queued:
                raise ComfyUiError(
                    f"ComfyUI at {self.url} no longer has the job: it was cancelled there, or restarted."
                )
            if on_poll is not None:
                on_poll()
            time.sleep(_POLL_INTERVAL_SECONDS)
            is_queued = self._is_job_queued(job_id)

    def _is_job_queued(self, job_id: str) -> bool:
        queue = self._request_object("GET", "/queue")
        entries = _get_field(queue, "queue_running", list) + _get_field(queue, "queue_pending", list)
        return any(isinstance(entry, list) and entry[1:2] == [job_id] for entry in entries)

    def _download_output(self, history: Mapping[str, Any], output_id: str) -> bytes:
        status = _get_field(history, "status", dict)
        if status.get("status_str") == "error":
            raise ComfyUiError(f"The workflow failed in ComfyUI at {self.url}: {_describe_failure(status)}.")
        images = _get_field(_get_field(history, "outputs", dict).get(output_id), "images", list)
        if not images:
            raise ComfyUiError(
                f"The workflow's output, node {output_id}, gave no image in ComfyUI at {self.url}: make it a Preview"
                " Image or a Save Image node."
            )
        query = urlencode({key: _get_field(images[0], key, str) for key in ("filename", "subfolder", "type")})
        response = self._send_request("GET", f"/view?{query}")
        self._check_status(response, "/view")
        return response.body

    def _cancel_job(self, job_id: str) -> None:
        """Cancel one job if the server still answers. A bare /interrupt would stop anyone's job."""
        logger.info("Cancelling job %s in ComfyUI.", job_id)
        with contextlib.suppress(ComfyUiError):
            path = f"/api/jobs/{quote(job_id, safe='')}/cancel"
            if self._send_request("POST", path, b"{}", timeout=_CANCEL_TIMEOUT_SECONDS).status != HTTPStatus.OK:
                # An older ComfyUI lacks that route, and can only remove a job that has not started.
                body = json.dumps({"delete": [job_id]}).encode()
                self._send_request("POST", "/queue", body, timeout=_CANCEL_TIMEOUT_SECONDS)

    def _check_status(self, response: _Response, path: str) -> None:
        if response.status != HTTPStatus.OK:
            raise ComfyUiError(
                f"{self.url} answered {path} with HTTP status {response.status}: check that `comfyui_url` is ComfyUI's"
                " address, and see its log."
            )

    def _request_object(self, method: str, path: str, *body_and_type: Any) -> dict[str, Any]:
        response = self._send_request(method, path, *body_and_type)
        self._check_status(response, path)
        record = response.parse_object()
        if record is None:
            raise ComfyUiError(f"{self.url} did not answer {path} with JSON: check that it is ComfyUI's address.")
        return record

    def _send_request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
        *,
        timeout: float = _RESPONSE_TIMEOUT_SECONDS,
    ) -> _Response:
        parts = self._url_parts
        connection_class = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = connection_class(parts.netloc, timeout=min(timeout, _CONNECT_TIMEOUT_SECONDS))
        try:
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(timeout)
                connection.request(method, parts.path + path, body, {"Content-Type": content_type} if body else {})
                response = connection.getresponse()
                content = response.read(_MAX_RESPONSE_BYTES + 1)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or str(error).strip()[:_MAX_DETAIL_LENGTH]
            raise ComfyUiError(
                f"ComfyUI does not answer at {self.url} ({reason}): start it, or set `comfyui_url` (--comfyui-url) to"
                " the address that it prints."
            ) from error
        if HTTPStatus.MULTIPLE_CHOICES <= response.status < HTTPStatus.BAD_REQUEST:
            raise ComfyUiError(f"{self.url} redirects, which is not followed: set `comfyui_url` to the final address.")
        if len(content) > _MAX_RESPONSE_BYTES:
            raise ComfyUiError(
                f"ComfyUI at {self.url} sent over {_MAX_RESPONSE_BYTES:,} bytes: output a smaller image."
            )
        return _Response(response.status, content)
