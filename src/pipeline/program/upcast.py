"""The same program with float32 in place of its narrower floats, so that rounding no longer hides an error."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pipeline.numerics.tolerance import epsilon
from pipeline.program import perturb
from pipeline.program.replay import AnyJaxpr, Replay, Value, bind, equations, with_inner

Dtype: TypeAlias = np.dtype[Any]
Constant: TypeAlias = float | tuple[int, ...]  # a number by its value, an array by its shape

_WIDE = np.dtype(np.float32)
# These depend on the bits, or call code that was written for them.
_OPAQUE = ("bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "buffer_callback", "ffi_call")
# Their jaxprs combine two scalars, and can be traced again for another type.
_COMBINING = ("scatter", "reduce", "select_and_scatter")
_FURTHEST_ROUNDING = 0.55  # of a unit in the last place


@cache
def is_narrow(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and int(jnp.finfo(dtype).bits) < 32


def narrow_types(jaxpr: AnyJaxpr) -> set[Dtype]:
    body: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return _narrow_among([*body.invars, *body.outvars, *(atom for eqn in equations(jaxpr) for atom in _atoms(eqn))])


def wide_type(dtype: Any) -> Any:
    return _WIDE if is_narrow(dtype) else dtype


@dataclass(frozen=True)
class Jolt:
    """One of a few ways to move what is still rounded in a widened program, as far as rounding may have."""

    number: int
    constants: tuple[Constant, ...]


class Widening(Replay):
    """Types coarser than all of `types` stay: to use one is a change to the computation, not its rounding."""

    def __init__(self, types: Collection[Dtype], jolt: Jolt | None = None) -> None:
        self._coarsest = max(map(epsilon, types))
        self._jolt = jolt
        # What may still be rounded, known once the function is traced.
        self.constants: set[Constant] = set()
        self.opaque: set[str] = set()

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """It takes `fn`'s arguments, and returns float32 for its narrow results."""

        def widened(*arguments: Any) -> Any:
            closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
            return self.traced(closed, jax.tree.structure(shapes))(*arguments)

        return widened

    def traced(self, jaxpr: AnyJaxpr, results: Any) -> Callable[..., Any]:
        """For a function that is traced already. Its arguments may be widened too."""
        return lambda *arguments: results.unflatten(self.jaxpr(jaxpr, list(map(self._up, jax.tree.leaves(arguments)))))

    def constant(self, value: Value) -> Value:
        dtype: Any = getattr(value, "dtype", None)
        if not self._widens(dtype):
            return value
        moved = self._jolt.constants if self._jolt else ()
        if np.ndim(value) or isinstance(value, jax.core.Tracer):
            self.constants.add(value.shape)
            return self._jolted(self._up(value), dtype) if value.shape in moved else self._up(value)
        number = float(np.asarray(value))
        fraction, exponent = np.frexp(abs(number))
        if 0.5 < fraction < 1:  # a power of two is taken to be meant
            self.constants.add(number)
        if self._jolt and number in moved:
            flips = self._jolt.number + self._jolt.number // 2 * moved.index(number)
            number += (-1) ** flips * _FURTHEST_ROUNDING * epsilon(dtype) * 2.0 ** (int(exponent) - 1)
        return np.float32(number)

    def equation(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        if eqn.primitive.name == "reduce_precision" and 2.0 ** -eqn.params["mantissa_bits"] <= self._coarsest:
            return inputs
        return super().equation(eqn, inputs) if any(map(_rounds, with_inner(eqn))) else bind(eqn, inputs)

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        holds_code = any(True for _ in core.jaxprs_in_params(eqn.params))
        if name in _OPAQUE or not eqn.outvars or (holds_code and not name.startswith(_COMBINING)):
            return self._as_it_is(eqn, inputs)
        try:
            changed = {key: self._parameter(value) for key, value in eqn.params.items()}
            if name in perturb.PRODUCTS:  # a GPU would otherwise multiply float32 in TF32
                changed["precision"] = perturb.EXACT
            results = bind(eqn, inputs, **changed)
        except (TypeError, ValueError, NotImplementedError):  # it takes narrow types only
            return self._as_it_is(eqn, inputs)
        still_narrow = any(self._widens(getattr(result, "dtype", None)) for result in results)
        return self._as_it_is(eqn, inputs) if still_narrow else results

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, np.dtype) and self._widens(value):
            return _WIDE
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        body: Any = getattr(value, "jaxpr", value)
        types = [var.aval.dtype for var in body.invars]
        scalars = [jax.ShapeDtypeStruct((), _WIDE if self._widens(dtype) else dtype) for dtype in types]
        closed = jax.make_jaxpr(lambda *values: self.jaxpr(value, values))(*scalars)
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr

    def _as_it_is(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """With its operands rounded to the types that it was written for."""
        types: list[Any] = [getattr(atom.aval, "dtype", None) for atom in eqn.invars]
        operands = [
            jax.lax.convert_element_type(self._jolted(value, dtype), dtype) if self._widens(dtype) else value
            for value, dtype in zip(inputs, types, strict=True)
        ]
        results = bind(eqn, operands)
        narrow = any(_narrow_among(_atoms(each)) for each in with_inner(eqn))
        # Floats made from bits, as random numbers are, are the same however the program is split.
        if not (narrow and eqn.outvars and any(dtype is not None and perturb.float_bits(dtype) for dtype in types)):
            return list(map(self._up, results))
        self.opaque.add(eqn.primitive.name)
        return [self._jolted(self._up(x), x.dtype) if self._widens(getattr(x, "dtype", None)) else x for x in results]

    def _jolted(self, value: Value, dtype: Dtype) -> Value:
        if self._jolt is None:
            return value
        return perturb.nudged_in_trace(jnp.asarray(value), self._jolt.number, epsilon(dtype))

    def _up(self, value: Value) -> Value:
        return jax.lax.convert_element_type(value, _WIDE) if self._widens(getattr(value, "dtype", None)) else value

    def _widens(self, dtype: Any) -> bool:
        return is_narrow(dtype) and epsilon(dtype) <= self._coarsest


def _rounds(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("reduce_precision", *perturb.PRODUCTS) or bool(_narrow_among(_atoms(eqn)))


def _atoms(eqn: core.JaxprEqn) -> list[Any]:
    return [*eqn.invars, *eqn.outvars]


def _narrow_among(atoms: Iterable[Any]) -> set[Dtype]:
    types: set[Any] = {getattr(atom.aval, "dtype", None) for atom in atoms}
    return set(filter(is_narrow, types))
