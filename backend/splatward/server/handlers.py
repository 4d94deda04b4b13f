"""The server's handler for each operation of the protocol."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from splatward_core import ProtocolError, Settings, SplatwardError, __version__
from splatward_core.errors import format_internal_error
from splatward_core.rpc import protocol
from splatward_core.rpc.protocol import FieldValue, Message, get_typed_field
from splatward_core.settings.editors import resolve_editor_name
from splatward_core.settings.registry import JOB_SPECS

from .asset_store import AssetStore, QuotaExceededError
from .client_registry import ClientRecord, ClientRegistry
from .comfyui_policy import check_comfyui_url, check_workflow
from .config import ServerConfig
from .hardware_probe import HardwareProbe
from .job_queue import SERVER_TRACEBACK_HINT, JobQueue
from .job_record import JobInput, JobRecord, JobRequest

_MAX_ERROR_LENGTH = 2000
_BYTES_PER_GB = 1e9
_SECONDS_PER_DAY = 86400

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """An authenticated request."""

    client_id: str  # derived from the connection's key, never from the message
    client: ClientRecord
    message: Message
    raw: bytes

    def get_field(self, name: str, field_type: type[FieldValue]) -> FieldValue:
        """Return a validated field of the message."""
        return get_typed_field(self.message, name, field_type)


@dataclass(frozen=True)
class Reply:
    """The JSON fields and the raw frame of a reply."""

    message: Message = field(default_factory=dict)
    raw: bytes = b""


def _check_camera_format(path: Path) -> None:
    """Refuse the camera formats that name further files, which a job would look for on this machine."""
    with path.open("rb") as stream:
        if stream.read(1) != b"[":
            raise SplatwardError("A backend takes cameras only as a cameras.json.")


class RequestHandler:
    """Answers requests. No handler waits for a job, and no reply depends on another client's data."""

    def __init__(self, registry: ClientRegistry, store: AssetStore, queue: JobQueue, config: ServerConfig) -> None:
        self.is_stop_requested = False
        self._registry = registry
        self._store = store
        self._queue = queue
        self._config = config
        self._hardware_probe = HardwareProbe()
        self._allowed_models = {*config.models, *map(resolve_editor_name, config.models)}
        for spec in JOB_SPECS.values():
            self._allowed_models |= spec.settings_class.list_default_models()
        self._pairing_code_handlers: dict[str, Callable[[Request], Reply]] = {
            "hello": self._handle_hello,
            "pair": self._handle_pair,
        }
        self._client_handlers: dict[str, Callable[[Request], Reply]] = {
            "hello": self._handle_hello,
            "stop": self._handle_stop,
            "check": self._handle_check,
            "upload": self._handle_upload,
            "submit": self._handle_submit,
            "status": self._handle_status,
            "cancel": self._handle_cancel,
            "download": self._handle_download,
            "collected": self._handle_collected,
            "forget": self._handle_forget,
            "jobs": self._handle_jobs,
            "hardware": self._handle_hardware,
        }

    def handle_request(self, client_id: str, frames: Sequence[bytes]) -> list[bytes]:
        """Return the reply frames for a request. Any exception becomes an error reply."""
        request_number = None
        error_reply: Message
        try:
            message, raw = protocol.decode_message(frames, protocol.MAX_REQUEST_BYTES)
            request_number = get_typed_field(message, "number", int)
            reply = self._dispatch_request(client_id, message, raw)
            return protocol.encode_message({"number": request_number, **reply.message}, reply.raw)
        except SplatwardError as error:
            # The message is not logged, because it may quote a setting such as the seed.
            logger.debug("Refused a request with %s.", type(error).__name__)
            error_reply = {"error": str(error)[:_MAX_ERROR_LENGTH]}
        except OSError as error:
            logger.warning("A request failed on a disk error.", exc_info=True)
            error_reply = {"error": f"The backend can't use its disk: {error.strerror}."}
        except Exception as error:
            logger.exception("Internal error in a request handler.")
            error_reply = {"error": format_internal_error(error, SERVER_TRACEBACK_HINT), "is_internal_error": True}
        return protocol.encode_message({"number": request_number, **error_reply})

    def delete_expired_data(self) -> None:
        """Delete all data of revoked clients, and any data that is older than the retention period."""
        for client_id in self._queue.list_client_ids() | self._store.list_client_ids():
            if self._registry.is_revoked(client_id):
                self._delete_client_data(client_id)
        max_age_seconds = _SECONDS_PER_DAY * self._config.keep_days
        self._queue.delete_expired_jobs(max_age_seconds)
        for client_id in self._store.list_client_ids():
            self._store.delete_expired_files(client_id, max_age_seconds, self._queue.list_ids_in_use(client_id))

    def _dispatch_request(self, client_id: str, message: Message, raw: bytes) -> Reply:
        operation = get_typed_field(message, "op", str)
        client = self._registry.find_client(client_id)
        if client is None:  # the connection was opened before the revocation
            raise SplatwardError("The backend no longer knows this client's key: pair with a new code.")
        if operation not in protocol.VERSIONLESS_OPERATIONS and not protocol.is_same_release(message):
            raise protocol.create_version_mismatch_error(__version__, message.get("version"))
        handlers = self._pairing_code_handlers if client.is_pairing_code else self._client_handlers
        if operation not in handlers:
            raise ProtocolError(f"The backend does not take the request {operation!r:.80} from this key.")
        return handlers[operation](Request(client_id, client, message, raw))

    def _handle_hello(self, request: Request) -> Reply:
        unfinished_jobs = self._queue.list_unfinished_jobs(request.client_id)
        return Reply({"unfinished": len(unfinished_jobs), "keep_days": self._config.keep_days})

    def _handle_pair(self, request: Request) -> Reply:
        public_key = request.get_field("key", str).encode(errors="replace")
        self._registry.register_client(request.client_id, request.client, public_key, request.get_field("name", str))
        return Reply()

    def _handle_stop(self, request: Request) -> Reply:
        if request.client_id != self._registry.local_client_id:
            raise SplatwardError("Only the backend's own user may stop it.")
        self.is_stop_requested = True
        return Reply()

    def _handle_upload(self, request: Request) -> Reply:
        client_id = request.client_id
        asset_id = request.get_field("asset", str)
        size = request.get_field("size", int)
        is_complete = self._store.has_asset(client_id, asset_id)
        if not is_complete:
            missing_bytes = size - self._store.get_received_bytes(client_id, asset_id)
            self._enforce_quota(client_id, missing_bytes, asset_id)
            offset = request.get_field("offset", int)
            is_complete = self._store.append_chunk(client_id, asset_id, offset, size, request.raw)
        return Reply({"have": is_complete, "received": self._store.get_received_bytes(client_id, asset_id)})

    def _handle_check(self, request: Request) -> Reply:
        """Refuse a job before its inputs are uploaded, as far as that is possible."""
        self._parse_settings(request)
        self._queue.ensure_capacity(request.client_id)
        return Reply()

    def _handle_submit(self, request: Request) -> Reply:
        settings = self._parse_settings(request)
        inputs = self._parse_inputs(request)
        self._enforce_quota(request.client_id, 0, inputs["scene"].asset_path.name)
        job_request = JobRequest(request.get_field("kind", str), request.get_field("label", str), settings, inputs)
        job = self._queue.submit_job(request.client_id, job_request)
        return Reply(job.to_message())

    def _handle_status(self, request: Request) -> Reply:
        status = self._get_job(request).status
        has_new_preview = request.get_field("previews", int) != status.previews
        return Reply({"status": status.to_message()}, status.preview if has_new_preview else b"")

    def _handle_cancel(self, request: Request) -> Reply:
        self._queue.cancel_job(self._get_job(request))
        return Reply()

    def _handle_download(self, request: Request) -> Reply:
        offset = request.get_field("offset", int)
        max_bytes = request.get_field("most", int)
        job = self._get_job(request)
        return Reply(raw=job.read_output(request.get_field("file", str), offset, max_bytes))

    def _handle_collected(self, request: Request) -> Reply:
        job = self._get_job(request)
        if job.status.finished:
            replace(job, request_digest="").save()  # first, so that a failed write changes nothing
            job.request_digest = ""
        return Reply()

    def _handle_forget(self, request: Request) -> Reply:
        self._store.delete_plans(request.client_id)
        deleted_count = 0
        if "job" in request.message:
            deleted_count = self._delete_job_and_inputs(request.client_id, request.get_field("job", str))
        elif "asset" in request.message:
            deleted_count = self._delete_asset_and_jobs(request.client_id, request.get_field("asset", str))
        elif request.get_field("everything", bool):
            deleted_count = self._delete_client_data(request.client_id)
        return Reply({"forgotten": deleted_count})

    def _handle_jobs(self, request: Request) -> Reply:
        jobs = self._queue.list_jobs(request.client_id)
        return Reply({"jobs": [job.to_message() | {"state": job.status.state} for job in jobs]})

    def _handle_hardware(self, request: Request) -> Reply:
        # Beside a job, the probe would measure too little, and take some of the job's GPU memory.
        hardware = self._hardware_probe.poll_result(can_start=not self._queue.has_unfinished_jobs)
        return Reply({"hardware": asdict(hardware)} if hardware else {})

    def _get_job(self, request: Request) -> JobRecord:
        return self._queue.get_job(request.client_id, request.get_field("job", str))

    def _parse_settings(self, request: Request) -> Settings:
        kind = request.get_field("kind", str)
        if kind not in JOB_SPECS:
            raise ProtocolError(f"The field 'kind' must be one of {', '.join(JOB_SPECS)}, not {kind!r:.80}.")
        settings = JOB_SPECS[kind].settings_class.from_dict(request.get_field("settings", dict))
        if request.client_id == self._registry.local_client_id:
            return settings
        check_comfyui_url(settings, self._config)
        # A model's name can be a path on this machine, or any download.
        refused_models = settings.list_models() - self._allowed_models
        if refused_models:
            raise SplatwardError(
                f"The backend does not offer {min(refused_models)}: have it started with --model and that name."
            )
        return settings

    def _parse_inputs(self, request: Request) -> dict[str, JobInput]:
        entries = request.get_field("inputs", dict)
        roles = JOB_SPECS[request.get_field("kind", str)].inputs
        if "scene" not in entries or not set(entries) <= set(roles):
            raise ProtocolError(f"The field 'inputs' must hold 'scene', and may hold only {', '.join(roles)}.")
        inputs = {}
        for role, entry in entries.items():
            asset_id = get_typed_field(entry, "asset", str)
            if not self._store.has_asset(request.client_id, asset_id):
                raise SplatwardError(
                    f"The input {role!r:.80} is not on the backend: send it again, or free some of your space."
                )
            asset_path = self._store.get_path(request.client_id, asset_id)
            inputs[role] = JobInput(asset_path, get_typed_field(entry, "name", str))
        if "cameras" in inputs:
            _check_camera_format(inputs["cameras"].asset_path)
        if "workflow" in inputs and request.client_id != self._registry.local_client_id:
            check_workflow(inputs["workflow"].asset_path, self._config)
        return inputs

    def _enforce_quota(self, client_id: str, needed_bytes: int, kept_asset_id: str) -> None:
        """Evict unused assets, and then collected jobs, until `needed_bytes` more fit in the client's quota."""
        quota_bytes = self._config.store_gb * _BYTES_PER_GB
        ids_in_use = self._queue.list_ids_in_use(client_id) | {kept_asset_id}
        while True:
            output_bytes = sum(sum(job.status.files.values()) for job in self._queue.list_jobs(client_id))
            try:
                self._store.evict_assets(client_id, needed_bytes, quota_bytes - output_bytes, ids_in_use)
                return
            except QuotaExceededError:
                if needed_bytes > quota_bytes or not self._queue.evict_oldest_collected_job(client_id):
                    raise

    def _delete_job_and_inputs(self, client_id: str, job_id: str) -> int:
        jobs = [job for job in self._queue.list_jobs(client_id) if job.id == job_id]
        asset_ids = {asset_id for job in jobs for asset_id in job.asset_ids}
        job_count = self._queue.delete_jobs(lambda job: job.client_id == client_id and job.id == job_id)
        unused_asset_ids = asset_ids - self._queue.list_ids_in_use(client_id)
        return job_count + sum(self._store.delete_asset(client_id, asset_id) for asset_id in unused_asset_ids)

    def _delete_asset_and_jobs(self, client_id: str, asset_id: str) -> int:
        file_count = self._store.delete_asset(client_id, asset_id)
        job_count = self._queue.delete_jobs(lambda job: job.client_id == client_id and asset_id in job.asset_ids)
        return file_count + job_count

    def _delete_client_data(self, client_id: str) -> int:
        job_count = self._queue.delete_jobs(lambda job: job.client_id == client_id)
        return job_count + self._store.delete_client_files(client_id)
