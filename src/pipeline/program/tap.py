"""A program that also returns the operands and results of its equations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax
from jax import Array
from jax.extend import core
from jax.sharding import PartitionSpec

from pipeline.program.bodies import CALLS, kind_of
from pipeline.program.equations import Origin
from pipeline.program.meshes import replacing_mesh
from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.replay import Replay, bind


@dataclass(frozen=True)
class Tap:
    """Control flow or a `shard_map` has one as a whole, since nothing can be returned from inside it."""

    eqn: core.JaxprEqn
    origin: Origin
    operands: list[int]  # positions among the outputs that were added
    results: list[int]


@dataclass(frozen=True)
class Tapped:
    program: Program
    taps: list[Tap]
    has_more: bool  # there was no room for the rest


def tap(program: Program, first: int, room_bytes: int, caller: Origin, is_user_file: Callable[[str], bool]) -> Tapped:
    """The equations from the `first` on, as far as `room_bytes` reaches, and at least one."""
    tapping = _Tapping(caller, is_user_file, first, room_bytes)

    def run(*inputs: Array) -> list[Array]:
        results = tapping.jaxpr(program.jaxpr, inputs)
        return [*results, *map(_reduced, tapping.values)]

    with replacing_mesh(program.mesh):
        jaxpr = jax.make_jaxpr(run)(*(leaf.struct() for leaf in program.inputs))
    added = [Leaf(f"taps[{n}]", type_of(aval)) for n, aval in enumerate(jaxpr.out_avals[len(program.outputs) :])]
    out_tree = jax.tree_util.treedef_tuple([program.out_tree, jax.tree.structure(added)])
    tapped = replace(program, jaxpr=jaxpr, outputs=(*program.outputs, *added), out_tree=out_tree)
    return Tapped(tapped, tapping.taps, tapping.has_more)


class WithOrigins(Replay):
    def __init__(self, caller: Origin, is_user_file: Callable[[str], bool]) -> None:
        self._origin, self._is_user_file = caller, is_user_file

    @contextmanager
    def entered(self, eqn: core.JaxprEqn) -> Iterator[Origin]:
        caller, self._origin = self._origin, self._origin.within(eqn, self._is_user_file)
        try:
            yield self._origin
        finally:
            self._origin = caller


class _Tapping(WithOrigins):
    def __init__(self, caller: Origin, is_user_file: Callable[[str], bool], first: int, room_bytes: int) -> None:
        super().__init__(caller, is_user_file)
        self._first, self._room_bytes, self._seen = first, room_bytes, 0
        self._positions: dict[int, int] = {}
        self.values: list[Array] = []
        self.taps: list[Tap] = []
        self.has_more = False

    def scope(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        return self.inline(eqn, inputs)

    def equation(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        if kind_of(eqn) in CALLS:
            with self.entered(eqn):
                return super().equation(eqn, inputs)
        results = bind(eqn, inputs)
        if any(isinstance(jax.typeof(value), jax.ref.AbstractRef) for value in (*inputs, *results)):
            return results  # a reference cannot be returned
        self._seen += 1
        if self._seen > self._first and not self.has_more:
            new = (jax.typeof(value) for value in (*inputs, *results) if id(value) not in self._positions)
            self._room_bytes -= sum(aval.size * aval.dtype.itemsize for aval in new)
            self.has_more = self._room_bytes < 0 and bool(self.taps)
            if not self.has_more:
                origin = self._origin.within(eqn, self._is_user_file)
                self.taps.append(Tap(eqn, origin, list(map(self._out, inputs)), list(map(self._out, results))))
        return results

    def _out(self, value: Array) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.values)
            self.values.append(value)
        return self._positions[id(value)]


def plain_spec(spec: PartitionSpec) -> PartitionSpec:
    """With no `reduced` or `unreduced` axes."""
    plain: PartitionSpec = spec.update(unreduced=frozenset(), reduced=frozenset())
    return plain


def _reduced(value: Array) -> Array:
    sharding = jax.typeof(value).sharding
    if sharding.spec == plain_spec(sharding.spec):
        return value
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        total: Array = jax.sharding.reshard(value, plain_spec(sharding.spec))
    return total
