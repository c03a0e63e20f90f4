import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.analysis.phrases import TIMES, GridPhrases
from pipeline.analysis.verdict import sweep_caveats, verdict
from support.records import make_finding, make_record, make_results, time_of

GIB = 2**30
AXIS_WORDS = {"devices": r"on (.*?) devices", "processes": r"in (\d) process", "size": r"at sizes? (\d.*)"}


def sentences(points, **overrides):
    return verdict(make_results(points, **overrides))["loss"]


def said(points, **overrides):
    return " ".join(sentences(points, **overrides))


def cell(times, **overrides):
    return [make_record(strategy=name, seconds=seconds, **{"noise": 0} | overrides) for name, seconds in times.items()]


def curve(times, **overrides):
    return [make_record(devices=devices, seconds=seconds, noise=0, **overrides) for devices, seconds in times.items()]


def test_a_winner_comes_with_its_margin():
    assert sentences(cell({"jit": 1e-3, "pmap": 2e-3})) == [
        "Use jit on 4 devices at size 1,024: it is fastest (1 ms).",
        f"pmap takes 2.00{TIMES} as long as the fastest (95% interval 2.00 to 2.00).",
    ]


def test_a_tie_names_its_members_and_those_behind():
    tie, behind = sentences(cell({"jit": 1, "shard_map": 1.025, "pmap": 3}))
    assert tie == "Use jit or shard_map on 4 devices at size 1,024: they tie for fastest (1 s to 1.02 s)."
    assert behind.startswith(f"pmap takes 3.00{TIMES} as long")


def test_a_loser_is_pointed_to_its_finding():
    points = [*cell({"ops": 1}), *cell({"at_set": 9}, findings=[make_finding(code="transfer_per_call")])]
    advice, loser = sentences(points)
    assert (advice[:7], loser.endswith("; see transfer_per_call.")) == ("Use ops", True)


@pytest.mark.parametrize(
    ("trouble", "headline"),
    [
        ({"status": "failed"}, "1 point failed (jit): ValueError"),
        ({"findings": [make_finding()]}, "jit has the finding full_gather at loss.py:18."),
        ({"findings": [make_finding(code="output_replicated")]}, "jit has the finding output_replicated"),
        ({"findings": [make_finding(expected=True)]}, "At size"),
        ({"status": "wrong", "findings": [make_finding(code="wrong_result")]}, "on 4 devices; see loss.py:18."),
    ],
)
def test_the_headline_is_the_worst_news(trouble, headline):
    assert headline in sentences([*cell({"jit": 1, "single": 1}, devices=1), make_record(**trouble)])[0]


@pytest.mark.parametrize(("gathering", "leads"), [("found_1", True), ("found_2", False)])
def test_of_a_searchs_layouts_only_the_best_has_its_findings_in_the_verdict(gathering, leads):
    layout = {"sentence": "x axis 0 over 4", "split": {"x": ["x:0"]}, "store": {}, "notes": [], "file": None}
    points = [
        make_record(strategy=name, layout=layout, findings=[make_finding(code="full_gather")] * (name == gathering))
        for name in ("found_1", "found_2")
    ]
    assert ("full_gather" in sentences(points)[1]) == leads


def test_many_losers_share_a_sentence():
    assert sentences(cell(dict(zip("abcdef", range(1, 7), strict=True))))[4:] == [
        f"e and f take up to 6.00{TIMES} as long."
    ]


def test_unplaced_inputs_are_blamed_only_where_copies_were_seen_and_cost_time():
    def pmaps(devices, seconds, *codes):
        findings = [make_finding(code=code) for code in codes]
        placed = cell({"jit": 1, "pmap": 2}, devices=devices)
        return [*placed, *cell({"pmap_unplaced": seconds}, devices=devices, findings=findings)]

    assert sentences([*pmaps(1, 2), *pmaps(2, 6, "transfer_per_call"), *pmaps(4, 8, "transfer_per_call")])[2:4] == [
        "Unplaced inputs make pmap slow: pmap_unplaced copies them at every call, "
        f"and takes 3.00 to 4.00{TIMES} as long as pmap on 2 and 4 devices.",
        f"pmap takes 2.00{TIMES} as long as the fastest.",
    ]
    assert "Unplaced" not in said(pmaps(4, 8)) + said(pmaps(4, 2, "transfer_per_call"))


def test_a_strategy_without_a_rival_wins_nothing():
    assert sentences(cell({"jit": 1})) == [
        "jit is correct on 4 devices at size 1,024 (1 s), with no rival to rank it against."
    ]
    assert "it is the only strategy left" in said([*cell({"jit": 1}), make_record(strategy="pmap", status="failed")])
    assert "use" not in said([*cell({"jit": 1}), make_record(strategy="pmap", status="pending")])
    assert "single" not in said([*cell({"single": 9}, devices=1), *cell({"jit": 1, "pmap": 2})])


def test_the_configured_difference_decides():
    points = cell({"jit": 1, "pmap": 1.2})
    assert "Use jit on" in said(points)
    assert "tie" in said(points, config={"min_difference": 0.25})


def test_a_wrong_strategy_is_named_first_and_never_advised():
    points = [
        *curve({1: 8, 2: 4, 4: 2}),
        *curve({1: 1, 2: 0.5}, strategy="cheat"),
        make_record(strategy="cheat", seconds=0.1, status="wrong"),
    ]
    first, advice, *rest = sentences(points)
    assert first == "cheat gives a wrong result on 4 devices."
    assert "leaving wrong strategies aside, use jit on 4 devices" in advice
    assert "cheat" not in " ".join(rest)


def test_points_that_took_no_part_are_accounted_for():
    text = said(make_record(strategy=status, status=status) for status in ("failed", "unchecked", "skipped", "pending"))
    assert "No point was both timed and correct" in text
    for part in ("1 point failed", "could not be checked", "1 point was skipped", "1 point is still pending"):
        assert part in text


def test_a_check_at_a_smaller_size_is_disclosed():
    point = make_record()
    point["check"]["size"] = 16
    assert "For 1 point, the result was checked at a smaller size" in said([point])


def test_the_coarsest_check_is_disclosed():
    points = cell({"jit": 1, "pmap": 2})
    for point, resolution in zip(points, (1e-6, 3e-5), strict=True):
        point["check"] |= {"precision": "float32", "widened_from": ["bfloat16"], "resolution": resolution}
    assert re.search("Checked in float32, upcast from bfloat16: .*3e-05", said(points))


def test_near_ties_that_were_excused_are_disclosed():
    text = said([make_record(excuse={"kind": "near_tie", "source": "f.py:24", "elements": 6})])
    assert ("near ties at f.py:24" in text, "6 elements" in text) == (True, True)


def test_too_few_samples_are_neither_a_win_nor_a_tie():
    text = said([*cell({"jit": 1, "pmap": 9}, blocks=3), *cell({"jit": 5}, blocks=3, devices=1)])
    assert "too few samples to rank jit and pmap" in text
    assert "too few samples to say how many devices" in text
    assert not any(claim in text for claim in ("fastest", " tie", "use "))


def test_a_win_is_qualified_when_a_rival_has_too_few_samples():
    text = said([*cell({"jit": 1, "pmap": 2}), *cell({"slow": 100}, blocks=2)])
    assert "it is fastest of those with enough samples" in text
    assert "too few samples to rank slow" in text


def test_only_a_noisy_machine_is_called_noisy():
    assert "noisy" not in said(cell({"a": 1, "b": 1}, noise=0.03))
    assert "noisy" not in said([*cell({"a": 1, "b": 1}), *cell({"c": 1}, noise=0.5)])
    jittery = make_record(time=time_of([1, 2, 3] * 10, [3] * 10))
    assert "noisy" not in said([jittery])
    text = said(cell({"a": 1, "b": 1}, noise=0.5))
    assert "The machine was noisy: at 2 of 2 points" in text
    assert "the samples could hide a gap of" in text


def test_flag_sets_compete_and_are_said_not_to_be_interleaved():
    text = said([*cell({"jit": 1}, xla_flags="fast"), *cell({"jit": 2}, xla_flags="base")])
    assert "Use jit [fast] on" in text
    assert "Sets of XLA flags ran in separate batches, not interleaved" in text


def test_strategies_that_did_not_take_turns_are_said_not_to_be_interleaved():
    points = cell({"jit": 1, "pmap": 2})
    points[0]["time"]["turn_group"] = "after a resume"
    assert "Some strategies ran in separate batches" in said(points)


def test_process_counts_are_separate_cells():
    text = said([*cell({"jit": 1, "pmap": 2}), *cell({"jit": 4, "pmap": 3}, processes=2)])
    assert "On 4 devices in 1 process, use jit: it is fastest" in text
    assert "On 4 devices in 2 processes, use pmap: it is fastest" in text
    assert "process" not in said([*cell({"jit": 1, "pmap": 2}), *cell({"jit": 1, "pmap": 2}, processes=2)])


def test_equal_outcomes_merge():
    points = [
        p for n in range(1, 11) for d in (2, 4) for p in cell({"a": 1, "b": 2 if n > 3 else 0.5}, size=n, devices=d)
    ]
    text = said(points)
    assert "At sizes 4 to 10, use a: it is fastest" in text
    assert "At sizes 1 to 3, use b: it is fastest" in text


def test_a_range_never_spans_a_cell_with_another_outcome():
    points = [make_record(size=size) for size in range(1, 8)]
    assert GridPhrases(points).where(points[:3] + points[4:6]) == "at sizes 1 to 3, 5 and 6"


@given(
    st.dictionaries(st.tuples(*[st.sampled_from([1, 2])] * 3), st.booleans(), min_size=1).filter(
        lambda d: any(d.values())
    )
)
def test_a_part_of_the_grid_is_named_exactly(chosen):
    points = {cell: make_record(devices=2 * cell[0], processes=cell[1], size=cell[2]) for cell in chosen}
    words = GridPhrases(list(points.values())).where([points[cell] for cell in chosen if chosen[cell]])

    def covers(clause, point):
        named = {axis: re.search(pattern, clause) for axis, pattern in AXIS_WORDS.items()}
        return all(not found or str(point[axis]) in found[1] for axis, found in named.items())

    if "such as" not in words:
        assert {cell: any(covers(c, point) for c in words.split(", and ")) for cell, point in points.items()} == chosen


def test_a_strategy_that_is_never_beaten_is_the_one_choice():
    points = [*cell({"a": 1, "b": 1}), *cell({"a": 1, "b": 2}, size=8)]
    assert sentences(points)[0] == "Use a on 4 devices at every size: it is fastest or tied for fastest."


def test_a_thousand_points_with_random_outcomes_stay_a_few_sentences():
    rng = random.Random(0)
    points = [
        make_record(strategy=strategy, size=size, devices=2**power, seconds=rng.uniform(1, 1.3))
        for strategy in "abcd"
        for size in range(1, 26)
        for power in range(10)
    ]
    found = sentences(points)
    assert len(found) <= 7
    assert len(" ".join(found)) < 1600


def test_scaling_says_how_many_devices_and_where_more_stop_paying():
    text = said(curve({1: 8, 2: 4, 4: 2.5, 8: 2.4}))
    assert f"use jit on 4 devices (2.5 s): a speed-up of 3.20{TIMES}" in text
    assert "efficiency of 80%" in text
    assert "Adding devices stops paying at 4" in text
    assert "Device counts ran in separate batches, not interleaved" in text


def test_smaller_sizes_get_their_own_limit():
    text = said([*curve({1: 8, 2: 4}), *curve({1: 1, 2: 2}, size=8)])
    assert "At size 8, adding devices does not pay beyond 1." in text


def test_weak_scaling_speaks_of_the_size_per_device():
    text = said(
        make_record(scaling="weak", devices=d, size=100 * d, seconds=s, noise=0) for d, s in {1: 1, 8: 2}.items()
    )
    assert "At size 100 per device (weak scaling)" in text
    assert "efficiency of 50%" in text


def test_virtual_devices_get_no_advice_on_their_number():
    points = curve({1: 8, 2: 4, 4: 2}, environment={"virtual_devices": True})
    text = said(points)
    assert "say nothing about scaling" in sweep_caveats(make_results(points))[0]
    assert sweep_caveats(make_results(points[:1])) == sweep_caveats(make_results(curve({1: 8, 2: 4}))) == []
    assert not any(claim in text for claim in ("use ", "speed-up", "pay"))


def test_mixed_hardware_gets_no_advice_on_the_device_count():
    text = said([*curve({1: 8}), *curve({2: 1}, environment={"device_kind": "Other CPU"})])
    assert "different hardware (Other CPU and Test CPU)" in text
    assert "speed-up" not in text


def test_different_collectives_get_bandwidths_and_no_winner():
    def measured(kind, devices, rate):
        bandwidth = {"kind": kind, "message_bytes": 2**20, "algorithm_bytes_per_s": rate, "bus_bytes_per_s": rate}
        return make_record(strategy=kind, devices=devices, seconds=1 / rate, bandwidth=bandwidth)

    assert sentences(
        [measured("all-reduce", 2, 9e9), measured("all-reduce", 4, 2e9), measured("all-gather", 4, 3e9)]
    ) == [
        "all-reduce reaches a bus bandwidth of 9 GB/s on 2 devices (1 MiB messages), "
        "and 2 GB/s on 4 devices (1 MiB messages).",
        "all-gather reaches a bus bandwidth of 3 GB/s on 4 devices (1 MiB messages).",
    ]


def test_a_plan_that_compiled_nothing_says_so():
    assert sentences([make_record(status="failed")], verb="plan")[-1] == "No point was compiled."


POINTS = st.builds(
    make_record,
    strategy=st.sampled_from(["jit", "single", "\x1b[2J\n"]),
    devices=st.sampled_from([1, 2, 4]),
    processes=st.sampled_from([1, 2]),
    size=st.sampled_from([4, 8, 16]),
    scaling=st.sampled_from(["strong", "weak"]),
    xla_flags=st.sampled_from([None, "fast"]),
    params=st.sampled_from([{}, {"seq": 1}, {"seq": 2, "model": {"a": [1]}}]),
    asked_mesh=st.sampled_from([{}, {"model": 2}]),
    status=st.sampled_from(["ok"] * 6 + ["wrong", "unchecked", "failed", "skipped", "pending"]),
    seconds=st.sampled_from([0, 1e-3, 1e-3, 5e-3]),
    blocks=st.sampled_from([1, 6, 10]),
)


@settings(max_examples=60)
@given(st.lists(POINTS, min_size=1, max_size=20, unique_by=lambda point: point["id"]))
@pytest.mark.parametrize("verb", ["run", "plan"])
def test_any_mixture_of_points_gives_whole_printable_sentences(verb, points):
    found = sentences(points, verb=verb)
    assert found
    assert all(text.endswith(".") and text.isprintable() and "None" not in text and "  " not in text for text in found)
