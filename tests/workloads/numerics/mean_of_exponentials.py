"""The built-in `loss`, with the exponential taken before the average over devices."""

import runpy

import jax
import jax.numpy as jnp

from pipeline.resources import JOBS

loss = runpy.run_path(str(JOBS / "loss.py"))
X64, IN_SPECS, make_inputs, fn = True, loss["IN_SPECS"], loss["make_inputs"], loss["fn"]


def per_shard(params, data):
    return jax.lax.pmean(jnp.exp(loss["mean_score"](params, data)), "x")
