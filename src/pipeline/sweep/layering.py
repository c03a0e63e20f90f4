"""From one stack of settings to one sweep's values: defaults, cluster and target files, sweep files, typed keys."""

import copy
from dataclasses import dataclass
from typing import Any

from pipeline import resources
from pipeline.errors import UsageError
from pipeline.sweep import catalogue, keys, schema
from pipeline.sweep.config import workload_name
from pipeline.sweep.config_files import ConfigFiles, Stack
from pipeline.sweep.settings import DEFAULT, Setting, check, grid_settings, variables
from pipeline.sweep.syntax import split_items
from pipeline.sweep.yaml_files import load_mapping
from pipeline.wording import listed, suggestion

_DEFAULT_CHOICES = {"cluster": "local", "target": "cpu"}


@dataclass(frozen=True)
class Layered:
    shared: dict[str, Any]  # what is not a grid's
    grids: list[dict[str, Any]]
    written_for: list[set[str] | None]  # each grid's workloads before a later setting replaced them
    given: frozenset[str]


def layered(stack: Stack, files: ConfigFiles) -> Layered:
    own_names = variables(stack)
    for setting in stack:
        check(setting, own_names)
    defaults = load_mapping(resources.CONF / "config.yaml")
    del defaults["defaults"]
    defaults |= {group: files.group(_choice(group, stack)) for group in keys.GROUPS}
    content = copy.deepcopy(defaults)
    written_for: list[set[str] | None] = [None]
    for setting in _applicable(stack, defaults["cluster"], files.notes):
        if setting.key == "workload":
            written_for = [
                _workload_names(grid.get("workload", content["workload"])) for grid in content["grids"] or [{}]
            ]
        _apply(setting, content, defaults)
        if setting.key == "grids":
            written_for = [None] * max(1, len(content["grids"]))
    last = {setting.key: setting for setting in stack}
    for setting in last.values():
        if setting.value == "???":
            raise UsageError(f"{setting.key} is ???{setting.where}, so it needs a value; add {setting.key}=VALUE.")

    from pipeline.sweep.interpolation import resolved  # only now, since most mistakes are found without Hydra

    values = resolved(content)
    grids = []
    for own in values["grids"] or [{}]:
        grid = _grid(own, values)
        if origin := last.get("grids" if "workload" in own else "workload"):
            grid["workload"] = _located(grid["workload"], origin, files.notes)
        grids.append(grid)
    _check_exclusions(grids, stack)
    shared = {key: values[key] for key in defaults if key not in (*keys.GRID_KEYS, "grids")}
    return Layered(shared, grids, written_for, frozenset(last))


def _choice(group: str, stack: Stack) -> Setting:
    chosen = [setting for setting in stack if setting.key == group]
    return chosen[-1] if chosen and chosen[-1].value is not DEFAULT else Setting(group, _DEFAULT_CHOICES[group])


def _applicable(stack: Stack, cluster: dict[str, Any], notes: list[str]) -> Stack:
    """A file that holds SLURM settings can still be tried on this machine. A typed one is a mistake there."""
    for_slurm = [s for s in stack if s.key.startswith("cluster.") and keys.path_of(s.key)[1] not in cluster]
    for setting in for_slurm:
        if setting.file is None:
            raise UsageError(f"{setting.key} is a SLURM setting; add cluster=slurm.")
    if for_slurm and not any(setting.key == "cluster" for setting in stack):
        unused = listed(dict.fromkeys(setting.key for setting in for_slurm))
        notes.append(f"Not using {unused}, since this runs locally; add cluster=slurm for SLURM.")
    return [setting for setting in stack if setting not in for_slurm and setting.key not in keys.GROUPS]


def _apply(setting: Setting, content: dict[str, Any], defaults: dict[str, Any]) -> None:
    """A setting also overrides the grids that came before it."""
    path, value = keys.path_of(setting.key), setting.value
    if value is DEFAULT:
        value = _parent(copy.deepcopy(defaults), path).get(path[-1], DEFAULT)
    elif setting.key == "grids":
        value = [_nested(settings) for settings in grid_settings(setting)]
    for grid in content["grids"]:
        if path[0] in grid:
            _put(grid, path, value if keys.section_of(setting.key) else DEFAULT)
    _put(content, path, value)


def _nested(settings: Stack) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for setting in settings:
        _put(nested, keys.path_of(setting.key), setting.value)
    return nested


def _put(node: dict[str, Any], path: list[str], value: object) -> None:
    if value is DEFAULT:
        _parent(node, path).pop(path[-1], None)
    else:
        _parent(node, path)[path[-1]] = copy.deepcopy(value)


def _parent(node: dict[str, Any], path: list[str]) -> dict[str, Any]:
    for name in path[:-1]:
        if not isinstance(node.get(name), dict):
            node[name] = {}
        node = node[name]
    return node


def _grid(own: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """A grid's keys replace the sweep's, but its timing and exclusions add to them."""
    grid = {key: own.get(key, values[key]) for key in keys.GRID_KEYS}
    grid["timing"], grid["exclude"] = {}, []
    for source in (values, own):
        grid["timing"] |= schema.read_value("timing", source.get("timing"), schema.mapping)
        grid["exclude"] += schema.read_value("exclude", source.get("exclude"), keys.READERS["exclude"])
    return grid


def _located(workloads: object, origin: Setting, notes: list[str]) -> list[str]:
    paths = []
    for name in [] if workloads is None else catalogue.names_or_paths("workload", workloads, origin.bases):
        path, namesake = catalogue.find_workload(name, origin.bases), origin.bases[0] / f"{name}.py"
        if catalogue.is_file(namesake) and namesake.resolve() != path:
            notes.append(f"workload={name} is the built-in one; write {name}.py for {namesake}.")
        paths.append(str(path))
    return paths


def _workload_names(workloads: object) -> set[str]:
    return {workload_name(item) for item in split_items(workloads) if item is not None}


def _check_exclusions(grids: list[dict[str, Any]], stack: Stack) -> None:
    """A misspelt name would exclude nothing. One that an override took out of the grid is no mistake."""
    listings = [setting for setting in stack if setting.key == "grids" and setting.value is not DEFAULT]
    written = [setting for listing in listings for grid in grid_settings(listing) for setting in grid]
    known: dict[str, set[str]] = {"workload": set(), "xla_flags": set()}
    for key, value in [*((s.key, s.value) for s in stack + written), *(item for g in grids for item in g.items())]:
        if key == "workload" and value is not DEFAULT:
            known[key] |= _workload_names(value)
        elif keys.path_of(key)[0] == "xla_flags":
            known["xla_flags"] |= set(value) if isinstance(value, dict) else set(keys.path_of(key)[1:])
    for rule in (rule for grid in grids for rule in grid["exclude"]):
        for axis, names in known.items():
            for name in rule.get(axis, []):
                if (workload_name(name) if axis == "workload" else name.lower()) not in map(str.lower, names):
                    raise UsageError(f"unknown {axis} '{name}' in exclude; {suggestion(name, sorted(names))}")
