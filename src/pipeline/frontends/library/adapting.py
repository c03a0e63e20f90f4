"""From a call of the library to a workload that the engine can take."""

import dataclasses
import linecache
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from pipeline.failures import is_users
from pipeline.frontends.library.placement import given_specs
from pipeline.frontends.library.subject import Subject, Trace, WithUpdates, pure
from pipeline.frontends.workload.contract import Workload, read_names
from pipeline.program import meshes
from pipeline.program.remesh import Moved, maps_over_devices

_NO_REFERENCE = (
    "It holds a shard_map over a concrete mesh, so it has no one-device form to be compared with. "
    "Give reference=, a function of the whole arrays."
)


@dataclass(frozen=True)
class Options:
    in_specs: Any = None
    out_specs: Any = None
    donate: int | Collection[int] | None = None
    expected: str | Collection[str] | None = None
    reference: Callable[..., Any] | None = None
    tolerance: Mapping[str, float] | None = None


class UsersFiles:
    """Remembers the files that it was asked about, so that their lines can be quoted."""

    def __init__(self) -> None:
        self._paths: dict[str, set[str]] = {}

    def __call__(self, filename: str) -> bool:
        # Code typed at a prompt or in a notebook has a name such as <stdin>.
        if owned := not filename.startswith("<frozen") and is_users(str(Path(filename).absolute())):
            self._paths.setdefault(Path(filename).name, set()).add(filename)
        return owned

    def text_at(self, source: str) -> str | None:
        name, _, number = source.rpartition(":")
        paths = list(self._paths.get(name, ()))
        return (linecache.getline(paths[0], int(number)).strip() or None) if len(paths) == 1 else None


@dataclass(frozen=True)
class Adapted:
    workload: Workload
    strategy: str
    size: int
    files: UsersFiles


def adapt(subject: Subject, leaves: Sequence[Any], mesh: Mesh, own: Mesh | None, options: Options) -> Adapted:
    """`leaves` stand for the subject's, and `own` is the concrete mesh that its code knows."""
    stated = given_specs(subject, options.in_specs, mesh)
    trace, fn = _traced_on(subject, mesh, own, [spec or PartitionSpec() for spec in stated])
    specs = [
        next(spec for spec in (*choices, PartitionSpec()) if spec is not None)
        for choices in zip(stated, trace.jit_specs("in"), strict=True)
    ]
    structure = jax.tree.structure(subject.arguments)
    size = _size(leaves, specs, mesh)

    def make_inputs(asked: int) -> Any:
        if asked != size:
            raise ValueError("the caller's arrays have one size")
        return jax.tree.unflatten(structure, leaves)

    donated = jax.tree.unflatten(structure, trace.donated)
    donate = [position for position, flags in enumerate(donated) if any(jax.tree.leaves(flags))]
    names = {
        "make_inputs": make_inputs,
        "fn": fn,
        "reference": options.reference and pure(options.reference),
        "MESH": dict(mesh.shape),
        "IN_SPECS": jax.tree.unflatten(structure, specs),
        "OUT_SPECS": _out_specs(options.out_specs, trace, mesh),
        "DONATE": donate if options.donate is None else options.donate,
        "EXPECTED": options.expected,
        "TOLERANCE": options.tolerance,
    }
    files = UsersFiles()
    workload = read_names(names, files)
    name = "explicit" if mesh.explicit_axes else "jit"
    alone = subject.on_one_device(trace, mesh) or workload.reference
    strategies = {
        name: dataclasses.replace(workload.strategies[name], explicit=tuple(mesh.explicit_axes)),
        "single": dataclasses.replace(workload.single, fn=alone or fn),
    }
    workload = dataclasses.replace(workload, strategies=strategies, unchecked=None if alone else _NO_REFERENCE)
    return Adapted(workload, name, size, files)


def _traced_on(
    subject: Subject, mesh: Mesh, own: Mesh | None, specs: Sequence[PartitionSpec]
) -> tuple[Trace, Callable[..., Any]]:
    """With the function as it can run on `mesh`, to which it is moved if it names another."""
    try:
        trace = subject.trace(mesh, specs)
    except Exception as error:
        if own is None or own == mesh or set(own.shape) != set(mesh.shape):
            raise
        try:
            trace = subject.trace(own, specs)
        except Exception:
            raise error from None
        if not trace.concrete_meshes and not maps_over_devices(trace.jaxpr):
            raise
    else:
        if all(named == mesh for named in trace.concrete_meshes):
            return trace, subject.fn
    for named in trace.concrete_meshes:
        if named.shape != mesh.shape and (maps_over_devices(trace.jaxpr) or set(named.shape) - set(mesh.shape)):
            raise ValueError(
                f"The function is written for the mesh {dict(named.shape)}, and cannot be moved to "
                f"{dict(mesh.shape)}. Leave out its mesh=, so that it takes the one in context."
            )
    return trace, trace.replayed(Moved(), subject.fn)


def _out_specs(given: Any, trace: Trace, mesh: Mesh) -> Any:
    if given is not None:
        meshes.check_spec_names("out_specs", given, mesh.axis_names)
        return WithUpdates(given, None) if isinstance(trace.outputs, WithUpdates) else given
    specs = trace.jit_specs("out")
    asked = any(spec is not None for spec in specs)
    return jax.tree.unflatten(jax.tree.structure(trace.outputs), specs) if asked else None


def _size(leaves: Sequence[Any], specs: Sequence[PartitionSpec], mesh: Mesh) -> int:
    """What the mesh's first axis splits, in the last input that it splits: the batch of a usual step."""
    for axis in mesh.axis_names:
        for leaf, spec in reversed(list(zip(leaves, specs, strict=True))):
            for length, entry in zip(leaf.shape, spec, strict=False):
                if axis in meshes.axes_of(entry):
                    return int(length)
    return 1
