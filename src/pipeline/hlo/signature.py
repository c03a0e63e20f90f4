"""A compiled program's inputs: how each lies on the mesh, and whether its buffer is reused."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding

from pipeline.hlo.module import HloModule

_ALIAS = re.compile(r"\((\d+), \{[\d, ]*\}, (?:may|must)-alias\)")
ShardedAxes = tuple[tuple[str, ...], ...]  # for each axis of an array, the mesh axes that shard it


@dataclasses.dataclass(frozen=True)
class Argument:
    shape: tuple[int, ...]
    layout: ShardedAxes
    shard_shape: tuple[int, ...]
    shard_bytes: int
    parameter: int | None  # its number in the program; None if it is never read
    donated: bool
    reused: bool

    @property
    def mesh_axes(self) -> set[str]:
        return {axis for axes in self.layout for axis in axes}


def layout_of(spec: jax.P, rank: int, mesh_shape: Mapping[str, int]) -> ShardedAxes:
    """Without the mesh axes of length 1, which shard nothing."""
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in [*spec, *[None] * rank][:rank]]
    return tuple(tuple(a for a in axes if isinstance(a, str) and mesh_shape.get(a, 1) > 1) for axes in entries)


def read_arguments(compiled: jax.stages.Compiled, program: HloModule, mesh_shape: Mapping[str, int]) -> list[Argument]:
    """One for each leaf of the call's arguments."""
    infos = jax.tree.leaves(compiled.args_info)
    structure: Any = compiled.in_tree
    shardings = structure.flatten_up_to(compiled.input_shardings)
    entry = program.computations[program.entry].instructions.values()
    # Constants that JAX passes as arguments come first.
    number = sum(i.opcode == "parameter" for i in entry) - sum(sharding is not None for sharding in shardings)
    reused = {int(parameter) for parameter in _ALIAS.findall(program.header)}
    arguments = []
    for info, sharding in zip(infos, shardings, strict=True):
        shape = tuple(info.shape)
        shard = shape if sharding is None else tuple(sharding.shard_shape(shape))
        if isinstance(sharding, NamedSharding) and dict(sharding.mesh.shape) == dict(mesh_shape):
            layout = layout_of(sharding.spec, len(shape), mesh_shape)
        else:
            layout = tuple(tuple(mesh_shape) if a != b else () for a, b in zip(shape, shard, strict=True))
        parameter = None if sharding is None else number
        number += sharding is not None
        size = math.prod(shard) * info.dtype.itemsize
        arguments.append(Argument(shape, layout, shard, size, parameter, info.donated, parameter in reused))
    return arguments
