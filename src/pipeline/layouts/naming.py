"""Names for a layout's mesh axes, and the layout in a sentence."""

import itertools
from collections.abc import Mapping, Sequence

import jax

from pipeline.findings.fixes.spelling import spelt
from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.sites import Axis, LayoutAxes
from pipeline.program.meshes import axes_of
from pipeline.program.program import Program
from pipeline.wording import listed, mesh_in_words

_KIN = {"data": "fsdp", "fsdp": "data"}
_ROLES = ("data", "fsdp", "tensor")


def with_names(axes: LayoutAxes, anatomy: Anatomy, own: Sequence[str]) -> LayoutAxes:
    """The program's `own` names where it has any, and else each axis's role: data, fsdp or tensor."""
    roles = [_role(axis, anatomy) for axis in axes]
    names: dict[int, str] = {}

    def give(position: int, choices: Sequence[str]) -> None:
        if position not in names and (free := [name for name in choices if name not in names.values()]):
            names[position] = free[0]

    for position, role in enumerate(roles):
        give(position, [role] if role in own else [])
    for position, role in sorted(enumerate(roles), key=lambda pair: pair[1] != "tensor"):
        others = [name for name in own if name not in _ROLES or name == _KIN.get(role)]
        # By custom the last axis, which joins neighbours, is that of tensor parallelism.
        give(position, others[::-1] if role == "tensor" else others)
    for position, role in enumerate(roles):
        give(position, [role, *(f"{role}_{number}" for number in range(2, len(axes) + len(own) + 1))])
    return tuple(axis._replace(name=names[position]) for position, axis in enumerate(axes))


def _role(axis: Axis, anatomy: Anatomy) -> str:
    if axis.choices and axis.choices[0].split in anatomy.parameter_classes:
        return "tensor"
    return "fsdp" if axis.stores == "weights" else "data"


def argument_names(program: Program) -> list[str]:
    """Each argument's name is what the paths of its leaves start with. One with no leaf has none."""
    arguments, leaves, names = program.in_tree.unflatten(program.inputs), iter(program.inputs), []
    for argument in arguments:
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(argument)]
        own = list(itertools.islice(leaves, len(paths)))
        names.append(own[0].path.removesuffix(paths[0]) if own else "")
    return names


def sentence(program: Program, specs: Sequence[jax.P], lengths: Mapping[str, int]) -> str:
    """Such as 'mesh data=2 fsdp=32; tokens P(None, ("data", "fsdp")); params sharded on fsdp'."""
    long = {axis: length for axis, length in lengths.items() if length > 1}
    clauses: list[str] = []
    trees: dict[tuple[str, ...], list[str]] = {}
    for position, name in enumerate(argument_names(program)):
        own = [spec for spec, owner in zip(specs, program.argument_positions, strict=True) if owner == position]
        used = tuple(axis for axis in long if any(axis in axes_of(entry) for spec in own for entry in spec))
        if used and len(own) == 1:
            kept = (tuple(axis for axis in axes_of(entry) if axis in long) or None for entry in own[0])
            clauses.append(f"{name} {spelt(jax.P(*kept))}")
        elif used:
            trees.setdefault(used, []).append(name)
    clauses += [f"{listed(names)} sharded on {listed(axes)}" for axes, names in trees.items()]
    return (
        "; ".join([f"mesh {mesh_in_words(long, ' ')}", *(clauses or ["inputs replicated"])]) if long else "one device"
    )
