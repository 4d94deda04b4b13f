"""Workers on a Ray cluster. Each task carries its files, so the nodes need no shared file system."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from splatward_core import ProgressCallback, SplatwardError, Status, __version__, open_for_reading, write_bytes

from ..execution.dispatch import Result, pack_input
from .executors import POLL_INTERVAL_SECONDS, ProtectTask, Worker, protect_asset

# Ray retries a lost task on another node. Only the driver writes outputs, so a retry can't write one twice.
_MAX_RETRIES = 5

logger = logging.getLogger(__name__)


class _InputFile(NamedTuple):
    name: str
    content: bytes


def _protect_on_node(
    driver_version: str, settings: Mapping[str, Any], files: Mapping[str, _InputFile], output_name: str
) -> tuple[Result, bytes]:
    """Protect the asset in `files`, which are keyed by role, and return the job's result and the output's content."""
    if driver_version != __version__:
        raise SplatwardError(
            f"A Ray node has Splatward {__version__}, and the batch has {driver_version}: install the same version on"
            " every node."
        )
    with tempfile.TemporaryDirectory(prefix="splatward-") as temporary_directory:
        inputs = {}
        for role, file in files.items():
            inputs[role] = Path(temporary_directory, role, file.name)
            write_bytes(inputs[role], file.content)
        result = protect_asset(ProtectTask(settings, inputs, Path(temporary_directory, output_name)))
        return result, result.files[0].read_bytes()


def _read_input(role: str, path: Path, scene_path: Path, add_notice: Callable[[str], None]) -> _InputFile:
    with tempfile.TemporaryDirectory() as temporary_directory:
        packed_path = pack_input(role, path, Path(temporary_directory), scene_path, add_notice)
        with open_for_reading(packed_path) as stream:
            return _InputFile(packed_path.name, stream.read())


def _protect_on_cluster(remote_function: Any, task: ProtectTask, on_progress: ProgressCallback) -> Result:
    import ray

    packing_notices: list[str] = []
    scene_path = task.inputs["scene"]
    files = {role: _read_input(role, path, scene_path, packing_notices.append) for role, path in task.inputs.items()}
    try:
        reference = remote_function.remote(__version__, task.settings, files, task.output_path.name)
        while not ray.wait([reference], timeout=POLL_INTERVAL_SECONDS)[0]:
            on_progress(Status("running", "Waiting for the cluster"))
        result, content = ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise SplatwardError(f"The Ray cluster lost the task ({type(error).__name__}): run the batch again.") from error
    write_bytes(task.output_path, content)
    return replace(result, files=[task.output_path], notices=[*packing_notices, *result.notices])


def _compute_cpus_per_task(node_resources: Sequence[Mapping[str, float]]) -> float:
    """Return the largest CPU count that lets each GPU run a task, or each node if the cluster has no GPU."""
    gpu_nodes = [resources for resources in node_resources if resources.get("GPU")]
    if gpu_nodes:
        return min(resources["CPU"] // resources["GPU"] for resources in gpu_nodes)
    return min((resources["CPU"] for resources in node_resources), default=1)


@contextlib.contextmanager
def open_ray_workers(address: str) -> Iterator[list[Worker]]:
    """Yield one worker for each GPU in the cluster at `address`, or for each node if it has no GPU."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise SplatwardError('Ray is not installed: in Splatward\'s directory, run `pip install ".[ray]"`.') from error
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SplatwardError(f"No Ray cluster answers at {address}: start one with `ray start --head`.") from error
    try:
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpu_count = int(sum(resources.get("GPU", 0) for resources in node_resources))
        logger.info("The Ray cluster has %d nodes and %d GPUs.", len(node_resources), gpu_count)
        remote_function = ray.remote(
            num_cpus=_compute_cpus_per_task(node_resources),
            num_gpus=min(gpu_count, 1),
            max_calls=0,  # reuses each worker process, so that its models stay loaded
            max_retries=_MAX_RETRIES,
        )(_protect_on_node)
        worker_count = gpu_count or len(node_resources) or 1
        yield [partial(_protect_on_cluster, remote_function)] * worker_count
    finally:
        ray.shutdown()
