"""Ways to round a computation differently without changing what it computes.

How far the result then moves is the computation's own rounding noise.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np

# Sums, with the position of the operand that they are linear in.
_SUMS = {
    "reduce_sum": 0,
    "dot_general": 0,
    "conv_general_dilated": 0,
    "cumsum": 0,
    "reduce_window_sum": 0,
    "scatter-add": 2,
}


def float_bits(dtype: Any) -> int | None:
    """The width of a float, or of each half of a complex number; None for other types."""
    return int(jnp.finfo(dtype).bits) if jnp.issubdtype(dtype, jnp.inexact) else None


@jax.jit
def nudged(array: jax.Array, salt: jax.Array) -> jax.Array:
    """Each value moved up or down by one unit in the last place.

    Equal values move alike and small whole numbers stay, so that ties, masks and counts keep their meaning.
    """
    if jnp.iscomplexobj(array):
        return jax.lax.complex(nudged(array.real, salt), nudged(array.imag, salt))
    info = jnp.finfo(array.dtype)
    bits = jax.lax.bitcast_convert_type(jnp.abs(array), np.dtype(f"uint{info.bits}"))
    folded = (bits ^ (bits >> (info.bits // 2))).astype(jnp.uint32)
    up = _mixed(folded ^ _mixed(salt)) >> 31 == 1
    moved = jnp.copysign(jax.lax.bitcast_convert_type(jnp.where(up, bits + 1, bits - 1), array.dtype), array)
    whole = (array == jnp.round(array)) & (jnp.abs(array) < 2.0**info.nmant)
    return jnp.where(whole | ~jnp.isfinite(array) | ~jnp.isfinite(moved), array, moved)


def regrouped(fn: Callable[..., Any], pieces: int, salt: int) -> Callable[..., Any]:
    """`fn` with every sum taken in `pieces` parts that are then added, as it is when its terms lie on several devices.

    Nudged inputs barely change how a long sum or a cast to bfloat16 rounds. This does.
    """

    def run(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(closed, pieces, salt))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _rewritten(value: Any, pieces: int, salt: int) -> Any:
    """A jaxpr with its sums replaced; or a parameter, with the jaxprs in it rewritten."""
    if type(value) is tuple:
        return tuple(_rewritten(item, pieces, salt) for item in value)
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_rewritten_equation(eqn, pieces, salt) for eqn in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr, pieces, salt))
    return value


def _rewritten_equation(eqn: Any, pieces: int, salt: int) -> Any:
    name = eqn.primitive.name
    if name == "shard_map":  # its values have types that a function traced out here does not share
        return eqn
    if name not in _SUMS or float_bits(eqn.outvars[0].aval.dtype) is None:
        return eqn.replace(params={key: _rewritten(value, pieces, salt) for key, value in eqn.params.items()})

    def in_pieces(*operands: jax.Array) -> jax.Array:
        terms = operands[_SUMS[name]]
        owner = _mixed(_positions(terms.shape) ^ _mixed(jnp.uint32(salt))) % pieces

        def add_piece(piece: jax.Array, total: jax.Array) -> jax.Array:
            own = list(operands)
            if name == "scatter-add":
                own[0] = jnp.zeros_like(own[0])
            own[_SUMS[name]] = jnp.where(owner == piece.astype(jnp.uint32), terms, jnp.zeros_like(terms))
            part: jax.Array = eqn.primitive.bind(*own, **eqn.params)
            return total + part

        result = eqn.outvars[0].aval
        start = operands[0] if name == "scatter-add" else jnp.zeros(result.shape, result.dtype)
        total: jax.Array = jax.lax.fori_loop(0, pieces, add_piece, start)
        return total

    structs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in eqn.invars]
    (call,) = jax.make_jaxpr(jax.jit(in_pieces))(*structs).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _positions(shape: tuple[int, ...]) -> jax.Array:
    position = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        position = position * np.uint32(length % 2**32) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return position


def _mixed(bits: jax.Array) -> jax.Array:
    """An integer hash (the finaliser of MurmurHash3). Unlike jax.random, it needs no temporaries."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
