"""A plan's one answer: the fastest setting that fits, and the user's command with it filled in."""

import json
import re
import shlex
from collections.abc import Sequence

from pipeline.analysis.phrases import percent
from pipeline.analysis.predictions import TIE, is_bound, predicted_of
from pipeline.analysis.selection import global_size, nominal_size, varying, work_of
from pipeline.results.axes import Axes, Value, spelt
from pipeline.results.records import Record, Results, fits, needed_bytes
from pipeline.wording import counted, format_bytes, format_seconds

COMMAND_LEAD = "Its command: "


def choice_sentences(points: Sequence[Record], results: Results) -> list[str]:
    """`points` are one workload's, without stepping stones. A search gives the command for its layouts itself."""
    fitting = [point for point in points if point["status"] == "planned" and fits(point)]
    open_axes = _open_axes(points)
    is_a_choice = any(point["sought"] for point in points) or not {"size", "devices"}.issuperset(open_axes)
    if not (fitting and is_a_choice) or any(point["layout"] for point in points):
        return []
    rivals = _rivals(fitting)
    if rivals[1:] and not all(point["predicted"] for point in rivals):
        return []
    best, *others = sorted(rivals, key=lambda point: (is_bound(point), _cost(point, rivals))) if rivals[1:] else rivals
    values = _values(best)
    named = " ".join(f"{name}={spelt(values[name])}" for name in open_axes if values.get(name) is not None)
    figures = f"{format_bytes(needed_bytes(best) or 0)} per device"
    if best["predicted"]:
        figures = f"{'at least ' * is_bound(best)}{format_seconds(predicted_of(best)['time_s'])} a call, {figures}"
    which = _ranking(best, others) if others else f"On {counted(best['devices'], 'device')}, the setting that fits"
    return [
        f"{which} is {named or best['strategy']} ({figures}).{_doubt(best, others)}",
        COMMAND_LEAD + _command(best, results),
    ]


def _open_axes(points: Sequence[Record]) -> list[str]:
    sought = [point["sought"] for point in points if point["sought"]]
    names = [*varying(map(_values, points)), *sought]
    return [name for name in dict.fromkeys(names) if name != "processes"]


def _values(record: Record) -> dict[str, Value]:
    return Axes.of(record).flat() | {"size": nominal_size(record) or None}


def _rivals(fitting: list[Record]) -> list[Record]:
    """People run the largest case, unless they ask for the fewest devices."""
    pick = min if any(point["sought"] == "devices" for point in fitting) else max
    devices = pick(point["devices"] for point in fitting)
    rivals = [point for point in fitting if point["devices"] == devices]
    if all(point["predicted"] for point in rivals) and (_by_work(rivals) or all(p["sought"] == "size" for p in rivals)):
        return rivals
    return [point for point in rivals if global_size(point) == max(map(global_size, rivals))]


def _by_work(rivals: Sequence[Record]) -> bool:
    units = {point["throughput"]["unit"] for point in rivals if point["throughput"]}
    return all(map(work_of, rivals)) and len(units) == 1


def _cost(record: Record, rivals: Sequence[Record]) -> float:
    work = work_of(record) if _by_work(rivals) else global_size(record)
    return predicted_of(record)["time_s"] / (work or 1)


def _ranking(best: Record, others: list[Record]) -> str:
    rivals = [best, *others]
    measure = ""
    if _by_work(rivals):
        measure = " for the same work"
    elif len({point["size"] for point in rivals}) > 1:
        measure = " for a unit of size"
    quality = "the one with the lowest bound on its time" if is_bound(best) else "the one predicted fastest"
    return f"Of the {len(rivals):,} settings that fit on {counted(best['devices'], 'device')}, {quality}{measure}"


def _doubt(best: Record, others: list[Record]) -> str:
    if others and is_bound(best):
        return " Bounds do not rank, so another may be faster."
    near = [point for point in others if _cost(point, [best, *others]) <= (1 + TIE) * _cost(best, [best, *others])]
    if any(map(is_bound, near)):
        return " One whose time is only a lower bound may beat it."
    verb = "is" if len(near) == 1 else "are"
    return f" {counted(len(near), 'other')} {verb} within the model's error of {percent(TIE)}." if near else ""


def _command(record: Record, results: Results) -> str:
    """Both the sweep's command and the record's have their secrets hidden."""
    typed = shlex.split(results["sweep"]["command"])
    if record["command"]:
        flags = results["sweep"]["xla_flags"]
        own = [record["env"].get("XLA_FLAGS", flags.get("XLA_FLAGS")), flags.get(record["xla_flags"] or "")]
        variables = record["env"] | ({"XLA_FLAGS": " ".join(filter(None, own))} if any(own) else {})
        interpreter = typed[typed.index("--") + 1 :][:1] if "--" in typed else []
        words = (
            [*interpreter, *record["command"][1:]] if interpreter and " " not in interpreter[0] else record["command"]
        )
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)])
    return shlex.join(_with_values(typed, record, results))


def _with_values(typed: list[str], record: Record, results: Results) -> list[str]:
    values, grids = _values(record), results["sweep"]["config"].get("grids", [])
    groups = {label for grid in grids for label in grid.get("labels", {})}
    overrides: dict[str, str | None] = {"out": None}  # that folder is taken
    for name in _open_axes(results["points"]):
        bare = name.removeprefix("params.")
        if name == "workload":
            paths = (path for grid in grids for path in grid["workload"] if path.endswith(f"/{values[name]}.py"))
            overrides[name] = f"workload={next(paths, values[name])}"
        elif name == "xla_flags":
            overrides[name] = (
                f"xla_flags={{{values[name]}: {json.dumps(results['sweep']['xla_flags'].get(str(values[name])))}}}"
            )
        elif name not in values:
            overrides[name] = f"{name}=null" if name.startswith("env.") else None
        else:
            key = f"+{bare}" if bare in groups else name
            overrides[key.lstrip("+")] = f"{key}={_typed(values[name])}"
    words = []
    for word in typed:
        key = word.partition("=")[0].lstrip("+")
        known = next((name for name in (key, f"params.{key}", key.removeprefix("params.")) if name in overrides), None)
        if known is None or "=" not in word:
            words.append(word)
        elif override := overrides.pop(known):
            words.append(f"{word.partition('=')[0]}={override.partition('=')[2]}")
    return [*words, *filter(None, overrides.values())]


def _typed(value: Value) -> str:
    """So that it is read as one value, and of the same type."""
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*", value) and value not in ("true", "false", "null"):
        return value
    return json.dumps([value] if isinstance(value, list) else value, ensure_ascii=False, separators=(",", ":"))
