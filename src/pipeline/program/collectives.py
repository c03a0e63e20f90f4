"""Collectives under `vmap`, whose own rules lack partial permutations and groups. Each is a function of a gather."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pipeline.program.meshes import axes_of

# These change only what a value's type says about the devices.
CASTS = (
    "pvary",
    "preduced",
    "vary_unreduced_cast",
    "vary_unreduced_cast_p",
    "reduced_vary_cast",
    "reduced_vary_cast_p",
)
# And these differ from the plain collective only in such types.
PLAIN = {
    "psum_invariant": "psum",
    "unreduced_psum": "psum",
    "unreduced_pmax": "pmax",
    "unreduced_pmin": "pmin",
    "all_gather_invariant": "all_gather",
    "all_gather_reduced": "all_gather",
    "unreduced_reduce_scatter": "reduce_scatter",
}
_REDUCTIONS = {"psum": jax.lax.reduce_sum, "pmax": jax.lax.reduce_max, "pmin": jax.lax.reduce_min}
_MOVES = ("all_gather", "reduce_scatter", "all_to_all", "ppermute", "pbroadcast")


def played(eqn: core.JaxprEqn, inputs: list[Array], lengths: Mapping[str, int]) -> list[Array] | None:
    """None if it is no collective. Each axis of `lengths` that is longer than 1 is that of a `vmap` around it."""
    name, params = PLAIN.get(eqn.primitive.name, eqn.primitive.name), eqn.params
    if name in CASTS:
        return inputs
    if name not in (*_REDUCTIONS, *_MOVES, "axis_index"):
        return None
    given: Sequence[str | int] = axes_of(params.get("axis_name", params.get("axes")))
    named = [axis for axis in lengths if axis in given and lengths[axis] > 1]
    if name != "ppermute":  # which numbers the devices in the mesh's order
        named.sort(key=given.index)
    index = jnp.zeros((), np.int32)
    for axis in named:
        index = index * lengths[axis] + jax.lax.axis_index(axis)
    if name == "axis_index":
        return [index]
    gathered = [_gathered(x, index, named, lengths) for x in inputs]
    if groups := params.get("axis_index_groups"):
        members = {device: group for group in groups for device in group}
        own = jnp.asarray([members[device] for device in sorted(members)])[index]
        gathered, index = [x[own] for x in gathered], jnp.argmax(own == index).astype(np.int32)
    if name in _REDUCTIONS:
        positional = [axis + 1 for axis in given if isinstance(axis, int)]
        return [_REDUCTIONS[name](x, (0, *positional)) for x in gathered]
    return [_moved(name, eqn, x, index) for x in gathered]


def _gathered(x: Array, index: Array, axes: Sequence[str], lengths: Mapping[str, int]) -> Array:
    """Every device's value, along a new first dimension."""
    shape = jnp.shape(x)
    x = jnp.where(index >= 0, x, x)  # which makes it one value for each device, if it was one for all
    for axis in reversed(axes):
        x = jax.lax.all_gather(x, axis)
    return x.reshape(math.prod(lengths[axis] for axis in axes), *shape)


def _moved(name: str, eqn: core.JaxprEqn, group: Array, index: Array) -> Array:
    params, count, shape = eqn.params, len(group), getattr(eqn.outvars[0].aval, "shape", ())

    def own_part(array: Array, dimension: int) -> Array:
        length = array.shape[dimension] // count
        return jax.lax.dynamic_slice_in_dim(array, index * length, length, dimension)

    if name == "all_gather":
        return jnp.moveaxis(group, 0, params["all_gather_dimension"]).reshape(shape)
    if name == "reduce_scatter":
        return own_part(jax.lax.reduce_sum(group, (0,)), params["scatter_dimension"]).reshape(shape)
    if name == "all_to_all":
        return jnp.moveaxis(own_part(group, params["split_axis"] + 1), 0, params["concat_axis"]).reshape(shape)
    if name == "pbroadcast":
        return group[params["source"]]
    senders = {target: source for source, target in params["perm"]}
    sender = jnp.asarray([senders.get(device, -1) for device in range(count)])[index]
    return jnp.where(sender >= 0, group[sender], jnp.zeros_like(group[0]))
