"""Changes of the inputs' and outputs' specs, and of what is donated."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax

from pipeline.findings import memory
from pipeline.findings.fixes.spelling import Definitions, Spec, as_spec
from pipeline.findings.fixes.trials import Change
from pipeline.findings.reading import Reading
from pipeline.hlo.purposes import Purpose
from pipeline.hlo.signature import ShardedAxes
from pipeline.program.program import Program
from pipeline.program.remesh import remesh
from pipeline.results.records import ArrayInfo, Record

_MOST_AXES_TRIED = 2
_WORTH_SPLITTING = 0.01  # of the inputs' bytes on a device


class Respecs:
    """Inputs and outputs go by their position among the leaves."""

    def __init__(self, reading: Reading, record: Record, definitions: Definitions) -> None:
        self._reading, self._record, self.definitions = reading, record, definitions
        self._executable, self._mesh = reading.executable, reading.mesh_shape
        self._inputs, self._outputs = record["inputs"] or [], record["outputs"] or []

    def like_weights(self, pairs: list[tuple[ArrayInfo, ArrayInfo]]) -> Iterator[Change]:
        position = {leaf["path"]: number for number, leaf in enumerate(self._inputs)}
        inputs = {position[state["path"]]: self._executable.specs[position[twin["path"]]] for state, twin in pairs}
        yield self._change("like_weights", inputs, self._following(inputs))

    def split_outputs(self, whole: list[ArrayInfo]) -> Iterator[Change]:
        outputs = {self._outputs.index(leaf): spec for leaf in whole if (spec := self._like_an_input(leaf["shape"]))}
        if outputs:
            yield self._change("split_outputs", {}, outputs)

    def for_gather(self, purpose: Purpose) -> Iterator[Change]:
        arguments, across = self._reading.arguments, set(self._reading.purposes.names(purpose.value.across))
        if len(arguments) != len(self._inputs):
            return
        if purpose.use == "output":
            returned = purpose.taking.gathered.dimensions if purpose.taking else None
            yield from self.split_outputs([leaf for leaf in self._outputs if leaf["shard_shape"] == returned])
            return
        mask = purpose.value.views or purpose.value.depends
        origins = {n: a for n, a in enumerate(arguments) if mask >> n & 1 and a.mesh_axes & across}
        if len({argument.shape for argument in origins.values()}) > 2:
            return  # deep in a model, the inputs' specs are not what decides
        options = [list(self._moved(a.shape, a.layout, across)) for a in origins.values()]
        for layouts in list(zip(*options, strict=False))[:_MOST_AXES_TRIED]:
            inputs = {n: as_spec(layout) for n, layout in zip(origins, layouts, strict=True)}
            yield self._change("other_axis", inputs, self._following(inputs))
        if origins and purpose.value.views and purpose.use in ("sort", "other"):
            yield self._change("whole", {n: as_spec(_without(a.layout, across)) for n, a in origins.items()}, {})

    def for_donation(self, unused: list[ArrayInfo]) -> Iterator[Change]:
        specs = {self._inputs.index(leaf): self._executable.specs[self._inputs.index(leaf)] for leaf in unused}
        if any(memory.successor(leaf, self._record) for leaf in unused):
            yield self._change("split_outputs", {}, {n: specs[i] for i, n in self._successors().items() if i in specs})

    def to_fit(self) -> Iterator[Change]:
        """What follows from the largest part of the memory if that is enough, and else all that specs can do."""
        arguments, held = self._reading.arguments, self._record["memory"]
        if not held["at_peak"] or len(arguments) != len(self._inputs):
            return
        largest, excess = held["at_peak"][0], (held["per_device_bytes"] or 0) - (held["limit_bytes"] or 0)
        least = _WORTH_SPLITTING * sum(argument.shard_bytes for argument in arguments)
        finer = {n: self._finer(a.shape, a.layout) for n, a in enumerate(arguments) if a.shard_bytes >= least}
        split = {n: as_spec(layout) for n, layout in finer.items() if layout != arguments[n].layout}
        shapes = (str(list(arguments[n].shard_shape)).replace(" ", "") for n in split)
        if largest["what"] == "temporary" and not any(shape in largest["name"] for shape in shapes):
            return  # no gradient of whole weights, so nothing that follows an input's spec
        owners = self._executable.program.argument_positions
        donated = {owner for owner, argument in zip(owners, arguments, strict=True) if argument.donated}
        undonated = [n for n in self._successors() if arguments[n].shard_bytes >= least and not arguments[n].donated]
        donate = tuple(sorted({*donated, *(owners[n] for n in undonated)})) if undonated else None
        named = {n: spec for n, spec in split.items() if self._inputs[n]["path"].startswith(largest["name"])}
        shares = {n: self._ways(sum(arguments[n].layout, ())) / self._ways(sum(finer[n], ())) for n in named}
        if named and sum(arguments[n].shard_bytes * (1 - share) for n, share in shares.items()) >= excess:
            yield self._change("split_inputs", named, self._following(named))
        elif donate and not named and (not split or sum(arguments[n].shard_bytes for n in undonated) >= excess):
            yield self._change("donate", {}, {}, donate)
        if split:
            yield self._change("split_inputs", split, self._following(split), donate)

    def _change(
        self, kind: str, inputs: Mapping[int, Spec], outputs: Mapping[int, Spec], donate: tuple[int, ...] | None = None
    ) -> Change:
        edits, definitions = [], self.definitions
        in_specs = [inputs.get(n, spec) for n, spec in enumerate(self._executable.specs)]
        out_specs = [outputs.get(n, spec) for n, spec in enumerate(self._given_out_specs())]
        if inputs:
            edits.append(definitions.setting("in_specs", definitions.inputs(in_specs)))
        if outputs:
            edits.append(definitions.setting("out_specs", definitions.outputs(out_specs, in_specs if inputs else None)))
        if donate:
            edits.append(definitions.setting("donate", str(donate)))

        def apply(program: Program) -> Program:
            taken = [
                replace(leaf.with_spec(program.mesh, spec), donated=leaf.donated or owner in (donate or ()))
                for leaf, spec, owner in zip(program.inputs, in_specs, program.argument_positions, strict=True)
            ]
            given = [leaf.with_spec(program.mesh, spec) for leaf, spec in zip(program.outputs, out_specs, strict=True)]
            changed = replace(program, inputs=tuple(taken), outputs=tuple(given))
            # On Explicit axes a spec is a part of each type, and of the types that follow from it.
            return remesh(changed, program.mesh) if inputs and program.mesh.explicit_axes else changed

        return Change(kind, edits, apply)

    def _given_out_specs(self) -> list[Spec]:
        return [leaf.spec for leaf in self._executable.program.outputs]

    def _following(self, inputs: Mapping[int, Spec]) -> dict[int, Spec]:
        """Outputs whose specs are given go with the inputs that they succeed."""
        given = self._given_out_specs()
        return {n: inputs[i] for i, n in self._successors().items() if i in inputs and given[n] is not None}

    def _successors(self) -> dict[int, int]:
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
        split = sorted((a for a in self._reading.arguments if a.mesh_axes), key=lambda a: list(a.shape) != shape)
        if split and list(split[0].shape) == shape:
            return as_spec(split[0].layout)
        layout: list[tuple[str, ...]] = [() for _ in shape]
        for argument in split:
            for length, axes in zip(argument.shape, argument.layout, strict=True):
                is_free = axes and not set(axes) & {axis for taken in layout for axis in taken}
                if is_free and length in shape and not layout[shape.index(length)]:
                    layout[shape.index(length)] = axes
        finer = tuple(layout) if any(layout) else self._finer(shape, tuple(layout))
        return as_spec(finer) if any(finer) else None

    def _finer(self, shape: Sequence[int], layout: ShardedAxes) -> ShardedAxes:
        """With each mesh axis that it does not use on its longest axis that divides."""
        finer = list(layout)
        for axis in (axis for axis, size in self._mesh.items() if size > 1 and all(axis not in a for a in layout)):
            fitting = [n for n, length in enumerate(shape) if length % self._ways((*finer[n], axis)) == 0]
            if fitting:
                longest = max(fitting, key=lambda n: shape[n] // self._ways(finer[n]))
                finer[longest] += (axis,)
        return tuple(finer)

    def _moved(self, shape: Sequence[int], layout: ShardedAxes, across: set[str]) -> Iterator[ShardedAxes]:
        """With these mesh axes on each other axis that they divide."""
        rest, moving = _without(layout, across), tuple(axis for axes in layout for axis in axes if axis in across)
        for n, length in enumerate(shape):
            if rest[n] == layout[n] and length % self._ways(rest[n] + moving) == 0:
                yield (*rest[:n], rest[n] + moving, *rest[n + 1 :])

    def _ways(self, axes: Sequence[str]) -> int:
        return math.prod(self._mesh[axis] for axis in axes)


def _without(layout: ShardedAxes, dropped: set[str]) -> ShardedAxes:
    return tuple(tuple(axis for axis in axes if axis not in dropped) for axes in layout)
