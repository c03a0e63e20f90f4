"""The classes of dimensions that must be sharded alike, and their names."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from pipeline.layouts.graph import FlatValue, Op, Schedule
from pipeline.program.factors import Lowering

Dimension = tuple[FlatValue | Op, int]  # of an array, or a factor of an operation


class _Sets:
    """Union-find."""

    def __init__(self) -> None:
        self._parents: dict[Dimension, Dimension] = {}

    def find(self, member: Dimension) -> Dimension:
        trail = []
        while member in self._parents:
            trail.append(member)
            member = self._parents[member]
        self._parents.update(dict.fromkeys(trail, member))
        return member

    def join(self, one: Dimension, other: Dimension) -> bool:
        one, other = self.find(one), self.find(other)
        if one != other:
            self._parents[one] = other
        return one != other


class Classes:
    """Dimensions that an operation runs over together are one class, and so are their likes in repeated layers."""

    def __init__(self, graph: Schedule, paths: Sequence[str]) -> None:
        self._graph = graph
        sets = _Sets()
        for operation in graph.operations:
            for value, axis, factor in places(operation):
                sets.join((value, axis), (operation, factor))
        _join_transforms(graph, sets)
        roots = {dimension: sets.find(dimension) for owner in self._owners() for dimension in dimensions(owner)}
        numbers = self._number(roots)
        self.of: dict[Dimension, int] = {dimension: numbers[root] for dimension, root in roots.items()}
        self.count = max(self.of.values(), default=-1) + 1
        self.reluctance = self._reluctance()
        self.by_name: dict[str, int | None] = {}  # None for a dimension of length 1
        self.names: dict[int, str] = {}
        self._name(paths)

    def _owners(self) -> list[FlatValue | Op]:
        return [*self._graph.values, *self._graph.operations]

    def _number(self, roots: dict[Dimension, Dimension]) -> dict[Dimension, int]:
        """Sets that play the same part in the same kernels get one number, unless they meet in one of them."""
        parts: dict[Dimension, set[Hashable]] = defaultdict(set)
        neighbours: dict[Dimension, set[Dimension]] = defaultdict(set)
        for operation in self._graph.operations:
            if operation.rule.lowering is Lowering.CONSTRAINED:
                met = [roots[dimension] for dimension in dimensions(operation)]
                for factor, root in enumerate(met):
                    parts[root].add((operation.name, tuple(operation.rule.inputs), factor))
                    neighbours[root].update(met)
        numbers: dict[Dimension, int] = {}
        alike: dict[Hashable, list[int]] = defaultdict(list)
        count = 0
        for root in dict.fromkeys(roots.values()):
            taken = {numbers.get(neighbour) for neighbour in neighbours.get(root, ())}
            choices = alike[frozenset(parts[root]) if root in parts else root]
            if not set(choices) - taken:
                choices.append(count)
                count += 1
            numbers[root] = next(number for number in choices if number not in taken)
        return numbers

    def _reluctance(self) -> dict[Dimension, int]:
        """Where an array has a class twice, as a table of all pairs does, which of the two to leave whole.

        Each is followed through the neighbours that also have it twice. The one that is summed over less is sharded.
        """
        doubled: set[Dimension] = set()
        for owner in self._owners():
            counts = Counter(self.of[dimension] for dimension in dimensions(owner))
            doubled.update(dimension for dimension in dimensions(owner) if counts[self.of[dimension]] > 1)
        lanes, summed = _Sets(), []
        for operation in self._graph.operations:
            for value, axis, factor in places(operation):
                if (value, axis) in doubled:
                    lanes.join((value, axis), (operation, factor))
            kept = {factor for letters in operation.rule.results for factor in letters}
            summed += [each for each in dimensions(operation) if each in doubled and each[1] not in kept]
        sums = Counter(map(lanes.find, summed))
        first: dict[Dimension, int] = {}
        for dimension in self.of:
            if dimension in doubled:
                first.setdefault(lanes.find(dimension), len(first))
        return {dimension: sums[lane := lanes.find(dimension)] * len(first) + first[lane] for dimension in doubled}

    def _name(self, paths: Sequence[str]) -> None:
        """After the input with the fewest dimensions that has the class, or else an output, or else what makes it."""
        inputs = sorted(zip(paths, self._graph.inputs, strict=True), key=lambda named: len(named[1].shape))
        outputs, seen = self._graph.outputs, Counter[str]()
        made = [("<output>" if len(outputs) == 1 else f"<output {n}>", value) for n, value in enumerate(outputs)]
        for operation in self._graph.operations:
            seen[operation.name] += 1
            made += [(f"<{operation.name} {seen[operation.name]}>", result) for result in operation.results[:1]]
        labelled = {value for _, value in [*inputs, *made]}
        rest = [value for value in self._graph.values if value.shape and value not in labelled]  # such as constants
        for label, value in [*inputs, *made, *((f"<array {n}>", value) for n, value in enumerate(rest))]:
            for axis in range(len(value.shape)):
                self.by_name[f"{label}:{axis}"] = number = self.of.get((value, axis))
                if number is not None:
                    self.names.setdefault(number, f"{label}:{axis}")


def dimensions(owner: FlatValue | Op) -> list[Dimension]:
    if isinstance(owner, Op):
        return [(owner, factor) for factor in range(len(owner.rule.factors))]
    return [(owner, axis) for axis, length in enumerate(owner.shape) if length > 1]


def places(operation: Op) -> Iterable[tuple[FlatValue, int, int]]:
    """Each array and axis that the operation runs over, with the factor."""
    rule = operation.rule
    for value, letters in zip([*operation.operands, *operation.results], [*rule.operands, *rule.results], strict=True):
        yield from ((value, axis, factor) for axis, factor in enumerate(letters) if factor is not None)


def _join_transforms(graph: Schedule, sets: _Sets) -> None:
    """All transforms of one class give one class, and its inverse transform gives the first again."""
    transforms = [operation for operation in graph.operations if operation.name == "fft"]
    pairs = [[each for each in dimensions(fft) if fft.rule.factors[each[1]].whole] for fft in transforms]
    changed = True
    while changed:
        changed = False
        partners: dict[Dimension, Dimension] = {}
        for pair in pairs:
            for one, other in zip(pair, reversed(pair), strict=True):
                changed |= sets.join(other, partners.setdefault(sets.find(one), other))
