from pipeline.analysis.senders import traffic_by_line
from pipeline.cli.summary import show_details, show_findings
from pipeline.cli.table import show_table
from pipeline.report.table import results_csv
from support.records import make_collective, make_finding, make_predicted, make_record, make_results, working


def table(capsys, points):
    show_table(make_results(points))
    titles, *lines = capsys.readouterr().out.strip().splitlines()
    return titles.split(), lines


def test_the_table_shows_the_axes_that_vary_and_the_throughput(capsys):
    points = [
        working(seq, params={"seq": seq, "remat": True}, asked_mesh={"m": m}, mesh={"d": 4 // m, "m": m}, noise=0)
        for seq in (10, 20)
        for m in (1, 2)
    ]
    titles, lines = table(capsys, points)
    assert {"params.seq", "mesh", "tokens/s", "rank"} <= set(titles)
    assert {"10", "d=2,m=2", "10,000", "2.00\N{MULTIPLICATION SIGN}"} <= set(lines[1].split())
    assert ("params.remat" in titles, "params.remat=true" in lines[-1]) == (False, True)


def test_a_sweep_without_further_axes_gets_no_further_columns(capsys):
    titles, _ = table(capsys, [make_record(devices=count) for count in (1, 2)])
    assert titles == ["workload", "strategy", "size", "devices", "status", "median", "95%", "memory", "sent"]


def test_predictions_are_marked_and_so_are_bounds(capsys):
    points = [
        working(700, strategy=name, status="planned", predicted=make_predicted(unmodelled=missing))
        for name, missing in {"whole": [], "partial": ["sort"]}.items()
    ]
    titles, (whole, partial, *_) = table(capsys, points)
    assert "median" not in titles
    assert titles[titles.index("tokens/s") - 1] == "predicted"
    assert all(part in whole for part in ("  700 ms", "600 ms", "100 ms", "50%", "  1,000"))
    assert ("≥ 700 ms" in partial, "≤ 1,000" in partial, "50%" in partial) == (True, True, False)


def test_the_best_point_and_the_nearest_miss_are_explained_from_the_largest_row_down(capsys):
    def point(devices, need):
        collectives = [make_collective(source=f"m.py:{line}", sent_bytes=line * need) for line in range(1, 9)]
        held = [{"what": "input", "name": f"weights_{devices}", "source": None, "bytes": need}]
        memory = {"per_device_bytes": need, "limit_bytes": 100, "at_peak": held}
        record = make_record(devices=devices, status="planned", collectives=collectives, memory=memory)
        return record | {"traffic": traffic_by_line(record)}

    show_details(make_results([point(2, 400), point(4, 200), point(8, 100), point(16, 50)]))
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("    ")]
    assert [name for name in names if name.startswith("weights")] == ["weights_16", "weights_4"]
    assert names[1:4] == ["m.py:8", "m.py:7", "m.py:6"]


def test_mesh_axes_of_length_one_are_shown_only_where_they_were_set(capsys):
    point = make_record(mesh={"data": 1, "fsdp": 4, "stage": 1, "tensor": 1}, asked_mesh={"tensor": 1})
    _, (row, *_) = table(capsys, [point])
    assert "fsdp=4,tensor=1" in row.split()
    assert "data=1,fsdp=4,stage=1,tensor=1" in results_csv(make_results([point]))


def test_a_line_has_its_scope_and_a_long_path_keeps_its_end(capsys):
    collective = make_collective(source=f"{'package/' * 20}moe.py:5793", scope="block_0/gate")
    record = make_record(collectives=[collective])
    show_details(make_results([record | {"traffic": traffic_by_line(record)}]))
    first, *_, last = next(row for row in capsys.readouterr().out.splitlines() if "moe.py" in row).split()
    assert (first.endswith("/moe.py:5793"), len(first) <= 40, last) == (True, True, "block_0/gate")


def test_a_finding_has_its_source_line_its_evidence_and_its_fix_as_a_diff(capsys):
    edit = {"source": "loss.py:18", "old": "x.at", "new": "ops.at(x)"}
    finding = make_finding(facts=["It gathers.", "It costs."], advice="Use ops.", edits=[edit])
    show_findings(make_results([make_record(findings=[finding], source_lines={"loss.py:18": finding["source_text"]})]))
    assert capsys.readouterr().out.strip().splitlines() == [
        "full_gather: It gathers.",
        "  --> loss.py:18",
        "18 | return x.at[start:stop].set(values)",
        "   = It costs.",
        "help: Use ops.",
        "   - return x.at[start:stop].set(values)",
        "   + return ops.at(x)[start:stop].set(values)",
    ]
