"""Telling a slow store from a dead one: while a call takes long, ask the store something cheap."""

import contextlib
import email.utils
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from pipeline.tracking.errors import TrackingError
from pipeline.tracking.uris import is_database_server, is_http, shown, sqlite_path

if TYPE_CHECKING:
    from requests import Response

T = TypeVar("T")

SILENCE_S = 8.0
_PROBE_EVERY_S = 0.25
_USUAL_PORTS = {"postgresql": 5432, "mysql": 3306}


def patiently(call: Callable[[], T], uri: str) -> T:
    """The call's result, however long it takes, unless the store gives no sign of life for SILENCE_S."""
    work = _in_background(call)
    last_sign = time.monotonic()
    probe: Future[bool] | None = None
    while not wait([work], _PROBE_EVERY_S).done:
        if probe is not None and probe.done() and probe.exception() is None and probe.result():
            last_sign = time.monotonic()
        if time.monotonic() - last_sign > SILENCE_S:
            state = "stayed locked" if sqlite_path(uri) else "gave no answer"
            raise TrackingError(f"MLflow at {shown(uri)} {state} for {SILENCE_S:g} s.")
        if probe is None or probe.done():
            probe = _in_background(lambda: is_alive(uri))
    return work.result()


def is_alive(uri: str) -> bool:
    """May also raise or hang when the store is not."""
    if is_http(uri):
        return _server_answers(uri)
    if path := sqlite_path(uri):
        return _file_is_usable(path)
    if is_database_server(uri):
        _reach_database_server(uri)
    return True


def pause_for_limit(uri: str, least: float) -> float | None:
    """What Retry-After asks; None if the login is refused. MLflow drops status and headers, so this asks again."""
    try:
        answer = _probe(uri)
        asked = _seconds(answer.headers.get("Retry-After", "0"))
    except (OSError, ValueError):
        return least
    return None if answer.status_code in (401, 403) else max(least, asked)


def _seconds(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return int(retry_after)
    return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()


def _reach_database_server(uri: str) -> None:
    parts = urlsplit(uri)
    port = parts.port or _USUAL_PORTS.get(parts.scheme.partition("+")[0])
    if parts.hostname and port and not parts.query:  # options can name another address, which only the driver knows
        socket.create_connection((parts.hostname, port), 2 * SILENCE_S).close()


def _server_answers(uri: str) -> bool:
    import requests

    try:
        return _probe(uri).status_code not in (502, 503, 504)  # a refusal is a sign of life too
    except requests.exceptions.SSLError:
        return True  # it spoke; MLflow has its own settings for certificates


def _probe(uri: str) -> "Response":
    import requests

    # Not /health, which still answers when the server's database hangs.
    url = f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/get?experiment_id=0"
    user, password, token = (os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("USERNAME", "PASSWORD", "TOKEN"))
    return requests.get(
        url,
        auth=(user, password) if user and password else None,
        headers={"Authorization": f"Bearer {token}"} if token else None,
        timeout=2 * SILENCE_S,
        allow_redirects=False,
    )


def _file_is_usable(path: Path) -> bool:
    """It can be written, or someone else is getting on with writing it."""
    before = path.stat().st_mtime_ns
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=1)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return path.stat().st_mtime_ns != before
    return True


def _in_background(call: Callable[[], T]) -> Future[T]:
    """In a daemon thread, unlike an executor's, so that a call that hangs cannot hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
