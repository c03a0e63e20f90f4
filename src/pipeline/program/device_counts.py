"""Where a function that is traced for one device still has the lengths of its own mesh, as constants.

`n = jax.device_count()` and `mesh.shape["x"]` leave no mark on a trace, so only what the constant does can tell.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from pipeline.program.bodies import equations
from pipeline.program.equations import Origin
from pipeline.program.flow import Flow, only_passes_on
from pipeline.program.graph import Graph, Node, Variable, flatten
from pipeline.program.meshes import axes_of
from pipeline.program.program import Program
from pipeline.program.regroup import PRODUCTS
from pipeline.program.replay import Replay, bind

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_Numbers = Mapping[int, int]  # by the id of a literal, what stands for it


def with_permutations_for_one(program: Program) -> Program:
    """A ring of any length sends a lone device its own value, and a line sends it none."""
    return _Recount({}).apply(program) if any(map(_names_other_devices, equations(program.jaxpr))) else program


class DeviceCounts:
    def __init__(self, alone: Program, sharded: Program, is_user_file: Callable[[str], bool]) -> None:
        self._alone, self._lengths = alone, dict(sharded.mesh.shape)
        self._counts = {n for n in (*self._lengths.values(), sharded.mesh.size) if n > 1}
        self._graph, self._sharded = flatten(alone.jaxpr, is_user_file), flatten(sharded.jaxpr, is_user_file)
        self._flow, self._all = Flow(self._graph), list(self._graph.walk())
        self._maps = [node for node in self._all if node.name == "shard_map"]
        self._nodes = [node for each in self._maps for node in each.bodies[0].walk()]
        indices = [result for node in self._nodes if node.name == "axis_index" for result in node.results]
        self._from_index = self._flow.downstream(indices, lambda node: all(map(_is_integer, node.results)))

    def with_last_device_first(self) -> Program | None:
        """With `index == n - 1` and `index % n` as they would be for n = 1. None if it has neither."""
        return _Recount(self._of_indices).apply(self._alone) if self._of_indices else None

    def without_factors(self) -> Iterator[tuple[str | None, Program]]:
        """With 1 for the n of `x / n` or `x * (1 / n)`: for all at once, then for each line by itself."""
        by_line: dict[str | None, dict[int, int]] = {}
        for node in self._all:
            for literal in self._literals(node, ("mul", "div"), [*self._counts, *(1 / n for n in self._counts)]):
                if not _is_integer(node.results[0]) and not self._is_mean(node, literal):
                    by_line.setdefault(node.origin.source, {})[id(literal.atom)] = 1
        every = {key: 1 for numbers in by_line.values() for key in numbers}
        trials = [*by_line.items(), *([(next(iter(by_line)), every)] if len(by_line) > 1 else [])]
        for line, numbers in reversed(trials):
            yield line, _Recount({**self._of_indices, **numbers}).apply(self._alone)

    def fixed_length(self) -> tuple[str | None, str] | None:
        """A line that cannot be read for one device, and what it does."""
        for found, what in (
            (self._fixed_offsets(), "computes a shard's offset from a fixed length"),
            (self._first_shards(), "takes its shard to have a fixed length"),
            (self._fixed_rings(), "passes values on a fixed number of times"),
        ):
            if node := next(found, None):
                return node.origin.source, what
        return None

    @property
    def _of_indices(self) -> _Numbers:
        numbers: dict[int, int] = {}
        for node in (node for node in self._nodes if not self._from_index.isdisjoint(node.operands)):
            numbers |= {id(x.atom): 0 for x in self._literals(node, _COMPARISONS, [n - 1 for n in self._counts])}
            if node.name == "rem":  # jnp.remainder guards its divisor
                divisors = self._flow.upstream(node.operands[1:], lambda node: node.name != "eq")
                numbers |= {id(x.atom): 1 for x in divisors if _is_literal(x) and self._flow.number(x) in self._counts}
        return numbers

    def _literals(self, node: Node, names: Collection[str], values: Collection[float]) -> Iterator[Variable]:
        for operand in node.operands if node.name in names else ():
            number = self._flow.number(operand)
            if number is not None and any(math.isclose(number, value, rel_tol=2**-8) for value in values):
                yield from filter(_is_literal, [self._flow.origin(operand)])

    def _is_mean(self, node: Node, literal: Variable) -> bool:
        summed = self._flow.maker(self._flow.origin(node.operands[0]))
        if node.name != "div" or summed is None or summed.name != "reduce_sum":
            return False
        return math.prod(summed.operands[0].shape[axis] for axis in summed.eqn.params["axes"]) == self._flow.number(
            literal
        )

    def _sharded_dimensions(self) -> Iterator[tuple[Variable, int, int]]:
        """Of each array that enters a `shard_map`, with the length of a shard on the real mesh."""
        for node in self._maps:
            for variable, spec in zip(node.bodies[0].inputs, node.eqn.params["in_specs"], strict=True):
                for dimension, entry in enumerate(spec.partitions):
                    if (ways := math.prod(self._lengths.get(axis, 1) for axis in axes_of(entry))) > 1:
                        yield variable, dimension, variable.shape[dimension] // ways

    def _fixed_offsets(self) -> Iterator[Node]:
        """`index * length`, where the length follows the mesh only if the sharded trace has another."""
        theirs = Flow(self._sharded)
        same = {
            (n.origin.source, theirs.number(v)) for n in self._sharded.walk() if n.name == "mul" for v in n.operands
        }
        wholes = {length for node in self._maps for v in (*node.operands, *node.results) for length in v.shape}
        for node in self._nodes:
            if node.name == "mul" and _is_integer(node.results[0]) and not self._from_index.isdisjoint(node.operands):
                for number in filter(None, map(self._flow.number, node.operands)):
                    if (node.origin.source, number) in same and any(number * n in wholes for n in self._counts):
                        yield node

    def _first_shards(self) -> Iterator[Node]:
        """As `w[0]` does, where each device has one stage. All else that was sharded is then never read."""
        for variable, dimension, length in self._sharded_dimensions():
            readers = [node for node in self._nodes if variable in map(self._flow.origin, node.operands)]
            readers = [node for node in readers if not only_passes_on(node)]
            slices = [n for n in readers if n.name == "slice" and n.operands[0].shape == variable.shape]
            if slices == readers and all(n.eqn.params["limit_indices"][dimension] <= length for n in slices):
                yield from slices

    def _fixed_rings(self) -> Iterator[Node]:
        """A ring or a pipeline takes fewer steps on one device. A halo is exchanged as often."""
        ours, theirs = _permutes(self._graph), _permutes(self._sharded)
        for site, (count, nodes) in ours.items():
            if 1 < count == theirs.get(site, (0,))[0]:
                yield from (node for node in nodes if not self._sends_halo(node, nodes))

    def _sends_halo(self, node: Node, alike: Collection[Node]) -> bool:
        def keeps_size(maker: Node) -> bool:
            sizes = {math.prod(v.shape) for v in (*maker.operands, *maker.results)}
            return maker.name not in PRODUCTS and len(sizes - {1}) <= 1

        makers = list(filter(None, map(self._flow.maker, self._flow.upstream(node.operands, keeps_size))))
        is_cut = any(maker.name in ("slice", "dynamic_slice", "split", "gather") for maker in makers)
        return is_cut and not any(maker in alike or maker.name in PRODUCTS for maker in makers)


def _permutes(graph: Graph, times: int = 1) -> dict[Origin, tuple[int, list[Node]]]:
    """By where they are written: how often they run, and their nodes."""
    found: dict[Origin, tuple[int, list[Node]]] = {}
    for node in graph.nodes:
        inner = [_permutes(body, times * node.eqn.params.get("length", 1)) for body in node.bodies]
        for each in [{node.origin: (times, [node])}] if node.name == "ppermute" else inner:
            for origin, (count, nodes) in each.items():
                before = found.get(origin, (0, []))
                found[origin] = before[0] + count, [*before[1], *nodes]
    return found


class _Recount(Replay):
    def __init__(self, numbers: _Numbers) -> None:
        self._numbers = numbers

    def apply(self, program: Program) -> Program:
        return replace(super().apply(program), outputs=program.outputs)

    def changes(self, eqn: core.JaxprEqn) -> bool:
        return _names_other_devices(eqn) or any(id(atom) in self._numbers for atom in eqn.invars)

    def equation(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        pairs = zip(eqn.invars, inputs, strict=True)
        inputs = [jnp.full_like(x, self._numbers[id(atom)]) if id(atom) in self._numbers else x for atom, x in pairs]
        if not _names_other_devices(eqn):
            return super().equation(eqn, inputs)
        senders, receivers = map(set, zip(*eqn.params["perm"], strict=True))
        return bind(eqn, inputs, perm=((0, 0),) if senders == receivers else ())


def _names_other_devices(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "ppermute" and any(map(any, eqn.params["perm"]))


def _is_literal(variable: Variable) -> bool:
    return isinstance(variable.atom, core.Literal)


def _is_integer(variable: Variable) -> bool:
    return variable.dtype is not None and jnp.issubdtype(variable.dtype, jnp.integer)
