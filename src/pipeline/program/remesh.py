"""A program moved to another mesh, with every spec kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
from jax import Array
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pipeline import private_jax
from pipeline.program.bodies import AnyJaxpr, equations
from pipeline.program.dtypes import is_key
from pipeline.program.meshes import replacing_mesh
from pipeline.program.program import Program
from pipeline.program.replay import Replay, bind

_PLACING = ("sharding_constraint", "reshard", "mesh_cast")


def remesh(program: Program, mesh: AbstractMesh) -> Program:
    """Raises ValueError if `mesh` lacks an axis that it names, or if a `shard_map` needs other lengths."""
    for named in meshes_named(program.jaxpr):
        if named.shape != mesh.shape and (maps_over_devices(program.jaxpr) or set(named.shape) - set(mesh.shape)):
            raise ValueError(
                f"The function is written for the mesh {dict(named.shape)}, and cannot be moved to "
                f"{dict(mesh.shape)}. Leave out its mesh=, so that it takes the one in context."
            )
    inputs, outputs = (tuple(x.with_spec(mesh, x.spec) for x in side) for side in (program.inputs, program.outputs))
    return Remesh().apply(replace(program, mesh=mesh, inputs=inputs, outputs=outputs))


class Remesh(Replay):
    """Reads every spec on the mesh in context. What is offloaded to the host stays so."""

    @contextmanager
    def context(self, eqn: core.JaxprEqn) -> Iterator[None]:
        mesh = jax.sharding.get_abstract_mesh()
        with super().context(eqn), replacing_mesh(mesh):
            yield

    def constant(self, value: Array) -> Array:
        placed = isinstance(value, Array) and not isinstance(value, jax.core.Tracer) and value.committed
        return _uncommitted(value) if placed else private_jax.retyped_literal(value, self.aval)

    def sharding(self, sharding: NamedSharding) -> NamedSharding | None:
        return NamedSharding(jax.sharding.get_abstract_mesh(), sharding.spec)

    def aval(self, aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        moved: jax.core.ShapedArray = (
            aval if aval.sharding.mesh.empty else aval.update(sharding=self.sharding(aval.sharding))
        )
        return moved

    def shard_map(self, eqn: core.JaxprEqn, inputs: list[Array], **changed: object) -> list[Array]:
        return super().shard_map(eqn, inputs, mesh=jax.sharding.get_abstract_mesh())

    def kernel(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        """A Pallas kernel knows no mesh, but the types of its results do, and so does a partitioned call."""
        return bind(
            eqn, inputs, **{key: self.parameter(eqn.params[key]) for key in eqn.params.keys() & {"out_avals", "call"}}
        )

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        if eqn.primitive.name == "device_put":
            return list(map(self._put, inputs, eqn.params["devices"]))
        if eqn.primitive.name in _PLACING:
            return [self.placed(inputs[0], eqn.params.get("sharding") or eqn.params.get("dst_sharding"))]
        return super().primitive(eqn, inputs)

    def _put(self, value: Array, place: object) -> Array:
        put: Array = jax.device_put(value, place) if isinstance(place, jax.memory.Space) else self.placed(value, place)
        return put


def meshes_named(jaxpr: AnyJaxpr) -> Iterator[Mesh | AbstractMesh]:
    for eqn in equations(jaxpr):
        for value in eqn.params.values():
            for each in value if isinstance(value, tuple) and not isinstance(value, PartitionSpec) else [value]:
                mesh = each.mesh if isinstance(each, NamedSharding) else each
                if isinstance(mesh, Mesh | AbstractMesh) and not mesh.empty:
                    yield mesh


def maps_over_devices(jaxpr: AnyJaxpr) -> bool:
    """Whether what it computes depends on its mesh."""
    return any(
        eqn.params["mesh"].shape[axis] > 1
        for eqn in equations(jaxpr)
        if eqn.primitive.name == "shard_map"
        for axis in eqn.params["newly_manual_axes"]
    )


def _uncommitted(array: Array) -> Array:
    if not is_key(array.dtype):
        on_host: Array = jax.device_get(array)
        return on_host
    with jax.ensure_compile_time_eval(), replacing_mesh(None):
        data = jax.device_get(jax.random.key_data(array))
    keys: Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return keys
