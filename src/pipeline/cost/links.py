"""The time of one collective, from its size, its group and the links that it crosses."""

import bisect
import collections
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from pipeline.cost.rates import Rates
from pipeline.targets.description import Curve

_RINGS = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1}  # how often the data goes round
_FEWEST_FOR_SWITCH = 5  # on fewer GPUs a ring sends little more than the switch would, and measures no slower
_TINY_BYTES = 2**16


class Group(NamedTuple):
    devices: int
    nodes: int = 1  # over which they are spread evenly

    @classmethod
    def of(cls, members: Iterable[int], gpus_per_node: int) -> Self:
        """For devices that are numbered one node after another."""
        by_node = collections.Counter(device // gpus_per_node for device in members)
        return cls(by_node.total(), len(by_node))

    @property
    def per_node(self) -> float:
        return self.devices / self.nodes


def collective_seconds(rates: Rates, kind: str, message_bytes: float, group: Group) -> float:
    """`message_bytes` is as in hlo/traffic.py: for a gather and a reduce-scatter, the full array."""
    kind = kind.removeprefix("ragged-")
    if group.devices == 1:
        return rates.kernel_launch_s + 2 * message_bytes / rates.memory_bandwidth
    modelled = _modelled(rates, kind, message_bytes, group)
    if curve := _nearest_curve(rates.curves, kind, group):
        return modelled * _measured_over_modelled(rates, curve, message_bytes)
    if group.nodes > 1 and group.per_node > 1 and rates.curves:
        # The network was not measured, but crossing it cannot make up for slow links within a node.
        return max(modelled, collective_seconds(rates, kind, message_bytes, Group(math.ceil(group.per_node))))
    return modelled


def _modelled(rates: Rates, kind: str, message: float, group: Group) -> float:
    within, between = _sent(rates, kind, message, group)
    transfer = max(within / rates.node_bandwidth, between / rates.network_bandwidth)
    if kind in _RINGS and within and between:
        transfer /= rates.both_links_share
    if kind in _RINGS or kind == "all-to-all":
        transfer += 2 * message / group.devices / rates.memory_bandwidth  # a GPU's own shard
    steps, crossings = _steps(kind, group)
    latency = rates.collective_launch_s + steps * rates.node_latency_s
    # A message goes in chunks, one behind another. With the best size of chunk, filling that pipeline costs the
    # geometric mean of latency and transfer, which is most of the time of a few megabytes.
    return latency + crossings * rates.network_latency_s + transfer + math.sqrt(latency * transfer)


def _sent(rates: Rates, kind: str, message: float, group: Group) -> tuple[float, float]:
    """Bytes that the busiest GPU sends within its node, and to other nodes."""
    devices, nodes, per_node = group.devices, group.nodes, group.per_node
    if kind == "all-reduce":  # within each node, and each GPU's part of that across the nodes
        speedup = rates.switch_speedup if per_node >= _FEWEST_FOR_SWITCH else 1
        return 2 * message * (1 - 1 / per_node) / speedup, 2 * message * (1 - 1 / nodes) / per_node
    if kind in _RINGS:  # several rings, each leaving a node by another GPU's link
        around = message * (1 - 1 / devices)
        return around if per_node > 1 else 0, around / per_node if nodes > 1 else 0
    if kind == "all-to-all":
        return message * (per_node - 1) / devices, message * (1 - 1 / nodes)
    return (message, 0) if nodes == 1 else (0, message)


def _steps(kind: str, group: Group) -> tuple[float, float]:
    """Steps that wait for one another, within nodes and between them."""
    if kind == "all-reduce":  # a tree joins the nodes
        return 2 * (group.per_node - 1), 2 * math.ceil(math.log2(group.nodes))
    if kind in _RINGS:
        return group.devices - group.nodes, group.nodes if group.nodes > 1 else 0
    return group.per_node / 2 if kind == "all-to-all" else 1, group.nodes > 1


def _nearest_curve(curves: list[Curve], kind: str, group: Group) -> Curve | None:
    """Of those over the same kinds of link: the same collective if it was measured, on the likest group."""

    def distance(curve: Curve) -> tuple[bool, float, float]:
        per_node = curve["devices"] / curve["nodes"]
        return curve["kind"] != kind, abs(math.log(per_node / group.per_node)), abs(curve["nodes"] - group.nodes)

    return min((curve for curve in curves if (curve["nodes"] > 1) == (group.nodes > 1)), key=distance, default=None)


def _dispatch_seconds(rates: Rates, curve: Curve) -> float:
    """A measured call includes the host's dispatch, which a collective inside a program does not pay.

    It is what a tiny message takes beyond the model within a node, where latency differs little from site to site.
    """
    tiny = [each for each in rates.curves if each["nodes"] == 1 and each["message_bytes"][0] <= _TINY_BYTES]
    per_node = curve["devices"] / curve["nodes"]

    def beyond_s(each: Curve) -> float:
        return each["time_s"][0] - _modelled(rates, each["kind"], each["message_bytes"][0], Group(each["devices"]))

    likest = min(tiny, key=lambda each: (abs(each["devices"] - per_node), beyond_s(each)), default=None)
    return max(0.0, beyond_s(likest)) if likest else 0.0


def _measured_over_modelled(rates: Rates, curve: Curve, message: float) -> float:
    """The model carries a measurement to other groups and beyond the sizes measured."""
    sizes, group = curve["message_bytes"], Group(curve["devices"], curve["nodes"])
    dispatch_s, least_s = _dispatch_seconds(rates, curve), _modelled(rates, curve["kind"], 0, group)
    times = [max(seconds - dispatch_s, min(seconds, least_s)) for seconds in curve["time_s"]]
    above = bisect.bisect_left(sizes, message)
    if above in (0, len(sizes)):
        end = min(above, len(sizes) - 1)
        return times[end] / _modelled(rates, curve["kind"], sizes[end], group)
    low, high = times[above - 1 : above + 1]
    share = (message - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
    return (low + share * (high - low)) / _modelled(rates, curve["kind"], message, group)
