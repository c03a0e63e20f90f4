"""`pmap`, which wants each process's blocks stacked on a leading axis, and returns them that way."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.failures import NotApplicableError
from pipeline.frontends.workload.contract import Strategy
from pipeline.frontends.workload.making import Made
from pipeline.frontends.workload.strategies import CalledWithTrees
from pipeline.program import meshes
from pipeline.program.compilation import compile_lowered
from pipeline.program.dtypes import is_key
from pipeline.program.offline import is_absent
from pipeline.program.settings import settings_kept
from pipeline.results.records import ArrayInfo
from pipeline.runtime.executable import Arguments
from pipeline.runtime.outputs import Output, Shard, to_host


class Pmapped(CalledWithTrees):
    copies_inputs = True

    def __init__(self, strategy: Strategy, made: Made, devices: Sequence[jax.Device]) -> None:
        if len(strategy.mesh) != 1:
            raise NotApplicableError(f"pmap needs a mesh of one axis, not {strategy.mesh}.")
        super().__init__(strategy, made, devices)
        out_specs = jax.tree.leaves(strategy.out_specs, is_leaf=lambda node: isinstance(node, PartitionSpec))
        for spec in (*self.specs, *out_specs):
            if any(meshes.axes_of(entry) for entry in tuple(spec)[1:]):
                raise NotApplicableError(f"pmap splits only the leading axis, not {spec}.")
        if not any(map(_is_split, self.specs)):
            raise NotApplicableError("pmap needs an input that is split.")
        (axis,) = strategy.mesh
        local = [device for device in devices if is_absent(self.mesh) or device.process_index == jax.process_index()]
        self._local_mesh = Mesh(np.array(local), (axis,))
        self._unplaced = strategy.name == "pmap_unplaced"
        if self._unplaced and len(devices) > 1:  # one device has nothing to copy
            self.unplaced_bytes = sum(meshes.size_in_bytes(leaf.shape, leaf.dtype) for leaf in self._stacked_structs())

        def workload(*blocks: Any) -> Any:
            return strategy.fn(
                *made.in_tree.unflatten(list(map(_as_weak_as, jax.tree.leaves(blocks), self.inputs.leaves)))
            )

        in_axes = made.in_tree.unflatten([0 if _is_split(spec) else None for spec in self.specs])
        self._pmapped = jax.pmap(workload, axis, in_axes=in_axes, devices=devices, donate_argnums=strategy.donate)
        self.compiles_without_inputs = jax.process_count() == 1  # across processes, pmap lowers only real arrays

    def in_mesh(self) -> AbstractContextManager[None]:
        return settings_kept()  # pmap brings its own mesh

    def arguments(self, placed: Sequence[jax.Array]) -> Arguments:
        blocks = [[shard.data for shard in sorted(array.addressable_shards, key=self._position)] for array in placed]
        if self._unplaced:
            stacked = [_uncommitted(own, stack=_is_split(spec)) for own, spec in zip(blocks, self.specs, strict=True)]
            return tuple(self.made.in_tree.unflatten(stacked))
        leaves, split = {}, {}
        for position, (own, struct, spec) in enumerate(zip(blocks, self._stacked_structs(), self.specs, strict=True)):
            if _is_split(spec) and self._may_view(own[0]):
                views = [jax.device_put(np.asarray(block)[None], *block.devices()) for block in own]
                leaves[position] = jax.make_array_from_single_device_arrays(struct.shape, struct.sharding, views)
            elif _is_split(spec):
                shape = (struct.shape[0] * struct.shape[1], *struct.shape[2:])
                split[position] = jax.make_array_from_single_device_arrays(shape, struct.sharding, own)
            else:
                leaves[position] = jax.make_array_from_single_device_arrays(struct.shape, struct.sharding, own)
        # One program for all leaves and devices: block by block, each would be compiled.
        rows = PartitionSpec(*self._local_mesh.axis_names)
        stack = jax.shard_map(_with_leading_axis, mesh=self._local_mesh, in_specs=rows, out_specs=rows)
        with jax.set_mesh(self._local_mesh):
            leaves |= jax.jit(stack)(split) if split else {}
        return tuple(self.made.in_tree.unflatten([leaves[position] for position in range(len(placed))]))

    def _may_view(self, block: jax.Array) -> bool:
        """On the CPU, NumPy adds the axis with no compile and no copy. But a view cannot be donated."""
        plain = not (is_key(block.dtype) or block.weak_type)
        return plain and jax.default_backend() == "cpu" and not self.strategy.donate

    def _compile(self, arguments: Arguments | None) -> None:
        with self.in_mesh():
            lowered = self._pmapped.lower(*arguments or self.made.in_tree.unflatten(self._stacked_structs()))
        self.compiled = compile_lowered(lowered, self.mesh, {})
        self.call = self._pmapped  # its handling of arguments is part of what it costs

    def outputs(self, result: Any) -> list[Output]:
        outputs = []
        for (path, leaf), (shape, sharding) in zip(self._named(result), self._wholes(result), strict=True):
            blocks = []
            for shard in leaf.addressable_shards:
                index = sharding.devices_indices_map(shape)[shard.device]
                bounds = tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))
                blocks.append(Shard(f"device {self._position(shard)}", bounds, to_host(shard.data)[0, ...]))
            outputs.append(Output(path, shape, leaf.dtype, sharding, blocks))
        return outputs

    def describe_outputs(self, compiled: jax.stages.Compiled) -> list[ArrayInfo]:
        stacked = compiled.out_info
        return [
            meshes.describe(path, shape, leaf.dtype, sharding, self.mesh)
            for (path, leaf), (shape, sharding) in zip(self._named(stacked), self._wholes(stacked), strict=True)
        ]

    def _wholes(self, stacked: Any) -> list[tuple[tuple[int, ...], NamedSharding]]:
        """The shape and layout of the arrays that the stacked results stand for."""
        wholes = []
        specs = meshes.specs_by_leaf(self.strategy.out_specs, stacked)
        for leaf, spec in zip(jax.tree.leaves(stacked), specs, strict=True):
            shape = (leaf.shape[1] * self.mesh.size, *leaf.shape[2:]) if _is_split(spec) else leaf.shape[1:]
            wholes.append((shape, NamedSharding(self.mesh, spec)))
        return wholes

    def _stacked_structs(self) -> list[jax.ShapeDtypeStruct]:
        structs = []
        for leaf, spec, sharding in zip(self.inputs.leaves, self.specs, self.shardings, strict=True):
            shape = (self._local_mesh.size, *sharding.shard_shape(leaf.shape)) if _is_split(spec) else leaf.shape
            local = NamedSharding(self._local_mesh, PartitionSpec(*tuple(spec)[:1]))
            structs.append(jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=local))
        return structs

    def _position(self, shard: jax.Shard) -> int:
        return self.device_numbers[shard.device]


def _is_split(spec: PartitionSpec) -> bool:
    return any(meshes.axes_of(entry) for entry in spec)


def _with_leading_axis(blocks: dict[int, jax.Array]) -> dict[int, jax.Array]:
    return {position: block[None] for position, block in blocks.items()}


def _as_weak_as(block: jax.Array, leaf: jax.ShapeDtypeStruct) -> Any:
    """A Python scalar loses its weak type on the way into pmap, and would then widen what it is multiplied with."""
    if not leaf.weak_type:
        return block
    return jax.lax.convert_element_type_p.bind(block, new_dtype=block.dtype, weak_type=True, sharding=None)


def _uncommitted(blocks: Sequence[Any], *, stack: bool) -> jax.Array:
    """On the default device and free to move, as `jnp.asarray` leaves an array."""
    first = blocks[0]
    data = jnp.asarray(np.stack([to_host(block) for block in blocks]) if stack else to_host(first))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(first)) if is_key(first.dtype) else data
