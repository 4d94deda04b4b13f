"""The selected backend's hardware, from which the panels estimate an editor's time before any job starts."""

import logging
import time
from dataclasses import dataclass

from .. import core
from ..runtime import scheduler
from . import connection

logger = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 30


@dataclass
class _Query:
    """The latest request to one server."""

    result: core.Hardware | core.SplatwardError | None = None
    retry_time: float | None = None  # on the clock of time.monotonic(); it is set once the request has failed


_queries: dict[str, _Query] = {}  # by the server's name


def _run_query(query: _Query) -> core.Coroutine[None]:
    try:
        yield 0  # The first step runs while a panel is drawn.
        with (yield from connection.connect()) as client:
            query.result = yield from client.get_hardware()
    except core.SplatwardError as error:
        logger.debug("The backend did not report its hardware.", exc_info=True)
        query.result = error
        query.retry_time = time.monotonic() + _RETRY_DELAY_SECONDS
    except GeneratorExit:  # Another file is being opened.
        query.retry_time = time.monotonic()
        raise


def request_hardware() -> core.Hardware | core.SplatwardError | None:
    """Return the hardware, or why it is unknown, or None until the backend answers. This starts a local backend."""
    query = _queries.get(connection.get_server_name())
    if query is None or (query.retry_time is not None and time.monotonic() > query.retry_time):
        query = _Query(query.result if query else None)
        _queries[connection.get_server_name()] = query
        scheduler.start_coroutine(_run_query(query))
    return query.result
