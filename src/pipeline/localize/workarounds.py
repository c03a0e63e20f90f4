"""The ways around a fault of the compiler, as changed copies of a program."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import NamedSharding

from pipeline.program import replay
from pipeline.program.equations import Origin
from pipeline.program.tap import WithOrigins, plain_spec

_UNITS = ("scan", "while", "cond", "shard_map")  # worked around as a whole


class Workaround(WithOrigins):
    """Applied at the equations that `is_meant` picks."""

    def __init__(self, way: str, is_meant: Callable[[str, Origin], bool], is_user_file: Callable[[str], bool]) -> None:
        super().__init__(Origin(), is_user_file)
        self._way, self._is_meant = way, is_meant

    def equation(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        with self.entered(eqn) as origin:
            name = eqn.primitive.name
            if self._way == "plain_specs" or name in ("jit", "remat2") or not self._is_meant(name, origin):
                return super().equation(eqn, inputs)
            if self._way == "clamp":
                array, update, *starts = inputs
                ends = (length - taken for length, taken in zip(array.shape, update.shape, strict=True))
                inputs = [array, update, *map(jnp.minimum, starts, ends)]
            else:
                inputs = list(map(_replicated, inputs))
            results = replay.bind(eqn, inputs) if name in _UNITS else super().equation(eqn, inputs)
            return list(map(_replicated, results)) if self._way == "whole_result" else results

    def primitive(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        named = {key: value for key, value in eqn.params.items() if isinstance(value, NamedSharding)}
        plain = {key: value.update(spec=plain_spec(value.spec)) for key, value in named.items()}
        return replay.bind(eqn, inputs, **(plain if self._way == "plain_specs" else {}))


def defers_sums(eqn: core.JaxprEqn) -> bool:
    """Whether it names a spec with `reduced` or `unreduced` axes."""
    return any(isinstance(v, NamedSharding) and v.spec != plain_spec(v.spec) for v in eqn.params.values())


def _replicated(value: jax.Array) -> jax.Array:
    replicated: jax.Array = jax.lax.with_sharding_constraint(value, jax.P()) if jnp.ndim(value) else value
    return replicated
