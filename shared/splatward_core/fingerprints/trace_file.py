"""Tracing a file, as the terminal, Python and Blender do."""

import hashlib
from pathlib import Path
from typing import Any

from ..errors import SplatwardError
from ..files import check_output_is_not_input, check_path, open_for_reading, write_bytes
from ..formats import list_input_files, read_splats
from ..rpc.protocol import ProgressCallback, Status
from .cloud import Cloud
from .evidence import render_evidence_page
from .registry import Registry
from .summary import summarize_trace
from .tracing import trace_cloud

_PAGE_SUFFIXES = (".html", ".htm")
_READ_BLOCK_BYTES = 1 << 20


def _compute_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, or of the concatenated files of an unbundled SOG."""
    digest = hashlib.sha256()
    for file_path in list_input_files(path):
        with open_for_reading(file_path) as stream:
            while block := stream.read(_READ_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def trace_file(
    suspect_path: Path, page_path: Path | None = None, on_progress: ProgressCallback = lambda status: None
) -> dict[str, Any]:
    """Return the result of `summarize_trace` for a splat file, and write its page of evidence to `page_path`."""
    check_path(suspect_path)
    if page_path is not None:
        check_output_is_not_input(page_path, [suspect_path])
        if page_path.suffix.lower() not in _PAGE_SUFFIXES or page_path.is_dir():
            raise SplatwardError(f"{page_path} can't hold the page of evidence: use a file name that ends in .html.")
    on_progress(Status("running", "Reading the file"))
    suspect = Cloud.from_splats(read_splats(suspect_path))
    suspect_name = suspect_path.absolute().name
    trace = trace_cloud(suspect, Registry(), on_progress)
    if page_path is not None:
        on_progress(Status("running", "Writing the page of evidence"))
        write_bytes(page_path, render_evidence_page(trace, suspect, suspect_name, _compute_digest(suspect_path)))
    return summarize_trace(trace, suspect_name)
