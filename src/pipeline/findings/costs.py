"""What a finding costs a device, beyond the floor: in bytes sent, in memory or in arithmetic."""

from collections.abc import Iterable

from pipeline.findings.inputs import compiled_bytes
from pipeline.results.origins import parts_of
from pipeline.results.records import Collective, Cost, Record, executions_of
from pipeline.wording import format_bytes, format_seconds

_NOTHING = Cost(sent_bytes=None, memory_bytes=None, flops=None, time_s=None, share=0.0)


def sent(collective: Collective) -> int:
    """In one call. A loop of unknown length, which no run has counted, counts once."""
    count = executions_of(collective)
    return (collective["sent_bytes"] or 0) * (collective["per_iteration"] or 1 if count is None else count)


def of_traffic(collectives: Iterable[Collective], record: Record) -> Cost:
    spare = {id(each): 1 - (each["needed"] or 0) for each in collectives}
    every = record["collectives"] or []
    amount = round(sum(sent(each) * spare.get(id(each), 0) for each in every))
    cost = _NOTHING | {"sent_bytes": amount, "share": amount / max(1, sum(map(sent, every)))}
    if not (predicted := record["predicted"]) or not predicted["communication_s"]:
        return cost
    # A line's predicted time is shared out by bytes, and is as far hidden behind kernels as all communication is.
    totals: dict[tuple[str | None, str], tuple[float, float]] = {}
    for each in every:
        for part in parts_of(each):
            size = sent(each) * (part["sent_bytes"] or 0) / (each["sent_bytes"] or 1)
            ours, whole = totals.get(key := (part["source"], each["kind"]), (0, 0))
            totals[key] = ours + size * spare.get(id(each), 0), whole + size
    shares = {key: ours / whole for key, (ours, whole) in totals.items() if whole}
    seconds = sum(line["time_s"] * shares.get((line["source"], line["kind"]), 0) for line in predicted["lines"])
    seconds *= predicted["exposed_s"] / predicted["communication_s"]
    return cost | {"time_s": seconds, "share": seconds / predicted["time_s"]}


def of_memory(count: int, record: Record) -> Cost:
    return _NOTHING | {"memory_bytes": count, "share": min(1.0, count / max(1, compiled_bytes(record)))}


def of_work(flops: float, total: float) -> Cost:
    return _NOTHING | {"flops": flops, "share": flops / total}


def of_copies(count: int, record: Record) -> Cost:
    """To the devices, at every call."""
    return _NOTHING | {"sent_bytes": count, "share": count / (count + sum(map(sent, record["collectives"] or [])))}


def in_words(cost: Cost) -> str:
    share = f"{cost['share']:.0%}" if cost["share"] >= 0.01 else "under 1%"
    if cost["memory_bytes"] is not None:
        return f"It costs each device {format_bytes(cost['memory_bytes'])}, {share} of the memory that it needs."
    if cost["sent_bytes"] is None:
        return f"It costs each device {share} of its arithmetic."
    amount = f"It costs each device {format_bytes(cost['sent_bytes'])} sent"
    if cost["time_s"] is None:
        return f"{amount}, {share} of its traffic."
    return f"{amount}, and about {format_seconds(cost['time_s'])}: {share} of the predicted time."
