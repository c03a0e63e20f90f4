"""A sum that cancels, so that all of the result is rounding."""

import jax


def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size, 8)) + 3,)


def fn(x):
    return (x - x.mean(0)).mean(0)


VARIANTS = {"forgets_a_row": {"fn": lambda x: (x - x[1:].mean(0)).mean(0)}}
