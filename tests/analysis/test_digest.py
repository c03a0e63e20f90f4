from pipeline.analysis.digest import distinct_findings
from support.records import make_finding, make_record


def test_repeats_are_shown_once_with_the_largest_points_numbers():
    points = [
        make_record(strategy=strategy, size=size, findings=[make_finding(message=f"at {size}")] * 2)
        for size in (8, 64, 16)
        for strategy in ("jit", "explicit")
    ]
    (finding,) = distinct_findings(points)
    assert (finding.message, finding.strategies, finding.points) == ("at 64", ["explicit", "jit"], 6)


def test_workload_line_and_expectation_keep_findings_apart():
    findings = [
        make_finding(),
        make_finding(source="loss.py:30"),
        make_finding(source=None),
        make_finding(expected=True),
    ]
    assert len(distinct_findings(make_record(workload=name, findings=findings) for name in "ab")) == 8


def test_unexpected_and_serious_findings_come_first():
    codes = ["from_the_future", "no_memory_saving", "full_gather", "wrong_result"]
    findings = [make_finding(code="wont_fit", expected=True), *(make_finding(code=code) for code in codes)]
    assert [f.code for f in distinct_findings([make_record(findings=findings)])] == [*reversed(codes), "wont_fit"]
