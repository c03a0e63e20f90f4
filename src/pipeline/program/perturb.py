"""Ways to round a computation differently without changing what it computes.

How far the result then moves is the computation's own rounding noise.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pipeline.program.replay import Replay, Value, bind, with_inner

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
Products = Literal["exact", "tf32"] | None
# Up to this many elements, NumPy is done before JAX has compiled.
WORTH_A_COMPILE = 1 << 20


def float_bits(dtype: Any) -> int | None:
    """The width of a float, or of each half of a complex number; None for other types."""
    return int(jnp.finfo(dtype).bits) if jnp.issubdtype(dtype, jnp.inexact) else None


def nudged(array: jax.Array, salt: int, step: float = 0.0) -> jax.Array:
    """Each value moved up or down by about `step` times itself, and at least by one unit in the last place.

    Equal values move alike and small whole numbers stay, so that ties, masks and counts keep their meaning.
    """
    if array.size > WORTH_A_COMPILE:
        return nudged_in_trace(array, salt, step)
    with np.errstate(all="ignore"):
        moved = _nudged(np, np.asarray(array).reshape(-1), np.array([salt], np.uint32), _units(array.dtype, step))
    placed: jax.Array = jax.device_put(moved.reshape(array.shape), array.sharding)
    return placed


def nudged_in_trace(array: jax.Array, salt: int, step: float) -> jax.Array:
    moved: jax.Array = _nudged_by_jax(jnp, array, np.uint32(salt), _units(array.dtype, step))
    return moved


def _units(dtype: Any, step: float) -> Any:
    info = jnp.finfo(dtype)
    return np.dtype(f"uint{info.bits}").type(max(1, step / float(info.eps)))


def _nudged(xp: ModuleType, array: Any, salt: Any, units: Any) -> Any:
    if xp.iscomplexobj(array):
        real, imaginary = (_nudged(xp, part, salt, units) for part in (array.real, array.imag))
        return xp.where(xp.isfinite(array), real + 1j * imaginary, array)
    info = jnp.finfo(array.dtype)
    bits = xp.abs(array).view(units.dtype)
    folded = (bits ^ (bits >> (info.bits // 2))).astype(np.uint32)
    up = (mixed(folded ^ mixed(salt + np.uint32(1))) >> 31 == 1) | (bits < units)
    moved = xp.copysign(xp.where(up, bits + units, bits - units).view(array.dtype), array)
    whole = (array == xp.rint(array)) & (xp.abs(array) < 2.0**info.nmant)
    return xp.where(whole | ~xp.isfinite(array) | ~xp.isfinite(moved), array, moved)


_nudged_by_jax = jax.jit(_nudged, static_argnums=0)


def has_tf32() -> bool:
    return bool(jax.default_backend() != "cpu")


def regrouped(fn: Callable[..., Any], products: Products = None) -> Callable[..., Any]:
    """`fn` with a first argument, `pieces`. Every sum is taken in that many parts, as if they lay on several devices.

    Nudged inputs barely change how a long sum rounds. This does. `products` says how to multiply float32 matrices
    where the program leaves that open.
    """
    return lambda pieces, *arguments: _Regrouping(pieces, products).function(fn)(*arguments)


class _Regrouping(Replay):
    def __init__(self, pieces: jax.Array, products: Products) -> None:
        self._pieces, self._products = pieces, products

    def equation(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        # The values in a shard_map have types that zeros made out here do not share.
        if eqn.primitive.name != "shard_map" and any(map(_is_sum, with_inner(eqn))):
            return super().equation(eqn, inputs)
        return bind(eqn, inputs)

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        if not _is_sum(eqn):
            return bind(eqn, inputs)
        changed = {}
        if self._products and eqn.primitive.name in PRODUCTS and eqn.params["precision"] != EXACT:
            changed = {"precision": EXACT}
            inputs = list(map(_in_tf32, inputs)) if self._products == "tf32" else inputs
        position, adds_to_operand = _SUMS[eqn.primitive.name], eqn.primitive.name == "scatter-add"
        terms, result = inputs[position], _result_type(eqn)
        owner = mixed(_positions(jnp.shape(terms)) ^ mixed(self._pieces)) % self._pieces

        def add_piece(piece: jax.Array, total: jax.Array) -> Value:
            own = [jnp.zeros_like(inputs[0]), *inputs[1:]] if adds_to_operand else list(inputs)
            own[position] = jnp.where(owner == piece, terms, jnp.zeros_like(terms))
            return total + bind(eqn, own, **changed)[0]

        start = inputs[0] if adds_to_operand else jnp.zeros(result.shape, result.dtype)
        return [jax.lax.fori_loop(np.uint32(0), self._pieces, add_piece, start)]


def _in_tf32(operand: Value) -> Value:
    return jax.lax.reduce_precision(operand, 8, 10) if operand.dtype == np.float32 else operand


def _is_sum(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _SUMS and (float_bits(_result_type(eqn).dtype) or 0) >= 16


def _result_type(eqn: core.JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _positions(shape: tuple[int, ...]) -> jax.Array:
    position = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        position = position * np.uint32(length % 2**32) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return position


def mixed(bits: Any) -> Any:
    """A hash of arrays of uint32 (the finaliser of MurmurHash3). Unlike jax.random, it needs no temporaries."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
