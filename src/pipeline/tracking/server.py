"""`mlflow server` on a socket that only this user can reach, behind a proxy in this process."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from pipeline.privacy import without_passwords
from pipeline.tracking.errors import TrackingError
from pipeline.tracking.library import mlflow_environment
from pipeline.tracking.proxy import Proxy, answers
from pipeline.tracking.uris import shown
from pipeline.wording import printable

# Runs its arguments, and ends them with all that they start when its input closes, as it does if we are killed.
_UNTIL_END_OF_INPUT = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@"'
_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


@contextlib.contextmanager
def running_server(uri: str, listener: socket.socket) -> Iterator[threading.Thread]:
    """Entered when the server accepts requests. The thread ends if the server does."""
    # Not under TMPDIR, which can be longer than a socket's path may be.
    with tempfile.TemporaryDirectory(prefix="shardsweep-", dir="/tmp") as scratch:
        address, log = Path(scratch, "socket"), Path(scratch, "log")
        with _mlflow_server(uri, address, log) as process:
            while not answers(address):
                time.sleep(0.1)
                if process.poll() is not None:
                    cause = without_passwords(log.read_text(errors="replace"), uri).strip().rpartition("\n")[2]
                    raise TrackingError(printable(f"The MLflow server for {shown(uri)} did not start: {cause[:300]}"))
            proxy = Proxy(listener, address)
            threading.Thread(target=proxy.serve_forever, args=(0.1,), daemon=True).start()
            watcher = threading.Thread(target=process.wait, daemon=True)
            watcher.start()
            try:
                yield watcher
            finally:
                proxy.shutdown()


@contextlib.contextmanager
def _mlflow_server(uri: str, address: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    # The app's start-up hook only tidies up after MLflow's assistant, with Docker.
    options = shlex.join(["--uds", str(address), "--lifespan", "off", "--no-access-log"])
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1", "--no-serve-artifacts"]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["/bin/sh", "-c", _UNTIL_END_OF_INPUT, "sh", *command, "--uvicorn-opts", options],
            # Not on the command line, where others could read a password.
            env=mlflow_environment() | _SETTINGS | {"MLFLOW_BACKEND_STORE_URI": uri, "PYTHONSAFEPATH": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
