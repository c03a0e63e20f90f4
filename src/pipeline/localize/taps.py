"""Changed copies of a program, to run on the real devices: with its values let out, or with a way around a line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import NamedSharding

from pipeline.localize.steps import Place
from pipeline.program import replay
from pipeline.program.bodies import CALLS, AnyJaxpr, kind_of
from pipeline.program.replay import Replay

_UNITS = ("scan", "while", "cond", "shard_map")  # nothing can be let out of these from around them


@dataclass(frozen=True)
class Tap:
    eqn: core.JaxprEqn
    around: Place
    operands: list[int]  # positions among the values that are let out
    results: list[int]


class _Placed(Replay):
    def __init__(self, around: Place, is_user_file: Callable[[str], bool]) -> None:
        self.places, self._is_user_file = [around], is_user_file

    @contextmanager
    def entered(self, eqn: core.JaxprEqn) -> Iterator[Place]:
        self.places.append(self.places[-1].within(eqn, self._is_user_file))
        try:
            yield self.places[-1]
        finally:
            self.places.pop()


class Tapping(_Placed):
    """Lets out the operands and results of the equations from the `first` on, as far as `room_bytes` reaches."""

    def __init__(self, around: Place, is_user_file: Callable[[str], bool], first: int, room_bytes: int) -> None:
        super().__init__(around, is_user_file)
        self._first, self._room_bytes, self._seen = first, room_bytes, 0
        self._values: list[jax.Array] = []
        self._positions: dict[int, int] = {}
        self.taps: list[Tap] = []
        self.has_more = False

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        return self.jaxpr(jaxpr, inputs), list(map(_summed, self._values))

    def scope(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        return self.inline(eqn, inputs)

    def equation(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        if kind_of(eqn) in CALLS:
            with self.entered(eqn):
                return super().equation(eqn, inputs)
        results = replay.bind(eqn, inputs)
        if any(isinstance(jax.typeof(value), jax.ref.AbstractRef) for value in (*inputs, *results)):
            return results  # a reference cannot be returned
        self._seen += 1
        if self._seen > self._first and not self.has_more:
            new = (jax.typeof(value) for value in (*inputs, *results) if id(value) not in self._positions)
            self._room_bytes -= sum(aval.size * aval.dtype.itemsize for aval in new)
            self.has_more = self._room_bytes < 0 and bool(self.taps)
            if not self.has_more:
                self.taps.append(Tap(eqn, self.places[-1], list(map(self._out, inputs)), list(map(self._out, results))))
        return results

    def _out(self, value: jax.Array) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self._values)
            self._values.append(value)
        return self._positions[id(value)]


class Around(_Placed):
    """One of the ways around a fault of the compiler, at the equations that `is_meant` picks."""

    def __init__(self, way: str, is_meant: Callable[[str, Place], bool], is_user_file: Callable[[str], bool]) -> None:
        super().__init__(Place(()), is_user_file)
        self._way, self._is_meant = way, is_meant

    def equation(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        with self.entered(eqn) as place:
            name = eqn.primitive.name
            if self._way == "plain_specs" or name in ("jit", "remat2") or not self._is_meant(name, place):
                return super().equation(eqn, inputs)
            if self._way == "clamp":
                array, update, *starts = inputs
                ends = (length - taken for length, taken in zip(array.shape, update.shape, strict=True))
                inputs = [array, update, *map(jnp.minimum, starts, ends)]
            else:
                inputs = list(map(_whole, inputs))
            results = replay.bind(eqn, inputs) if name in _UNITS else super().equation(eqn, inputs)
            return list(map(_whole, results)) if self._way == "whole_result" else results

    def primitive(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        named = {key: value for key, value in eqn.params.items() if isinstance(value, NamedSharding)}
        plain = {key: value.update(spec=_plain(value.spec)) for key, value in named.items()}
        return replay.bind(eqn, inputs, **(plain if self._way == "plain_specs" else {}))


def defers_sums(eqn: core.JaxprEqn) -> bool:
    """Whether it names a spec with `reduced` or `unreduced` axes."""
    return any(isinstance(v, NamedSharding) and v.spec != _plain(v.spec) for v in eqn.params.values())


def _plain(spec: jax.P) -> jax.P:
    plain: jax.P = spec.update(unreduced=frozenset(), reduced=frozenset())
    return plain


def _summed(value: jax.Array) -> Any:
    sharding = jax.typeof(value).sharding
    if sharding.spec == _plain(sharding.spec):
        return value
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(value, _plain(sharding.spec))


def _whole(value: jax.Array) -> Any:
    return jax.lax.with_sharding_constraint(value, jax.P()) if jnp.ndim(value) else value
