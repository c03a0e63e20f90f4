"""Where a function that is traced for one device still has the lengths of its own mesh, as constants.

`n = jax.device_count()` and `mesh.shape["x"]` leave no mark on a trace, so only what the constant does can tell.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from pipeline import private_jax
from pipeline.program.bodies import equations
from pipeline.program.equations import Origin
from pipeline.program.flow import Flow, only_passes_on
from pipeline.program.graph import Graph, Node, Variable, flatten
from pipeline.program.meshes import axes_of
from pipeline.program.program import Program
from pipeline.program.regroup import PRODUCTS
from pipeline.program.replay import Replay, bind

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_Numbers = Mapping[int, float]  # by the id of a literal, what stands for it


def with_permutations_for_one(program: Program) -> Program:
    """A ring of any length sends a lone device its own value, and a line sends it none."""
    return _Recount({}).apply(program) if any(map(_names_other_devices, equations(program.jaxpr))) else program


def told_of_one_device(trace: Callable[[], Program | None], usual: Program) -> Program | None:
    """The program if `jax.device_count()` and its like say 1 while it is traced. None if that changes nothing."""
    with contextlib.suppress(Exception), private_jax.counting_one_device():
        if (program := trace()) and str(program.jaxpr) != str(usual.jaxpr):
            return program if [x.type for x in program.outputs] == [x.type for x in usual.outputs] else None
    return None


class DeviceCounts:
    def __init__(self, alone: Program, sharded: Program, is_user_file: Callable[[str], bool]) -> None:
        self.alone, self._lengths = alone, dict(sharded.mesh.shape)
        self._counts = {n for n in (*self._lengths.values(), sharded.mesh.size) if n > 1}
        self._graph, self._sharded = flatten(alone.jaxpr, is_user_file), flatten(sharded.jaxpr, is_user_file)
        self._flow, self._all = Flow(self._graph), list(self._graph.walk())
        self._maps = [node for node in self._all if node.name == "shard_map"]
        self._nodes = [node for each in self._maps for node in each.bodies[0].walk()]
        indices = [result for node in self._nodes if node.name == "axis_index" for result in node.results]
        self._from_index = self._flow.downstream(indices, lambda node: all(map(_is_integer, node.results)))

    def with_last_device_first(self) -> Program | None:
        """With `index == n - 1` and `index % n` as they would be for n = 1. None if it has neither."""
        return _Recount(self._of_indices).apply(self.alone) if self._of_indices else None

    def without_factors(self) -> Iterator[tuple[str | None, Program]]:
        """With 1 for the n of `x / n`, `x * (1 / n)` or `x / (len(x) * n)`: on all lines, then on each by itself."""
        by_line: dict[str | None, dict[int, float]] = {}
        for node in (node for node in self._all if node.name in ("mul", "div") and not _is_integer(node.results[0])):
            for literal in filter(_is_literal, map(self._flow.origin, node.operands)):
                if (value := self._without_count(node, literal)) is not None:
                    by_line.setdefault(node.origin.source, {})[id(literal.atom)] = value
        every = {key: value for numbers in by_line.values() for key, value in numbers.items()}
        trials = [*by_line.items(), *([(next(iter(by_line)), every)] if len(by_line) > 1 else [])]
        for line, numbers in reversed(trials):
            yield line, _Recount({**self._of_indices, **numbers}).apply(self.alone)

    def _without_count(self, node: Node, literal: Variable) -> float | None:
        """None unless the factor may hold a count of devices. A mean's own divisor does not, nor `pmean`'s 1."""
        number, theirs = self._flow.number(literal), self._their_numbers[node.origin.source]
        if not number or _among(max(number, 1 / number), {1, *self._terms(node.origin.source)}):
            return None
        rests = [1] if _among(number, theirs) else theirs
        counts = (n**power for n in self._counts for power in (1, -1))
        return next((number / count for count in counts if _among(number / count, rests)), None)

    def _terms(self, line: str | None) -> set[int]:
        """How many terms the sums have that a factor on this line may turn into a mean."""
        factors = [node for node in self._all if node.origin.source == line and node.name in ("mul", "div")]
        reached = self._flow.upstream((v for node in factors for v in node.operands), lambda n: not _terms_of(n))
        return set(filter(None, map(_terms_of, filter(None, map(self._flow.maker, reached)))))

    @cached_property
    def _their_numbers(self) -> dict[str | None, list[float]]:
        """By line, the factors in the sharded trace."""
        flow = Flow(self._sharded)
        numbers: dict[str | None, list[float]] = defaultdict(list)
        for node in (node for node in self._sharded.walk() if node.name in ("mul", "div")):
            numbers[node.origin.source] += filter(None, map(flow.number, node.operands))
        return numbers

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
        numbers: dict[int, float] = {}
        for node in (node for node in self._nodes if not self._from_index.isdisjoint(node.operands)):
            for x in filter(_is_literal, map(self._flow.origin, node.operands)) if node.name in _COMPARISONS else ():
                numbers |= {id(x.atom): 0} if (self._flow.number(x) or 0) + 1 in self._counts else {}
            if node.name == "rem":  # jnp.remainder guards its divisor
                divisors = self._flow.upstream(node.operands[1:], lambda node: node.name != "eq")
                numbers |= {id(x.atom): 1 for x in divisors if _is_literal(x) and self._flow.number(x) in self._counts}
        return numbers

    def _sharded_dimensions(self) -> Iterator[tuple[Variable, int, int]]:
        """Of each array that enters a `shard_map`, with the length of a shard on the real mesh."""
        for node in self._maps:
            for variable, spec in zip(node.bodies[0].inputs, node.eqn.params["in_specs"], strict=True):
                for dimension, entry in enumerate(spec.partitions):
                    if (ways := math.prod(self._lengths.get(axis, 1) for axis in axes_of(entry))) > 1:
                        yield variable, dimension, variable.shape[dimension] // ways

    def _fixed_offsets(self) -> Iterator[Node]:
        """`index * length`, where the length follows the mesh only if the sharded trace has another."""
        wholes = {length for node in self._maps for v in (*node.operands, *node.results) for length in v.shape}
        for node in self._nodes:
            if node.name == "mul" and _is_integer(node.results[0]) and not self._from_index.isdisjoint(node.operands):
                for number in filter(None, map(self._flow.number, node.operands)):
                    is_same = number in self._their_numbers[node.origin.source]
                    if is_same and any(number * n in wholes for n in self._counts):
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


def _terms_of(node: Node) -> int | None:
    if node.name not in ("reduce_sum", "dot_general"):
        return None
    axes = node.eqn.params.get("axes", ()) if node.name == "reduce_sum" else node.eqn.params["dimension_numbers"][0][0]
    return math.prod(node.operands[0].shape[axis] for axis in axes)


def _among(number: float, others: Collection[float]) -> bool:
    """As far as bfloat16 keeps it."""
    return any(math.isclose(number, other, rel_tol=2**-8) for other in others)


def _is_literal(variable: Variable) -> bool:
    return isinstance(variable.atom, core.Literal)


def _is_integer(variable: Variable) -> bool:
    return variable.dtype is not None and jnp.issubdtype(variable.dtype, jnp.integer)
