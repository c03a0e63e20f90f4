"""Traces of JAX's profiler, in the JSON that Perfetto opens: taking one, reading it, and joining those of ranks."""

import collections
import gzip
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

TraceEvent = dict[str, Any]

_MOST_EVENTS = 1_000_000  # the profiler drops the rest from its JSON, without a word
_CALL = "profiled call"
_PIDS_PER_RANK = 10_000


class Operation(NamedTuple):
    module: str
    name: str  # the instruction's, or on a GPU that of the CUDA graph that holds it
    kernel: str


def trace(call: Callable[[], object], when_ready: Callable[[], None]) -> list[TraceEvent]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            when_ready()
            with jax.profiler.TraceAnnotation(_CALL):
                call()
        (path,) = Path(folder).rglob("*.trace.json.gz")
        return [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if event]


def seconds_by_operation(events: Sequence[TraceEvent]) -> dict[Operation, float] | None:
    """Summed over this process's devices. None if the trace is cut short, or lacks the GPU."""
    spans = [event for event in events if event["ph"] == "X"]
    if len(spans) >= _MOST_EVENTS:
        return None
    cards = {event["pid"] for event in _named(events, "process_name", "/device:")}
    if not cards and jax.default_backend() == "gpu":  # CUPTI has failed
        return None
    # A card's other rows repeat its streams, and the host's show only how long the launches took.
    streams = {(e["pid"], e["tid"]) for e in _named(events, "thread_name", "Stream") if e["pid"] in cards}
    on_streams = ((span, span["dur"]) for span in spans if (span["pid"], span["tid"]) in streams)
    seconds: dict[Operation, float] = collections.defaultdict(float)
    for span, microseconds in on_streams if cards else _on_cpu(spans):
        details = span.get("args", {})
        seconds[Operation(details.get("hlo_module", ""), details.get("hlo_op", ""), span["name"])] += microseconds / 1e6
    return seconds


def runs_by_operation(events: Sequence[TraceEvent]) -> dict[str, int]:
    """By the instruction's name, on the device with most. Empty if the trace is cut short."""
    spans = [event for event in events if event["ph"] == "X"]
    cards = {event["pid"] for event in _named(events, "process_name", "/device:")}
    counts = collections.Counter(
        (span["args"]["hlo_op"], span["pid"], span["args"].get("device_ordinal"))
        for span in spans
        if "hlo_op" in span.get("args", {}) and (span["pid"] in cards or not cards)
    )
    runs: dict[str, int] = {}
    for (name, *_), count in counts.items() if len(spans) < _MOST_EVENTS else ():
        runs[name] = max(count, runs.get(name, 0))
    return runs


def _on_cpu(spans: list[TraceEvent]) -> Iterator[tuple[TraceEvent, float]]:
    """Microseconds to book to each operation's span.

    A span stops once its work is handed to other threads. A mark says that the work has ended, but often only after
    the next operations have run. So the time in which a device shows nothing goes to the latest that is still open.
    """
    spans = sorted(spans, key=lambda span: span["ts"])
    marks: dict[str, collections.deque[float]] = collections.defaultdict(collections.deque)
    for span in spans:
        if span["name"].startswith("end: "):
            marks[span["name"].removeprefix("end: ")].append(span["ts"])
    call_end = max((span["ts"] + span["dur"] for span in spans), default=0)  # the last marks may miss the trace
    devices: dict[object, list[tuple[TraceEvent, float]]] = collections.defaultdict(list)
    for span in spans:
        if "hlo_op" in span.get("args", {}):
            ends = marks[span["name"]]
            devices[span["args"].get("device_ordinal")].append((span, ends.popleft() if ends else call_end))
            yield span, span["dur"]
    for timeline in devices.values():
        yield from _gaps(timeline)


def _gaps(timeline: list[tuple[TraceEvent, float]]) -> Iterator[tuple[TraceEvent, float]]:
    now, still_open = 0.0, []
    next_starts = [*(span["ts"] for span, _ in timeline[1:]), math.inf]
    for (span, end), next_start in zip(timeline, next_starts, strict=True):
        now = max(now, span["ts"] + span["dur"])
        still_open.append((span, end))
        while still_open and now < next_start:
            latest, until = still_open[-1]
            if until <= now:
                still_open.pop()
            else:
                yield latest, min(until, next_start) - now
                now = min(until, next_start)


def _named(events: Iterable[TraceEvent], what: str, prefix: str) -> list[TraceEvent]:
    return [event for event in events if event["name"] == what and event["args"]["name"].startswith(prefix)]


def without_noise(events: Iterable[TraceEvent]) -> list[TraceEvent]:
    return [event for event in events if not event["name"].startswith("ThreadpoolListener")]


def joined(ranks: Sequence[Sequence[TraceEvent]]) -> bytes:
    """One gzipped file. Each rank has its own clock, so they are aligned where the call begins, after a barrier."""
    begins = [next((event["ts"] for event in events if event["name"] == _CALL), 0) for events in ranks]
    together = []
    for rank, events in enumerate(ranks):
        for event in events:
            moved = event | {"pid": event["pid"] + rank * _PIDS_PER_RANK}
            if "ts" in event:
                moved["ts"] += max(begins) - begins[rank]
            if event["name"] == "process_name":
                moved["args"] = {"name": f"rank {rank} {event['args']['name']}"}
            together.append(moved)
    return gzip.compress(json.dumps({"displayTimeUnit": "ns", "traceEvents": together}).encode())
