"""Selects the backend that runs jobs, connects to it, and keeps `runtime_state.connection_state` current."""

import logging
import math
import time

import bpy

from .. import core
from ..runtime import scheduler
from ..runtime.addon_info import get_preferences
from ..runtime.state import ConnectionState, runtime_state
from .launcher import get_launch_config

logger = logging.getLogger(__name__)

LOCAL_SERVER_NAME = "local"

_POLL_INTERVAL_SECONDS = 5


def get_server_name() -> str:
    """Return the name of the paired server that runs jobs, or LOCAL_SERVER_NAME."""
    return get_preferences().server or LOCAL_SERVER_NAME


def select_server(server_name: str) -> None:
    """Run later jobs on the server `server_name`."""
    get_preferences().server = "" if server_name == LOCAL_SERVER_NAME else server_name
    bpy.context.preferences.is_dirty = True  # otherwise Blender would not save the preference
    runtime_state.connection_state = ConnectionState.UNKNOWN
    runtime_state.backend_jobs = []
    runtime_state.request_poll()
    logger.info("Jobs now run on the server %s.", server_name)


def check_online_access() -> None:
    """Raise unless Blender's preferences allow a connection to another machine."""
    if not bpy.app.online_access:
        raise core.SplatwardError("Another machine needs Online Access: allow it, under Preferences > System.")


def connect(*, start: bool = True) -> core.Coroutine[core.Client]:
    """Connect to the selected server. With `start`, a local one is started if it is not running."""
    server_name = get_server_name()
    if server_name != LOCAL_SERVER_NAME:
        check_online_access()
    if server_name == LOCAL_SERVER_NAME and not start:
        client = yield from core.local_server.connect_to_server()
    else:
        client = yield from core.pairing.connect_to_server(server_name, get_launch_config())
    runtime_state.connection_state = ConnectionState.CONNECTED
    return client


def _get_disconnected_state() -> ConnectionState:
    if get_server_name() != LOCAL_SERVER_NAME:
        return ConnectionState.UNREACHABLE
    return ConnectionState.STOPPED if get_launch_config() else ConnectionState.NOT_INSTALLED


def refresh_backend_status(*, start: bool = False) -> core.Coroutine[None]:
    """Update the connection state and the list of jobs. With `start`, start a local backend, or raise."""
    runtime_state.next_poll_time = math.inf  # one poll at a time, since another machine can take long to time out
    try:
        with (yield from connect(start=start)) as client:
            runtime_state.backend_jobs = yield from client.list_jobs()
    except core.ServerUnreachableError:
        runtime_state.connection_state = _get_disconnected_state()
    except core.SplatwardError as error:
        if start:
            raise
        logger.debug("Polling the backend failed.", exc_info=True)
        runtime_state.connection_state = ConnectionState.FAILED
        runtime_state.connection_error = str(error)
    finally:
        runtime_state.next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS


def poll_backend_status() -> None:
    """Schedule `refresh_backend_status` if a poll is due and no job is running."""
    if runtime_state.job_task is None and time.monotonic() > runtime_state.next_poll_time:
        runtime_state.next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        scheduler.schedule_coroutine(refresh_backend_status())
