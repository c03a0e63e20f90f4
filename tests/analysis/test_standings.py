"""The verdict and the tables rest on one ranking, which a reader can check against the figures beside it."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.analysis.scaling import scaling_series
from pipeline.analysis.standings import standings
from pipeline.analysis.verdict import verdict
from support.records import make_predicted, make_record, make_results, time_of, working


def said(points):
    return verdict(make_results(points))["loss"]


def outcomes(points):
    found = standings(points, 0.05)
    return [found[point["id"]].outcome if point["id"] in found else None for point in points]


def rough_time(rng, seconds):
    """Blocks of any length, and calls that stall."""
    size, rounds = rng.randint(1, 7), rng.randint(6, 30)
    stalls = (rng.choice([1, 1, 1, rng.uniform(2, 9)]) for _ in range(size * rounds))
    return time_of([seconds * stall * rng.lognormvariate(0, 0.1) for stall in stalls], [size] * rounds)


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.booleans())
def test_verdict_and_standings_agree_with_the_medians(seed, by_work):
    rng = random.Random(seed)
    points, costs = [], {}
    for name in ("aa", "bb", "cc", "dd")[: rng.randint(2, 4)]:
        work = rng.choice([1, 2, 8]) if by_work else 1
        fields = {"strategy": name, "time": rough_time(rng, work * rng.choice([1, 1, 1.1, 1.5, 4]))}
        points.append(working(work, size=work, **fields) if by_work else make_record(**fields))
        costs[name] = fields["time"]["median_s"] / work
    found = {point["strategy"]: standings(points, 0.05)[point["id"]] for point in points}
    lowest = min(costs, key=costs.get)

    advice, *others = said(points)
    advised = re.findall(r"\b([a-d])\1\b", advice.partition(":")[0])
    assert advised[0] * 2 == lowest
    assert {letter * 2 for letter in advised} == {name for name in found if found[name].best}
    assert (" tie " in advice) == (found[lowest].outcome == "tied")
    for name, standing in found.items():
        if not standing.best:
            assert standing.ratio.value == pytest.approx(costs[name] / costs[lowest])
            assert 1.025 < standing.ratio.low <= standing.ratio.value <= standing.ratio.high
    for name, shown in re.findall(r"\b(aa|bb|cc|dd)\b.*? takes ([\d.]+). as long", "\n".join(others)):
        assert float(shown) == pytest.approx(costs[name] / costs[lowest], rel=0.005)


def test_a_strategy_that_is_wrong_elsewhere_is_not_marked_as_the_winner():
    points = [make_record(strategy=name, seconds=seconds) for name, seconds in {"cheat": 1, "a": 2, "b": 4}.items()]
    points.append(make_record(strategy="cheat", params={"seq": 2}, status="wrong"))
    assert outcomes(points) == ["wrong elsewhere", "fastest", "behind", None]
    assert said(points)[0].startswith("With params.seq=2: cheat gives a wrong result")


def test_work_competes_across_meshes_sizes_and_parameters_but_not_device_counts():
    def point(model, size, seq, seconds, devices=8):
        axes = {"asked_mesh": {"model": model}, "size": size, "params": {"seq": seq}, "devices": devices}
        return working(size * seq, seconds=seconds, noise=0, **axes)

    points = [point(1, 8, 10, 1), point(2, 32, 10, 2), point(1, 8, 20, 4), point(2, 8, 20, 2), point(1, 8, 10, 0.1, 4)]
    assert outcomes(points) == ["behind", "fastest", "behind", "behind", None]
    best, _, other = said(points)[:3]
    assert "use jit [mesh.model=2] at size 32 with params.seq=10 (160 tokens/s)" in best
    assert other == "If you need params.seq=20, use jit [mesh.model=2] (80 tokens/s)."


def test_other_units_of_work_do_not_compete():
    assert outcomes([working(1, "tokens"), working(9, "images", size=8)]) == [None, None]


def test_without_work_other_parameters_are_other_problems():
    points = [make_record(params={"seq": seq}, devices=seq, seconds=seq) for seq in (1, 2)]
    points += [make_record(params={"seq": 3}, devices=2, env={"ALGO": name}, seconds=len(name)) for name in ("A", "BB")]
    assert outcomes(points) == [None, None, "fastest", "behind"]
    assert scaling_series(points) == []
    assert "With params.seq=3: Use jit [env.ALGO=A] on 2 devices" in said(points)[2]


def test_a_plan_ranks_what_fits_and_leaves_a_lower_bound_open():
    def planned(name, seconds, missing=(), **fields):
        return make_record(strategy=name, status="planned", predicted=make_predicted(seconds, 0, missing), **fields)

    big = planned("big", 0.1, memory={"limit_bytes": 1})
    points = [planned("a", 1), planned("b", 1.05), planned("c", 2), planned("d", 0.5, ["sort"]), big]
    assert outcomes(points) == ["tied", "tied", "behind", "may win", None]
    assert standings(points, 0.05)[points[2]["id"]].ratio.value == pytest.approx(2)


def test_a_search_gives_its_notes_and_its_best_layout():
    layout = {"sentence": "rows over 4", "split": {}, "store": {}, "notes": ["It stopped early."], "file": None}
    best, note, *_ = said([make_record(strategy="found_1", status="planned", layout=layout)])
    assert (note, "found_1" in best, "rows over 4" in best) == ("It stopped early.", True, True)
