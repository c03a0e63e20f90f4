"""What Hydra would take without a word: an unknown key, a misspelt exclusion, a setting that has no effect."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.config import catalogue, keys, parameters
from pipeline.config.groups import Groups
from pipeline.config.resolution import names_read
from pipeline.config.sections import GridConfig, workload_name
from pipeline.config.settings import DEFAULT, Setting
from pipeline.config.source import Composition
from pipeline.config.syntax import as_typed, split_items
from pipeline.errors import UsageError
from pipeline.results.commands import parse_command
from pipeline.wording import listed, suggestion


def workloads_named(settings: Sequence[Setting]) -> list[Path]:
    """Those that can be found."""
    paths = []
    for setting in (setting for setting in settings if setting.key == "workload"):
        with contextlib.suppress(UsageError):
            names = catalogue.names_or_paths(setting.key, setting.value, setting.bases)
            paths += [catalogue.find_workload(name, setting.bases) for name in names]
    return paths


def workload_names(settings: Sequence[Setting]) -> set[str]:
    """As they are written, and as their files are called, which for a module is another name."""
    items = (item for setting in settings if setting.key == "workload" for item in split_items(setting.value))
    return {workload_name(item) for item in (*items, *workloads_named(settings)) if item is not None}


def refuse_unknown_keys(composition: Composition, written: list[Setting], typed: list[Setting], groups: Groups) -> None:
    """A key of the user's own is welcome where an interpolation reads it."""
    interpolated = [each for each in written + composition.taken_back if each.head not in ("grids", *keys.VERBATIM)]
    text = str([composition.content, *(each.value for each in interpolated)])
    read = names_read(text) | {setting.key for setting in composition.taken_back}
    outside_grids = {*composition.stack, *typed}
    for setting in reversed([*written, *(setting for setting in typed if setting.value is DEFAULT)]):
        key, value = setting.key, setting.value
        if keys.is_ours(key) or groups.is_chosen_by(key, value):
            continue
        if (options := groups.options(key)) and not isinstance(value, dict):  # a group, but none of its files
            if f"${{{key}}}" in text and key not in composition.packages:
                continue
            if as_typed(value)[:1].isdigit() and (hint := _advice(key, written, groups)).endswith(f"'mesh.{key}'?"):
                raise UsageError(f"unknown {key} '{as_typed(value)}'{setting.where}; {hint}")
            for name in split_items(value):
                groups.option(key, as_typed(name), setting.where)
            raise UsageError(f"{key}{setting.where} must name a file; {suggestion(as_typed(value), options)}")
        welcome = setting.head in read | composition.packages or (setting.file and key.startswith("_"))
        if not welcome or setting not in outside_grids:
            raise UsageError(f"unknown key '{key}'{setting.where}; {_advice(key, written, groups)}")


def _advice(key: str, written: list[Setting], groups: Groups) -> str:
    paths = workloads_named(written)
    known = [name for path in paths for name in catalogue.parameters_as_written(path)]
    if groups.lies_in_conf(key):
        return "add --config-dir conf."
    if any(key in catalogue.mesh_as_written(path) for path in paths):
        return f"did you mean 'mesh.{key}'?"
    if key.partition(".")[0] in known or any(f"${{params.{key}}}" in as_typed(each.value) for each in written):
        return f"did you mean 'params.{key}'?"
    ours = keys.advice(key)
    for hint in (ours, suggestion(key, groups.own), suggestion(key, known).replace("mean '", "mean 'params.")):
        if hint.endswith("?"):
            return hint
    if key.isupper():
        return f"did you mean 'env.{key}'?"
    return f"did you mean 'params.{key}'?" if any(b"build" in path.read_bytes() for path in paths) else ours


def refuse_missing_values(settings: Sequence[Setting]) -> None:
    """Hydra would keep the value below a ???."""
    for key, setting in {setting.key: setting for setting in settings}.items():
        if setting.value == "???" and keys.is_ours(key):
            raise UsageError(f"{key} is ???{setting.where}, so it needs a value; add {key}=VALUE.")


def check_exclusions(grids: list[dict[str, Any]], written: list[Setting], groups: Groups) -> None:
    """A misspelt name would exclude nothing. One that an override took out of the grid is no mistake."""
    stems = {workload_name(path) for grid in grids for path in grid["workload"] or ()}
    stems |= {workload_name(parse_command(grid["script"]).name) for grid in grids if grid["script"]}
    flags = {name for grid in grids for name in grid["xla_flags"] or ()}
    known = {
        "workload": stems | workload_names(written),
        "xla_flags": flags | {s.key.partition(".")[2] for s in written if s.key.startswith("xla_flags.")},
    }
    for label, name in {(label, str(name)) for grid in grids for label, name in grid["labels"].items()}:
        if groups.has(label):
            known.setdefault(f"params.{label}", set(groups.options(label))).add(name)
    for rule in (rule for grid in grids for rule in grid["exclude"]):
        for axis, names in known.items():
            spellings = {str(spelling).lower() for name in names for spelling in (name, parameters.typed(name))}
            for name in map(str, rule.get(axis, [])):
                if (workload_name(name) if axis == "workload" else name.lower()) not in spellings:
                    raise UsageError(f"unknown {axis} '{name}' in exclude; {suggestion(name, sorted(names))}")
        if "workload" in rule:  # a module's file is called after the last part of its name
            module = {name: name.rpartition(".")[2] for name in rule["workload"] if workload_name(name) not in stems}
            rule["workload"] = [module[name] if module.get(name) in stems else name for name in rule["workload"]]


def check_scripts(grids: Sequence[GridConfig], typed: Sequence[Setting], notes: list[str]) -> None:
    if any(grid.script and grid.workload for grid in grids):
        raise UsageError("a script takes the place of `workload`, and both are given; keep one.")
    if not any(grid.script for grid in grids):
        for key in (key for grid in grids for key in ("step", "call", "work") if getattr(grid, key)):
            raise UsageError(f"{key} is for a script, and none is given; add one, as in `-- python train.py`.")
    elif not any(grid.workload or "size" in grid.placeholders for grid in grids):
        unused = any(setting.key == "size" and setting.value is not DEFAULT for setting in typed)
        notes += ["Not using `size`, since the script's command holds no '${size}'."] * unused


def leave_out_slurm_settings(composition: Composition, typed: list[Setting], notes: list[str]) -> None:
    """A file that holds SLURM settings can still be tried on this machine. A typed one is a mistake there."""
    cluster = composition.content["cluster"]
    if str(cluster["kind"]).lower() != "local":
        return
    settings = [s for s in composition.stack if s.key.startswith("cluster.")]
    for_slurm = [setting for setting in settings if keys.path_of(setting.key)[1] not in keys.LOCAL_KEYS]
    for setting in for_slurm:
        if setting.file is None:
            raise UsageError(f"{setting.key} is a SLURM setting; add cluster=slurm.")
        cluster.pop(keys.path_of(setting.key)[1], None)
    if for_slurm and not any(setting.key == "cluster" for setting in composition.stack + typed):
        unused = listed(dict.fromkeys(setting.key for setting in for_slurm))
        notes.append(f"Not using {unused}, since this runs locally; add cluster=slurm for SLURM.")


def repeated_axes(typed: Sequence[Setting]) -> list[str]:
    """The last one counts, as in Hydra. But a shell also makes two of `devices={1,2}`."""
    last = {setting.key: setting.value for setting in typed if setting.key in keys.AXES}
    return [
        f"{key} is given more than once, so only the last counts: {key}={as_typed(value)}."
        for key, value in last.items()
        if value is not DEFAULT and any(setting.key == key and setting.value != value for setting in typed)
    ]
