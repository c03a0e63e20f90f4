"""MLflow's server inside this process.

`mlflow server` would import MLflow a second time in a child, which outlives its parent's SIGKILL.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.report.tracking.database import artifact_root
from pipeline.report.tracking.errors import TrackingError
from pipeline.report.tracking.library import collector_paused, load_mlflow, silence
from pipeline.report.tracking.uris import shown, sqlite_path

# A new browser would give a quarter of the window to a chat panel, and fall back to the GenAI pages after one click.
_DEFAULTS = """<script>try {
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
} catch {}</script>"""


@contextlib.contextmanager
def running_server(uri: str, listener: socket.socket) -> Iterator[threading.Thread]:
    """Entered when the server accepts requests. The thread ends if the server does."""
    os.environ.update(_settings(uri))
    load_mlflow(for_server=True)
    with collector_paused():
        import uvicorn

        app = _app()
    silence("uvicorn")
    # The app's start-up hook only tidies up after MLflow's assistant, with Docker.
    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.02)
            if not thread.is_alive():
                raise TrackingError(f"The MLflow server for {shown(uri)} did not start.")
        yield thread
    finally:
        server.should_exit = True
        thread.join(5)


def _app() -> Any:
    from fastapi.responses import HTMLResponse, JSONResponse
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import app
    from starlette.routing import Mount, Route

    page = (
        Path(flask_app.static_folder or "", "index.html")
        .read_text(encoding="utf-8")
        .replace("<head>", f"<head>{_DEFAULTS}", 1)
    )
    app.router.routes[:0] = [
        Route("/", lambda request: HTMLResponse(page)),
        # It would call model providers and run commands, for anyone who can reach the port.
        Mount("/ajax-api/3.0/mlflow/assistant", JSONResponse({"detail": "The assistant is turned off."}, 404)),
    ]
    return app


def _settings(uri: str) -> dict[str, str]:
    """What `mlflow server` passes to its child."""
    database = sqlite_path(uri)
    return {
        "_MLFLOW_SERVER_FILE_STORE": uri,
        "_MLFLOW_SERVER_REGISTRY_STORE": uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": artifact_root(database).as_uri() if database else "./mlruns",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
