"""Sweep, cluster and target files, with the files that they build on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.sweep import catalogue, keys, schema
from pipeline.sweep.overrides import without_hydra_keys
from pipeline.sweep.settings import DEFAULT, Setting, check, settings_of
from pipeline.sweep.syntax import as_typed
from pipeline.sweep.yaml_files import load_mapping

Stack = list[Setting]  # a later setting overrides an earlier one
_SELF = "_self_"


@dataclass
class ConfigFiles:
    config_dirs: Sequence[Path]
    notes: list[str] = field(default_factory=list)

    def sweeps_named(self, setting: Setting) -> list[Path]:
        if setting.value is None or setting.value is DEFAULT:
            return []
        names = catalogue.names_or_paths(setting.key, setting.value, setting.bases)
        if not names:
            raise UsageError(f"{setting.key}={as_typed(setting.value)}{setting.where} names no sweep; see `list`.")
        return [catalogue.find_config("sweep", name, self.config_dirs, setting.file) for name in names]

    def stacks(self, path: Path, chain: tuple[Path, ...] = (), *, own_only: bool = False) -> list[Stack]:
        """A stack for each sweep that the file stands for: several if it includes several."""
        if path in chain:
            raise UsageError(f"the sweep {path} includes itself.")
        content = load_mapping(path)
        layers: list[list[Stack]] = []
        for entry in _defaults(content, path):
            if entry.key == _SELF:
                own = without_hydra_keys(settings_of(content, path), self.notes)
                for included in (setting for setting in own if setting.key in ("include", "sweep")):
                    layers += [] if own_only else [self._included(included, (*chain, path))]
                own = [setting for setting in own if setting.key not in ("include", "sweep")]
                layers.append([grids_last(own)])
            elif entry.key == "sweep":
                layers += [] if own_only else [self._included(entry, (*chain, path))]
            else:
                layers.append([without_hydra_keys([entry], self.notes)])
        stacks: list[Stack] = [[]]
        for layer in layers:
            stacks = [below + above for below in stacks for above in layer or [[]]]
        return stacks

    def _included(self, setting: Setting, chain: tuple[Path, ...]) -> list[Stack]:
        return [stack for path in self.sweeps_named(setting) for stack in self.stacks(path, chain)]

    def group(self, choice: Setting, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
        """A cluster or target file over those it builds on. A site's cluster file builds on `slurm` unless it says."""
        group = choice.key
        names = catalogue.names_or_paths(group, choice.value, choice.bases)
        if len(names) != 1:
            raise UsageError(f"{group}={as_typed(choice.value)}{choice.where} must be one name; it is not an axis.")
        path = catalogue.find_config(group, names[0], self.config_dirs, choice.file)
        if path in chain:
            raise UsageError(f"{path} builds on itself.")
        content = load_mapping(path)
        if catalogue.is_built_in(path) and path.stem in ("local", "slurm"):
            return content
        parents = [str(entry).removeprefix(f"/{group}/") for entry in _entries(content) if entry != _SELF]
        if isinstance(content.get(group), dict):  # written for `# @package _global_`
            content = content.pop(group) | content
        own = settings_of({group: content}, path)
        if group == "cluster" and not parents:
            kind = next((setting.value for setting in own if setting.key == group), "slurm")
            parents = [schema.read_value("kind", kind, keys.READERS["cluster.kind"], f" in {path}")]
        merged: dict[str, Any] = {}
        for parent in parents:
            merged |= self.group(Setting(group, parent, path), (*chain, path))
        merged |= {"name": path.stem} if group == "target" else {}
        for setting in own:
            check(setting)
            _, name, *entry = keys.path_of(setting.key) if setting.key != group else (group, "kind")
            merged[name] = {**merged.get(name, {}), entry[0]: setting.value} if entry else setting.value
        return merged


def grids_last(settings: Stack) -> Stack:
    """Among the settings of one file, a grid's own override the rest."""
    return sorted(settings, key=lambda setting: setting.key == "grids")


def _entries(content: dict[str, Any]) -> list[object]:
    entries = content.pop("defaults", None) or []
    return entries if isinstance(entries, list) else [entries]


def _defaults(content: dict[str, Any], path: Path) -> Iterator[Setting]:
    """Takes Hydra's defaults list out of the content. The file's own keys come last unless it places `_self_`."""
    entries = _entries(content)
    for entry in entries if _SELF in entries else [*entries, _SELF]:
        if entry == _SELF:
            yield Setting(_SELF, None, path)
        elif isinstance(entry, str):
            name = entry.partition("@")[0].removeprefix("/").removeprefix("sweep/")
            yield from [] if name == "config" else [Setting("sweep", name, path)]
        else:
            for name, choice in schema.read_value("defaults", entry, schema.mapping, f" in {path}").items():
                group = name.partition("@")[0].removeprefix("override ").removeprefix("optional ").strip(" /").lower()
                if group not in (*keys.GROUPS, "sweep") and not group.startswith("hydra/"):
                    raise UsageError(f"`defaults` in {path} can choose a sweep, cluster or target, but not '{name}'.")
                yield from [] if choice is None else [Setting(group, choice, path)]
