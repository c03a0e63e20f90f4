import html
import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from pipeline.analysis.senders import traffic_by_line
from pipeline.analysis.verdict import verdict
from pipeline.report import page
from pipeline.report.page import write_report
from support.browser import chromium_page, in_view
from support.records import make_collective, make_finding, make_leaf, make_predicted, make_record, make_results, working

HOSTILE = (
    '_</svg></pre>"><script>window.ran=1</script><img src=x onerror="window.ran=1">$\\bad{$ {{7*7}} é日本\x1b\ud800'
)
LETTER_HEIGHTS = "texts => texts.map(text => parseFloat(text.style.fontSize) * text.getScreenCTM().a)"


def report(folder, points, **overrides):
    write_report(make_results(points, **overrides), folder)
    return (folder / "report.html").read_text(encoding="utf-8")


def plots(folder):
    return sorted(path.name for path in folder.glob("plots/*"))


def grid():
    return [
        make_record(strategy=strategy, devices=devices, size=size, seconds=size * cost / devices)
        for strategy, cost in {"jit": 1e-6, "pmap": 2e-6}.items()
        for devices in (1, 4)
        for size in (1000, 8000)
    ]


def test_a_report_holds_everything_a_sweep_found(tmp_path):
    points = [*grid(), make_record(strategy="explicit", status="failed", findings=[make_finding()])]
    text = html.unescape(report(tmp_path, points, commit="abc123"))
    panels = [
        f"loss-{chart}{end}" for chart in ("memory", "time-by-devices", "time-by-size") for end in (".svg", "-2.svg")
    ]
    assert plots(tmp_path) == sorted([*panels, "loss-sent.svg"])
    for part in (
        *verdict(make_results(points))["loss"],
        make_finding()["source_text"],
        points[-1]["reason"],
        points[-1]["failure"]["traceback"],
        ">ideal<",
        "axis 0 in 4 parts over x",
        "Table of 9 points",
        "abc123",
        "jax 0.10.2",
    ):
        assert part in text


def test_each_fault_has_one_card_with_its_line_and_its_points(tmp_path):
    def wrong(size, source):
        finding = make_finding(code="wrong_result", source=source, source_text=f"text of {source}")
        return make_record(size=size, status="wrong", findings=[finding], memory={"per_device_bytes": None}, time=None)

    first, second = report(tmp_path, [wrong(1, "a.py:1"), wrong(2, "a.py:1"), wrong(3, "a.py:9")]).split("<article")[1:]
    assert ("text of a.py:9" in first, "Also at" in first) == (True, False)
    assert ("text of a.py:1" in second, "1 other point: jit on 4 devices at size 1." in second) == (True, True)


def test_bandwidth_gets_a_chart_and_no_ranks(tmp_path):
    rates = {"algorithm_bytes_per_s": 1e9, "bus_bytes_per_s": 1e9}
    points = [
        make_record(strategy=kind, size=size, bandwidth={"kind": kind, "message_bytes": size, **rates})
        for kind in ("all-reduce", "all-gather")
        for size in (1024, 4096)
    ]
    assert "<th>Rank</th>" not in report(tmp_path, points)
    assert "1 GB/s" in (tmp_path / "plots/loss-bandwidth.svg").read_text(encoding="utf-8")


def test_virtual_devices_have_their_speedups_disowned(tmp_path):
    text = report(tmp_path, [make_record(devices=count, environment={"virtual_devices": True}) for count in (1, 2)])
    assert "Speed-up" in text
    assert all("nothing about scaling" in part for part in re.split("<table|<figure", text, maxsplit=2))


@pytest.mark.parametrize("status", ["failed", "pending", "skipped"])
def test_a_sweep_without_measurements_still_gets_a_report(tmp_path, status):
    text = report(tmp_path, [make_record(size=size, status=status) for size in (1, 2)])
    assert f"2 {status}" in text
    assert "None" not in text
    assert plots(tmp_path) == []


def test_an_empty_sweep_says_so(tmp_path):
    assert "no points" in report(tmp_path, [])


def test_bytes_do_not_depend_on_the_process_or_the_users_matplotlibrc(tmp_path):
    results = make_results(grid()[:4])
    write_report(results, tmp_path / "here")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nfont.size: 30\nsavefig.bbox: tight\n")
    code = (
        "import json, pathlib, sys; from pipeline.report.page import write_report;"
        "write_report(json.load(sys.stdin), pathlib.Path('there')); assert 'matplotlib.pyplot' not in sys.modules"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    subprocess.run(
        [sys.executable, "-c", code], input=json.dumps(results).encode(), cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "here/report.html").read_bytes() == (tmp_path / "there/report.html").read_bytes()


def test_stale_charts_go_and_other_files_stay(tmp_path):
    report(tmp_path, [make_record(workload="old", devices=1)])
    (tmp_path / "plots/notes.txt").write_text("mine")
    report(tmp_path, [make_record(workload="new", devices=1)])
    assert plots(tmp_path) == ["new-memory.svg", "new-time.svg", "notes.txt"]


def test_chart_names_are_safe_and_distinct(tmp_path):
    report(tmp_path, [make_record(workload=name, devices=1, status="planned") for name in ("a", "A", "../a")])
    assert len({name.lower() for name in plots(tmp_path)}) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plots", "report.html"]


def test_a_password_in_the_tracking_uri_stays_out(tmp_path):
    uri = "postgresql://me:s3cret@db/mlflow"
    text = report(tmp_path, [], command=f"python -m pipeline tracking.uri={uri}", config={"tracking": {"uri": uri}})
    assert (text.count("me:***@db"), "s3cret" in text) == (2, False)


def test_long_lists_are_capped_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_CARDS", 2)
    monkeypatch.setattr(page, "MOST_CHARTED_WORKLOADS", 1)
    points = [make_record(workload=name, status="failed", findings=[make_finding()]) for name in "abcde"]
    text = report(tmp_path, points)
    assert text.count("<article") == 4
    assert all(part in text for part in ("3 further reasons", "3 further findings", "Charts and layouts are drawn for"))


def test_failures_that_differ_only_in_numbers_share_a_card(tmp_path):
    text = report(
        tmp_path, [make_record(size=n, status="failed", reason=f"Out of memory: {n} B.") for n in range(1, 51)]
    )
    assert (text.count("<article"), "Also at 49 other points: jit on 4 devices at size 49; " in text) == (1, True)


def test_in_a_browser_the_report_asks_for_nothing_and_user_text_stays_text(tmp_path):
    names = {"workload": HOSTILE, "strategy": HOSTILE, "xla_flags": HOSTILE}
    finding = make_finding(code=HOSTILE, message=HOSTILE, source=HOSTILE, source_text=HOSTILE)
    details = {
        "findings": [finding],
        "collectives": [make_collective(kind="$\\bad{$")],
        "mesh": {HOSTILE: 4},
        "params": {HOSTILE: HOSTILE},
        "throughput": {"unit": HOSTILE, "per_call": 1, "per_s": 1000.0},
        "profile": [{"source": HOSTILE, "kind": HOSTILE, "time_s": 1e-3}],
        "inputs": [make_leaf(HOSTILE, spec=(HOSTILE,), mesh={HOSTILE: 4})],
        "environment": {"device_kind": HOSTILE, "hosts": [HOSTILE]},
    }
    failure = {"stage": HOSTILE, "rank": 0, "log": HOSTILE, "traceback": HOSTILE}
    points = [make_record(devices=count, **names, **details) for count in (2, 4)]
    points += [*grid(), make_record(status="failed", reason=HOSTILE, failure=failure)]
    text = report(tmp_path, points, name=HOSTILE, command=HOSTILE, config={HOSTILE: HOSTILE})
    for path in tmp_path.glob("plots/*"):
        assert not [node for node in ElementTree.parse(path).iter() if node.tag.endswith(("script", "img"))]
    # Without its content policy, so that the escaping alone is tested.
    bare = tmp_path / "bare.html"
    bare.write_text(text.replace("Content-Security-Policy", "none"), encoding="utf-8")

    with chromium_page() as browser:
        events = []
        browser.on("request", lambda request: events.append(request.url))
        browser.on("console", lambda message: events.append(message.text))
        for path in (tmp_path / "report.html", bare):
            browser.goto(path.as_uri())
            assert browser.evaluate("[window.ran, document.querySelectorAll('script, img').length]") == [None, 0]
            assert browser.locator("figure svg").count() == len(plots(tmp_path))
        assert events == [(tmp_path / "report.html").as_uri(), bare.as_uri()]
        assert HOSTILE[:-2] + "\\x1b\\ud800" in browser.locator("#findings pre").inner_text()
        assert browser.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def test_on_a_laptop_and_a_phone_the_answer_is_in_view_and_charts_can_be_read(tmp_path):
    def planned(devices, tensor):
        held = [{"what": "input", "name": "state.params", "source": None, "bytes": 2**33}]
        point = working(
            2**20,
            status="planned",
            devices=devices,
            asked_mesh={"tensor": tensor},
            mesh={"x": devices // tensor, "tensor": tensor},
            environment={"device_kind": "h100"},
            predicted=make_predicted(40 / devices, 0.1 * tensor),
            memory={"per_device_bytes": 2**40 // devices, "limit_bytes": 2**36, "at_peak": held},
        )
        return point | {"traffic": traffic_by_line(point)}

    report(tmp_path, [planned(devices, tensor) for devices in (8, 64) for tensor in (1, 8)])
    assert {"loss-predicted.svg", "loss-throughput.svg", "loss-gpu-hours.svg"} < set(plots(tmp_path))
    assert "limit, 64 GiB" in (tmp_path / "plots/loss-throughput.svg").read_text(encoding="utf-8")
    with chromium_page() as browser:
        for width in (1366, 390):
            browser.set_viewport_size({"width": width, "height": 768})
            browser.goto((tmp_path / "report.html").as_uri())
            browser.evaluate("scrollTo(0, 0)")
            assert in_view(browser.locator("h1 small"), "h100")
            assert in_view(browser.locator("#verdict li").first)
            assert browser.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
            assert min(browser.locator("svg text").evaluate_all(LETTER_HEIGHTS)) >= 10
            for table, figure in ((".points", "725 ms"), (".traffic", "12 B"), (".memory", "8 GiB")):
                row = browser.locator(f"{table} tr", has_text=figure).first
                row.locator("th").evaluate("name => name.scrollIntoView({block: 'center'})")
                assert in_view(row, figure)
                browser.locator(f"{table} .scroll").first.evaluate("box => box.scrollLeft = 9999")
                assert in_view(row.locator("th"))
                browser.locator(f"{table} .scroll").first.evaluate("box => box.scrollLeft = 0")


def test_in_a_browser_lines_show_their_source_code_is_code_and_a_wide_table_shows_that_it_scrolls(tmp_path):
    edit = {"source": "loss.py:21", "old": "a <b>", "new": "ops.at(a)"}
    finding = make_finding(source="loss.py:21", facts=["It gathers."], advice="Use `ops.at`.", edits=[edit])
    point = make_record(findings=[finding], profile=[{"source": "loss.py:21", "kind": "compute", "time_s": 2.5e-3}])
    point |= {"traffic": traffic_by_line(point), "source_lines": {"loss.py:21": f"    y = a <b>  # {'wide ' * 20}"}}
    report(tmp_path, [point])
    with chromium_page(390, 800) as browser:
        browser.goto((tmp_path / "report.html").as_uri())
        sent, time, line, text = browser.locator(".source tr[style] td").all_inner_texts()
        assert (sent, time, line, text[:13]) == ("12 B", "2.5 ms", "21", "    y = a <b>")
        assert all(figure in browser.locator(".profile .note").inner_text() for figure in ("2.5 ms", "a call takes"))
        assert (browser.locator(".card p code").all_inner_texts(), "`" in browser.inner_text("body")) == (
            ["ops.at"],
            False,
        )
        assert browser.locator(".diff ins").inner_text().startswith("+ y = ops.at(a)")
        box = browser.locator(".scroll.source")
        box.scroll_into_view_if_needed()
        area = box.bounding_box()
        edge = {"x": area["x"] + area["width"] - 3, "y": area["y"], "width": 2, "height": 2}
        shadowed = browser.screenshot(clip=edge)
        box.evaluate("box => box.scrollLeft = 9999")
        assert browser.screenshot(clip=edge) != shadowed


def test_bars_share_one_scale_with_an_axis_and_an_outlier_is_cut_off(tmp_path):
    cells = {1: (0.043, 0.02), 2: (0.086, 9.0)}
    report(
        tmp_path,
        [
            make_record(strategy=name, seconds=seconds, noise=0, params={"seq": seq})
            for seq, pair in cells.items()
            for name, seconds in zip(("jit", "a_much_longer_name"), pair, strict=True)
        ],
    )
    with chromium_page() as browser:
        browser.goto((tmp_path / "report.html").as_uri())
        figure = browser.locator("figure[aria-label='Time per call']")
        lengths = [bar.bounding_box()["width"] for bar in figure.locator("path[clip-path][style^='fill: #']").all()]
        assert lengths[2] == pytest.approx(2 * lengths[0], rel=0.02)
        assert lengths[3] < 2 * lengths[2]
        assert {"9 s", "0"} <= set(figure.locator("text").all_text_contents())


def test_every_point_of_a_small_plan_has_its_own_tables(tmp_path):
    report(
        tmp_path,
        [
            make_record(devices=devices, size=size) | {"profile": [{"source": None, "kind": "other", "time_s": 1}]}
            for devices in (2, 4)
            for size in (8, 16)
        ],
    )
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count('<details class="explained"') == 4
