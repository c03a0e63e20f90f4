"""The one place that uses JAX's private interfaces."""

import functools

from jaxlib import _jax


def bind_cpu_collectives_to(address: str) -> None:
    """Gloo listens on whatever the host's name resolves to, and JAX has no setting for that."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address)
