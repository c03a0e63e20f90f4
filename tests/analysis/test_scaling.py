import pytest

from pipeline.analysis.scaling import payoff, scaling_series
from support.records import make_record


def strong(times, **overrides):
    return [make_record(devices=devices, seconds=seconds, **overrides) for devices, seconds in times.items()]


def test_speedup_is_against_the_best_correct_point_on_one_device():
    points = [
        *strong({1: 12, 4: 2.5}),
        make_record(strategy="single", devices=1, seconds=8),
        make_record(strategy="cheat", devices=1, seconds=1, status="wrong"),
    ]
    (series,) = scaling_series(points)
    step = series.steps[-1]
    assert series.base["strategy"] == "single"
    assert step.speedup.low < 3.2 < step.speedup.high
    assert step.efficiency.low < 0.8 < step.efficiency.high


def test_without_one_device_the_smallest_count_is_the_base():
    (series,) = scaling_series(strong({8: 4, 32: 2}, noise=0))
    assert series.base["devices"] == 8
    assert (series.steps[-1].speedup.value, series.steps[-1].efficiency.value) == pytest.approx((2, 0.5))


def test_a_weak_series_has_one_size_per_device():
    points = [
        make_record(scaling="weak", devices=devices, size=size * devices, seconds=seconds, noise=0)
        for size in (100, 400)
        for devices, seconds in {1: 1, 4: 1.25}.items()
    ]
    small, large = scaling_series(points)
    assert (small.mode, small.size, large.size) == ("weak", 100, 400)
    assert (small.steps[-1].speedup.value, small.steps[-1].efficiency.value) == pytest.approx((3.2, 0.8))


def test_strong_and_weak_series_share_their_point_on_one_device():
    points = [*strong({1: 1, 2: 0.5}), make_record(scaling="weak", devices=2, size=2048)]
    assert [(series.mode, series.base["devices"]) for series in scaling_series(points)] == [("strong", 1), ("weak", 1)]


def test_one_device_count_is_no_series():
    assert scaling_series([make_record(processes=1), make_record(processes=2), make_record(size=8, devices=1)]) == []


@pytest.mark.parametrize(
    ("times", "last", "beyond"),
    [
        ({1: 8, 2: 4, 4: 2, 8: 1}, 8, None),
        ({1: 8, 2: 4, 4: 2, 8: 1.8, 16: 3}, 4, 8),
        ({1: 1, 2: 2, 4: 3}, 1, 2),
        ({1: 8, 2: 9, 4: 3}, 4, None),
        ({1: 8, 1024: 4}, 1, 1024),
    ],
)
def test_where_adding_devices_stops_paying(times, last, beyond):
    paid = payoff(*scaling_series(strong(times)), 0.05)
    assert paid.certain
    assert (paid.last.record["devices"], paid.beyond and paid.beyond.record["devices"]) == (last, beyond)


@pytest.mark.parametrize("shape", [{"noise": 1.5}, {"blocks": 3}])
def test_poor_samples_leave_the_payoff_open(shape):
    paid = payoff(*scaling_series(strong({1: 1.2, 2: 1}, **shape)), 0.05)
    assert (paid.last.record["devices"], paid.certain) == (1, False)
