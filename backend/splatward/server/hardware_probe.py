"""Measures the server's hardware once, in a child process, since the server itself never imports torch."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from splatward_core import ProgressCallback
from splatward_core.settings.editor_costs import Hardware

from ..execution.worker_process import WorkerProcess


def _measure_in_worker(on_progress: ProgressCallback) -> Hardware:
    from ..models.editors.requirements import measure_hardware

    return measure_hardware()


def _run_worker() -> Hardware:
    with closing(WorkerProcess()) as worker:
        return worker.run_task(_measure_in_worker, "the hardware probe", lambda status: None)


class HardwareProbe:
    """A measurement that starts on demand, and that no request waits for."""

    def __init__(self) -> None:
        self._future: Future[Hardware] | None = None

    def poll_result(self, *, can_start: bool) -> Hardware | None:
        """Return the measurement, or None until it is complete. A failure is raised once, and then retried."""
        if self._future is None and can_start:
            pool = ThreadPoolExecutor(1)
            self._future = pool.submit(_run_worker)
            pool.shutdown(wait=False)
        future = self._future
        if future is None or not future.done():
            return None
        if future.exception():
            self._future = None
        return future.result()
