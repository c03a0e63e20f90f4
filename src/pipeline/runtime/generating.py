"""Making a workload's inputs in one layout."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.extend.core
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.hlo.memory import compiled_memory
from pipeline.program import meshes
from pipeline.program.compilation import UNTUNED
from pipeline.program.dtypes import is_key
from pipeline.program.remesh import meshes_named
from pipeline.program.unshard import Unshard
from pipeline.runtime import filling
from pipeline.runtime.inputs import Inputs
from pipeline.runtime.outputs import Array, to_host

Compiling = Future[jax.stages.Compiled]

_COMPILERS = ThreadPoolExecutor(2, "inputs")
_MOST_CUT_BYTES = 512 << 20  # copying more takes longer than a compile


class Generator:
    """Each device makes its own part. It compiles in the background until it is needed.

    Virtual devices in one process share their memory. There, inputs that one device can make within `spare_bytes` are
    made whole and cut up, so that all layouts and the reference share one compile.
    """

    def __init__(self, inputs: Inputs, shardings: Sequence[NamedSharding], spare_bytes: int = 0) -> None:
        self._inputs, self._shardings, self._spare_bytes = inputs, shardings, spare_bytes
        self._traced = [s for n, s in enumerate(shardings) if n not in inputs.host and n not in inputs.filled]
        self._compiling: dict[Hashable, Compiling] = {}
        self.cuts = False
        if self._traced:
            mesh = cast(Mesh, self._traced[0].mesh)
            shared = mesh.devices.flat[0].platform == "cpu" and not mesh.is_multi_process
            self.cuts = mesh.size > 1 and shared and inputs.total_bytes <= min(spare_bytes, _MOST_CUT_BYTES)
            self._compiling[None] = self._whole(mesh) if self.cuts or mesh.size == 1 else self._compile(self._traced)
        for leaf, sharding in dict.fromkeys((inputs.leaves[n], shardings[n]) for n in sorted(inputs.filled)):
            if not filling.fills_on_host(leaf):
                with jax.set_mesh(cast(Mesh, sharding.mesh)):
                    lowered = filling.lowered_filler(leaf, sharding)
                self._compiling[leaf, sharding] = _COMPILERS.submit(lowered.compile, UNTUNED)

    def _whole(self, mesh: Mesh) -> Compiling:
        device = mesh.devices.flat[0]
        if device not in self._inputs.whole:
            alone = NamedSharding(meshes.build_mesh(dict.fromkeys(mesh.shape, 1), [device]), PartitionSpec())
            self._inputs.whole[device] = self._compile([alone] * len(self._traced))
        return self._inputs.whole[device]

    def _compile(self, shardings: list[NamedSharding]) -> Compiling:
        program = self._inputs.maker
        assert program is not None
        with jax.set_mesh(cast(Mesh, shardings[0].mesh)):
            run = jax.extend.core.jaxpr_as_fun(program)
            if next(meshes_named(program), None) is not None:  # it places its arrays on one device
                run = functools.partial(Unshard().jaxpr, program, [])
            lowered = filling.lowered_with_random(jax.jit(lambda: list(run()), out_shardings=shardings).trace())
        return _COMPILERS.submit(lowered.compile, UNTUNED)

    @functools.cached_property
    def _compiled(self) -> dict[Hashable, jax.stages.Compiled]:
        if self.cuts:
            memory = compiled_memory(self._compiling[None].result())
            if memory is None or memory.total > self._spare_bytes:
                self.cuts, self._compiling[None] = False, self._compile(self._traced)
        return {key: compiling.result() for key, compiling in self._compiling.items()}

    @property
    def temporary_bytes(self) -> int:
        memories = {key: memory for key, each in self._compiled.items() if (memory := compiled_memory(each))}
        return max((m.total if self.cuts and key is None else m.temporaries for key, m in memories.items()), default=0)

    def __call__(self, *, lend: bool = False) -> list[jax.Array]:
        made = iter(self._compiled[None]() if self._traced else ())
        arrays: list[jax.Array] = jax.block_until_ready(
            [self._array(n, made, lend) for n in range(len(self._shardings))]
        )
        return arrays

    @property
    def gives_views(self) -> bool:
        """Which must not be donated."""
        return self.cuts or any(map(self._lends, self._inputs.host))

    def _lends(self, position: int) -> bool:
        """Whether the caller's own array lies as it is wanted."""
        given = self._inputs.host[position]
        return isinstance(given, jax.Array) and given.sharding == self._shardings[position] and not given.weak_type

    def _array(self, position: int, made: Iterator[jax.Array], lend: bool) -> Any:
        leaf, sharding = self._inputs.leaves[position], self._shardings[position]
        if position in self._inputs.host:
            given = self._inputs.host[position]
            return given if lend and self._lends(position) else _sliced(given, leaf.dtype, sharding)
        if position not in self._inputs.filled:
            if not self.cuts:
                return next(made)
            if leaf.weak_type:  # device_put keeps that, but compiles for each shape
                return jax.device_put(next(made), sharding)
            replicas = math.prod(sharding.shard_shape(leaf.shape)) * sharding.mesh.size > leaf.size
            return _sliced(next(made), leaf.dtype, sharding, copy=replicas)
        if filling.fills_on_host(leaf):
            return _sliced(filling.filled_on_host(leaf, position), leaf.dtype, sharding)
        return self._compiled[leaf, sharding](np.uint32(position))


def packed(inputs: Inputs, device: jax.Device) -> bytes:
    """What makes the inputs whole, for another process on this machine. Empty if there is nothing that could travel."""
    if device.platform != "cpu" or device not in inputs.whole:
        return b""
    compiled = inputs.whole[device].result()
    if "custom-call" in (compiled.as_text() or "custom-call"):  # its target is set up only by lowering
        return b""
    try:
        return bytes(serialize_executable.serialize(compiled)[0])
    except (ValueError, NotImplementedError):
        return b""


def unpack(content: bytes, inputs: Inputs, device: jax.Device) -> None:
    trees = (
        jax.tree.structure(((), {})),
        jax.tree.structure([0] * (len(inputs.leaves) - len(inputs.host) - len(inputs.filled))),
    )
    load = functools.partial(serialize_executable.deserialize_and_load, content, *trees, execution_devices=[device])
    inputs.whole[device] = _COMPILERS.submit(load)


def _on_host(array: jax.Array) -> tuple[Array, bool]:
    """With whether it is a new array. NumPy's own copy of a sharded one would stay for as long as that lives."""
    if array.is_fully_replicated or is_key(array.dtype):
        return to_host(array), False
    whole = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
    return whole, True


def _sliced(array: Any, dtype: Any, sharding: NamedSharding, *, copy: bool = True) -> jax.Array:
    """Without a copy a CPU device shares the array's memory, which a donation may overwrite."""
    whole = array
    if isinstance(array, jax.Array):
        whole, is_new = _on_host(array)
        copy = copy and not (is_new and sharding.mesh.size == 1)
    stored = whole.dtype if is_key(dtype) else dtype
    taken = np.array if copy else np.asarray
    placed = jax.make_array_from_callback(whole.shape, sharding, lambda index: taken(whole[index], stored))
    if not is_key(dtype):
        return placed
    with jax.set_mesh(cast(Mesh, sharding.mesh)):
        keys: jax.Array = jax.random.wrap_key_data(placed, impl=jax.random.key_impl(array))
    return keys
