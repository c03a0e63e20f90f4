"""How much a traced program does, and how much it looks like the step of a training run or a simulation."""

import math
from collections import Counter
from dataclasses import dataclass

from jax.extend import core

from pipeline.program import bodies
from pipeline.program.bodies import AnyJaxpr
from pipeline.program.equations import is_backward, shape_of

_ASSUMED_TRIPS = 8  # of a loop whose count depends on data
_SUBSTANTIAL = 8  # operations for each element of the inputs; a helper that scales or sets an array has fewer


@dataclass(frozen=True)
class Weight:
    operations: float
    trains: bool  # it has a backward pass
    iterates: bool  # it returns arrays like most of what it takes, or like its largest
    initialises: bool  # it makes far more than it takes
    elements: int  # of its inputs

    @property
    def score(self) -> float:
        """An evaluation may well have a larger batch than the step, and an initialiser more random numbers."""
        return self.operations * (100 if self.trains else 10 if self.iterates else 0.01 if self.initialises else 1)

    @property
    def is_substantial(self) -> bool:
        return self.operations >= _SUBSTANTIAL * self.elements

    @property
    def is_plainly_a_step(self) -> bool:
        return self.trains or (self.iterates and self.is_substantial)


def weigh(jaxpr: core.ClosedJaxpr) -> Weight:
    taken, given = (Counter(map(_type, side)) for side in (jaxpr.jaxpr.invars, jaxpr.jaxpr.outvars))
    inputs, outputs, kept = (
        sum(math.prod(shape) * n for (shape, _), n in c.items()) for c in (taken, given, taken & given)
    )
    return Weight(
        operations=_operations(jaxpr),
        trains=any(map(is_backward, bodies.equations(jaxpr))),
        iterates=kept > 0 and 4 * kept >= min(inputs, outputs) and 100 * kept >= inputs,
        initialises=outputs > 16 * inputs,
        elements=inputs,
    )


def _type(atom: core.Var | core.Literal) -> tuple[tuple[int, ...], object]:
    return shape_of(atom), getattr(atom.aval, "dtype", None)


def _operations(jaxpr: AnyJaxpr) -> float:
    """Of the equations that reach an output: an initialiser often traces a whole forward pass, and drops it."""
    body, total = bodies.opened(jaxpr), 0.0
    needed = set(map(id, body.outvars))
    for eqn in reversed(body.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            total += _of_equation(eqn)
    return total


def _of_equation(eqn: core.JaxprEqn) -> float:
    name, params = eqn.primitive.name, eqn.params
    largest = max((math.prod(shape_of(atom)) for atom in (*eqn.invars, *eqn.outvars)), default=0)
    inner = sum(map(_operations, core.jaxprs_in_params(params)))
    if name == "dot_general":
        summed = (shape_of(eqn.invars[0])[axis] for axis in params["dimension_numbers"][0][0])
        return 2 * math.prod(shape_of(eqn.outvars[0])) * math.prod(summed)
    if name == "conv_general_dilated":
        kernel = shape_of(eqn.invars[1])
        features: int = kernel[params["dimension_numbers"].rhs_spec[0]]
        return 2 * math.prod(shape_of(eqn.outvars[0])) * math.prod(kernel) / features
    if name == "fft":
        return 5 * largest * math.log2(max(2, math.prod(params["fft_lengths"])))
    if name == "shard_map":
        return inner * int(params["mesh"].size)
    return max(largest, inner * params.get("length", _ASSUMED_TRIPS if name == "while" else 1))
