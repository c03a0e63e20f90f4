"""The one place that uses JAX's private interfaces."""

import functools
from typing import Any

import jax
from jaxlib import _jax

# Fewer values than this are keys being split. A long chain of those, unrolled, takes XLA half a minute to compile.
_FEWEST_UNROLLED = 9


def bind_cpu_collectives_to(address: str) -> None:
    """Gloo listens on whatever the host's name resolves to, and JAX has no setting for that."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address)


def lower_with_fused_random(traced: jax.stages.Traced) -> Any:
    """For the CPU: the same random values, made in one pass, as on a GPU.

    There JAX runs its generator as a loop, which XLA cannot fuse, with temporaries of three times its result.
    """
    try:
        from jax._src.interpreters.mlir import LoweringParameters
        from jax._src.random import threefry2x32

        unrolled, looped = threefry2x32._threefry2x32_lowering_rule, threefry2x32._threefry2x32_cpu_lowering_rule
    except (ImportError, AttributeError):  # a later JAX has moved them, which costs only memory and time
        return traced.lower()

    def rule(context: Any, *operands: Any) -> Any:
        return (unrolled if context.avals_out[0].size >= _FEWEST_UNROLLED else looped)(context, *operands)

    rules: Any = ((threefry2x32.threefry2x32_p, rule),)
    return traced.lower(_private_parameters=LoweringParameters(override_lowering_rules=rules))
