"""A caller's function and arguments, as they are, and what tracing them tells."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pipeline import private_jax
from pipeline.failures import ContractError
from pipeline.frontends import functions, statics
from pipeline.frontends.workload import contract
from pipeline.program import meshes
from pipeline.program.bodies import equations
from pipeline.program.graph import flatten
from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.remesh import meshes_named
from pipeline.runtime.inputs import Inputs
from pipeline.wording import counted


class Subject:
    def __init__(self, fn: Callable[..., object], arguments: Sequence[object]) -> None:
        if not callable(fn):
            raise TypeError(f"The first argument must be the function, not {type(fn).__name__}.")
        self.name: str = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__).strip("<>")
        self.given, self.fn = fn, pure(fn)
        self.arguments: tuple[object, ...] = statics.hide_all(jax.tree.map(_as_value, tuple(arguments)))
        self.leaves, self.in_tree = jax.tree.flatten(self.arguments)
        self.paths = functions.leaf_names(self.arguments, fn)
        # A `pmap` has a mesh of its own, and takes arrays from any other.
        is_pmap = private_jax.is_pmapped(getattr(fn, "func", fn))
        self.meshes = [None if is_pmap else mesh_of(leaf) for leaf in self.leaves]

    def inputs(self, values: Iterable[Any] = ()) -> Inputs:
        """With `values` for its leaves, where those are arrays."""
        host = {n: value for n, value in enumerate(values) if not isinstance(value, jax.ShapeDtypeStruct)}
        filled = frozenset(range(len(self.leaves))) - host.keys()
        return Inputs(self.paths, list(map(type_of, self.leaves)), None, host, filled)

    def trace(
        self, mesh: Mesh | None, specs: Sequence[PartitionSpec] | None = None, fn: Callable[..., object] | None = None
    ) -> Program:
        leaves = [Leaf(path, type_of(leaf)) for path, leaf in zip(self.paths, self.leaves, strict=True)]
        for position, spec in enumerate((specs or [PartitionSpec()] * len(leaves)) if mesh else ()):
            assert mesh is not None
            kind = getattr(getattr(self.leaves[position], "sharding", None), "memory_kind", None)
            sharding = meshes.abstract(NamedSharding(mesh.abstract_mesh, spec, memory_kind=kind))
            leaves[position] = replace(leaves[position], sharding=sharding)
        return functions.trace(fn or self.fn, self.in_tree, leaves, mesh)

    def positions(self, donate: int | Collection[int]) -> tuple[int, ...]:
        given = contract.positions("DONATE", donate)
        if any(position >= len(self.arguments) for position in given):
            raise ContractError(f"donates input {max(given)}, but has {counted(len(self.arguments), 'input')}.")
        return given


def concrete_meshes(program: Program) -> list[Mesh]:
    """Those that the function names, or on which it closes over arrays."""
    held = [mesh_of(constant) for constant in program.jaxpr.consts]
    return [mesh for mesh in (*meshes_named(program.jaxpr), *held) if isinstance(mesh, Mesh)]


def pmap_specs(program: Program) -> dict[int, PartitionSpec]:
    """By position, how a `pmap` takes the inputs that it is given as they are."""
    maps = (eqn for eqn in equations(program.jaxpr) if eqn.primitive.name == "shard_map")
    if not any(private_jax.is_pmap(eqn.params["jaxpr"]) for eqn in maps):
        return {}
    graph = flatten(program.jaxpr)
    pmaps = (node for node in graph.nodes if node.name == "shard_map" and private_jax.is_pmap(node.eqn.params["jaxpr"]))
    specs = {v: spec for node in pmaps for v, spec in zip(node.operands, node.eqn.params["in_specs"], strict=True)}
    return {position: specs[variable] for position, variable in enumerate(graph.inputs) if variable in specs}


def with_jit_options(program: Program) -> Program:
    """Each input and output with the sharding and the donation that a `jit` which takes or returns it asks for."""
    shardings: dict[tuple[str, int], NamedSharding] = {}
    donated: set[int] = set()
    for eqn in (eqn for eqn in program.jaxpr.eqns if eqn.primitive.name == "jit"):
        for side, atoms in (("in", eqn.invars), ("out", eqn.outvars)):
            for atom, sharding in zip(atoms, eqn.params[f"{side}_shardings"], strict=True):
                if isinstance(sharding, NamedSharding):
                    shardings.setdefault((side, id(atom)), meshes.abstract(sharding))
        donated.update(id(atom) for atom, flag in zip(eqn.invars, eqn.params["donated_invars"], strict=True) if flag)

    def as_asked(side: str, leaf: Leaf, atom: core.Var | core.Literal) -> Leaf:
        return replace(
            leaf, sharding=shardings.get((side, id(atom)), leaf.sharding), donated=side == "in" and id(atom) in donated
        )

    body = program.jaxpr.jaxpr
    inputs = tuple(map(functools.partial(as_asked, "in"), program.inputs, body.invars))
    return replace(
        program, inputs=inputs, outputs=tuple(map(functools.partial(as_asked, "out"), program.outputs, body.outvars))
    )


def pure(fn: Callable[..., object]) -> Callable[..., object]:
    """As `jit` needs it. What it updates in place, in Flax NNX or a `jax.Ref`, it also returns, to be checked."""

    @functools.wraps(fn, updated=())
    def returning_updates(*arguments: object) -> object:
        given = jax.tree.map(_as_ref, statics.revealed(arguments), is_leaf=lambda node: isinstance(node, _RefValue))
        before = dict(jax.tree.leaves_with_path(given))
        result = statics.hide_in_models(fn(*given))
        updated = {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf[...] if isinstance(leaf, jax.Ref) else leaf
            for path, leaf in jax.tree.leaves_with_path(given)
            if isinstance(leaf, jax.Ref) or (isinstance(leaf, jax.Array) and leaf is not before.get(path))
        }
        return WithUpdates(result, updated) if updated else result

    return returning_updates


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WithUpdates:
    result: object
    updated: object


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _RefValue:
    """What a `jax.Ref` among the arguments holds, so that the caller's stays as it is."""

    value: jax.Array


def _as_value(leaf: object) -> object:
    if not isinstance(leaf, jax.Ref):
        return leaf
    return _RefValue(jax.device_put(leaf[...], leaf.sharding))


def _as_ref(node: object) -> object:
    return jax.new_ref(node.value) if isinstance(node, _RefValue) else node


def mesh_of(leaf: object) -> Mesh | AbstractMesh | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None
