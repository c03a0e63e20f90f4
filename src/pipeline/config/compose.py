"""From the command line's overrides to a checked config."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pipeline.config import catalogue, keys, mistakes, schema, scripts, source
from pipeline.config.groups import Groups
from pipeline.config.resolution import Resolver
from pipeline.config.sections import Config, Tracking, workload_name
from pipeline.config.settings import DEFAULT, Setting, check, parse_override, without_hydra_keys
from pipeline.errors import UsageError


@dataclass(frozen=True)
class Composed:
    name: str
    config: Config
    notes: list[str]  # where the input may not mean what its author thought
    borrowed: frozenset[str]  # strategies and axes that a sweep lists for a workload which was then replaced


@dataclass(frozen=True)
class _Part:
    grid: dict[str, Any]
    shared: dict[str, Any]  # what is not a grid's
    written_for: set[str]  # the grid's workloads before a later setting replaced them
    given: frozenset[str]


@dataclass(frozen=True)
class Words:
    """A command line, read."""

    typed: list[Setting]
    groups: Groups
    primary: Path | None
    notes: list[str]

    def requests(self) -> Generator[source.CompositionRequest, None, None]:
        return source.requests(self.typed, self.groups, self.primary, self.notes)


def read_words(arguments: Sequence[str], config_dirs: Sequence[Path], config_name: str | None) -> Words:
    groups, notes = Groups(config_dirs), list[str]()
    settings = (setting for argument in arguments for setting in parse_override(argument, groups.own))
    typed = without_hydra_keys(settings, groups.own, notes)
    for setting in typed:
        if setting.key != "sweep" and not groups.has(setting.key):
            check(setting)
        elif setting.key in groups.own and not groups.is_chosen_by(setting.key, setting.value):
            groups.set_aside(setting)
    primary = catalogue.find_primary(config_name, config_dirs) if config_name else None
    return Words(typed, groups, primary, notes + mistakes.repeated_axes(typed))


def compose(arguments: Sequence[str], config_dirs: Sequence[Path] = (), config_name: str | None = None) -> Composed:
    words = read_words(arguments, config_dirs, config_name)
    parts: list[_Part] = []
    sweeps: list[Path] = []
    clock = OmegaConf.create()
    with source.errors_as_sentences(), contextlib.closing(words.requests()) as requests:
        for request in requests:
            parts += _parts(request.compose(), words, clock)
            sweeps += [path for path in [request.sweep] if path]
    config = schema.build(Config, {**_shared(parts), "grids": _chosen_grids(parts)})
    mistakes.check_scripts(config.grids, words.typed, words.notes)
    names = [path.stem for path in sweeps] or [name for grid in config.grids for name in grid.names]
    name = "+".join(dict.fromkeys(names))
    return Composed(name, config, list(dict.fromkeys(words.notes)), _borrowed(parts, words.typed))


def _parts(composition: source.Composition, words: Words, clock: DictConfig) -> list[_Part]:
    stack = composition.stack
    last = {setting.key: setting for setting in stack}
    at = stack.index(last["grids"]) if "grids" in last else 0
    grids = (last["grids"].grids if "grids" in last else []) or [[]]
    written = [*stack, *(s for each in stack if each.key == "grids" for grid in each.grids for s in grid)]
    if natural := {setting.key for setting in stack if setting.natural}:  # those that `build` names reach it
        paths = mistakes.workloads_named(written)
        composition.packages.update(
            natural & {name for path in paths for name in catalogue.parameters_as_written(path)}
        )
    mistakes.refuse_unknown_keys(composition, written, words.typed, words.groups)
    mistakes.leave_out_slurm_settings(composition, words.typed, words.notes)

    # What is set after `grids` holds for every grid. Typed, it does so wherever it stands.
    later = [s for position, s in enumerate(stack) if (position >= at or s.file is None) and s.key != "grids"]
    overridden = {setting.key for setting in later if setting.file or "grids" not in last or last["grids"].file}
    workloads = [setting for setting in stack if setting.key == "workload"]
    undone = [setting for setting in words.typed if setting.value is DEFAULT]
    parts = []
    for grid in grids:
        own = [s for s in grid if overridden.isdisjoint((s.key, keys.section_of(s.key)))]
        if any(setting.head == "xla_flags" for setting in own):  # these replace the sweep's, so later ones join them
            own += [setting for setting in later if setting.head == "xla_flags" and setting.key in overridden]
        ordered = [s for s in stack if s.key not in overridden] + own + [s for s in later if s.key in overridden]
        mistakes.refuse_missing_values(ordered)
        history = [s for s in workloads if s not in later] + [s for s in grid if s.key == "workload"]
        history += [s for s in workloads if s in later and "workload" in overridden]
        written_for = mistakes.workload_names(history[-2:-1] if "workload" in overridden else [])
        origin, script = map({setting.key: setting for setting in ordered}.get, ("workload", "script"))
        command = _command(script) if script and script.value is not None else None
        found: dict[str, list[str]] = {}
        for values, resolved in Resolver(composition, own, ordered, undone, clock).variants():
            if origin and (names := repr(resolved["workload"])):
                found[names] = found.get(names) or _located(resolved["workload"], origin, words.notes)
                resolved["workload"] = found[names]
            resolved["script"] = command
            shared = {key: values[key] for key in schema.readers(Config) if key != "grids"}
            parts.append(_Part(resolved, shared, written_for, frozenset(last)))
    mistakes.check_exclusions([part.grid for part in parts], written + composition.taken_back, words.groups)
    return parts


def _command(script: Setting) -> list[str]:
    return scripts.located(scripts.read_command(script.data), script.bases)


def _located(workloads: object, origin: Setting, notes: list[str]) -> list[str]:
    paths = []
    for name in [] if workloads is None else catalogue.names_or_paths("workload", workloads, origin.bases):
        path, namesake = catalogue.find_workload(name, origin.bases), origin.bases[0] / f"{name}.py"
        if catalogue.is_file(namesake) and namesake.resolve() != path:
            notes.append(f"workload={name} is the built-in one; write {name}.py for {namesake}.")
        paths.append(str(path))
    return paths


def _chosen_grids(parts: Sequence[_Part]) -> list[dict[str, Any]]:
    """`+sweep=all workload=loss` picks the grids written for `loss`. A workload with none gets them all."""
    at_home = {name for part in parts for name in part.written_for}
    chosen: dict[str, dict[str, Any]] = {}
    for part in parts:
        grid = part.grid
        if part.written_for and grid["workload"]:
            kept = [path for path in grid["workload"] if workload_name(path) not in at_home - part.written_for]
            if not kept:
                continue
            grid = grid | {"workload": kept}
        chosen.setdefault(repr(grid), grid)
    return list(chosen.values()) or [part.grid for part in parts]


def _borrowed(parts: Sequence[_Part], typed: Sequence[Setting]) -> frozenset[str]:
    asked = {".".join(setting.key.split(".")[:2]) for setting in typed} | {f"params.{s.key}" for s in typed}
    names: set[str] = set()
    for part in parts:
        if part.written_for and not part.written_for.issuperset(map(workload_name, part.grid["workload"])):
            names |= set(() if "strategy" in asked else schema.words(part.grid["strategy"]))
            names |= {f"{key}.{name}" for key in ("params", "mesh") for name in part.grid[key]} - asked
    return frozenset(names)


def _shared(parts: Sequence[_Part]) -> dict[str, Any]:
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
