from pipeline.analysis.digest import distinct_findings
from support.records import make_finding, make_record


def test_repeats_are_shown_once_with_the_largest_points_numbers():
    points = [
        make_record(strategy=strategy, size=size, findings=[make_finding(message=f"at {size}")] * 2)
        for size in (8, 64, 16)
        for strategy in ("jit", "explicit")
    ]
    (finding,) = distinct_findings(points)
    assert (finding.finding["message"], finding.strategies, len(finding.points)) == ("at 64", ["explicit", "jit"], 6)


def test_workload_line_and_expectation_keep_findings_apart():
    findings = [
        make_finding(),
        make_finding(source="loss.py:30"),
        make_finding(source=None),
        make_finding(expected=True),
    ]
    assert len(distinct_findings(make_record(workload=name, findings=findings) for name in "ab")) == 8


def test_points_that_do_not_fit_for_different_reasons_are_told_apart():
    def point(devices, part, advice):
        finding = make_finding(code="wont_fit", facts=[f"It needs {devices} GiB.", f"It holds {part}."], advice=advice)
        return make_record(devices=devices, findings=[finding])

    points = [point(2, "9 GiB of weights", "Shard it."), point(4, "900 MiB of weights", "Shard it.")]
    points += [point(8, "1 GiB at m.py:3", "Recompute it."), point(16, "1 GiB at m.py:7", "Recompute it.")]
    assert sorted([p["devices"] for p in each.points] for each in distinct_findings(points)) == [[2, 4], [8], [16]]


def test_unexpected_and_serious_findings_come_first():
    codes = ["from_the_future", "no_memory_saving", "full_gather", "wrong_result"]
    findings = [make_finding(code="wont_fit", expected=True), *(make_finding(code=code) for code in codes)]
    assert [f.finding["code"] for f in distinct_findings([make_record(findings=findings)])] == [
        *reversed(codes),
        "wont_fit",
    ]
