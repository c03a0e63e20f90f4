"""What a compiled program says of itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import jax

from pipeline.cost import iteration_seconds, predict
from pipeline.findings.memory_breakdown import memory_breakdown
from pipeline.hlo.collectives import collectives_of
from pipeline.hlo.flow import HloValue
from pipeline.hlo.loops import read_loops
from pipeline.hlo.memory import CompiledMemory
from pipeline.hlo.module import parse_module
from pipeline.hlo.peak import temporaries_at_peak
from pipeline.hlo.purposes import Purpose, Purposes
from pipeline.hlo.shapes import arrays_in, in_host_memory
from pipeline.hlo.signature import ShardedAxes, layout_of, read_arguments
from pipeline.hlo.sources import Sources
from pipeline.program.equations import CONSTRAINTS, Equation, Equations
from pipeline.program.offline import cards_per_node
from pipeline.results.records import ArrayInfo, Collective, Loop, MemoryPart, Predicted, Record
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Executable

# Uses that would not have made XLA gather anything.
_NEEDLESS = ("matmul", "split_again", "elementwise", "batch", "reduce")


@dataclass(frozen=True)
class Compilation:
    """Only rank 0 reads the text, and so has the fields from `text` on."""

    inputs: list[ArrayInfo]
    outputs: list[ArrayInfo]
    memory: CompiledMemory | None
    text: str | None = None
    collectives: list[Collective] | None = None
    loops: list[Loop] | None = None
    callback_shapes: list[list[int]] | None = None
    at_peak: list[MemoryPart] | None = None
    predicted: Predicted | None = None

    def added_to(self, record: Record) -> Record:
        total, temporaries = (self.memory.total, self.memory.temporaries) if self.memory else (None, None)
        return record | {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "memory": record["memory"]
            | {"per_device_bytes": total, "temporary_bytes": temporaries, "at_peak": self.at_peak}
            | {"host_bytes": self.memory.on_host if self.memory else None},
            "collectives": self.collectives,
            "loops": self.loops,
            "callback_shapes": self.callback_shapes,
            "predicted": self.predicted,
        }


def read_executable(executable: Executable, context: Context) -> "tuple[Compilation | None, Reading | None]":
    if (compiled := executable.compiled) is None:
        return None, None
    if not (context.ranks.leads and (text := compiled.as_text())):
        return _sizes(executable, compiled), None
    reading, target = Reading(executable, compiled, text, context.is_user_file), context.site.target
    predicted = predict(text, target, context.is_user_file, cards_per_node(executable.mesh)) if target else None
    return replace(reading.compilation(), loops=reading.loops(context), predicted=predicted), reading


def _sizes(executable: Executable, compiled: jax.stages.Compiled) -> Compilation:
    return Compilation(executable.describe_inputs(), executable.describe_outputs(compiled), executable.memory(compiled))


class Reading:
    """A program with what has been read from it."""

    def __init__(
        self, executable: Executable, compiled: jax.stages.Compiled, text: str, is_user_file: Callable[[str], bool]
    ) -> None:
        self.executable, self.compiled, self.text, self.is_user_file = executable, compiled, text, is_user_file
        self._hlo, self.mesh_shape = parse_module(text), dict(executable.mesh.shape)
        self.sources = Sources(self._hlo, is_user_file)
        self._found = found = collectives_of(self._hlo, self.mesh_shape, self.sources)
        self.arguments = read_arguments(compiled, self._hlo, self.mesh_shape)
        self.purposes = Purposes(self._hlo, found, self.arguments, self.mesh_shape)
        self.collectives = [(collective, self.purposes.of.get(each)) for each, collective in found.items()]
        self.equations = Equations(jaxpr.jaxpr if (jaxpr := executable.compiled_jaxpr) else None, is_user_file)
        self.constraints: dict[HloValue, Equation] = {}  # by the gather that each causes

    def compilation(self) -> Compilation:
        sizes, flow = _sizes(self.executable, self.compiled), self.purposes.flow
        callback_shapes = [
            array.dimensions or []
            for value in flow.values
            if value.opcode == "custom-call" and "callback" in value.instruction.attributes["custom_call_target"]
            for part in (value, *value.operands)
            for array in arrays_in(part.shape)
        ]
        inputs: list[ArrayInfo] = []
        if self.executable.takes_inputs and len(sizes.inputs) == len(self.arguments):
            for position, (leaf, argument) in enumerate(zip(sizes.inputs, self.arguments, strict=True)):
                multiplied = bool(self.purposes.roles.multiplied >> position & 1)
                inputs.append(
                    leaf
                    | {
                        "multiplied": multiplied,
                        "donation": ("reused" if argument.reused else "unused") if argument.donated else None,
                    }
                )
        at_peak = None
        if sizes.memory:
            temporaries = temporaries_at_peak(self._hlo, flow, self.sources)
            # A CPU's memory is the host's, and there XLA counts all as the device's.
            leaves = zip(inputs, self.executable.leaves, strict=False)
            held = [each for each, leaf in leaves if not (leaf.on_host and sizes.memory.on_host)]
            memory = replace(sizes.memory, arguments=sizes.memory.arguments - self._hoisted_bytes)
            memory = replace(memory, constants=memory.constants + self._hoisted_bytes)
            at_peak = memory_breakdown(held, memory, temporaries, self.executable.unplaced_bytes)
        return replace(
            sizes,
            inputs=inputs or sizes.inputs,
            text=self.text,
            collectives=[self._explained(*pair) for pair in self.collectives],
            callback_shapes=callback_shapes,
            at_peak=at_peak,
        )

    @cached_property
    def _hoisted_bytes(self) -> int:
        """Newer JAX passes closed-over arrays as the first arguments."""
        own = {argument.parameter for argument in self.arguments}
        entry = self._hlo.computations[self._hlo.entry].instructions.values()
        shapes = (i.shape for i in entry if i.opcode == "parameter" and int(i.tail[1 : i.tail.index(")")]) not in own)
        return sum(array.bytes or 0 for shape in shapes if not in_host_memory(shape) for array in arrays_in(shape))

    def loops(self, context: Context) -> list[Loop]:
        target = context.site.target
        seconds = iteration_seconds(self._hlo, target, cards_per_node(self.executable.mesh)) if target else {}
        return read_loops(self._hlo, self._found, self.sources, seconds)

    def _explained(self, collective: Collective, purpose: Purpose | None) -> Collective:
        if purpose and purpose.use == "batch" and self._shards_features(purpose.value):
            purpose = Purpose(purpose.value, "tensor_parallel")
        collective["pattern"], collective["use"] = (purpose.pattern, purpose.use) if purpose else (None, None)
        collective["part_of_input"], collective["rebuilds_axis"] = None, False
        if purpose and purpose.use and purpose.value.opcode == "all-gather":
            collective["part_of_input"], collective["rebuilds_axis"] = self.purposes.extent(purpose.value)
            if purpose.use in (*_NEEDLESS, "saved", "output"):
                self._blame_constraint(collective, purpose)
        return collective

    @cached_property
    def _layouts_asked(self) -> list[tuple[Equation, ShardedAxes]]:
        specs = [
            (e, getattr(e.eqn.params[CONSTRAINTS[e.name]], "spec", None)) for e in self.equations.named(*CONSTRAINTS)
        ]
        return [(e, layout_of(spec, len(e.shape), self.mesh_shape)) for e, spec in specs if e.span and spec is not None]

    def _shards_features(self, gather: HloValue) -> bool:
        """Whether the user constrains arrays as large with these mesh axes off the rows, and so means it."""
        return any(
            self.purposes.mask(axes) & gather.across and math.prod(equation.shape) >= gather.elements / 2
            for equation, layout in self._layouts_asked
            for axes in layout[1:]
        )

    def _blame_constraint(self, collective: Collective, purpose: Purpose) -> None:
        """A constraint compiles to nothing, so its gather has the line of a neighbour."""
        taking = purpose.taking
        if taking is None:
            return
        taker_line = self.sources.of(taking.taker.instruction, producers_first=False)
        ranked = []
        for equation, layout in self._layouts_asked:
            axes = {axis for axes in layout for axis in axes}
            piece = math.prod(equation.shape) / math.prod(self.mesh_shape[axis] for axis in axes)
            asks_whole = piece == taking.gathered.elements and not self.purposes.mask(axes) & purpose.value.across
            if asks_whole or (purpose.use == "split_again" and piece == taking.taker.elements):
                maker = self.equations.maker(equation.eqn.invars[0])
                lines = (self.sources.of(purpose.value.instruction, producers_first=False), taker_line)
                is_near = equation.source in lines or (maker is not None and maker.source in lines)
                if asks_whole or is_near:
                    ranked.append(((asks_whole, equation.source == lines[0], is_near), equation))
        if ranked:
            (asks_whole, *_), equation = max(ranked, key=lambda pair: pair[0])
            self.constraints[purpose.value] = equation
            origin = self.sources.origin_of_equation(equation.eqn)
            collective.update({"source": origin["source"], "stack": origin["stack"], "scope": origin["scope"]})
            if asks_whole and purpose.use in _NEEDLESS:
                collective["use"] = "constraint"
