"""`map`: a function over any number of items, on any number of devices."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from pipeline.ops.items import ItemFunction, as_raw, result_shapes
from pipeline.ops.padding import default_mesh, even_part
from pipeline.ops.shares import by_item, run_shares
from pipeline.ops.spmd import as_array, entered, placed
from pipeline.ops.tiling import AnyMesh, context_mesh, is_eager, known_sharding, line_of
from pipeline.ops.work_queue import run_queue


def map(
    fn: Callable[[Any], Any],
    xs: Any,
    *,
    devices: Sequence[jax.Device] | Mesh | None = None,
    schedule: Literal["static", "queue"] = "static",
    chunk_size: int | None = None,
) -> Any:
    """`jax.vmap(fn)(xs)` spread over devices, each working on at most `chunk_size` items at a time.

    "static" gives each device an equal share, and works under `jit` and `grad` and across processes. With "queue" a
    free device takes the next chunk; the host drives that, within one process.

    - `devices` is a list or a mesh. The default is the mesh in context; else, for "static", that of `xs` or all
      devices, and for "queue" this process's.
    - `chunk_size=1` runs without `vmap`.
    - Shares and chunks are filled up by repeating the last item, so `fn` may see it more than once.
    - The result is sharded over the devices if they divide the number of items, and else replicated.
    - As with `jax.jit`, `fn` is traced once: reuse the function object, and do not change what it closes over.
    - If `fn` closes over an array on Explicit axes, "static" keeps the devices' loops in step, and "queue" raises.
      Close over `np.asarray(array)` to avoid both.
    """
    if schedule not in ("static", "queue"):
        raise ValueError(f"unknown schedule {schedule!r}; choose 'static' or 'queue'.")
    if chunk_size is not None and operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}; leave it out for the default.")
    if schedule == "queue" and not is_eager():
        raise TypeError("the host drives schedule='queue', so call it outside jit and grad, or use schedule='static'.")
    leaves, structure = jax.tree.flatten(xs)
    leaves = [as_array(leaf) for leaf in leaves]
    count = _count(leaves)
    mesh = _mesh(devices, schedule, leaves)
    raw, keys = as_raw(leaves)
    function = ItemFunction.of(fn, structure, keys)

    if not count:
        with entered(mesh):
            results = jax.tree.map(lambda like: jnp.zeros((0, *like.shape), like.dtype), result_shapes(function, raw))
    elif schedule == "static":
        results = run_shares(function, raw, mesh, chunk_size)
    else:
        assert isinstance(mesh, Mesh)
        stacked = run_queue(function, raw, list(mesh.devices.flat), chunk_size)
        results = jax.tree.map(lambda leaf: placed(leaf, even_part(leaf.shape, by_item(mesh, leaf))), stacked)
    return results.restored()


def _count(leaves: list[Any]) -> int:
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "xs must be an array or a pytree of arrays with the items along their leading axis, but the shapes are "
            f"{[leaf.shape for leaf in leaves]}; stack a list of items, and close over what all items share."
        )
    return len(leaves[0])


def _mesh(devices: Sequence[jax.Device] | Mesh | None, schedule: str, leaves: list[Any]) -> AnyMesh:
    mesh: AnyMesh
    if isinstance(devices, Mesh):
        mesh = devices
    elif devices is not None:
        chosen, home = _checked_devices(devices), _mesh_of(leaves)
        stay = context_mesh() is None and isinstance(home, Mesh) and list(home.devices.flat) == chosen
        mesh = home if home is not None and stay else line_of(chosen)
    elif schedule == "queue":
        mesh = context_mesh() or line_of(jax.local_devices())
    else:
        mesh = context_mesh() or _mesh_of(leaves) or default_mesh(leaves)
    if schedule == "queue" and isinstance(mesh, Mesh) and len(mesh.local_devices) < mesh.size:
        raise ValueError(
            "schedule='queue' works within one process; pass devices=jax.local_devices(), or use schedule='static'."
        )
    return mesh


def _mesh_of(leaves: list[Any]) -> AnyMesh | None:
    """Items that are on a mesh already stay there."""
    for sharding in (known_sharding(leaf) for leaf in leaves):
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            return sharding.mesh
    return None


def _checked_devices(devices: Any) -> list[jax.Device]:
    chosen = list(devices) if hasattr(devices, "__iter__") else []
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen) or len(set(chosen)) < len(chosen):
        raise ValueError(f"devices must be a mesh or distinct devices, such as jax.devices()[:2], not {devices!r}.")
    return chosen
