"""Generator-based coroutines, which Blender drives from a timer and a script runs to completion."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import TypeVar

Result = TypeVar("Result")
Coroutine = Generator[float, None, Result]  # it yields the delay in seconds before it should be resumed

_POLL_TIMEOUT_SECONDS = 0.005


def _wait_for_future(future: Future[Result]) -> Coroutine[Result]:
    while not wait([future], _POLL_TIMEOUT_SECONDS).done:
        yield 0
    return future.result()


def start_in_thread(function: Callable[[], Result]) -> Coroutine[Result]:
    """Call `function` on a new thread immediately, and return a coroutine that waits for its result.

    `function` must use only arrays and files. If the coroutine is closed, it still finishes, and its result is lost.
    """
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return _wait_for_future(future)


def run_in_thread(function: Callable[[], Result]) -> Coroutine[Result]:
    """Run `function` as `start_in_thread` does, but start it only when the coroutine is first resumed."""
    return (yield from start_in_thread(function))


def run_blocking(coroutine: Coroutine[Result]) -> Result:
    """Run `coroutine` to completion on this thread, and return its result."""
    with closing(coroutine):
        while True:
            try:
                delay_seconds = next(coroutine)
            except StopIteration as stop:
                return stop.value
            time.sleep(delay_seconds)
