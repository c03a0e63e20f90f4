"""A layout as data, and the jitted function that it makes of any function with the same inputs."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from pipeline.failures import NotApplicableError
from pipeline.frontends.statics import hide_in_models, revealed
from pipeline.layouts.anatomy import Anatomy, Specs, Traces
from pipeline.layouts.jitted import Jitted
from pipeline.layouts.pins import run_pinned
from pipeline.layouts.sites import Axes, Axis, Choice, Storage
from pipeline.program.meshes import DerivedSpecs, abstract_mesh, build_mesh, replacing_mesh
from pipeline.wording import listed, suggestion

_BESIDE = " beside "
_STORED = {"weights": "the weights", "optimizer": "the optimiser's state"}


@dataclass(frozen=True)
class Layout:
    """A dimension is named `INPUT:AXIS`, and stands for all that must be split like it."""

    mesh: Mapping[str, int]  # as MESH; the last axis joins neighbouring devices
    # For each mesh axis, the dimensions that it splits: the first that an array has. "A beside B" is A where B is too.
    split: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Axes that also split the inputs with none of their dimensions: all, or those that only an update reads.
    store: Mapping[str, Storage] = field(default_factory=dict)
    donate: tuple[int, ...] = ()
    # The mesh for which the function is written. Its constraints are set aside; its shard_maps need this to be `mesh`.
    own_mesh: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in (*self.split, *self.store):
            if name not in self.mesh:
                raise ValueError(f"The layout's mesh has no axis '{name}'; {suggestion(name, list(self.mesh))}")
        for what in set(self.store.values()) - {"weights", "optimizer"}:
            raise ValueError(f"A layout stores 'weights' or 'optimizer', not {what!r}.")

    def apply(self, fn: Callable[..., Any], devices: Sequence[jax.Device] | None = None) -> Jitted:
        """`fn`, jitted in this layout for inputs of any size, on all devices or on those given."""
        mesh, traces = self.on(devices), Traces(fn)

        @functools.wraps(fn, updated=())
        def laid_out(*arguments: Any) -> Any:
            with replacing_mesh(mesh.abstract_mesh):
                return self.run(traces, arguments, mesh)

        def shardings(arguments: tuple[Any, ...]) -> Any:
            return jax.tree.map(functools.partial(NamedSharding, mesh), self.in_specs(traces, arguments, mesh))

        return Jitted(laid_out, mesh, shardings, self.donate)

    def on(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
        try:
            return build_mesh(self.mesh, jax.devices() if devices is None else devices)
        except NotApplicableError as error:
            raise ValueError(f"{error} Pass devices=, or search again for these.") from None

    def variant(self, traces: Traces) -> dict[str, Any]:
        """The keys of a workload's variant."""

        @functools.wraps(traces.fn, updated=())
        def laid_out(*arguments: Any) -> Any:
            return self.run(traces, arguments, jax.sharding.get_abstract_mesh())

        def in_specs(arguments: tuple[Any, ...], lengths: Mapping[str, int] | None) -> Any:
            return None if lengths is None else self.in_specs(traces, arguments, jax.sharding.get_abstract_mesh())

        specs = {"in_specs": DerivedSpecs(in_specs), "out_specs": None}  # the outputs are pinned
        return {"fn": laid_out, "mesh": dict(self.mesh), "donate": self.donate, **specs}

    def run(self, traces: Traces, arguments: Sequence[Any], mesh: Mesh | AbstractMesh) -> Any:
        anatomy = self._anatomy(traces, arguments, mesh)
        leaves = jax.tree.leaves(hide_in_models(arguments))
        return revealed(run_pinned(anatomy, Specs(anatomy, self._axes(anatomy, mesh)), leaves, mesh))

    def in_specs(self, traces: Traces, arguments: Sequence[Any], mesh: Mesh | AbstractMesh) -> Any:
        anatomy = self._anatomy(traces, arguments, mesh)
        specs = Specs(anatomy, self._axes(anatomy, mesh))
        structure = jax.tree.structure(hide_in_models(tuple(arguments)))
        return jax.tree.unflatten(structure, map(specs.of_value, anatomy.graph.inputs))

    def _anatomy(self, traces: Traces, arguments: Sequence[Any], mesh: Mesh | AbstractMesh) -> Anatomy:
        own = mesh.abstract_mesh if self.own_mesh == self.mesh else abstract_mesh(self.own_mesh)
        return traces.at(arguments, own, self.donate)

    def _axes(self, anatomy: Anatomy, mesh: Mesh | AbstractMesh) -> Axes:
        known = anatomy.classes.by_name

        def choices(texts: Sequence[str]) -> Iterator[Choice]:
            for names in (text.split(_BESIDE, 1) for text in texts):
                for name in set(names) - known.keys():
                    inputs = [each for each in known if not each.startswith("<")]
                    raise ValueError(f"The function has no dimension '{name}'; {suggestion(name, inputs)}")
                numbers = [number for name in names if (number := known[name]) is not None]
                if len(numbers) == len(names):  # else one has length 1 at this size
                    yield Choice(*numbers)

        return tuple(
            Axis(name, length, tuple(choices(self.split.get(name, ()))), self.store.get(name))
            for name, length in mesh.shape.items()
        )


def named(axes: Axes, anatomy: Anatomy, blank: Layout) -> Layout:
    """`blank` has the rest. The first axis takes the devices that are left, so that the layout suits other counts."""
    names = anatomy.classes.names
    kept = blank.own_mesh == blank.mesh
    return replace(
        blank,
        mesh=blank.mesh if kept else {axis.name: axis.length for axis in axes} | {axes[0].name: -1},
        split={
            axis.name: [_BESIDE.join(names[number] for number in choice if number is not None) for choice in choices]
            for axis in axes
            if (choices := axis.choices)
        },
        store={axis.name: axis.stores for axis in axes if axis.stores},
    )


def sentence(layout: Layout, lengths: Mapping[str, int]) -> str:
    """Such as "tokens axis 0 and the weights over 32; w1 axis 1 over 2"."""
    clauses = []
    for axis, length in lengths.items():
        parts = [re.sub(r":(\d+)\b(?=$| )", r" axis \1", text) for text in layout.split.get(axis, ())]
        parts += [_STORED[layout.store[axis]]] if axis in layout.store else []
        if length > 1:
            idle = "only its own splits" if layout.own_mesh == layout.mesh else "nothing"
            clauses.append(f"{listed(parts) if parts else idle} over {length}")
    return "; ".join(clauses) if layout.split or layout.store or layout.own_mesh == layout.mesh else "nothing split"
