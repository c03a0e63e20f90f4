"""A program that was traced for virtual devices, moved to as many of a target's. Each of its meshes keeps its axes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import jax
from jax import Array
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from pipeline.program.meshes import replacing_mesh
from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.remesh import Remesh


def retarget(program: Program, mesh: Mesh, closed_over: Sequence[Array] = ()) -> Program:
    """Those of its constants that are in `closed_over` become its last inputs, replicated as a constant is."""
    moving = _Retarget(mesh)
    whole = NamedSharding(mesh.abstract_mesh, jax.P())
    added = [Leaf(f"closed_over[{n}]", type_of(array), whole) for n, array in enumerate(closed_over)]
    inputs, outputs = (tuple(map(moving.leaf, side)) for side in (program.inputs, program.outputs))
    in_tree = jax.tree_util.treedef_tuple([*program.in_tree.children(), *[jax.tree.structure(0)] * len(added)])

    def replayed(*values: Array) -> list[Array]:
        moving.given = dict(zip(map(id, closed_over), values[len(inputs) :], strict=True))
        return moving.jaxpr(program.jaxpr, values[: len(inputs)])

    moved = replace(program, mesh=mesh.abstract_mesh, inputs=(*inputs, *added), outputs=outputs, in_tree=in_tree)
    return moved.computing(replayed)


class _Retarget(Remesh):
    def __init__(self, mesh: Mesh) -> None:
        self._device = mesh.abstract_mesh.abstract_device
        self.given: dict[int, Array] = {}  # by the id of the constant that each stands for

    def mesh(self, mesh: Mesh | AbstractMesh) -> AbstractMesh:
        abstract: AbstractMesh = mesh.abstract_mesh
        return abstract if abstract.empty else abstract.update(abstract_device=self._device)

    def leaf(self, leaf: Leaf) -> Leaf:
        return leaf if leaf.sharding is None else leaf.with_spec(self.mesh(leaf.sharding.mesh), leaf.spec)

    @contextmanager
    def context(self, eqn: core.JaxprEqn) -> Iterator[None]:
        with eqn.ctx.manager, replacing_mesh(self.mesh(jax.sharding.get_abstract_mesh())):
            yield

    def constant(self, value: Array) -> Array:
        return self.given[id(value)] if id(value) in self.given else super().constant(value)

    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        return NamedSharding(self.mesh(sharding.mesh), sharding.spec)

    def shard_map(self, eqn: core.JaxprEqn, inputs: list[Array], **changed: object) -> list[Array]:
        return super(Remesh, self).shard_map(eqn, inputs, mesh=self.mesh(eqn.params["mesh"]))
