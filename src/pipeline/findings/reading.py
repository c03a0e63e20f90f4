"""What a compiled program says of itself."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp

from pipeline.cost import iteration_seconds, predict
from pipeline.findings.floors import add_floors
from pipeline.findings.memory_breakdown import memory_breakdown
from pipeline.findings.rules import RULES
from pipeline.hlo.collectives import collectives_of
from pipeline.hlo.flow import HloValue, is_backward, op_name
from pipeline.hlo.loops import read_loops
from pipeline.hlo.memory import CompiledMemory
from pipeline.hlo.module import Instruction, parse_module
from pipeline.hlo.peak import Temporary, temporaries_at_peak
from pipeline.hlo.purposes import Purpose, Purposes
from pipeline.hlo.roles import is_float
from pipeline.hlo.scopes import scope_in
from pipeline.hlo.shapes import arrays_in, in_host_memory
from pipeline.hlo.signature import ShardedAxes, layout_of, read_arguments
from pipeline.hlo.sources import Sources
from pipeline.program.bodies import UnknownBodyError
from pipeline.program.equations import CONSTRAINTS, Equation, Equations, shape_of
from pipeline.program.graph import Graph, flatten
from pipeline.program.offline import cards_per_node
from pipeline.program.roles import roles
from pipeline.results.records import ArrayInfo, Collective, Loop, MemoryPart, Predicted, Record, Waste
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
    waste: list[Waste] | None = None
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
            "waste": self.waste,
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
        self.purposes = Purposes(self._hlo, found, self.arguments, self.mesh_shape, self._trained)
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
        collectives = [self._explained(*pair) for pair in self.collectives]
        add_floors(self)
        inputs: list[ArrayInfo] = []
        if self.executable.takes_inputs and len(sizes.inputs) == len(self.arguments):
            for position, (leaf, argument) in enumerate(zip(sizes.inputs, self.arguments, strict=True)):
                multiplied = bool(self.purposes.roles.multiplied >> position & 1)
                inputs.append(
                    leaf
                    | {
                        "multiplied": multiplied,
                        "scope": self._scopes.get(position),
                        "parameter": bool(self._parameters >> position & 1),
                        "donation": ("reused" if argument.reused else "unused") if argument.donated else None,
                    }
                )
        at_peak = None
        if sizes.memory:
            # A CPU's memory is the host's, and there XLA counts all as the device's.
            leaves = zip(inputs, self.executable.leaves, strict=False)
            held = [each for each, leaf in leaves if not (leaf.on_host and sizes.memory.on_host)]
            memory = replace(sizes.memory, arguments=sizes.memory.arguments - self._hoisted_bytes)
            memory = replace(memory, constants=memory.constants + self._hoisted_bytes)
            at_peak = memory_breakdown(held, memory, self.temporaries, self.executable.unplaced_bytes)
        return replace(
            sizes,
            inputs=inputs or sizes.inputs,
            text=self.text,
            collectives=collectives,
            waste=[waste for rule in RULES.values() if rule.measure for waste in rule.measure(self)],
            callback_shapes=callback_shapes,
            at_peak=at_peak,
        )

    @cached_property
    def temporaries(self) -> list[Temporary]:
        return temporaries_at_peak(self._hlo, self.purposes.flow, self.sources)

    @cached_property
    def graph(self) -> Graph | None:
        """Of the traced program, if that is what was compiled, with an input for each argument."""
        with contextlib.suppress(UnknownBodyError):
            return (
                flatten(self.executable.program.jaxpr, functools.cache(self.is_user_file)) if self._is_traced else None
            )
        return None

    @property
    def is_for_gpus(self) -> bool:
        return bool(self.executable.mesh.devices.flat[0].platform != "cpu")

    @property
    def has_sharded_constants(self) -> bool:
        return any("devices=" in each.attributes.get("sharding", "") for each in self._hoisted)

    @property
    def _is_traced(self) -> bool:
        jaxpr = self.executable.compiled_jaxpr
        shapes = [tuple(getattr(aval, "shape", ())) for aval in jaxpr.in_avals] if jaxpr else None
        return self.executable.takes_inputs and shapes == [argument.shape for argument in self.arguments]

    def _trained(self) -> Iterable[int]:
        with contextlib.suppress(UnknownBodyError):
            return roles(self.executable.program).parameters if self._is_traced else ()
        return ()

    @cached_property
    def _scopes(self) -> dict[int, str | None]:
        """By the position of the input that an operation of the forward pass takes as it is."""
        forward = [reader for reader in self.purposes.roles.readers if not is_backward(reader.instruction)]
        return {
            operand.views.bit_length() - 1: scope_in(op_name(reader.instruction))
            for reader in reversed(forward)
            for operand in reader.operands
            if operand.views == operand.depends and operand.views.bit_count() == 1
        }

    @cached_property
    def _parameters(self) -> int:
        """Without a gradient, weights show only by how they are gathered, or by a sum over their sharded dimension."""
        found = self.purposes.roles
        if found.trains:
            return found.trained
        if not any(
            purpose and purpose.pattern in ("weights_gathered", "tensor_parallel") for _, purpose in self.collectives
        ):
            return 0
        owners = self.executable.program.argument_positions if self._is_traced else []
        weights = [n for n in range(len(owners)) if found.multiplied >> n & 1 and not found.state >> n & 1]
        counts = collections.Counter(owners[n] for n in weights)
        return sum(1 << n for n in weights if counts[owners[n]] > 1)

    @cached_property
    def _hoisted(self) -> list[Instruction]:
        """Newer JAX passes closed-over arrays as the first arguments."""
        own = {argument.parameter for argument in self.arguments}
        entry = self._hlo.computations[self._hlo.entry].instructions.values()
        return [i for i in entry if i.opcode == "parameter" and int(i.tail[1 : i.tail.index(")")]) not in own]

    @property
    def _hoisted_bytes(self) -> int:
        shapes = (each.shape for each in self._hoisted if not in_host_memory(each.shape))
        return sum(array.bytes or 0 for shape in shapes for array in arrays_in(shape))

    def loops(self, context: Context) -> list[Loop]:
        target = context.site.target
        seconds = iteration_seconds(self._hlo, target, cards_per_node(self.executable.mesh)) if target else {}
        return read_loops(self._hlo, self._found, self.sources, seconds)

    def _explained(self, collective: Collective, purpose: Purpose | None) -> Collective:
        if purpose and purpose.use == "batch" and self._shards_features(purpose.value):
            purpose = Purpose(purpose.value, "tensor_parallel")
        if purpose and purpose.use and purpose.value.opcode == "all-gather":
            purpose = replace(purpose, use=self._traced_use(purpose))
        collective["pattern"], collective["use"] = (purpose.pattern, purpose.use) if purpose else (None, None)
        collective["part_of_input"], collective["rebuilds_axis"] = None, False
        if purpose and purpose.use and purpose.value.opcode == "all-gather":
            collective["part_of_input"], collective["rebuilds_axis"] = self.purposes.extent(purpose.value)
            if purpose.use in (*_NEEDLESS, "saved", "output"):
                self._blame_constraint(collective, purpose)
        return collective

    def _traced_use(self, purpose: Purpose) -> str | None:
        """XLA turns a scatter, and a Pallas kernel in interpret mode, into loops of ordinary operations."""
        taker, gathered = (purpose.taking.taker, purpose.taking.gathered) if purpose.taking else (purpose.value,) * 2
        lines = {self.sources.of(each, producers_first=False) for each in (taker.instruction, *taker.loops[-1:])}
        if any(equation.source in lines for equation in self.equations.named("pallas_call")):
            return "kernel"
        scatters = [each.eqn for each in self.equations.named("scatter", "scatter-add") if each.source in lines]
        if any(2 * math.prod(shape_of(eqn.invars[2])) > math.prod(shape_of(eqn.invars[0])) for eqn in scatters):
            return "interior" if purpose.use in ("update", "scattered") else purpose.use
        elements = gathered.elements * self.purposes.ways(purpose.value.varies)
        are_updated = (
            math.prod(shape_of(eqn.invars[0])) == elements
            and is_float(gathered) == jnp.issubdtype(getattr(eqn.invars[0].aval, "dtype", bool), jnp.inexact)
            for eqn in scatters
        )
        is_of_others = any(math.prod(shape_of(eqn.invars[1])) > 1 for eqn in scatters) and not any(are_updated)
        return "scattered" if purpose.use == "update" and is_of_others else purpose.use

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
            maker = self.equations.maker(equation.eqn.invars[0])
            # Unless it is near, only the very shape tells: many arrays have as many elements.
            lengths = [
                n // math.prod(self.mesh_shape[a] for a in axes) for n, axes in zip(equation.shape, layout, strict=True)
            ]
            is_alike = sorted(n for n in lengths if n > 1) == sorted(n for n in taking.gathered.dimensions if n > 1)
            # For a replicated product, XLA gathers the operand if that is the smaller.
            if taking.taker.is_matmul and maker and maker.source == taker_line and piece == taking.taker.elements:
                asks_whole |= not self.purposes.mask(axes) & purpose.value.across
            if asks_whole or (purpose.use == "split_again" and piece == taking.taker.elements):
                lines = (self.sources.of(purpose.value.instruction, producers_first=False), taker_line)
                is_near = equation.source in lines or (maker is not None and maker.source in lines)
                if (asks_whole and is_alike) or is_near:
                    ranked.append(((asks_whole, equation.source == lines[0], is_near), equation))
        if ranked:
            (asks_whole, *_), equation = max(ranked, key=lambda pair: pair[0])
            self.constraints[purpose.value] = equation
            origin = self.sources.origin_of_equation(equation.eqn)
            collective.update({"source": origin["source"], "stack": origin["stack"], "scope": origin["scope"]})
            if asks_whole and purpose.use in _NEEDLESS:
                collective["use"] = "constraint"
