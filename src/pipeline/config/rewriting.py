"""Our words and files, as the overrides and configs that mean the same to Hydra."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.override_parser.types import Quote, QuotedString

from pipeline.config import catalogue, keys, schema
from pipeline.config.groups import Groups
from pipeline.config.settings import DEFAULT, Setting, check, nested, settings_of, without_hydra_keys
from pipeline.config.syntax import as_typed, split_words
from pipeline.config.yaml_files import load_as_hydra_does, load_mapping
from pipeline.errors import UsageError

T = TypeVar("T")
NO_FLAGS = "sweep/_no_xla_flags_"  # Hydra would merge two mappings, so this stands before one that is to replace
TYPED = "_typed_/keys"  # typed values reach Hydra as its last file, so they need no spelling in its grammar


@dataclass
class Rewriter:
    """For one composition. Where the input lists alternatives, `picks` says which to take."""

    groups: Groups
    picks: list[int]
    notes: list[str]
    widths: list[int] = field(default_factory=list)  # how many there were to pick from
    wanted: dict[str, Setting] = field(default_factory=dict)  # by config path, for sweeps, clusters and targets
    typed: list[Setting] = field(default_factory=list)
    taken_back: list[Setting] = field(default_factory=list)
    _undone: list[Setting] = field(default_factory=list)

    def pick(self, options: Sequence[T]) -> T:
        self.widths.append(len(options))
        self.picks += [0] * (len(self.widths) - len(self.picks))
        return options[self.picks[len(self.widths) - 1]]

    def overrides(self, typed: Iterable[Setting]) -> list[str]:
        kept: list[Setting] = []
        for setting in typed:
            kept = self._without([setting], kept) if setting.value is DEFAULT else [*kept, setting]
            self._undone += [setting] if setting.value is DEFAULT else []
        sweeps = {self.groups.find(each): each for setting in kept for each in _sweeps(setting)}
        words = [f"+sweep={self._named(self.pick([*sweeps.values()]))}"] if sweeps else []
        self.typed = self._with_one_choice([setting for setting in kept if setting.key != "sweep"])
        for setting in filter(self.is_choice, self.typed):
            if setting.value is None:
                self._undone.append(setting)
            else:
                in_root = setting.key in (*keys.GROUPS, *self.groups.in_root)
                adds = not in_root and (setting.adds or setting.key in self.groups.own)
                option = QuotedString(str(self._option(setting)), Quote.single).with_quotes()
                words.append(f"{'+' * adds}{setting.key}={option}")
        words.append("+" + TYPED.replace("/", "="))
        nested_choices = (each.key for each in self._undone if each.key not in (*keys.GROUPS, *self.groups.own))
        return words + [f"~{key}" for key in nested_choices if self.groups.has(key)]

    def typed_values(self) -> dict[str, Any]:
        settings = [setting for setting in self.typed if not self.is_choice(setting)]
        return {"defaults": _self_entries(settings), **nested(settings)}

    def is_choice(self, setting: Setting) -> bool:
        return setting.key in keys.GROUPS or self.groups.is_chosen_by(setting.key, setting.value)

    def sweep(self, path: Path, *, natural: bool, alone: bool = False) -> tuple[dict[str, Any], list[Setting]]:
        """A file for the top of the config. In a `natural` one, what is not ours is left to Hydra as it stands."""
        content = load_mapping(path, may_be_empty=natural)
        entries = _entries(content)
        theirs = {}
        if natural:
            whole = load_as_hydra_does(path)
            theirs = {key: value for key, value in whole.items() if key in content and not keys.is_ours(key)}
            theirs = {key: value for key, value in theirs.items() if not self.groups.is_chosen_by(key, value)}
        own = settings_of({key: content[key] for key in content if key not in theirs}, path, self.groups.own)
        defaults: list[object] = []
        choices: dict[str, Setting] = {}
        settings: list[Setting] = []
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            given = own if entry == "_self_" else self._entry(entry, path, defaults)
            given = self._without(self._undone, without_hydra_keys(given, self.groups.own, self.notes))
            for setting in given:
                if not alone and (included := _sweeps(setting)):
                    defaults.append(f"/sweep/{self._named(self.pick(included))}")
            given = [s for s in given if s.key not in ("include", "sweep") and s.value is not DEFAULT]
            given = self._with_one_choice(given) if entry == "_self_" else given
            choices |= {s.key: s for s in given if s.value is not None and (entry != "_self_" or self.is_choice(s))}
            if entry == "_self_":
                settings = [setting for setting in given if not self.is_choice(setting)]
                defaults += _self_entries(settings)
        chosen = [each for each in choices.values() if all(each.key != typed.key for typed in self.typed)]
        for choice in chosen:
            overrides = choice.key in (*keys.GROUPS, *self.groups.in_root) or not choice.adds
            entry = {f"{'override ' * overrides}/{choice.key}": self._option(choice)}
            defaults.insert(len(defaults) if overrides else defaults.index("_self_"), entry)
        defaults.sort(key=lambda entry: str(entry).startswith("{'override "))  # Hydra wants those last
        as_they_are = self._without(self._undone, [Setting(*item, path, natural=True) for item in theirs.items()])
        content = {each.key: each.value for each in as_they_are} | nested(settings)
        return {"defaults": defaults, **content}, [*chosen, *as_they_are, *settings]

    def machine(self, group: str, path: Path) -> dict[str, Any]:
        """A cluster or target. A site's cluster file builds on `slurm` unless it says otherwise."""
        content = load_mapping(path)
        if catalogue.is_built_in(path) and path.stem in ("local", "slurm"):
            return content
        parents = [str(entry).removeprefix(f"/{group}/") for entry in _entries(content) if entry != "_self_"]
        if isinstance(content.get(group), dict):  # written for `# @package _global_`
            content = content.pop(group) | content
        own = settings_of({group: content}, path)
        for setting in own:
            check(setting)
        own = [replace(setting, key="cluster.kind") if setting.key == group else setting for setting in own]
        content = nested(own).get(group, {})
        if group == "cluster" and not parents:
            kind = content.get("kind", "slurm")
            parents = [schema.read_value("kind", kind, keys.READERS["cluster.kind"], f" in {path}")]
        defaults = [*(self._named(Setting(group, parent, path)) for parent in parents), "_self_"]
        return {"defaults": defaults, **({"name": path.stem} if group == "target" else {}), **content}

    def _entry(self, entry: object, path: Path, defaults: list[object]) -> Iterator[Setting]:
        """One entry of a defaults list as settings, or else straight into `defaults`."""
        if isinstance(entry, str):
            name = entry.partition("@")[0].removeprefix("/")
            if "/" in name and self.groups.file(name):
                defaults.append(f"/{keys.spelled(entry.removeprefix('/'))}")
            elif name != "config":
                yield Setting("sweep", name.removeprefix("sweep/"), path)
            return
        for written, choice in schema.read_value("defaults", entry, schema.mapping, f" in {path}").items():
            *keywords, key = written.split() or [""]
            key = keys.spelled(key.removeprefix("/"))
            group = key.partition("@")[0]
            if keys.is_ours(group):
                if group.lower() not in (*keys.GROUPS, "sweep") and not group.lower().startswith("hydra/"):
                    raise UsageError(f"`defaults` in {path} chooses among files, so it cannot set '{group}'.")
                yield from [] if choice is None else [Setting(group.lower(), choice, path)]
            elif "optional" not in keywords or "${" in str(choice) or self.groups.file(f"{group}/{choice}"):
                if not self.groups.has(group):
                    raise UsageError(f"`defaults` in {path} chooses a '{group}'; {self.groups.advice(group)}")
                yield Setting(key, choice, path, adds="override" not in keywords)

    def _with_one_choice(self, settings: list[Setting]) -> list[Setting]:
        """With one file for each group; a grid that chooses its own is composed apart. Its `grids` come last."""
        for setting in settings:
            if setting.file and not self.is_choice(setting):
                check(setting)
        last = {setting.key: setting for setting in settings}
        settings = [setting for setting in settings if setting.key != "grids"]
        grids = [last["grids"]] if "grids" in last else []
        if grids and any(self.is_choice(setting) for grid in grids[0].grids for setting in grid):
            grid = self.pick(grids[0].grids)
            grids = [replace(grids[0], value=[[setting for setting in grid if not self.is_choice(setting)]])]
            settings += [s for s in grid if self.is_choice(s) and not (s.file is None and s.key in last)]
        choices = {setting.key: setting for setting in settings if self.is_choice(setting)}
        for key, choice in choices.items():
            if key not in keys.GROUPS and choice.value is not None and all(key != each.key for each in self.typed):
                adds = choice.adds and (choice.file is None or "/" not in key)
                names = [self._option(replace(choice, value=name)) for name in split_words(choice.value)]
                choices[key] = replace(choice, value=self.pick(names), adds=adds)
        return [*choices.values(), *(setting for setting in settings if not self.is_choice(setting)), *grids]

    def _without(self, undone: Sequence[Setting], settings: Sequence[Setting]) -> list[Setting]:
        """`~key` takes the key out of the files before Hydra sees them."""
        gone = [each for each in settings if each.key != "sweep" and any(tilde.undoes(each) for tilde in undone)]
        self.taken_back += gone
        return [
            replace(each, value=[self._without(undone, grid) for grid in each.grids])
            if each.key == "grids" and each.value is not DEFAULT
            else each
            for each in settings
            if each not in gone
        ]

    def _option(self, choice: Setting) -> object:
        if choice.key in keys.GROUPS:
            return self._named(choice)
        group = choice.key.partition("@")[0]
        if isinstance(choice.value, list):
            return [self.groups.option(group, str(name), choice.where) for name in choice.value]
        return self.groups.option(group, str(choice.value), choice.where)

    def _named(self, choice: Setting) -> str:
        """A name by which Hydra can ask for a file that may lie anywhere. It is looked for only if Hydra does."""
        name = re.sub(r"\W", "_", Path(as_typed(choice.value)).stem, flags=re.A)
        name = name if re.match(r"(?!(null|true|false|inf|nan)$)[a-z]", name, re.I) else f"_{name}"
        while True:
            known = self.wanted.setdefault(f"{choice.key}/{name}", choice)
            if (known.value, known.file) == (choice.value, choice.file):
                return name
            name += "_"


def _sweeps(setting: Setting) -> list[Setting]:
    if setting.key not in (("sweep", "include") if setting.file else ("sweep",)) or setting.value in (None, DEFAULT):
        return []
    if not (names := catalogue.names_or_paths(setting.key, setting.value, setting.bases)):
        raise UsageError(f"{setting.key}={as_typed(setting.value)}{setting.where} names no sweep; see `list`.")
    return [Setting("sweep", name, setting.file) for name in names]


def _self_entries(settings: Sequence[Setting]) -> list[str]:
    return [*[f"/{NO_FLAGS}"] * any(setting.key == "xla_flags" for setting in settings), "_self_"]


def _entries(content: dict[str, Any]) -> list[object]:
    entries = content.pop("defaults", None) or []
    return entries if isinstance(entries, list) else [entries]
