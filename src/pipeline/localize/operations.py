"""What one step computes, for every device of a mesh, in this process alone."""

import functools
from collections.abc import Callable
from itertools import repeat
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pipeline.localize.limits import CannotLocalizeError
from pipeline.localize.mesh import AxisNames, Shards, SimulatedMesh, exchanged, same
from pipeline.localize.steps import Step
from pipeline.numerics.check_options import options_for_one_small_operation
from pipeline.program.dtypes import is_key
from pipeline.program.meshes import axes_of
from pipeline.runtime.outputs import Array

REDUCTIONS: dict[str, Callable[[Shards], Any]] = {
    "psum": lambda shards: functools.reduce(np.add, shards),
    "pmean": lambda shards: functools.reduce(np.add, shards) / len(shards),
    "pmax": lambda shards: functools.reduce(np.maximum, shards),
    "pmin": lambda shards: functools.reduce(np.minimum, shards),
}
COLLECTIVES = {*REDUCTIONS, "all_gather", "reduce_scatter", "all_to_all", "ppermute", "pbroadcast"}

_SMALL = 1 << 16  # elements, up to which an operation takes longer to compile than to run

# These give the same elements in NumPy, which spares a compile for each shape.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "max": np.maximum,
    "min": np.minimum,
    "div": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    **dict.fromkeys(("decide", "carry", "psum_gradient"), lambda value: value),
    "select_n": lambda which, *cases: np.choose(which.astype(np.intp), cases),
}
_IN_NUMPY_WITH_PARAMS: dict[str, Callable[[dict[str, Any], list[Array]], Array]] = {
    "slice": lambda p, x: x[0][tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or repeat(1)))],
    "concatenate": lambda p, x: np.concatenate(x, p["dimension"]),
    "reshape": lambda p, x: x[0].transpose(p["dimensions"] or range(x[0].ndim)).reshape(p["new_sizes"]),
    "squeeze": lambda p, x: x[0].squeeze(p["dimensions"]),
    "transpose": lambda p, x: x[0].transpose(p["permutation"]),
}

# The parameter that holds the dimensions along which an operation works.
_WORKS_ALONG = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"), "axis"),
    **dict.fromkeys(("argmax", "argmin", "reduce_prod"), "axes"),
    **dict.fromkeys(("sort", "concatenate"), "dimension"),
    "rev": "dimensions",
}


def evaluate(step: Step, operands: list[Shards], devices: int) -> list[Shards]:
    mesh, params = step.place.mesh, step.params
    if step.name == "constant":
        return [[params["value"]] * devices]
    if step.name == "axis_index":
        numbers = [np.asarray(number, np.int32) for number in range(mesh.ways(axes_named(step)))]
        return [[numbers[mesh.index(device, axes_named(step))] for device in range(devices)]]
    if step.name == "enter":
        return [mesh.sharded(operands[0], dims_of(params["spec"]))]
    if step.name == "leave":
        return [_joined(reduced(operands[0], mesh, "psum", tuple(params["spec"].unreduced)), mesh, params["spec"])]
    if step.name in COLLECTIVES:
        groups = mesh.groups(axes_named(step))
        if parts := params.get("axis_index_groups"):
            groups = [[group[position] for position in part] for group in groups for part in parts]
        return [exchanged(shards, groups, functools.partial(_exchange, step)) for shards in operands]
    known: dict[tuple[int, ...], list[Array]] = {}
    by_device, compute = [], _computation(step)
    for device in range(devices):
        own = [shards[device] for shards in operands]
        key = tuple(map(id, own))
        if key not in known:
            known[key] = compute(*own)
        by_device.append(known[key])
    return [list(shards) for shards in zip(*by_device, strict=True)]


def reduced(shards: Shards, mesh: SimulatedMesh, collective: str, axes: AxisNames) -> Shards:
    if not axes:
        return shards
    return exchanged(shards, mesh.groups(axes), lambda group: [_reduction(collective, group)] * len(group))


def axes_key(step: Step) -> str:
    return "axes" if "axes" in step.params else "axis_name"


def axes_named(step: Step) -> AxisNames:
    """The mesh axes of a collective or of `axis_index`."""
    axes = axes_of(step.params[axes_key(step)])
    if not set(axes) <= set(step.place.mesh.shape):
        raise CannotLocalizeError(f"the {step.name} at {step.place.source} also works along an axis of the array")
    return axes


def dims_of(spec: jax.P) -> list[AxisNames]:
    return [axes_of(entry) for entry in spec.update(unreduced=frozenset(), reduced=frozenset())]


def dims_worked_along(step: Step) -> list[int]:
    """The first operand's dimensions along which an element of the result needs others than its own."""
    name, params = step.name, step.params
    if name in _WORKS_ALONG:
        dims = params.get(_WORKS_ALONG[name], -1)
        return list(map(int, np.ravel(dims)))
    if name == "fft":
        return list(range(-len(params["fft_lengths"]), 0))
    if name == "conv_general_dilated":
        return list(params["dimension_numbers"].lhs_spec[2:])
    if name.startswith("scatter"):
        return list(params["dimension_numbers"].scatter_dims_to_operand_dims)
    if name.startswith("reduce_window"):
        return [dim for dim, length in enumerate(params["window_dimensions"]) if length > 1]
    if step.eqn and name in ("slice", "dynamic_slice", "gather", "pad", "split", "dynamic_update_slice"):
        shapes: list[Any] = [getattr(atom.aval, "shape", ()) for atom in (*step.eqn.invars, *step.eqn.outvars)]
        kept = params.get("slice_sizes") or shapes[1 if name == "dynamic_update_slice" else -1]
        return [dim for dim, length in enumerate(shapes[0]) if kept[dim] != length]
    return []


def _reduction(collective: str, group: Shards) -> Array:
    return np.asarray(REDUCTIONS[collective](group), group[0].dtype)


def _exchange(step: Step, group: Shards) -> Shards:
    params, count = step.params, len(group)
    if step.name in REDUCTIONS:
        return [_reduction(step.name, group)] * count
    if step.name == "all_gather":
        return [(np.concatenate if params["tiled"] else np.stack)(group, params["all_gather_dimension"])] * count
    if step.name == "reduce_scatter":
        pieces = np.split(_reduction("psum", group), count, params["scatter_dimension"])
        return pieces if params["tiled"] else [piece.squeeze(params["scatter_dimension"]) for piece in pieces]
    if step.name == "all_to_all":
        sent = [np.split(shard, count, params["split_axis"]) for shard in group]
        return [np.concatenate(received, params["concat_axis"]) for received in zip(*sent, strict=True)]
    if step.name == "pbroadcast":
        return [group[params["source"]]] * count
    senders = {receiver: sender for sender, receiver in params["perm"]}
    return [group[senders[device]] if device in senders else np.zeros_like(group[0]) for device in range(count)]


def _joined(shards: Shards, mesh: SimulatedMesh, spec: jax.P) -> Shards:
    """Along an axis that the spec leaves out, each device goes on with its own copy, equal to the others or not."""
    for dim, axes in enumerate(dims_of(spec)):
        if axes:
            shards = exchanged(shards, mesh.groups(axes), functools.partial(_concatenated, dim))
    return [shards[0] if same(shard, shards[0]) else shard for shard in shards]


def _concatenated(dim: int, group: Shards) -> Shards:
    return [np.concatenate(group, dim)] * len(group)


def _computation(step: Step) -> Callable[..., list[Array]]:
    """On one device. It is kept with the step, which every trial runs again."""
    if step.computation is None:
        step.computation = _chosen_computation(step.name, step.params, step.eqn)
    return step.computation


def _chosen_computation(name: str, params: dict[str, Any], eqn: core.JaxprEqn | None) -> Callable[..., list[Array]]:
    if eqn is None:
        return lambda *operands: [_IN_NUMPY[name](*operands)]
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not any(is_key(aval.dtype) for aval in avals):
        dtype = avals[-1].dtype
        if name in _IN_NUMPY and not params.get("out_dtype") and (name != "div" or dtype.kind == "f"):
            return lambda *operands: [np.asarray(_IN_NUMPY[name](*operands), dtype)]
        if name in _IN_NUMPY_WITH_PARAMS:
            return lambda *operands: [np.asarray(_IN_NUMPY_WITH_PARAMS[name](params, list(operands)))]
        if name == "broadcast_in_dim" and list(kept := params["broadcast_dimensions"]) == sorted(kept):
            new = [dim for dim in range(len(params["shape"])) if dim not in kept]
            return lambda operand: [np.broadcast_to(np.expand_dims(operand, new), params["shape"])]
    unplaced = tuple((key, None if key in ("sharding", "out_sharding") else value) for key, value in params.items())
    keys = tuple(aval.dtype if is_key(aval.dtype) else None for aval in avals[: len(eqn.invars)])
    run = _compiled(eqn.primitive, unplaced, keys, is_small=all(aval.size <= _SMALL for aval in avals))
    return lambda *operands: list(map(np.asarray, run(*operands)))


@functools.lru_cache(maxsize=1024)
def _compiled(
    primitive: core.Primitive, params: tuple[tuple[str, Any], ...], keys: tuple[Any, ...], *, is_small: bool
) -> Callable[..., list[jax.Array]]:
    """It takes and gives PRNG keys as their data."""

    def run(*operands: jax.Array) -> list[jax.Array]:
        arrays = (jax.random.wrap_key_data(x, dtype=key) if key else x for x, key in zip(operands, keys, strict=True))
        results = primitive.bind(*arrays, **primitive.get_bind_params(dict(params)))
        results = results if primitive.multiple_results else [results]
        return [jax.random.key_data(result) if is_key(result.dtype) else result for result in results]

    return jax.jit(run, compiler_options=options_for_one_small_operation() if is_small else None)
