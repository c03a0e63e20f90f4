"""Values moved as far as rounding may move them. How far a result then moves is its own rounding noise."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Up to this many elements, NumPy is done before JAX has compiled.
WORTH_A_COMPILE = 1 << 20


def perturbed(array: jax.Array, salt: int, step: float = 0.0, *, keep_whole: bool = True) -> jax.Array:
    """Each value moved up or down by about `step` times itself, and at least by one unit in the last place.

    Equal values move alike, and 0 and 1 stay, so that ties and masks keep their meaning. So do counts, if `keep_whole`.
    """
    if array.size > WORTH_A_COMPILE:
        return perturbed_in_trace(array, salt, step, keep_whole=keep_whole)
    with np.errstate(all="ignore"):
        flat = np.asarray(array).reshape(-1)
        moved = _moved(np, keep_whole, flat, np.array([salt], np.uint32), _units(array.dtype, step))
    placed: jax.Array = jax.device_put(moved.reshape(array.shape), array.sharding)
    return placed


def perturbed_in_trace(array: jax.Array, salt: int, step: float, *, keep_whole: bool = True) -> jax.Array:
    moved: jax.Array = _moved_by_jax(jnp, keep_whole, array, np.uint32(salt), _units(array.dtype, step))
    return moved


def _units(dtype: Any, step: float) -> Any:
    info = jnp.finfo(dtype)
    return np.dtype(f"uint{info.bits}").type(max(1, step / float(info.eps)))


def _moved(xp: ModuleType, keep_whole: bool, array: Any, salt: Any, units: Any) -> Any:
    if xp.iscomplexobj(array):
        real, imaginary = (_moved(xp, keep_whole, part, salt, units) for part in (array.real, array.imag))
        return xp.where(xp.isfinite(array), real + 1j * imaginary, array)
    info = jnp.finfo(array.dtype)
    bits = xp.abs(array).view(units.dtype)
    folded = (bits ^ (bits >> (info.bits // 2))).astype(np.uint32)
    up = (mixed(folded ^ mixed(salt + np.uint32(1))) >> 31 == 1) | (bits < units)
    moved = xp.copysign(xp.where(up, bits + units, bits - units).view(array.dtype), array)
    whole = (array == xp.rint(array)) & (xp.abs(array) < (2.0**info.nmant if keep_whole else 2))
    return xp.where(whole | ~xp.isfinite(array) | ~xp.isfinite(moved), array, moved)


_moved_by_jax = jax.jit(_moved, static_argnums=(0, 1))


def mixed(bits: Any) -> Any:
    """A hash of arrays of uint32 (the finaliser of MurmurHash3). Unlike jax.random, it needs no temporaries."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
