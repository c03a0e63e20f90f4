"""A loop communicates at every step, only to add up its results, to stop, or to step along a sharded dimension."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, subject
from pipeline.findings.traffic import by_line, bytes_per_call, how_often, largest_in_words, spelt_axes, unexplained
from pipeline.hlo.flow import LINEAR, reached
from pipeline.results.records import Collective, Edit, Record

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr

    from pipeline.findings.fixes.workbench import Workbench
    from pipeline.findings.reading import Reading

# For each use: why it communicates, and what to do.
_USES = {
    "accumulated": (
        ": the loop only adds up or collects the results",
        "Move the loop inside `shard_map`, and `psum` once after it",
    ),
    "vote": (
        ": the devices only agree on when to stop",
        "Move the loop inside `shard_map`, so that each device stops on its own",
    ),
    "stepping": (": the loop steps along a sharded dimension", "Shard a dimension that the loop does not step along"),
}
_ANY_USE = ("", "Move the loop inside `shard_map` and communicate once after it, unless every step needs the result")


def collectives(record: Record) -> list[Collective]:
    def is_avoidable(collective: Collective) -> bool:
        is_repeated = collective["in_loop"] and collective["executions"] != 1
        return is_repeated and collective["use"] in _USES and collective["kind"] == "all-reduce"

    # Of one that is "repeating", a migrated record knows no more.
    return [each for each in unexplained(record) if each["use"] == "repeating" or is_avoidable(each)]


def detect(record: Record) -> Iterator[Diagnosis]:
    for source, found in by_line(collectives(record)).items():
        worst = max(found, key=bytes_per_call)
        why, advice = _USES.get(worst["use"] or "", _ANY_USE)
        what = f"{subject(record, source)}: {largest_in_words([worst], record)} inside a loop, {how_often(worst)}{why}."
        leads = {"other_axis": _USES["stepping"][1], "loop_per_shard": advice}
        yield advised("collective_in_loop", source, what, leads, f"{advice}.", record, costs.of_traffic(found, record))


def propose(bench: "Workbench") -> Iterator[Proposal]:
    for source, use, purpose in bench.largest_by_line(collectives(bench.record)):
        yield Proposal(source, bench.specs.resharding_inputs(purpose) if use == "stepping" else in_shard_map(bench))


def in_shard_map(bench: "Workbench") -> Iterator[Fix]:
    """The whole function under `shard_map`, where each device's program is already that but for the loop's exchange."""
    import jax

    reading, definitions = bench.reading, bench.definitions
    executable, flow = reading.executable, reading.purposes.flow
    uses = {purpose.use if purpose else None for _, purpose in reading.collectives}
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
    yield Fix("loop_per_shard", [Edit(source=None, old=None, new=new)])


def _scales(reading: "Reading") -> list[float] | None:
    """The factors by which the function's constants change when it is given one shard; None if more changes."""
    import jax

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
    except Exception:  # it is written for the global shapes
        return None
    original = _constants(executable.compiled_jaxpr)
    if len(local) != len(original) or reading.equations.named("random_bits"):
        return None
    return [a / b if b else math.inf for a, b in zip(local, original, strict=True) if a != b]


def _constants(jaxpr: "ClosedJaxpr") -> list[float]:
    import numpy as np
    from jax.extend.core import Literal

    from pipeline.program.bodies import equations

    literals = (atom.val for eqn in equations(jaxpr) for atom in eqn.invars if isinstance(atom, Literal))
    return [float(abs(value)) for value in map(np.asarray, literals) if value.shape == () and value.dtype != bool]
