"""Which mesh and specs a call means: those that it gives, else its arrays', else its function's."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from pipeline.frontends.library.subject import Subject, concrete_meshes
from pipeline.frontends.workload import contract
from pipeline.program import meshes
from pipeline.wording import counted, listed

MeshLike = Mapping[str, int] | Mesh | AbstractMesh


@dataclass(frozen=True)
class WantedMesh:
    sizes: dict[str, int]
    explicit: tuple[str, ...]
    own: Mesh | None  # the concrete mesh that the caller's code and arrays know

    @property
    def fixed_size(self) -> int | None:
        return None if -1 in self.sizes.values() else math.prod(self.sizes.values())

    def on(self, devices: Sequence[jax.Device]) -> Mesh:
        return meshes.build_mesh(self.sizes, devices, explicit=self.explicit)


def wanted_mesh(subject: Subject, given: MeshLike | None, context: Mesh | None, specs: Any) -> WantedMesh:
    found = list(dict.fromkeys(filter(None, subject.meshes)))
    found = [mesh for mesh in found if mesh.size > 1] or found
    if given is None and len({tuple(mesh.shape.items()) for mesh in found}) > 1:
        raise ValueError(f"The arguments lie on several meshes, {listed(dict(m.shape) for m in found)}; give mesh=.")
    known = given if isinstance(given, Mesh | AbstractMesh) else next(iter(found), context)
    if known is None:
        with contextlib.suppress(Exception):  # it may need a mesh in context; the trace that counts will tell
            known = next(iter(concrete_meshes(subject.trace(None))), None)
    own = next((mesh for mesh in (known, *found, context) if isinstance(mesh, Mesh)), None)
    if isinstance(given, Mapping):
        sizes = contract.mesh_sizes("mesh", given)
    elif given is not None and given is not known:
        raise TypeError(f"mesh must be a dict such as {{'data': -1}}, or a Mesh, not {given!r}.")
    else:
        sizes = dict(known.shape) if known is not None else {_only_axis(specs): -1}
    return WantedMesh(sizes, tuple(axis for axis in (known.explicit_axes if known else ()) if axis in sizes), own)


def _only_axis(specs: Any) -> str:
    named = [spec for spec in jax.tree.leaves(specs) if isinstance(spec, PartitionSpec)]
    axes = list(dict.fromkeys(axis for spec in named for entry in spec for axis in meshes.axes_of(entry)))
    if len(axes) > 1:
        raise ValueError(
            f"The specs name the axes {listed(axes)}; give their lengths, as in mesh={{'{axes[0]}': -1, ...}}."
        )
    return axes[0] if axes else "x"


def given_specs(subject: Subject, in_specs: Any, mesh: Mesh) -> list[PartitionSpec | None]:
    """For each leaf; None where neither the call nor the array says."""
    if in_specs is None:
        held = [leaf.sharding.spec if own else None for leaf, own in zip(subject.leaves, subject.meshes, strict=True)]
        meshes.check_spec_names("its arguments' shardings", held, mesh.axis_names)
        return held
    count = len(subject.arguments)
    prefix = (
        tuple(in_specs) if type(in_specs) in (tuple, list) else in_specs if meshes.is_spec(in_specs) else (in_specs,)
    )
    meshes.check_spec_names("in_specs", prefix, mesh.axis_names)
    if type(prefix) is tuple and len(prefix) != count:
        raise ValueError(f"in_specs has {counted(len(prefix), 'spec')} for {counted(count, 'argument')}.")
    try:
        return list(meshes.specs_by_leaf(prefix, subject.arguments))
    except ValueError as error:
        raise ValueError(f"in_specs has another structure than the arguments: {str(error)[:200]}") from None
