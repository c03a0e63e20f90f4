"""A program whose loops surely end. One that runs until it converges need not, on inputs that are not the user's."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jax.extend import core

from pipeline.program.program import Leaf, Program
from pipeline.program.replay import Carry, Replay


def bounded(program: Program, tell: Callable[[np.ndarray], None]) -> Program:
    """With a last input, the most iterations of a `while_loop`. Each that ends tells how many it took."""
    most = Leaf("most", jax.ShapeDtypeStruct((), np.int32))
    extended = replace(program.without_donation(), inputs=(*program.without_donation().inputs, most))
    return extended.computing(lambda *inputs: _Bounded(inputs[-1], tell).jaxpr(program.jaxpr, inputs[:-1]))


class _Bounded(Replay):
    def __init__(self, most: Array, tell: Callable[[np.ndarray], None]) -> None:
        self._most, self._tell = most, tell

    def changes(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name == "while"

    def loop(self, goes_on: Callable[[Carry], Array], step: Callable[[Carry], Carry], start: Carry) -> Carry:
        count, *end = jax.lax.while_loop(
            lambda carry: goes_on(carry[1:]) & (carry[0] < self._most),
            lambda carry: [carry[0] + 1, *step(carry[1:])],
            [jax.numpy.zeros((), np.int32), *start],
        )
        jax.debug.callback(self._tell, count)
        return end
