"""Values for a `ShapeDtypeStruct`: seeded by its position among the inputs, and the same in every layout."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from pipeline import private_jax

_SEED = 0
_INTEGERS_BELOW = 100
# NumPy fills this many in the time that a tenth of a compile takes.
_MOST_ON_HOST = 1 << 20


def fills_on_host(struct: jax.ShapeDtypeStruct) -> bool:
    return math.prod(struct.shape) <= _MOST_ON_HOST and not jnp.issubdtype(struct.dtype, jax.dtypes.prng_key)


def filled_on_host(struct: jax.ShapeDtypeStruct, position: int) -> np.ndarray[Any, Any]:
    random = np.random.default_rng([_SEED, position])
    if struct.dtype == jnp.bool_ or jnp.issubdtype(struct.dtype, jnp.integer):
        values: Any = random.integers(2 if struct.dtype == jnp.bool_ else _INTEGERS_BELOW, size=struct.shape)
    elif jnp.issubdtype(struct.dtype, jnp.complexfloating):
        values = (random.standard_normal(struct.shape) + 1j * random.standard_normal(struct.shape)) / math.sqrt(2)
    else:
        values = random.standard_normal(struct.shape)
    return np.asarray(values).astype(struct.dtype)


def lowered_filler(struct: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.stages.Lowered:
    """A function of the position, so that leaves of one shape and layout share its compile."""
    filling = jax.jit(functools.partial(_filled, struct), out_shardings=sharding)
    return lowered_with_random(filling.trace(jax.ShapeDtypeStruct((), np.uint32)))


def lowered_with_random(traced: jax.stages.Traced) -> jax.stages.Lowered:
    on_cpu = jax.default_backend() == "cpu"
    lowered: jax.stages.Lowered = private_jax.lower_with_fused_random(traced) if on_cpu else traced.lower()
    return lowered


def _filled(struct: jax.ShapeDtypeStruct, position: jax.Array) -> jax.Array:
    key, dtype = jax.random.fold_in(jax.random.key(_SEED), position), struct.dtype
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.split(key, struct.shape)
    if dtype == jnp.bool_:
        return jax.random.bernoulli(key, shape=struct.shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return jax.random.randint(key, struct.shape, 0, _INTEGERS_BELOW).astype(dtype)
    return jax.random.normal(key, struct.shape, dtype if dtype.itemsize >= 4 else jnp.float32).astype(dtype)
