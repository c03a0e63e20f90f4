"""Sentences for a workload whose strategies are different collectives."""

from collections.abc import Sequence

from pipeline.analysis.phrases import on_devices
from pipeline.analysis.selection import eligible, grouped, settings
from pipeline.results.axes import Axes, Role
from pipeline.results.records import Bandwidth, Record
from pipeline.wording import format_bytes, format_rate

WithBandwidth = tuple[Record, Bandwidth]


def bandwidth_sentences(points: Sequence[Record]) -> list[str]:
    measured = [(point, point["bandwidth"]) for point in eligible(points) if point["bandwidth"]]
    return [_best(kind, group) for kind, group in grouped(measured, lambda pair: pair[1]["kind"]).items()]


def _best(kind: str, group: list[WithBandwidth]) -> str:
    peak = max(group, key=lambda pair: pair[1]["bus_bytes_per_s"])
    # The peak is usually inside one node, and would hide the network between nodes.
    widest = max(group, key=lambda pair: (pair[0]["devices"], pair[1]["bus_bytes_per_s"]))
    also = "" if widest is peak else f", and {_rate(widest)}"
    return f"{kind} reaches a bus bandwidth of {_rate(peak)}{also}."


def _rate(measured: WithBandwidth) -> str:
    point, bandwidth = measured
    _, *conditions = settings(Axes.of(point).flat(Role.CONTENDER))
    message = ", ".join([f"{format_bytes(bandwidth['message_bytes'])} messages", *conditions])
    return f"{format_rate(bandwidth['bus_bytes_per_s'])} on {on_devices(point)} ({message})"
