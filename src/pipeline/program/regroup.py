"""A program with every sum taken in parts, as if its terms lay on several devices.

Perturbed inputs barely change how a long sum rounds. This does.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pipeline.program.dtypes import float_bits
from pipeline.program.perturb import mixed
from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.replay import Replay, bind

# Sums, with the position of the operand that they are linear in.
_SUMS = {
    "reduce_sum": 0,
    "dot_general": 0,
    "conv_general_dilated": 0,
    "cumsum": 0,
    "reduce_window_sum": 0,
    "scatter-add": 2,
}
PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
EXACT = (jax.lax.Precision.HIGHEST,) * 2


def regroup(program: Program) -> Program:
    """With a last input, the number of parts."""
    parts = Leaf("parts", jax.ShapeDtypeStruct((), np.uint32))
    extended = replace(program, inputs=(*program.inputs, parts))
    return extended.computing(lambda *inputs: _Regroup(inputs[-1]).jaxpr(program.jaxpr, inputs[:-1]))


class _Regroup(Replay):
    def __init__(self, parts: Array) -> None:
        self._parts = parts

    def changes(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name in _SUMS and (float_bits(type_of(eqn.outvars[0].aval).dtype) or 0) >= 16

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        if not self.changes(eqn):
            return bind(eqn, inputs)
        position, adds_to_operand = _SUMS[eqn.primitive.name], eqn.primitive.name == "scatter-add"
        terms = inputs[position]
        owner = mixed(_positions(jnp.shape(terms)) ^ mixed(self._parts)) % self._parts

        def add_part(part: Array, total: Array) -> Array:
            own = [jnp.zeros_like(inputs[0]), *inputs[1:]] if adds_to_operand else list(inputs)
            own[position] = jnp.where(owner == part, terms, jnp.zeros_like(terms))
            return total + bind(eqn, own)[0]

        start = inputs[0] if adds_to_operand else jnp.zeros_like(bind(eqn, inputs)[0])  # of the result's whole type
        return [jax.lax.fori_loop(np.uint32(0), self._parts, add_part, start)]


def _positions(shape: tuple[int, ...]) -> Array:
    position = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        position = position * np.uint32(length % 2**32) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return position
