"""`target.measured`: the times of a site's collectives, from the folder of a sweep that measured them.

What a tiny message takes beyond the model within a node counts as the host's dispatch, and is taken off every time.
Links that were not measured keep their bandwidth.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.results.records import FORMAT, Record
from pipeline.targets.description import Curve, Measured
from pipeline.wording import listed

_REMEDY = "give the folder of a finished `+sweep=collectives`."


def parse_measured(value: object) -> Measured:
    """A folder is read once. A sweep keeps the times themselves, and those parse back as they are."""
    if isinstance(value, Mapping):
        try:
            return _kept(value)
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"target.measured does not hold times as a sweep keeps them; {_REMEDY}") from None
    if not isinstance(value, str | int | os.PathLike) or isinstance(value, bool) or value == "":
        raise UsageError(f"target.measured is {value!r}; {_REMEDY}")
    path = Path(os.path.expanduser(str(value)))  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        return _read(path if path.is_file() else path / "results.json")
    except OSError as error:
        problem = "has no results.json that can be read" if path.is_dir() else f"cannot be read ({error.strerror})"
    except _UnfitError as error:
        problem = str(error)
    except (KeyError, TypeError, ValueError):
        problem = "does not hold a sweep's results"
    raise UsageError(f"target.measured={value} {problem}; {_REMEDY}")


class _UnfitError(Exception):
    """Its text continues a sentence about the folder."""


def _read(file: Path) -> Measured:
    results = json.loads(file.read_bytes())
    if results["format"] != FORMAT:
        raise _UnfitError(f"holds results of format {results['format']}, and this version reads {FORMAT}")
    if results["sweep"]["verb"] != "run":
        raise _UnfitError("is a plan, in which nothing was timed")
    timed: list[Record] = [point for point in results["points"] if point["status"] == "ok" and point["bandwidth"]]
    if not timed:
        raise _UnfitError("has no point that timed a collective on its own")
    kinds = sorted({point["environment"]["device_kind"] for point in timed if point["environment"]})
    return _kept({"folder": file.resolve().parent, "device_kind": listed(kinds), "curves": _curves(timed)})


def _curves(points: Iterable[Record]) -> list[Curve]:
    """Where points differ only in their settings, such as NCCL's, the site would use the fastest."""
    times: dict[tuple[str, int, int], dict[int, float]] = {}
    for point in points:
        bandwidth, time, collectives = point["bandwidth"], point["time"], point["collectives"]
        # The record does not say on which nodes a smaller group lies.
        if bandwidth and time and collectives and collectives[0]["group_size"] == point["devices"]:
            by_size = times.setdefault((bandwidth["kind"], point["devices"], point["nodes"]), {})
            size = bandwidth["message_bytes"]
            by_size[size] = min(time["median_s"], by_size.get(size, math.inf))
    if not times:
        raise _UnfitError("has no point whose collective spans all of its devices")
    return [
        Curve(kind=kind, devices=devices, nodes=nodes, message_bytes=sorted(by), time_s=[by[n] for n in sorted(by)])
        for (kind, devices, nodes), by in sorted(times.items())
    ]


def _kept(value: Mapping[str, Any]) -> Measured:
    curves = [
        Curve(
            kind=str(curve["kind"]),
            devices=int(curve["devices"]),
            nodes=int(curve["nodes"]),
            message_bytes=[int(size) for size in curve["message_bytes"]],
            time_s=[float(seconds) for seconds in curve["time_s"]],
        )
        for curve in value["curves"]
    ]
    for curve in curves:
        sizes, times = curve["message_bytes"], curve["time_s"]
        positive = all(0 < number < math.inf for number in (*sizes, *times, curve["nodes"], curve["devices"] - 1))
        if not (positive and 0 < len(sizes) == len(times) and sizes == sorted(set(sizes))):
            raise ValueError(curve)
    return Measured(folder=str(value["folder"]), device_kind=str(value["device_kind"]), curves=curves)
