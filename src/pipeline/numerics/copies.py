"""Copies that must agree, whatever the right answer is."""

import hashlib
from collections.abc import Collection, Mapping

import numpy as np

from pipeline.numerics import tolerance
from pipeline.numerics.verify import Judgement, distinct_copies
from pipeline.program.dtypes import Precision, epsilon, float_bits
from pipeline.program.program import Program
from pipeline.program.roles import roles
from pipeline.runtime.outputs import Output, Shard, raw_bytes
from pipeline.runtime.process_group import ProcessGroup

_EPSILONS = 4  # devices that reduced their gradients do the same arithmetic, and as a rule agree in every bit
# Of any replicated result. Each device may have computed it by itself, and a GPU does not always add in one order.
_MOST_EPSILONS, _LARGEST_PART = 256, 2.0**-5


def differing(outputs: list[Output], types: Collection[Precision], ranks: ProcessGroup) -> Judgement | None:
    """Copies of a replicated output that rounding, also in those low-precision types, does not explain."""
    for output in outputs:
        copies, _ = distinct_copies(output, ranks)
        wanted = {holder for holders in copies if len(holders) > 1 for holder in holders}
        held = ranks.gather([block for n, block in enumerate(output.blocks) if (ranks.rank, n) in wanted])
        blocks = [block for blocks in held for block in blocks]
        first = {block.bounds: block for block in reversed(blocks)}
        found = (_apart(output, first[block.bounds], block, types) for block in blocks)
        if judgement := ranks.broadcast(next(filter(None, found), None)):
            return judgement
    return None


def _apart(output: Output, first: Shard, second: Shard, types: Collection[Precision]) -> Judgement | None:
    error, allowed = tolerance.finite_gap(first.data, second.data).largest, 0.0
    if float_bits(output.dtype):
        eps = max(map(epsilon, [output.dtype, *types]))
        allowed = min(_MOST_EPSILONS * eps, max(eps, _LARGEST_PART)) * tolerance.extent(first.data).largest
        error = error if np.array_equal(np.isfinite(first.data), np.isfinite(second.data)) else np.inf
    if error <= allowed:
        return None
    reason = f"{output.path} is replicated, but its copies on {first.holder} and {second.holder} differ by {error:.3g}."
    return Judgement("wrong", reason, error if np.isfinite(error) else None, allowed, replicas_differ=True)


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
