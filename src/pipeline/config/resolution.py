"""From what Hydra composed to grids of plain values, with the user's groups under `params`."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pipeline.config import keys, limits, parameters, schema
from pipeline.config.grid import combinations
from pipeline.config.settings import Setting, nested
from pipeline.config.source import Composition
from pipeline.config.syntax import as_typed
from pipeline.errors import UsageError
from pipeline.wording import suggestion

_ABSENT = object()
_MEMBERS: dict[str, schema.Reader[list[Any]]] = {"mesh": parameters.axis_lengths, "env": parameters.variable_values}


def names_read(value: object) -> set[str]:
    """The keys at which interpolations in the value start."""
    return set(re.findall(r"\$\{\s*(?:oc\.[\w.]+:\s*\\?['\"]?)?\.*([\w-]+)", str(value)))


@dataclass
class Resolver:
    """For one grid. An axis that composed parameters depend on is resolved once for each of its values."""

    composition: Composition
    own: list[Setting]  # the grid's
    ordered: list[Setting]  # the whole stack, with those in the place of `grids`
    undone: Sequence[Setting]
    clock: DictConfig  # holds OmegaConf's cache, so that ${now:...} is one time for the whole sweep
    axes: dict[str, list[Any]] = field(default_factory=dict)  # by their paths in `content`
    named: dict[str, str] = field(default_factory=dict)  # the labels of those that a point is called after

    def __post_init__(self) -> None:
        self.grid, self.content = nested(self.own), dict(self.composition.content)
        self.written = {setting.key: setting for setting in self.ordered}
        self.params, self.labels = (
            {name: self.written[f"{key}.{name}"].data for name in self.content[key] | self.grid.pop(key, {})}
            for key in ("params", "labels")
        )
        self.groups = set(self.composition.packages)
        self._settle_labels()
        self.content |= {"grids": [self.grid], "params": self.params, "labels": {}}
        self.interpolations = " ".join(re.findall(r"\$\{[^}]*", str(self.content)))
        self._split_what_is_read()
        self._split_params()

    def variants(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """The whole config's values, and the grid's."""
        if (count := math.prod(map(len, self.axes.values()))) > limits.VARIANTS or not count:
            problem = f"{count:,} combinations, above the limit of {limits.VARIANTS:,}" if count else "no values"
            raise UsageError(f"{', '.join(self.axes)} give the composed parameters {problem}.")
        touched = {path.partition(".")[0] for path in self.axes} & self.content.keys()
        live = self.content if self.interpolations else {key: self.content[key] for key in touched | self.groups}
        config = OmegaConf.create(live)
        OmegaConf.copy_cache(self.clock, config)
        merges = any(isinstance(value, dict) for values in self.axes.values() for value in values)
        for combination in combinations(self.axes):
            for key in touched if merges else ():
                config[key] = self.content[key]
            for path, value in combination.items():
                OmegaConf.update(config, path, value, merge=_head(path) in self.groups)
            for name in self.groups if "params" in self.interpolations else ():
                config.params[name] = f"${{{name}}}"
            resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            values = self.content | resolved
            self._delete(values)
            yield values, self._grid(values, combination)
        OmegaConf.copy_cache(config, self.clock)

    def _settle_labels(self) -> None:
        """A folder's config holds composed values under labels. Of those and a new value, the later counts."""
        for label in [*self.labels]:
            name, own = _head(label), self.written[f"labels.{label}"]
            later = {each.key for each in self.ordered[self.ordered.index(own) :] if each.file != own.file}
            if name in later:
                self.params.pop(name, None)
            if name in later or f"params.{name}" in later:
                del self.labels[label]
            else:
                self.groups.discard(name)
        for key, option in self.composition.choices.items():
            group, _, package = key.partition("@")
            name = package if _head(package) in self.groups else group
            asked = any(each.partition("@")[0] == group for each in self.written)
            if name in self.groups or (asked and _head(name) not in self.labels.keys() - self.groups):
                self.labels[name] = option
        for key, setting in self.written.items():  # `defaults: [model: [a, b]]` merges both
            if key in self.groups and key not in self.labels and isinstance(setting.value, list):
                self.labels[key] = "+".join(map(str, setting.value))

    def _split_what_is_read(self) -> None:
        read = names_read([self.params, *(self.content[name] for name in self.groups)])
        while more := names_read([self.content.get(name) for name in read if not keys.is_ours(name)]) - read:
            read |= more
        for key, setting in self.written.items():
            value = setting.value
            if setting.head not in read | self.groups or setting.natural or key in self.composition.choices:
                continue
            if "${" in str(value) or (key in self.groups and isinstance(value, list) and key in self.labels):
                continue
            if key in ("size", "devices") or setting.head in ("mesh", "env"):
                reader = _MEMBERS.get(setting.head) or keys.READERS[key]
                self.axes[key] = schema.read_value(key, value, reader)
                if key in ("size", "devices") and isinstance(self.axes[key][0], str):
                    raise UsageError(
                        f"{key}={self.axes[key][0]} cannot be sought, since a parameter is composed from ${{{key}}}; "
                        "give numbers, or derive that parameter in the workload."
                    )
            elif not keys.is_ours(key):  # the user's own key
                several = isinstance(value, str)
                self.axes[key] = parameters.parameter_values(value) if several else [parameters.typed(value)]
                self.named |= {key: key} if setting.file is None or len(self.axes[key]) > 1 else {}
        if "devices" in read - self.written.keys():
            self.axes["devices"] = self.content["devices"]

    def _split_params(self) -> None:
        dotted = {_head(name) for name in self.params if "." in name}
        words, based = set(re.findall(r"\w+", self.interpolations)), set(self.params)
        for name in sorted(self.params, key=lambda name: name.count(".")):
            head, setting = _head(name), self.written[f"params.{name}"]
            if head in self.groups:
                path = name
                self.params[name] = self._for_group(name, self.params[name], setting)
            elif setting.unprefixed and head in names_read(self.interpolations):  # a variable, named like a group
                self.axes[name] = [
                    setting.value if type(setting.value) in (str, int) else parameters.typed(setting.value)
                ]
                del self.params[name]
                continue
            elif head in dotted or (head in words and "params" in words) or f".{head}" in self.interpolations:
                path = f"params.{name}"
            else:
                continue
            self.axes[path] = self.params.pop(name)
            if head in self.groups or (head != name and (head in self.labels or head not in based)):
                self.named[path] = name

    def _for_group(self, name: str, values: list[Any], setting: Setting) -> list[Any]:
        """Brackets hold an axis where the group's file has one value, and else are a list, as they are to Hydra."""
        if name in self.groups:
            if not all(isinstance(value, dict) for value in values):
                raise UsageError(f"{name} is composed from files here; write {name}={as_typed(setting.value)}.")
            return values
        node, current = _parent(self.content, name)
        if current is _ABSENT and not setting.adds:
            near = suggestion(name.rpartition(".")[2], map(str, node if isinstance(node, dict) else ()))
            raise UsageError(f"the chosen {_head(name)} has no key '{name}', which +{name}= would add; {near}")
        bracketed = isinstance(setting.value, list) or re.fullmatch(r"\[[^][]*\]", str(setting.value))
        flat = not any(isinstance(value, list) for value in values)
        return [values] if bracketed and flat and not isinstance(current, str | int | float | dict) else values

    def _delete(self, values: dict[str, Any]) -> None:
        for name in (each.key.removeprefix("params.") for each in self.undone if each.key.startswith("params.")):
            node, _ = _parent(values, name)
            if _head(name) in self.groups and isinstance(node, dict) and node is not values:
                node.pop(name.rpartition(".")[2], None)

    def _grid(self, values: dict[str, Any], combination: dict[str, Any]) -> dict[str, Any]:
        """A grid's keys replace the sweep's, but its sections and exclusions add to them."""
        (own,) = values["grids"]
        grid = {key: own.get(key, values[key]) for key in keys.GRID_KEYS}
        for key in ("timing", "mesh", "env"):
            outer, inner = (schema.read_value(key, each.get(key), schema.mapping) for each in (values, own))
            grid[key] = outer | inner
        rules = (schema.read_value("exclude", each.get("exclude"), keys.READERS["exclude"]) for each in (values, own))
        grid["exclude"] = [rule for each in rules for rule in each]
        grid["work"] = {unit: self.written[f"work.{unit}"].data for unit in grid["work"]}
        for path, value in combination.items():
            key, _, name = path.partition(".")
            if key in ("size", "devices", "mesh", "env"):
                grid[key] = grid[key] | {name: [value]} if name else value
        grid["params"] = {name: [values[name]] for name in sorted(self.groups)}
        for name, each in values["params"].items():
            if name not in self.groups:
                each = each if name in self.params else [each]
                is_text = "oc.env" in str(self.params.get(name))  # which holds only text
                grid["params"][name] = parameters.typed(each) if is_text else each
        grid["labels"] = dict(self.labels)
        for path, name in self.named.items():
            merged = path in self.groups and isinstance(combination[path], dict)
            parts = [f".{key}" for key in combination[path]] if merged else [""]
            grid["labels"] |= {name + part: _parent(values, path + part)[1] for part in parts}
        return grid


def _head(name: str) -> str:
    return re.split(r"[./]", name)[0]


def _parent(content: Any, path: str) -> tuple[Any, Any]:
    """What holds the path's last name, and its value there."""
    node = None
    for name in path.split("."):
        node = dict(enumerate(content)) if isinstance(content, list) else content
        by_text = {str(key): value for key, value in node.items()} if isinstance(node, dict) else {}
        content = by_text.get(name, _ABSENT)
    return node, content
