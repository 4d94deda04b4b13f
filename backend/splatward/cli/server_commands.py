"""The commands that run a server, pair with one, and manage the jobs and files on it."""

import math
import os
import platform
import signal
import time
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from splatward_core import SplatwardError, local_server, pairing, run_blocking
from splatward_core.formats.comfyui_workflow import read_workflow
from splatward_core.logging_config import LOG_LEVEL_VARIABLE, set_backend_log_level
from splatward_core.rpc.client import compute_asset_id
from splatward_core.settings.editors import normalize_comfyui_url

from ..execution.dispatch import collect, connect_to_server
from ..server.client_registry import CODE_LIFETIME_HOURS, SHORT_ID_LENGTH, ClientRegistry
from ..server.config import ServerConfig
from .arguments import add_command, add_server_flag
from .console import ProgressBar, print_lines, print_result

_DEFAULT_SERVER_LOG_LEVEL = "INFO"


def _parse_positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ArgumentTypeError(f"invalid value {text!r} (expected a positive number)")
    return number


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > pairing.MAX_PORT:
        raise ArgumentTypeError(f"invalid port {text!r} (expected 0 to {pairing.MAX_PORT})")
    return int(text)


def _format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def _get_server_name(arguments: Namespace) -> str:
    """Return --server. It is never guessed, because `forget` on the wrong one leaves an original behind."""
    paired_names = pairing.list_server_names()
    if arguments.server is None and paired_names:
        raise SplatwardError(f"Say which backend, with --server and one of {', '.join([*paired_names, 'local'])}.")
    return arguments.server or "local"


def _print_pairing_code() -> None:
    address = local_server.read_server_info()["outward"]
    print_lines(
        f"This code pairs one client with {address}, within {CODE_LIFETIME_HOURS} hours. Keep it secret, and paste it",
        "into Blender's Splatward preferences or after `splatward pair`:",
        ClientRegistry().create_pairing_code(address),
    )
    if address.startswith("tcp://127."):
        print_lines("Other machines can reach that only through a tunnel. To let them in, serve with --host 0.0.0.0.")


def _run_serve(arguments: Namespace) -> None:
    from ..server.main import run_server  # imported here, so that other commands do not load asyncio

    if arguments.stop:
        was_running = run_blocking(local_server.stop_server())
        print_lines("The backend has stopped." if was_running else "No backend was running.")
        return
    set_backend_log_level(os.environ.get(LOG_LEVEL_VARIABLE) or _DEFAULT_SERVER_LOG_LEVEL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):  # the server outlives a dropped SSH connection
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = ServerConfig.load(
        store_gb=arguments.store_gb,
        keep_days=arguments.keep_days,
        models=arguments.model,
        comfyui_urls=list(map(normalize_comfyui_url, arguments.comfyui_url)),
        workflows=list(map(read_workflow, arguments.workflow)),
    )

    def print_startup_message() -> None:
        if local_server.LAUNCH_VARIABLE in os.environ:  # stdout is then the log, which must hold no pairing code
            return
        print_lines(
            f"Each client may keep {config.store_gb:g} GB here, for {config.keep_days:g} days after its last use."
        )
        _print_pairing_code()

    run_server(
        config,
        arguments.host,
        arguments.port,
        arguments.idle_minutes,
        external_address=arguments.address,
        on_ready=print_startup_message,
    )


def _print_clients() -> None:
    records = ClientRegistry().list_clients()
    if not records:
        print_lines("No client is paired.")
    for client_id, record in records.items():
        description = record.name
        if record.expires is not None:
            description = f"(an unused code, valid until {_format_timestamp(record.expires)})"
        print_lines(f"{client_id[:SHORT_ID_LENGTH]}  {_format_timestamp(record.since)}  {description}")


def _run_clients(arguments: Namespace) -> None:
    if arguments.invite:
        _print_pairing_code()
    elif arguments.revoke is not None:
        record = ClientRegistry().revoke_client(arguments.revoke)
        if record.is_pairing_code:
            print_lines("The code is revoked.")
        else:
            print_lines(f"{record.name} is revoked, and its files will be deleted.")
    else:
        _print_clients()


def _print_paired_servers() -> None:
    server_names = pairing.list_server_names()
    if not server_names:
        print_lines("No backend is paired.")
    for name in server_names:
        print_lines(f"{name}  {pairing.load_endpoint(name).address}")


def _run_pair(arguments: Namespace) -> None:
    if arguments.remove is not None:
        pairing.unpair_server(arguments.remove)
        print_lines(f"{arguments.remove} is no longer paired. Your files on it are deleted when they expire.")
    elif arguments.code:
        code = "".join(arguments.code)
        name = run_blocking(pairing.pair_server(code, platform.node(), arguments.name, arguments.address))
        with connect_to_server(name) as client:
            keep_days = run_blocking(client.get_server_info())["keep_days"]
        print_lines(
            f"Paired. Use it with --server {name}. It keeps what you send for {keep_days:g} days after its last use."
        )
    else:
        _print_paired_servers()


def _run_jobs(arguments: Namespace) -> None:
    with connect_to_server(_get_server_name(arguments)) as client:
        jobs = run_blocking(client.list_jobs())
    if not jobs:
        print_lines("The backend holds no job of yours.")
    for job in jobs:
        print_lines(
            f"{job['job']}  {_format_timestamp(job['submitted'])}  {job['state']:9}  {job['kind']} {job['label']}"
        )


def _run_collect(arguments: Namespace) -> None:
    with ProgressBar() as progress_bar:
        result = collect(arguments.job, arguments.output, server=_get_server_name(arguments), progress=progress_bar)
    print_result(result)


def _run_forget(arguments: Namespace) -> None:
    job_or_file = arguments.job_or_file
    if arguments.all == (job_or_file is not None):
        raise SplatwardError("Give exactly one of a job's id, a file that was sent, and --all.")
    job_id = job_or_file
    asset_id = None
    if job_or_file and Path(job_or_file).exists():
        job_id = None
        asset_id = run_blocking(compute_asset_id(Path(job_or_file)))
    with connect_to_server(_get_server_name(arguments)) as client:
        deleted_count = run_blocking(client.delete_data(job_id=job_id, asset_id=asset_id))
    if arguments.all:
        print_lines("The backend holds nothing of yours now.")
    elif deleted_count:
        print_lines("The backend has deleted it.")
    else:
        raise SplatwardError(f"The backend has no job or file {job_or_file}: --all deletes all of your data on it.")


def _add_serve_command(commands: Any) -> None:
    parser = add_command(commands, "serve", "run a backend, and print a code that pairs a client with it", _run_serve)
    parser.add_argument(
        "--host", default="127.0.0.1", help="the IP address to listen on; 0.0.0.0 accepts other machines"
    )
    parser.add_argument(
        "--port", type=_parse_port, default=0, help="the TCP port (default: the last one used, or any free one)"
    )
    parser.add_argument(
        "--address", metavar="HOST:PORT", help="the address in pairing codes, if the port is forwarded or mapped"
    )
    parser.add_argument(
        "--store-gb",
        type=_parse_positive_number,
        metavar="X",
        help="each client's storage quota in GB (default: the last value used, or 100)",
    )
    parser.add_argument(
        "--keep-days",
        type=_parse_positive_number,
        metavar="X",
        help="the days that files are kept after their last use (default: the last value used, or 7)",
    )
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="NAME",
        help="a model that paired clients may use besides the defaults; repeat the flag for several",
    )
    parser.add_argument(
        "--comfyui-url",
        action="append",
        default=[],
        metavar="URL",
        help="a ComfyUI on which paired clients may run the example workflows; repeat the flag for several",
    )
    parser.add_argument(
        "--workflow",
        action="append",
        default=[],
        metavar="FILE",
        help="another ComfyUI workflow that paired clients may run; repeat the flag for several",
    )
    parser.add_argument("--idle-minutes", type=float, metavar="X", help="exit after this many minutes without work")
    parser.add_argument("--stop", action="store_true", help="stop the running backend")


def _add_pairing_commands(commands: Any) -> None:
    parser = add_command(commands, "clients", "list the clients that are paired with this backend", _run_clients)
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--invite", action="store_true", help="print a new pairing code")
    actions.add_argument("--revoke", metavar="ID", help="revoke a client's key, and delete its jobs and files")

    parser = add_command(commands, "pair", "pair with a backend on another machine, or list those paired", _run_pair)
    parser.add_argument("code", nargs="*", metavar="CODE", help="the pairing code that `splatward serve` printed")
    parser.add_argument("--name", help=f"the backend's name for --server (default: {pairing.DEFAULT_SERVER_NAME})")
    parser.add_argument("--address", metavar="HOST:PORT", help="the backend's address, if it differs from the code's")
    parser.add_argument("--remove", metavar="NAME", help="unpair the backend with this name")


def _add_job_commands(commands: Any) -> None:
    parser = add_command(commands, "jobs", "list your jobs on a backend", _run_jobs)
    add_server_flag(parser)

    parser = add_command(commands, "collect", "wait for a job on a backend, and download its result", _run_collect)
    parser.add_argument("job", metavar="JOB", help="the job's id, from `splatward jobs`")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="a splat file, or a directory for all of the job's outputs"
    )
    add_server_flag(parser)

    parser = add_command(commands, "forget", "delete a job or an asset from a backend now", _run_forget)
    parser.add_argument(
        "job_or_file",
        nargs="?",
        metavar="JOB|FILE",
        help="a job to delete with its inputs, or an uploaded file to delete with its jobs",
    )
    parser.add_argument("--all", action="store_true", help="delete all of your jobs and files")
    add_server_flag(parser)


def add_server_commands(commands: Any) -> None:
    """Add `serve`, `clients`, `pair`, `jobs`, `collect` and `forget` to the subparsers `commands`."""
    _add_serve_command(commands)
    _add_pairing_commands(commands)
    _add_job_commands(commands)
