"""Copies that must agree, whatever the right answer is."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from pipeline.numerics import tolerance
from pipeline.numerics.verify import Judgement, distinct_copies
from pipeline.program.dtypes import epsilon, float_bits
from pipeline.program.program import Program
from pipeline.program.roles import roles
from pipeline.runtime.outputs import Bounds, Output, Shard, raw_bytes
from pipeline.runtime.process_group import ProcessGroup

_EPSILONS = 4  # devices that reduced their gradients do the same arithmetic, and as a rule agree in every bit
# Of any replicated result. Each device may have computed it by itself, and a GPU does not always add in one order.
_MOST_EPSILONS, _LARGEST_PART = 256, 2.0**-5


def differing(outputs: list[Output], ranks: ProcessGroup) -> Judgement | None:
    """Of a replicated output, where there is no reference to say which copy is right."""
    for output in outputs:
        copies, regions = distinct_copies(output, ranks)
        wanted = {holder for holders in copies if len(holders) > 1 for holder in holders[:2]}
        held = ranks.gather([block for n, block in enumerate(output.blocks) if (ranks.rank, n) in wanted])
        by_region: dict[Bounds, list[Shard]] = defaultdict(list)
        for block in (block for blocks in held for block in blocks):
            by_region[block.bounds].append(block)
        if found := ranks.broadcast(next(filter(None, (_apart(output, *by_region[r]) for r in sorted(regions))), None)):
            return found
    return None


def _apart(output: Output, first: Shard, second: Shard) -> Judgement | None:
    error = tolerance.finite_gap(first.data, second.data).largest
    part = min(_MOST_EPSILONS * epsilon(output.dtype), _LARGEST_PART) if float_bits(output.dtype) else 0.0
    if error <= (allowed := part * tolerance.extent(first.data).largest):
        return None
    reason = f"{output.path} is replicated, but its copies on {first.holder} and {second.holder} differ by {error:.3g}."
    return Judgement("wrong", reason, error, allowed, replicas_differ=True)


def equal_parameters(program: Program, equal: Collection[int]) -> dict[int, str]:
    """Of the inputs of a `pmap` that are `equal` on all devices: the parameters, by their successors' positions."""
    if not equal:
        return {}
    found = roles(program)
    stepped = sorted(found.parameters.intersection(equal, found.successors))
    return {found.successors[n]: program.inputs[n].path for n in stepped}


def drift(outputs: list[Output], parameters: Mapping[int, str], ranks: ProcessGroup) -> Judgement | None:
    """Parameters that enter a `pmap` equal on all devices must leave it equal, though it calls no result a copy."""
    for position, path in parameters.items():
        output = outputs[position]
        digests = ranks.all_gather({hashlib.sha256(raw_bytes(shard.data)).digest() for shard in output.blocks})
        if len(set().union(*digests)) == 1:
            continue
        first = ranks.broadcast(output.blocks[0].data)
        error = max(ranks.all_gather(max(tolerance.finite_gap(shard.data, first).largest for shard in output.blocks)))
        allowed = _EPSILONS * epsilon(output.dtype) * float(np.max(np.abs(first), initial=0))
        if error > allowed:
            reason = (
                f"The parameter {path} enters the pmap equal on all devices, but its copies leave it as {output.path} "
                f"up to {error:.3g} apart. Each device follows its own gradient; average the gradients with "
                "jax.lax.pmean before the update."
            )
            return Judgement("wrong", reason, error, allowed, replicas_differ=True)
    return None
