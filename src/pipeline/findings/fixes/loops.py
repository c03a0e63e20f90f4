"""Remedies for what a loop keeps or sends at every step."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend import core

from pipeline.findings.fixes.calls import call_of
from pipeline.findings.fixes.spelling import Definitions, spelt_axes
from pipeline.findings.fixes.trials import Change
from pipeline.findings.reading import Reading
from pipeline.hlo.flow import LINEAR, reached
from pipeline.hlo.purposes import Purpose
from pipeline.program.bodies import equations
from pipeline.program.equations import Equation
from pipeline.results.records import Edit, Record


def checkpointed(reading: Reading, purpose: Purpose) -> Iterator[Change]:
    line = reading.sources.of(purpose.value.loops[-1], producers_first=False) if purpose.value.loops else None
    for equation in reading.equations.named("scan"):
        if equation.source == line:
            yield from _with_checkpoint(equation, "checkpoint")


def recomputed(reading: Reading, record: Record) -> Iterator[Change]:
    """For the largest part of the memory, if a scan keeps it for the backward pass and has no checkpoint yet."""
    largest = next(iter(record["memory"]["at_peak"] or []), None)
    if largest is None or not largest["kept"] or reading.equations.named("remat2"):
        return
    for equation in reversed(reading.equations.named("scan")):  # inner loops first
        spans = map(reading.equations.span_of, equations(equation.eqn.params["jaxpr"]))
        if largest["source"] in (equation.source, *(span.source for span in spans if span)):
            yield from _with_checkpoint(equation, "recompute")


def _with_checkpoint(scan: Equation, kind: str) -> Iterator[Change]:
    if call := call_of(scan, "scan"):
        new = call.with_argument(call.arguments[0], f"jax.checkpoint({call.argument(0)})")
        yield Change(kind, [call.replaced(new)])


def per_shard(reading: Reading, definitions: Definitions) -> Iterator[Change]:
    """The whole function under `shard_map`, where each device's program is already that but for the loop's exchange."""
    executable, flow = reading.executable, reading.purposes.flow
    found = [purpose for _, purpose in reading.collectives]
    uses = {purpose.use if purpose else None for purpose in found}
    name = executable.definition.name
    is_local = not any(value.opcode == "partition-id" for value in flow.values)
    if len(uses) > 1 or not is_local or not name.isidentifier() or reading.equations.named("sharding_constraint"):
        return
    scales = _scales(reading)
    specs = [getattr(leaf.sharding, "spec", None) for leaf in jax.tree.leaves(reading.compiled.out_info)]
    if scales is None or None in specs:
        return
    body = name
    if uses == {"accumulated"}:
        sums = [value for values in flow.of_collective.values() for value in values]
        later = reached(sums, lambda value: value.users)
        axes = {reading.purposes.names(value.across) for value in sums}
        is_sum = all(value.opcode in LINEAR or value in sums for value in later)
        if len(axes) > 1 or not is_sum or any(output not in later or output.views for output in flow.outputs):
            return
        ways = math.prod(reading.mesh_shape[axis] for axis in next(iter(axes)))
        # A mean divides by a length, which is the one constant that a device's share changes.
        if not all(math.isclose(scale, ways) or math.isclose(scale, 1 / ways) for scale in scales):
            return
        body = f"lambda *parts, own={name}: jax.lax.{'pmean' if scales else 'psum'}(own(*parts), {spelt_axes(*axes)})"
    elif scales:
        return
    options = (
        f"in_specs={definitions.inputs(executable.specs, standalone=True)}, out_specs={definitions.outputs(specs)}"
    )
    new = f"{name} = jax.shard_map({body}, {options}, check_vma=False)"
    yield Change("loop_per_shard", [Edit(source=None, old=None, new=new)])


def _scales(reading: Reading) -> list[float] | None:
    """The factors by which the function's constants change when it is given one shard; None if more changes."""
    executable, function = reading.executable, reading.executable.definition.function
    if function is None or executable.compiled_jaxpr is None:
        return None
    shards = [
        jax.ShapeDtypeStruct(sharding.shard_shape(leaf.shape), leaf.dtype, weak_type=leaf.weak_type)
        for leaf, sharding in zip(executable.inputs.leaves, executable.shardings, strict=True)
    ]
    try:
        with executable.in_mesh():
            local = _constants(jax.make_jaxpr(lambda *parts: function(parts))(*shards))
    except Exception:  # it is written for the whole arrays' shapes
        return None
    whole = _constants(executable.compiled_jaxpr)
    if len(local) != len(whole) or reading.equations.named("random_bits"):
        return None
    return [a / b if b else math.inf for a, b in zip(local, whole, strict=True) if a != b]


def _constants(jaxpr: core.ClosedJaxpr) -> list[float]:
    literals = (atom.val for eqn in equations(jaxpr) for atom in eqn.invars if isinstance(atom, core.Literal))
    return [float(abs(value)) for value in map(np.asarray, literals) if value.shape == () and value.dtype != bool]
