"""A job's directory, which holds its record, its outputs and, until it finishes, its settings and inputs."""

import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from splatward_core import ProgressCallback, ProtocolError, Settings, SplatwardError, Status
from splatward_core.files import write_private_json
from splatward_core.rpc.protocol import CHUNK_BYTES, Message, get_typed_field
from splatward_core.settings.hashing import select_hashed_settings
from splatward_core.settings.registry import JOB_SPECS

from ..jobs import run_job

RECORD_VERSION = 2
JOB_ID_LENGTH = 24

_RECORD_NAME = "job.json"
_REQUEST_NAME = "order.json"
_INPUT_DIRECTORY_NAME = "inputs"
_OUTPUT_DIRECTORY_NAME = "results"
_MAX_LABEL_LENGTH = 200
_MAX_FILE_NAME_LENGTH = 60
_UNSAFE_CHARACTER_PATTERN = re.compile(r'[\x00-\x1f/\\:*?"<>|\ud800-\udfff]')

logger = logging.getLogger(__name__)


class JobInput(NamedTuple):
    """An input's file in the asset store, and the client's name for it, which messages quote."""

    asset_path: Path
    display_name: str


@dataclass(frozen=True)
class JobRequest:
    """The job that a client asks for."""

    kind: str
    label: str
    settings: Settings
    inputs: Mapping[str, JobInput]  # by role

    def compute_digest(self) -> str:
        """Compute a SHA-256 that is equal for identical requests. It is stored, and names the checkpoint."""
        inputs = {role: (entry.asset_path.name, entry.display_name) for role, entry in self.inputs.items()}
        content = [self.kind, self.label, select_hashed_settings(self.kind, self.settings), inputs]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sanitize_file_name(name: str) -> str:
    """Turn a client's name for a file into a file name that is safe on any system."""
    safe_name = _UNSAFE_CHARACTER_PATTERN.sub("_", name)
    return safe_name[-_MAX_FILE_NAME_LENGTH:].strip(". ") or "file"


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True)
    try:
        os.link(source, destination)
    except OSError:  # exFAT has no hard links
        shutil.copyfile(source, destination)


@dataclass
class JobRecord:
    """A job's owner, description and status."""

    directory: Path  # named by the job's id
    client_id: str
    kind: str
    label: str
    submission_time: float
    asset_ids: list[str]
    request_digest: str  # "" once the outputs are collected
    status: Status = field(default_factory=Status)

    @property
    def id(self) -> str:
        return self.directory.name

    @classmethod
    def create(cls, jobs_directory: Path, client_id: str, request: JobRequest) -> Self:
        """Write a new job's directory, or leave nothing if that fails."""
        job = cls(
            directory=jobs_directory / secrets.token_hex(JOB_ID_LENGTH // 2),
            client_id=client_id,
            kind=request.kind,
            label=request.label[:_MAX_LABEL_LENGTH],
            submission_time=time.time(),
            asset_ids=[entry.asset_path.name for entry in request.inputs.values()],
            request_digest=request.compute_digest(),
        )
        try:
            input_paths = {}
            for index, (role, entry) in enumerate(request.inputs.items()):
                input_paths[role] = f"{_INPUT_DIRECTORY_NAME}/{index}/{_sanitize_file_name(entry.display_name)}"
                _link_or_copy(entry.asset_path, job.directory / input_paths[role])
            write_private_json(
                job.directory / _REQUEST_NAME, {"settings": request.settings.to_dict(), "inputs": input_paths}
            )
            job.save()
        except BaseException:
            job.delete()
            raise
        return job

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Load the job in `directory`, or return None if its record is missing, damaged or of another version."""
        try:
            record = json.loads((directory / _RECORD_NAME).read_bytes())
            version = get_typed_field(record, "version", int)
            if version != RECORD_VERSION:
                logger.warning("Skipping %s, whose record version is %d, not %d.", directory, version, RECORD_VERSION)
                return None
            return cls(
                directory=directory,
                client_id=get_typed_field(record, "owner", str),
                kind=get_typed_field(record, "kind", str),
                label=get_typed_field(record, "label", str),
                submission_time=get_typed_field(record, "submitted", float),
                asset_ids=get_typed_field(record, "assets", list),
                request_digest=get_typed_field(record, "digest", str),
                status=Status.from_message(get_typed_field(record, "status", dict)),
            )
        except FileNotFoundError:  # the server died while creating or deleting the job
            shutil.rmtree(directory, ignore_errors=True)
        except (OSError, ValueError, ProtocolError) as error:
            logger.warning("Skipping %s, whose record can't be read: %s", directory, error)
        return None

    def to_message(self) -> Message:
        """Return the fields that describe the job to its client."""
        return {"job": self.id, "kind": self.kind, "label": self.label, "submitted": self.submission_time}

    def save(self) -> None:
        """Write the record atomically."""
        record = {
            "version": RECORD_VERSION,
            "owner": self.client_id,
            "assets": self.asset_ids,
            "digest": self.request_digest,
            **self.to_message(),
            "status": self.status.to_message(),
        }
        write_private_json(self.directory / _RECORD_NAME, record)

    def delete_working_files(self) -> None:
        """Delete a finished job's settings, which may hold a seed, its inputs, and any incomplete outputs."""
        (self.directory / _REQUEST_NAME).unlink(missing_ok=True)
        shutil.rmtree(self.directory / _INPUT_DIRECTORY_NAME, ignore_errors=True)
        if self.status.state != "done":
            shutil.rmtree(self.directory / _OUTPUT_DIRECTORY_NAME, ignore_errors=True)

    def delete(self) -> None:
        """Delete the job's directory, record first, so that `load` completes an interrupted deletion."""
        (self.directory / _RECORD_NAME).unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def read_output(self, name: str, offset: int, max_bytes: int) -> bytes:
        """Read up to `max_bytes`, and at most one chunk, of the output `name`."""
        file_sizes = self.status.files
        if name not in file_sizes:
            raise SplatwardError(f"Job {self.id} has no output {name!r:.80}; its outputs are {list(file_sizes)}.")
        if offset > file_sizes[name]:
            raise SplatwardError(f"offset={offset} is beyond the end of {name} ({file_sizes[name]:,} bytes).")
        with (self.directory / _OUTPUT_DIRECTORY_NAME / name).open("rb") as stream:
            stream.seek(offset)
            return stream.read(min(max_bytes, CHUNK_BYTES))


def run_stored_job(kind: str, job_directory: Path, checkpoint_path: Path, on_progress: ProgressCallback) -> Status:
    """Run the job in `job_directory`, and return its final status. The worker process calls this."""
    request = json.loads((job_directory / _REQUEST_NAME).read_bytes())
    settings = JOB_SPECS[kind].settings_class.from_dict(request["settings"])
    inputs = {role: job_directory / path for role, path in request["inputs"].items()}
    output_directory = job_directory / _OUTPUT_DIRECTORY_NAME
    plan_directory = checkpoint_path.parent  # the client's own, so that its plans are deleted with its assets
    status = run_job(kind, settings, inputs, output_directory, on_progress, checkpoint_path, plan_directory)
    # A summary that JSON can't hold must fail here, and not when the server saves or sends it.
    return replace(status, summary=json.loads(json.dumps(status.summary)))
