"""A traced program taken off the mesh that it names: onto no mesh, or onto the one in context."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pipeline.program.replay import AnyJaxpr, Replay, Value, bind, equations, mapped

_PLACING = ("sharding_constraint", "device_put", "reshard", "mesh_cast")


class Moved(Replay):
    """Keeps every spec, and reads it on the mesh in context."""

    def context(self, eqn: core.JaxprEqn) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def constant(self, value: Value) -> Value:
        placed = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.committed
        return jax.device_get(value) if placed else value

    def sharding(self, sharding: jax.sharding.Sharding) -> jax.sharding.Sharding | None:
        mesh = jax.sharding.get_abstract_mesh()
        return NamedSharding(mesh, sharding.spec) if isinstance(sharding, NamedSharding) else None

    def jit(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        placed = list(map(self._placed, inputs, eqn.params["in_shardings"]))
        with jax.named_scope(f"jit({eqn.params['name']})"):
            return list(map(self._placed, self.jaxpr(eqn.params["jaxpr"], placed), eqn.params["out_shardings"]))

    def shard_map(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        def body(*blocks: Value) -> tuple[Value, ...]:
            return tuple(self.jaxpr(eqn.params["jaxpr"], blocks))

        return list(mapped(eqn, body, mesh=jax.sharding.get_abstract_mesh())(*inputs))

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        if eqn.primitive.name in _PLACING:
            one = eqn.params.get("sharding") or eqn.params.get("dst_sharding")
            return list(map(self._placed, inputs, eqn.params.get("devices", [one])))
        named = {key: value for key, value in eqn.params.items() if isinstance(value, NamedSharding)}
        return bind(eqn, inputs, **{key: self.sharding(value) for key, value in named.items()})

    def _placed(self, value: Value, sharding: object) -> Value:
        moved = self.sharding(sharding) if isinstance(sharding, NamedSharding) else None
        if not isinstance(moved, NamedSharding):
            return value
        place: Any = jax.sharding.reshard if moved.mesh.are_all_axes_explicit else jax.lax.with_sharding_constraint
        return place(value, moved.spec)


class Unplaced(Moved):
    """Drops every spec. A `shard_map` cannot be undone, and survives only if it was traced for one device."""

    def sharding(self, sharding: jax.sharding.Sharding) -> None:
        return None


def meshes_named(jaxpr: AnyJaxpr) -> Iterator[Mesh | AbstractMesh]:
    for eqn in equations(jaxpr):
        for value in eqn.params.values():
            for each in value if isinstance(value, tuple) and not isinstance(value, PartitionSpec) else [value]:
                mesh = each.mesh if isinstance(each, NamedSharding) else each
                if isinstance(mesh, Mesh | AbstractMesh) and not mesh.empty:
                    yield mesh


def maps_over_devices(jaxpr: AnyJaxpr) -> bool:
    return any(eqn.primitive.name == "shard_map" and eqn.params["mesh"].size > 1 for eqn in equations(jaxpr))
