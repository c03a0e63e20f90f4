"""How an array is sharded over a mesh, and how to find that out."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

AnyMesh = Mesh | AbstractMesh
ShardingLike = Sharding | PartitionSpec
MeshAxes = tuple[str, ...]


@dataclass(frozen=True)
class Tiling:
    """A sharding, read for an array of a known rank: the grid of its shards."""

    sharding: NamedSharding
    partitions: tuple[MeshAxes, ...]  # for each axis of the array, the mesh axes that shard it, major first

    @classmethod
    def of(cls, sharding: ShardingLike, ndim: int) -> "Tiling":
        sharding = as_named(sharding)
        if sharding.mesh.manual_axes:
            raise ValueError("pipeline.ops works on global arrays; call it outside shard_map.")
        entries = tuple(sharding.spec)
        if PartitionSpec.UNCONSTRAINED in entries:
            raise ValueError(f"{sharding.spec} leaves an axis unconstrained; name its mesh axis, or write None.")
        partitions = tuple(_mesh_axes(entry) for entry in entries)
        if any(partitions[ndim:]):
            raise ValueError(f"{sharding.spec} has too many entries for an array of rank {ndim}; give one per axis.")
        if len(partitions) > ndim:
            sharding = sharding.update(spec=PartitionSpec(*entries[:ndim]))
        return cls(sharding, (partitions + ((),) * ndim)[:ndim])

    @property
    def mesh(self) -> AnyMesh:
        return self.sharding.mesh

    @property
    def spec(self) -> PartitionSpec:
        return spec_of(self.partitions)

    def shards(self, axis: int) -> int:
        """How many shards an axis has."""
        return math.prod(self.mesh.shape[name] for name in self.partitions[axis])

    def shard_index(self, axis: int) -> jax.Array | int:
        """Inside `shard_map`: which of those shards this device holds."""
        return jax.lax.axis_index(self.partitions[axis]) if self.partitions[axis] else 0

    def permute(self, x: jax.Array, axis: int, pairs: Sequence[tuple[int, int]]) -> jax.Array:
        """Inside `shard_map`: `x`, sent between pairs of an axis's shards. A shard that is sent nothing gets zeros."""
        # `ppermute` counts devices in the mesh's order, whatever the order of the names.
        names = tuple(name for name in self.mesh.axis_names if name in self.partitions[axis])
        ranks = np.arange(self.shards(axis)).reshape([self.mesh.shape[name] for name in names])
        rank_of = ranks.transpose([names.index(name) for name in self.partitions[axis]]).ravel().tolist()
        arrived: jax.Array = jax.lax.ppermute(x, names, [(rank_of[source], rank_of[to]) for source, to in pairs])
        return arrived

    def require_even(self, shape: Sequence[int], what: str) -> None:
        for axis, length in enumerate(shape):
            if length % self.shards(axis):
                raise ValueError(
                    f"axis {axis} of {what} has length {length}, which {self.shards(axis)} devices cannot shard "
                    "evenly; pad it, as ops.shard does, or shard another axis."
                )


def spec_of(partitions: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in partitions))


def _mesh_axes(entry: str | MeshAxes | None) -> MeshAxes:
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def line_of(devices: Sequence[jax.Device]) -> Mesh:
    """A mesh over these devices in this order: the one in context if it is such, so that results combine with it."""
    mesh = context_mesh()
    if isinstance(mesh, Mesh) and list(mesh.devices.flat) == list(devices):
        return mesh
    if isinstance(mesh, AbstractMesh) and mesh.size == len(devices):
        return Mesh(np.array(devices).reshape(mesh.axis_sizes), mesh.axis_names, axis_types=mesh.axis_types)
    return Mesh(np.array(devices), ("x",))


def sharded_over(mesh: AnyMesh, axis: int = 0) -> NamedSharding:
    """One axis of an array sharded over every device of a mesh."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names))


def as_named(sharding: ShardingLike) -> NamedSharding:
    if isinstance(sharding, NamedSharding):
        return sharding
    if isinstance(sharding, PartitionSpec):
        mesh = context_mesh()
        if mesh is None:
            raise ValueError(f"sharding={sharding} needs a mesh: use jax.set_mesh, or pass NamedSharding(mesh, spec).")
        return NamedSharding(mesh, sharding)
    if isinstance(sharding, Sharding) and len(sharding.device_set) == 1:
        return NamedSharding(line_of(list(sharding.device_set)), PartitionSpec())
    raise TypeError(f"expected a NamedSharding or a PartitionSpec as the sharding, not {sharding!r}.")


def known_sharding(x: object) -> Sharding | None:
    """Where an array lives. A traced array's type tells only if every axis of its mesh is Explicit."""
    if is_traced(x):
        sharding = jax.typeof(x).sharding
        kinds = set(sharding.mesh.axis_types)
        return sharding if kinds and AxisType.Auto not in kinds else None
    return x.sharding if isinstance(x, jax.Array) else None


def unknown_sharding(caller: str, x: object) -> ValueError:
    what = "an array traced by jit or grad" if is_traced(x) else "an array that is on no device"
    return ValueError(f"ops.{caller} cannot know the sharding of {what}; pass sharding=NamedSharding(mesh, spec).")


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_eager() -> bool:
    """Whether no `jit`, `grad` or other transformation is under way."""
    try:
        jax.sharding.get_mesh()
    except ValueError:  # JAX has no public way to ask, but it refuses this call inside one
        return False
    return True


def context_mesh() -> AnyMesh | None:
    mesh = jax.sharding.get_mesh() if is_eager() else jax.sharding.get_abstract_mesh()
    return None if mesh.empty else mesh


def checked_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for an array of rank {ndim}.")
    return axis % ndim
