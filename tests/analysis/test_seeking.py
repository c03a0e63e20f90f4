"""`size=max` and `devices=min`, against made-up laws of memory."""

import shlex

import pytest

from pipeline.analysis.seeking import brackets, next_value, stepping_stones
from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.analysis.verdict.choice import COMMAND_LEAD
from support.records import make_leaf, make_predicted, make_record, make_results

GIB = 2**30
LIMIT = 60 * GIB


def planned(size, devices, temporaries, *shapes, **overrides):
    """The first dimension of each shape is sharded."""
    if any(shape[0] % devices for shape in shapes):
        return make_record(size=size, devices=devices, status="skipped", **overrides)
    inputs = [make_leaf(f"x{n}", shape, ("x",), {"x": devices}) for n, shape in enumerate(shapes)]
    need = temporaries + sum(leaf["bytes"] // devices for leaf in inputs)
    memory = {"per_device_bytes": need, "temporary_bytes": temporaries, "limit_bytes": LIMIT}
    return make_record(size=size, devices=devices, status="planned", inputs=inputs, memory=memory, **overrides)


def sought(axis, first, record_at):
    records, value = [], first
    while value is not None:
        records.append(record_at(value) | {"sought": axis})
        (bracket,) = brackets(records)
        value = next_value(bracket, lambda _: True, 8)
    return bracket


def model(n, per_row, weights=2**33):
    return planned(n, 64, per_row * n // 64, (n, 4096), (weights // 4096, 4096))


SIZE_LAWS = {
    "batch": (lambda n: model(n, 3 * GIB), 64),
    "batch for each device": (lambda n: planned(n, 64, 3 * GIB * n, (64 * n, 4096), (2**24, 4096)), 1),
    "peak elsewhere at first": (lambda n: planned(n, 64, max(4 * GIB, GIB * n // 64), (n, 8), (2**25, 4096)), 64),
    "rows": (lambda n: planned(n, 8, 256 + n // 8, (n, 1024)), 8),
    "cube with a border": (lambda n: planned(n, 8, 2**25 + 20 * n**3 // 8, (n, n + 20, n + 20, 6)), 8),
    "pairs": (lambda n: planned(n, 8, 4 * n * n // 8, (n, 3)), 8),
    "sequence": (lambda n: planned(n, 8, 2**20 * n + 64 * n * n, (n, 8), (2**22, 4096)), 8),
    "micro-batches": (lambda n: model(n, GIB) if n % 256 == 0 or n == 64 else model(1, GIB) | {"size": n}, 256),
}


@pytest.mark.parametrize("law", SIZE_LAWS)
def test_four_plans_find_the_largest_size(law):
    record_at, step = SIZE_LAWS[law]
    bracket = sought("size", 64, record_at)
    size = bracket.answer["size"]
    beyond = record_at(max(size + step, int(1.01 * size) // step * step))
    assert len(bracket.planned) <= 4
    assert bracket.answer["memory"]["per_device_bytes"] <= LIMIT < beyond["memory"]["per_device_bytes"], bracket.values


def test_a_size_that_exhausts_the_host_is_not_tried_again_nearby():
    def record_at(size):
        return (
            make_record(size=size, devices=64, status="failed", reason="MemoryError")
            if size > 10**6
            else model(size, 2**20)
        )

    bracket = sought("size", 64, record_at)
    assert (len(bracket.refused) <= 2, bracket.answer["size"] > 10**5) == (True, True), bracket.values


def test_the_search_ends_where_nothing_fits_grows_or_compiles():
    assert sought("size", 64, lambda n: model(n, GIB, weights=2**41)).values == [64]
    assert len(sought("size", 64, lambda n: planned(n, 8, 0, (8, 8))).values) == 4
    assert len(sought("size", 64, lambda n: make_record(size=n, status="failed")).values) == 4
    assert sought("devices", 8, lambda n: planned(8, n, 2 * LIMIT, (2**20, 8))).answer is None


@pytest.mark.parametrize(
    ("rows", "gib", "fewest"),
    [(2**20, 1, 1), (2**20, 100, 2), (2**20, 1500, 32), (3 * 2**20, 1100, 24), (2**20, 9000, 256)],
)
def test_the_fewest_devices_are_among_those_that_shard_evenly(rows, gib, fewest):
    bracket = sought("devices", 8, lambda n: planned(8, n, 4 * GIB, (rows, gib * GIB // 4 // rows)))
    assert (bracket.answer["devices"], bracket.refused, len(bracket.values) <= 5) == (fewest, [], True)
    assert fewest == 1 or bracket.miss["devices"] >= fewest / 2


def test_only_the_answer_is_judged():
    bracket = sought("size", 64, SIZE_LAWS["batch"][0])
    assert {record["id"] for record in bracket.tried} - stepping_stones(bracket.tried) == {bracket.answer["id"]}


def command_for(points, typed, **sweep):
    (sentences,) = verdict(make_results(points, command=f"python -m pipeline plan {typed}", **sweep)).values()
    (command,) = (text.removeprefix(COMMAND_LEAD) for text in sentences if text.startswith(COMMAND_LEAD))
    return shlex.split(command)


def settings(**overrides):
    costs = {("none", 1): (1, 70), ("a,b", 2): (2, 30), ("full", 2): (3, 10)}
    return [
        planned(8, 8, gib * GIB, params={"remat": remat, "tp": tp}, predicted=make_predicted(seconds), **overrides)
        for (remat, tp), (seconds, gib) in costs.items()
    ]


def test_the_command_has_the_fastest_setting_that_fits():
    words = command_for(settings(), "workload=loss out=here +params.tp=1,2 target=h100")
    assert words[4:] == ["workload=loss", "+params.tp=2", "target=h100", 'params.remat="a,b"']
    script = settings(command=["/env/bin/python", "t.py", "--name", "a b;$x"], env={"A": "1 2"})
    assert command_for(script, "-- python t.py") == ["A=1 2", "python", "t.py", "--name", "a b;$x"]


def test_the_limit_is_explained_by_the_share_that_jax_takes():
    target = {"name": "h100", "measured": None, "device_memory_size": 80 * GIB, "memory_fraction": 0.75}
    (text,) = sweep_caveats(make_results(settings(), config={"target": target}))
    assert all(words in text for words in ("60 GiB", "75%", "80 GiB", "target.memory_fraction"))
