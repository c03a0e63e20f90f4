"""A traced program with how its inputs and outputs are sharded. Every frontend gives one, and every stage reads it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from pipeline.program.meshes import on_devices, replacing_mesh, size_in_bytes


@dataclass(frozen=True)
class Leaf:
    """One array among the inputs or outputs."""

    path: str
    type: jax.ShapeDtypeStruct  # with no sharding
    sharding: NamedSharding | None = None  # on an abstract mesh, with its memory kind; None is the compiler's choice
    donated: bool = False

    @property
    def spec(self) -> PartitionSpec | None:
        return None if self.sharding is None else self.sharding.spec

    @property
    def bytes(self) -> int:
        return size_in_bytes(self.type.shape, self.type.dtype)

    @property
    def on_host(self) -> bool:
        return self.sharding is not None and self.sharding.memory_kind in ("pinned_host", "unpinned_host")

    def with_spec(self, mesh: AbstractMesh, spec: PartitionSpec | None) -> "Leaf":
        kind = None if self.sharding is None else self.sharding.memory_kind
        return replace(self, sharding=None if spec is None else NamedSharding(mesh, spec, memory_kind=kind))

    def struct(self, mesh: Mesh | None = None) -> jax.ShapeDtypeStruct:
        """To trace with; or, on the devices of `mesh`, to lower with."""
        sharding = self.sharding if mesh is None or self.sharding is None else on_devices(self.sharding, mesh)
        return jax.ShapeDtypeStruct(self.type.shape, self.type.dtype, sharding=sharding, weak_type=self.type.weak_type)


@dataclass(frozen=True, eq=False)
class Program:
    jaxpr: core.ClosedJaxpr  # from the inputs to the outputs, both flat
    mesh: AbstractMesh
    inputs: tuple[Leaf, ...]
    outputs: tuple[Leaf, ...]
    in_tree: PyTreeDef  # of the arguments, as a tuple
    out_tree: PyTreeDef
    compiler_options: Mapping[str, object] = field(default_factory=dict)

    @property
    def argument_positions(self) -> list[int]:
        """For each input, the argument that it is a leaf of."""
        return argument_positions(self.in_tree)

    def computing(self, fn: Callable[..., Sequence[jax.Array]]) -> "Program":
        """With `fn` from its inputs to its outputs, whose types may change."""
        with replacing_mesh(self.mesh):
            jaxpr = jax.make_jaxpr(lambda *values: list(fn(*values)))(*(leaf.struct() for leaf in self.inputs))
        pairs = zip(self.outputs, jaxpr.out_avals, strict=True)
        return replace(self, jaxpr=jaxpr, outputs=tuple(replace(leaf, type=type_of(aval)) for leaf, aval in pairs))

    def without_donation(self) -> "Program":
        return replace(self, inputs=tuple(replace(leaf, donated=False) for leaf in self.inputs))


def type_of(array: object) -> jax.ShapeDtypeStruct:
    """Of an array, a number or an abstract value, as `jit` would see it."""
    aval = array if isinstance(array, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(array)
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)


def argument_positions(in_tree: PyTreeDef) -> list[int]:
    return [position for position, child in enumerate(in_tree.children()) for _ in range(child.num_leaves)]


def output_paths(tree: object) -> list[str]:
    return ["output" + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
