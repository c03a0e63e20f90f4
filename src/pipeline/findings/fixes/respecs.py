"""Changes of the inputs' and outputs' specs, and of what is donated."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import jax

from pipeline.findings.diagnosis import Fix
from pipeline.findings.fixes.spelling import Definitions, SpecOrAuto, as_spec
from pipeline.findings.reading import Reading
from pipeline.hlo.purposes import Purpose
from pipeline.hlo.signature import ShardedAxes
from pipeline.program.program import Program
from pipeline.program.remesh import remesh
from pipeline.results.records import ArrayInfo, Edit, Record

_MOST_AXES_TRIED = 2


class Respecs:
    """Inputs and outputs go by their position among the leaves."""

    def __init__(self, reading: Reading, record: Record, definitions: Definitions) -> None:
        self._reading, self._record, self._definitions = reading, record, definitions
        self._executable, self._mesh = reading.executable, reading.mesh_shape
        self._inputs, self._outputs = record["inputs"] or [], record["outputs"] or []

    def sharding_outputs(self, replicated: list[ArrayInfo]) -> Iterator[Fix]:
        specs = {self._outputs.index(leaf): self._like_an_input(leaf["shape"]) for leaf in replicated}
        if outputs := {n: spec for n, spec in specs.items() if spec}:
            yield self.changed("split_outputs", {}, outputs)

    def resharding_inputs(self, purpose: Purpose) -> Iterator[Fix]:
        """Of the inputs that a collective's operand comes from: along another dimension, or else replicated."""
        arguments, across = self._reading.arguments, set(self._reading.purposes.names(purpose.value.across))
        if len(arguments) != len(self._inputs):
            return
        mask = purpose.value.views or purpose.value.depends
        origins = {n: a for n, a in enumerate(arguments) if mask >> n & 1 and a.mesh_axes & across}
        if len({argument.shape for argument in origins.values()}) > 2:
            return  # deep in a model, the inputs' specs are not what decides
        options = [list(self._moved(a.shape, a.layout, across)) for a in origins.values()]
        for layouts in list(zip(*options, strict=False))[:_MOST_AXES_TRIED]:
            inputs = {n: as_spec(layout) for n, layout in zip(origins, layouts, strict=True)}
            yield self.with_inputs("other_axis", inputs)
        if origins and purpose.value.views and purpose.use in ("sort", "other"):
            yield self.changed("whole", {n: as_spec(_without(a.layout, across)) for n, a in origins.items()}, {})

    def with_inputs(self, kind: str, inputs: Mapping[int, SpecOrAuto], donate: tuple[int, ...] | None = None) -> Fix:
        """Outputs whose specs are given go with the inputs that they succeed."""
        given = self._given_out_specs()
        outputs = {n: inputs[i] for i, n in self.successors.items() if i in inputs and given[n] is not None}
        return self.changed(kind, inputs, outputs, donate)

    def changed(
        self,
        kind: str,
        inputs: Mapping[int, SpecOrAuto],
        outputs: Mapping[int, SpecOrAuto],
        donate: tuple[int, ...] | None = None,
    ) -> Fix:
        in_specs = [inputs.get(n, spec) for n, spec in enumerate(self._executable.specs)]
        out_specs = [outputs.get(n, spec) for n, spec in enumerate(self._given_out_specs())]
        code = self._definitions.setting_inputs(in_specs) if inputs else []
        if outputs:
            code.append(self._definitions.setting_outputs(out_specs, in_specs if inputs else None))
        if donate:
            code.append(self._definitions.setting_donation(donate))

        def apply(program: Program) -> Program:
            taken = [
                replace(leaf.with_spec(program.mesh, spec), donated=leaf.donated or owner in (donate or ()))
                for leaf, spec, owner in zip(program.inputs, in_specs, program.argument_positions, strict=True)
            ]
            given = [leaf.with_spec(program.mesh, spec) for leaf, spec in zip(program.outputs, out_specs, strict=True)]
            changed = replace(program, inputs=tuple(taken), outputs=tuple(given))
            # On Explicit axes a spec is a part of each type, and of the types that follow from it.
            return remesh(changed, program.mesh) if inputs and program.mesh.explicit_axes else changed

        return Fix(kind, [Edit(source=None, old=None, new=new) for new in code], apply)

    def _given_out_specs(self) -> list[SpecOrAuto]:
        return [leaf.spec for leaf in self._executable.program.outputs]

    @cached_property
    def successors(self) -> dict[int, int]:
        """For an input, the output that is its new value: one that holds its elements, else the next alike."""
        views = [output.views for output in self._reading.purposes.flow.outputs]
        waiting = collections.defaultdict(list)
        for n, leaf in enumerate(self._outputs):
            waiting[tuple(leaf["shape"]), leaf["dtype"]].append(n)
        found = {}
        for must_hold in (True, False) if len(views) == len(self._outputs) else (False,):
            for position, leaf in enumerate(self._inputs):
                alike = waiting[tuple(leaf["shape"]), leaf["dtype"]]
                number = next((n for n in alike if not must_hold or views[n] >> position & 1), None)
                if number is not None and position not in found:
                    found[position] = number
                    alike.remove(number)
        return found

    def _like_an_input(self, shape: list[int]) -> jax.P | None:
        sharded = sorted((a for a in self._reading.arguments if a.mesh_axes), key=lambda a: list(a.shape) != shape)
        if sharded and list(sharded[0].shape) == shape:
            return as_spec(sharded[0].layout)
        layout: list[tuple[str, ...]] = [() for _ in shape]
        for argument in sharded:
            for length, axes in zip(argument.shape, argument.layout, strict=True):
                is_free = axes and not set(axes) & {axis for taken in layout for axis in taken}
                if is_free and length in shape and not layout[shape.index(length)]:
                    layout[shape.index(length)] = axes
        finer = tuple(layout) if any(layout) else self.finer(shape, tuple(layout))
        return as_spec(finer) if any(finer) else None

    def finer(self, shape: Sequence[int], layout: ShardedAxes, axes: Collection[str] = ()) -> ShardedAxes:
        """With each mesh axis, or each of `axes`, that it does not use on its longest dimension that divides."""
        finer = list(layout)
        unused = (axis for axis, size in self._mesh.items() if size > 1 and all(axis not in a for a in layout))
        for axis in (axis for axis in unused if axis in (axes or self._mesh)):
            fitting = [n for n, length in enumerate(shape) if length % self.ways((*finer[n], axis)) == 0]
            if fitting:
                longest = max(fitting, key=lambda n: shape[n] // self.ways(finer[n]))
                finer[longest] += (axis,)
        return tuple(finer)

    def _moved(self, shape: Sequence[int], layout: ShardedAxes, across: set[str]) -> Iterator[ShardedAxes]:
        """With these mesh axes on each other dimension that they divide."""
        rest, moving = _without(layout, across), tuple(axis for axes in layout for axis in axes if axis in across)
        for n, length in enumerate(shape):
            if rest[n] == layout[n] and length % self.ways(rest[n] + moving) == 0:
                yield (*rest[:n], rest[n] + moving, *rest[n + 1 :])

    def ways(self, axes: Sequence[str]) -> int:
        return math.prod(self._mesh[axis] for axis in axes)


def _without(layout: ShardedAxes, dropped: set[str]) -> ShardedAxes:
    return tuple(tuple(axis for axis in axes if axis not in dropped) for axes in layout)
