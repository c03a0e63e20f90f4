"""Matching the names in grids and exclusions with what the workloads offer."""

from collections.abc import Collection, Mapping, Sequence

from pipeline.config.parameters import typed
from pipeline.config.sections import ALL_STRATEGIES, GridConfig, workload_name
from pipeline.errors import UsageError
from pipeline.results.axes import Value
from pipeline.results.points import PER_SHARD_STRATEGIES, WorkloadInfo
from pipeline.wording import listed, suggestion


def excludes(rules: Sequence[Mapping[str, Sequence[Value]]], axes: Mapping[str, Value]) -> bool:
    """A rule about an axis that a point lacks leaves the point alone."""

    def comparable(axis: str, value: Value) -> object:
        if axis == "workload":
            return workload_name(value)
        value = typed(value) if axis.startswith("params.") else value  # a file may be called 125M
        return value.lower() if isinstance(value, str) else (value, isinstance(value, bool))

    def matches(axis: str, values: Sequence[Value]) -> bool:
        if axis not in axes and not axis.startswith("env."):
            return False
        return comparable(axis, axes.get(axis)) in (comparable(axis, value) for value in values)

    return any(all(matches(axis, values) for axis, values in rule.items()) for rule in rules)


def refuse_unknown_names(
    grids: Sequence[GridConfig], workloads: Mapping[str, WorkloadInfo], borrowed: Collection[str]
) -> None:
    """A strategy must belong to one of the workloads that it is listed for, and an axis to one of the sweep's."""
    for name in dict.fromkeys(name for grid in grids for name in grid.strategy or [] if name not in borrowed):
        stems = {stem: None for grid in grids if name in (grid.strategy or []) for stem in grid.names}
        known = {strategy: None for stem in stems for strategy in workloads[stem].strategies}
        if name.lower() not in (ALL_STRATEGIES, *map(str.lower, known)):
            if all(workloads[stem].is_script for stem in stems):
                raise UsageError(f"strategy={name} does not apply to a script, which shards as it is written.")
            needs_per_shard = name.lower() in PER_SHARD_STRATEGIES
            hint = "it needs a `per_shard` function." if needs_per_shard else suggestion(name, known)
            raise UsageError(f"unknown strategy '{name}' for {listed(stems)}; {hint}")
    asked = {f"{key}.{name}": None for grid in grids for key in ("params", "mesh") for name in getattr(grid, key)}
    for axis in asked:
        if axis not in borrowed:
            _refuse_unknown_axis(axis, workloads, "")
    known = {strategy: None for workload in workloads.values() for strategy in workload.strategies}
    labels = {f"params.{label}" for grid in grids for label in grid.labels}
    variables = {f"env.{name}": None for grid in grids for name in grid.env}
    present = set(map(str.lower, workloads))
    for rule in (rule for grid in grids for rule in grid.exclude):
        if present.isdisjoint(map(workload_name, rule.get("workload", present))):
            continue
        for name in rule.get("strategy", []):
            if name.lower() not in (*PER_SHARD_STRATEGIES, *map(str.lower, known)):
                raise UsageError(f"unknown strategy '{name}' in exclude; {suggestion(name, known)}")
        for axis in rule:
            if axis.startswith("env.") and variables and axis not in variables:
                raise UsageError(f"unknown key '{axis}' in exclude; {suggestion(axis, variables)}")
            if axis.startswith(("params.", "mesh.")) and axis not in asked and axis not in labels:
                _refuse_unknown_axis(axis, workloads, " in exclude")


def _refuse_unknown_axis(axis: str, workloads: Mapping[str, WorkloadInfo], where: str) -> None:
    family, _, name = axis.partition(".")
    if any(each.takes(name) if family == "params" else name in each.mesh for each in workloads.values()):
        return
    known = {own: None for each in workloads.values() for own in (each.parameters if family == "params" else each.mesh)}
    hint = suggestion(name, known).replace("mean '", f"mean '{family}.")
    if all(each.is_script for each in workloads.values()):
        if family == "mesh":
            raise UsageError(f"{axis}{where} does not apply to a script; pass it a flag such as '${{params.{name}}}'.")
        hint = hint if hint.endswith("?") else f"write '${{{axis}}}' in the command, in single quotes."
        raise UsageError(f"{axis}{where} is not used by the script; {hint}")
    if family == "mesh":
        raise UsageError(f"{axis}{where} is no axis of the MESH of {listed(workloads, 'or')}; {hint}")
    hint = hint if known else f"a workload takes it as in `def build(mesh, {name})`."
    raise UsageError(f"{axis}{where} is no parameter of {listed(workloads, 'or')}; {hint}")
