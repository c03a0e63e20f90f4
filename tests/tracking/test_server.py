"""MLflow's own server as the tracking URI."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import requests
from rich.console import Console
from tracking.relay import relay
from tracking.sweeps import artifacts_of, assert_one_run_per_point, contents, scaling_points, write_sweep

from pipeline.cli.ui import serve
from pipeline.tracking import TrackingError, absolute_uri, liveness, log_sweep, store, views
from pipeline.tracking.store import connect
from support.needs import require
from support.records import make_record

OLDER = ("mlflow==3.10.1", "flask-wtf==1.2.2", "wtforms==3.2.1")


@contextlib.contextmanager
def mlflow_server(folder, *options, **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", absolute_uri(None, folder)]
    command += ["--workers", "1", "--host", "127.0.0.1", "--port", str(port), *options]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment["MLFLOW_MODEL_CATALOG_URI"] = ""
    with subprocess.Popen(command, cwd=folder, env=environment | variables, start_new_session=True) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.1)
            yield port
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    connect(absolute_uri(None, folder))  # sooner than the server creates it
    with mlflow_server(folder, "--uvicorn-opts", "--lifespan off") as port:
        yield port


@pytest.fixture
def older_mlflow(request):
    """A folder to put first on the path, kept from one run of the tests to the next."""
    folder = request.config.cache.mkdir("older-mlflow")
    if not (folder / "installed").exists():
        options = ["--quiet", "--no-deps", "--upgrade", "--target", folder]
        pip = subprocess.run([sys.executable, "-m", "pip", "install", *options, *OLDER], check=False)
        require(pip.returncode == 0, "needs a package index, for an older MLflow")
        (folder / "installed").touch()
    return folder


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def from_first(request, action):
    """A fault that begins at `request`, and then strikes every request."""
    seen = []

    def fault(path):
        seen.append(request in path)
        return action if any(seen) else None

    return fault


def test_a_server_gets_what_a_database_gets_and_ui_links_to_it(port, uri, log, experiment, tmp_path, capfd):
    server = f"http://127.0.0.1:{port}"
    results = write_sweep(tmp_path, scaling_points())
    logged = log_sweep(results, tmp_path, server, experiment)
    assert capfd.readouterr().out == ""
    assert contents(server, logged) == contents(uri, log(results))
    assert log_sweep(results, tmp_path, server, experiment).runs_written == 0

    console = Console(file=io.StringIO(), width=20)
    assert serve(f"http://me:secret@127.0.0.1:{port}/", experiment, None, None, console) == 0
    assert console.file.getvalue() == f"{server}/{views.route(logged.experiment_id, results['sweep']['id'])}\n"


@pytest.mark.parametrize(
    ("first", "action", "cause"),
    [
        ("", "silence", "gave no answer"),
        ("log-batch", "silence", "gave no answer"),
        ("log-batch", "lose answer", "closed the connection"),
        ("mlflow-artifacts", 503, "HTTP status 503"),
        ("", 401, "HTTP status 401"),
    ],
)
def test_a_failing_server_is_given_up_on_and_caught_up_later(
    port, experiment, tmp_path, monkeypatch, first, action, cause
):
    results = write_sweep(tmp_path, [make_record()])
    faults = [from_first(first, action)]
    with relay(port, lambda path: faults[-1](path)) as address:
        server = f"http://me:secret@{address}"
        with monkeypatch.context() as patch, pytest.raises(TrackingError, match=cause) as error:
            patch.setattr(liveness, "SILENCE_S", 1.5 if action == "silence" else liveness.SILENCE_S)
            log_sweep(results, tmp_path, server, experiment)
        assert address in str(error.value)
        assert not any(part in str(error.value) for part in ("secret", "\n", ". "))

        faults.append(lambda path: None)
        assert_one_run_per_point(server, log_sweep(results, tmp_path, server, experiment), results)


def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(port, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RATE_PAUSES_S", (0.01, 0.01))
    results, until = write_sweep(tmp_path, [make_record()]), []

    def limit(path):
        if "log-batch" in path and not until:
            until.append(time.monotonic() + 0.9)
        return "limit" if until and time.monotonic() < until[0] else None

    with relay(port, limit) as address:
        logged = log_sweep(results, tmp_path, f"http://{address}", experiment)
    assert_one_run_per_point(f"http://127.0.0.1:{port}", logged, results)
    with relay(port, lambda path: 429) as address, pytest.raises(TrackingError, match="429"):
        log_sweep(results, tmp_path, f"http://{address}", experiment)


def test_an_older_server_with_a_password_gets_a_whole_sweep(older_mlflow, tmp_path, monkeypatch):
    password = "a long pass/word"
    (tmp_path / "outputs").mkdir()
    (tmp_path / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///auth.db\n"
        f"admin_username = me\nadmin_password = {password}\n"
    )
    variables = {
        "PYTHONPATH": str(older_mlflow),
        "MLFLOW_AUTH_CONFIG_PATH": "auth.ini",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "k",
    }
    points = [make_record(devices=devices) for devices in (1, 2)]  # few, since each request hashes the password
    results = write_sweep(tmp_path / "sweep", points)
    with mlflow_server(tmp_path, "--app-name", "basic-auth", **variables) as port:
        server = f"http://127.0.0.1:{port}"
        assert requests.get(f"{server}/version", auth=("me", password), timeout=600).text == "3.10.1"
        with pytest.raises(TrackingError, match="401"):
            log_sweep(results, tmp_path / "sweep", server, "e")
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
        logged = log_sweep(results, tmp_path / "sweep", server, "e")
        assert_one_run_per_point(server, logged, results)
        assert artifacts_of(server, logged.parent_run_id) == ["results.json"]


def test_a_refused_connection_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(TrackingError, match=r"Connection refused\.$"):
            log_sweep(write_sweep(tmp_path, [make_record()]), tmp_path, server, "e")
        assert serve(server, "e", None, None, Console(file=io.StringIO())) == 3


def test_a_slow_request_is_waited_for_while_the_server_lives(port, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_S", 1.5)
    results = write_sweep(tmp_path, [make_record()])
    with relay(port, lambda path: time.sleep(2.2) if "runs/search" in path else None) as address:
        logged = log_sweep(results, tmp_path, f"http://{address}", experiment)
    assert_one_run_per_point(f"http://127.0.0.1:{port}", logged, results)


def test_lost_answers_leave_no_twins(port, experiment, tmp_path):
    results = write_sweep(tmp_path, [make_record()])
    requests = []

    def every_other_write(path):
        requests.append(path)
        return "lose answer" if path.endswith(("/create", "/log-batch")) and requests.count(path) % 2 else None

    with relay(port, every_other_write) as address:
        logged = log_sweep(results, tmp_path, f"http://{address}", experiment)
    assert requests.count("/api/2.0/mlflow/runs/create") == 4
    assert_one_run_per_point(f"http://127.0.0.1:{port}", logged, results)
