"""A caller's function and arguments, as they are, and what tracing them tells."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.frontends import statics
from pipeline.program import meshes
from pipeline.program.offline import is_absent, tracing_for
from pipeline.program.remesh import Unplaced, maps_over_devices, meshes_named
from pipeline.program.replay import Replay
from pipeline.program.settings import settings_kept


@dataclass(frozen=True)
class Trace:
    jaxpr: core.ClosedJaxpr
    outputs: Any  # their shapes

    @property
    def concrete_meshes(self) -> list[Mesh]:
        """Those that the function names, or on which it closes over arrays."""
        held = [mesh_of(constant) for constant in self.jaxpr.consts]
        return [mesh for mesh in (*meshes_named(self.jaxpr), *held) if isinstance(mesh, Mesh)]

    def jit_specs(self, side: str) -> list[PartitionSpec | None]:
        """For each input or output leaf, what a `jit` that takes or returns it asks for."""
        shardings = self._of_jits(side, f"{side}_shardings")
        return [next((s.spec for s in each if isinstance(s, NamedSharding)), None) for each in shardings]

    @property
    def donated(self) -> list[bool]:
        return list(map(any, self._of_jits("in", "donated_invars")))

    def replayed(self, replay: Replay, like: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(like, updated=())
        def replaying(*arguments: Any) -> Any:
            results = replay.jaxpr(self.jaxpr, list(filter(statics.is_array, jax.tree.leaves(arguments))))
            return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

        return replaying

    def _of_jits(self, side: str, parameter: str) -> list[list[Any]]:
        found: dict[int, list[Any]] = {}
        for eqn in self.jaxpr.eqns:
            if eqn.primitive.name == "jit":
                for variable, value in zip(getattr(eqn, f"{side}vars"), eqn.params[parameter], strict=True):
                    found.setdefault(id(variable), []).append(value)
        return [found.get(id(variable), []) for variable in getattr(self.jaxpr.jaxpr, f"{side}vars")]


class Subject:
    def __init__(self, fn: Callable[..., Any], arguments: Sequence[Any]) -> None:
        if not callable(fn):
            raise TypeError(f"The first argument must be the function, not {type(fn).__name__}.")
        self._given, self.fn = fn, pure(fn)
        self.name: str = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__).strip("<>")
        self.arguments: tuple[Any, ...] = statics.hide_all(tuple(arguments))
        self.leaves: list[Any] = jax.tree.leaves(self.arguments)

    def trace(
        self, mesh: Mesh | None, specs: Sequence[PartitionSpec] | None = None, fn: Callable[..., Any] | None = None
    ) -> Trace:
        specs = specs or [PartitionSpec()] * len(self.leaves)
        structs = [
            struct(leaf, None if mesh is None else NamedSharding(mesh.abstract_mesh, spec))
            for leaf, spec in zip(self.leaves, specs, strict=True)
        ]
        with settings_kept(), _in_context(mesh):
            arguments = jax.tree.unflatten(jax.tree.structure(self.arguments), structs)
            return Trace(*jax.make_jaxpr(lambda *values: (fn or self.fn)(*values), return_shape=True)(*arguments))

    def on_one_device(self, sharded: Trace, mesh: Mesh) -> Callable[..., Any] | None:
        """None if the function does not exist there: what a `shard_map` does depends on its mesh."""
        if not maps_over_devices(sharded.jaxpr):
            free = not any(mesh.explicit_axes) and not sharded.concrete_meshes and not list(meshes_named(sharded.jaxpr))
            return self.fn if free else sharded.replayed(Unplaced(), self.fn)
        one = meshes.build_mesh(dict.fromkeys(mesh.shape, 1), [mesh.devices.flat[0]], explicit=mesh.explicit_axes)
        # A `shard_map` that takes its mesh from the context follows to one device, unless a `jit` around it objects.
        for fn in dict.fromkeys((self._given, inspect.unwrap(self._given, stop=lambda f: not hasattr(f, "lower")))):
            with contextlib.suppress(Exception):
                if not maps_over_devices((alone := self.trace(one, fn=pure(fn))).jaxpr):
                    return alone.replayed(Unplaced(), self.fn)
        return None


def pure(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit` needs it. What it updates in place, as in Flax NNX, it also returns, or the compiler would drop that."""

    @functools.wraps(fn, updated=())
    def returning_updates(*arguments: Any) -> Any:
        given = statics.revealed(arguments)
        before = dict(jax.tree.leaves_with_path(given))
        result = statics.hide_in_models(fn(*given))
        updated = {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf
            for path, leaf in jax.tree.leaves_with_path(given)
            if isinstance(leaf, jax.Array) and leaf is not before.get(path)
        }
        return WithUpdates(result, updated) if updated else result

    return returning_updates


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WithUpdates:
    result: Any
    updated: Any


def mesh_of(leaf: object) -> Mesh | jax.sharding.AbstractMesh | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def struct(leaf: Any, sharding: NamedSharding | None = None) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=getattr(leaf, "weak_type", False))


def _in_context(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    if mesh is None:
        return contextlib.nullcontext()
    return tracing_for(mesh) if is_absent(mesh) else jax.set_mesh(mesh)
