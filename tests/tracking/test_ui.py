"""`ui` as a user meets it: a process, a link and a browser."""

import contextlib
import io
import re
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
from rich.console import Console
from tracking.sweeps import scaling_points, write_sweep

from pipeline.cli.ui import serve
from pipeline.errors import UsageError
from pipeline.report.page import write_report
from pipeline.report.tracking import absolute_uri, log_sweep
from support.browser import chromium_page
from support.records import make_finding, make_record

MARKUP = "<b>not bold</b> *a* _b_ x[a:b:c] [x](y) &lt; `z`"
PLOTTED = "() => [...document.querySelectorAll('.js-plotly-plot')].map(plot => plot.data.map(t => [t.x, t.y]))"


@contextlib.contextmanager
def ui_process(folder):
    command = [sys.executable, "-m", "pipeline", "ui", "tracking.experiment=browser"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.link = process.stdout.readline().strip()
            assert process.link.startswith("http://127.0.0.1:"), process.communicate()
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui") / "é 100%41?"
    uri = absolute_uri(None, folder)
    points = [*scaling_points(), *(make_record(devices=n, size=64, seconds=n * 1e-3, noise=0) for n in (1, 2, 4))]
    points[2]["findings"] = [make_finding(message=MARKUP)]
    results = write_sweep(folder, points)
    write_report(results, folder)
    log_sweep(results, folder, uri, "browser")
    older = write_sweep(folder / "older", [make_record()], id="older", created="2025-01-01T00:00:00+00:00")
    log_sweep(older, folder / "older", uri, "browser")
    with ui_process(folder) as process:
        yield process


def test_the_link_leads_to_the_table_charts_verdict_and_report(ui):
    with chromium_page(1600, 900) as page:
        elsewhere = []
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: (elsewhere.append(route), route.abort()))
        names = page.locator(".ag-row a[href*='/runs/']")
        page.goto(ui.link)
        page.get_by_text("7 matching runs").wait_for()
        page.get_by_text("full_gather").wait_for()
        names.nth(6).wait_for()
        assert names.all_inner_texts() == [
            "Verdict: example",
            "WRONG pmap 4d 1Ki",
            *(f"jit {n}d 1Ki" for n in (1, 4)),
            *(f"jit {n}d 64" for n in (1, 2, 4)),
        ]
        headers = [text.strip() for text in page.locator(".ag-header-cell").all_inner_texts()]
        assert {"strategy", "devices", "size", "time_ms", "memory_MiB", "status", "findings"} <= set(headers)
        assert page.locator(".ag-root").bounding_box()["width"] > 1200  # no side panel takes the room

        page.goto(page.url + "&compareRunsMode=CHART")
        page.locator(".js-plotly-plot .bars").first.wait_for()
        assert len(page.evaluate(PLOTTED)[0][0][0]) == 6

        page.get_by_role("link", name="WRONG").click()
        page.get_by_text(MARKUP).wait_for()
        page.get_by_role("link", name="Verdict: example").click()
        page.get_by_text("6 points: 5 ok, 1 wrong.").wait_for()
        home = ui.link.partition("#")[0]
        links = {
            name: home + page.get_by_role("link", name=name, exact=True).get_attribute("href")
            for name in ("Report", "Scaling", "Problems")
        }

        page.goto(links["Report"])
        page.frame_locator("iframe").get_by_role("heading", name="example").first.wait_for()

        page.goto(links["Scaling"])
        page.locator(".js-plotly-plot .scatterlayer .point").first.wait_for()
        # The curve's run also has 2 devices, at the other size: x and y must still pair up, unsmoothed.
        assert all(trace == [[1, 4], pytest.approx([4, 2])] for trace in page.evaluate(PLOTTED)[0])

        page.goto(links["Problems"])
        page.get_by_text("1 matching run").wait_for()
        names.first.wait_for()
        assert names.all_inner_texts() == ["WRONG pmap 4d 1Ki"]
        assert page.request.get(f"{home}ajax-api/3.0/mlflow/assistant/providers").status == 404
        assert not elsewhere


def test_it_is_one_process_on_loopback_that_a_signal_ends(ui):
    process = psutil.Process(ui.pid)
    listening = [tuple(c.laddr) for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", urlsplit(ui.link).port)]
    assert process.children(recursive=True) == []
    ui.send_signal(signal.SIGTERM)
    assert ui.wait() == 0
    assert (ui.stdout.read(), ui.stderr.read()) == ("Serving MLflow until Ctrl-C.\n", "")


def test_nothing_to_show_and_a_bad_port_are_usage_errors(uri, log, experiment, tmp_path):
    console = Console(file=io.StringIO())
    with pytest.raises(UsageError, match="no MLflow database"):
        serve(absolute_uri(None, tmp_path), experiment, None, 0, console)
    assert not (tmp_path / "outputs").exists()

    log(write_sweep(tmp_path, [make_record()]))
    with pytest.raises(UsageError, match="holds no sweep"):
        serve(uri, "another", None, 0, console)
    with pytest.raises(UsageError, match="does not hold the sweep lost"):
        serve(uri, experiment, "lost", 0, console)
    with pytest.raises(UsageError, match="is not a port"):
        serve(uri, experiment, None, 70000, console)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="is in use"):
        serve(uri, experiment, None, taken.getsockname()[1], console)
