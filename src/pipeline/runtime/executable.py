"""A program on devices: what to compile, what to call it with, and how to read its result."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, NamedSharding

from pipeline.hlo.memory import CompiledMemory, compiled_memory
from pipeline.program import meshes
from pipeline.program.compilation import compile_program, in_mesh
from pipeline.program.program import Leaf, Program, output_paths
from pipeline.results.records import ArrayInfo
from pipeline.runtime.inputs import Inputs
from pipeline.runtime.outputs import Output, read_output

Arguments: TypeAlias = tuple[Any, ...]  # pytrees of arrays


@dataclass(frozen=True)
class Definition:
    """How the user wrote a program, so that a fix can be spelt in their terms."""

    name: str = ""  # of its function
    function: Callable[[Sequence[Any]], object] | None = None  # of the input leaves, if it can be called again
    files: tuple[str, ...] = ()  # of a workload's functions
    variant: str | None = None
    in_constants: bool = False  # its specs are a module's, such as IN_SPECS
    in_specs: object = None
    specs_are_free: bool = True  # they are not part of what it computes, as they are for a function of one shard


class Executable:
    """A subclass calls it in another way, such as from the host or through `pmap`, and may have no `program`."""

    is_compiled = True  # else it is driven from the host
    compiles_without_inputs = True
    copies_inputs = False  # whether `arguments` makes new arrays
    takes_inputs = True  # else `arguments` makes other arrays of them
    shares_inputs = True  # with other executables; code on the host may donate them unasked
    unplaced_bytes: int | None = None
    unplaced: Mapping[int, object] = {}  # what every call is given as it stands, and so copies, in place of an input
    call: Callable[..., object]

    def __init__(
        self,
        trace: Callable[[], Program],
        leaves: Sequence[Leaf],
        inputs: Inputs,
        mesh: Mesh,
        definition: Definition | None = None,
    ) -> None:
        """`leaves` are the program's inputs, which are known before it is traced."""
        self._trace, self.leaves, self.inputs, self.mesh = trace, leaves, inputs, mesh
        self.definition = definition or Definition()
        self.device_numbers = {device: number for number, device in enumerate(mesh.devices.flat)}
        replicated = NamedSharding(mesh, jax.P())
        self.shardings = [meshes.on_devices(leaf.sharding or replicated, mesh) for leaf in leaves]
        self.compiled: jax.stages.Compiled | None = None
        self.options: dict[str, Any] | None = None  # the compiler's, besides the program's own
        self.compile_s: float | None = None
        self.run_s: float | None = None  # of the last `run`

    @staticmethod
    def of(program: Program, inputs: Inputs, mesh: Mesh, definition: Definition | None = None) -> "Executable":
        return Executable(lambda: program, program.inputs, inputs, mesh, definition)

    @cached_property
    def program(self) -> Program:
        """All that a call does, from the inputs on. Raises if that cannot be traced."""
        return self._trace()

    @property
    def sharded_program(self) -> Program:
        """With the shardings that the compiler chose for its inputs, so that a changed copy takes the same arrays."""
        pairs = zip(self.program.inputs, self.shardings, strict=True)
        return replace(self.program, inputs=tuple(replace(x, sharding=meshes.abstract(s)) for x, s in pairs))

    @property
    def compiled_jaxpr(self) -> ClosedJaxpr | None:
        return self.program.jaxpr if self.compiled else None

    @property
    def specs(self) -> list[jax.P]:
        return [sharding.spec for sharding in self.shardings]

    @property
    def donates(self) -> bool:
        return any(leaf.donated for leaf in self.leaves)

    @property
    def input_bytes(self) -> int:
        """Per device."""
        return sum(
            meshes.size_in_bytes(sharding.shard_shape(leaf.shape), leaf.dtype)
            for leaf, sharding in zip(self.inputs.leaves, self.shardings, strict=True)
        )

    def memory(self, compiled: jax.stages.Compiled) -> CompiledMemory | None:
        if (memory := compiled_memory(compiled)) is None:
            return None
        structure: Any = compiled.in_tree
        taken = structure.flatten_up_to(compiled.input_shardings)
        if not self.takes_inputs or len(taken) != len(self.leaves):
            return memory
        unread = {False: 0, True: 0}  # by whether it lies on the host
        for leaf, sharding, chosen in zip(self.leaves, self.shardings, taken, strict=True):
            if chosen is None:
                unread[leaf.on_host] += meshes.size_in_bytes(sharding.shard_shape(leaf.type.shape), leaf.type.dtype)
        return replace(memory, unread=unread[False], on_host=memory.on_host + unread[True])

    def in_mesh(self) -> AbstractContextManager[None]:
        return in_mesh(self.mesh)

    def arguments(self, placed: Sequence[jax.Array]) -> Arguments:
        return tuple(placed)

    def with_copies(self, arguments: Arguments) -> Arguments:
        """Of what a call would donate."""
        return tuple(copied(x) if leaf.donated else x for x, leaf in zip(arguments, self.leaves, strict=True))

    def compile(self, arguments: Arguments | None = None) -> None:
        """`arguments` are given where it does not compile without them."""
        start = time.perf_counter()
        self._compile(arguments)
        self.compile_s = time.perf_counter() - start if self.compiled else None

    def _compile(self, arguments: Arguments | None) -> None:
        self.call = self.compiled = compile_program(self.program, self.mesh, self.options)
        for position, chosen in enumerate(self.compiled.input_shardings[0]):
            if self.leaves[position].sharding is None and isinstance(chosen, NamedSharding):
                self.shardings[position] = chosen

    def run(self, arguments: Arguments) -> object:
        with self.in_mesh():
            start = time.perf_counter()
            result = jax.block_until_ready(self.call(*arguments))
            self.run_s = time.perf_counter() - start
        return result

    def outputs(self, result: object) -> list[Output]:
        return [read_output(path, leaf, self.device_numbers) for path, leaf in self._named(result)]

    def describe_inputs(self) -> list[ArrayInfo]:
        return [
            meshes.describe(path, leaf.shape, leaf.dtype, sharding, self.mesh)
            for path, leaf, sharding in zip(self.inputs.paths, self.inputs.leaves, self.shardings, strict=True)
        ]

    def describe_outputs(self, compiled: jax.stages.Compiled) -> list[ArrayInfo]:
        try:
            named = self._named(compiled.out_info)
        except AssertionError:  # JAX 0.10 finds no layouts where an absent GPU has an ordered callback
            pairs = zip(self.program.outputs, jax.tree.leaves(compiled.output_shardings), strict=True)
            named = [(leaf.path, leaf.type.update(sharding=sharding)) for leaf, sharding in pairs]
        return [meshes.describe(path, leaf.shape, leaf.dtype, leaf.sharding, self.mesh) for path, leaf in named]

    def _named(self, result: object) -> list[tuple[str, Any]]:
        return list(zip(self._output_paths(result), jax.tree.leaves(result), strict=True))

    def _output_paths(self, result: object) -> list[str]:
        return [leaf.path for leaf in self.program.outputs] if self.compiled else output_paths(result)


def copied(leaf: object) -> object:
    if not isinstance(leaf, jax.Array):
        return np.copy(leaf) if isinstance(leaf, np.ndarray) else leaf
    if leaf.sharding.memory_kind == "pinned_host":
        return jax.device_put(leaf, leaf.sharding, may_alias=False)
    return _copy_on_devices(leaf)


_copy_on_devices = jax.jit(jnp.copy)  # keeps the sharding, and leaves an uncommitted array uncommitted
