"""What a dtype is, and how finely it rounds."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Final, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

DType: TypeAlias = np.dtype[Any]
# No array has this type, but a GPU rounds the operands of a float32 matrix product to it, unless it is told otherwise.
TF32: Final = "tf32"
Precision: TypeAlias = DType | Literal["tf32"]


def is_key(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def float_bits(dtype: DType) -> int | None:
    """The width of a float, or of each half of a complex number; None for other types."""
    return int(jnp.finfo(dtype).bits) if jnp.issubdtype(dtype, jnp.inexact) else None


@cache
def is_low_precision(dtype: DType | None) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and int(jnp.finfo(dtype).bits) < 32


def upcast_type(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_low_precision(dtype) else dtype


@cache
def epsilon(dtype: Precision) -> float:
    return 2.0**-10 if isinstance(dtype, str) else float(jnp.finfo(dtype).eps)


def coarsest_first(types: Iterable[Precision]) -> tuple[Precision, ...]:
    return tuple(sorted(types, key=lambda dtype: (-epsilon(dtype), str(dtype))))
