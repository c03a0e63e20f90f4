"""Meshes, partition specs, and how an array lies on the devices."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, use_abstract_mesh

from pipeline.failures import ContractError, NotApplicableError
from pipeline.results.records import ArrayInfo, Spec
from pipeline.wording import counted, suggestion


@dataclass(frozen=True)
class DerivedSpecs:
    """In place of input specs that follow from the inputs' shapes and the mesh's, as a found layout's do."""

    derive: Callable[[tuple[Any, ...], Mapping[str, int] | None], Any]


def build_mesh(sizes: Mapping[str, int], devices: Sequence[jax.Device], *, explicit: Collection[str] = ()) -> Mesh:
    fixed = math.prod(size for size in sizes.values() if size != -1)
    shape = [len(devices) // fixed if size == -1 else size for size in sizes.values()]
    if math.prod(shape) != len(devices):
        raise NotApplicableError(f"The mesh {dict(sizes)} does not fit {counted(len(devices), 'device')}.")
    axis_types = tuple(AxisType.Explicit if axis in explicit else AxisType.Auto for axis in sizes)
    return Mesh(np.array(devices).reshape(shape), tuple(sizes), axis_types=axis_types)


def on_devices(sharding: NamedSharding, mesh: Mesh) -> NamedSharding:
    """A sharding of an abstract mesh, on the devices of `mesh` in their order."""
    own = sharding.mesh
    if (own.shape_tuple, own.axis_types) != (mesh.shape_tuple, mesh.axis_types):
        mesh = Mesh(mesh.devices.reshape(own.axis_sizes), own.axis_names, own.axis_types)
    return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


def abstract(sharding: NamedSharding) -> NamedSharding:
    kind = None if sharding.memory_kind == "device" else sharding.memory_kind
    return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=kind)


def abstract_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


@contextmanager
def replacing_mesh(mesh: AbstractMesh | None) -> Iterator[None]:
    # JAX lets a mesh of another size follow only an empty one.
    with use_abstract_mesh(abstract_mesh({})), use_abstract_mesh(abstract_mesh({}) if mesh is None else mesh):
        yield


def axes_of(entry: object) -> tuple[str, ...]:
    """The mesh axes that one entry of a spec names."""
    return (entry,) if isinstance(entry, str) else tuple(entry) if isinstance(entry, tuple | list) else ()


def is_spec(node: object) -> bool:
    return node is None or isinstance(node, PartitionSpec)


def check_spec_names(what: str, specs: Any, mesh_axes: Sequence[str]) -> None:
    if isinstance(specs, DerivedSpecs):
        return
    for spec in jax.tree.leaves(specs, is_leaf=lambda node: isinstance(node, PartitionSpec)):
        if not isinstance(spec, PartitionSpec):
            raise ContractError(f"has {spec!r} in {what}, where a PartitionSpec such as P('{mesh_axes[0]}') belongs.")
        axes = [axis for entry in spec for axis in axes_of(entry)]
        for axis in axes:
            if axis not in mesh_axes:
                raise ContractError(
                    f"names the axis '{axis}' in {what}, which its mesh lacks; {suggestion(axis, mesh_axes)}"
                )
            if axes.count(axis) > 1:
                raise ContractError(f"uses the axis '{axis}' twice in {spec} in {what}.")


def specs_by_leaf(prefix: Any, tree: Any) -> list[PartitionSpec]:
    """A pytree prefix of specs, spread over the leaves of `tree`. Raises ValueError if it is no prefix."""
    return [PartitionSpec() if spec is None else spec for spec in given_by_leaf(prefix, tree)]


def given_by_leaf(prefix: Any, tree: Any) -> list[PartitionSpec | None]:
    """The same, with None left as it is."""
    structure: Any
    specs, structure = jax.tree.flatten(prefix, is_leaf=is_spec)
    subtrees = structure.flatten_up_to(tree)
    return [spec for spec, subtree in zip(specs, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def require_even_split(path: str, shape: Sequence[int], spec: PartitionSpec, mesh: Mesh, size: int | None) -> None:
    for axis, (length, entry) in enumerate(zip(shape, spec, strict=False)):
        ways = math.prod(mesh.shape[name] for name in axes_of(entry))
        if length % ways:
            hint = "; pipeline.ops.shard pads any length" if length == size else ""
            raise NotApplicableError(
                f"Axis {axis} of {path} has length {length}, which {ways} devices do not divide{hint}."
            )


def size_in_bytes(shape: Sequence[int], dtype: Any) -> int:
    return math.prod(shape) * int(dtype.itemsize)


def describe(
    path: str, shape: Sequence[int], dtype: Any, sharding: jax.sharding.Sharding | None, mesh: Mesh
) -> ArrayInfo:
    spec: Spec | None = None
    if isinstance(sharding, NamedSharding) and dict(sharding.mesh.shape) == dict(mesh.shape):
        entries = [*sharding.spec, *[None] * len(shape)][: len(shape)]
        spec = [axes[0] if len(axes) == 1 else list(axes) or None for axes in map(axes_of, entries)]
    elif sharding is not None and sharding.is_fully_replicated and sharding.num_devices == mesh.size:
        spec = [None] * len(shape)
    return ArrayInfo(
        path=path,
        shape=list(shape),
        dtype=str(dtype),
        bytes=size_in_bytes(shape, dtype),
        spec=spec,
        shard_shape=None if sharding is None else list(sharding.shard_shape(tuple(shape))),
        multiplied=None,
        parameter=None,
        scope=None,
        donation=None,
    )
