"""A program as it is written, on one device: with no sharding, and with each `shard_map` played device by device."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from pipeline.program import collectives
from pipeline.program.callbacks import is_silenced
from pipeline.program.meshes import abstract_mesh, axes_of
from pipeline.program.program import Leaf, Program
from pipeline.program.remesh import Remesh

# Under vmap these have no rule, or give other values than a device would get.
_ONE_BY_ONE = ("random_", "rng_", "ragged_dot", "pallas_call", "ffi_call", "pure_callback", "dot_product_attention")


def unshard(program: Program) -> Program:
    mesh = _one_device(program)
    outputs = tuple(
        leaf.with_spec(mesh, None if leaf.sharding is None else PartitionSpec()) for leaf in program.outputs
    )
    # Traced with no mesh at all, so that nothing in it names one.
    bare = replace(program, mesh=abstract_mesh({}), inputs=tuple(map(_without_mesh, program.inputs)))
    jaxpr = Unshard().apply(bare).jaxpr
    return replace(program, jaxpr=jaxpr, mesh=mesh, inputs=unsharded_inputs(program), outputs=outputs)


def unsharded_inputs(program: Program) -> tuple[Leaf, ...]:
    return tuple(leaf.with_spec(_one_device(program), PartitionSpec()) for leaf in program.inputs)


def _one_device(program: Program) -> AbstractMesh:
    return abstract_mesh(dict.fromkeys(program.mesh.axis_names, 1))


class Unshard(Remesh):
    """A `shard_map` becomes a `vmap` over each of its axes."""

    _lengths: Mapping[str, int] = {}  # of the mesh axes that are being played, in the mesh's order

    def sharding(self, sharding: NamedSharding) -> None:
        return None

    def aval(self, aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type, memory_space=aval.memory_space)

    def kernel(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        if eqn.primitive.name == "custom_partitioning":  # on one device, its rule does not come into play
            return self.inline(eqn, inputs)
        return self._for_each_device(functools.partial(super().kernel, eqn), eqn, inputs)

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        if self._lengths and (played := collectives.played(eqn, inputs, self._lengths)) is not None:
            return played
        if eqn.primitive.name.startswith(("debug_print", "debug_callback")):  # it has printed once already
            return []
        if is_silenced(eqn):  # vmap refuses its effect under a condition
            return [jnp.zeros(each.shape, each.dtype) for each in eqn.params["result_avals"]]
        return self._for_each_device(functools.partial(super().primitive, eqn), eqn, inputs)

    def _for_each_device(
        self, run: Callable[[list[Array]], list[Array]], eqn: core.JaxprEqn, inputs: list[Array]
    ) -> list[Array]:
        if math.prod(self._lengths.values()) > 1 and inputs and eqn.primitive.name.startswith(_ONE_BY_ONE):
            return list(jax.custom_batching.sequential_vmap(lambda operands: run(operands))(inputs))
        return run(inputs)

    def shard_map(self, eqn: core.JaxprEqn, inputs: list[Array], **changed: object) -> list[Array]:
        params, outer = eqn.params, self._lengths
        lengths = {axis: n for axis, n in params["mesh"].shape.items() if axis in params["newly_manual_axes"]}
        mapped = {axis: n for axis, n in lengths.items() if n > 1}

        def body(*shards: Array) -> list[Array]:
            self._lengths = {axis: n for axis, n in params["mesh"].shape.items() if axis in {*outer, *lengths}}
            try:
                return self._body(params["jaxpr"], shards)
            finally:
                self._lengths = outer

        run = body
        for axis, length in reversed(mapped.items()):
            in_axes = tuple(0 if axis in _named(spec) else None for spec in params["in_specs"])
            run = jax.vmap(run, in_axes, axis_name=axis, axis_size=length)
        stacks = run(*(_stacked(x, spec, mapped) for x, spec in zip(inputs, params["in_specs"], strict=True)))
        return [_joined(x, spec, mapped) for x, spec in zip(stacks, params["out_specs"], strict=True)]


def _without_mesh(leaf: Leaf) -> Leaf:
    offloaded = leaf.sharding is not None and leaf.sharding.memory_kind == "pinned_host"
    return leaf.with_spec(AbstractMesh((), ()), PartitionSpec() if offloaded else None)


def _named(spec: PartitionSpec) -> set[str]:
    return {axis for entry in spec.partitions for axis in axes_of(entry)} | set(spec.unreduced)


def _by_dimension(spec: PartitionSpec, rank: int, lengths: Mapping[str, int]) -> list[list[str]]:
    entries = [*spec.partitions, *[None] * rank][:rank]
    return [[axis for axis in axes_of(entry) if axis in lengths] for entry in entries]


def _stacked(array: Array, spec: PartitionSpec, lengths: Mapping[str, int]) -> Array:
    """Its shards, on a leading dimension for each mesh axis that `spec` names."""
    if _named(spec).isdisjoint(lengths):
        return array
    labels: list[str | int] = []
    shape: list[int] = []
    for dimension, axes in enumerate(_by_dimension(spec, jnp.ndim(array), lengths)):
        labels += [*axes, dimension]
        shape += [*map(lengths.__getitem__, axes), array.shape[dimension] // math.prod(lengths[a] for a in axes)]
    stack = jnp.reshape(array, shape)
    for axis in spec.unreduced & lengths.keys():  # one device holds all of the sum
        stack, labels = jnp.zeros((lengths[axis], *stack.shape), stack.dtype).at[0].set(stack), [axis, *labels]
    return _ordered(stack, labels, [*(axis for axis in lengths if axis in labels), *range(jnp.ndim(array))])


def _joined(stack: Array, spec: PartitionSpec, lengths: Mapping[str, int]) -> Array:
    """From a leading dimension for each mesh axis. Of what `spec` calls replicated, the first copy is taken."""
    for position, axis in reversed(list(enumerate(lengths))):
        if axis in spec.unreduced:
            stack = stack.sum(position, dtype=stack.dtype)
        elif axis not in _named(spec):
            stack = jax.lax.index_in_dim(stack, 0, position, keepdims=False)
    kept = [axis for axis in lengths if axis in _named(spec) - spec.unreduced]
    if not kept:
        return stack
    shard, by_dimension = stack.shape[len(kept) :], _by_dimension(spec, stack.ndim - len(kept), lengths)
    order: list[str | int] = []
    for dimension, axes in enumerate(by_dimension):
        order += [*axes, dimension]
    shape = [length * math.prod(lengths[a] for a in axes) for length, axes in zip(shard, by_dimension, strict=True)]
    return _ordered(stack, [*kept, *range(len(shard))], order).reshape(shape)


def _ordered(array: Array, labels: Sequence[str | int], order: Sequence[str | int]) -> Array:
    return jnp.transpose(array, [labels.index(label) for label in order])
