import pytest

from pipeline.analysis.predictions import GpuHours, last_that_pays, scaling_curves, standing
from pipeline.analysis.verdict import sweep_caveats, verdict
from support.records import make_collective, make_record, make_results

GIB = 2**30


def sentences(points):
    (texts,) = verdict(make_results(points)).values()
    return texts


def said(points):
    return " ".join(sentences(points))


def planned(needs, limit=60 * GIB, **overrides):
    overrides = {"status": "planned", "platform": "gpu" if limit else "cpu"} | overrides
    return [
        make_record(devices=devices, memory={"per_device_bytes": need * GIB, "limit_bytes": limit}, **overrides)
        for devices, need in needs.items()
    ]


def predicted(strategy, seconds, *, devices=8, need=10, network=0.0, missing=None, tokens=None, **overrides):
    """`network` is the share of the time that is spent waiting for it."""
    compute_s, exposed_s = seconds * (1 - network), seconds * network
    overrides["predicted"] = {
        "time_s": seconds,
        "compute_s": compute_s,
        "communication_s": exposed_s,
        "exposed_s": exposed_s,
        "flops": 1e12,
        "utilization": 0.5,
        "limits_s": {"arithmetic": compute_s, "memory": 0, "launches": 0, "node": 0, "network": exposed_s},
        "lines": [
            {"source": "model.py:10", "kind": "matmul", "time_s": compute_s},
            {"source": "model.py:20", "kind": "all-gather", "time_s": exposed_s},
        ],
        "lower_bound": missing is not None,
        "unmodelled": [{"what": missing, "source": "model.py:30"}] if missing else [],
    }
    overrides["throughput"] = tokens and {"unit": "tokens", "per_call": tokens, "per_s": tokens / seconds}
    return planned({devices: need}, strategy=strategy, **overrides)[0]


def names(records):
    return [record["strategy"] for record in records]


def test_a_plan_gives_the_fewest_devices_that_fit_or_the_nearest_miss():
    fsdp, dp, no_time, *_ = sentences(
        [*planned({8: 110, 64: 105}, strategy="dp"), *planned({8: 100, 16: 50, 64: 20}, strategy="fsdp")]
    )
    assert fsdp == "fsdp fits on 16 devices (50 GiB of 60 GiB per device) but not on 8, with no count between planned."
    assert dp.startswith("dp does not fit on any device count planned (at best 105 GiB per device, on 64")
    assert "no rates" in no_time


def test_one_device_count_is_not_called_the_fewest():
    assert "fits on 64 devices" in sentences(planned({64: 20}))[0]


def test_a_plan_merges_sizes_that_need_the_same_count():
    text, _ = sentences(p for size in range(1, 21) for p in planned({2: 10 * size, 4: 5 * size}, size=size))
    assert "on 2 devices at sizes 1 to 6 (up to 60 GiB of 60 GiB per device, with little to spare)" in text
    assert (
        "on 4 devices at sizes 7 to 12 (up to 60 GiB of 60 GiB per device, with little to spare) but not on 2" in text
    )
    assert "does not fit on any device count planned at sizes 13 to 20 (at best 65 GiB" in text


def test_a_cpu_plan_claims_no_fit_and_warns_about_gpus():
    unknown = make_record(strategy="host", status="planned", memory={"per_device_bytes": None})
    text = said([*planned({2: 4, 4: 2}, limit=None), unknown])
    assert "on 4 devices, a device needs 2 GiB with jit" in text
    assert "no memory figure for host" in text
    assert "GPUs can differ" in text
    assert "fits on" not in text


def test_only_what_fits_is_ranked_and_times_within_the_error_tie():
    rivals = [predicted("big", 0.5, need=70), predicted("c", 1.2), predicted("b", 1.08), predicted("a", 1)]
    ranked = standing(rivals)
    assert (names(ranked.best), names(ranked.behind), ranked.open) == (["a", "b"], ["c"], [])
    assert "use a (1 s) or b (1.08 s): their predictions tie" in said(rivals)


def test_work_is_ranked_by_throughput_across_sizes():
    rivals = [predicted("small", 1, size=8, tokens=100), predicted("large", 1.5, size=16, tokens=200)]
    assert names(standing(rivals).best) == ["large"]
    assert "use large at size 16 (1.5 s, for 133 tokens/s)" in said(rivals)


def test_a_lower_bound_can_lose_but_never_win():
    rivals = [predicted("exact", 1), predicted("maybe", 0.2, missing="pallas"), predicted("slow", 3, missing="pallas")]
    ranked = standing(rivals)
    assert (names(ranked.best), names(ranked.open), names(ranked.behind)) == (["exact"], ["maybe"], ["slow"])
    for some in (rivals, rivals[1:]):
        assert ", use " not in said(some)
        assert "pallas (model.py:30)" in said(some)


@pytest.mark.parametrize(
    ("network", "limit", "line"), [(0.1, "arithmetic (90%", "model.py:10"), (0.7, "between nodes (70%", "model.py:20")]
)
def test_the_winner_comes_with_what_bounds_it(network, limit, line):
    (text,) = (text for text in sentences([predicted("a", 1, network=network)]) if "bound by" in text)
    assert limit in text
    assert line in text


@pytest.mark.parametrize(
    ("times", "last"),
    [({8: 8, 16: 4, 32: 2.1}, 32), ({8: 8, 16: 4, 32: 3.6}, 16), ({8: 8, 16: 9}, 8), ({8: 8, 16: 8, 64: 2}, 64)],
)
def test_more_gpus_pay_while_each_doubling_gains_a_fifth(times, last):
    points = [predicted("a", seconds, devices=devices) for devices, seconds in times.items()]
    (curve,) = scaling_curves([*points, predicted("big", 0.1, devices=4, need=70)])
    assert [point["devices"] for point in curve] == list(times)
    assert last_that_pays(curve)["devices"] == last
    assert ("pay up to" in said(points)) == (last == max(times))


def test_weak_scaling_pays_at_a_steady_time():
    points = [predicted("a", 1, devices=devices, size=4 * devices, scaling="weak") for devices in (8, 64)]
    (curve,) = scaling_curves(points)
    assert last_that_pays(curve)["devices"] == 64


def test_gpu_hours_are_for_a_round_amount_of_work():
    points = [predicted("a", 3.6, tokens=10**5), predicted("a", 0.9, devices=64, tokens=10**5)]
    hours = GpuHours.of(points)
    assert (hours.amount, [hours.hours(point) for point in points]) == ("1G tokens", pytest.approx([80, 160]))
    assert "80 on 8 GPUs and 160 on 64 GPUs" in said(points)


def test_different_collectives_are_not_rivals():
    kinds = ("all-gather", "all-reduce")
    assert ", use " not in said(predicted(k, 1, collectives=[make_collective(kind=k, alone=True)]) for k in kinds)


def test_measured_links_are_named_with_what_they_leave_out():
    measured = {"folder": "/net", "device_kind": "Some CPU", "curves": [{"nodes": 1}]}
    (text,) = sweep_caveats(make_results([predicted("a", 1, nodes=2)], config={"target": {"measured": measured}}))
    assert all(words in text for words in ("Some CPU", "/net", "network_bandwidth"))
