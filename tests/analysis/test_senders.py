from pipeline.analysis.senders import heaviest_senders
from support.records import make_collective, make_finding, make_record


def point(size, *collectives, findings=()):
    record = make_record(size=size, collectives=list(collectives), findings=list(findings))
    record["memory"]["per_device_bytes"] = 10_000
    return record


def test_a_line_is_told_once_with_its_largest_total():
    small = point(8, make_collective(source="a.py:1", sent_bytes=200))
    large = point(64, *[make_collective(source="a.py:1", sent_bytes=200, executions=3)] * 2)
    (sender,) = heaviest_senders([large, small])
    assert (sender.source, sender.sent_bytes, sender.point["size"]) == ("a.py:1", 1200, 64)


def test_trifles_and_lines_with_a_finding_are_left_out():
    collectives = [
        make_collective(source=f"a.py:{line}", sent_bytes=sent) for line, sent in [(1, 12), (2, 900), (3, 500)]
    ]
    senders = heaviest_senders([point(8, *collectives, findings=[make_finding(source="a.py:2")])])
    assert [sender.source for sender in senders] == ["a.py:3"]
