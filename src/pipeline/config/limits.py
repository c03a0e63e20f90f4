"""Bounds on what a small file can grow into. Each is far above real use."""

import contextlib
import functools
import graphlib
import itertools
import re
from collections.abc import Iterable

import yaml

from pipeline.errors import UsageError

FILE_BYTES = 4 * 2**20
ALIASED_VALUES = 10_000  # that aliases add to a file
DEPTH = 50
INTERPOLATION_DEPTH = 10
USES_OF_A_FILE = 50  # by the defaults lists of one composition
COMPOSITIONS = 1_000
VARIANTS = 10_000  # of the values that go into composed parameters
INTERPOLATIONS = 10_000  # for one composition
CHARACTERS = 1_000_000  # that aliases add to a file, or that interpolations yield


_REFERENCE = re.compile(r"""\$\{\s*(?:oc\.([\w.]+):\s*(?:\$\{|['"])?)?(\.*)([\w.\[\]-]*)""")
_Path = tuple[str, ...]


def measure_yaml(text: str, path: object) -> None:
    """An alias counts as all that it stands for."""
    anchors: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int, int]] = []
    values = characters = added_values = added_characters = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in open_nodes):
                raise UsageError(f"{path} has an anchor that holds itself; write the value out.")
            more_values, more_characters = anchors.get(event.anchor, (0, 0))
            values, added_values = values + more_values, added_values + more_values
            characters, added_characters = characters + more_characters, added_characters + more_characters
        elif isinstance(event, yaml.ScalarEvent):
            if "\N{REPLACEMENT CHARACTER}" in event.value:  # in a comment it does no harm
                raise UsageError(f"{path} is not text in UTF-8; save it as UTF-8.")
            measure_text(event.value, path)
            anchors[event.anchor] = 1, len(event.value)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = open_nodes.pop()
            anchors[anchor] = values - values_before, characters - characters_before
        if len(open_nodes) > DEPTH:
            raise UsageError(f"{path} is nested more than {DEPTH} deep.")
        if added_values > ALIASED_VALUES or added_characters > CHARACTERS:
            raise UsageError(
                f"the aliases in {path} pass the limit of {ALIASED_VALUES:,} values or "
                f"{CHARACTERS:,} characters; write fewer."
            )


def measure_text(text: str, path: object) -> None:
    """OmegaConf's parser slows down steeply with the depth of an interpolation."""
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", text[text.find("${") :]))
    if "${" in text and max(itertools.accumulate(steps)) > INTERPOLATION_DEPTH:
        raise UsageError(f"{path} has an interpolation that is nested more than {INTERPOLATION_DEPTH} deep.")


class Growth:
    """What one composition's files and words would grow into, counted from their text before Hydra acts on it."""

    def __init__(self) -> None:
        self._trees: list[object] = []
        self._includers: dict[str, list[str]] = {}
        self._costs: dict[tuple[int, _Path], tuple[int, int]] = {}

    def add_includes(self, name: str, included: Iterable[str]) -> str | None:
        """Returns a file that is now included by itself, or too often."""
        for each in included:
            self._includers.setdefault(each, []).append(name)
        uses: dict[str, int] = {}
        try:
            for each in graphlib.TopologicalSorter(self._includers).static_order():
                uses[each] = sum(uses[includer] for includer in self._includers.get(each, ())) or 1
        except graphlib.CycleError:
            return name
        return next((each for each, count in uses.items() if count > USES_OF_A_FILE), None)

    def add_values(self, tree: object, where: object) -> None:
        self._trees.append(tree)
        self._costs.clear()
        if "${" not in (text := str(self._trees)):
            return
        costs = [self._cost(number, (), each) for number, each in enumerate(self._trees)]
        steps, characters = map(sum, zip(*costs, strict=True))
        if steps > INTERPOLATIONS or characters > len(text) + CHARACTERS:
            raise UsageError(
                f"with {where}, the interpolations pass the limit of {INTERPOLATIONS:,} steps or "
                f"{CHARACTERS:,} characters; write the values out."
            )

    def _cost(self, tree: int, path: _Path, node: object) -> tuple[int, int]:
        """OmegaConf resolves a reference anew at every use."""
        if (tree, path) not in self._costs:
            self._costs[tree, path] = 0, 0  # a circle is OmegaConf's to report
            parts = [self._cost(tree, (*path, name), child) for name, child in _children(node).items()]
            if not parts:
                parts = [(0, len(str(node))), *(self._referred(path, *each) for each in _REFERENCE.findall(str(node)))]
            self._costs[tree, path] = sum(steps for steps, _ in parts), sum(length for _, length in parts)
        return self._costs[tree, path]

    def _referred(self, origin: _Path, resolver: str, dots: str, key: str) -> tuple[int, int]:
        """Where a file will lie is not known yet, so any end of the path counts, in any file."""
        path = (*(origin[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
        costs = [(0, 0)]
        for (tree, node), start in itertools.product(enumerate(self._trees), range(len(path))):
            found = functools.reduce(lambda parent, name: _children(parent).get(name), path[start:], node)
            if resolver == "create" and isinstance(found, str):
                with contextlib.suppress(yaml.YAMLError):
                    measure_yaml(found, "the text given to oc.create")
            costs += [] if found is None else [self._cost(tree, path[start:], found)]
        return 1 + max(steps for steps, _ in costs), max(length for _, length in costs)


def _children(node: object) -> dict[str, object]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return {str(name): child for name, child in items}
