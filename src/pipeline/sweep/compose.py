"""Composing the config with Hydra: defaults, then cluster and target files, the sweep file, the command line."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline import resources
from pipeline.errors import UsageError
from pipeline.sweep import catalogue, schema
from pipeline.sweep.config import Config, Grid
from pipeline.sweep.overrides import Override
from pipeline.sweep.yaml_files import load_mapping

_GROUPS = ("cluster", "target")
_GRID_KEYS = tuple(field.name for field in dataclasses.fields(Grid))
_CHOSEN = "_chosen"  # the name under which a file that we have read is handed to Hydra


@dataclasses.dataclass(frozen=True)
class Composed:
    name: str
    config: Config
    shown: DictConfig  # what `--cfg job` prints


def compose(arguments: Sequence[str], config_dirs: Sequence[Path] = ()) -> Composed:
    overrides = [Override.parse(argument) for argument in arguments]
    names = [name for o in overrides if o.key == "sweep" and o.value for name in _sweep_names(o.value)]
    overrides = [override for override in overrides if override.key != "sweep"]
    files = [catalogue.find_config("sweep", name, config_dirs, Path.cwd()) for name in names]
    sweeps = {path: content for file in files for path, content in _with_included(file, config_dirs, ())}

    with hydra.initialize_config_dir(str(resources.CONF), version_base="1.3"):
        parts = [_compose_one(path, content, overrides, config_dirs) for path, content in sweeps.items()]
        parts = parts or [_compose_one(None, {}, overrides, config_dirs)]
    settings = _merged_settings([part.settings for part in parts], [part.own_keys for part in parts])
    grids = _chosen_grids([grid for part in parts for grid in part.grids], overrides)
    config = schema.build(Config, {**settings, "grids": grids})

    stems = [path.stem for path in files] or [Path(path).stem for grid in config.grids for path in grid.workload]
    shown = parts[0].config if len(parts) == 1 else OmegaConf.create({**settings, "grids": grids})
    return Composed("+".join(dict.fromkeys(stems)), config, shown)


@dataclasses.dataclass(frozen=True)
class _Part:
    """One sweep file, composed."""

    config: DictConfig
    settings: dict[str, Any]
    grids: list[dict[str, Any]]
    own_keys: frozenset[str]


def _sweep_names(value: str) -> list[str]:
    return [value] if Path(value).is_file() else schema.read_value("sweep", value, schema.names)


def _with_included(
    path: Path, config_dirs: Sequence[Path], chain: tuple[Path, ...]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    if path in chain:
        raise UsageError(f"the sweep {path} includes itself.")
    content = load_mapping(path)
    if "include" not in content:
        yield path, content
        return
    if len(content) > 1:
        raise UsageError(f"{path} has `include`, so it can hold no other key; put those in a file that it includes.")
    for name in schema.read_value("include", content["include"], schema.names):
        included = catalogue.find_config("sweep", name, config_dirs, path.parent)
        yield from _with_included(included, config_dirs, (*chain, path))


def _compose_one(
    path: Path | None, content: dict[str, Any], overrides: Sequence[Override], config_dirs: Sequence[Path]
) -> _Part:
    base = path.parent if path else Path.cwd()
    choices = {group: (name, base) for group, name in _group_choices(content, path).items()}
    choices |= {o.key: (o.value, Path.cwd()) for o in overrides if o.key in _GROUPS and o.value}
    typed = [override for override in overrides if override.key not in _GROUPS]
    cluster = _group_content("cluster", *choices.get("cluster", ("local", base)), config_dirs)
    target = _group_content("target", *choices.get("target", ("cpu", base)), config_dirs)
    slurm_keys = load_mapping(resources.CONF / "cluster" / "slurm.yaml")

    defaults = load_mapping(resources.CONF / "config.yaml")
    del defaults["defaults"]
    schema.refuse_unknown_keys(content, [*defaults, *_GROUPS], where=f" in {path}")
    if isinstance(content.get("cluster"), dict) and cluster["kind"] == "local":
        # A file that holds SLURM settings can still be tried on this machine.
        content["cluster"] = {k: v for k, v in content["cluster"].items() if k in cluster or k not in slurm_keys}
    for override in typed:
        override.check({**defaults, "cluster": cluster, "target": target}, slurm_keys)
        if override.key == "xla_flags":  # Hydra would merge the two mappings
            content.pop("xla_flags", None)

    try:
        store = ConfigStore.instance()
        store.store(_CHOSEN, cluster, group="cluster")
        store.store(_CHOSEN, target, group="target")
        store.store(_CHOSEN, content, group="sweep", package="_global_")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Hydra's own deprecations are nothing that a user can act on
            chosen = [f"cluster={_CHOSEN}", f"target={_CHOSEN}", f"+sweep={_CHOSEN}"]
            config = hydra.compose("config", chosen + [override.for_hydra() for override in typed])
            resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0].rstrip(".")
        raise UsageError(f"cannot compose the config{f' of {path}' if path else ''}: {cause}.") from None

    resolved = defaults | resolved  # `~key` goes back to the default
    common = {name: resolved.pop(name) for name in _GRID_KEYS}
    grids = _grids(resolved.pop("grids"), common, typed, [base, Path.cwd()])
    if any(override.key == "workload" for override in typed):
        for grid, own in zip(grids, content.get("grids") or [content], strict=False):
            grid["own_workload"] = _located(own.get("workload", content.get("workload")), [base], strict=False)
    return _Part(config, resolved, grids, frozenset(content) | frozenset(choices))


def _group_choices(content: dict[str, Any], path: Path | None) -> dict[str, str]:
    """Takes `cluster: slurm`, and Hydra's `defaults: [override /cluster: slurm]`, out of a sweep file."""
    choices = {}
    for entry in content.pop("defaults", None) or []:
        if entry == "_self_":
            continue
        group = str(next(iter(entry))).removeprefix("override").strip(" /") if isinstance(entry, dict) else None
        if group not in _GROUPS:
            raise UsageError(f"`defaults` in {path} can choose only cluster and target, not {entry}; see `include`.")
        choices[group] = str(next(iter(entry.values())))
    for group in _GROUPS:
        if isinstance(content.get(group), str):
            choices[group] = content.pop(group)
    if isinstance(content.get("cluster"), dict) and "kind" in content["cluster"]:
        choices["cluster"] = str(content["cluster"].pop("kind"))
    return choices


def _group_content(group: str, name: str, base: Path, config_dirs: Sequence[Path]) -> dict[str, Any]:
    """A cluster or target file over those it builds on. A site's cluster file builds on `slurm` unless it says."""
    path = catalogue.find_config(group, name, config_dirs, base)
    content = load_mapping(path)
    if isinstance(content.get(group), dict):  # written for `# @package _global_`
        content = content.pop(group) | content
    parents = [str(entry) for entry in content.pop("defaults", None) or [] if entry != "_self_"]
    if group == "cluster" and not parents and not path.is_relative_to(resources.CONF):
        parents = [str(content.get("kind", "slurm"))]
    if path.stem in parents:
        raise UsageError(f"{path} builds on its own name; rename it.")
    inherited: dict[str, Any] = {}
    for parent in parents:
        inherited |= _group_content(group, parent.removeprefix(f"/{group}/"), path.parent, config_dirs)
    if group == "cluster" and parents:
        schema.refuse_unknown_keys(content, inherited, where=f" in {path}")
    return inherited | content


def _grids(
    listed: object, common: dict[str, Any], typed: Sequence[Override], bases: Sequence[Path]
) -> list[dict[str, Any]]:
    """Each grid's own keys over the file's, and the command line's over both."""
    if not isinstance(listed, list) or not all(isinstance(own, dict) for own in listed):
        raise UsageError("grids must be a list of mappings, each with keys such as workload, devices and size.")
    typed_keys = {override.key for override in typed}
    grids = []
    for own in listed or [{}]:
        schema.refuse_unknown_keys(own, _GRID_KEYS, where=" in grids")
        grid = copy.deepcopy(common) | {k: v for k, v in own.items() if k not in typed_keys and k != "timing"}
        timing = schema.read_value("timing", own.get("timing"), schema.mapping)
        if timing and isinstance(grid["timing"], dict):
            grid["timing"] |= {k: v for k, v in timing.items() if f"timing.{k}" not in typed_keys}
        if "exclude" in own and isinstance(common["exclude"], list) and "exclude" not in typed_keys:
            grid["exclude"] = common["exclude"] + (
                own["exclude"] if isinstance(own["exclude"], list) else [own["exclude"]]
            )
        grid["workload"] = _located(grid["workload"], [Path.cwd()] if "workload" in typed_keys else bases)
        grids.append(grid)
    return grids


def _located(workloads: object, bases: Sequence[Path], *, strict: bool = True) -> list[str]:
    if workloads is None:
        return []
    try:
        return [str(catalogue.find_workload(n, bases)) for n in schema.read_value("workload", workloads, schema.names)]
    except UsageError:
        if strict:
            raise
        return []


def _chosen_grids(grids: list[dict[str, Any]], overrides: Sequence[Override]) -> list[dict[str, Any]]:
    """`+sweep=all workload=loss` picks the grids written for `loss`. A workload with none gets them all."""
    own = [grid.pop("own_workload", []) for grid in grids]
    if not any(override.key == "workload" for override in overrides):
        return grids
    at_home = {path for paths in own for path in paths}
    for grid, paths in zip(grids, own, strict=True):
        grid["workload"] = [path for path in grid["workload"] if path in paths or path not in at_home]
    return [grid for grid in grids if grid["workload"]] or grids


def _merged_settings(settings: Sequence[dict[str, Any]], own_keys: Sequence[frozenset[str]]) -> dict[str, Any]:
    merged = dict(settings[0])
    for name in merged:
        given = [values[name] for values, keys in zip(settings, own_keys, strict=True) if name in keys]
        if any(value != given[0] for value in given):
            raise UsageError(f"the sweep files disagree about {name}; give it on the command line, or run them apart.")
        merged[name] = given[0] if given else merged[name]
    return merged
