"""JAX's settings are global, and a user's code may change them."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def settings_kept() -> Iterator[None]:
    """What is set within the block ends with it."""
    before = dict(jax.config.values)
    try:
        yield
    finally:
        for name, value in jax.config.values.items():
            if name in before and value != before[name]:
                jax.config.update(name, before[name])
