"""Sentences about points that were compiled and not run: what fits, what would be fastest, and what that costs."""

from collections.abc import Callable, Sequence

from pipeline.analysis.phrases import capitalised, factor, percent, place_name, some
from pipeline.analysis.predictions import (
    TIE,
    GpuHours,
    is_bound,
    last_that_pays,
    pace,
    predicted_of,
    runnable,
    scaling_curves,
    standing,
)
from pipeline.analysis.selection import (
    at_size,
    by_parameters,
    contender,
    contests,
    different_operations,
    entrants,
    global_size,
    work_of,
)
from pipeline.analysis.senders import loop_sentences
from pipeline.analysis.verdict.fitting import fitting_sentences
from pipeline.analysis.verdict.parameters import per_parameters
from pipeline.results.codes import COLLECTIVE_KINDS
from pipeline.results.records import Limit, Record, Results, fits
from pipeline.wording import counted, format_seconds, format_throughput

_MOST_CONTESTS = 3
_MOST_NAMED = 3
_WORTH_NAMING = 0.15  # of a call's time
_LIMITS: dict[Limit, str] = {
    "arithmetic": "arithmetic",
    "memory": "memory bandwidth",
    "launches": "kernel launches",
    "node": "communication within nodes",
    "network": "communication between nodes",
    "host": "copies to and from the host",
}


def plan_sentences(points: Sequence[Record]) -> list[str]:
    planned = [point for point in points if point["status"] == "planned"]
    if not planned:
        return []
    given = [point for point in planned if not point["sought"] or fits(point) is None]
    sentences = per_parameters(given, fitting_sentences) if given else []
    if (fitting := runnable(planned)) and not different_operations(planned):
        hours = GpuHours.of(planned)
        sentences += _rankings(fitting) if all(map(work_of, fitting)) else per_parameters(fitting, _rankings)
        sentences += per_parameters(fitting, lambda group: _scaling(group, hours))
    sentences += _left_out(planned)
    if any(point["platform"] == "cpu" for point in planned):
        sentences.append(
            "This plan was compiled for the CPU. GPUs can differ in both memory and collectives: "
            "plan with a target such as target=h100 to see what fits, and how fast it would be."
        )
    elif not any(point["predicted"] for point in planned) and any(p["collectives"] is not None for p in planned):
        sentences.append("No time is predicted, because the target has no rates: copy those of conf/target/h100.yaml.")
    return sentences


def measured_links_sentences(results: Results) -> list[str]:
    """Whose collectives the predictions rest on, which need not be the target's, and where they do not reach."""
    if not (measured := results["sweep"]["config"]["target"]["measured"]):
        return []
    sentence = f"Collectives take the times measured on {measured['device_kind']} in {measured['folder']}."
    crossing = {curve["nodes"] > 1 for curve in measured["curves"]}
    if True not in crossing and any(point["nodes"] > 1 for point in results["points"]):
        sentence += " None of those crossed nodes, so the network between nodes is target.network_bandwidth."
    elif False not in crossing:
        sentence += " All of those crossed nodes, so the links within a node are target.node_bandwidth."
    return [sentence]


def _rankings(points: Sequence[Record]) -> list[str]:
    """People run the largest case, so its outcome comes first, and with its details."""
    largest, *others = sorted(contests(points), key=lambda rivals: (-rivals[0]["devices"], -global_size(rivals[0])))
    others = [rivals for rivals in others if len(rivals) > 1]
    sentences = [_choice(largest), *_details(largest)]
    sentences += [_choice(rivals) for rivals in others[: _MOST_CONTESTS - 1]]
    return sentences + ["The table has the other predictions."] * (len(others) >= _MOST_CONTESTS)


def _choice(rivals: list[Record]) -> str:
    ranked, described = standing(rivals), _describer(rivals)
    where = f"On {counted(rivals[0]['devices'], 'GPU')}"
    if len({rival["size"] for rival in rivals}) == 1:
        where += at_size(rivals[0]["size"])
    if not rivals[1:]:
        return f"{where}, a call of {contender(rivals[0])} is predicted to take {_figures(rivals[0])}."
    bounds = some(map(described, ranked.open), _MOST_NAMED + 1)
    choice = some(map(described, ranked.best), _MOST_NAMED + 1, "or")
    if not ranked.best:
        return f"{where}, nothing is ranked, since every predicted time is a lower bound: {bounds}."
    if ranked.open:
        return f"{where}, {choice} is predicted fastest of what is fully modelled, but {bounds} may match or beat it."
    if ranked.best[1:]:
        return f"{where}, use {choice}: their predictions tie, within the model's error of {percent(TIE)}."
    return f"{where}, use {choice}: it is predicted fastest."


def _details(rivals: list[Record]) -> list[str]:
    ranked, described = standing(rivals), _describer(rivals)
    if not ranked.best:
        return []
    leader, sentences = ranked.best[0], []
    if ranked.behind:
        slower = ranked.behind[0]
        ratio = ("at least " if is_bound(slower) else "") + factor(pace(leader) / pace(slower))
        same = " for the same work" if work_of(leader) else ""
        sentences.append(f"Next is {described(slower)}, which would take {ratio} as long{same}.")
    sentences.append(f"{entrants(rivals)[leader['id']]} {_bound(leader)}.")
    # A model or a sequence length is often a given, and whoever needs another one still has a choice to make.
    others = [(label, group) for label, group in by_parameters(rivals).items() if group[1:] and leader not in group]
    for label, group in others[:_MOST_NAMED]:
        if (own := standing(group)).best and not own.open:
            sentences.append(f"If you need {label}, use {some(map(_describer(group), own.best), _MOST_NAMED, 'or')}.")
    return sentences


def _describer(rivals: Sequence[Record]) -> Callable[[Record], str]:
    names = entrants(rivals)
    return lambda record: f"{names[record['id']]} ({_figures(record)})"


def _figures(record: Record) -> str:
    figures = "at least " * is_bound(record) + format_seconds(predicted_of(record)["time_s"])
    if (work := record["throughput"]) and work["per_call"]:
        figures += ", for " + "at most " * is_bound(record) + format_throughput(pace(record), work["unit"])
    return figures


def _bound(record: Record) -> str:
    predicted = predicted_of(record)
    shares = {limit: seconds / predicted["time_s"] for limit, seconds in predicted["limits_s"].items()}
    first, *rest = sorted(shares, key=lambda limit: -shares[limit])
    text = f"is bound by {_LIMITS[first]} ({percent(shares[first])} of its time)"
    if named := [f"{_LIMITS[limit]} ({percent(shares[limit])})" for limit in rest if shares[limit] >= _WORTH_NAMING]:
        text += f", then {some(named)}"
    waits = first in ("node", "network")
    lines = (line for line in predicted["lines"] if (line["kind"] in COLLECTIVE_KINDS) == waits)
    if (line := next(lines, None)) and line["source"]:
        text += f"; its longest {'collective' if waits else 'work'} is the {line['kind']} at {line['source']}"
    return text


def _scaling(points: Sequence[Record], hours: GpuHours) -> list[str]:
    sentences = []
    curves = scaling_curves(points)
    for curve in curves:
        base, last = curve[0], last_that_pays(curve)
        text = _payoff(curve, last)
        if not work_of(base) and len({point["size"] for point in points}) > 1:
            weak = curve[-1]["scaling"] == "weak"
            text = f"at size {global_size(last) // (last['devices'] if weak else 1):,}{' per GPU' * weak}, {text}"
        sentences.append(f"{capitalised(text)}.")
        sentences += _cost([base, last, curve[-1]], hours)
    if not curves and (exact := [point for point in points if not is_bound(point) and work_of(point)]):
        sentences += _cost([max(exact, key=pace)], hours)
    return sentences


def _payoff(curve: list[Record], last: Record) -> str:
    base = curve[0]
    measure = "the throughput" if work_of(base) or curve[-1]["scaling"] == "weak" else "the speed"
    gain = pace(last) / pace(base)
    efficiency = percent(gain * base["devices"] / last["devices"])
    reached = f"{factor(gain)} {measure} of {base['devices']:,}, at an efficiency of {efficiency}"
    if last is curve[-1]:
        return f"more GPUs are predicted to pay up to {last['devices']:,}, the most planned that fit: {reached}"
    beyond = max((point for point in curve if point["devices"] > last["devices"]), key=pace)
    more = factor(pace(beyond) / pace(last))
    further = f"at best, {beyond['devices']:,} give {more} {measure} of {last['devices']:,}"
    if last is base:
        return f"more GPUs than {base['devices']:,} are predicted not to pay: {further}"
    return f"more GPUs are predicted to stop paying at {last['devices']:,} ({reached}): {further}"


def _cost(points: list[Record], hours: GpuHours) -> list[str]:
    costs = {point["devices"]: text for point in points if (text := hours.text(point))}
    each = some(f"{text} on {counted(devices, 'GPU')}" for devices, text in costs.items())
    return [f"Predicted GPU-hours for {hours.amount}: {each}."] if costs else []


def _left_out(points: Sequence[Record]) -> list[str]:
    bounded = [point for point in points if is_bound(point)]
    missing = dict.fromkeys(
        each["what"] + (f" ({each['source']})" if each["source"] else "")
        for point in bounded
        for each in predicted_of(point)["unmodelled"]
    )
    whose = f"The {'time' if len(bounded) == 1 else 'times'} of {counted(len(bounded), 'point')}"
    verb = "is a lower bound" if len(bounded) == 1 else "are lower bounds"
    if not bounded:
        return []
    largest = max(bounded, key=lambda point: (fits(point) is not False, point["devices"], global_size(point)))
    where = f"For {place_name(largest)}: " if points[1:] else ""
    loops = [where + " ".join(said)] if (said := loop_sentences(largest)) else []
    return [f"{whose} {verb}, because the model cannot time {some(missing, 4)}.", *loops]
