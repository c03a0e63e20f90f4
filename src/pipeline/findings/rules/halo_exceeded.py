"""A stencil sends far more than its halo."""

from collections.abc import Iterator

from pipeline.findings import costs, traffic
from pipeline.findings.diagnosis import Diagnosis, advised, subject
from pipeline.results.records import Collective, Record
from pipeline.wording import first_few, format_bytes

_MOST_NEEDED = 0.4
_ADVICE = (
    "A pad or a slice changes the length of a sharded dimension, so XLA moves the boundaries of all its shards. "
    "Write the stencil for a padded array, and call `pipeline.ops.stencil(fn, x, width=..., sharding=...)`, which "
    "pads each shard with its neighbours' edges."
)


def collectives(record: Record) -> list[Collective]:
    moves = [each for each in traffic.with_excess(record, "halo") if (each["needed"] or 0) <= _MOST_NEEDED]
    return moves if traffic.matters(moves, record) else []


def detect(record: Record) -> Iterator[Diagnosis]:
    if not (moves := collectives(record)):
        return
    lines = traffic.by_line(moves)
    source, *others = sorted(lines, key=lambda line: -sum(map(costs.sent, lines[line])))
    sent, cost = sum(map(costs.sent, moves)), costs.of_traffic(moves, record)
    more = f", with {first_few(others, 3)}," if others else ""
    what = (
        f"{subject(record, source)}{more} sends {format_bytes(sent)} for a stencil whose halo is at most "
        f"{format_bytes(sent - (cost['sent_bytes'] or 0))}."
    )
    yield advised("halo_exceeded", source, what, {}, _ADVICE, record, cost)
