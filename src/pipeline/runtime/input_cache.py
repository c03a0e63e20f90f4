"""Inputs on the devices, kept for the next strategy while there is room."""

import time
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from pipeline.program import meshes
from pipeline.runtime.executable import Executable
from pipeline.runtime.generating import Generator
from pipeline.runtime.inputs import is_key


@dataclass(frozen=True)
class _Held:
    value: Any
    seconds: float
    bytes: int  # per device


class InputCache:
    """Every rank must make the same calls, since making inputs is a program that they run together."""

    def __init__(self, room_bytes: int) -> None:
        self.room_bytes = room_bytes
        self._generators: dict[Hashable, Generator] = {}
        self._held: dict[Hashable, _Held] = {}

    def make_room(self, needed_bytes: int) -> None:
        if sum(held.bytes for held in self._held.values()) + needed_bytes > self.room_bytes:
            self._held.clear()

    def keep_only(self, keys: Collection[Hashable] = ()) -> None:
        self._held = {key: held for key, held in self._held.items() if key in keys}

    def prepare(self, program: Executable) -> None:
        """Start to compile what makes the inputs. `making_bytes` waits for that."""
        self._generator(program)

    def making_bytes(self, program: Executable) -> int:
        """What a device needs while the inputs are made."""
        return program.input_bytes + self._generator(program).temporary_bytes

    def resident_bytes(self, program: Executable) -> dict[Hashable, int]:
        """What stays on a device between a program's calls. Programs with equal keys share it."""
        resident = {_held_key(program): program.input_bytes}
        if program.copies_inputs:
            resident[program] = program.unplaced_bytes or program.input_bytes
        return resident

    def placed(self, program: Executable) -> list[jax.Array]:
        """The inputs, laid out by the program's specs."""
        key = _held_key(program)
        if key not in self._held or any(array.is_deleted() for array in self._held[key].value):
            generate = self._generator(program)
            start = time.perf_counter()
            self._held[key] = _Held(generate(), time.perf_counter() - start, program.input_bytes)
        return list(map(_relabelled, self._held[key].value, program.shardings))

    def arguments(self, program: Executable) -> tuple[Any, ...]:
        """The arguments that stay intact. `for_call` gives those that a call may use up."""
        if program not in self._held:
            placed = self.placed(program)
            start = time.perf_counter()
            arguments = jax.block_until_ready(program.arguments(placed))
            self._held[program] = _Held(
                arguments, time.perf_counter() - start, self.resident_bytes(program).get(program, 0)
            )
        held: tuple[Any, ...] = self._held[program].value
        return held

    def placement_s(self, program: Executable) -> float:
        return self._held[_held_key(program)].seconds + self._held[program].seconds

    def for_call(self, program: Executable, *, spare: bool = True) -> tuple[Any, ...]:
        """With donated inputs restored: from a copy if there is room to `spare`, else by making them anew."""
        arguments = self.arguments(program)
        if not program.strategy.donate:
            return arguments
        if not spare and not self._generator(program).cuts:  # views cannot be donated
            self._held.clear()
            return arguments
        restored = [
            jax.tree.map(_copy, argument) if position in program.strategy.donate else argument
            for position, argument in enumerate(arguments)
        ]
        return tuple(jax.block_until_ready(restored))

    def _generator(self, program: Executable) -> Generator:
        key = _layout_key(program)
        if key not in self._generators:
            mesh = meshes.build_mesh(program.mesh.shape, list(program.device_numbers))
            shardings = [NamedSharding(mesh, spec) for spec in program.specs]
            self._generators[key] = Generator(program.inputs, shardings, self.room_bytes // 4)
        return self._generators[key]


def _layout_key(program: Executable) -> Hashable:
    specs = (tuple(program.mesh.shape.items()), tuple(program.specs)) if program.mesh.size > 1 else None
    return program.inputs, specs


def _held_key(program: Executable) -> Hashable:
    """Code that runs on the host can donate inputs unasked, so it shares them with no other."""
    on_host = not program.strategy.jit or program.strategy.place is not None
    return _layout_key(program), program if on_host else None


def _relabelled(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """The same buffers under another mesh."""
    if array.sharding == sharding:
        return array
    if not is_key(array.dtype):
        relabelled: jax.Array = jax.device_put(array, sharding)
        return relabelled
    # device_put refuses keys that span processes.
    blocks = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, blocks)


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return np.copy(leaf) if isinstance(leaf, np.ndarray) else leaf
    return _copy_on_devices(leaf)


_copy_on_devices = jax.jit(jnp.copy)  # keeps the layout, and leaves an uncommitted array uncommitted
