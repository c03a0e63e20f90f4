"""The same program with float32 in place of its low-precision floats, so that rounding no longer hides an error."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pipeline import private_jax
from pipeline.program import perturb
from pipeline.program.bodies import AnyJaxpr, equations, opened, with_inner
from pipeline.program.dtypes import TF32, DType, Precision, epsilon, float_bits, is_low_precision
from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.regroup import EXACT, PRODUCTS
from pipeline.program.replay import Replay, bind

Constant: TypeAlias = float | tuple[int, ...]  # a number by its value, an array by its shape

_FLOAT32 = np.dtype(np.float32)
# These depend on the bits, or call code that was written for them.
_OPAQUE: tuple[str, ...] = (
    "bitcast_convert_type",
    "nextafter",
    "pure_callback",
    "io_callback",
    "buffer_callback",
    "ffi_call",
    "debug_",
)
_FURTHEST_ROUNDING = 0.55  # of a unit in the last place


def low_precision_types(jaxpr: AnyJaxpr) -> set[Precision]:
    body = opened(jaxpr)
    atoms = [*body.invars, *body.outvars, *(atom for eqn in equations(jaxpr) for atom in _atoms(eqn))]
    types: set[Precision] = {*_low_precision_among(atoms)}
    if any(map(_may_round_operands, equations(jaxpr))) and has_tf32():
        types.add(TF32)
    return types


def _may_round_operands(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in PRODUCTS or eqn.params["precision"] == EXACT:
        return False
    return any(float_bits(type_of(atom.aval).dtype) == 32 for atom in eqn.invars)


@cache
def has_tf32() -> bool:
    """Whether float32 matrices are multiplied more coarsely here, as some processors can be set to do too."""
    if jax.default_backend() != "cpu":
        return True
    matrix = np.eye(8, dtype=np.float32) * np.float32(1 + 2**-20)
    with jax.set_mesh(None), jax.default_device(jax.local_devices()[0]):
        return bool(np.asarray(jax.lax.dot(matrix, matrix))[0, 0] == 1)


@dataclass(frozen=True)
class Perturbation:
    """One of a few ways to move what is still rounded in an upcast program, as far as rounding may have."""

    number: int
    constants: tuple[Constant, ...]


class Upcast(Replay):
    """Types coarser than all of `types` stay: to use one is a change to the computation, not its rounding."""

    def __init__(self, types: Collection[Precision], perturbation: Perturbation | None = None) -> None:
        self._coarsest = max(map(epsilon, types))
        self._perturbation = perturbation
        self.key = self._coarsest, perturbation  # equal for two that do the same
        # What may still be rounded, known once the function is traced.
        self.constants: set[Constant] = set()
        self.opaque: set[str] = set()

    def apply(self, program: Program, *, inputs: bool = False) -> Program:
        """With `inputs` it also takes float32 for them, so that they can move by less than their own type allows."""
        taking = replace(program, inputs=tuple(map(self._taken, program.inputs))) if inputs else program
        return taking.without_donation().computing(lambda *given: self.jaxpr(program.jaxpr, list(map(self._up, given))))

    def _taken(self, leaf: Leaf) -> Leaf:
        return replace(leaf, type=leaf.type.update(dtype=_FLOAT32)) if self._upcasts(leaf.type.dtype) else leaf

    def constant(self, value: Array) -> Array:
        dtype: Any = getattr(value, "dtype", None)
        if not self._upcasts(dtype):
            return value
        moved = self._perturbation.constants if self._perturbation else ()
        if np.ndim(value) or isinstance(value, jax.core.Tracer):
            self.constants.add(value.shape)
            return self._perturbed(self._up(value), dtype) if value.shape in moved else self._up(value)
        number = float(np.asarray(value))
        fraction, exponent = np.frexp(abs(number))
        if 0.5 < fraction < 1:  # a power of two is taken to be meant
            self.constants.add(number)
        if self._perturbation and number in moved:
            flips = self._perturbation.number + self._perturbation.number // 2 * moved.index(number)
            number += (-1) ** flips * _FURTHEST_ROUNDING * epsilon(dtype) * 2.0 ** (int(exponent) - 1)
        return cast(Array, np.float32(number))

    def changes(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name in ("reduce_precision", *PRODUCTS) or bool(_low_precision_among(_atoms(eqn)))

    def aval(self, aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        upcast: jax.core.ShapedArray = aval.update(dtype=_FLOAT32) if self._upcasts(aval.dtype) else aval
        return upcast

    def parameter(self, value: object) -> object:
        return _FLOAT32 if isinstance(value, np.dtype) and self._upcasts(value) else super().parameter(value)

    def kernel(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        return self._as_it_is(eqn, inputs)

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if name == "reduce_precision" and 2.0 ** -eqn.params["mantissa_bits"] <= self._coarsest:
            return inputs
        # A vendor's kernel, such as cuDNN's attention, accepts float32 when it is traced, but not when it is lowered.
        if name.startswith(_OPAQUE) or not private_jax.is_core_primitive(eqn.primitive):
            return self._as_it_is(eqn, inputs)
        try:
            changed = {key: self.parameter(value) for key, value in eqn.params.items()}
            if name in PRODUCTS:  # a GPU would otherwise multiply float32 in TF32
                changed["precision"] = EXACT
            results = bind(eqn, inputs, **changed)
        except (TypeError, ValueError, NotImplementedError):  # it takes low-precision types only
            return self._as_it_is(eqn, inputs)
        still_low = any(self._upcasts(getattr(result, "dtype", None)) for result in results)
        return self._as_it_is(eqn, inputs) if still_low else results

    def _as_it_is(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        """With its operands rounded to the types that it was written for."""
        types: list[Any] = [getattr(atom.aval, "dtype", None) for atom in eqn.invars]
        operands = [
            jax.lax.convert_element_type(self._perturbed(value, dtype), dtype) if self._upcasts(dtype) else value
            for value, dtype in zip(inputs, types, strict=True)
        ]
        results = bind(eqn, operands)
        is_low_precision = any(_low_precision_among(_atoms(each)) for each in with_inner(eqn))
        # Floats made from bits, as random numbers are, are the same however the program is split.
        if not (is_low_precision and eqn.outvars and any(dtype is not None and float_bits(dtype) for dtype in types)):
            return list(map(self._up, results))
        self.opaque.add(eqn.primitive.name)
        return [
            self._perturbed(self._up(x), x.dtype) if self._upcasts(getattr(x, "dtype", None)) else x for x in results
        ]

    def _perturbed(self, value: Array, dtype: DType) -> Array:
        if self._perturbation is None:
            return value
        return perturb.perturbed_in_trace(jnp.asarray(value), self._perturbation.number, epsilon(dtype))

    def _up(self, value: Array) -> Array:
        return jax.lax.convert_element_type(value, _FLOAT32) if self._upcasts(getattr(value, "dtype", None)) else value

    def _upcasts(self, dtype: Any) -> bool:
        return is_low_precision(dtype) and epsilon(dtype) <= self._coarsest


def _atoms(eqn: core.JaxprEqn) -> list[Any]:
    return [*eqn.invars, *eqn.outvars]


def _low_precision_among(atoms: Iterable[Any]) -> set[DType]:
    types: set[Any] = {getattr(atom.aval, "dtype", None) for atom in atoms}
    return set(filter(is_low_precision, types))
