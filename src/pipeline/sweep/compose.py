"""From the command line's overrides to a checked config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.sweep import catalogue, keys, schema
from pipeline.sweep.config import Config, Tracking, workload_name
from pipeline.sweep.config_files import ConfigFiles, Stack, grids_last
from pipeline.sweep.layering import Layered, layered
from pipeline.sweep.overrides import parse_override, without_hydra_keys
from pipeline.sweep.settings import DEFAULT, Setting
from pipeline.sweep.syntax import as_typed


@dataclass(frozen=True)
class Composed:
    name: str
    config: Config
    notes: list[str]  # where the input may not mean what its author thought
    borrowed: frozenset[str]  # strategies that a sweep lists for a workload which was then replaced


def compose(arguments: Sequence[str], config_dirs: Sequence[Path] = (), config_name: str | None = None) -> Composed:
    files = ConfigFiles(config_dirs)
    typed = without_hydra_keys((setting for argument in arguments for setting in parse_override(argument)), files.notes)
    paths = list(dict.fromkeys(path for s in typed if s.key == "sweep" for path in files.sweeps_named(s)))
    typed = grids_last([setting for setting in typed if setting.key != "sweep"])
    files.notes += _repeated_axes(typed)

    below: Stack = []
    if config_name and (primary := catalogue.find_primary(config_name, config_dirs)):
        below, paths = (files.stacks(primary, own_only=True)[0], paths) if paths else ([], [primary])
    stacks = [stack for path in paths for stack in files.stacks(path)] or [[]]
    parts = [layered(below + stack + typed, files) for stack in stacks]
    config = schema.build(Config, {**_shared(parts), "grids": _chosen_grids(parts)})

    stems = [path.stem for path in paths] or [Path(path).stem for grid in config.grids for path in grid.workload]
    borrowed = frozenset() if any(setting.key == "strategy" for setting in typed) else _borrowed(parts)
    return Composed("+".join(dict.fromkeys(stems)), config, list(dict.fromkeys(files.notes)), borrowed)


def _repeated_axes(typed: Sequence[Setting]) -> list[str]:
    """The last one counts, as in Hydra. But a shell also makes two of `devices={1,2}`."""
    last = {setting.key: setting.value for setting in typed if setting.key in keys.AXES}
    return [
        f"{key} is given more than once, so only the last counts: {key}={as_typed(value)}."
        for key, value in last.items()
        if value is not DEFAULT and any(setting.key == key and setting.value != value for setting in typed)
    ]


def _chosen_grids(parts: Sequence[Layered]) -> list[dict[str, Any]]:
    """`+sweep=all workload=loss` picks the grids written for `loss`. A workload with none gets them all."""
    pairs = [pair for part in parts for pair in zip(part.grids, part.written_for, strict=True)]
    at_home = {name for _, names in pairs for name in names or ()}
    chosen: list[dict[str, Any]] = []
    for grid, names in pairs:
        if names and grid["workload"]:
            kept = [path for path in grid["workload"] if workload_name(path) not in at_home - names]
            if not kept:
                continue
            grid = grid | {"workload": kept}
        if grid not in chosen:
            chosen.append(grid)
    return chosen or [grid for grid, _ in pairs]


def _borrowed(parts: Sequence[Layered]) -> frozenset[str]:
    return frozenset(
        strategy
        for part in parts
        for grid, names in zip(part.grids, part.written_for, strict=True)
        if names and not names.issubset(map(workload_name, grid["workload"]))
        for strategy in schema.words(grid["strategy"])
    )


def _shared(parts: Sequence[Layered]) -> dict[str, Any]:
    """What one sweep file sets holds for all of them."""

    def agreed(key: str, values: list[Any]) -> Any:
        given = [
            value
            for value, part in zip(values, parts, strict=True)
            if any(f"{name}.".startswith(f"{key}.") for name in part.given)
        ]
        if any(value != given[0] for value in given):
            raise UsageError(
                f"the sweeps disagree about {key}; give a plain value on the command line, or run them apart."
            )
        return (given or values)[0]

    shared = {key: agreed(key, [part.shared[key] for part in parts]) for key in parts[0].shared if key != "tracking"}
    tracking = [vars(schema.build(Tracking, part.shared["tracking"], "tracking.")) for part in parts]
    return shared | {
        "tracking": {key: agreed(f"tracking.{key}", [t.get(key) for t in tracking]) for key in tracking[0]}
    }
