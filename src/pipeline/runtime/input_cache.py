"""Inputs on the devices, kept for the next strategy while there is room."""

import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, cast

import jax
from jax.sharding import Mesh, NamedSharding

from pipeline.hlo.memory import compiled_memory
from pipeline.program.dtypes import is_key
from pipeline.runtime.executable import Arguments, Executable
from pipeline.runtime.generating import Generator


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

    def prepare(self, executable: Executable) -> None:
        """Start to compile what makes the inputs. `making_bytes` waits for that."""
        self._generator(executable)

    def making_bytes(self, executable: Executable) -> int:
        """What a device needs while the inputs are made."""
        return executable.input_bytes + self._generator(executable).temporary_bytes

    def resident_bytes(self, executable: Executable) -> dict[Hashable, int]:
        """What stays on a device between a program's calls. Programs with equal keys share it."""
        resident = {_held_key(executable): executable.input_bytes}
        if executable.copies_inputs:
            resident[executable] = executable.unplaced_bytes or executable.input_bytes
        return resident

    def placed(self, executable: Executable) -> list[jax.Array]:
        """The inputs, laid out by the program's specs."""
        key = _held_key(executable)
        if key not in self._held or any(array.is_deleted() for array in self._held[key].value):
            self.making_bytes(executable)  # waits for the compile, which is no part of the time
            start = time.perf_counter()
            self._held[key] = _Held(self._made(executable), time.perf_counter() - start, executable.input_bytes)
        return list(map(_relabelled, self._held[key].value, executable.shardings))

    def arguments(self, executable: Executable) -> Arguments:
        """The arguments that stay intact. `for_call` gives those that a call may use up."""
        if executable not in self._held:
            placed = self._as_given(executable)
            start = time.perf_counter()
            arguments = jax.block_until_ready(executable.arguments(placed))
            self._held[executable] = _Held(
                arguments, time.perf_counter() - start, self.resident_bytes(executable).get(executable, 0)
            )
        held: Arguments = self._held[executable].value
        return held

    def placement_s(self, executable: Executable) -> float:
        return self._held[_held_key(executable)].seconds + self._held[executable].seconds

    def for_call(self, executable: Executable, *, spare: bool = True) -> Arguments:
        """With donated inputs restored: from a copy if there is room to `spare`, else by making them anew."""
        arguments = self.arguments(executable)
        if not executable.donates:
            return arguments
        if not spare and not self._generator(executable).gives_views:
            self._held.clear()
            return arguments
        return tuple(jax.block_until_ready(executable.with_copies(arguments)))

    def _made(self, executable: Executable) -> list[jax.Array]:
        return self._generator(executable)(lend=executable.shares_inputs)

    def _as_given(self, executable: Executable) -> list[Any]:
        return [executable.unplaced.get(position, array) for position, array in enumerate(self.placed(executable))]

    def _generator(self, executable: Executable) -> Generator:
        key = _layout_key(executable)
        if key not in self._generators:
            shardings = list(map(_on_auto_axes, executable.shardings))
            self._generators[key] = Generator(executable.inputs, shardings, self.room_bytes // 4)
        return self._generators[key]


class ChangedInputs(InputCache):
    """Those of another cache, each changed as it is asked for."""

    def __init__(self, given: InputCache, change: Callable[[int, jax.Array], jax.Array]) -> None:
        """`change` takes a position and its array."""
        super().__init__(given.room_bytes)
        self._given, self._change, self._generators = given, change, given._generators

    def make_room(self, needed_bytes: int) -> None:
        super().make_room(needed_bytes)
        self._given.make_room(needed_bytes + sum(held.bytes for held in self._held.values()))

    def _made(self, executable: Executable) -> list[jax.Array]:
        arrays = self._given.placed(executable)
        memory = compiled_memory(executable.compiled) if executable.compiled else None
        self._given.make_room(memory.total if memory else executable.input_bytes)
        for position, array in enumerate(arrays):  # in place, so that what is no longer held is freed on the way
            arrays[position] = self._change(position, array)
        return arrays

    def _as_given(self, executable: Executable) -> list[Any]:
        return self.placed(executable)


def _on_auto_axes(sharding: NamedSharding) -> NamedSharding:
    mesh = cast(Mesh, sharding.mesh)
    return sharding.update(mesh=Mesh(mesh.devices, mesh.axis_names)) if mesh.explicit_axes else sharding


def _layout_key(executable: Executable) -> Hashable:
    sharded = executable.mesh.size > 1
    return executable.inputs, *((s.memory_kind, sharded and (s.mesh.shape_tuple, s.spec)) for s in executable.shardings)


def _held_key(executable: Executable) -> Hashable:
    return _layout_key(executable), None if executable.shares_inputs else executable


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
