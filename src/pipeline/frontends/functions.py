"""From a Python function and the types of its arguments to a `Program`."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from pipeline import ownership, private_jax
from pipeline.program import meshes
from pipeline.program.compilation import in_mesh
from pipeline.program.device_counts import with_permutations_for_one
from pipeline.program.equations import OWN_BACKWARD
from pipeline.program.program import Leaf, Program, argument_positions, output_paths, type_of
from pipeline.program.refs import without_refs
from pipeline.program.settings import settings_kept
from pipeline.runtime.executable import Definition, Executable
from pipeline.runtime.inputs import Inputs


def trace(
    fn: Callable[..., object], in_tree: PyTreeDef, leaves: Sequence[Leaf], mesh: Mesh | None, out_specs: object = None
) -> Program:
    """With `mesh` in context. `out_specs` is a pytree prefix of the result, in which None is the compiler's choice."""
    private_jax.let_shard_maps_follow_context()
    with (
        settings_kept() if mesh is None else in_mesh(mesh),
        private_jax.backward_functions_keep_their_lines(OWN_BACKWARD),
        private_jax.nested_options_hoisted() as options,
    ):
        # A new function each time, so that no strategy's compile time is cut short by another's cached trace.
        traced = jax.make_jaxpr(lambda *values: fn(*in_tree.unflatten(values)), return_shape=True)
        jaxpr, results = traced(*(leaf.struct() for leaf in leaves))
    abstract = meshes.abstract_mesh({}) if mesh is None else mesh.abstract_mesh
    specs = meshes.given_by_leaf(out_specs, results)
    outputs = tuple(
        Leaf(path, type_of(aval)).with_spec(abstract, spec)
        for path, aval, spec in zip(output_paths(results), jaxpr.out_avals, specs, strict=True)
    )
    program = Program(jaxpr, abstract, tuple(leaves), outputs, in_tree, jax.tree.structure(results), options)
    return without_refs(with_permutations_for_one(program) if mesh and mesh.size == 1 else program)


def input_leaves(
    inputs: Inputs, in_tree: PyTreeDef, mesh: Mesh, specs: Sequence[PartitionSpec], donate: Collection[int] = ()
) -> list[Leaf]:
    """`donate` has positions among the arguments. Raises NotApplicableError if a spec does not divide its array."""
    owners = argument_positions(in_tree)
    for path, leaf, spec in zip(inputs.paths, inputs.leaves, specs, strict=True):
        meshes.require_even_split(path, leaf.shape, spec, mesh, inputs.size)
    return [
        Leaf(path, leaf, NamedSharding(mesh.abstract_mesh, spec), owner in donate)
        for path, leaf, spec, owner in zip(inputs.paths, inputs.leaves, specs, owners, strict=True)
    ]


def on_one_device(
    fn: Callable[..., object], inputs: Inputs, in_tree: PyTreeDef, mesh: Mesh, donate: Collection[int] = ()
) -> Executable:
    """`mesh` has one device, under the names that `fn` may use."""
    leaves = input_leaves(inputs, in_tree, mesh, [PartitionSpec()] * len(inputs.leaves), donate)
    return Executable(lambda: trace(fn, in_tree, leaves, mesh), leaves, inputs, mesh, definition_of(fn, in_tree))


def definition_of(fn: Callable[..., object], in_tree: PyTreeDef, **more: Any) -> Definition:
    return replace(Definition(getattr(fn, "__name__", ""), lambda leaves: fn(*in_tree.unflatten(leaves))), **more)


def file_of(fn: Callable[..., object]) -> tuple[str, int] | None:
    """With the line at which it is defined."""
    code = getattr(inspect.unwrap(getattr(inspect.unwrap(fn), "func", fn)), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


def defined_at(fn: Callable[..., object], is_user_file: Callable[[str], bool]) -> str | None:
    place = file_of(fn)
    return ownership.place(*place) if place and is_user_file(place[0]) else None


def parameter_names(fn: Callable[..., object]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(fn).parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return []


def leaf_names(arguments: Sequence[object], fn: Callable[..., object]) -> list[str]:
    """Leaves are called what `fn` calls them, such as `params['w']`."""
    named = dict(enumerate(parameter_names(fn)))
    return [
        named.get(position, f"inputs[{position}]") + jax.tree_util.keystr(path)
        for position, argument in enumerate(arguments)
        for path, _ in jax.tree.leaves_with_path(argument)
    ]
