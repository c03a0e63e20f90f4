"""The `ui` verb: one link to a sweep in MLflow, and a server behind it where there is none."""

import contextlib
import errno
import signal
import socket
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from rich.console import Console

from pipeline.errors import UsageError
from pipeline.tracking import TrackingError
from pipeline.tracking.links import require_database, sweep_route
from pipeline.tracking.server import running_server
from pipeline.tracking.uris import is_http

HOST = "127.0.0.1"
USUAL_PORT = 5000
UNREACHABLE = 3


def serve(uri: str, experiment: str, sweep_id: str | None, port: int | None, console: Console) -> int:
    """Serves until Ctrl-C or SIGTERM, and returns the exit status."""
    if uri.startswith("databricks"):
        raise UsageError("`ui` cannot serve a Databricks workspace; open the experiment there.")
    try:
        if is_http(uri):
            _say(console, f"{_without_login(uri)}/{sweep_route(uri, experiment, sweep_id)}")
            return 0
        require_database(uri)
        with contextlib.suppress(KeyboardInterrupt), _stopped_by_signals(), _listen(port) as listener:
            route = sweep_route(uri, experiment, sweep_id)
            with running_server(uri, listener) as server:
                _say(console, f"http://{HOST}:{listener.getsockname()[1]}/{route}")
                _say(console, "Serving MLflow until Ctrl-C.")
                while server.is_alive():
                    time.sleep(0.5)
                raise TrackingError("The MLflow server stopped by itself.")
    except TrackingError as error:
        _say(console, str(error))
        return UNREACHABLE
    return 0


def _say(console: Console, line: str) -> None:
    console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.file.flush()


def _without_login(uri: str) -> str:
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _listen(port: int | None) -> socket.socket:
    """Holding the port from the start, so that the link cannot lead to someone else's server."""
    if port is not None and not 0 <= port <= 65535:
        raise UsageError(f"port={port} is not a port; choose one from 1024 to 65535.")
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server((HOST, 0))
        problem = "is in use" if error.errno == errno.EADDRINUSE else "is not allowed"
        raise UsageError(f"port {port} {problem}; choose another, or leave out port= to get a free one.") from None


@contextlib.contextmanager
def _stopped_by_signals() -> Iterator[None]:
    # SIGINT too, since a shell starts background jobs with it ignored.
    former = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
