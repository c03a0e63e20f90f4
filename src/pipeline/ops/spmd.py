"""Running a function on every device's shard, alike on Auto and Explicit meshes, eagerly and under `jit`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from pipeline.ops.tiling import (
    AnyMesh,
    ShardingLike,
    Tiling,
    is_eager,
    is_traced,
    known_sharding,
    spec_of,
    unknown_sharding,
)

# Programs are cached so that an eager call compiles once. The bound keeps a long-lived process from hoarding them.
CACHED_PROGRAMS = 256


def program(fn: Callable[..., Any], out: NamedSharding | None, mesh: AnyMesh) -> Callable[..., Any]:
    """`fn` jitted for a mesh, whatever mesh the caller has in context and wherever its arguments live."""
    # Eager `grad` would demand `out_shardings` of the cotangent too, so a traced call constrains its result instead.
    eager = jax.jit(fn, out_shardings=out if isinstance(mesh, Mesh) else None)
    traced = jax.jit(fn if out is None else lambda *arguments: constrained(fn(*arguments), out))

    def call(*arguments: Any) -> Any:
        jitted = eager if is_eager() else traced
        with entered(mesh):
            return jitted(*jax.tree.map(lambda leaf: _onto(mesh, leaf), arguments))

    return call


def entered(mesh: AnyMesh) -> AbstractContextManager[object]:
    if isinstance(mesh, Mesh) and is_eager():
        return jax.set_mesh(mesh)
    outer = jax.sharding.get_abstract_mesh()
    if not outer.empty and outer.size != mesh.size:
        raise ValueError(
            f"under jit or grad, an operation on {mesh.size} devices cannot run within a mesh of {outer.size}; "
            "use the mesh in context, or set another with jax.set_mesh."
        )
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def per_shard(
    fn: Callable[..., Any], mesh: AnyMesh, in_specs: tuple[Any, ...], out_specs: Any, check_vma: bool = True
) -> Callable[..., Any]:
    """`jax.shard_map`, which on Explicit axes would reject arguments that are not yet laid out as `in_specs` says."""
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma)

    def lay_out(spec: PartitionSpec, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: retyped(leaf, NamedSharding(mesh, spec)), tree)

    return lambda *arguments: mapped(*jax.tree.map(lay_out, in_specs, arguments))


def retyped(x: Any, sharding: NamedSharding) -> Any:
    """A traced array resharded along the Explicit axes of the mesh."""
    mesh = sharding.mesh
    explicit = {name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Explicit}
    if not explicit:
        return x
    partitions = [tuple(name for name in names if name in explicit) for names in Tiling.of(sharding, x.ndim).partitions]
    return jax.reshard(x, NamedSharding(mesh.abstract_mesh, spec_of(partitions)))


def constrained(x: Any, sharding: NamedSharding) -> Any:
    """A traced array laid out as `sharding` says, along axes of either kind."""
    spec = Tiling.of(sharding, x.ndim).spec
    return per_shard(lambda shard: shard, sharding.mesh, (spec,), spec)(x)


def lives_on(mesh: AnyMesh, x: jax.Array) -> bool:
    """Whether a concrete array can enter a program for this mesh as it is."""
    return isinstance(x.sharding, NamedSharding) and x.sharding.mesh == mesh


def placed(x: Any, sharding: NamedSharding) -> Any:
    """A concrete array from anywhere moved to `sharding`; one that is on the mesh is left for the program to move."""
    if is_traced(x) or not isinstance(sharding.mesh, Mesh) or not is_eager():
        return x
    if isinstance(x, jax.Array) and lives_on(sharding.mesh, x):
        return x
    if sharding.is_fully_addressable or (isinstance(x, jax.Array) and not x.is_fully_addressable):
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def _onto(mesh: AnyMesh, x: Any) -> Any:
    is_committed = isinstance(x, jax.Array) and not is_traced(x) and x.committed
    return placed(x, NamedSharding(mesh, PartitionSpec())) if is_committed else x


def as_array(x: Any) -> Any:
    """A JAX array as it is, anything else as a NumPy array, so that nothing lands on the default device."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple) and any(is_traced(leaf) for leaf in jax.tree.leaves(x)):
        return jax.numpy.asarray(x)
    array = np.asarray(x)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"expected an array of numbers, not {type(x).__name__} (dtype {array.dtype}).")
    return array


def with_tiling(x: ArrayLike, sharding: ShardingLike | None, caller: str) -> tuple[Any, Tiling]:
    """An operation's array, and the tiling that was given or else its own."""
    array = as_array(x)
    if sharding is None:
        sharding = known_sharding(array)
    if sharding is None:
        raise unknown_sharding(caller, array)
    tiling = Tiling.of(sharding, array.ndim)
    tiling.require_even(array.shape, "the array")
    return array, tiling
