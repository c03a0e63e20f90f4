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
import requests
from rich.console import Console
from tracking.sweeps import scaling_points, write_sweep

from pipeline.analysis.senders import traffic_by_line
from pipeline.cli.ui import serve
from pipeline.errors import UsageError
from pipeline.report.page import write_report
from pipeline.tracking import absolute_uri, log_sweep, views
from support.browser import chromium_page, in_view
from support.records import make_finding, make_predicted, make_record, working

MARKUP = "<b>not bold</b> *a* _b_ x[a:b:c] [x](y) &lt; `z`"
VERDICT = "Verdict 12:00:00: example"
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
    points[2]["findings"] = [make_finding(code="wrong_result", message=MARKUP)]
    points += [make_record(strategy="explicit", seconds=3e-3, noise=0, findings=[make_finding()])]
    points[-1]["traffic"] = traffic_by_line(points[-1])
    results = write_sweep(folder, points)
    write_report(results, folder)
    log_sweep(results, folder, uri, "browser")
    plan = [
        working(
            900, devices=count, status="planned", predicted=make_predicted(), memory=memory | {"limit_bytes": 2**35}
        )
        for count, memory in {8: {"per_device_bytes": 2**36}, 64: {"per_device_bytes": 2**33}}.items()
    ]
    older = write_sweep(folder / "older", plan, id="older", created="2025-01-01T00:00:00+00:00")
    log_sweep(older, folder / "older", uri, "browser")
    with ui_process(folder) as process:
        yield process


def test_a_laptop_shows_the_answer_and_the_links_lead_to_problems_charts_and_the_report(ui):
    with chromium_page(1366, 768) as page:
        from playwright.sync_api import expect

        elsewhere, home = [], ui.link.partition("#")[0]
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: (elsewhere.append(route), route.abort()))
        names = page.locator(".ag-row a[href*='/runs/']")

        def shows(*texts):
            page.get_by_text(texts[-1]).first.wait_for()
            return all(in_view(page.locator(".ag-cell", has_text=text).first, text) for text in texts)

        page.goto(ui.link)
        assert shows("pmap gives a wrong result on 4 devices", "WRONG pmap 4d 1Ki", "1.50", "full_gather", "★ fastest")
        assert names.all_inner_texts()[:4] == [VERDICT, "WRONG pmap 4d 1Ki", "jit 4d 1Ki", "explicit 4d 1Ki"]
        assert shows("1 wrong")

        page.get_by_role("link", name="explicit").click()
        assert re.search(r"loss.py:21 +12 B +100% +all-reduce", page.locator("pre", has_text="all-reduce").inner_text())
        for again in (page.go_back, page.reload):
            again()
            assert shows("1.50", "★ fastest")
        page.get_by_role("link", name="WRONG").click()
        page.get_by_text(MARKUP).wait_for()
        page.get_by_role("link", name=VERDICT).click()
        page.get_by_text("7 points: 1 wrong, 6 ok.").wait_for()
        links = {
            name: home + page.get_by_role("link", name=name, exact=True).get_attribute("href")
            for name in ("Report", "Scaling of loss 1Ki", "Problems", "All sweeps")
        }

        page.goto(links["Scaling of loss 1Ki"])
        page.locator(".js-plotly-plot .scatterlayer .point").first.wait_for()
        assert sorted(names.all_inner_texts()) == ["explicit curve", "jit curve"]
        # The curve's run also has 2 devices, at the other size: x and y must still pair up, unsmoothed.
        assert {(tuple(x), tuple(y)) for x, y in page.evaluate(PLOTTED)[0]} == {((1, 4), (4, 2)), ((4,), (3,))}

        page.goto(links["Problems"])
        assert shows("The output differs from the reference by 0.5, where 1e-05 is allowed.", "loss.py:18")

        page.goto(links["All sweeps"])
        assert shows("2026-01-01 12:00:00 example")
        assert page.get_by_text("2025-01-01 00:00:00 example").count() == 2

        page.goto("about:blank")  # or the grid reuses these rows, and their order in the page is not the one on screen
        page.goto(home + views.route(re.search(r"experiments/(\d+)", ui.link)[1], "older"))
        assert shows("x=64", "700", "1286", "A device needs")
        assert names.all_inner_texts()[1:] == ["jit 64d 1Ki", "TOO BIG jit 8d 1Ki"]
        page.locator(".ag-header-cell").get_by_text("memory_GiB").click()
        for _ in range(2):  # the user's order outlasts a reload
            expect(page.locator(".ag-row[row-index='0'] a[href*='/runs/']")).to_have_text(
                "TOO BIG jit 8d 1Ki", timeout=30000
            )
            page.reload()
        page.get_by_role("button", name="Points of example").click()
        page.get_by_text("Problems of example").first.wait_for()
        assert page.get_by_text("Scaling of").count() == 0  # from the menu it would open without its charts

        answer = page.goto(links["Report"])
        page.get_by_role("link", name="Provenance").click()
        assert in_view(page.get_by_role("heading", name="Provenance"))
        assert answer.headers["content-security-policy"] == "sandbox"
        assert page.request.get(f"{home}ajax-api/3.0/mlflow/assistant/providers").status == 404
        assert not elsewhere


def test_only_the_link_listens_and_a_signal_ends_everything(ui):
    processes = [psutil.Process(ui.pid), *psutil.Process(ui.pid).children(recursive=True)]
    listening = [tuple(c.laddr) for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", urlsplit(ui.link).port)]
    assert requests.get(ui.link, headers={"Host": "example.org"}).status_code == 403
    ui.send_signal(signal.SIGTERM)
    assert ui.wait() == 0
    assert (ui.stdout.read(), ui.stderr.read()) == ("Serving MLflow until Ctrl-C.\n", "")
    assert_ended(processes[1:])


def test_the_server_does_not_outlive_a_kill(tmp_path):
    log_sweep(write_sweep(tmp_path, [make_record()]), tmp_path, absolute_uri(None, tmp_path), "browser")
    with ui_process(tmp_path) as process:
        children = psutil.Process(process.pid).children(recursive=True)
    assert_ended(children)


def assert_ended(processes):
    assert processes
    for process in psutil.wait_procs(processes, 5)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE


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
