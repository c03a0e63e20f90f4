"""Parameters that enter a `pmap` equal on all devices must leave it equal, though `pmap` calls no result a copy."""

import hashlib
from collections.abc import Mapping

import numpy as np

from pipeline.numerics import tolerance
from pipeline.numerics.verify import Judgement
from pipeline.program.dtypes import epsilon
from pipeline.runtime.outputs import Output, raw_bytes
from pipeline.runtime.process_group import ProcessGroup

_EPSILONS = 4  # devices that reduced their gradients do the same arithmetic, and as a rule agree in every bit


def drift(outputs: list[Output], parameters: Mapping[int, str], ranks: ProcessGroup) -> Judgement | None:
    """`parameters` names the input that each of those outputs succeeds. None if they agree."""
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
